"""The compiled interpolation, against scipy, ITK and plain matrices."""

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from scipy import ndimage

from cbct2ct.core.axial import block_mean, enlarged, whole_blocks
from cbct2ct.core.grids import Grid, ImageView, as_itk
from cbct2ct.core.interpolation import cubic_at, linear_at
from cbct2ct.core.separable import Neighbourhoods
from cbct2ct.registration.resampling import Resampler


@pytest.mark.parametrize("seed", range(6))
def test_values_are_scipys_within_the_volume_and_nan_or_its_face_beyond(seed):
    rng = np.random.default_rng(seed)
    values = rng.random(rng.integers(2, 9, 3), np.float32)
    last = np.array(values.shape)[:, None] - 1
    places = (rng.uniform(-0.2, 1.2, (3, 700)) * last).astype(np.float32)
    places[:, :2] = last * [0, 1]
    wanted = ndimage.map_coordinates(values, places, order=1, cval=np.nan)
    assert linear_at(values, places) == pytest.approx(wanted, abs=1e-5, nan_ok=True)
    for order, found in (1, linear_at(values, places, reach=np.inf)), (3, cubic_at(values, places)):
        wanted = ndimage.map_coordinates(values, places.clip(0, last), order=order, mode="mirror")
        assert found == pytest.approx(wanted, abs=1e-4)


def test_a_single_slice_and_a_place_that_is_no_number_read_nothing_beyond_the_volume():
    places = np.array([[0, np.nan, 1e30], [1, 0, 0], [0.5, 0, 0]])
    assert linear_at(np.arange(4.0).reshape(1, 2, 2), places) == pytest.approx([2.5, np.nan, np.nan], nan_ok=True)


@pytest.mark.parametrize("dtype", [np.int16, np.float32])
def test_a_view_and_any_box_are_resampled_as_itk_resamples_the_image(dtype):
    axes = tuple(np.eye(3).ravel())
    voxels = np.random.default_rng(0).integers(-30000, 30000, (12, 20, 30)).astype(dtype)
    view, grid = (
        ImageView(voxels, Grid((30, 20, 12), (1, 2, 3), (1, 2, 3), axes)),
        Grid((41, 33, 9), (-3,) * 3, (1, 1.5, 4), axes),
    )
    turn = sitk.Euler3DTransform((15, 20, 18), 0.1, -0.05, 0.2, (1, 0, 2))
    wanted = np.asarray(
        sitk.Resample(as_itk(view), grid.size, turn, sitk.sitkLinear, *grid[1:], -5e4, sitk.sitkFloat32)
    )
    resampler = Resampler.of(view, grid, turn)
    assert np.abs(resampler.voxels(-5e4) - wanted).max() < 1 and 0.2 < (wanted == -5e4).mean() < 0.8
    box = np.s_[2:7, 5:30, 19:40]
    assert np.array_equal(resampler.voxels(0, box), resampler.voxels(0)[box])
    with pytest.raises(ValueError, match="read-only"):
        np.asarray(view)[0] = 0


def test_local_means_that_skip_zeros_are_those_of_the_whole_matrices():
    values = torch.rand(2, 7, 20, 31, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    plain, quick = (
        Neighbourhoods([torch.arange(n, dtype=kind) * mm for n, mm in ((7, 5), (20, 2), (31, 1))], 4.5)
        for kind in (torch.float64, torch.float32)
    )
    assert torch.allclose(quick.blur(values.float()).double(), plain.blur(values), atol=1e-5)


def test_blocks_are_the_same_in_a_stack_that_goes_in_slabs():
    stack = np.random.default_rng(0).random((15, 200, 301), np.float32)
    blocks = np.pad(stack, ((0, 1), (0, 0), (0, 2)), mode="edge").reshape(8, 2, 100, 2, 101, 3)
    assert np.allclose(block_mean(stack, (2, 2, 3)), blocks.mean(axis=(1, 3, 5)), atol=1e-6)
    assert np.array_equal(mask := whole_blocks(stack > 0.1, (2, 2, 3)), (blocks > 0.1).all(axis=(1, 3, 5)))
    assert np.array_equal(enlarged(mask, (1, 2, 3), stack.shape), mask.repeat(2, 1).repeat(3, 2)[..., :301])
