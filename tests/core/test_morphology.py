import numpy as np
import pytest
from scipy import ndimage
from scipy.spatial import ConvexHull

from cbct2ct.core.axial import block_mean, whole_blocks
from cbct2ct.core.morphology import Regions, convex_hulls, dilate


@pytest.mark.parametrize("seed", range(12))
def test_regions_agree_with_scipy(seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(1, 25, 3)
    mask, where = rng.random(shape) < seed / 11, rng.random(shape) < rng.choice([0, 0.3, 1])
    in_plane = np.pad(ndimage.generate_binary_structure(2, 1)[None], ((1, 1), (0, 0), (0, 0)))
    labels, count = ndimage.label(mask, in_plane)
    shares = np.array([where[labels == label].mean() for label in range(1, count + 1)])
    regions = Regions(mask)
    assert regions.share(where) == pytest.approx(shares)
    assert np.array_equal(regions.select(shares > 0.4), np.r_[False, shares > 0.4][labels])


@pytest.mark.parametrize("seed", range(10))
def test_hulls_agree_with_qhull(seed):
    mask = np.random.default_rng(seed).random((3, 30, 40)) < 0.01
    points = np.moveaxis(np.indices((30, 40)), 0, -1)
    for plane, hull in zip(mask, convex_hulls(mask), strict=True):
        sides = ConvexHull(np.argwhere(plane)).equations
        assert np.array_equal(hull, (points @ sides[:, :2].T + sides[:, 2] < 1e-9).all(axis=-1))


def test_hulls_of_slices_with_no_area():
    mask = np.zeros((3, 6, 8), bool)  # Nothing, one voxel, and two in a row.
    mask[1, 2, 3] = mask[2, 4, 1] = mask[2, 4, 6] = True
    expected = mask.copy()
    expected[2, 4, 1:7] = True
    assert np.array_equal(convex_hulls(mask), expected)


@pytest.mark.parametrize("spacing_mm", [(3, 1, 1), (3, 1, 2)])
def test_dilation_is_a_disc_in_mm_within_the_slice(spacing_mm):
    point = np.zeros((3, 61, 61), bool)
    point[1, 30, 30] = True
    distance_mm = ndimage.distance_transform_edt(~point[1], spacing_mm[1:])
    grown = dilate(point, 20, spacing_mm)
    assert grown[1][distance_mm <= 18].all()
    assert not grown[1][distance_mm > 25].any()
    assert not grown[[0, 2]].any()


def test_incomplete_blocks_repeat_their_edge():
    row = np.array([[[1, 3, 5, 7, 9]]], np.int16)
    assert block_mean(row, (1, 1, 2)).tolist() == [[[2, 6, 9]]]
    assert whole_blocks(row > 1, (1, 1, 2)).tolist() == [[[False, True, True]]]
