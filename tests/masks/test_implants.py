import numpy as np
import pytest
import SimpleITK as sitk

from cbct2ct.masks.implants import find_implants


@pytest.fixture
def pelvis(make_scene):
    scene = make_scene((1.5, 1.5, 3.0), (200, 140, 30))
    scene.hu[scene.column(90, 0, 22) | scene.column(-90, 0, 22) | scene.column(0, -60, 25, 8)] = 700
    scene.hu[scene.column(0, 65, 6) & (np.abs(scene.z) < 12)] = 600  # A coccyx: small, apart and on the midline.
    return scene


def swab(scene, x=0):
    return scene.column(x, 10, 10) & (np.abs(scene.z) < 25)


def device(scene, x=0):
    arms = (np.abs(scene.x - x) < 16) & (np.abs(scene.y) < 2) & (np.abs(scene.z - 15) < 2)
    return arms | scene.column(x, 0, 2) & (np.abs(scene.z) < 16)


def found(scene, *, in_ct=False, in_cbct=False, misfit_voxels=0):
    ct = np.where(in_ct, 1500, scene.hu)
    cbct = np.roll(np.where(in_cbct, 1500, scene.hu), misfit_voxels, axis=2) * 0.7 - 250 + scene.x
    return sitk.GetArrayFromImage(find_implants(*map(scene.on_grid, (ct, cbct, scene.trunk)))) > 0


@pytest.mark.parametrize("shape", [swab, device])
def test_an_object_that_has_gone_is_found_and_bone_is_not(pelvis, shape):
    mask = found(pelvis, in_ct=shape(pelvis))
    assert mask[shape(pelvis)].all()
    assert not mask[pelvis.hu > 0].any()


def test_a_device_is_found_only_if_it_has_moved(pelvis):
    assert found(pelvis, in_ct=device(pelvis), in_cbct=np.roll(device(pelvis), 8, axis=1))[device(pelvis)].all()
    assert not found(pelvis, in_ct=device(pelvis), in_cbct=device(pelvis)).any()


def test_a_small_bone_that_is_slightly_out_of_place_is_left(pelvis):
    assert not found(pelvis, misfit_voxels=5).any()


def test_a_swab_that_touches_bone_takes_none_of_it(pelvis):
    assert not found(pelvis, in_ct=pelvis.column(0, -42, 10) & (np.abs(pelvis.z) < 25))[pelvis.hu > 0].any()
