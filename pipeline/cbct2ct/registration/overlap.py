"""A CBCT and its rigidly aligned CT on one small grid, without their couches."""

from dataclasses import dataclass

import numpy as np
import SimpleITK as sitk
import torch
from torch.nn import functional

from cbct2ct.core.axial import block_shape, index_ranges, whole_blocks
from cbct2ct.core.grids import like, oriented
from cbct2ct.core.morphology import dilate, erode
from cbct2ct.masks.air_level import measure_levels
from cbct2ct.masks.body import body_mask
from cbct2ct.masks.field_of_view import field_of_view
from cbct2ct.registration.resampling import resample_ct
from cbct2ct.registration.rigid import RIM_MM
from cbct2ct.registration.volumes import DEFORMABLE_MM, HIGHEST_INTENSITY, MovingCT, deformable_block, shrunk

AIR_MARGIN_MM, SEARCH_MARGIN_MM = 20.0, 24.0


@dataclass(frozen=True)
class Intensities:
    """A scan from 0 for air to 1 for soft tissue, NaN where it has no data, and its body. Both are (z, y, x)."""

    values: torch.Tensor
    body: torch.Tensor
    axes_mm: list[torch.Tensor]

    @property
    def spacing_mm(self) -> list[float]:
        """The voxel size along z, y and x."""
        return [float(axis[1] - axis[0]) if len(axis) > 1 else 1.0 for axis in self.axes_mm]

    def shrunk(self, voxel_mm: float) -> Intensities:
        """Shrink by whole factors, to voxels of about this size."""
        largest = np.maximum(np.array(self.body.shape) // 4, 1)
        block = np.minimum(block_shape(np.array(self.spacing_mm), voxel_mm), largest)
        if (block == 1).all():
            return self
        known = self.values.isfinite()
        stack = torch.stack([self.values.nan_to_num(), known, self.body])
        total, share, body = functional.avg_pool3d(stack, block.tolist())
        axes_mm = [functional.avg_pool1d(axis[None], int(n))[0] for axis, n in zip(self.axes_mm, block, strict=True)]
        return Intensities(torch.where(share > 0.7, total / share, torch.nan), body, axes_mm)


def on_common_grid(
    cbct: sitk.Image, ct: MovingCT, rigid: sitk.Transform, *, fov_mask: sitk.Image, device: torch.device | str
) -> tuple[Intensities, Intensities, sitk.Image]:
    """The CBCT's body, the CT round it, and the grid from whose origin both count their millimetres."""
    small = shrunk(oriented(cbct, "LPS"))
    fov_mask = oriented(fov_mask, "LPS")
    whole = whole_blocks(np.asarray(fov_mask) > 0, deformable_block(fov_mask)[::-1])
    inside = like(whole[*map(slice, small.GetSize()[::-1])].view(np.uint8), small)
    body, spacing_mm = body_mask(small, inside), np.array(small.GetSpacing())
    first, last = np.transpose(index_ranges(sitk.GetArrayViewFromImage(body))[::-1])
    margin = np.ceil(AIR_MARGIN_MM / spacing_mm).astype(int)
    first, last = np.maximum(first - margin, 0), np.minimum(last + margin + 1, small.GetSize())
    box = tuple(slice(int(a), int(b)) for a, b in zip(first, last, strict=True))
    fixed = _intensities(small, inside, body, rim_mm=RIM_MM)

    margin = np.ceil(SEARCH_MARGIN_MM / spacing_mm).astype(int)
    grid = small[box]
    wide = sitk.ConstantPad(grid, margin.tolist(), margin.tolist())
    around, covered = resample_ct(ct.for_deformable, wide, rigid, ct.fov_mask)
    moving = _intensities(around, covered, body_mask(around, field_of_view(around)), rim_mm=0)

    def placed(arrays: list[np.ndarray], start: np.ndarray) -> Intensities:
        values, body = (torch.from_numpy(np.ascontiguousarray(each, np.float32)).to(device) for each in arrays)
        steps = zip(values.shape, start[::-1], spacing_mm[::-1], strict=True)
        return Intensities(values, body, [(torch.arange(n).to(values) + int(i)) * float(mm) for n, i, mm in steps])

    return placed([each[box[::-1]] for each in fixed], 0 * margin), placed(moving, -margin), grid


def _intensities(image: sitk.Image, fov_mask: sitk.Image, body: sitk.Image, *, rim_mm: float) -> list[np.ndarray]:
    values, spacing_mm = sitk.GetArrayViewFromImage(image), np.array(image.GetSpacing()[::-1])
    inside, within = (sitk.GetArrayViewFromImage(mask) > 0 for mask in (fov_mask, body))
    levels = measure_levels(values, inside, spacing_mm).widened()
    intensity = np.clip((values - np.float32(levels.air)) / np.float32(levels.contrast), 0, HIGHEST_INTENSITY)
    intensity *= dilate(within, DEFORMABLE_MM, spacing_mm)  # The skin's blurred edge tells where it is.
    intensity[~erode(inside, rim_mm, spacing_mm)] = np.nan
    return [intensity, within]
