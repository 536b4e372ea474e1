"""A registered CT on another grid."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import SimpleITK as sitk

from cbct2ct.core.grids import AnyImage, Grid, as_float
from cbct2ct.core.interpolation import between_probes
from cbct2ct.core.units import AIR_HU
from cbct2ct.masks.field_of_view import field_of_view

# A deformation is smooth, so it is evaluated this far apart and interpolated between.
PROBE_MM, _LINEAR_PROBE_MM = 4.0, 16.0


def resample(image: AnyImage, grid: Grid, transform: sitk.Transform, fill: float) -> sitk.Image:
    """Resample linearly, in float32. `transform` takes the grid's points to the image's."""
    if transform.IsLinear() and isinstance(image, sitk.Image):
        return sitk.Resample(image, grid.size, transform, sitk.sitkLinear, *grid[1:], fill, sitk.sitkFloat32)
    return grid.image(Resampler.of(image, grid, transform).voxels(fill))


@dataclass(frozen=True)
class Resampler:
    """Gives the voxels of ITK's linear `Resample`, which takes far longer: it evaluates the transform at each."""

    image: AnyImage
    shape: tuple[int, ...]
    steps: np.ndarray
    probes: np.ndarray  # (3, z, y, x): where every `steps`-th voxel lies among the image's indices.

    @classmethod
    def of(cls, image: AnyImage, grid: Grid, transform: sitk.Transform) -> Resampler:
        """Probe a `transform` from the grid's points to the image's."""
        apart_mm = _LINEAR_PROBE_MM if transform.IsLinear() else PROBE_MM
        steps = np.maximum(apart_mm // np.array(grid.spacing_mm), 1).astype(int)
        size = np.ceil((np.array(grid.size) - 1) / steps).astype(int) + 1
        probes = grid._replace(size=size.tolist(), spacing_mm=(steps * grid.spacing_mm).tolist())
        shifts = sitk.TransformToDisplacementField(transform, sitk.sitkVectorFloat32, *probes)
        to_index = np.linalg.inv(Grid.of(image).steps_mm)[::-1]
        places = to_index.astype(np.float32) @ np.asarray(shifts).reshape(-1, 3).T
        places, matrix = places.reshape(3, *size[::-1]), to_index @ probes.steps_mm
        first = to_index @ np.subtract(grid.origin_mm, image.GetOrigin())
        plane = np.tensordot(matrix[:, 1::-1], np.indices(size[1::-1]), 1) + first[:, None, None]
        for number in range(size[2]):
            places[:, number] += plane + number * matrix[:, 2, None, None]
        return cls(image, tuple(grid.size[::-1]), steps[::-1], places)

    def voxels(self, fill: float, box: Sequence[slice] = (slice(None),) * 3) -> np.ndarray:
        """The (z, y, x) voxels of the grid, or of a box in it."""
        ranges = [range(count)[part] for count, part in zip(self.shape, box, strict=True)]
        return between_probes(np.asarray(self.image), self.probes, self.steps, ranges, fill)


def resample_ct(
    ct: sitk.Image, grid: sitk.Image, cbct_to_ct: sitk.Transform, fov_mask: sitk.Image | None = None
) -> tuple[sitk.Image, sitk.Image]:
    """The CT on `grid`, in float32, and the mask of where it has data. Elsewhere it is air."""
    fov_mask = field_of_view(ct) if fov_mask is None else fov_mask
    # Full weight only: a voxel that is blended with fill, or with a blank slice, is not a measurement.
    coverage = resample(fov_mask, Grid.of(grid), cbct_to_ct, 0.0) > 0.99
    return resample_values(ct, grid, cbct_to_ct, fov_mask), coverage


def resample_values(ct: sitk.Image, grid: sitk.Image, cbct_to_ct: sitk.Transform, fov_mask: sitk.Image) -> sitk.Image:
    """The CT on `grid`, with air outside its own field of view, `fov_mask`."""
    return resample(sitk.Mask(as_float(ct), fov_mask, AIR_HU), Grid.of(grid), cbct_to_ct, AIR_HU)
