"""The head-and-neck paper's comparison of a planning system's doses on the planning CT and on the synthetic CT."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk

from cbct2ct.checks.dose import UNMATCHED_STRUCTURES
from cbct2ct.core.process import job
from cbct2ct.core.radiotherapy import without_folders
from cbct2ct.dose.analysis.dvh import CaseDoses, StructureDoses, dvh_of
from cbct2ct.dose.analysis.gamma import Criterion, gamma_index
from cbct2ct.dose.analysis.matching import Landmark, matched
from cbct2ct.dose.inputs import SAME_FRAME, Region, check_overlap, read_pair, regions_for
from cbct2ct.errors import InputError, user_error
from cbct2ct.io.atomic import atomic_folder, is_taken, write_text
from cbct2ct.io.manifest import is_manifest, read_manifest, write_csv
from cbct2ct.report.dose_comparison import comparison_page, dose_pictures
from cbct2ct.store.evaluations import DoseComparisonRecord
from cbct2ct.store.results import REPORT_FILE
from cbct2ct.workflows.gamma import parse_criteria

_PICTURED_CASES = 12

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class DoseFiles:
    """One patient's two doses, and their structures."""

    case: str
    ct_dose: Path
    sct_dose: Path
    rtstruct: Path
    sct_rtstruct: Path | None = None
    transform: Path | str | None = None


@dataclass(frozen=True)
class DoseComparison:
    """The compared `cases`, the lowest gamma pass rate first, and the cause for each one that `failed`."""

    cases: list[CaseDoses]
    failed: dict[str, str]
    local: bool
    cutoff_percent: float

    def record(self) -> DoseComparisonRecord:
        """What `dose_comparison.json` holds."""
        settings: dict[str, Any] = {"local": self.local, "cutoff_percent": self.cutoff_percent}
        return DoseComparisonRecord(cases=[case.record() for case in self.cases], failed=self.failed, **settings)


def _manifest_files(path: Path) -> list[DoseFiles]:
    cases: dict[str, DoseFiles] = {}
    for row in read_manifest(path, needs="ct_dose"):
        name = row.text("case") or f"line {row.line}"
        ct_dose, sct_dose, rtstruct = map(row.path, ("ct_dose", "sct_dose", "rtstruct"))
        if not (ct_dose and sct_dose and rtstruct) or name in cases:
            raise InputError(f"{row} needs a case name of its own, a ct_dose, an sct_dose and an rtstruct.")
        is_same = row.flag("aligned") or row.text("transform").lower() == SAME_FRAME
        transform = SAME_FRAME if is_same else row.path("transform") or row.path("reg")
        cases[name] = DoseFiles(name, ct_dose, sct_dose, rtstruct, row.path("sct_rtstruct"), transform)
    return list(cases.values())


@job("compare_dose")
def compare_dose(
    cases: Path | str | Sequence[DoseFiles],
    sct_dose: Path | str | None = None,
    structures: Path | str | None = None,
    *,
    sct_rtstruct: Path | str | None = None,
    transform: Path | str | None = None,
    out: Path | str | None = None,
    criteria: Sequence[str] | str = (),
    local: bool = False,
    cutoff_percent: float = 10.0,
) -> DoseComparison:
    """Compare a planning system's doses on the planning CT and on the synthetic CT. A cohort's bad case fails alone.

    Args:
        cases: one patient's dose on the planning CT; or a cohort, as a manifest or as a list.
        sct_dose, structures: that patient's dose on the synthetic CT, and the planning RTSTRUCT or masks.
        sct_rtstruct: the synthetic CT's own structures, if they differ.
        out: a new folder for the report, JSON and CSV.
        transform, criteria, local, cutoff_percent: as for `gamma`.

    Example:
        >>> cbct2ct.compare_dose("RD.dcm", "evaluated.dcm", "RS.dcm").cases[0].rows()[0]["difference_percent"]
        1.0
    """
    if isinstance(cases, str | Path) and sct_dose and structures:
        own = Path(sct_rtstruct) if sct_rtstruct else None
        cases = [DoseFiles("patient", Path(cases), Path(sct_dose), Path(structures), own, transform)]
    elif sct_dose or sct_rtstruct or transform or (isinstance(cases, str | Path) and not is_manifest(Path(cases))):
        raise InputError("Give two doses and their structures, or a CSV manifest alone that names each case's files.")
    elif isinstance(cases, str | Path):
        cases = _manifest_files(Path(cases))
    chosen = parse_criteria(criteria)
    if out and is_taken(Path(out)):
        raise InputError(f"{out} is not empty. Choose a new folder.")
    compared, failed = [], {}
    pictured: list[tuple[CaseDoses, dict[str, bytes]]] = []
    for number, files in enumerate(cases, start=1):
        logger.info("Comparing %s (%d of %d)", files.case, number, len(cases))
        try:
            comparison, images = compare_case(files, chosen, local=local, cutoff_percent=cutoff_percent)
        except Exception as error:
            if (known := user_error(error)) is None or len(cases) == 1:
                raise
            failed[files.case] = without_folders(str(known))
            continue
        compared.append(comparison)
        if out:
            pictured.append((comparison, dose_pictures(*images)))
            pictured = sorted(pictured, key=lambda pair: _pass_rate(pair[0]))[:_PICTURED_CASES]
    if not compared:
        raise InputError("No case could be compared. " + " ".join(f"{case}: {why}" for case, why in failed.items()))
    result = DoseComparison(sorted(compared, key=_pass_rate), failed, local, cutoff_percent)
    if out:
        with atomic_folder(Path(out)) as folder:
            result.record().write(folder)
            write_csv(folder / "gamma.csv", [{"case": one.case} | row for one in result.cases for row in one.gammas])
            write_csv(folder / "structures.csv", [row for one in result.cases for row in one.rows()])
            write_text(folder / REPORT_FILE, comparison_page(result.cases, pictured, result.record()))
    return result


def _pass_rate(comparison: CaseDoses) -> float:
    return comparison.gammas[0]["pass_percent"]


def compare_case(
    files: DoseFiles, criteria: Sequence[Criterion], *, local: bool = False, cutoff_percent: float = 10.0
) -> tuple[CaseDoses, tuple[sitk.Image, sitk.Image, sitk.Image]]:
    """Compare one case. With the result come both doses and the first gamma map, on the first dose's grid."""
    planned, today, link, checks = read_pair(files.ct_dose, files.sct_dose, files.transform)
    gammas = [
        gamma_index(planned.image, today.image, one, local=local, cutoff_percent=cutoff_percent, to_evaluated=link)
        for one in criteria
    ]
    own_regions, own_checks = regions_for(today, files.sct_rtstruct) if files.sct_rtstruct else (iter(()), [])
    own = [(_landmark(one, sitk.Transform()), dvh_of(today.image, one.mask)) for one in own_regions]
    (regions, region_checks), structures, landmarks, unmatched = regions_for(planned, files.rtstruct), [], [], []
    for one in regions:
        before = dvh_of(planned.image, one.mask)
        structures.append(
            StructureDoses(one.name, one.is_target, before, before if own else dvh_of(today.image, one.mask, link))
        )
        landmarks += [_landmark(one, link)] if own else []
    if own:
        pairs = matched(landmarks, [landmark for landmark, _ in own])
        unmatched = [one.name for index, one in enumerate(structures) if index not in pairs]
        checks += [UNMATCHED_STRUCTURES(len(unmatched))] * bool(unmatched)
        unmatched += [landmark.name for index, (landmark, _) in enumerate(own) if index not in pairs.values()]
        structures = [replace(structures[index], sct=own[pairs[index]][1]) for index in sorted(pairs)]
    if not structures:
        raise InputError("The two structure sets share no name. Give the set that was carried onto the synthetic CT.")
    checks += own_checks + region_checks + check_overlap([curve for one in structures for curve in (one.ct, one.sct)])
    records, highest_gy = [one.record() for one in gammas], gammas[0].normalisation_gy
    comparison = CaseDoses(files.case, records, structures, highest_gy, list(dict.fromkeys(checks)), unmatched)
    return comparison, (planned.image, sitk.Resample(today.image, planned.image, link), gammas[0].image)


def _landmark(region: Region, to_common: sitk.Transform) -> Landmark:
    inside = sitk.GetArrayViewFromImage(region.mask)
    middle = [
        np.average(range(n), weights=inside.sum(axis=others) + 1e-9)
        for n, others in zip(inside.shape, ((1, 2), (0, 2), (0, 1)), strict=True)
    ]
    centre_mm = to_common.TransformPoint(region.mask.TransformContinuousIndexToPhysicalPoint(middle[::-1]))
    return Landmark(
        region.name, centre_mm, float(np.cbrt(np.count_nonzero(inside) * np.prod(region.mask.GetSpacing())))
    )
