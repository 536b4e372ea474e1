"""From pairs of scans to training data."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from monai.data import Dataset

from cbct2ct.errors import InputError
from cbct2ct.io import datalist
from cbct2ct.io.atomic import write_text
from cbct2ct.io.batch import Batch
from cbct2ct.io.bundle import PREPARATION_IDS, find_bundle
from cbct2ct.io.images import write_image
from cbct2ct.io.outcomes import Outcome, raise_failures
from cbct2ct.io.rounding import as_whole_numbers
from cbct2ct.outlines import resolve_method
from cbct2ct.report.review import ReviewEntry, pair_png, review_page
from cbct2ct.training.converter import finish_batch
from cbct2ct.training.distributed import is_first_rank
from cbct2ct.training.running_bundle import running_config
from cbct2ct.transforms.bridge import slices_of, to_image
from cbct2ct.transforms.restore import on_input_grid
from cbct2ct.verdicts import findings
from cbct2ct.workflows.configs import as_text, bundle_workflow

REVIEW_PAGE = "review.html"
_PICTURE = "pair.png"
# A slice is trained on if both scans cover this much of the body in the best slice.
_LEAST_SLICE_SHARE = 0.05

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Preparation:
    folder: Path
    outcomes: Sequence[Outcome]
    splits: Mapping[str, str]
    """`train`, `val` or `test` for each case that did not fail."""

    def raise_failures(self) -> None:
        raise_failures(self.outcomes)


def prepare(
    source: Path | str,
    *,
    bundle: str | Path,
    out: Path | str,
    mask: str | None = None,
    series: Sequence[str] = (),
    overwrite: bool = False,
    overlays: Sequence[str | Path] = (),
    overrides: Mapping[str, Any] | None = None,
) -> Preparation:
    """Run the bundle's `prepare` on a manifest, a folder of cases or a DICOM export. A bad case fails alone."""
    with bundle_workflow(
        find_bundle(bundle),
        "train",
        run_id="preparation",
        overlays=overlays,
        overrides=overrides,
        source=source,
        mask_method=mask and resolve_method(mask),
        dataset_dir=out,
        series=as_text(series),
        overwrite=overwrite,
    ) as workflow:
        return workflow.run()[0]


def prepare_cohort(*, dataset: Dataset, out: Path | str | None, seed: int, overwrite: bool) -> Preparation:
    """The step that a bundle's config names: every case through the chain, then the split and the review page."""
    if out is None or not dataset.data:
        raise InputError("Give the pairs with `--source PATH`, and the folder to fill with `--dataset_dir DIR`.")
    config, folder, cases = running_config(), Path(str(out)).resolve(), [item["case"] for item in dataset.data]
    settings = {name: config[name] for name in PREPARATION_IDS} | {"mask_method": resolve_method(config["mask_method"])}
    logger.info("Body masks: %s.", settings["mask_method"])
    if (folder / datalist.DATALIST).exists():
        _check_earlier_cohort(folder, {case.name for case in cases}, overwrite)
    chain = [config["pair_transforms"], config.get("deformable")]
    batch = Batch(
        cases,
        folder,
        record_name="case.json",
        settings=[settings, chain],
        uses_ct=True,
        uses_external=settings["mask_method"] == "external",
        overwrite=overwrite,
    )
    for job in batch.jobs(dataset.__getitem__):
        batch.finish(job, _write_case)
    outcomes = finish_batch(batch)
    records = {outcome.case: outcome.record for outcome in outcomes if outcome.verdict != "fail"}
    good = [case for case in cases if case.name in records]
    splits = datalist.split_by_patient(good, seed)
    if is_first_rank():
        if good:
            datalist.write_datalist(folder, good, splits, records, settings)
        entries = [
            _review_entry(outcome, splits.get(case.name), case.scanner)
            for case, outcome in zip(cases, outcomes, strict=True)
        ]
        write_text(folder / REVIEW_PAGE, review_page(entries))
        counts = (list(splits.values()).count(split) for split in datalist.SECTIONS)
        logger.info(
            "%d training, %d validation and %d test cases. Check the pairs in %s", *counts, folder / REVIEW_PAGE
        )
    return Preparation(folder, outcomes, splits)


def _check_earlier_cohort(folder: Path, names: set[str], overwrite: bool) -> None:
    """A folder holds one cohort: a second source does not add to it."""
    earlier = datalist.read_datalist(folder)
    listed = {entry["case"] for section in datalist.SECTIONS.values() for entry in earlier[section]}
    if listed and not listed & names and not overwrite:
        raise InputError(
            f"{folder} holds another cohort. To merge the two, list both in one manifest; to replace it, "
            "use --overwrite."
        )
    if listed - names:
        logger.warning("No longer in the source, and so left out: %s.", ", ".join(sorted(listed - names)))


def _write_case(data: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    record = data["facts"] | findings(data["checks"]) | {"notes": data["notes"]}
    keys = ("full_image", "full_label", "full_body", "full_valid", "covered")
    cbct, ct, body, valid, covered = (on_input_grid(data[key], data) for key in keys)
    (folder / _PICTURE).write_bytes(pair_png(cbct, ct, body, masked=body & covered & (valid == 0)))
    if record["verdict"] == "fail":
        return record | {"notes": ["The pair is left out.", *data["notes"]]}
    usable = (slices_of(data["body"]) & slices_of(data["valid"])).count_nonzero((1, 2)).numpy()
    if not usable.any():
        raise InputError("The CT covers none of the body inside the crop. Check the pair, or enlarge crop_size.")
    for key, name in datalist.TRAINING_FILES.items():
        write_image(to_image(data[key]), folder / name)
    references = as_whole_numbers(cbct), as_whole_numbers(ct), body & covered
    for name, image in zip(datalist.REFERENCE_FILES.values(), references, strict=True):
        write_image(image, folder / name)
    slices = np.flatnonzero(usable > _LEAST_SLICE_SHARE * usable.max()).tolist()
    return record | {"slices": slices}


def _review_entry(outcome: Outcome, split: str | None, scanner: str) -> ReviewEntry:
    if outcome.error:
        return ReviewEntry(outcome.case, None, scanner, "fail", None, [outcome.message], None)
    similarity = outcome.record.get("registration", {}).get("similarity")
    picture = (outcome.folder / _PICTURE).read_bytes()
    messages = [*outcome.record["reasons"], *outcome.record["notes"]]
    return ReviewEntry(outcome.case, split, scanner, outcome.verdict, similarity, messages, picture)
