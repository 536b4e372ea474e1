"""Score synthetic CTs against reference CTs: one case or a cohort, one run or several."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from cbct2ct.core.grids import axial_axis, cropped_to, on_grid_of
from cbct2ct.core.process import job, timed
from cbct2ct.errors import InputError, user_error
from cbct2ct.io.atomic import write_text
from cbct2ct.io.images import Scan, read_image
from cbct2ct.io.manifest import write_csv
from cbct2ct.metrics.conventions import DEFAULT_CONVENTION, Convention, convention_named, errors_by_tissue
from cbct2ct.metrics.results import CBCT, CaseResult, Evaluation
from cbct2ct.report import records
from cbct2ct.report.gallery import CT, Gallery
from cbct2ct.store.evaluations import CaseToScore, EvaluationRecord, plan_comparisons
from cbct2ct.store.results import REPORT_FILE

Runs = Path | str | Sequence[Path | str] | Mapping[str, Path | str]
# Two copies of one scan differ by rounding, and perhaps by a constant offset.
_SAME_SCAN_SD_HU = 1.0

logger = logging.getLogger(__name__)


@job("evaluate")
def evaluate(
    sct: Runs,
    ct: Path | str,
    *,
    mask: Path | str | None = None,
    cbct: Path | str | None = None,
    convention: str = DEFAULT_CONVENTION,
    split: str | None = None,
    out: Path | str | None = None,
    html: bool = True,
    title: str = "Evaluation of synthetic CT",
    introduction: str = "",
) -> Evaluation:
    """Score synthetic CTs, and the raw CBCT, against CTs. A cohort's case that fails is listed in `failed`.

    Args:
        sct: an image or an output folder of `convert`; or several such runs, which a mapping names.
        ct: one case's CT; for a cohort, an output folder of `prepare`, a manifest or case folders.
        mask, cbct: for one case, where to score and its raw CBCT.
        convention: `synthrad2025`, `synthrad2023` or `cervical_paper`.
        split: `test`, `val`, `train` or `all`. By default the test cases, if there are splits.
        out: a folder for JSON, CSV and, with `html`, a report under `title` and `introduction`.

    Example:
        >>> cbct2ct.evaluate("converted", "prepared").summary()["mae_hu"].count
        2
    """
    rules, runs = convention_named(convention), _named(sct)
    mask, cbct, out = (Path(path) if path else None for path in (mask, cbct, out))
    plan = plan_comparisons(runs, Path(ct), mask=mask, cbct=cbct, split=split)
    if out:
        _check_output(out)
    gallery = Gallery() if out and html else None
    results, failed = [], dict(plan.unusable)
    for number, comparison in enumerate(plan.comparisons, start=1):
        if plan.is_cohort:
            logger.info("Scoring %s (%d of %d)", comparison.case, number, len(plan.comparisons))
        try:
            results.append(score_case(comparison, rules, gallery))
        except Exception as error:
            known = user_error(error)
            if known is None or not plan.is_cohort:
                raise
            failed[comparison.case] = str(known)
    first = next(iter(runs))
    results.sort(key=lambda result: -result.scores[first].mae_hu)
    evaluation = Evaluation(rules, list(runs), plan.split, results, failed, plan.skipped, plan.checks)
    if out:
        _write(evaluation, out, gallery, title=title, introduction=introduction)
    return evaluation


def _named(sct: Runs) -> dict[str, Path]:
    if isinstance(sct, Mapping):
        runs = {name: Path(path) for name, path in sct.items()}
    elif len(paths := [Path(sct)] if isinstance(sct, str | Path) else list(map(Path, sct))) == 1:
        runs = {"Synthetic CT": paths[0]}
    else:
        runs = _by_shortest_names(paths)
    if not runs or runs.keys() & {CBCT, CT}:
        raise InputError(f"Give at least one run, and call none of them {CBCT} or {CT}.")
    return runs


def _by_shortest_names(paths: Sequence[Path]) -> dict[str, Path]:
    """Each path under as few of its last parts as tell them all apart."""
    parts = [path.absolute().parts for path in paths]
    for count in range(1, max(map(len, parts), default=0) + 1):
        names = [Path(*whole[-count:]).as_posix() for whole in parts]
        if len(set(names) - {CBCT, CT}) == len(paths):
            return dict(zip(names, paths, strict=True))
    raise InputError("Give each run once, and at least one.")


@timed("Scoring a case")
def score_case(comparison: CaseToScore, convention: Convention, gallery: Gallery | None) -> CaseResult:
    """Score one case's images, and offer them to the `gallery`."""
    ct = read_image(comparison.ct)

    def read(source: Scan | Path, name: str) -> sitk.Image:
        return on_grid_of(ct, read_image(source), names=("CT", name))

    def array(image: sitk.Image) -> np.ndarray:
        return np.moveaxis(sitk.GetArrayViewFromImage(image), axial_axis(ct), 0)

    images = {CBCT: read(comparison.cbct, "CBCT")} if comparison.cbct else {}
    for run, path in comparison.scts.items():  # One that the planning CT filled in is larger than its CBCT.
        images[run] = on_grid_of(ct, cropped_to(ct, read_image(path)), names=("CT", f"image '{run}'"))
    if comparison.mask:
        mask, mask_text = read(comparison.mask, "mask") > 0, "as given"
    else:
        mask, mask_text = _default_mask(ct, images.get(CBCT))
    inside = array(mask) > 0
    scores = {name: convention.score(array(image), array(ct), inside) for name, image in images.items()}
    for path in comparison.converted_from:
        source = read(path, "CBCT that was converted")
        if np.std(array(source)[inside] - array(images[CBCT])[inside]) > _SAME_SCAN_SD_HU:
            raise InputError(
                "The synthetic CT was made from another CBCT than the reference's. Check that the two folders hold "
                "the same cohort, and convert the case again."
            )
    tissues = {name: errors_by_tissue(array(image)[inside], array(ct)[inside]) for name, image in images.items()}
    if gallery:
        gallery.offer(comparison.case, scores[next(iter(comparison.scts))].mae_hu, images | {CT: ct}, mask)
    described = {key: getattr(comparison, key) for key in ("case", "patient", "scanner", "split", "simulated")}
    return CaseResult(**described, mask=mask_text, scores=scores, tissues=tissues)


def _default_mask(ct: sitk.Image, cbct: sitk.Image | None) -> tuple[sitk.Image, str]:
    # These load scipy, which a given mask has no need of.
    from cbct2ct.masks.body import body_mask
    from cbct2ct.masks.field_of_view import field_of_view

    body = body_mask(ct)
    if cbct is None:
        return body, "the CT's body"
    fov_mask = field_of_view(cbct)
    fov_mask.CopyInformation(body)  # ITK's own tolerance is tighter than ours.
    return body & fov_mask, "the CT's body, inside the CBCT's field of view"


def _check_output(out: Path) -> None:
    if out.is_file():
        raise InputError(f"{out} is a file. Give a folder for --out.")
    taken = [name for name in (REPORT_FILE, *records.CSV_FILES) if (out / name).exists()]
    if taken and not (out / EvaluationRecord.FILE).exists():
        raise InputError(f"{out} holds {', '.join(taken)}, which no evaluation wrote. Give another folder for --out.")


def _write(evaluation: Evaluation, out: Path, gallery: Gallery | None, *, title: str, introduction: str) -> None:
    records.evaluation_record(evaluation).write(out)
    (out / REPORT_FILE).unlink(missing_ok=True)  # An earlier report must not stand beside newer figures.
    for name, rows in records.csv_rows(evaluation).items():
        write_csv(out / name, rows)
    if gallery:
        from cbct2ct.report.evaluation import evaluation_page  # Loads matplotlib.

        write_text(out / REPORT_FILE, evaluation_page(evaluation, gallery, title=title, introduction=introduction))
