"""The head-and-neck paper's comparison of a planning system's doses on the planning CT and on the synthetic CT."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import SimpleITK as sitk

from cbct2ct import __version__
from cbct2ct.dose.comparison import Comparison, StructureDoses
from cbct2ct.dose.dvh import dvh_of
from cbct2ct.dose.gamma import Criterion, gamma_index
from cbct2ct.errors import InputError, user_error
from cbct2ct.io.atomic import atomic_folder, is_taken, write_json, write_text
from cbct2ct.io.manifest import read_manifest
from cbct2ct.io.tables import write_csv
from cbct2ct.report.dose_comparison import comparison_page, dose_pictures
from cbct2ct.workflows.dose_inputs import SAME_FRAME, read_pair, regions_for, require_overlap
from cbct2ct.workflows.gamma import parse_criteria

FORMAT_VERSION = 1
REPORT_FILE, RESULTS_FILE = "report.html", "dose_comparison.json"
_PICTURED_CASES = 12

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class DoseFiles:
    case: str
    ct_dose: Path
    sct_dose: Path
    rtstruct: Path
    sct_rtstruct: Path | None = None
    transform: Path | str | None = None


@dataclass(frozen=True)
class DoseComparison:
    """`cases` have the lowest gamma pass rate first. `failed` gives the cause for those that could not be compared."""

    cases: list[Comparison]
    failed: dict[str, str]
    local: bool
    cutoff_percent: float

    def record(self) -> dict[str, Any]:
        about = {"format_version": FORMAT_VERSION, "software_version": __version__, "reference": "ct_dose"}
        about |= {"local": self.local, "cutoff_percent": self.cutoff_percent}
        return about | {"cases": [case.record() for case in self.cases], "failed": self.failed}


def manifest_files(path: Path) -> list[DoseFiles]:
    cases: dict[str, DoseFiles] = {}
    for row in read_manifest(path, needs="ct_dose"):
        name, (ct_dose, sct_dose, rtstruct) = (
            row.text("case") or f"line {row.line}",
            map(row.path, ("ct_dose", "sct_dose", "rtstruct")),
        )
        if not (ct_dose and sct_dose and rtstruct) or name in cases:
            raise InputError(f"{row} needs a case name of its own, a ct_dose, an sct_dose and an rtstruct.")
        is_same = row.flag("aligned") or row.text("transform").lower() == SAME_FRAME
        transform = SAME_FRAME if is_same else row.path("transform") or row.path("reg")
        cases[name] = DoseFiles(name, ct_dose, sct_dose, rtstruct, row.path("sct_rtstruct"), transform)
    return list(cases.values())


def compare_dose(
    cases: Sequence[DoseFiles],
    *,
    out: Path | str | None = None,
    criteria: Sequence[str] | str = (),
    local: bool = False,
    cutoff_percent: float = 10.0,
) -> DoseComparison:
    """`out`, a new or empty folder, gets the report, JSON and CSV. In a cohort a bad case fails alone."""
    chosen = parse_criteria(criteria)
    if out and is_taken(Path(out)):
        raise InputError(f"{out} is not empty. Choose a new folder.")
    compared, failed = [], {}
    pictured: list[tuple[Comparison, dict[str, bytes]]] = []
    for number, files in enumerate(cases, start=1):
        logger.info("Comparing %s (%d of %d)", files.case, number, len(cases))
        try:
            comparison, images = _compare(files, chosen, local=local, cutoff_percent=cutoff_percent)
        except Exception as error:
            if (known := user_error(error)) is None or len(cases) == 1:
                raise
            failed[files.case] = str(known)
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
            write_json(folder / RESULTS_FILE, result.record())
            write_csv(folder / "gamma.csv", [{"case": one.case} | row for one in result.cases for row in one.gammas])
            write_csv(folder / "structures.csv", [row for one in result.cases for row in one.rows()])
            write_text(folder / REPORT_FILE, comparison_page(result.cases, pictured, result.record()))
    return result


def _pass_rate(comparison: Comparison) -> float:
    return comparison.gammas[0]["pass_percent"]


def _compare(
    files: DoseFiles, criteria: Sequence[Criterion], *, local: bool, cutoff_percent: float
) -> tuple[Comparison, tuple[sitk.Image, sitk.Image, sitk.Image]]:
    planned, today, link = read_pair(files.ct_dose, files.sct_dose, files.transform)
    gammas = [
        gamma_index(planned.image, today.image, one, local=local, cutoff_percent=cutoff_percent, to_evaluated=link)
        for one in criteria
    ]
    own = {
        one.name.casefold(): dvh_of(today.image, one.mask)
        for one in (regions_for(today, files.sct_rtstruct) if files.sct_rtstruct else ())
    }
    structures = []
    for one in regions_for(planned, files.rtstruct):
        if after := own.get(one.name.casefold()) if own else dvh_of(today.image, one.mask, link):
            structures.append(StructureDoses(one.name, one.is_target, dvh_of(planned.image, one.mask), after))
    if not structures:
        raise InputError("The two structure sets share no name. Give the set that was carried onto the synthetic CT.")
    require_overlap([curve for one in structures for curve in (one.ct, one.sct)])
    highest_gy = gammas[0].normalisation_gy
    comparison = Comparison(files.case, [one.record() for one in gammas], structures, highest_gy)
    return comparison, (planned.image, sitk.Resample(today.image, planned.image, link), gammas[0].image)
