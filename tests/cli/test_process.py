"""What a command imports, connects to and assumes of its system, each seen in a process of its own."""

import gzip
import json
import os
import re
import shutil
import subprocess
import sys

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
import torch

import dicom_files
import rt_files as rt
from cbct2ct.checks import limits
from small_jobs import COARSE, TINY, as_options, marked_scan, weights

WATCHER = """
import atexit, json, multiprocessing, sys
sockets = []
sys.addaudithook(lambda event, _: sockets.append(event) if event in NETWORK else None)
atexit.register(lambda: print("\\n" + json.dumps([sockets, sorted(sys.modules)])))
multiprocessing.set_start_method("spawn")
from cbct2ct.cli.app import main
main()
"""
NETWORK = [
    f"socket.{name}" for name in ("connect", "sendto", "sendmsg", "getaddrinfo", "gethostbyname", "gethostbyaddr")
]


class Watched:
    """As on Windows, there is no fork, and a pipe has an old code page."""

    def __init__(self, *arguments, status=0, script=WATCHER):
        result = subprocess.run(
            [sys.executable, "-c", script.replace("NETWORK", repr(NETWORK)), *map(str, arguments)],
            capture_output=True,
            encoding="cp1252",
            env=os.environ | {"PYTHONIOENCODING": "cp1252"},
        )
        assert result.returncode == status and "Traceback" not in result.stderr, result.stderr
        self.out, _, last = result.stdout.rstrip().rpartition("\n")
        self.err, (self.sockets, self.modules) = result.stderr, json.loads(last)


def test_the_watcher_sees_a_lookup():
    script = WATCHER.replace("\nmain()", "\nimport socket; socket.getaddrinfo('127.0.0.1', 0)")
    assert Watched(script=script).sockets == ["socket.getaddrinfo"]


def test_a_planning_cts_threads_import_nothing_while_monai_may_walk_through_the_modules(tmp_path):
    sitk.WriteImage(marked_scan()[0], tmp_path / "ct.nii")
    start = """
from pathlib import Path
from cbct2ct.planning_ct.cache import PlanningCTCache, Scan
import threading
main = threading.main_thread()
sys.addaudithook(lambda event, about: event == "import" and threading.current_thread() != main and print(about[0]))
[step.result() for step in PlanningCTCache().start(Scan(Path(sys.argv[1])))[:3]]"""
    assert not Watched(tmp_path / "ct.nii", script=WATCHER.replace("\nmain()", start)).out


def test_help_loads_no_science():
    assert not {"numpy", "SimpleITK", "torch"} & set(Watched("--help").modules)


@pytest.mark.parametrize(
    "line",
    [
        "inspect .",
        "mask dicom --out found.nii.gz",
        "evaluate a.nii a.nii --out scores",
        "gamma dose.dcm dose.dcm",
        "dvh dose.dcm high.nii",
        "compare-dose dose.dcm dose.dcm high.nii --out doses",
    ],
)
def test_light_commands_never_import_torch(line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scan, dose = marked_scan()[0], rt.dose_image(lambda x, y, z: 50 - np.hypot(x, y))
    dicom_files.write_series(tmp_path / "dicom", scan)
    rt.saved(rt.dose(dose), tmp_path / "dose.dcm")
    sitk.WriteImage(scan, "a.nii")
    sitk.WriteImage(dose > 40, "high.nii")
    watched = Watched(*line.split())
    assert watched.out.strip() and not {"torch", "monai"} & set(watched.modules)


# The demo's course is the start of the tutorial, which tests/test_docs.py runs. Small scans will do for training.
ONLY_TRAINING = """
from functools import partial
from cbct2ct.workflows import demo
demo.follow_course = lambda folder: demo.DemoResult(*[folder] * 2, None, None, folder, folder / "course.html")
demo.SCAN_LENGTH_MM = 36.0
demo.generate_patient = partial(demo.generate_patient, spacing_mm=(3, 3, 3))
demo.simulate_pair = partial(demo.simulate_pair, pixel_mm=2.0)
demo.prepare, demo.train = (partial(job, overrides=SETTINGS) for job in (demo.prepare, demo.train))
main()"""


def test_the_demo_trains_offline_to_a_self_contained_report(tmp_path):
    script = WATCHER.replace("\nmain()", ONLY_TRAINING.replace("SETTINGS", repr(COARSE)))
    demo = Watched("demo", "--out", tmp_path, "--patients", 4, "--minutes", 0.02, script=script)
    page = (tmp_path / "report.html").read_text("utf-8")
    assert demo.sockets == [] and demo.out.strip() == str(tmp_path / "report.html") and "HU before" in demo.err
    assert page.count("data:image/png") >= 4 and "://" not in page.replace("http://www.w3.org", "")
    assert demo.err.index("course.html") < demo.err.index("training for")


def test_the_demo_refuses_a_used_folder_and_too_little_training(cli, tmp_path):
    (tmp_path / "mine.txt").touch()
    assert "not empty" in cli("demo", "--out", tmp_path).err
    assert "4 or more" in cli("demo", "--patients", 0).err and "above 0" in cli("demo", "--minutes", 0).err


def test_convert_runs_offline_and_prints_any_name(identity, tmp_path):
    sitk.WriteImage(marked_scan()[0], tmp_path / "a.nii")
    watched = Watched(
        "convert", (tmp_path / "a.nii").rename(tmp_path / "患者.nii"), "--bundle", identity, "--out", tmp_path
    )
    assert watched.sockets == [] and (tmp_path / "患者" / "sct.nii.gz").exists() and "\\u60a3" in watched.out
    assert "cbct2ct.dose.engine.pencil_beam" not in watched.modules  # Only the dose needs it.


def test_spawned_workers_train_the_same_weights(prepared, run, tmp_path):
    options = "--data", prepared, "--preset", "compact", *as_options(TINY), "--workers", 1
    Watched("train", "cervical_pelvis", "--out", tmp_path, *options)
    assert all(torch.allclose(value, weights(run)[name], atol=1e-5) for name, value in weights(tmp_path).items())


def test_a_script_without_a_main_guard_trains_with_workers(prepared, run, tmp_path):
    options = {"data": str(prepared), "out": "run", "preset": "compact", "overrides": TINY | {"workers": 1}}
    (tmp_path / "script.py").write_text(f"import cbct2ct\nprint('ran')\ncbct2ct.train('cervical_pelvis', **{options})")
    result = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert result.returncode == 0 and result.stdout.split().count("ran") == 1, result.stderr
    trained = weights(tmp_path / "run")
    assert all(torch.allclose(value, trained[name], atol=1e-5) for name, value in weights(run).items())


@pytest.fixture
def oversized(tmp_path):
    """A case whose CBCT's header claims 4,096 million voxels."""
    (tmp_path / "in").mkdir()
    header = nibabel.Nifti1Header()
    header.set_data_shape((1600, 1600, 1600))
    header.set_sform(np.eye(4), 1)
    (tmp_path / "in" / "cbct.nii.gz").write_bytes(gzip.compress(header.binaryblock + bytes(4)))
    sitk.WriteImage(marked_scan()[0], tmp_path / "in" / "ct.nii")
    (tmp_path / "huge.mha").write_text(
        "ObjectType = Image\nNDims = 3\nDimSize = 1600 1600 1600\nElementType = MET_SHORT\nElementDataFile = LOCAL\n"
    )
    return tmp_path


@pytest.mark.parametrize(
    "line",
    [
        "convert in",
        "dose in",
        "convert in/ct.nii --ct huge.mha",
        "prepare in --bundle cervical_pelvis",
        "register in/cbct.nii.gz in/ct.nii",
        "register in/ct.nii huge.mha",
        "simulate huge.mha",
    ],
)
def test_a_scan_past_the_limit_is_refused_before_torch_loads(line, oversized, monkeypatch):
    monkeypatch.chdir(oversized)
    watched = Watched(*line.split(), "--out", "out", status=2)
    assert "past the limit of 500,000,000" in watched.err and "torch" not in watched.modules
    assert not (oversized / "out").exists()


def test_a_series_past_the_limit_is_refused_at_once_but_fails_alone_in_a_batch(cli, identity, tmp_path, monkeypatch):
    scan, command = marked_scan()[0], ["convert", tmp_path / "in", "--bundle", identity, "--out", tmp_path / "out"]
    monkeypatch.setattr(limits, "MAX_VOXELS", scan.GetNumberOfPixels() - 1)
    dicom_files.write_series(tmp_path / "in" / "a", scan)
    result = cli(*command)
    assert result.status == 2 and "past the limit" in result.err and not (tmp_path / "out").exists()
    dicom_files.write_series(tmp_path / "in" / "b", scan[:, :, 1:], name="shorter")
    assert cli(*command).status == 1 and len(list(tmp_path.glob("out/*/sct.nii.gz"))) == 1
    monkeypatch.setattr(limits, "MAX_VOXELS", 10)
    assert cli(*command).status == 1 and not list(tmp_path.glob("out/*/sct.nii.gz"))  # No stale result stays.


def test_bundles_says_where_the_configs_are(cli):
    assert os.path.isfile(f"{cli('bundles', 'ct_guided').out.strip()}/configs/inference.yaml")  # noqa: PTH113
    assert [line.split()[:2] for line in cli("bundles").out.splitlines()[1:3]] == [
        ["cervical_pelvis", "no"],
        ["ct_guided", "yes"],
    ]


def test_ctrl_c_says_how_to_go_on(cli, monkeypatch):
    def interrupted():
        raise KeyboardInterrupt

    monkeypatch.setattr("cbct2ct.store.bundles.stock_bundles", interrupted)
    result = cli("bundles")
    assert result.status == 130 and "repeat the command" in result.err


def test_weights_that_were_never_validated_warn(cli, run, manifest, tmp_path):
    record = shutil.copytree(run, tmp_path / "run") / "training.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"best": None}))
    scan = manifest.with_name("Secret0_cbct.nii")
    assert "never validated" in cli("convert", scan, "--bundle", tmp_path / "run", "--out", tmp_path / "out").out


def test_verbose_shows_the_steps_and_their_times(cli, identity, tmp_path):
    sitk.WriteImage(marked_scan()[0], tmp_path / "a.nii")
    command = "convert", tmp_path / "a.nii", "--bundle", identity, "--out", tmp_path / "out", "--overwrite", "--json"
    assert " s  " not in cli(*command).err
    for result in cli("--verbose", *command), cli(*command, "--verbose"):
        steps = re.findall(r"^ +\d+\.\d\d s  (.*)", result.err, re.MULTILINE)
        assert {"Choosing the inputs", "BodyMaskd", "The network", "Writing the results", "convert"} <= set(steps)
        assert json.loads(result.out)[0]["status"] == "done"


@pytest.mark.parametrize("line", ["mask a.nii --out b.nii", "convert a.nii --bundle {} --out out"])
def test_only_verbose_shows_the_traceback_of_a_bug(cli, line, identity, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sitk.WriteImage(marked_scan()[0], "a.nii")
    monkeypatch.setattr("cbct2ct.outlines.body_mask", lambda *_, **__: 1 / 0)
    plain, verbose = (cli(*(word.format(identity) for word in line.split()), *more) for more in ([], ["--verbose"]))
    assert plain.status == verbose.status == 1 and "Traceback" not in plain.err
    assert "Unexpected ZeroDivisionError" in plain.err and "--verbose" in plain.err
    assert "Traceback" in verbose.err and "in find_body" in verbose.err
    assert "Traceback" not in cli("mask", "absent.nii", "--out", "b.nii", "--verbose").err
