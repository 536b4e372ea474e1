"""Every command and Python example of the docs runs, page by page and in order, on small generated scans."""

import doctest
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import numpy as np
import pytest
import SimpleITK as sitk
from nbclient import NotebookClient

import cbct2ct
import dicom_files
import rt_files as rt
from cbct2ct.io.manifest import write_csv
from cbct2ct.simulation.phantoms import generate_patient
from cbct2ct.workflows.convert import convert
from cbct2ct.workflows.train import train
from clinic_export import Export
from small_jobs import COARSE, LOCAL_RENDEZVOUS, TINY, as_options, voxels
from structure_files import ellipse, structure_set

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("bundles/*/docs/README.md"))]
PAGES += [ROOT / "data_manifests" / "README.md"]
# These install, download, or need Docker or a second machine. The demo, `compare` and `serve` have tests of their own.
NOT_RUN = re.compile(
    r"pip |python3\.14 -m venv|\.venv/|\.ci/|docker |sudo |.* --nnodes |cbct2ct (fetch-weights|demo|compare |serve )"
)
SMALLER = {r"--minutes \d+": "--minutes 0.01", r"--patients \d+": "--patients 2", r"--pairs \d+": "--pairs 1"}
OUTPUT = re.compile(r"--(?:out|output_dir|manifest) (\S+)")


@pytest.fixture(scope="module")
def inputs(tmp_path_factory, manifest, prepared, run):
    """By the names that the docs give them."""
    folder = tmp_path_factory.mktemp("inputs")
    export = Export(folder / "export")
    rt.saved(export.registration(), folder / "export" / "rt" / "reg")
    dicom_files.zip_folder(export.folder, folder / "export.zip")
    copies = {"cbct": "cbct", "cbct_with_gap": "cbct", "planning_ct": "ct", "same_day_ct": "ct", "planning_cts": "ct"}
    for name, source in copies.items():
        shutil.copytree(export.folder / source, folder / name)
    sorted((folder / "cbct_with_gap").iterdir())[5].unlink()
    dicom_files.write_series(folder / "other_patients_ct", export.ct, kind="ct", patient="ID-0815")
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
    return folder


def made_small(line):
    line = line.partition(" #")[0].rstrip()
    for pattern, replacement in SMALLER.items():
        line = re.sub(pattern, replacement, line)
    line = line.replace("torchrun", f"torchrun {shlex.join(LOCAL_RENDEZVOUS)}")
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


def assert_it_made_something(line, printed):
    """What a command was asked to write is there, and a converted case holds a body."""
    if "--json" in line:
        assert json.loads(printed), line
    paths = [*map(Path, OUTPUT.findall(line))]
    assert paths or printed.strip() or not line.startswith("cbct2ct "), line
    for path in paths:
        assert any(one.is_file() and one.stat().st_size for one in (path, *path.rglob("*"))), line
        for record in path.glob("[!.]*/result.json"):
            assert all(record.with_name(name).is_file() for name in ("sct.nii.gz", "report.html")), line
            hu = voxels(record.with_name("sct.nii.gz"))
            assert hu.min() <= -1000 and abs(np.median(hu[hu > -500])) < 300, line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_the_examples_run(page, inputs, cli, tmp_path, monkeypatch):
    blocks = re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)
    outputs = set(OUTPUT.findall("".join(code for _, code in blocks)))
    for path in inputs.iterdir():
        if path.name not in outputs:
            (tmp_path / path.name).symlink_to(path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    variables = ""
    if "mine.yaml" in (text := page.read_text("utf-8")):
        Path("mine.yaml").write_text("".join(re.findall(r"^```yaml\n(.*?)^```", text, re.DOTALL | re.MULTILINE)))
    for language, code in blocks:
        if language == "python":
            exec(code, {})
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
                result = subprocess.run(["bash", "-c", variables + made_small(line)], capture_output=True, text=True)
                assert result.returncode == status, (line, result.stderr)
                printed = result.stdout
            if status == 0:
                assert_it_made_something(line.partition(" #")[0], printed)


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
    for path in inputs.iterdir():
        (tmp_path / path.name).symlink_to(path)
    monkeypatch.chdir(tmp_path)
    runner = doctest.DocTestRunner()
    for name in sorted(name for name in cbct2ct.__all__ if name.islower()):  # `prepare` comes before `train`.
        names = {"cbct2ct": cbct2ct, "sitk": sitk}
        failed, tried = runner.run(
            doctest.DocTestParser().get_doctest(getattr(cbct2ct, name).__doc__, names, name, None, 0)
        )
        assert tried and not failed, name
