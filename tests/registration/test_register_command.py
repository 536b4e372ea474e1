import json
import shutil

import numpy as np
import pytest
import SimpleITK as sitk

from cbct2ct.cases.case import Case
from cbct2ct.checks.inputs import REFUSED
from cbct2ct.io.images import Scan
from small_jobs import run_module


@pytest.fixture
def scans(patients, tmp_path):
    ct, pair = patients["head"]
    for name, image in {"today": pair.cbct, "plan": ct, "other": patients["pelvis"][0]}.items():
        sitk.WriteImage(image, tmp_path / f"{name}.mha")
    return tmp_path / "today.mha", tmp_path / "plan.mha"


def test_the_transform_takes_cbct_points_to_ct_points(cli, patients, scans, tmp_path):
    _, pair = patients["head"]
    result = cli("register", *scans, "--out", tmp_path / "out")
    assert result.status == 0
    assert "deformable" in result.out
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["ct_on_cbct.nii.gz", "transform.h5"]
    transform = sitk.ReadTransform(str(tmp_path / "out" / "transform.h5"))
    assert transform.TransformPoint((9, 20, 5)) == pytest.approx(pair.cbct_to_ct.TransformPoint((9, 20, 5)), abs=0.5)
    written, true = map(sitk.GetArrayFromImage, (sitk.ReadImage(tmp_path / "out" / "ct_on_cbct.nii.gz"), pair.ct))
    assert np.abs(written - true).mean() < 10


def test_the_command_imports_no_monai_and_without_deformation_no_torch(scans, tmp_path):
    for options, unwanted in ((["--rigid"], "torch"), ([], "monai")):
        _, imports = run_module(
            "cbct2ct", "register", *scans, "--out", tmp_path / unwanted, *options, flags=["-X", "importtime"]
        )
        assert " scipy\n" in imports and f" {unwanted}\n" not in imports


def test_a_poor_fit_fails(cli, scans, tmp_path):
    result = cli("register", scans[0], tmp_path / "other.mha", "--out", tmp_path / "out", "--rigid", "--json")
    assert result.status == 1
    assert json.loads(result.out)["verdict"] == "fail"
    assert "same patient and site" in result.err


def test_nothing_is_overwritten_unasked_and_a_scan_never_is(cli, scans, tmp_path):
    earlier = tmp_path / "ct_on_cbct.nii.gz"
    earlier.write_text("earlier")
    for arguments, message in [
        ((*scans, "--out", tmp_path), "already exists"),
        ((*scans, "--out", earlier), "is a file"),
        ((scans[0], earlier, "--out", tmp_path, "--overwrite"), "one of the inputs"),
    ]:
        result = cli("register", *arguments)
        assert (result.status, earlier.read_text()) == (2, "earlier")
        assert message in result.err
    assert cli("register", *scans, "--out", tmp_path, "--overwrite").status == 0


def test_a_cohort_is_refused(cli, scans, tmp_path):
    for name in "ab":
        (tmp_path / "cohort" / name).mkdir(parents=True)
        shutil.copy(scans[0], tmp_path / "cohort" / name / "cbct.mha")
    result = cli("register", tmp_path / "cohort", scans[1], "--out", tmp_path / "out")
    assert result.status == 2
    assert "holds 2 CBCTs" in result.err


def test_a_failed_write_leaves_nothing(cli, scans, tmp_path, monkeypatch):
    def refuse(*_):
        raise RuntimeError

    monkeypatch.setattr(sitk, "WriteTransform", refuse)
    result = cli("register", *scans, "--out", tmp_path / "out")
    assert (result.status, list((tmp_path / "out").iterdir())) == (1, [])
    assert "Could not write" in result.err


def test_a_pair_that_the_reader_objects_to_is_refused(cli, scans, tmp_path, monkeypatch):
    case = Case("day", Scan(scans[0]), ct=Scan(scans[1]), checks=(REFUSED("They have different patient IDs."),))
    monkeypatch.setattr("cbct2ct.workflows.register.find_cases", lambda *_, **__: [case])
    result = cli("register", *scans, "--out", tmp_path / "out")
    assert (result.status, (tmp_path / "out").exists()) == (2, False)
    assert "different patient IDs" in result.err
