import itertools

import numpy as np
import pytest
import SimpleITK as sitk

from cbct2ct.core.grids import Grid, ImageView, axial_axis, on_grid_of, pasted_into
from cbct2ct.errors import InputError

ORIENTATIONS = ["".join(o) for axes in itertools.permutations(["LR", "PA", "SI"]) for o in itertools.product(*axes)]


def volume():
    image = sitk.GetImageFromArray(np.arange(4 * 50 * 60, dtype=np.float32).reshape(4, 50, 60))
    image.SetSpacing((1, 2, 3))
    image.SetOrigin((-200, 31, 900))
    return image


def test_every_flip_and_permutation_is_undone_without_loss():
    reference = volume()
    for orientation in ORIENTATIONS:
        stored = sitk.DICOMOrient(reference, orientation)
        assert sitk.Hash(on_grid_of(reference, stored, names=("CT", "mask"))) == sitk.Hash(reference)
        assert stored.GetSize()[::-1][axial_axis(stored)] == 4


@pytest.mark.parametrize("seed", range(20))
def test_a_view_is_pasted_where_itk_would_resample_it_and_only_on_its_own_lattice(seed):
    rng = np.random.default_rng(seed)
    grid = Grid.of(sitk.DICOMOrient(volume(), ORIENTATIONS[seed]))
    voxels = rng.random(rng.integers(1, 70, 3), np.float32) + 1
    corner = rng.integers(-np.array(voxels.shape[::-1]) - 2, np.array(grid.size) + 2)
    own = grid._replace(size=voxels.shape[::-1], origin_mm=(grid.origin_mm + grid.steps_mm @ corner).tolist())
    wanted = sitk.Resample(own.image(voxels), grid.size, sitk.Transform(), sitk.sitkNearestNeighbor, *grid[1:])
    assert np.array_equal(pasted_into(grid, ImageView(voxels, own)), wanted)
    for other in own._replace(origin_mm=np.add(own.origin_mm, 0.2)), own._replace(direction=np.negative(own.direction)):
        assert pasted_into(grid, ImageView(voxels, other)) is None


def test_rounding_in_the_header_passes():
    image = volume()
    image.SetOrigin((-200.001, 31.001, 900))
    assert on_grid_of(volume(), image, names=("CT", "mask")) is image


@pytest.mark.parametrize(
    "change",
    [
        lambda image: image.SetOrigin((-200, 31, 900.1)),
        lambda image: image.SetSpacing((1.002, 2, 3)),
        lambda image: image.SetDirection(sitk.Euler3DTransform((0, 0, 0), 0, 0, 0.002).GetMatrix()),
        lambda image: image.SetDirection((-1, 0, 0, 0, 1, 0, 0, 0, 1)),
    ],
)
def test_a_shift_a_scale_a_turn_or_a_mirror_is_refused(change):
    image = volume()
    change(image)
    with pytest.raises(InputError, match=r"mask is not on the grid of the CT: .* mm apart, and 0.05 mm is allowed"):
        on_grid_of(volume(), image, names=("CT", "mask"))


def test_another_size_is_refused():
    with pytest.raises(InputError, match="59x50x4 voxels against 60x50x4"):
        on_grid_of(volume(), volume()[1:], names=("CT", "mask"))
