"""A registered CT on another grid."""

import numpy as np
import SimpleITK as sitk

from cbct2ct.core.grids import Grid, as_float
from cbct2ct.core.trilinear import between_probes
from cbct2ct.core.units import AIR_HU
from cbct2ct.masks.field_of_view import field_of_view

# A deformation is smooth, so it is evaluated this far apart and interpolated between.
PROBE_MM = 4.0


def resample(image: sitk.Image, grid: Grid, transform: sitk.Transform, fill: float) -> sitk.Image:
    """Resample linearly, in float32. `transform` takes the grid's points to the image's."""
    if transform.IsLinear():
        return sitk.Resample(image, grid.size, transform, sitk.sitkLinear, *grid[1:], fill, sitk.sitkFloat32)
    return grid.image(deform(image, grid, transform, fill))


def deform(image: sitk.Image, grid: Grid, transform: sitk.Transform, fill: float) -> np.ndarray:
    """Give the voxels of ITK's linear `Resample`, which takes far longer: it evaluates `transform` at each."""
    image, steps = as_float(image), np.maximum(PROBE_MM // np.array(grid.spacing_mm), 1).astype(int)
    size = np.ceil((np.array(grid.size) - 1) / steps).astype(int) + 1
    probes = grid._replace(size=size.tolist(), spacing_mm=(steps * grid.spacing_mm).tolist())
    shifts = sitk.TransformToDisplacementField(transform, sitk.sitkVectorFloat32, *probes)
    to_index = np.linalg.inv(Grid.of(image).steps_mm)[::-1]
    indices = sitk.GetArrayViewFromImage(shifts).reshape(-1, 3) @ to_index.T.astype(np.float32)
    indices, (along_x, along_y, along_z) = indices.reshape(*size[::-1], 3), (to_index @ probes.steps_mm).T
    plane = to_index @ np.subtract(grid.origin_mm, image.GetOrigin()) + np.outer(range(size[0]), along_x)
    plane = plane + np.outer(range(size[1]), along_y)[:, None]
    for number, own in enumerate(indices):
        own += plane + number * along_z
    return between_probes(sitk.GetArrayViewFromImage(image), indices, steps[::-1], grid.size[::-1], fill)


def resample_ct(ct: sitk.Image, grid: sitk.Image, cbct_to_ct: sitk.Transform) -> tuple[sitk.Image, sitk.Image]:
    """The CT on `grid`, in float32, and the mask of where it has data. Elsewhere it is air."""
    fov_mask = field_of_view(ct)
    # Full weight only: a voxel that is blended with fill, or with a blank slice, is not a measurement.
    coverage = resample(fov_mask, Grid.of(grid), cbct_to_ct, 0.0) > 0.99
    return resample_values(ct, grid, cbct_to_ct, fov_mask), coverage


def resample_values(ct: sitk.Image, grid: sitk.Image, cbct_to_ct: sitk.Transform, fov_mask: sitk.Image) -> sitk.Image:
    """The CT on `grid`, with air outside its own field of view, `fov_mask`."""
    return resample(sitk.Mask(as_float(ct), fov_mask, AIR_HU), Grid.of(grid), cbct_to_ct, AIR_HU)
