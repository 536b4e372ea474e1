"""Putting two images voxel against voxel, without resampling either."""

import itertools
import math

import SimpleITK as sitk

from cbct2ct.errors import InputError
from cbct2ct.images import orientation, oriented

# NIfTI stores its geometry in single precision, and DICOM in short decimal strings.
GRID_TOLERANCE_MM = 0.05


def on_grid_of(reference: sitk.Image, image: sitk.Image, *, names: tuple[str, str]) -> sitk.Image:
    """`image` in the axis order of `reference`, whose voxels it must share. `names` calls the two, in that order."""
    image = oriented(image, orientation(reference))
    if image.GetSize() != reference.GetSize():
        fault = f"it has {_size(image)} voxels against {_size(reference)}"
    elif (offset_mm := _largest_offset_mm(reference, image)) > GRID_TOLERANCE_MM:
        fault = f"their voxels lie up to {offset_mm:.2f} mm apart, and {GRID_TOLERANCE_MM} mm is allowed"
    else:
        return image
    raise InputError(
        f"The {names[1]} is not on the grid of the {names[0]}: {fault}. Nothing is resampled for a comparison. "
        "Check that both belong to one scan; `cbct2ct register` or `cbct2ct prepare` puts a CT on its CBCT's grid."
    )


def cropped_to(reference: sitk.Image, image: sitk.Image) -> sitk.Image:
    """The part of `image` that lies over `reference`, if it reaches beyond it on the same lattice; else all of it."""
    image = oriented(image, orientation(reference))
    first = image.TransformPhysicalPointToIndex(reference.GetOrigin())
    if image.GetSize() == reference.GetSize() or min(first) < 0:
        return image
    part = image[tuple(slice(start, start + count) for start, count in zip(first, reference.GetSize(), strict=True))]
    fits = part.GetSize() == reference.GetSize() and _largest_offset_mm(reference, part) <= GRID_TOLERANCE_MM
    return part if fits else image


def _size(image: sitk.Image) -> str:
    return "x".join(map(str, image.GetSize()))


def _largest_offset_mm(first: sitk.Image, second: sitk.Image) -> float:
    corners = itertools.product(*((0, count - 1) for count in first.GetSize()))
    return max(
        math.dist(first.TransformIndexToPhysicalPoint(corner), second.TransformIndexToPhysicalPoint(corner))
        for corner in corners
    )
