import itertools
import json
import shutil

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from scipy import ndimage

import cbct2ct
from cbct2ct.errors import InputError
from cbct2ct.workflows.convert import convert
from forked import run_forked
from small_jobs import constant_bundle, marked_scan, voxels

ORIENTATIONS = [
    "".join(code) for axes in itertools.permutations(["LR", "PA", "SI"]) for code in itertools.product(*axes)
]


def convert_one(image, bundle, folder, name="scan.mha", **options):
    folder.mkdir(exist_ok=True)
    sitk.WriteImage(image, folder / name)
    (outcome,) = convert(folder / name, bundle=bundle, out=folder / "out", **options)
    assert outcome.status == "done", outcome.message
    return sitk.ReadImage(outcome.folder / "sct.nii.gz", sitk.sitkFloat32), outcome


def assert_same_grid(first, second):
    assert first.GetSize() == second.GetSize()
    for getter in ("GetOrigin", "GetSpacing", "GetDirection"):
        assert getattr(first, getter)() == pytest.approx(getattr(second, getter)(), abs=1e-4)


def test_identity_returns_its_input_in_all_48_orientations(identity, tmp_path):
    scan, inside, outside = marked_scan()
    (tmp_path / "in").mkdir()
    for code in ORIENTATIONS:
        sitk.WriteImage(sitk.DICOMOrient(scan, code), tmp_path / "in" / f"{code}.nrrd")
    outcomes = convert(tmp_path / "in", bundle=identity, out=tmp_path / "out")
    assert len(outcomes) == 48
    for outcome in outcomes:
        sct = sitk.ReadImage(outcome.folder / "sct.nii.gz")
        assert_same_grid(sct, sitk.DICOMOrient(scan, outcome.case))
        values = sitk.GetArrayFromImage(sitk.DICOMOrient(sct, "LPS"))
        assert np.abs(values - sitk.GetArrayFromImage(scan))[inside].max() <= 1
        assert values.max() == 5200 and values.min() == -1060 and (values[outside] == -1000).all()


class FlattenTheLeft(torch.nn.Module):
    """Halves the attenuation in the left, back quarter of what it is shown."""

    def forward(self, image):
        result = image.clone()
        result[..., image.shape[2] // 2 :, image.shape[3] // 2 :] /= 2
        return result


@pytest.mark.parametrize("code", ["LPS", "RAI", "ASL", "IRP", "PRS"])
def test_a_correction_lands_on_the_side_that_the_network_meant(tmp_path, monkeypatch, code):
    bundle = constant_bundle(tmp_path / "bundle", context_slices=0, skip_air=False)
    monkeypatch.setattr("cbct2ct.networks.trained.fold_norms", lambda _: FlattenTheLeft())
    scan, inside, _ = marked_scan()
    sct, _ = convert_one(sitk.DICOMOrient(scan, code), bundle, tmp_path)
    change = sitk.GetArrayFromImage(sitk.DICOMOrient(sct, "LPS")) - sitk.GetArrayFromImage(scan)
    _, rows, columns = np.indices(inside.shape)
    middle_row, middle_column = rows[inside].mean(), columns[inside].mean()
    assert change[inside & (rows > middle_row + 2) & (columns > middle_column + 2)].max() < -400
    assert not change[inside & ((rows < middle_row - 2) | (columns < middle_column - 2))].any()


@pytest.mark.parametrize(("name", "spacing_mm"), [("cervical_pelvis", (1.7, 2.3, 3.0)), ("head_neck", (0.9, 1.1, 2.0))])
def test_a_wide_tilted_patient_is_corrected_to_the_skin_and_stays_sharp(tmp_path, name, spacing_mm):
    scan, inside, _ = marked_scan(spacing_mm, half_width_mm=290, slices=4)
    scan.SetDirection(sitk.Euler3DTransform((0, 0, 0), 0.03, -0.02, 0.04).GetMatrix())
    sct, _ = convert_one(scan, constant_bundle(tmp_path / "bundle", 100, name), tmp_path)
    assert_same_grid(sct, scan)
    change = sitk.GetArrayFromImage(sct) - sitk.GetArrayFromImage(scan)
    assert (change[inside] == 100).all()
    assert (change[sitk.GetArrayFromImage(scan) > -300] == 100).mean() > 0.999


def test_no_value_below_air_is_invented(tmp_path):
    scan, inside, _ = marked_scan()
    sct, _ = convert_one(scan, constant_bundle(tmp_path / "bundle", -1500), tmp_path)
    assert set(np.unique(sitk.GetArrayFromImage(sct)[inside])) == {-1060, -1000, 3700}


def test_an_offset_is_applied_once_and_recorded(identity, tmp_path):
    scan, inside, _ = marked_scan()
    sct, outcome = convert_one(scan + 1000, identity, tmp_path)
    offset_hu = json.loads((outcome.folder / "result.json").read_text())["cbct_offset_hu"]
    assert offset_hu == pytest.approx(-1000, abs=30)
    assert np.abs(sitk.GetArrayFromImage(sct) - sitk.GetArrayFromImage(scan + 1000) - offset_hu)[inside].max() <= 1


def test_a_given_mask_is_used_and_checked(identity, tmp_path):
    scan = marked_scan()[0]
    mask = sitk.Cast(scan * 0, sitk.sitkUInt8)
    for name, image in {"cbct": scan, "empty": mask, "short": mask[:, :, 1:]}.items():
        sitk.WriteImage(image, tmp_path / f"{name}.mha")
    mask[50:70, 30:40, :] = 255
    sitk.WriteImage(sitk.DICOMOrient(mask, "RAS"), tmp_path / "box.mha")
    (tmp_path / "m.csv").write_text(
        "case,cbct,mask\n" + "".join(f"{n},cbct.mha,{n}.mha\n" for n in ("box", "empty", "short"))
    )
    box, empty, short = convert(tmp_path / "m.csv", bundle=identity, out=tmp_path / "out")
    expected = np.where(sitk.GetArrayFromImage(mask), sitk.GetArrayFromImage(scan), -1000)
    assert np.array_equal(voxels(box.folder / "sct.nii.gz"), expected)
    assert "mask is empty" in empty.message and "not on the grid" in short.message
    assert "The rest becomes air" in box.message


@pytest.mark.parametrize(("name", "status"), [("mask", "failed"), ("ct_mask", "done")])
def test_an_organs_mask_beside_a_scan_never_erases_the_body(identity, tmp_path, name, status):
    scan = marked_scan()[0]
    (tmp_path / "A").mkdir()
    sitk.WriteImage(scan, tmp_path / "A" / "cbct.mha")
    sitk.WriteImage(scan > 3000, tmp_path / "A" / f"{name}.mha")
    (outcome,) = convert(tmp_path / "A", bundle=identity, out=tmp_path / "out")
    assert outcome.status == status
    assert "is not a body mask" in outcome.message if outcome.error else outcome.record["body_mask"] == "threshold"


def test_averaged_runs_give_their_mean_and_spread(tmp_path):
    bundles = [constant_bundle(tmp_path / f"b{hu}", hu) for hu in (10, 20, 60)]
    scan, inside, outside = marked_scan()
    sct, outcome = convert_one(scan, bundles, tmp_path)
    assert ((sitk.GetArrayFromImage(sct) - sitk.GetArrayFromImage(scan))[inside] == 30).all()
    spread = voxels(outcome.folder / "spread.nii.gz")
    assert np.allclose(spread[inside], 700**0.5, atol=0.01) and not spread[outside].any()
    with pytest.raises(InputError, match=r"has pixel_mm = 2\.0"):
        convert_one(scan, [bundles[0], constant_bundle(tmp_path / "other", pixel_mm=2.0)], tmp_path)
    with pytest.raises(InputError, match="as a list"):
        convert_one(scan, bundles[0], tmp_path, overrides={"other_runs": "$None"})


def test_monai_run_gives_the_same_voxels_from_any_directory(run, manifest, tmp_path):
    moved, scan = shutil.copytree(run, tmp_path / "moved"), manifest.parent / "Secret4_cbct.nii"
    (outcome,) = convert(scan, bundle=run, out=tmp_path / "ours")
    config = moved / "configs" / "inference.json"
    run_forked("monai.bundle", "run", "inference", "--config_file", config, "--dataset_dir", scan, cwd=tmp_path)
    theirs = voxels(tmp_path / "synthetic_ct" / outcome.case / "sct.nii.gz")
    assert np.array_equal(theirs, voxels(outcome.folder / "sct.nii.gz"))
    assert np.abs(theirs - voxels(scan))[theirs > -500].mean() > 0.1  # The network did something.


def test_a_bundle_without_weights_is_refused_with_the_way_to_train(cli, manifest, tmp_path):
    result = cli("convert", manifest, "--bundle", "head_neck", "--out", tmp_path / "out")
    assert result.status == 2 and "no trained weights" in result.err and "cbct2ct train head_neck" in result.err
    assert not (tmp_path / "out").exists()
    assert "is not a bundle" in cli("convert", manifest, "--bundle", tmp_path, "--out", tmp_path / "out").err


def test_denoising_smooths_flat_tissue_and_keeps_edges_and_metal(tmp_path):
    scan, inside, _ = marked_scan((1.0, 1.0, 4.0))
    before = sitk.GetArrayFromImage(scan)
    bundle = constant_bundle(tmp_path / "bundle", name="head_neck", denoise=True)
    after = sitk.GetArrayFromImage(cbct2ct.convert_image(scan, bundle=bundle).image)
    flat = np.s_[3, 120:150, 170:210]
    assert np.diff(after[flat]).std() < 0.5 * np.diff(before[flat]).std() and abs((after - before)[flat].mean()) < 1
    rim = inside & (ndimage.morphological_gradient(before, (1, 3, 3)) > 3000)
    assert rim.any() and np.abs(after - before)[rim].max() <= 1 and after[before > 3000].min() >= 5100


def test_unusable_weights_and_settings_are_refused(cli, identity, manifest, tmp_path):
    bundle = shutil.copytree(identity, tmp_path / "bundle")

    def error(*options):
        result = cli(
            "convert", manifest.parent / "Secret0_cbct.nii", "--bundle", bundle, "--out", tmp_path / "out", *options
        )
        assert result.status and not list(tmp_path.rglob("sct*"))
        return result.err

    assert "only with the settings" in error("--window_hu", "[-1000,3000]")
    assert "do not fit this network" in error("--network_def::widths", "[3,3]")
    assert "not available here" in error("--device", "cuda:99")
    assert "x.nii does not exist" in error("--dataset::data", '[{"image":"x.nii"}]')
    assert "0 or more" in error("--mask_opening_mm", "-1")
    torch.save({}, bundle / "models" / "model.pt")
    assert "synthetic CT alone" in error("--network_def", '{"_target_":"torch.nn.Identity"}')
    (bundle / "models" / "model.pt").write_bytes(b"junk")
    assert "damaged" in error()
    bundle = constant_bundle(tmp_path / "diverged", float("nan"))
    assert "not numbers" in error()


def test_names_that_look_like_config_stay_text(cli, identity, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "@scans").mkdir()
    sitk.WriteImage(marked_scan()[0], tmp_path / "@scans" / "$exit(7).nii")
    shutil.copytree(identity, tmp_path / "%a,b")
    assert cli("convert", "@scans", "--bundle", "%a,b", "--out", "$exit(8)").status == 0
    assert len(list((tmp_path / "$exit(8)").glob("*/sct.nii.gz"))) == 1
    result = cli("convert", "@scans", "--bundle", identity, "--out", "other", "--series", "$exit(9)")
    assert result.status == 2 and "$exit(9)" in result.err
