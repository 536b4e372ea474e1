"""What a config names to prepare a cohort: every case through the chain, then the split and the review page."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from monai.data import Dataset

from cbct2ct.cases.case import Case
from cbct2ct.checks.inputs import NO_LONGER_LISTED
from cbct2ct.checks.registration import PAIR_LEFT_OUT
from cbct2ct.core.findings import Check
from cbct2ct.core.grids import as_itk, as_whole_numbers
from cbct2ct.core.process import is_first_rank, job
from cbct2ct.errors import InputError
from cbct2ct.io.atomic import write_text
from cbct2ct.io.images import write_image
from cbct2ct.outlines import resolve_method
from cbct2ct.report.review import ReviewEntry, pair_png, review_page
from cbct2ct.store.batch import Batch
from cbct2ct.store.bundles import PREPARATION_IDS
from cbct2ct.store.datalist import (
    REFERENCE_FILES,
    SECTIONS,
    TRAINING_FILES,
    Datalist,
    datalist_entry,
    earlier_splits,
    scan_hashes,
    split_by_patient,
)
from cbct2ct.store.results import Outcome, Preparation, PreparedCase
from cbct2ct.training.distributed import finish_batch, holding
from cbct2ct.transforms.keys import on_input_grid, slices_of, to_image

REVIEW_PAGE, _PICTURE = "review.html", "pair.png"
# A slice is trained on if both scans cover this much of the body in the best slice.
_LEAST_SLICE_SHARE = 0.05

logger = logging.getLogger(__name__)


@job("Preparing the cases")
def prepare_cohort(
    *, dataset: Dataset, config: Mapping[str, Any], out: Path | str | None, seed: int, overwrite: bool
) -> Preparation:
    """Prepare the cases of `dataset` into `out`, which keeps those settings of `config` that shaped them."""
    if out is None or not dataset.data:
        raise InputError("Give the pairs with `--source PATH`, and the folder to fill with `--dataset_dir DIR`.")
    folder, cases = Path(str(out)).resolve(), [item["case"] for item in dataset.data]
    settings = {name: config[name] for name in PREPARATION_IDS} | {"mask_method": resolve_method(config["mask_method"])}
    logger.info("Body masks: %s.", settings["mask_method"])
    chain = [settings, config["pair_transforms"], config.get("deformable")]
    batch = Batch(cases, folder, PreparedCase, settings=chain, overwrite=overwrite)
    with holding(folder):
        return _prepared(batch, dataset, settings, seed)


def _prepared(batch: Batch, dataset: Dataset, settings: dict[str, Any], seed: int) -> Preparation:
    folder, cases, earlier = batch.out, batch.cases, Datalist.find(batch.out)
    checks = _check_earlier_cohort(folder, earlier, {case.name for case in cases}, batch.overwrite)
    for one in batch.jobs(dataset.__getitem__):
        batch.finish(one, _write_case)
    outcomes = finish_batch(batch)
    good = {case: outcome.record for case, outcome in zip(cases, outcomes, strict=True) if outcome.verdict != "fail"}
    dealt = earlier.splits_by_scan() if earlier else {}
    splits = split_by_patient(list(good), seed, earlier_splits(earlier, dealt, good))
    dealt |= {sha256: splits[case.name] for case, record in good.items() for sha256 in scan_hashes(record)}
    if is_first_rank():
        sections = {
            section: [datalist_entry(case, record) for case, record in good.items() if splits[case.name] == split]
            for split, section in SECTIONS.items()
        }
        if good:
            Datalist(settings=settings, dealt=dealt, **sections).write(folder)
        entries = [_review_entry(one, splits, case) for case, one in zip(cases, outcomes, strict=True)]
        write_text(folder / REVIEW_PAGE, review_page(entries, [check.message for check in checks]))
        counts, page = map(len, sections.values()), folder / REVIEW_PAGE
        logger.info("%d training, %d validation and %d test cases. Check the pairs in %s", *counts, page)
    return Preparation(folder, outcomes, splits, checks)


def _check_earlier_cohort(folder: Path, earlier: Datalist | None, names: set[str], overwrite: bool) -> list[Check]:
    """A folder holds one cohort: a second source does not add to it."""
    listed = {entry["case"] for _, entry in earlier.entries()} if earlier else set()
    if listed and not listed & names and not overwrite:
        raise InputError(
            f"{folder} holds another cohort. To merge them, list both in one manifest; to replace it, use --overwrite."
        )
    return [NO_LONGER_LISTED(", ".join(sorted(listed - names)))] if listed - names else []


def _write_case(data: Mapping[str, Any], folder: Path) -> PreparedCase:
    case = data["case"]
    record = PreparedCase(
        case=case.name, checks=data["checks"], inputs=case.reasons_for_inputs(), used=case.sources(), **data["facts"]
    )
    keys = ("full_image", "full_label", "full_body", "full_valid", "covered")
    cbct, ct, body, valid, covered = (as_itk(on_input_grid(data[key], data)) for key in keys)
    (folder / _PICTURE).write_bytes(pair_png(cbct, ct, body, masked=body & covered & (valid == 0)))
    if record.verdict == "fail":
        return replace(record, checks=[*record.checks, PAIR_LEFT_OUT()])
    usable = (slices_of(data["body"]) & slices_of(data["valid"])).count_nonzero((1, 2)).numpy()
    if not usable.any():
        raise InputError("The CT covers none of the body inside the crop. Check the pair, or enlarge crop_size.")
    for key, name in TRAINING_FILES.items():
        write_image(to_image(data[key]), folder / name)
    references = as_whole_numbers(cbct), as_whole_numbers(ct), body & covered
    for name, image in zip(REFERENCE_FILES.values(), references, strict=True):
        write_image(image, folder / name)
    return replace(record, slices=np.flatnonzero(usable > _LEAST_SLICE_SHARE * usable.max()).tolist())


def _review_entry(outcome: Outcome, splits: Mapping[str, str], case: Case) -> ReviewEntry:
    similarity: Any = (outcome.record.registration or {}).get("similarity")
    picture = None if outcome.error else (outcome.folder / _PICTURE).read_bytes()
    notes = outcome.reasons + outcome.notes
    failed = {check.name for check in outcome.checks if check.verdict != "pass"}
    about = case.name, splits.get(case.name), case.scanner, outcome.verdict
    return ReviewEntry(*about, similarity, notes, picture, failed)
