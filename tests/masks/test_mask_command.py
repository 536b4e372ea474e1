import pytest
import SimpleITK as sitk


@pytest.fixture
def scan(scene, tmp_path):
    sitk.WriteImage(scene.image(), tmp_path / "scan.mha")
    return tmp_path / "scan.mha"


def test_the_mask_is_written_on_the_scans_grid(cli, scene, scan, tmp_path):
    assert cli("mask", scan, "--out", tmp_path / "new" / "body.nii.gz").status == 0
    mask = sitk.ReadImage(tmp_path / "new" / "body.nii.gz")
    assert mask.GetSpacing() == scene.spacing_mm
    assert (sitk.GetArrayFromImage(mask) == scene.trunk).mean() > 0.999


def test_a_file_is_replaced_only_on_request(cli, scan, tmp_path):
    out = tmp_path / "body.mha"
    out.write_text("earlier")
    refused = cli("mask", scan, "--out", out)
    assert (refused.status, out.read_text()) == (2, "earlier")
    assert "already exists" in refused.err
    assert cli("mask", scan, "--out", out, "--overwrite").status == 0


@pytest.mark.parametrize(
    ("name", "message"), [("scan.mha", "one of the inputs"), ("body.png", "cannot be written as an image")]
)
def test_a_wrong_output_is_refused(cli, scan, tmp_path, name, message):
    result = cli("mask", scan, "--out", tmp_path / name, "--overwrite")
    assert result.status == 2
    assert message in result.err
