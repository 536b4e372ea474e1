import subprocess
import sys

import numpy as np
import pytest
import SimpleITK as sitk

from cbct2ct.errors import InputError
from cbct2ct.io.images import Scan
from cbct2ct.masks.field_of_view import field_of_view
from cbct2ct.outlines import find_body, resolve_method
from dicom_files import save, write_series
from structure_files import ellipse, structure_set


@pytest.fixture
def scene(make_scene):
    return make_scene((4.0, 4.0, 5.0), (90, 70, 4))


def outline(image, method="threshold", **options):
    return find_body(image, field_of_view(image), method=method, scan=None, opening_mm=6, closing_mm=4, **options)


def write_mask(scene, array, path):
    sitk.WriteImage(sitk.DICOMOrient(scene.on_grid(array), "RAS"), path)
    return Scan(path)


def write_external(folder, half_width=140):
    contours = [ellipse(z, half_width, 95, centre=(178, 138), points=360) for z in (0, 5, 10, 15)]
    return save([structure_set([("External", "EXTERNAL", contours)])], folder, prefix="rs")[0]


def test_names_are_resolved_whatever_their_case():
    assert [resolve_method(name) for name in ("Threshold", "EXTERNAL", " file")] == ["threshold", "external", "file"]
    for name in ("otsu", "totalsegmentator:total", "threshold:body", None):
        with pytest.raises(InputError, match=r"is not a mask method\. Choose from auto, threshold"):
            resolve_method(name)


@pytest.mark.parametrize("method", ["threshold", "totalsegmentator", "external", "file"])
def test_a_cases_own_mask_wins_under_any_method(scene, tmp_path, method):
    wider = scene.column(0, 0, 150, 105)
    found = outline(scene.image(), method, own_mask=write_mask(scene, wider, tmp_path / "mask.mha"))
    assert (found.source, found.reasons, found.mask.GetPixelID()) == ("file", [], sitk.sitkUInt8)
    assert np.array_equal(sitk.GetArrayFromImage(found.mask), wider)


def test_the_method_file_needs_a_mask(scene):
    with pytest.raises(InputError, match="this scan has no mask"):
        outline(scene.image(), "file")


def test_a_small_mask_is_a_warning_if_it_was_given_and_an_error_if_it_was_found(scene, tmp_path):
    target = write_mask(scene, scene.column(0, 0, 40), tmp_path / "mask.mha")
    assert "holds 12% of the body" in outline(scene.image(), own_mask=target).reasons[0]
    with pytest.raises(InputError, match="is not a body mask, rename it"):
        outline(scene.image(), own_mask=target, mask_by_name=True)


def test_an_empty_mask_or_one_on_another_grid_is_refused(scene, tmp_path):
    with pytest.raises(InputError, match="mask is empty"):
        outline(scene.image(), own_mask=write_mask(scene, scene.x > 1e3, tmp_path / "empty.mha"))
    with pytest.raises(InputError, match="not on the grid"):
        outline(scene.image(), own_mask=write_mask(scene, scene.trunk[1:], tmp_path / "short.mha"))


@pytest.mark.parametrize("source", ["external", "file"])
def test_the_command_takes_an_external(cli, scene, tmp_path, source):
    folder = write_series(tmp_path / "cbct", scene.image())
    path = write_external(folder)
    result = cli("mask", folder, "--out", tmp_path / "body.mha", "--mask", path if source == "file" else "External")
    assert (result.status, result.err) == (0, f"Body mask: {source}.\n")
    assert (sitk.GetArrayFromImage(sitk.ReadImage(tmp_path / "body.mha")) != scene.trunk).mean() < 1e-3


def test_an_external_that_nothing_vouches_for_must_fit_the_body(cli, scene, tmp_path):
    folder = write_series(tmp_path / "cbct", scene.image())
    narrow = write_external(folder, half_width=50)
    result = cli("mask", folder, "--out", tmp_path / "body.mha", "--mask", "external")
    assert result.status == 2
    assert "outlines this scan's body" in result.err
    with pytest.raises(InputError, match="outlines this scan's body"):
        outline(scene.image(), own_mask=Scan(narrow))
    assert "could not be checked" in outline(scene.image(), own_mask=Scan(write_external(tmp_path))).reasons[0]


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ("treshold", "is not a mask method"),
        ("file", "Give the mask's file itself"),
        ("lost.nii.gz", "does not exist"),
        ("body.mha", "one of the inputs"),
    ],
)
def test_a_wrong_choice_is_refused(cli, scene, tmp_path, monkeypatch, choice, message):
    monkeypatch.chdir(tmp_path)
    sitk.WriteImage(scene.image(), "scan.mha")
    write_mask(scene, scene.trunk, tmp_path / "body.mha")
    result = cli("mask", "scan.mha", "--out", "body.mha", "--mask", choice, "--overwrite")
    assert result.status == 2
    assert message in result.err


def test_the_command_does_not_import_torch(scene, tmp_path):
    sitk.WriteImage(scene.image(), tmp_path / "scan.mha")
    command = ["-X", "importtime", "-m", "cbct2ct", "mask", "scan.mha", "--out", "body.mha"]
    result = subprocess.run([sys.executable, *command], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "Body mask: threshold." in result.stderr
    assert " torch\n" not in result.stderr
