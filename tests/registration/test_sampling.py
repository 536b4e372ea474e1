"""Sampling in torch, against scipy and ITK."""

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from scipy import ndimage
from scipy.spatial.transform import Rotation

from cbct2ct.core.grids import Grid
from cbct2ct.core.morphology import grown_in_3d
from cbct2ct.registration.resampling import resample
from cbct2ct.registration.sampling import sample, sample_in_torch


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("sample", [sample, sample_in_torch])
def test_samples_are_trilinear_and_never_take_from_another_slice(seed, sample):
    rng = np.random.default_rng(seed)
    volume = rng.random(rng.integers((1, 2, 2), 9), np.float32)
    places = (rng.uniform(-0.2, 1.2, (3, 101)) * np.array(volume.shape)[:, None]).astype(np.float32)
    wanted = ndimage.map_coordinates(volume, places, order=1, mode="nearest")
    assert sample(torch.tensor(volume), torch.tensor(places)).numpy() == pytest.approx(wanted, abs=1e-3)
    rows = np.ones((600, 512, 2), np.float32)
    rows[:, 0], places[1] = np.nan, 600
    assert sample(torch.tensor(rows), torch.tensor(places * np.float32([[70], [1], [1]]))).isfinite().all()


@pytest.mark.parametrize("seed", range(8))
def test_a_deformation_is_resampled_as_itk_does_it_on_any_grid(seed):
    rng = np.random.default_rng(seed)

    def grid(side_mm):
        spacing_mm, axes = rng.uniform(0.8, 4.5, 3), Rotation.random(random_state=rng).as_matrix() * rng.choice([-1, 1])
        size = (side_mm / spacing_mm).astype(int)
        return Grid(
            size.tolist(), (-axes @ (size * spacing_mm / 2)).tolist(), spacing_mm.tolist(), axes.ravel().tolist()
        )

    source, target = grid(70), grid(80)
    points_mm = sitk.PhysicalPointSource(sitk.sitkVectorFloat32, *source)
    spline = sitk.BSplineTransformInitializer(
        Grid((9, 9, 9), (-120,) * 3, (30,) * 3, np.eye(3).ravel()).image(np.zeros((9, 9, 9))), [4] * 3
    )
    spline.SetParameters(rng.normal(0, 5, spline.GetNumberOfParameters()).tolist())
    for axis in range(3):  # Each voxel holds one of its own coordinates, so a difference is a distance.
        image = sitk.VectorIndexSelectionCast(points_mm, axis)
        ours = sitk.GetArrayFromImage(resample(image, target, spline, np.nan))
        theirs = sitk.GetArrayFromImage(
            sitk.Resample(image, target.image(np.zeros(target.size[::-1])), spline, sitk.sitkLinear, np.nan)
        )
        assert np.nanmax(np.abs(ours - theirs)) < 0.06 and 0.1 < np.isnan(theirs).mean() < 0.9
        assert (np.isnan(ours) != np.isnan(theirs)).mean() < 0.002


def test_a_mask_grows_by_one_voxel_as_an_array_and_as_a_tensor():
    mask = np.random.default_rng(0).random((7, 8, 9)) < 0.02
    for one in (mask, torch.tensor(mask)):
        assert np.array_equal(grown_in_3d(one), ndimage.maximum_filter(mask, 3)) and np.array_equal(one, mask)
