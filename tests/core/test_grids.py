import itertools

import numpy as np
import pytest
import SimpleITK as sitk

from cbct2ct.core.grids import axial_axis, on_grid_of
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
