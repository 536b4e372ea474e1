import subprocess
import sys
import tarfile

import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage

from cbct2ct.cases.external import external_beside
from cbct2ct.errors import InputError
from cbct2ct.io.images import Scan, read_image
from cbct2ct.masks.body import body_mask
from cbct2ct.masks.contours import rasterise
from cbct2ct.masks.field_of_view import field_of_view


def found_body(image, **options):
    return sitk.GetArrayFromImage(body_mask(image, **options)) > 0


def dice(a, b):
    return 2 * (a & b).sum() / (a.sum() + b.sum())


@pytest.mark.parametrize(("gain", "shift"), [(1, 0), (1, -300), (1, 1000), (0.65, -300)])
def test_the_couch_is_left_out_whatever_the_calibration(scene, gain, shift):
    top = (scene.y > 95) & (scene.y < 99) & (np.abs(scene.x) < 200)
    rails = (scene.y > 99) & (scene.y < 119) & (np.abs(np.abs(scene.x) - 180) < 10)
    slab = (scene.y > 125) & (scene.y < 165) & (np.abs(scene.x) < 150)
    scene.hu[top | rails | slab] = 100
    scene.hu = scene.hu * gain + shift
    body = found_body(scene.image())
    assert body[scene.trunk].all()
    assert not body[rails | slab | (top & (np.abs(scene.x) > 70))].any()
    assert dice(body, scene.trunk) > 0.99


@pytest.mark.parametrize(("shell_hu", "gap_mm"), [(100, 0), (-300, 0), (100, 2)])
def test_the_strip_of_couch_under_a_flat_back_is_left_out(make_scene, shell_hu, gap_mm):
    scene = make_scene((1.0, 1.0, 5.0), (440, 240, 4))
    back = scene.trunk & (scene.y < 80)
    scene.hu = np.where(back, 0.0, -1000.0)
    scene.hu[(scene.y > 80 + gap_mm) & (scene.y < 83 + gap_mm)] = shell_hu
    body = found_body(scene.image())
    assert body[back].all()
    assert not body[scene.y > 80].any()


@pytest.mark.parametrize(("depth_mm", "hu"), [(2, -380), (3, 100), (10, -50)], ids=["mesh", "shell", "bolus"])
def test_what_lies_on_the_skin_is_kept(make_scene, depth_mm, hu):
    scene = make_scene((1.0, 1.0, 5.0), (320, 240, 4))
    cover = scene.column(0, 0, 140 + depth_mm, 95 + depth_mm) & ~scene.trunk & (scene.y < 0)
    scene.hu[cover] = hu
    assert found_body(scene.image(noise=5))[cover].mean() > 0.95


def test_blurred_skin_is_placed_within_half_a_millimetre(make_scene):
    scene = make_scene((0.5, 0.5, 5.0), (240, 240, 4))
    scene.hu = ndimage.gaussian_filter(np.where(scene.column(0, 0, 50), 0.0, -1000.0), (0, 1.6, 1.6))
    area_mm2 = found_body(scene.image())[1].sum() * 0.5**2
    assert np.sqrt(area_mm2 / np.pi) == pytest.approx(50, abs=0.5)


def test_a_rail_as_dense_as_tissue_is_left_out(scene):
    rail = scene.column(170, 110, 11)
    scene.hu[rail] = 0
    assert not found_body(scene.image())[rail].any()


@pytest.mark.parametrize("spacing_mm", [(1.5, 1.5, 5), (0.9, 2.0, 5), (4, 4, 5)])
def test_gas_and_lungs_are_inside_though_the_scan_ends_in_them(make_scene, spacing_mm):
    scene = make_scene(spacing_mm, (int(400 / spacing_mm[0]), int(300 / spacing_mm[1]), 8))
    scene.hu[scene.column(60, 0, 45, 60)] = -820
    scene.hu[scene.column(-50, 0, 15)] = -1000
    assert dice(found_body(scene.image()), scene.trunk) > 0.99


def test_a_lung_that_the_field_cuts_is_inside(scene):
    scene.hu[scene.column(80, 0, 45, 55) | scene.column(-80, 0, 45, 55)] = -820
    fov_mask = scene.column(0, 0, 110)
    assert dice(found_body(scene.image(fov_mask=fov_mask)), scene.trunk & fov_mask) > 0.99


def test_a_thin_wall_over_a_lung_is_not_taken_for_a_couch(scene):
    scene.hu[scene.column(0, 0, 132, 87) & (scene.x > 25)] = -820
    assert found_body(scene.image())[scene.trunk].mean() > 0.999


@pytest.mark.parametrize("noise", [15, 0], ids=["measured", "masked"])
def test_legs_and_an_arm_are_kept_and_the_gaps_between_them_are_not(scene, noise):
    limbs = scene.column(-75, 0, 60) | scene.column(75, 0, 60) | scene.column(180, -60, 24)
    scene.hu = np.where(limbs, 0.0, -1000.0)
    body = found_body(scene.image(noise=noise))
    assert body[limbs].all()
    assert dice(body, limbs) > 0.99


def test_an_arm_that_the_field_only_grazes_is_kept(scene):
    arm, fov_mask = scene.column(190, 0, 40), scene.column(0, 0, 170)
    scene.hu[arm] = 0
    assert found_body(scene.image(fov_mask=fov_mask))[arm & fov_mask].mean() > 0.99


def test_an_ear_survives_the_opening(scene):
    ear = (np.abs(scene.y) < 2.5) & (scene.x > 130) & (scene.x < 165)
    scene.hu[ear] = 0
    assert found_body(scene.image())[ear].all()


@pytest.mark.parametrize("radius_mm", [120, 90])
def test_a_dark_rim_is_kept(scene, radius_mm):
    fov_mask = scene.column(0, 0, radius_mm)
    scene.hu -= scene.trunk * 800 * np.clip((np.hypot(scene.x, scene.y) - radius_mm + 25) / 25, 0, 1) * (scene.x > 60)
    assert found_body(scene.image(fov_mask=fov_mask))[scene.trunk & fov_mask].mean() > 0.995


def test_an_end_slice_that_resampling_dimmed_is_kept(scene):
    scene.hu[0] = 0.35 * (scene.hu[0] + 1000) - 1000
    assert dice(found_body(scene.image())[0], scene.trunk[0]) > 0.99


def test_closing_seals_a_passage_to_the_outside(scene):
    cavity = scene.column(0, -50, 20)
    scene.hu[cavity | ((np.abs(scene.x) < 3) & (scene.y < -50))] = -1000
    assert found_body(scene.image())[cavity].all()
    assert not found_body(scene.image(), closing_mm=0)[cavity].all()


@pytest.mark.parametrize("axes", ["RAI", "SLP", "PIR", "ASL", "LIA"])
@pytest.mark.parametrize("function", [body_mask, field_of_view])
def test_axis_order_flips_and_tilt_change_nothing(make_scene, axes, function):
    scene = make_scene((2.0, 3.0, 5.0), (180, 110, 8))
    scene.hu[scene.column(60, 20, 30)] = -1000
    image = scene.image(fov_mask=scene.column(30, 0, 150))
    image.SetDirection(sitk.Euler3DTransform((0, 0, 0), 0.05, -0.03, 0.04).GetMatrix())
    turned = sitk.DICOMOrient(image, axes)
    before = sitk.Hash(turned)
    mask = function(turned)
    assert mask.GetPixelID() == sitk.sitkUInt8
    assert (mask.GetOrigin(), mask.GetSpacing()) == (turned.GetOrigin(), turned.GetSpacing())
    assert mask.GetDirection() == turned.GetDirection()
    assert sitk.Hash(sitk.DICOMOrient(mask, "LPS")) == sitk.Hash(function(image))
    assert sitk.Hash(turned) == before


def test_a_scan_without_a_body_is_refused(scene):
    scene.hu[:] = -1000
    with pytest.raises(InputError, match="is blank"):
        body_mask(scene.image(noise=0))
    scene.hu[np.abs(scene.y - 100) < 3] = 100
    with pytest.raises(InputError, match="holds no body, only air"):
        body_mask(scene.image())


def test_bad_options_are_refused(scene):
    with pytest.raises(InputError, match="must be 0 or more"):
        body_mask(scene.image(), opening_mm=-1)
    with pytest.raises(InputError, match="different grids"):
        body_mask(scene.image(), sitk.Flip(scene.on_grid(scene.trunk), (True, False, False)))


def test_masks_do_not_import_torch():
    code = "import sys, cbct2ct.masks.body, cbct2ct.masks.implants; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("case", ["pelvis_a", "pelvis_b", "head_a"])
def test_simulated_cases(real_data, case):
    cbct, labels = (sitk.ReadImage(real_data / "cases" / case / f"{name}.nii.gz") for name in ("cbct", "labels"))
    truth = sitk.GetArrayFromImage(labels) > 0
    under_skin = ndimage.binary_erosion(truth, np.ones((1, 3, 3)))
    for shift in (0, -300, 1000):
        body = found_body(cbct + shift)
        assert dice(body, truth) > 0.99
        assert body[under_skin].mean() > 0.9995


def unpacked(real_data, name, folder):
    with tarfile.open(real_data / "dicom" / f"{name}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder / name


def test_a_planning_ct_agrees_with_its_external(real_data, tmp_path):
    folder = unpacked(real_data, "pelvis_a_planning", tmp_path)  # The harder of the two.
    ct = read_image(folder)
    external = rasterise(external_beside(Scan(folder)).structure.contours_mm, ct)
    assert dice(found_body(ct), sitk.GetArrayFromImage(external) > 0) > 0.995
