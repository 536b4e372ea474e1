import numpy as np
import pytest
import SimpleITK as sitk

from cbct2ct.errors import InputError
from cbct2ct.masks.contours import rasterise
from structure_files import ellipse


def make_grid(size=(50, 44, 24), spacing_mm=(1.0, 1.3, 2.0), angles=(0, 0, 0)):
    grid = sitk.Image(size, sitk.sitkUInt8)
    grid.SetSpacing(spacing_mm)
    grid.SetDirection(sitk.Euler3DTransform((0, 0, 0), *angles).GetMatrix())
    grid.SetOrigin(grid.TransformContinuousIndexToPhysicalPoint([-count / 2 for count in size]))
    return grid


def points_mm(grid):
    geometry = grid.GetSize(), grid.GetOrigin(), grid.GetSpacing(), grid.GetDirection()
    return np.moveaxis(sitk.GetArrayFromImage(sitk.PhysicalPointSource(sitk.sitkVectorFloat64, *geometry)), 3, 0)


def drawn(contours, grid):
    return sitk.GetArrayFromImage(rasterise(contours, grid)) > 0


def square(z, half):
    return np.array([(-half, -half, z), (half, -half, z), (half, half, z), (-half, half, z)])


@pytest.mark.parametrize("axes", ["LPS", "RAI", "SLP", "PIR"])
@pytest.mark.parametrize("angles", [(0, 0, 0), (0.02, -0.01, 0.3), (0.6, 0.4, 0.2)])
def test_a_box_is_exact_on_any_grid(axes, angles):
    grid = sitk.DICOMOrient(make_grid(angles=angles), axes)
    x, y, z = points_mm(grid)
    expected = (np.abs(x) < 10.2) & (np.abs(y) < 10.2) & (np.abs(z) < 7.5)
    assert (drawn([square(level, 10.2) for level in (6, -6, 0, 3, -3)], grid) != expected).sum() <= 1


def test_nested_and_keyhole_contours_make_the_same_ring():
    grid, outer, inner = make_grid(), square(0, 15.2), square(0, 6.2)
    x, y, z = points_mm(grid)
    reach = np.maximum(np.abs(x), np.abs(y))
    ring = (reach < 15.2) & (reach > 6.2) & (z == 0)
    keyhole = np.vstack([outer, outer[:1], inner[:1], inner[::-1]])
    assert np.array_equal(drawn([outer, inner], grid), ring)
    assert np.array_equal(drawn([keyhole], grid), ring)
    assert np.array_equal(drawn([outer, inner, square(0, 2.2)], grid), ring | (reach < 2.2) & (z == 0))


def test_sagittal_contours_and_ones_that_leave_the_grid():
    grid = make_grid()
    x, _, _ = points_mm(grid)
    assert np.array_equal(drawn([square(level, 500)[:, ::-1] for level in (2, 3, 4)], grid), np.abs(x - 3) < 1.5)
    assert not drawn([ellipse(0, 5, centre=(300, 0)), ellipse(900, 5, centre=(300, 0))], grid).any()


@pytest.mark.parametrize(
    ("levels", "filled"),
    [
        ((-10, -8, -6, 6, 8), (-10, -8, -6, 6, 8)),
        ((-10, -8, -6, -4, 2, 8), range(-10, 10, 2)),
        ((-3, -1, 1), (-4, -2, 0)),
    ],
    ids=["two pieces", "thicker slices", "planes between slices"],
)
def test_gaps_between_planes(levels, filled):
    grid = make_grid()
    mask = drawn([square(level, 5.2) for level in levels], grid)
    assert set(points_mm(grid)[2][mask]) == set(filled)


def test_contours_without_area_draw_nothing_and_skew_ones_are_refused():
    assert not drawn([], make_grid()).any()
    assert not drawn([np.array([(0, 0, 0), (5, 0, 0), (9, 0, 0)])], make_grid()).any()
    with pytest.raises(InputError, match="parallel planes"):
        rasterise([square(0, 10), square(0, 5)[:, ::-1]], make_grid())
