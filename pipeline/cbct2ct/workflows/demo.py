"""The whole job on generated patients."""

import logging
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from cbct2ct.core.grids import as_whole_numbers
from cbct2ct.core.process import job
from cbct2ct.errors import InputError
from cbct2ct.io.atomic import is_taken
from cbct2ct.io.dicom.writer import write_generated_series
from cbct2ct.io.images import write_image
from cbct2ct.io.manifest import write_csv
from cbct2ct.metrics.results import CBCT
from cbct2ct.simulation.pairs import simulate_pair
from cbct2ct.simulation.phantoms import generate_patient
from cbct2ct.store.results import REPORT_FILE, raise_failures
from cbct2ct.workflows.convert import convert, convert_test_cases
from cbct2ct.workflows.evaluate import evaluate
from cbct2ct.workflows.prepare import prepare
from cbct2ct.workflows.train import train

_BUNDLE = "cervical_pelvis"
_SCAN_LENGTH_MM = 72.0

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class DemoResult:
    """The demo's two reports, and the test patients' error before and after."""

    guided_report: Path
    report: Path
    cbct_mae_hu: float
    mae_hu: float


@job("demo")
def demo(*, out: Path | str | None = None, patients: int = 10, minutes: float = 2.0) -> DemoResult:
    """Convert a generated patient with the shipped weights. Then train the compact network on others, and score it."""
    if patients < 4 or not minutes > 0:
        raise InputError("The demo needs --patients of 4 or more, to leave one to test on, and --minutes above 0.")
    fresh = (Path("cbct2ct-demo" + (f"-{number}" if number > 1 else "")) for number in count(1))
    folder = (Path(out) if out else next(path for path in fresh if not path.exists())).resolve()
    if is_taken(folder):
        raise InputError(f"{folder} is not empty. Choose a new folder.")
    logger.info("1 of 5: a generated patient from DICOM to DICOM, with no training")
    guided_report = _convert_one_day(folder / "guided")
    logger.info("Its report is ready: %s", guided_report)
    logger.info("2 of 5: generating %d patients and their CBCTs", patients)
    manifest = _generate_cohort(folder / "patients", patients)
    logger.info("3 of 5: preparing the pairs")
    prepare(manifest, bundle=_BUNDLE, out=folder / "prepared").raise_failures()
    logger.info("4 of 5: training for %g minutes", minutes)
    train(_BUNDLE, data=folder / "prepared", out=folder / "run", preset="compact", minutes=minutes)
    logger.info("5 of 5: converting and scoring the test patients")
    converted = convert_test_cases(folder / "run", data=folder / "prepared", out=folder / "converted")
    story = f"The compact network trained for {minutes:g} minutes on generated patients. It never saw the ones below."
    evaluation = evaluate(converted, folder / "prepared", out=folder, title="cbct2ct demo", introduction=story)
    before, after = (evaluation.summary(image)["mae_hu"].mean for image in (CBCT, None))
    return DemoResult(guided_report, folder / REPORT_FILE, before, after)


def _convert_one_day(folder: Path) -> Path:
    ct = generate_patient("pelvis", 0)
    day = simulate_pair(ct, 3, length_mm=120.0, severity=0.8, field_radius_mm=215.0, motion_mm=4.0)
    for name, image in {"cbct": day.cbct, "ct": ct}.items():
        description = f"Simulated {name.upper()}"
        write_generated_series(image, folder / "dicom" / name, patient="Generated", description=description)
    row = {"case": "patient", "cbct": "dicom/cbct", "ct": "dicom/ct", "simulated": "yes"}
    write_csv(folder / "manifest.csv", [row])
    outcomes = convert(folder / "manifest.csv", out=folder)
    raise_failures(outcomes)
    return outcomes[0].folder / "report.html"


def _generate_cohort(folder: Path, patients: int) -> Path:
    """Each planning CT stays in its own frame, so `prepare` has to find its place as it would in a clinic."""
    rows = []
    for number in range(1, patients + 1):
        case, ct = f"patient_{number:02d}", generate_patient("pelvis", number, length_mm=180.0)
        pair = simulate_pair(ct, number, length_mm=_SCAN_LENGTH_MM, severity=(0.75, 1.0), field_radius_mm=205.0)
        files = {"cbct": f"{case}/cbct.nii.gz", "ct": f"{case}/ct.nii.gz"}
        for name, image in zip(files.values(), (pair.cbct, ct), strict=True):
            write_image(as_whole_numbers(image), folder / name)
        rows.append({"case": case, **files, "scanner": "simulated", "simulated": "yes"})
    write_csv(folder / "manifest.csv", rows)
    return folder / "manifest.csv"
