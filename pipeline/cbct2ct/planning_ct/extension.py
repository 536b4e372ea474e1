"""A synthetic CT, filled with the planning CT beyond the CBCT's field."""

from itertools import pairwise

import numpy as np
import SimpleITK as sitk
import torch
from scipy import ndimage
from torch.nn import functional

from cbct2ct.core.axial import AxialStack
from cbct2ct.core.grids import Grid, axial_axis, like
from cbct2ct.core.morphology import dilate, erode
from cbct2ct.core.separable import Neighbourhoods
from cbct2ct.core.units import AIR_HU, FROM_CBCT, FROM_CT
from cbct2ct.masks.air_level import measure_levels
from cbct2ct.masks.tissue import end_slice_gains
from cbct2ct.planning_ct.placement import Box, PlacedCT

# The outermost ring of a CBCT is too distorted to mend.
RIM_MM = 3.0
# That ring is much wider where at least CUT_OFF_MM of tissue lies outside the field.
CUT_OFF_MM, CUT_RIM_MM, TISSUE_ABOVE_HU = 8.0, 16.0, -400.0
RING_RUNS_ON_MM = 70.0
SEAM_MM, LARGEST_SEAM_STEP_HU, SOFT_HU = (20.0, 7.0), 120.0, 200.0

_SEAM_SAMPLE_MM = 3.0
# A shorter cut only grazes the skin. This much of its edge is marked too, as the grid may end with the field.
LEAST_CUT_MM, CUT_EDGE_MM = 40.0, 5.0


def extend(sct: sitk.Image, cbct: sitk.Image, fov_mask: sitk.Image, placed: PlacedCT) -> tuple[np.ndarray, ...]:
    """On `placed`'s grid: `sct` with the CT round it, where each voxel came from, and which neither scan has."""
    values = torch.from_numpy(placed.values).clone().numpy()  # Torch copies on every core.
    today, box, axis = sitk.GetArrayViewFromImage(sct), placed.cbct_box, axial_axis(cbct)
    _complete_slices(np.moveaxis(values, axis, 0), placed.whole_slices)
    slab = tuple(part if index == axis else slice(None) for index, part in enumerate(box))  # The CBCT's slices.
    tissue = placed.part((values[slab] > TISSUE_ABOVE_HU).view(np.uint8), slab)
    fov_without_rim, trusted_fov = _usable_fields(cbct, fov_mask, tissue, (*box[:axis], slice(None), *box[axis + 1 :]))
    without_ct, with_ct = map(sitk.GetArrayViewFromImage, (fov_without_rim, trusted_fov))
    seen = np.where(np.isnan(values[box]), without_ct, with_ct) > 0
    unknown = np.isnan(values)
    unknown[box] &= ~seen
    np.fmax(values, AIR_HU, out=values)
    source = (values > AIR_HU).view(np.uint8)
    source *= FROM_CT
    _level_seam(values, box, today, seen, placed.grid.spacing_mm[::-1])
    np.copyto(values[box], today, where=seen)
    np.copyto(source[box], FROM_CBCT, where=seen)
    return values, source, unknown


def cut_off(
    body: np.ndarray, seen: np.ndarray, unknown: np.ndarray, grid: Grid, box: Box, axis: int
) -> np.ndarray | None:
    """Where the body runs out of what is `seen` into the `unknown`: the cut's edge, and all that lies behind it.

    The masks are on `grid`, but for `body`, which is on its `box`. The slices lie along `axis`.
    """
    spacing_mm = np.delete(grid.spacing_mm[::-1], axis)
    marked, in_plane = np.zeros_like(seen), tuple(part for index, part in enumerate(box) if index != axis)
    stacks = (np.moveaxis(each, axis, 0)[box[axis]] for each in (seen, unknown, marked))
    for own, is_seen, is_unknown, mark in zip(np.moveaxis(body, axis, 0), *stacks, strict=True):
        edge = np.zeros_like(is_seen)
        edge[in_plane] = own
        edge &= is_seen
        # Nothing is known beyond the grid either.
        beyond = np.pad(is_unknown, 1, constant_values=True)
        edge &= beyond[2:, 1:-1] | beyond[:-2, 1:-1] | beyond[1:-1, 2:] | beyond[1:-1, :-2]
        if np.count_nonzero(edge) * spacing_mm.max() > LEAST_CUT_MM:
            nearest = ndimage.distance_transform_edt(~is_seen, spacing_mm, return_distances=False, return_indices=True)
            near_edge = dilate(edge[None], CUT_EDGE_MM, (1, *spacing_mm))[0]
            mark[:] = near_edge[*nearest] & (is_unknown | is_seen)
    return marked if marked.any() else None


def _complete_slices(slices: np.ndarray, whole: range) -> None:
    """The CT ends at a slant. A slice that it reaches in part takes the rest from its neighbour, and has no hole."""
    for outwards in (slices[max(whole.stop - 1, 0) :], slices[whole.start :: -1]):
        for before, here in pairwise(outwards):
            if not (here > AIR_HU).any():
                break
            np.copyto(here, before, where=np.isnan(here))


def _usable_fields(
    cbct: sitk.Image, fov_mask: sitk.Image, tissue: sitk.Image, box: Box
) -> tuple[sitk.Image, sitk.Image]:
    """The field without its outermost ring, and the part of that which is better than the planning CT's `tissue`."""
    stack, near = AxialStack.of(fov_mask), AxialStack.of(tissue)
    inside, spacing_mm = stack.values > 0, stack.spacing_mm
    # The scan's matrix may end where its field does, so the tissue beyond is looked for on the grown grid.
    grown = np.zeros(tissue.GetSize()[::-1], np.uint8)
    grown[box] = sitk.GetArrayViewFromImage(fov_mask)
    wide = near.read(like(grown, tissue)) > 0
    filled = wide.any(axis=(1, 2))
    beyond = (near.values[filled] > 0) & ~dilate(wide[filled], CUT_OFF_MM, spacing_mm)
    wide[filled] = erode(wide[filled], RIM_MM, spacing_mm, border=False)
    fov_without_rim = near.to_mask(wide)[box[::-1]]
    distorted = dilate(beyond, CUT_OFF_MM + CUT_RIM_MM, spacing_mm)
    # Under the planning CT's skin, the ring runs on for a way round the field.
    deep = erode(near.values[filled] > 0, RIM_MM, spacing_mm) & ~erode(wide[filled], CUT_RIM_MM - RIM_MM, spacing_mm)
    wide[filled] &= ~(distorted | deep & dilate(beyond, RING_RUNS_ON_MM, spacing_mm))
    trusted_fov = stack.read(near.to_mask(wide)[box[::-1]]) > 0
    values, sparse = stack.read(cbct), np.s_[:, ::4, ::4]
    levels = measure_levels(values, inside, spacing_mm).widened()
    # Resampling blends end slices with the fill.
    trusted_fov[end_slice_gains((values[sparse] - levels.air) / levels.contrast, inside[sparse]).ravel() < 1] = False
    return fov_without_rim, stack.to_mask(trusted_fov)


def _is_soft(hu: np.ndarray) -> np.ndarray:
    return (hu > -SOFT_HU) & (hu < SOFT_HU)


def _level_seam(
    planned: np.ndarray, box: Box, today: np.ndarray, seen: np.ndarray, spacing_mm: tuple[float, ...]
) -> None:
    """Carry today's soft-tissue level a little way into the planning CT, so that today's anatomy is not blended."""
    strides, axes = [max(int(_SEAM_SAMPLE_MM / mm), 1) for mm in spacing_mm], []
    for part, mm, stride in zip(box, spacing_mm, strides, strict=True):
        start = max(part.start - (margin := round(2 * max(SEAM_MM) / mm)), 0)
        # The box with a margin; its samples; and those that lie in the box, counted among the samples and in the box.
        inner = slice(*(-((start - end) // stride) for end in (part.start, part.stop)))
        own = slice((start - part.start) % stride, None, stride)
        axes.append((slice(start, part.stop + margin), slice(None, None, stride), inner, own))
    wider, sampled, inner_box, own_box = zip(*axes, strict=True)
    near, soft = planned[wider], _is_soft(planned[wider])
    steps_hu, both = np.full(near[sampled].shape, np.nan, np.float32), seen[own_box] & _is_soft(today[own_box])
    both &= soft[sampled][inner_box]
    np.subtract(today[own_box], near[sampled][inner_box], out=steps_hu[inner_box], where=both)
    step = torch.from_numpy(steps_hu)
    axes_mm = [torch.arange(n) * mm * stride for n, mm, stride in zip(step.shape, spacing_mm, strides, strict=True)]
    known, level = step.isfinite().float(), torch.zeros(step.shape)
    step.nan_to_num_().clamp_(-LARGEST_SEAM_STEP_HU, LARGEST_SEAM_STEP_HU)
    for step_mm in SEAM_MM:  # The wide round fades slowly, and the narrow one closes what it leaves.
        around = Neighbourhoods(axes_mm, step_mm)
        level += around.spread(around.means((step - level).mul_(known)) / around.means(known).clamp(min=0.05))
    np.add(near, functional.interpolate(level[None, None], near.shape)[0, 0].numpy(), out=near, where=soft)
