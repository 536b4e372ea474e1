"""Scans as small isotropic volumes along the patient's axes, with their calibration and shading taken out."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from cbct2ct.core.axial import AxialStack, block_mean, block_shape, index_ranges, whole_blocks
from cbct2ct.core.grids import Grid, as_float
from cbct2ct.core.interpolation import linear_on_lattice
from cbct2ct.core.morphology import erode, grown_in_3d
from cbct2ct.errors import InputError
from cbct2ct.masks.air_level import measure_levels
from cbct2ct.masks.field_of_view import field_of_view, with_clean_air

# Intensities run from 0 for air to 1 for soft tissue. Clipping keeps metal from outweighing bone.
HIGHEST_INTENSITY = 2.2
MATTER_INTENSITY = 0.5
# Above organs that contrast agent brightens.
BONE_INTENSITY = 1.28
MARGIN_VOXELS = 4
NEAR_VOXELS, AROUND_VOXELS = 0.6, 2.0
# Local contrast weaker than this is noise, and is not amplified.
NOISE_INTENSITY = 0.03


@dataclass(frozen=True)
class Volume:
    """A scan's intensities on cubic voxels, indexed (x, y, z) in LPS. `origin_mm` is the first voxel's centre.

    What follows from them is worked out once, since all of a course's CBCTs share the planning CT's.
    """

    intensity: np.ndarray
    valid: np.ndarray
    origin_mm: np.ndarray
    step_mm: float

    @classmethod
    def of(cls, image: sitk.Image, fov_mask: sitk.Image, *, step_mm: float, rim_mm: float = 0.0) -> Volume:
        """Resample a scan round the matter in its field. `rim_mm` of the field's edge does not count as valid."""
        stack = AxialStack.of(image)
        levels = measure_levels(stack.values, stack.read(fov_mask) > 0, stack.spacing_mm).widened()
        block = block_shape(np.array(image.GetSpacing()[::-1]), step_mm)
        values = block_mean(sitk.GetArrayViewFromImage(image), block)
        inside = whole_blocks(sitk.GetArrayViewFromImage(fov_mask) > 0, block)
        intensity = np.clip((values - levels.air) / levels.contrast, 0, HIGHEST_INTENSITY)

        factors = np.array(block[::-1])
        index_to_mm = Grid.of(image).steps_mm * factors
        first_mm = np.array(image.TransformContinuousIndexToPhysicalPoint(((factors - 1) / 2).tolist()))
        matter = ((intensity > MATTER_INTENSITY) & inside).T
        if not matter.any():
            raise InputError("The scan is too small to register. Give a volume that shows the patient.")
        corners_mm = np.reshape(np.meshgrid(*index_ranges(matter)), (3, -1)).T @ index_to_mm.T + first_mm
        origin_mm = corners_mm.min(axis=0) - MARGIN_VOXELS * step_mm
        shape = np.ceil(np.ptp(corners_mm, axis=0) / step_mm).astype(int) + 2 * MARGIN_VOXELS + 1

        mm_to_index = np.linalg.inv(index_to_mm)
        intensity[~inside] = np.nan
        matrix = np.column_stack([mm_to_index * step_mm, mm_to_index @ (origin_mm - first_mm)])
        intensity = linear_on_lattice(intensity, matrix[::-1], shape.tolist())
        valid = erode(np.isfinite(intensity).T, rim_mm, (step_mm,) * 3).T
        return cls(np.where(valid, intensity, 0), valid, origin_mm, step_mm)

    @cached_property
    def halved(self) -> Volume:
        """The volume with voxels twice as large."""
        share = block_mean(self.valid, (2, 2, 2))
        intensity = block_mean(self.intensity, (2, 2, 2)) / np.maximum(share, 0.1)
        return Volume(intensity, share >= 0.5, self.origin_mm + self.step_mm / 2, 2 * self.step_mm)

    @cached_property
    def mirrored(self) -> Volume:
        """The volume with left for right, in the same box."""
        mirrored = Volume(self.intensity[::-1], self.valid[::-1], self.origin_mm, self.step_mm)
        vars(mirrored)["structure"] = self.structure[::-1]
        return mirrored

    @cached_property
    def structure(self) -> np.ndarray:
        """Band-passed intensity over its local strength: alike in a CT and a CBCT. 0 where not valid."""
        # Only valid voxels are averaged, so that the field's edge is not taken for anatomy.
        near, around = (np.maximum(_blur(self.valid, sigma), 1e-3) for sigma in (NEAR_VOXELS, AROUND_VOXELS))
        intensity = self.intensity * self.valid
        detail = (_blur(intensity, NEAR_VOXELS) / near - _blur(intensity, AROUND_VOXELS) / around) * self.valid
        return detail / np.sqrt(_blur(detail**2, AROUND_VOXELS) / around + NOISE_INTENSITY**2)

    @cached_property
    def structure_or_nan(self) -> np.ndarray:
        """The `structure`, with NaN where it is not valid."""
        return np.ascontiguousarray(np.where(self.valid, self.structure, np.nan))

    @cached_property
    def near_bone(self) -> np.ndarray:
        """1 in and beside bone, but not beside air."""
        near = grown_in_3d(self.intensity > BONE_INTENSITY) & ~grown_in_3d(self.intensity < MATTER_INTENSITY)
        return np.ascontiguousarray(near, np.float32)

    @cached_property
    def tissue_indices(self) -> np.ndarray:
        """The voxels of tissue whose neighbours are all valid, as a gradient needs."""
        return np.argwhere(ndimage.binary_erosion(self.valid) & (self.intensity > MATTER_INTENSITY / 2))


def _blur(values: np.ndarray, sigma_voxels: float) -> np.ndarray:
    return ndimage.gaussian_filter(values, sigma_voxels, output=np.float32, mode="constant", truncate=2.5)


RIGID_MM, DEFORMABLE_MM = 3.0, 2.0


@dataclass(frozen=True)
class MovingCT:
    """A planning CT made ready for both steps, so that many CBCTs can share the work."""

    for_rigid: Volume
    for_deformable: sitk.Image

    @cached_property
    def fov_mask(self) -> sitk.Image:
        """The field of view of `for_deformable`."""
        return field_of_view(self.for_deformable)

    @classmethod
    def of(cls, ct: sitk.Image | MovingCT, fov_mask: sitk.Image | None = None) -> MovingCT:
        """Make a CT ready, unless it is so already. `fov_mask` is its field of view, if that is known."""
        if isinstance(ct, MovingCT):
            return ct
        # Flat air is no fill: without it, the CT would lack the skin that the CBCT shows.
        fov_mask = with_clean_air(ct, field_of_view(ct) if fov_mask is None else fov_mask)
        volume = Volume.of(ct, fov_mask, step_mm=RIGID_MM)
        _ = volume.structure
        return cls(volume, shrunk(ct))


def shrunk(image: sitk.Image) -> sitk.Image:
    """Shrink an image by whole factors, to about the finest voxels of the deformable step."""
    return sitk.BinShrink(as_float(image), deformable_block(image))


def deformable_block(image: sitk.Image) -> tuple[int, ...]:
    """The factors along x, y and z by which an image is `shrunk`."""
    return tuple(np.minimum(block_shape(np.array(image.GetSpacing()), DEFORMABLE_MM), image.GetSize()).tolist())
