"""The planning CT, made to meet today's image at the edge of the CBCT's field. Today's voxels are never blended."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from scipy import ndimage
from torch.nn import functional

from cbct2ct.core.axial import block_mean, block_shape, enlarged, whole_blocks
from cbct2ct.core.morphology import dilate, erode, opened, with_holes
from cbct2ct.core.separable import Neighbourhoods
from cbct2ct.core.units import AIR_HU
from cbct2ct.planning_ct.placement import Box

CELL_MM = 3.0
# Each difference is carried over in two rounds: the wide one fades slowly, and the narrow one closes what it leaves.
LEVEL_MM, LARGEST_STEP_HU, SOFT_HU = (20.0, 7.0), 120.0, 200.0
CONTRAST_MM, UNENHANCED_HU, CORTEX_HU = (36.0, 10.0), 45.0, 450.0
SKIN_MM, LARGEST_SKIN_STEP_MM = (20.0, 7.0), 6.0
# Contrast agent is looked for if this much tissue has lost this much since the planning day.
_WASHED_OUT_MM3, _WASHED_OUT_HU = 20_000.0, 50.0
# Moving the skin stretches about this much of what lies under it.
_STRETCHED_MM, _LEAST_SHIFT_MM = 8.0, 0.3


def close_seam(planned: np.ndarray, box: Box, today: np.ndarray, seen: np.ndarray, spacing_mm: np.ndarray) -> None:
    """Change `planned` in place, near the voxels of its `box` where `today` is `seen`. All are (z, y, x) HU."""
    seam = _Seam(planned, box, today, seen, spacing_mm)
    seam.wash_out_contrast()
    seam.level_soft_tissue()
    seam.meet_skin()


class _Seam:
    """Both images in cells of about 3 mm, over the box and a margin."""

    def __init__(
        self, planned: np.ndarray, box: Box, today: np.ndarray, seen: np.ndarray, voxel_mm: np.ndarray
    ) -> None:
        self.block = 1, *block_shape(voxel_mm[1:], CELL_MM)
        self.voxel_mm, self.cell_mm = voxel_mm, voxel_mm * self.block
        known, after = whole_blocks(seen, self.block), block_mean(today, self.block)
        self.washed_out = _has_washed_out(block_mean(planned[box], self.block), after, known, self.cell_mm)
        margins = np.ceil(2 * max(CONTRAST_MM if self.washed_out else LEVEL_MM) / self.cell_mm).astype(int)
        axes = list(zip(box, self.block, margins, strict=True))
        before = [min(margin, part.start // step) for part, step, margin in axes]
        starts = [part.start - cells * step for (part, step, _), cells in zip(axes, before, strict=True)]
        self.near = planned[tuple(slice(a, p.stop + m * s) for a, (p, s, m) in zip(starts, axes, strict=True))]
        self.planned = block_mean(self.near, self.block)
        inner = tuple(slice(cells, cells + count) for cells, count in zip(before, known.shape, strict=True))
        self.today, self.known = self.planned.copy(), np.zeros(self.planned.shape, bool)
        self.known[inner] = known
        np.copyto(self.today[inner], after, where=known)

    def _carried(
        self, steps: np.ndarray, weights: np.ndarray, known: np.ndarray, reaches_mm: Sequence[float]
    ) -> np.ndarray:
        """The ratio of `steps` to `weights` where it is `known`, carried outwards until it fades."""
        axes_mm = [torch.arange(count) * float(mm) for count, mm in zip(steps.shape, self.cell_mm, strict=True)]
        step, weight, everywhere = map(torch.from_numpy, (steps * known, weights * known, weights))
        ratio = torch.zeros(steps.shape)
        for reach_mm in reaches_mm:
            around = Neighbourhoods(axes_mm, reach_mm)
            total = torch.maximum(around.means(weight), 0.08 * around.means(everywhere)) + 0.002 * everywhere.max()
            ratio += around.spread(around.means(step - ratio * weight) / (total + 1e-9))
        return ratio.numpy()

    def _at_voxels(self, cells: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each slice near the seam, with the cells' values at its voxels."""
        for near, plane in zip(self.near, torch.from_numpy(cells), strict=True):
            voxels = functional.interpolate(plane[None, None], scale_factor=self.block[1:], mode="bilinear")
            yield near, voxels[0, 0, : near.shape[0], : near.shape[1]].numpy()

    def wash_out_contrast(self) -> None:
        """Take as much of an organ's contrast agent out as has gone from its part in the CBCT."""
        if not self.washed_out:
            return
        cortex = ~whole_blocks(self.near < CORTEX_HU, self.block)
        soft = ~with_holes(dilate(cortex, CELL_MM, self.cell_mm))
        uptake, lost = np.maximum(self.planned - UNENHANCED_HU, 0) * soft, self.planned - self.today
        # Gas that has taken an organ's place says nothing of it.
        comparable = self.known & (self.today > -SOFT_HU / 4)
        weights = np.minimum(uptake, 100)
        gone = self._carried(lost * weights, uptake * weights, comparable, CONTRAST_MM).clip(0, 1) * soft
        for near, share in self._at_voxels(gone):
            near -= share * np.clip(near - UNENHANCED_HU, 0, CORTEX_HU)
        self.planned -= gone * uptake

    def level_soft_tissue(self) -> None:
        """Carry today's soft-tissue level a little way outwards."""
        steps = np.clip(self.today - self.planned, -LARGEST_STEP_HU, LARGEST_STEP_HU)
        # Cells at the edge of gas or bone differ by their share in it.
        soft = erode(_is_soft(self.today) & _is_soft(self.planned), CELL_MM, self.cell_mm)
        level = self._carried(steps, soft.astype(np.float32), self.known & soft, LEVEL_MM)
        for near, step_hu in self._at_voxels(level):
            near += step_hu * _is_soft(near)

    def meet_skin(self) -> None:
        """Move the skin by as much as today's lies off it nearby: that is the volume between them, over their area.

        This uses the cells up, so it comes last.
        """
        planned, today = (np.clip((hu - AIR_HU - 50) / 850, 0, 1, out=hu) for hu in (self.planned, self.today))
        body = with_holes(planned > 0.5)
        solid = np.where(dilate(~body, CELL_MM, self.cell_mm), planned, np.float32(1))
        blurred = ndimage.gaussian_filter(solid, _STRETCHED_MM / self.cell_mm[1:], axes=(1, 2), truncate=2.5)
        inwards = np.stack(np.gradient(blurred, *self.cell_mm[1:].tolist(), axis=(1, 2))) * (2.5 * _STRETCHED_MM)
        nearness = np.hypot(*inwards)  # 1 at a flat skin.
        halfway = np.clip(solid + (today - planned) * (nearness > 0.5) / 2, 0, 1)
        area = np.hypot(*np.gradient(halfway, *self.cell_mm[1:].tolist(), axis=(1, 2)))
        del blurred, solid, halfway
        at_skin = self.known & (nearness > 0.5)
        gained_mm = self._carried(today - planned, area, at_skin, SKIN_MM)
        gained_mm = gained_mm.clip(-LARGEST_SKIN_STEP_MM, LARGEST_SKIN_STEP_MM)
        shifts_mm = np.multiply(inwards, gained_mm / np.maximum(nearness, 0.6), out=inwards)
        moved = (np.abs(shifts_mm).max(axis=0) > _LEAST_SHIFT_MM) & dilate(~self.known, CELL_MM, self.cell_mm)
        for z in np.flatnonzero(moved.any(axis=(1, 2))):
            y, x = np.nonzero(enlarged(moved[z : z + 1], self.block, self.near.shape)[0])
            cells = [(at + 0.5) / step - 0.5 for at, step in zip((y, x), self.block[1:], strict=True)]
            shifts = [ndimage.map_coordinates(each[z], cells, order=1, mode="nearest") for each in shifts_mm]
            places = np.stack([y, x]) + shifts / self.voxel_mm[1:, None]
            self.near[z, y, x] = ndimage.map_coordinates(self.near[z], places, order=1, mode="nearest")


def _has_washed_out(planned: np.ndarray, today: np.ndarray, known: np.ndarray, cell_mm: np.ndarray) -> bool:
    lost = known & (planned > UNENHANCED_HU + _WASHED_OUT_HU) & (planned < CORTEX_HU) & (today > -SOFT_HU / 4)
    lost &= (planned - today > _WASHED_OUT_HU) & (today < UNENHANCED_HU + _WASHED_OUT_HU)
    thick = opened(lost, CELL_MM, cell_mm)  # A bone's misplaced edge is thin.
    return bool(np.count_nonzero(thick) * cell_mm.prod() > _WASHED_OUT_MM3)


def _is_soft(hu: np.ndarray) -> np.ndarray:
    return (hu > -SOFT_HU) & (hu < SOFT_HU)
