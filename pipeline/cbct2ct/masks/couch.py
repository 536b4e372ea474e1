"""Tells the patient from the couch and its fittings by shape, on whichever side they lie."""

import numpy as np
from scipy import ndimage

from cbct2ct.masks.morphology import Regions, convex_hulls, dilate, erode, opened

# Thin things longer than this are couch shells, masks or blankets; ears, noses and fingers are shorter.
SHEET_LENGTH_MM = 70.0
# A part with this radius is a limb, not a rail.
LIMB_RADIUS_MM = 14.0
RAIL_LENGTH_MM = 60.0
# A separate part this many times wider than deep is a couch top.
SLAB_ASPECT = 5.0
SLIVER_WIDTH_MM = 150.0
SOFT_DENSITY = (0.7, 1.25)
# The thinnest wall of a chest or belly has this radius, and the air behind it lies well within the body's hull.
WALL_RADIUS_MM = 2.0
BEHIND_WALL_HULL_SHARE = 0.4


def without_couch(
    tissue: np.ndarray, density: np.ndarray, inside: np.ndarray, spacing_mm: np.ndarray, *, opening_mm: float
) -> np.ndarray:
    """The part of `tissue` that is the patient. `inside` is the field of view."""
    core = opened(tissue, opening_mm, spacing_mm)
    thin = Regions(tissue & ~core)
    is_sheet = thin.lengths_mm(spacing_mm) > SHEET_LENGTH_MM
    sheets = thin.select(is_sheet)
    thick = erode(core, LIMB_RADIUS_MM, spacing_mm, border=False)
    fleshy = _fleshy(core, sheets, density, spacing_mm)
    body = _body_parts(_without_rails(core, thick, fleshy, spacing_mm), thick, fleshy, spacing_mm)

    near = dilate(body, spacing_mm[1:].max(), spacing_mm)
    near[1:] |= body[:-1]
    near[:-1] |= body[1:]
    small_parts = thin.select((thin.share(near) > 0) & ~is_sheet)
    return body | small_parts | _walls(body, tissue, sheets, inside, spacing_mm, reach_mm=2 * opening_mm)


def _without_rails(core: np.ndarray, thick: np.ndarray, fleshy: np.ndarray, spacing_mm: np.ndarray) -> np.ndarray:
    """Rails are bars that keep their place from slice to slice. Each slice is judged, as an arm may rest on one."""
    parts = Regions(core)
    is_bar = parts.share(thick) == 0
    length_mm = parts.select(is_bar).sum(axis=0) * spacing_mm[0]
    scan_mm = core.any(axis=(1, 2)).sum() * spacing_mm[0]
    long, throughout = (
        parts.share(np.broadcast_to(length_mm > least_mm, core.shape))
        for least_mm in (RAIL_LENGTH_MM, max(RAIL_LENGTH_MM, 0.8 * scan_mm))
    )
    # A sliver of an arm is long too, but it does not keep one section from end to end.
    return parts.select(~(is_bar & np.where(parts.share(fleshy) > 0, throughout > 0.8, long > 0.5)))


def _body_parts(core: np.ndarray, thick: np.ndarray, fleshy: np.ndarray, spacing_mm: np.ndarray) -> np.ndarray:
    """Trunk and limbs, and slivers such as an arm that the field grazes. Nothing if there is no trunk."""
    labels, _ = ndimage.label(core)
    body = np.zeros_like(core)
    for label, box in enumerate(ndimage.find_objects(labels), start=1):
        part = labels[box] == label
        depth_mm, width_mm = part.sum(axis=1).max() * spacing_mm[1], part.shape[2] * spacing_mm[2]
        is_limb = (thick[box] & part).any() and width_mm <= SLAB_ASPECT * depth_mm
        is_sliver = width_mm < SLIVER_WIDTH_MM and fleshy[box][part].mean() >= 0.5
        if is_limb or is_sliver:
            body[box] |= part
    return body if (body & thick).any() else np.zeros_like(body)


def _fleshy(core: np.ndarray, sheets: np.ndarray, density: np.ndarray, spacing_mm: np.ndarray) -> np.ndarray:
    """The parts of each slice that are as dense as soft tissue, and not fixed to a sheet."""
    parts = Regions(core)
    is_soft = parts.share((density > SOFT_DENSITY[0]) & (density < SOFT_DENSITY[1])) >= 0.5
    return parts.select(is_soft & (parts.share(dilate(sheets, spacing_mm[1:].max(), spacing_mm)) == 0))


def _walls(
    body: np.ndarray,
    tissue: np.ndarray,
    sheets: np.ndarray,
    inside: np.ndarray,
    spacing_mm: np.ndarray,
    *,
    reach_mm: float,
) -> np.ndarray:
    """The sheets that are a thin patient's wall over a lung or bowel gas."""
    solid = opened(tissue, WALL_RADIUS_MM, spacing_mm)
    walls = solid & sheets
    slices = walls.any(axis=(1, 2))
    if slices.any():
        air = Regions(inside[slices] & ~solid[slices])
        behind = air.select(air.share(convex_hulls(body[slices])) > BEHIND_WALL_HULL_SHARE)
        walls[slices] &= dilate(behind, reach_mm + WALL_RADIUS_MM, spacing_mm)
    return walls
