import numpy as np
import pytest
import SimpleITK as sitk

from cbct2ct.errors import InputError
from cbct2ct.masks.air_level import air_offset_hu
from cbct2ct.masks.field_of_view import field_of_view


def found_field(image):
    return sitk.GetArrayFromImage(field_of_view(image)) > 0


def offset(image):
    return air_offset_hu(image, field_of_view(image))


@pytest.mark.parametrize("fill", [-1000, -1024, -2000, -3024, 0])
@pytest.mark.parametrize("shape", ["round", "off-centre", "square", "cone"])
def test_the_field_is_found_in_every_slice(scene, fill, shape):
    fov_mask = {
        "round": scene.column(0, 0, 170),
        "off-centre": scene.column(110, 90, 150),
        "square": (np.abs(scene.x) < 120) & (np.abs(scene.y) < 120),
        "cone": np.hypot(scene.x, scene.y) < np.minimum(170, 8 * (36 - np.abs(scene.z))),
    }[shape]
    found = found_field(scene.image(fov_mask=fov_mask, fill=fill))
    assert not (found & ~fov_mask).any()
    assert found[fov_mask].mean() > 0.999


def test_a_scan_without_fill_is_all_field_but_for_its_blank_slices(scene):
    filled = np.abs(scene.z) < 30
    assert np.array_equal(found_field(scene.image(fov_mask=filled, fill=0)), filled)


def test_padding_round_the_scanners_own_fill_is_left_out_too(scene):
    disc = scene.column(0, 0, 150)
    image = scene.image(fov_mask=disc, fill=np.where(np.abs(scene.x) < 170, -3024, -1000))
    assert (found_field(image) == disc).mean() > 0.999


def test_gas_at_the_fill_value_stays_in_the_field_of_a_masked_scan(scene):
    scene.hu[scene.column(50, 0, 40)] = -1000
    assert found_field(scene.image(noise=0))[scene.trunk].all()


def test_only_volumes_are_taken():
    with pytest.raises(InputError, match="not a 3D volume"):
        field_of_view(sitk.Image(8, 8, sitk.sitkFloat32))


@pytest.mark.parametrize(("air", "water"), [(-1000, 0), (-1024, 60), (-750, 0), (-950, -280), (-1200, 0)])
def test_a_scan_that_is_roughly_hu_gets_no_offset(scene, air, water):
    scene.hu = np.where(scene.trunk, water, air)
    assert offset(scene.image(fov_mask=scene.column(0, 0, 170))) == 0.0


def test_a_field_inside_the_body_gets_no_offset_from_its_bone_or_hazy_gas(scene):
    scene.hu[scene.column(0, 40, 22)] = 700
    assert offset(scene.image(fov_mask=scene.column(0, 0, 90))) == 0.0
    scene.hu[scene.column(0, -40, 25)] = -450
    assert offset(scene.image(fov_mask=scene.column(0, 0, 90))) == 0.0


@pytest.mark.parametrize("air", [0, -340, -1300])
@pytest.mark.parametrize("radius_mm", [170, 90])
def test_a_shifted_scale_is_put_back_whether_or_not_air_is_in_view(scene, air, radius_mm):
    scene.hu += air + 1000
    image = scene.image(fov_mask=scene.column(0, 0, radius_mm), fill=air)
    assert offset(image) == pytest.approx(-1000 - air, abs=15)
    assert offset(image + offset(image)) == 0.0
