"""A registered CT on another grid."""

import SimpleITK as sitk

from cbct2ct.core.grids import Grid, as_float
from cbct2ct.core.units import AIR_HU
from cbct2ct.masks.field_of_view import field_of_view


def resample(image: sitk.Image, grid: Grid, transform: sitk.Transform, fill: float) -> sitk.Image:
    """Resample linearly, in float32. `transform` takes the grid's points to the image's."""
    if transform.IsLinear():
        return sitk.Resample(image, grid.size, transform, sitk.sitkLinear, *grid[1:], fill, sitk.sitkFloat32)
    from cbct2ct.registration.sampling import deform  # Loads torch.

    return grid.image(deform(image, grid, transform, fill))


def resample_ct(ct: sitk.Image, grid: sitk.Image, cbct_to_ct: sitk.Transform) -> tuple[sitk.Image, sitk.Image]:
    """The CT on `grid`, in float32, and the mask of where it has data. Elsewhere it is air."""
    fov_mask = field_of_view(ct)
    # Full weight only: a voxel that is blended with fill, or with a blank slice, is not a measurement.
    coverage = resample(fov_mask, Grid.of(grid), cbct_to_ct, 0.0) > 0.99
    return resample_values(ct, grid, cbct_to_ct, fov_mask), coverage


def resample_values(ct: sitk.Image, grid: sitk.Image, cbct_to_ct: sitk.Transform, fov_mask: sitk.Image) -> sitk.Image:
    """The CT on `grid`, with air outside its own field of view, `fov_mask`."""
    return resample(sitk.Mask(as_float(ct), fov_mask, AIR_HU), Grid.of(grid), cbct_to_ct, AIR_HU)
