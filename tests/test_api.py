"""`import cbct2ct`: the same work as the command and the bundle, and nothing changed in the caller's program."""

import ast
import json
import logging
import os
import random
import subprocess
import sys
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from monai.bundle import ConfigParser

import cbct2ct
import dicom_files
from cbct2ct.simulation.pairs import simulate_pair
from cbct2ct.simulation.phantoms import generate_patient
from cbct2ct.store import bundles
from cbct2ct.training import running_bundle
from small_jobs import COARSE, TINY, lopsided, marked_scan, voxels, weights

PACKAGE = Path(cbct2ct.__file__).parent
JOBS = "convert prepare train evaluate export register mask simulate gamma dvh compare_dose inspect convert_image"
JOBS += " course serve commission"


def python(*arguments):
    """With as many threads as this process, since another number adds in another order."""
    environment = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    result = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, env=environment)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_importing_it_and_the_light_jobs_loads_no_torch():
    script = (
        "import sys, cbct2ct; print('numpy' in sys.modules); cbct2ct.gamma, cbct2ct.dvh; print('torch' in sys.modules)"
    )
    assert python("-c", script).split() == ["False", "False"]


def test_it_offers_the_jobs_and_the_errors():
    assert set(cbct2ct.__all__) == {*JOBS.split(), "Cbct2ctError", "InputError", "LimitError"} <= set(dir(cbct2ct))
    for job in (getattr(cbct2ct, name) for name in JOBS.split()):
        assert callable(job) and "Args:" in job.__doc__ and f"cbct2ct.{job.__name__}(" in job.__doc__
    with pytest.raises(AttributeError, match="no attribute 'covert'"):
        _ = cbct2ct.covert


def test_every_way_in_gives_the_same_voxels(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ct = sitk.Round(lopsided(generate_patient("pelvis", 5, spacing_mm=(2.5, 2.5, 4.0), length_mm=100)))
    cbct = simulate_pair(ct, 11, pixel_mm=2.5, length_mm=32, severity=0.6, field_radius_mm=150, motion_mm=3).cbct
    sitk.WriteImage(cbct, "cbct.mha")
    sitk.WriteImage(ct, "ct.mha")
    root = bundles.find_bundle("ct_guided")
    config = root / "configs" / "inference.yaml"

    (outcome,) = cbct2ct.convert("cbct.mha", ct="ct.mha", out="python")
    python("-m", "cbct2ct", "convert", "cbct.mha", "--ct", "ct.mha", "--out", "command")
    options = "--dataset_dir", "cbct.mha", "--ct", "ct.mha", "--output_dir", "monai"
    python("-m", "monai.bundle", "run", "inference", "--config_file", config, *options)
    parser = ConfigParser()
    parser.read_config(config)
    parser.update({"bundle_root": str(root), "dataset_dir": "cbct.mha", "ct": "ct.mha", "output_dir": "parser"})
    parser.get_parsed_content("evaluator").run()
    before = sorted(tmp_path.rglob("*"))
    in_memory = cbct2ct.convert_image(cbct, ct)

    assert sorted(tmp_path.rglob("*")) == before and outcome.record.planning_ct_used
    expected, record = sitk.ReadImage(outcome.folder / "sct.nii.gz"), outcome.record.content()
    for way in (Path(name, outcome.case) for name in ("command", "monai", "parser")):
        assert np.abs(voxels(way / "sct.nii.gz") - sitk.GetArrayViewFromImage(expected)).max() == 0
        theirs = json.loads((way / "result.json").read_text())
        assert (theirs["checks"], theirs["fingerprint"]) == (record["checks"], record["fingerprint"])
    assert np.array_equal(sitk.GetArrayViewFromImage(in_memory.image), sitk.GetArrayViewFromImage(expected))
    assert in_memory.image.IsSameImageGeometryAs(expected, 1e-4) and in_memory.checks == outcome.checks
    assert np.array_equal(sitk.GetArrayViewFromImage(in_memory.source), voxels(outcome.folder / "source.nii.gz"))


def test_a_plain_config_parser_prepares_and_trains_the_same_run(manifest, prepared, run, tmp_path):
    root = bundles.find_bundle("cervical_pelvis")
    for step, names, settings in ("prepare", ["train"], COARSE), ("training", ["train", "compact"], TINY):
        parser = ConfigParser()
        parser.read_config([root / "configs" / f"{name}.yaml" for name in names])
        places = {
            "bundle_root": root,
            "source": manifest,
            "dataset_dir": tmp_path / "data",
            "output_dir": tmp_path / "run",
        }
        parser.update(settings | {name: str(path) for name, path in places.items()})
        parser.get_parsed_content(step)
    assert np.array_equal(voxels(tmp_path / "data/Secret0/ct.nii"), voxels(prepared / "Secret0/ct.nii"))
    assert all(torch.equal(value, weights(run)[name]) for name, value in weights(tmp_path / "run").items())


def callers_state():
    loggers = [logging.getLogger(name) for name in (None, "cbct2ct", "pydicom", "nibabel", "monai", "ignite")]
    return {
        "logging": [(one.level, one.propagate, one.disabled, [*one.handlers], [*one.filters]) for one in loggers],
        "seeds": (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        "hooks": (sys.excepthook, [*warnings.filters], [*sys.path], [*sys.meta_path], sys.getswitchinterval()),
        "torch": (torch.get_num_threads(), torch.is_grad_enabled(), torch.backends.cudnn.deterministic),
        "process": (dict(os.environ), Path.cwd()),
    }


def test_the_jobs_leave_the_callers_program_alone_and_never_search_its_stack(manifest, run, tmp_path, monkeypatch):
    def jobs(out):
        cbct2ct.prepare(str(manifest), bundle="cervical_pelvis", out=f"{out}/data", overrides=COARSE)
        cbct2ct.train("cervical_pelvis", data=f"{out}/data", out=f"{out}/run", preset="compact", overrides=TINY)
        cbct2ct.convert(str(manifest), bundle=f"{out}/run", out=f"{out}/converted")
        cbct2ct.evaluate(f"{out}/converted", f"{out}/data", out=f"{out}/scores")
        cbct2ct.export(f"{out}/run", out=f"{out}/zoo")
        cbct2ct.convert_image(marked_scan()[0], bundle=str(run))
        with pytest.raises(cbct2ct.InputError, match="no prepared data"):
            cbct2ct.train("cervical_pelvis", data=f"{out}/zoo", out=f"{out}/other")

    monkeypatch.setattr(running_bundle, "_caller", lambda kind: pytest.fail("The call stack was searched"))
    jobs(tmp_path / "first")  # Libraries set themselves up when they are first used.
    torch.manual_seed(4711)
    before = callers_state()
    jobs(tmp_path / "second")
    assert callers_state() == before


def test_bad_images_and_arguments_get_clear_errors(identity, tmp_path):
    scan = marked_scan()[0]
    for call, message in [
        (lambda: cbct2ct.convert(scan, out=tmp_path), "use `cbct2ct.convert_image`"),
        (lambda: cbct2ct.convert_image("cbct.nii", bundle=identity), "use `cbct2ct.convert`"),
        (lambda: cbct2ct.convert_image(scan), "needs the planning CT"),
        (lambda: cbct2ct.convert_image(scan[:, :, 0], bundle=identity), "The CBCT is not a 3D volume"),
        (lambda: cbct2ct.convert_image(scan * float("nan"), bundle=identity), "NaN or infinite"),
        (lambda: cbct2ct.convert(tmp_path, out=tmp_path, overrides={"find_ct": "no"}), "True or False"),
        (lambda: cbct2ct.convert_image(scan, bundle=identity, overrides={"dose": True}), "dose chooses files"),
        (lambda: cbct2ct.convert_image(scan, bundle=identity, mask="external"), "needs a DICOM scan"),
        (lambda: cbct2ct.convert(tmp_path, out=tmp_path, bundle=[]), "is not a bundle"),
        (lambda: cbct2ct.gamma("a.dcm", "b.dcm", criteria=(3, 2)), "no gamma criterion"),
        (running_bundle.bundle_root, "Set `bundle_root`"),
        (running_bundle.running_config, "Only a config"),
    ]:
        with pytest.raises(cbct2ct.InputError, match=message):
            call()
    assert not list(tmp_path.iterdir())


def test_an_image_in_memory_is_not_changed(identity):
    scan = marked_scan()[0] + 1024
    before = sitk.Hash(scan)
    result = cbct2ct.convert_image(scan, bundle=identity)
    assert sitk.Hash(scan) == before and result.source is None and "shifted by" in result.notes[0]


def test_no_folder_has_more_than_twenty_modules():
    assert max(Counter(path.parent for path in PACKAGE.rglob("*.py")).values()) <= 20


def test_every_public_definition_has_a_docstring():
    def public(node):
        for child in node.body:
            if isinstance(child, ast.FunctionDef | ast.ClassDef) and not child.name.startswith("_"):
                yield child
                yield from public(child) if isinstance(child, ast.ClassDef) else ()

    found = [node for path in PACKAGE.rglob("*.py") for node in public(ast.parse(path.read_text("utf-8")))]
    assert len(found) > 500 and [node.name for node in found if not ast.get_docstring(node)] == []


def test_one_word_will_do_for_a_list_and_an_array_for_a_point(identity, prepared, tmp_path):
    scans = dicom_files.write_series(tmp_path / "in", marked_scan()[0])
    choice = f"cbct={cbct2ct.inspect(scans).series[0].id}"
    assert cbct2ct.inspect(scans, series=choice).cases[0].inputs[0]["why"] == "--series names it"
    (outcome,) = cbct2ct.convert(scans, bundle=identity, series=choice, isocentre=np.zeros(3), out=tmp_path / "out")
    assert outcome.record.inputs == {"cbct": "--series names it"}
    cbct2ct.train("cervical_pelvis", data=prepared, out=tmp_path / "run", overlays="compact", overrides=TINY)
    assert bundles.read_config(tmp_path / "run", "train")["network_def"]["unshuffle"] == 2
    made = cbct2ct.simulate(out=tmp_path / "made", phantom="head", patients=1, pairs=1, length_mm=12, scanners="mild")
    assert "simulated mild" in made.manifest.read_text()
