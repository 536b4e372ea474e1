import logging
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import SimpleITK as sitk

from cbct2ct.cli.app import main
from cbct2ct.conversion import converter
from cbct2ct.io.manifest import write_csv
from cbct2ct.simulation.pairs import simulate_pair
from cbct2ct.simulation.phantoms import generate_patient
from cbct2ct.transforms import pair
from cbct2ct.workflows.prepare import prepare
from cbct2ct.workflows.train import train
from remembering import remembering
from small_jobs import COARSE, TINY, constant_bundle

# Each worker takes a whole file at a time, so that no module's fixture is built twice. With the slowest files first,
# the workers end together.
SLOWEST = """
test_docs.py node/test_serve.py courses/test_course.py conversion/test_guided.py workflows/test_bundles.py
cli/test_process.py training/test_parts.py conversion/test_verdicts.py workflows/test_own_bundles.py
conversion/test_dose_jobs.py training/test_train.py test_api.py workflows/test_commission.py
transforms/test_contract.py released/test_0_2_0.py training/test_pairing.py
"""


def pytest_collection_modifyitems(items):
    places = {Path(__file__).parent / name: place for place, name in enumerate(SLOWEST.split())}
    items.sort(key=lambda item: places.get(item.path, len(places)))


@pytest.fixture(scope="session")
def real_data():
    """The folder of real scans that CBCT2CT_DATA names. Tests that need it are skipped without it."""
    if not os.environ.get("CBCT2CT_DATA"):
        pytest.skip("CBCT2CT_DATA is not set")
    return Path(os.environ["CBCT2CT_DATA"])


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run the command in this process, and give its `status`, `out` and `err`."""

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["cbct2ct", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        out, err = capsys.readouterr()
        return SimpleNamespace(status=stop.value.code or 0, out=out, err=err)

    return run


@pytest.fixture(scope="session")
def manifest(tmp_path_factory):
    """Six small aligned pairs from two scanners: two for each split."""
    folder, rows = tmp_path_factory.mktemp("cohort"), []
    for number, split in enumerate(["train", "train", "val", "val", "test", "test"]):
        case, ct = f"Secret{number}", generate_patient("pelvis", number, spacing_mm=(4, 4, 4), length_mm=80)
        day = simulate_pair(ct, number, pixel_mm=4.0, length_mm=24, severity=0.8, field_radius_mm=220)
        for role in ("cbct", "ct"):
            sitk.WriteImage(getattr(day, role), folder / f"{case}_{role}.nii")
        files = {role: f"{case}_{role}.nii" for role in ("cbct", "ct")}
        about = {"patient": f"Private{number}", "split": split, "scanner": ["Linac_A", "$Linac_B"][number % 2]}
        rows.append({"case": case, **files, **about, "aligned": "yes", "simulated": "yes"})
    write_csv(folder / "pairs.csv", rows)
    return folder / "pairs.csv"


@pytest.fixture(scope="session")
def prepared(manifest, tmp_path_factory):
    result = prepare(manifest, bundle="cervical_pelvis", out=tmp_path_factory.mktemp("prepared"), overrides=COARSE)
    result.raise_failures()
    return result.folder


@pytest.fixture(scope="session")
def run(prepared, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    train("cervical_pelvis", data=prepared, out=folder, preset="compact", overrides=TINY)
    return folder


@pytest.fixture(scope="session")
def identity(tmp_path_factory):
    return constant_bundle(tmp_path_factory.mktemp("bundles") / "identity")


@pytest.fixture(scope="module")
def remembering_steps():
    steps = (pair, "align"), (converter, "infer_volume")
    return [(owner, name, remembering(getattr(owner, name))) for owner, name in steps]


@pytest.fixture
def shared_steps(remembering_steps, monkeypatch):
    """A module's tests with this register a pair, and run a network on a volume, once for each different input.

    It is not for a test that compares two runs, since the second would only repeat the first's answer.
    """
    for step in remembering_steps:
        monkeypatch.setattr(*step)


@pytest.fixture
def logged(caplog, monkeypatch):
    """The package's messages, which the command line stops from reaching pytest."""
    monkeypatch.setattr(logging.getLogger("cbct2ct"), "propagate", True)
    caplog.set_level(logging.INFO, "cbct2ct")
    return caplog


@pytest.fixture
def tool():
    """Run an outside program. Without it the test is skipped, except in CI, where it must be there."""

    def run(name, *arguments):
        if not shutil.which(name):
            (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{name} is not installed")
        return subprocess.run([name, *map(str, arguments)], capture_output=True, text=True, errors="replace")

    return run


@pytest.fixture
def browser(tool):
    """Open a page in Chromium, on a laptop's screen. A request or a complaint on the console fails the test."""
    from playwright.sync_api import sync_playwright

    tool("chromium", "--version")
    quiet, faults = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"], []
    with sync_playwright() as driver:
        chromium = driver.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)
        page, opened = chromium.new_page(viewport={"width": 1366, "height": 700}), set()
        page.on("console", lambda message: faults.append(message.text))
        page.on("pageerror", faults.append)
        page.on("request", lambda request: request.is_navigation_request() or faults.append(request.url))
        page.on("framenavigated", lambda frame: opened.add(frame.url.partition(":")[0]))

        def show(path):
            page.goto(path.as_uri())
            page.wait_for_selector("#viewer[aria-busy=false]")
            return page

        yield show
    assert faults == [] and opened == {"file"}


@pytest.fixture
def dicom_errors(tool):
    """What `dciodvfy` finds wrong with a file. Debian's is older than the attribute Synthetic Data."""

    def run(path, iod="CTImage"):
        report = tool("dciodvfy", path).stderr
        assert iod in report
        return [line for line in report.splitlines() if "Error" in line and "(0x0008,0x001c)" not in line]

    return run
