"""Planning contours, carried onto the slices of a synthetic CT."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import contourpy
import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from cbct2ct.core.axial import cropped_to, index_ranges
from cbct2ct.core.grids import AnyImage, Grid, ImageView, applied, axial_grid, corners_mm, grid_difference, matrix_of
from cbct2ct.core.radiotherapy import Structure
from cbct2ct.core.units import AIR_HU
from cbct2ct.dose.motion import Motion
from cbct2ct.dose.regions import region_to_move, share_inside, slice_spacing_mm, source_box_mm
from cbct2ct.masks.body import body_mask
from cbct2ct.masks.surroundings import with_bolus
from cbct2ct.registration.resampling import resample

# The outline comes from the day's scan, and the couch belongs to the room.
NOT_CARRIED = ("EXTERNAL", "SUPPORT")
_SAMPLES, _COARSEST_MM = 4e5, 1.0
_SMOOTHING_PIXELS, _AIR_MARGIN_MM = 0.6, 35.0
_MARKS = {"seen": ("sCT from CBCT", (255, 255, 0)), "no_data": ("sCT NO DATA", (255, 0, 0))}
# A point is dropped if it lies this close to the line between its neighbours.
_STRAIGHT_MM = 0.02


def carry_structures(
    planned: Sequence[Structure],
    slices: AnyImage,
    motion: Motion,
    *,
    to_cbct: sitk.Transform,
    seen: sitk.Image,
    ct_slice_mm: float,
    known: dict[Any, Any],
) -> tuple[list[Structure], list[dict[str, Any]]]:
    """The `planned` structures on a synthetic CT's axial `slices`, and a record of each.

    `to_cbct` takes the slices' points to the CBCT's, where `seen` masks what the CBCT shows. `known` keeps
    the structures' regions for the next day.
    """
    slice_mm = slice_spacing_mm([one.contours_mm for one in planned]) or ct_slice_mm
    structures, records = [], []
    for structure in (one for one in planned if one.interpreted_type not in NOT_CARRIED):
        to_ct, is_rigid = sitk.CompositeTransform([motion.carrier(structure), to_cbct]), motion.moves_rigidly(structure)
        rigid = to_ct if is_rigid else sitk.CompositeTransform([motion.rigid, to_cbct])
        shares = _carried(structure, slices, to_ct=to_ct, rigid=rigid, slice_mm=slice_mm, known=known)
        if shares is not None and (today := replace(structure, contours_mm=_traced(shares))).contours_mm:
            share = round(100 * share_inside(shares >= 0.5, seen, to_cbct), 1)
            moved = "rigidly" if is_rigid else "deformed"
            records.append({"name": today.name, "moved": moved, "in_cbct_percent": share})
            structures.append(today)
    return structures, records


def _carried(
    structure: Structure,
    slices: AnyImage,
    *,
    to_ct: sitk.Transform,
    rigid: sitk.Transform,
    slice_mm: float,
    known: dict[Any, Any],
) -> sitk.Image | None:
    """A structure's share in each pixel of the axial `slices`, whose points `to_ct` takes to the CT's.

    `rigid` is the rigid part of that. None if the structure lies beyond the slices.
    """
    sizes = {"slice_mm": structure.slab_mm or slice_mm, "coarsest_mm": _COARSEST_MM, "samples": _SAMPLES}
    region = region_to_move(structure, known, **sizes)
    grid = _box_of(slices, *source_box_mm(structure.contours_mm, to_ct, rigid), max(region.GetSpacing()[:2]))
    if grid is None:
        return None
    padded = sitk.ConstantPad(region, [1] * 3, [1] * 3)
    return resample(padded, Grid.of(grid), to_ct, 0)


def treated_targets(motion: Motion, slices: sitk.Image, to_plan: sitk.Transform, ct_slice_mm: float) -> list[Structure]:
    """The targets on which coverage is judged, where the beams expect them. `to_plan` starts from the `slices`."""
    judged = [one.structure for one in motion.targets.values() if not one.has_ctv]
    shares = (_carried(one, slices, to_ct=to_plan, rigid=to_plan, slice_mm=ct_slice_mm, known={}) for one in judged)
    return [
        replace(one, contours_mm=() if own is None else _traced(own)) for one, own in zip(judged, shares, strict=True)
    ]


def outline(sct: AnyImage, slices: AnyImage, planned: Sequence[Structure]) -> Structure:
    """Trace the body in `sct` as an External, under the name of the planning CT's own."""
    own = next((one for one in planned if one.interpreted_type == "EXTERNAL"), None)
    near = np.asarray(sct) > AIR_HU
    margins = (_AIR_MARGIN_MM // np.array(sct.GetSpacing()[::-1])).astype(int)
    ends = np.array(index_ranges(near if near.any() else ~near))  # Half of the image can be plain air.
    near[*map(slice, np.maximum(ends[:, 0] - margins, 0), ends[:, 1] + margins + 1, strict=True)] = True
    body = with_bolus(sct, body_mask(sct, ImageView(near, Grid.of(sct))))
    contours_mm = _traced_mask(body, slices, sitk.Transform(), _COARSEST_MM)
    return replace(own or _new("External", "EXTERNAL", (0, 160, 0), planned), contours_mm=contours_mm)


def marks(
    slices: AnyImage, to_cbct: sitk.Transform, others: Sequence[Structure], **masks: sitk.Image | None
) -> list[Structure]:
    """Structures that show the planning system what is `seen` by today's CBCT, and what has `no_data`."""
    made: list[Structure] = []
    for key, mask in masks.items():
        if mask is not None and (contours_mm := _traced_mask(mask, slices, to_cbct, 2 * _COARSEST_MM)):
            name, colour_rgb = _MARKS[key]
            made.append(replace(_new(name, "CONTROL", colour_rgb, [*others, *made]), contours_mm=contours_mm))
    return made


def _new(name: str, kind: str, colour_rgb: tuple[int, ...], others: Sequence[Structure]) -> Structure:
    taken = {one.name.casefold() for one in others}
    names = name, *(f"{name} {number}" for number in range(len(taken)))
    name = next(name for name in names if name.casefold() not in taken)
    return Structure(name, max((one.number for one in others), default=0) + 1, kind, colour_rgb, None, ())


def _traced_mask(
    mask: sitk.Image, slices: AnyImage, to_mask: sitk.Transform, pixel_mm: float
) -> tuple[np.ndarray, ...]:
    corners = corners_mm(slices)
    grid = _box_of(slices, corners.min(axis=0), corners.max(axis=0), max(min(slices.GetSpacing()), pixel_mm))
    assert grid is not None
    if to_mask.GetTransformEnum() == sitk.sitkIdentity and not grid_difference(Grid.of(grid), Grid.of(mask)):
        return _traced(mask)
    if not np.asarray(mask).any():
        return ()
    # Most of the slices can lie beyond the mask.
    own_mm = applied(np.linalg.inv(matrix_of(to_mask)), corners_mm(cropped_to(mask, np.asarray(mask))))
    indices = (own_mm - grid.GetOrigin()) / grid.GetSpacing()
    first, stop = np.clip([indices.min(axis=0) - 2, indices.max(axis=0) + 3], 0, grid.GetSize()).astype(int).tolist()
    if (np.subtract(stop, first) <= 0).any():
        return ()
    grid = grid[*map(slice, first, stop, strict=True)]
    return _traced(sitk.Resample(mask, grid, to_mask, sitk.sitkLinear, 0, sitk.sitkFloat32))


def _box_of(slices: AnyImage, low_mm: np.ndarray, high_mm: np.ndarray, pixel_mm: float) -> sitk.Image | None:
    """The slices' planes within a box, with pixels of their own."""
    corners, slice_mm = corners_mm(slices), slices.GetSpacing()[2]
    first_mm, last_mm = corners.min(axis=0), corners.max(axis=0)
    low_mm, high_mm = np.maximum(low_mm, first_mm), np.minimum(high_mm, last_mm)
    spacing_mm = np.array([pixel_mm, pixel_mm, slice_mm])
    low_mm[2] = first_mm[2] + np.floor((low_mm[2] - first_mm[2]) / slice_mm + 1e-3) * slice_mm
    size = np.ceil((high_mm - low_mm) / spacing_mm - 1e-3)
    return axial_grid(low_mm + spacing_mm / 2, size, spacing_mm) if size.min() > 0 else None


def _traced(shares: sitk.Image) -> tuple[np.ndarray, ...]:
    contours = []
    for index, plane in enumerate(sitk.GetArrayViewFromImage(shares)):
        if plane.max() < 0.5:
            continue
        (top, bottom), (left, right) = (ends.tolist() for ends in index_ranges(plane[None] > 0)[1:])
        padded = np.pad(plane[top : bottom + 1, left : right + 1], 2)
        smooth = ndimage.gaussian_filter(padded, _SMOOTHING_PIXELS, output=np.float32)
        origin_mm = np.array(shares.TransformIndexToPhysicalPoint((left - 2, top - 2, index)))
        for line in contourpy.contour_generator(z=smooth, line_type="Separate").lines(0.5):
            points_mm = _thinned(np.asarray(line)[:-1] * shares.GetSpacing()[:2])
            contours.append(origin_mm + np.pad(points_mm, ((0, 0), (0, 1))))
    return tuple(contour for contour in contours if len(contour) >= 3)


def _thinned(points_mm: np.ndarray) -> np.ndarray:
    """Without every other point of its straight parts, twice over."""
    for _ in range(2 if len(points_mm) > 24 else 0):
        before, after = np.roll(points_mm, 1, axis=0), np.roll(points_mm, -1, axis=0)
        (run_x, run_y), (off_x, off_y) = (after - before).T, (points_mm - before).T
        keep = np.abs(run_x * off_y - run_y * off_x) > _STRAIGHT_MM * np.hypot(run_x, run_y)
        keep[::2] = True
        points_mm = points_mm[keep]
    return points_mm
