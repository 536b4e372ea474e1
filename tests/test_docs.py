"""The tutorial runs as written. Every other example runs on small generated scans, and gives their known answers."""

import csv
import doctest
import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import nbformat
import numpy as np
import pytest
import SimpleITK as sitk
import torch
from nbclient import NotebookClient
from scipy import ndimage

import cbct2ct
import dicom_files
import rt_files as rt
from cbct2ct.io.manifest import write_csv
from cbct2ct.simulation.phantoms import generate_patient
from cbct2ct.workflows.convert import convert
from cbct2ct.workflows.train import train
from clinic_export import Export
from forked import forked_torchrun, run_forked
from manual import ROOT, TUTORIAL, blocks, follow_tutorial, is_quote_of
from small_jobs import COARSE, TINY, as_options, ball, voxels, weights
from structure_files import ellipse, structure_set

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("bundles/*/docs/README.md"))]
PAGES += [ROOT / "data_manifests" / "README.md"]
# These install, download, or need Docker or a second machine. The demo, `compare` and `serve` have tests of their own.
NOT_RUN = re.compile(
    r"pip |python3\.14 -m venv|\.venv/|\.ci/|docker |sudo |.* --nnodes |cbct2ct (fetch-weights|demo|compare |serve )"
)
SMALLER = {r"--minutes \d+": "--minutes 0.01", r"--patients \d+": "--patients 2", r"--pairs \d+": "--pairs 1"}
OUTPUT = re.compile(r"--(?:out|output_dir|manifest) (\S+)")
# The tutorial has its own inputs, and so has commissioning, in its own tests.
WITH_EXAMPLES = [
    page
    for page in PAGES
    if page.name not in (TUTORIAL.name, "commissioning.md") and {"sh", "python"} & dict(blocks(page)).keys()
]

pytestmark = pytest.mark.usefixtures("shared_steps")


@pytest.fixture(scope="module")
def inputs(tmp_path_factory, manifest, prepared, run):
    """By the names that the docs give them."""
    folder = tmp_path_factory.mktemp("inputs")
    export = Export(folder / "export")
    rt.saved(export.registration(), folder / "export" / "rt" / "reg")
    dicom_files.zip_folder(export.folder, folder / "export.zip")
    copies = {"cbct": "cbct", "planning_ct": "ct", "planning_cts": "ct"}
    for name, source in copies.items():
        shutil.copytree(export.folder / source, folder / name)
    x, y, z = export.ct.TransformContinuousIndexToPhysicalPoint([(count - 1) / 2 for count in export.ct.GetSize()])
    outline = [ellipse(z + 4 * step, 200, 140, centre=(x, y)) for step in range(-17, 18)]
    external = structure_set([("Body", "EXTERNAL", outline)], frame="ct", drawn_on="ct", name="outline")
    rt.saved(external, folder / "planning_ct" / "rs")
    for name, source in {"RP": "rp", "RS": "rs", "REG": "reg", "RD": "rd", "RD_ct": "rd", "reference": "rd"}.items():
        shutil.copy(export.folder / "rt" / source, folder / f"{name}.dcm")
    rt.saved(rt.dose(export.dose * 1.01), folder / "evaluated.dcm")
    on_cbct = sitk.Resample(export.dose, export.day.cbct[::2, ::2], export.day.cbct_to_ct)
    rt.saved(rt.dose(on_cbct, frame="cbct", name="recalculated"), folder / "RD_sct.dcm")
    write_csv(
        folder / "doses.csv", [{"case": "a", "ct_dose": "RD.dcm", "sct_dose": "evaluated.dcm", "rtstruct": "RS.dcm"}]
    )
    images = {"cbct": export.day.cbct, "sct": export.day.cbct, "ct_on_cbct": export.day.ct, "dose": export.dose}
    images |= {
        "ct": export.ct,
        "evaluated": export.dose,
        "masks/high": export.dose > 10,
        "scans/monday": export.day.cbct[::2, ::2],
    }
    for name, image in images.items():
        (folder / name).parent.mkdir(exist_ok=True)
        sitk.WriteImage(image, folder / f"{name}.nii.gz")
    sitk.WriteImage(generate_patient("pelvis", 1, spacing_mm=(4, 4, 4), length_mm=60), folder / "planning_cts/ct.nii")
    shutil.copy(ROOT / "data_manifests" / "site.yaml", folder)
    shutil.copy(shutil.copytree(manifest.parent, folder / "pairs") / manifest.name, folder / "pairs" / "manifest.csv")
    shutil.copytree(prepared, folder / "prepared")
    for name in ("run", "run1", "run2"):
        shutil.copytree(run, folder / name)
    train("cervical_pelvis", data=prepared, out=folder / "run3", preset="compact", overrides=TINY | {"seed": 3})
    convert(manifest, bundle=run, out=folder / "converted")
    for name in ("other", "third"):
        shutil.copytree(folder / "converted", folder / name)
    ptv_gy = sitk.GetArrayFromImage(export.dose)[ball(export.dose, export.isocentre, 22)].mean()
    return SimpleNamespace(folder=folder, export=export, ptv_gy=ptv_gy)


def made_small(line):
    line = line.partition(" #")[0].rstrip()
    for pattern, replacement in SMALLER.items():
        line = re.sub(pattern, replacement, line)
    if re.search(r"(cbct2ct|run) simulate", line):
        return f"{line} --length-mm 12"
    if (
        "my_pelvis" not in line
        and "ct_guided" not in line
        and (job := re.search(r"(?:cbct2ct|run) +(prepare|train)", line))
    ):
        options = as_options(COARSE if job[1] == "prepare" else TINY | {"stage_shrink": [4, 2, 1]})
        # After a few steps, only the compact network's output passes the checks.
        return f"{line} {shlex.join(options)}" + " --preset compact" * ("cbct2ct train" in line)
    return line


def run_in_a_process(line, variables, status):
    """Bash works out the line's words. Gives the standard output."""
    words = subprocess.check_output(["bash", "-ec", f"{variables}printf '%s\\0' {line}"], text=True)
    match words.split("\0")[:-1]:
        case "python", "-m", *arguments:
            return run_forked(*arguments, status=status)[0]
        case "torchrun", *arguments:
            return forked_torchrun(*arguments, status=status)[0]
    return pytest.fail(f"No test runs `{line}`")


def read_json(path):
    return json.loads(path.read_text("utf-8"))


def read_rows(path):
    return list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))


def figures_after(label, printed):
    """The numbers in the first printed row that starts so."""
    return [*map(float, re.findall(r"[+-]?\d+\.\d+", re.search(rf"^{label} (.*)", printed, re.MULTILINE)[1]))]


class Expected:
    """What each job must have printed, and written to `out`, given the `inputs`. A job without a method fails."""

    def __init__(self, inputs, line, printed):
        self.day, self.ptv_gy, self.given = inputs.export.day, inputs.ptv_gy, inputs.export
        self.line, self.printed, self.out = line, printed, next(map(Path, OUTPUT.findall(line)), None)

    def check(self):
        job = re.search(r"(?:cbct2ct|monai\.bundle run) +(?:--)?([\w-]+)", self.line)[1].replace("-", "_")
        getattr(self, {"inference": "convert", "training": "train"}.get(job, job))()

    def error_hu(self, image):
        """Against the true CT of the export's day, in its body."""
        true = sitk.GetArrayFromImage(self.day.ct)
        found = sitk.GetArrayFromImage(sitk.Resample(image, self.day.ct, outputPixelType=sitk.sitkFloat32))
        return np.abs(found - true)[(true > -500) & (sitk.GetArrayFromImage(self.day.cbct) > -1000)].mean()

    def version(self):
        assert self.printed.strip() == cbct2ct.__version__

    def bundles(self):
        folders = [line.split()[-1] for line in self.printed.splitlines() if os.sep in line]
        assert folders and all(Path(one, "configs", "train.yaml").is_file() for one in folders)

    def inspect(self):
        if "--json" in self.line:
            (case,) = json.loads(self.printed)["cases"]
            assert (case["link"], case["problem"], len(case["inputs"])) == ("registration", None, 6)
            return
        assert re.search(r"^cbct-20240311-.* ready", self.printed, re.MULTILINE)
        assert "1 case(s), 0 problem(s)" in self.printed and ("ID-4711" in self.printed) == ("--identify" in self.line)
        assert not self.out or [row["case"][:13] for row in read_rows(self.out)] == ["cbct-20240311"]

    def convert(self):
        """Gives the cases that this command did."""
        folders = [self.out / row["case"] for row in read_rows(self.out / "summary.csv")]
        assert folders
        for folder in folders:
            result, hu = read_json(folder / "result.json"), voxels(folder / "sct.nii.gz")
            assert result["case"] in (folder / "report.html").read_text("utf-8")
            assert result["verdict"] != "fail" and hu.min() <= -1000 and abs(np.median(hu[hu > -500])) < 300
            if result["planning_ct_used"]:
                assert self.error_hu(sitk.ReadImage(folder / "sct.nii.gz")) < self.error_hu(self.day.cbct) / 2
            if result["used"]["cbct"][0]["uid"]:
                assert len(list(folder.glob("dicom/*.dcm"))) >= self.day.cbct.GetDepth()
        return folders

    def dose(self):
        """The patient is as planned, so the dose is too."""
        (folder,) = self.convert()
        result = read_json(folder / "result.json")
        ptv = result["dose"]["structures"][0]
        assert result["plan_verdict"] == "pass" and ptv["name"] == "PTV"
        assert [ptv[day]["dmean_gy"] for day in ("planned", "today")] == pytest.approx([self.ptv_gy] * 2, rel=0.01)
        assert figures_after("PTV +D95", self.printed)[0] == pytest.approx(ptv["planned"]["d95_gy"], abs=0.01)

    def course(self):
        self.dose()
        (course,) = map(read_json, self.out.glob("course-*/course.json"))
        assert (course["action"], course["fractions_delivered"]) == ("finished", 1) and course["advice"] in self.printed
        assert course["structures"][0]["delivered"]["dmean_gy"] == pytest.approx(self.ptv_gy, rel=0.01)
        assert {one.name for one in (self.out / course["course"]).iterdir()} >= {"course.html", "rtdose_delivered.dcm"}

    def gamma(self):
        """The two doses are equal, or 1% apart."""
        passed, mean = figures_after("(?:2%/2|1%/1) mm", self.printed)
        assert passed == 100 and (0.05 < mean < 0.5 if "evaluated.dcm" in self.line else mean < 0.01)
        assert "--map" not in self.line or np.nanmax(voxels("gamma.nii.gz")) < 0.01

    def dvh(self):
        if "--json" in self.line:
            (found,), gy = json.loads(self.printed), sitk.GetArrayFromImage(self.given.dose)
            assert found["volume_cc"] == pytest.approx((gy > 10).sum() * 0.4**3)
            assert found["dmean_gy"] == pytest.approx(gy[gy > 10].mean(), rel=0.03)
            return
        volume_cc, _, _, mean_gy, *_ = figures_after("PTV", self.printed)
        assert (volume_cc, mean_gy) == pytest.approx((4 / 3 * np.pi * 2.2**3, self.ptv_gy), rel=0.02)
        assert float(read_rows(Path("curves.csv"))[0]["volume_cc"]) == pytest.approx(volume_cc, abs=0.01)

    def compare_dose(self):
        """The cohort's dose is 1% higher; the single patient's is the same, in the CBCT's frame."""
        assert figures_after("PTV D95", self.printed)[0] == pytest.approx(int("doses.csv" in self.line), abs=0.1)
        assert min(figures_after("(?:a|patient)", self.printed)) > 98
        assert "PTV" in (self.out / "report.html").read_text("utf-8")

    def mask(self):
        found = voxels(self.out) > 0
        if "external" in self.line:  # The drawn ellipse holds the body, and some air.
            y, x = ((np.arange(count) - (count - 1) / 2) * 2.5 for count in found.shape[1:])
            radius, body = np.hypot(x / 200, y[:, None] / 140), sitk.GetArrayFromImage(self.given.ct) > -500
            assert found[body & (radius < 0.98)].all() and not found[:, radius > 1.02].any()
            assert found.sum() > 1.1 * body.sum()
        else:
            body = sitk.GetArrayFromImage(self.day.ct) > -500
            assert 2 * (found & body).sum() / (found.sum() + body.sum()) > 0.9

    def register(self):
        found = sitk.ReadTransform(self.out / "transform.h5").TransformPoint((0, 0, 0))
        assert found == pytest.approx(self.given.isocentre, abs=1)
        assert self.error_hu(sitk.ReadImage(self.out / "ct_on_cbct.nii.gz")) < 25

    def evaluate(self):
        if "sct.nii.gz" in self.line:  # That is the raw CBCT.
            cbct, true = map(sitk.GetArrayFromImage, (self.day.cbct, self.day.ct))
            body = ndimage.binary_fill_holes(true > -500, axes=(1, 2))
            mae_hu = np.abs(cbct - true)[body].mean()
            assert figures_after("Synthetic CT", self.printed)[0] == pytest.approx(mae_hu, rel=0.1)
            return
        assert "Cases: 2. Split: test." in self.printed and "simulated" in self.printed
        if "--against" in self.line:  # Those runs are copies.
            assert figures_after("converted", self.printed) == figures_after("third", self.printed) != []
            assert "cervical_paper" in self.printed
            return
        pairs = [[voxels(f"pairs/Secret{case}_{role}.nii") for role in ("cbct", "ct")] for case in (4, 5)]
        mae_hu = np.mean([np.abs(cbct - ct)[(ct > -500) & (cbct > -1000)].mean() for cbct, ct in pairs])
        assert figures_after("CBCT", self.printed)[0] == pytest.approx(mae_hu, rel=0.1)
        if self.out:
            assert {row["case"] for row in read_rows(self.out / "cases.csv")} == {"Secret4", "Secret5"}
            assert "Secret4" in (self.out / "report.html").read_text("utf-8")

    def simulate(self):
        rows = read_rows(self.out / "manifest.csv")
        assert len(rows) >= 2 and {row["simulated"] for row in rows} == {"yes"}
        for cbct, ct in ((voxels(self.out / row["cbct"]), voxels(self.out / row["ct"])) for row in rows):
            assert 10 < np.abs(cbct - ct)[ct > -500].mean() < 600 and np.corrcoef(cbct.flat, ct.flat)[0, 1] > 0.7

    def prepare(self):
        out = self.out or Path(re.search(r"--dataset_dir (\S+)", self.line)[1])
        rows, listed = read_rows(out / "summary.csv"), (out / "datalist.json").read_text("utf-8")
        assert rows and all(row["verdict"] != "fail" and f'"{row["case"]}"' in listed for row in rows)
        assert (out / "review.html").read_text("utf-8").count("data:image/") >= len(rows)

    def train(self):
        assert all(torch.isfinite(one).all() for one in weights(self.out).values())
        record = read_json(self.out / "training.json")
        assert record["finished"] and record["steps"] > 0
        # A few steps cannot gain much, but must not spoil the CBCT.
        assert all(0 < one["mae_hu"] < 2 * one["cbct_mae_hu"] for one in record["validations"])

    def export(self):
        (metadata,) = self.out.glob("*/configs/metadata.json")
        run = Path(re.search(r"export (\S+)", self.line)[1])
        torch.testing.assert_close(weights(metadata.parents[1]), weights(run))
        assert "--authors" not in self.line or "Your institution" in read_json(metadata)["authors"]


def check_python(inputs, code, names):
    """What an example has written, or has left in its variables."""
    if out := re.search(r'(?:out=|"output_dir": )"(\w+)"', code):
        (folder,) = Expected(inputs, f"--out {out[1]}", "").convert()
        assert ("dose" in read_json(folder / "result.json")) == ("dose=True" in code)
    if "convert_image" in code:
        error_hu = Expected(inputs, "", "").error_hu
        assert error_hu(sitk.ReadImage("synthetic.nii.gz")) < error_hu(inputs.export.day.cbct) / 2
    if "cbct2ct.evaluate" in code:  # Its two runs are copies.
        assert (
            100 < names["result"].summary("full")["mae_hu"].mean == names["result"].summary("MAE only")["mae_hu"].mean
        )
    if "bundle.load" in code:
        torch.testing.assert_close(names["network"].state_dict(), weights(Path("run")))


def test_the_tutorial_runs_as_written_and_offline(cli, tmp_path, monkeypatch, dicom_errors):
    def run(line):
        result = cli(*shlex.split(line)[1:])
        assert result.status == 0, result.err
        return result.out, result.err

    monkeypatch.chdir(tmp_path)
    for owner, name in (socket.socket, "connect"), (socket.socket, "sendto"), (socket, "getaddrinfo"):
        monkeypatch.setattr(owner, name, lambda *_, **__: pytest.fail("It used the network."))
    follow_tutorial(run, tmp_path)
    (day,) = Path("today").glob("*/sct.nii.gz")
    hu, gy = sitk.ReadImage(day), sitk.ReadImage(day.with_name("dose_estimate.nii.gz"))
    prostate = sitk.GetArrayFromImage(sitk.Resample(gy, hu)) > 81
    soft = (values := sitk.GetArrayFromImage(hu)[prostate])[values > 0]
    assert len(soft) > 1000 and np.median(soft) == pytest.approx(45, abs=8)
    objects = {"planning/CT0001": "CTImage", "planning/RS": "RTStructureSet", "planning/RP": "RTPlan"}
    objects |= {"planning/RD": "RTDose", "fraction_01/REG": "SpatialRegistration", "records/RT01": "RTBeamsTreatment"}
    for name, kind in objects.items():
        assert dicom_errors(f"demo/export/{name}.dcm", kind) == []


@pytest.mark.parametrize(
    ("printed", "fits"),
    [("CTV  D2  88.1 Gy  past", True), ("CTV D2 87.1 Gy past", False), ("PTV D2 88.3 Gy past", False), ("CTV", False)],
)
def test_a_quote_must_have_the_printed_words_and_figures(printed, fits):
    assert is_quote_of("CTV ... 88.30 Gy ...", printed) == fits


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_the_examples_run(page, inputs, cli, tmp_path, monkeypatch):
    examples = [(language, code) for language, code in blocks(page) if language in ("sh", "python")]
    outputs = set(OUTPUT.findall("".join(code for _, code in examples)))
    for path in inputs.folder.iterdir():
        if path.name not in outputs:
            (tmp_path / path.name).symlink_to(path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    variables = ""
    if "mine.yaml" in page.read_text("utf-8"):
        Path("mine.yaml").write_text("".join(code for language, code in blocks(page) if language == "yaml"))
    for language, code in examples:
        if language == "python":
            exec(code, names := {})
            check_python(inputs, code, names)
            continue
        for line in (line for line in code.replace("\\\n", "").splitlines() if not NOT_RUN.match(line)):
            status = int(stated[1]) if (stated := re.search(r"# exit status (\d)", line)) else 0
            if re.match(r"\w+=", line):
                variables += f"{line}; "
                continue
            if line.startswith("cbct2ct "):
                words = shlex.split(made_small(line))[1:]
                result = cli(*(next(Path().glob(word)) if "*" in word else word for word in words))
                assert result.status == status, (line, result.err)
                printed = result.out
            else:
                printed = run_in_a_process(made_small(line), variables, status)
            if status == 0:
                Expected(inputs, line.partition(" #")[0], printed).check()


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.relative_to(ROOT).as_posix())
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings], (path, anchor)


def test_the_notebook_runs_and_learns(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    notebook = nbformat.read(ROOT / "docs" / "change_a_bundle.ipynb", as_version=4)
    for cell in notebook.cells:
        cell.source = cell.source.replace("length_mm=30", "length_mm=12").replace("epochs: [4]", "epochs: [2]")
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    shown = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any("image/png" in one for one in shown) and shown[-1]["text/plain"] == "'SegResNet'"
    scores = json.loads((tmp_path / "zoo/my_pelvis/configs/metadata.json").read_text())["eval_metrics"]
    assert scores["validation_mae_hu"] < scores["validation_cbct_mae_hu"] and "test_mae_hu" in scores


def test_every_page_and_command_is_in_the_manual(cli):
    readme, manual = PAGES[0].read_text("utf-8"), "".join(page.read_text("utf-8") for page in PAGES)
    assert all(f"(docs/{page.name})" in readme for page in ROOT.glob("docs/*.md"))
    commands = re.findall(r"^  (\S+)", cli("--help").out.partition("Commands:")[2], re.MULTILINE)
    assert len(commands) > 15 and [name for name in commands if f"cbct2ct {name}" not in manual] == []


def test_the_examples_in_the_jobs_docstrings_run(inputs, tmp_path, monkeypatch):
    for path in inputs.folder.iterdir():
        (tmp_path / path.name).symlink_to(path)
    monkeypatch.chdir(tmp_path)
    runner = doctest.DocTestRunner()
    for name in sorted(name for name in cbct2ct.__all__ if name.islower()):  # `prepare` comes before `train`.
        names = {"cbct2ct": cbct2ct, "sitk": sitk}
        failed, tried = runner.run(
            doctest.DocTestParser().get_doctest(getattr(cbct2ct, name).__doc__, names, name, None, 0)
        )
        assert tried and not failed, name
