"""The whole job on simulated patients."""

import logging
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

import SimpleITK as sitk

from cbct2ct.core.grids import as_whole_numbers, matrix_of
from cbct2ct.core.process import job
from cbct2ct.core.radiotherapy import Beam
from cbct2ct.dose.engine.pencil_beam import calculate_doses
from cbct2ct.dose.estimate.densities import TISSUE_DENSITY, planned_density
from cbct2ct.errors import Cbct2ctError, InputError
from cbct2ct.io.atomic import atomic_folder, is_taken
from cbct2ct.io.dicom.simulated import SimulatedExport
from cbct2ct.io.images import write_image
from cbct2ct.io.manifest import write_csv
from cbct2ct.metrics.results import CBCT
from cbct2ct.simulation import course as story
from cbct2ct.simulation.pairs import simulate_pair
from cbct2ct.simulation.phantoms import generate_patient
from cbct2ct.store.courses import COURSE_PAGE
from cbct2ct.store.results import REPORT_FILE, raise_failures
from cbct2ct.workflows.convert import convert_test_cases
from cbct2ct.workflows.course import course
from cbct2ct.workflows.evaluate import evaluate
from cbct2ct.workflows.prepare import prepare
from cbct2ct.workflows.train import train

_BUNDLE, _PATIENTS, _MINUTES = "cervical_pelvis", 10, 2.0
SCAN_LENGTH_MM = 72.0

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class DemoResult:
    """What the demo made. If it trained, it has the test patients' error before and after."""

    guided_report: Path  # Of the latest fraction.
    report: Path  # The last that was made: the course's page, or the trained network's report.
    cbct_mae_hu: float | None
    mae_hu: float | None
    export: Path
    course_page: Path


@job("demo")
def demo(*, out: Path | str | None = None, patients: int | None = None, minutes: float | None = None) -> DemoResult:
    """Follow a simulated patient's course. Given `patients` or `minutes`, also train a network on others."""
    trains = patients is not None or minutes is not None
    patients, minutes = _PATIENTS if patients is None else patients, _MINUTES if minutes is None else minutes
    if patients < 4 or not minutes > 0:
        raise InputError("The demo needs --patients of 4 or more, to leave one to test on, and --minutes above 0.")
    fresh = (Path("cbct2ct-demo" + (f"-{number}" if number > 1 else "")) for number in count(1))
    folder = (Path(out) if out else next(path for path in fresh if not path.exists())).resolve()
    if is_taken(folder):
        raise InputError(f"{folder} is not empty. Choose a new folder.")
    result = follow_course(folder)
    if not trains:
        return result
    logger.info("The course's page is ready: %s", result.course_page)
    before, after = _train_and_score(folder, patients, minutes)
    return replace(result, report=folder / REPORT_FILE, cbct_mae_hu=before, mae_hu=after)


def follow_course(folder: Path) -> DemoResult:
    """Write a simulated patient's export into `folder`, and run `course` on it."""
    logger.info("Simulating a prostate patient who loses weight: a plan, and %d weekly CBCTs", len(story.DAYS))
    with atomic_folder(export := folder / "export") as partial:
        _write_export(partial)
    logger.info("Running: cbct2ct course %s --out %s", export, folder / "results")
    (found,) = course(export, out=folder / "results")
    raise_failures(found.outcomes)
    if found.verdict == "fail" or not found.folder:
        raise Cbct2ctError(found.record.advice)
    logger.info("%s", found.record.advice)
    page = found.folder / COURSE_PAGE
    return DemoResult(found.outcomes[-1].folder / REPORT_FILE, page, None, None, export, page)


def _write_export(folder: Path) -> None:
    """What a clinic would export, and a manifest that names the cases and marks them as simulated."""
    patient, rows = story.SimulatedPatient(), []
    export = SimulatedExport(folder, patient.ct, story.PLANNING_DATE)
    beams, gy = _planned(patient.ct)
    export.add_plan(patient.structures(), beams, gy, fractions=story.FRACTIONS, prescription_gy=story.PRESCRIPTION_GY)
    for day in story.DAYS:
        case, scan = f"fraction_{day.fraction:02d}", patient.scan(day)
        export.add_cbct(case, scan.cbct, matrix_of(scan.cbct_to_ct), story.date_of_fraction(day.fraction))
        rows.append({"case": case, "cbct": case, "ct": ".", "simulated": "yes"})
    for fraction in range(1, story.DAYS[-1].fraction + 1):
        export.add_record(fraction, story.date_of_fraction(fraction))
    write_csv(folder / "manifest.csv", rows)


def _planned(ct: sitk.Image) -> tuple[list[Beam], sitk.Image]:
    """Our own engine stands in for a planning system. The isocentre gets the prescription."""
    density, beams = planned_density(ct, [], ct), story.conformal_beams(1.0)
    coarse = sitk.BinShrink(density, (2, 2, 1))
    (gy,) = calculate_doses(beams, [density], coarse)
    units = story.PRESCRIPTION_GY / gy.EvaluateAtPhysicalPoint(beams[0].isocentre_mm)
    return story.conformal_beams(units), sitk.Mask(gy * units, sitk.BinaryFillhole(coarse > TISSUE_DENSITY))


def _train_and_score(folder: Path, patients: int, minutes: float) -> tuple[float, float]:
    """The test patients' mean error in HU, before and after."""
    logger.info("1 of 4: generating %d patients and their CBCTs", patients)
    manifest = _generate_cohort(folder / "patients", patients)
    logger.info("2 of 4: preparing the pairs")
    prepare(manifest, bundle=_BUNDLE, out=folder / "prepared").raise_failures()
    logger.info("3 of 4: training for %g minutes", minutes)
    train(_BUNDLE, data=folder / "prepared", out=folder / "run", preset="compact", minutes=minutes)
    logger.info("4 of 4: converting and scoring the test patients")
    converted = convert_test_cases(folder / "run", data=folder / "prepared", out=folder / "converted")
    about = f"The compact network trained for {minutes:g} minutes on generated patients. It never saw the ones below."
    evaluation = evaluate(converted, folder / "prepared", out=folder, title="cbct2ct demo", introduction=about)
    return evaluation.summary(CBCT)["mae_hu"].mean, evaluation.summary(None)["mae_hu"].mean


def _generate_cohort(folder: Path, patients: int) -> Path:
    """Each planning CT stays in its own frame, so `prepare` has to find its place as it would in a clinic."""
    rows = []
    for number in range(1, patients + 1):
        case, ct = f"patient_{number:02d}", generate_patient("pelvis", number, length_mm=180.0)
        pair = simulate_pair(ct, number, length_mm=SCAN_LENGTH_MM, severity=(0.75, 1.0), field_radius_mm=205.0)
        files = {"cbct": f"{case}/cbct.nii.gz", "ct": f"{case}/ct.nii.gz"}
        for name, image in zip(files.values(), (pair.cbct, ct), strict=True):
            write_image(as_whole_numbers(image), folder / name)
        rows.append({"case": case, **files, "scanner": "simulated", "simulated": "yes"})
    write_csv(folder / "manifest.csv", rows)
    return folder / "manifest.csv"
