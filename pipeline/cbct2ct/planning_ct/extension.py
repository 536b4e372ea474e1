"""A synthetic CT, filled with the planning CT beyond the CBCT's field."""

from itertools import batched, pairwise

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from cbct2ct.core.axial import AxialStack
from cbct2ct.core.grids import AnyImage, Grid, ImageView, axial_axis
from cbct2ct.core.morphology import dilate, erode
from cbct2ct.core.process import give_back_memory
from cbct2ct.core.units import AIR_HU, FROM_CBCT, FROM_CT
from cbct2ct.masks.air_level import measure_levels
from cbct2ct.masks.couch import field_edge
from cbct2ct.masks.tissue import end_slice_gains
from cbct2ct.planning_ct.placement import Box, PlacedCT
from cbct2ct.planning_ct.seam import close_seam

# The outermost ring of a CBCT is too distorted to mend.
RIM_MM = 3.0
# That ring is much wider where at least CUT_OFF_MM of tissue lies outside the field.
CUT_OFF_MM, CUT_RIM_MM, TISSUE_ABOVE_HU = 8.0, 16.0, -400.0
RING_RUNS_ON_MM = 70.0
METAL_HU, METAL_MISFIT_MM = 2500.0, 3.0
# A rim can be as dark as air this far in.
DARK_RIM_MM = 45.0
# A shorter cut only grazes the skin. This much of its edge is marked too, as the grid may end with the field.
LEAST_CUT_MM, CUT_EDGE_MM = 40.0, 5.0
_SLICES_AT_ONCE = 8  # As many as `dilate` moves together.


def extend(sct: AnyImage, cbct: AnyImage, fov_mask: AnyImage, placed: PlacedCT) -> tuple[np.ndarray, ...]:
    """On `placed`'s grid: `sct` with the CT round it, where each voxel came from, and which neither scan has."""
    values = placed.resampler.voxels(np.nan)
    today, box, axis = np.asarray(sct), placed.cbct_box, axial_axis(cbct)
    _complete_slices(np.moveaxis(values, axis, 0), placed.whole_slices)
    slab = tuple(part if index == axis else slice(None) for index, part in enumerate(box))  # The CBCT's slices.
    tissue = placed.part((values[slab] > TISSUE_ABOVE_HU).view(np.uint8), slab)
    fov_without_rim, trusted_fov = _usable_fields(cbct, fov_mask, tissue, (*box[:axis], slice(None), *box[axis + 1 :]))
    without_ct, with_ct = map(np.asarray, (fov_without_rim, trusted_fov))
    unknown = np.isnan(values)
    seen = np.where(unknown[box], without_ct, with_ct).view(bool)
    del tissue, fov_without_rim, trusted_fov, without_ct, with_ct
    unknown[box] &= ~seen
    unknown = np.packbits(unknown, axis=-1)  # Until the seam is closed, which takes the most memory.
    np.fmax(values, AIR_HU, out=values)
    whole, own, trusted = (np.moveaxis(each, axis, 0) for each in (values, today, seen))
    order = [axis, *(index for index in range(3) if index != axis)]
    axial_box, spacing_mm = tuple(box[index] for index in order), np.array(placed.grid.spacing_mm[::-1])[order]
    own = _with_planned_metal(own, whole[axial_box], spacing_mm)
    close_seam(whole, axial_box, own, trusted, spacing_mm)
    give_back_memory(today.size)
    source = (values > AIR_HU).view(np.uint8)
    source *= FROM_CT
    np.copyto(whole[axial_box], own, where=trusted)
    np.copyto(source[box], FROM_CBCT, where=seen)
    return values, source, np.unpackbits(unknown, axis=-1, count=values.shape[-1]).view(bool)


def dark_rim(ct: np.ndarray, fov: np.ndarray, spacing_mm: np.ndarray) -> np.ndarray:
    """Where a CBCT's mask may have lost tissue: the planning CT's, in the rim of a field that cuts it."""
    tissue = ct > TISSUE_ABOVE_HU
    edge = fov & field_edge(fov, spacing_mm)
    return fov & dilate(tissue, RIM_MM, spacing_mm) & dilate(tissue & edge, DARK_RIM_MM, spacing_mm)


def cut_off(
    body: np.ndarray, seen: np.ndarray, unknown: np.ndarray, grid: Grid, box: Box, axis: int
) -> np.ndarray | None:
    """Where the body runs out of what is `seen` into the `unknown`: the cut's edge, and all that lies behind it.

    The masks are on `grid`, but for `body`, which is on its `box`. The slices lie along `axis`.
    """
    spacing_mm = np.delete(grid.spacing_mm[::-1], axis)
    marked, in_plane = np.zeros(seen.shape, bool), tuple(part for index, part in enumerate(box) if index != axis)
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


def _usable_fields(cbct: AnyImage, fov_mask: AnyImage, tissue: AnyImage, box: Box) -> tuple[sitk.Image, sitk.Image]:
    """The field without its outermost ring, and the part of that which is better than the planning CT's `tissue`."""
    stack, near = AxialStack.of(fov_mask), AxialStack.of(tissue)
    inside, spacing_mm = stack.values > 0, stack.spacing_mm
    # The scan's matrix may end where its field does, so the tissue beyond is looked for on the grown grid.
    grown = np.zeros(tissue.GetSize()[::-1], np.uint8)
    grown[box] = np.asarray(fov_mask)
    wide = near.read(ImageView(grown, Grid.of(tissue))) > 0
    trusted, planned = np.zeros(wide.shape, bool), near.values
    for some in batched(np.flatnonzero(wide.any(axis=(1, 2))), _SLICES_AT_ONCE, strict=False):
        wide[[*some]], trusted[[*some]] = _usable_slices(wide[[*some]], planned[[*some]] > 0, spacing_mm)
    fov_without_rim = near.to_mask(wide)[box[::-1]]
    trusted_fov = stack.read(near.to_mask(trusted)[box[::-1]]) > 0
    values, sparse = stack.read(cbct), np.s_[:, ::4, ::4]
    levels = measure_levels(values, inside, spacing_mm).widened()
    # Resampling blends end slices with the fill.
    trusted_fov[end_slice_gains((values[sparse] - levels.air) / levels.contrast, inside[sparse]).ravel() < 1] = False
    return fov_without_rim, stack.to_mask(trusted_fov)


def _usable_slices(fov: np.ndarray, tissue: np.ndarray, spacing_mm: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    beyond, inner = tissue & ~dilate(fov, CUT_OFF_MM, spacing_mm), erode(fov, RIM_MM, spacing_mm, border=False)
    if not beyond.any():
        return inner, inner
    distorted = dilate(beyond, CUT_OFF_MM + CUT_RIM_MM, spacing_mm)
    # Under the planning CT's skin, the ring runs on for a way round the field.
    deep = erode(tissue, RIM_MM, spacing_mm) & ~erode(inner, CUT_RIM_MM - RIM_MM, spacing_mm)
    return inner, inner & ~(distorted | deep & dilate(beyond, RING_RUNS_ON_MM, spacing_mm))


def _with_planned_metal(today: np.ndarray, planned: np.ndarray, spacing_mm: np.ndarray) -> np.ndarray:
    """Metal lies where the CBCT shows it, but has the planning CT's value, for which the density table was made."""
    if not len(slices := np.flatnonzero(today.max(axis=(1, 2)) > METAL_HU)):
        return today
    today, size = today.copy(), 2 * np.ceil(METAL_MISFIT_MM / spacing_mm).astype(int) + 1
    for z in slices:
        (y, x), slab = np.nonzero(today[z] > METAL_HU), planned[max(z - size[0] // 2, 0) : z + size[0] // 2 + 1]
        nearby = ndimage.maximum_filter(slab.max(axis=0), size[1:])[y, x]
        own, scanned = planned[z, y, x], today[z, y, x]
        today[z, y, x] = np.select([own > METAL_HU, nearby > METAL_HU], [own, np.minimum(scanned, nearby)], scanned)
    return today
