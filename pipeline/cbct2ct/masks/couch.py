"""The patient by shape: without the couch, on whichever side it lies, and with gas, lungs and airways."""

import numpy as np
from scipy import ndimage

from cbct2ct.core.morphology import Regions, convex_hulls, dilate, erode, opened

# Air round a patient lies mostly outside the body's hull; a lung that the field cuts lies mostly within it.
POCKET_HULL_SHARE = 0.5
# A masked scan's field is the body's hull, so there the gap between the legs is a pocket too. It is told from a
# lung by being empty, and from gas by its width.
LUNG_INTENSITY = 0.05
GAS_LENGTH_MM = 50.0


def fill_cavities(
    body: np.ndarray, intensity: np.ndarray, inside: np.ndarray, spacing_mm: np.ndarray, *, closing_mm: float
) -> np.ndarray:
    """`body` with its cavities. Slices are filled one by one, so the scan's ends open nothing."""
    sealed = erode(dilate(body, closing_mm, spacing_mm), closing_mm, spacing_mm) & inside
    air = Regions(inside & ~sealed)
    hull = convex_hulls(sealed)
    enclosed = air.share(field_edge(inside, spacing_mm)) == 0
    cut_lung = air.share(hull & (intensity > LUNG_INTENSITY)) > POCKET_HULL_SHARE
    cut_gas = (air.share(hull) > POCKET_HULL_SHARE) & (air.lengths_mm(spacing_mm) < GAS_LENGTH_MM)
    return sealed | air.select(enclosed | cut_lung | cut_gas)


def field_edge(inside: np.ndarray, spacing_mm: np.ndarray) -> np.ndarray:
    """The outermost pixels of the field of view. Air that reaches them is not enclosed."""
    return ~erode(inside, spacing_mm[1:].max(), spacing_mm, border=False)


# Thin things longer than this are couch shells, masks or blankets; ears, noses and fingers are shorter.
SHEET_LENGTH_MM = 70.0
# A part with this radius is a limb, not a rail.
LIMB_RADIUS_MM = 14.0
RAIL_LENGTH_MM = 60.0
# A separate part this many times wider than deep is a couch top.
SLAB_ASPECT = 5.0
SLIVER_WIDTH_MM = 150.0
SOFT_INTENSITY = (0.7, 1.25)
# The thinnest wall of a chest or belly has this radius. The air behind it lies well within the body's hull,
# or is a lung, which is rounder than the foam in a couch top.
WALL_RADIUS_MM = 2.0
BEHIND_WALL_HULL_SHARE = 0.4
LUNG_RADIUS_MM = 30.0


def without_couch(
    tissue: np.ndarray, intensity: np.ndarray, inside: np.ndarray, spacing_mm: np.ndarray, *, opening_mm: float
) -> np.ndarray:
    """The part of `tissue` that is the patient. `inside` is the field of view."""
    core = opened(tissue, opening_mm, spacing_mm)
    thin = Regions(tissue & ~core)
    is_sheet = thin.lengths_mm(spacing_mm) > SHEET_LENGTH_MM
    sheets = thin.select(is_sheet)
    thick = erode(core, LIMB_RADIUS_MM, spacing_mm, border=False)
    fleshy = _fleshy(core, sheets, intensity, spacing_mm)
    body = _body_parts(_without_rails(core, thick, fleshy, spacing_mm), thick, fleshy, spacing_mm)

    near = dilate(body, spacing_mm[1:].max(), spacing_mm)
    near[1:] |= body[:-1]
    near[:-1] |= body[1:]
    small_parts = thin.select((thin.share(near) > 0) & ~is_sheet)
    return body | small_parts | _walls(body, tissue, sheets, intensity, inside, spacing_mm, reach_mm=2 * opening_mm)


def _without_rails(core: np.ndarray, thick: np.ndarray, fleshy: np.ndarray, spacing_mm: np.ndarray) -> np.ndarray:
    """Rails are bars that keep their place from slice to slice. Each slice is judged, as an arm may rest on one."""
    parts = Regions(core)
    is_bar = parts.share(thick) == 0
    long = parts.select(is_bar).sum(axis=0) * spacing_mm[0] > RAIL_LENGTH_MM
    # A sliver of an arm is long too, but it lies beside the trunk, not under it.
    beside_trunk = dilate(thick.max(axis=0, keepdims=True), LIMB_RADIUS_MM, spacing_mm).any(axis=2, keepdims=True)
    is_arm = parts.share(fleshy & beside_trunk) > 0.5
    return parts.select(~is_bar | is_arm | (parts.share(np.broadcast_to(long, core.shape)) < 0.5))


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


def _fleshy(core: np.ndarray, sheets: np.ndarray, intensity: np.ndarray, spacing_mm: np.ndarray) -> np.ndarray:
    """The parts of each slice that are as dense as soft tissue, and not fixed to a sheet."""
    parts = Regions(core)
    is_soft = parts.share((intensity > SOFT_INTENSITY[0]) & (intensity < SOFT_INTENSITY[1])) >= 0.5
    return parts.select(is_soft & (parts.share(dilate(sheets, spacing_mm[1:].max(), spacing_mm)) == 0))


def _walls(
    body: np.ndarray,
    tissue: np.ndarray,
    sheets: np.ndarray,
    intensity: np.ndarray,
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
        hollow = inside[slices] & ~solid[slices]
        air, trunk = Regions(hollow), body[slices]
        is_lung = (
            (air.share(field_edge(inside[slices], spacing_mm)) == 0)
            & (air.share(intensity[slices] > LUNG_INTENSITY) > 0.5)
            & (air.share(erode(hollow, LUNG_RADIUS_MM, spacing_mm)) > 0)
            & (air.share(dilate(trunk, WALL_RADIUS_MM * 2, spacing_mm)) > 0)
        )
        behind = air.select(is_lung | (air.share(convex_hulls(trunk)) > BEHIND_WALL_HULL_SHARE))
        walls[slices] &= dilate(behind, reach_mm + WALL_RADIUS_MM, spacing_mm)
    return walls
