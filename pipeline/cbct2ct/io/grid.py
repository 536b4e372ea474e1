"""A voxel grid that has passed the checks which every image format shares."""

import math
from collections.abc import Sequence

import numpy as np
import SimpleITK as sitk

from cbct2ct.checks import limits
from cbct2ct.core.grids import Grid, nearest_rotation
from cbct2ct.errors import InputError, LimitError

# The cosine between two axes up to which they count as perpendicular; four decimals in a header stay well below it.
MAX_SKEW = 1e-3


def volume_size(shape: Sequence[int], *, name: object) -> tuple[int, ...]:
    """The three sides of `shape`, which may be followed by ones."""
    size = tuple(map(int, shape))
    sides = "x".join(map(str, size))
    if any(side != 1 for side in size[3:]):
        raise InputError(f"{name} is a 4D image ({sides}). Save one phase, or the average, as a 3D image.")
    if len(size) < 3 or min(size[:3]) < 2:
        raise InputError(f"{name} is a single slice ({sides}), not a volume. Give the whole scan.")
    if math.prod(size) > limits.MAX_VOXELS:
        raise LimitError(f"{name} has {sides} voxels, past the limit of {limits.MAX_VOXELS:,}. Crop or downsample it.")
    return size[:3]


def checked_grid(shape: Sequence[int], steps_mm: np.ndarray, origin_mm: np.ndarray, *, name: object) -> Grid:
    """The grid whose axes step by the columns of `steps_mm`. Skew from rounding is repaired, and shear refused."""
    size = volume_size(shape, name=name)
    spacing_mm = np.linalg.norm(steps_mm, axis=0)
    if not (np.isfinite(spacing_mm).all() and np.isfinite(origin_mm).all() and spacing_mm.min() > 0):
        raise InputError(f"{name} has a voxel size or position that is zero or not a number. Export it again.")
    if (side_mm := (spacing_mm * size).max()) > limits.MAX_SIDE_MM:
        raise LimitError(
            f"{name} is {side_mm:,.0f} mm across, past the limit of {limits.MAX_SIDE_MM:,.0f} mm. "
            "Check the units of its voxel size."
        )
    direction = steps_mm / spacing_mm
    skew = np.abs(direction.T @ direction - np.eye(3)).max()
    if skew > MAX_SKEW:
        raise InputError(
            f"{name} is sheared: its axes are {np.degrees(np.arcsin(min(skew, 1))):.2f} degrees from perpendicular. "
            "Resample it to a rectangular grid."
        )
    if skew > 1e-12:
        direction = nearest_rotation(direction)
    return Grid(size, *(tuple((values.ravel() + 0.0).tolist()) for values in (origin_mm, spacing_mm, direction)))


def require_finite(voxels: np.ndarray, *, name: object) -> None:
    """Refuse NaN and infinite voxels."""
    if not (np.isfinite(voxels.min()) and np.isfinite(voxels.max())):
        count = np.count_nonzero(~np.isfinite(voxels))
        raise InputError(f"{name} has {count:,} NaN or infinite voxels. Replace them, with air (-1000) for instance.")


def checked_image(image: sitk.Image, *, name: object) -> sitk.Image:
    """A caller's own image in float32, once it has passed what a file's would have to."""
    if image.GetDimension() != 3 or image.GetNumberOfComponentsPerPixel() != 1:
        raise InputError(f"{name} is not a 3D volume with one value a voxel. Give a CT or CBCT volume.")
    grid = checked_grid(image.GetSize(), Grid.of(image).steps_mm, np.array(image.GetOrigin()), name=name)
    voxels = sitk.GetArrayViewFromImage(image).astype(np.float32, copy=False)
    require_finite(voxels, name=name)
    return grid.image(voxels)
