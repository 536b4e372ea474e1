"""An image's grid, and how two images are put voxel against voxel without resampling either."""

from itertools import product
from typing import NamedTuple

import numpy as np
import SimpleITK as sitk

from cbct2ct.errors import InputError

# NIfTI stores its geometry in single precision, and DICOM in short decimal strings.
GRID_TOLERANCE_MM = 0.05


class Grid(NamedTuple):
    """Voxel centres in LPS, in SimpleITK's terms and in the order that its sources of images take."""

    size: tuple[int, ...]
    origin_mm: tuple[float, ...]
    spacing_mm: tuple[float, ...]
    direction: tuple[float, ...]

    @classmethod
    def of(cls, image: sitk.Image) -> "Grid":
        return cls(image.GetSize(), image.GetOrigin(), image.GetSpacing(), image.GetDirection())

    @property
    def steps_mm(self) -> np.ndarray:
        """The step from one voxel to the next along each axis, as columns."""
        return np.reshape(self.direction, (3, 3)) * self.spacing_mm

    def place(self, image: sitk.Image) -> sitk.Image:
        image.SetSpacing(self.spacing_mm)
        image.SetOrigin(self.origin_mm)
        image.SetDirection(self.direction)
        return image

    def image(self, voxels: np.ndarray) -> sitk.Image:
        """A copy of the (z, y, x) `voxels`, on this grid."""
        return self.place(sitk.GetImageFromArray(voxels))


def like(values: np.ndarray, grid: sitk.Image) -> sitk.Image:
    """The (z, y, x) `values`, at the places of the voxels of `grid`."""
    return Grid.of(grid).image(values)


def as_float(image: sitk.Image) -> sitk.Image:
    """The image in float32. A cast would copy an image that already is."""
    return image if image.GetPixelID() == sitk.sitkFloat32 else sitk.Cast(image, sitk.sitkFloat32)


def orientation(image: sitk.Image) -> str:
    """The patient direction that each of the axes x, y and z runs towards, such as "LPS"."""
    return sitk.DICOMOrientImageFilter.GetOrientationFromDirectionCosines(image.GetDirection())


def oriented(image: sitk.Image, letters: str) -> sitk.Image:
    return image if orientation(image) == letters else sitk.DICOMOrient(image, letters)


def axial_axis(image: sitk.Image) -> int:
    """The axis of the image's numpy array that runs from foot to head, or the other way."""
    return orientation(image)[::-1].replace("I", "S").index("S")


def grid_difference(first: Grid, second: Grid) -> str | None:
    """How `second` differs from `first`, in words; None if their voxels coincide. This is the one test of that."""
    if tuple(first.size) != tuple(second.size):
        return f"it has {'x'.join(map(str, second.size))} voxels against {'x'.join(map(str, first.size))}"
    corners = np.array(list(product(*((0, count - 1) for count in first.size))))
    ours, theirs = (grid.origin_mm + corners @ grid.steps_mm.T for grid in (first, second))
    if (offset_mm := np.linalg.norm(ours - theirs, axis=1).max()) > GRID_TOLERANCE_MM:
        return f"their voxels lie up to {offset_mm:.2f} mm apart, and {GRID_TOLERANCE_MM} mm is allowed"
    return None


def on_grid_of(reference: sitk.Image, image: sitk.Image, *, names: tuple[str, str]) -> sitk.Image:
    """`image` in the axis order of `reference`, whose voxels it must share. `names` calls the two, in that order."""
    image = oriented(image, orientation(reference))
    if fault := grid_difference(Grid.of(reference), Grid.of(image)):
        raise InputError(
            f"The {names[1]} is not on the grid of the {names[0]}: {fault}. Nothing is resampled for a comparison. "
            "Check that both belong to one scan; `cbct2ct register` or `cbct2ct prepare` puts a CT on its CBCT's grid."
        )
    return image


def cropped_to(reference: sitk.Image, image: sitk.Image) -> sitk.Image:
    """The part of `image` that lies over `reference`, if it reaches beyond it on the same lattice; else all of it."""
    image = oriented(image, orientation(reference))
    first = image.TransformPhysicalPointToIndex(reference.GetOrigin())
    if image.GetSize() == reference.GetSize() or min(first) < 0:
        return image
    part = image[tuple(slice(start, start + count) for start, count in zip(first, reference.GetSize(), strict=True))]
    return image if grid_difference(Grid.of(reference), Grid.of(part)) else part


def whole_numbers(values: np.ndarray) -> np.ndarray:
    """The values rounded, which halves their file: in 16 bits wherever they fit. Nothing is clipped."""
    fits = np.iinfo(np.int16).min <= np.rint(values.min()) and np.rint(values.max()) <= np.iinfo(np.int16).max
    return np.rint(values, out=np.empty(values.shape, np.int16 if fits else np.int32), casting="unsafe")


def as_whole_numbers(image: sitk.Image) -> sitk.Image:
    """The image in `whole_numbers`."""
    return like(whole_numbers(sitk.GetArrayViewFromImage(image)), image)
