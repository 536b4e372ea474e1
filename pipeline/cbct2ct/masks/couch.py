"""Tells the patient from the couch and its fittings by shape, on whichever side they lie."""

import numpy as np
from scipy import ndimage

from cbct2ct.masks.morphology import dilate, erode, label_in_slices, voxels_per_label

# Thin things longer than this are couch shells, masks or sheets; ears, noses and fingers are shorter.
SHEET_LENGTH_MM = 70.0
# A separate part this thick is a limb, not a rail.
LIMB_RADIUS_MM = 14.0
# A separate part this many times wider than deep is a couch top.
SLAB_ASPECT = 6.0
SOFT_DENSITY = (0.7, 1.25)


def without_couch(
    tissue: np.ndarray, density: np.ndarray, inside: np.ndarray, spacing_mm: np.ndarray, *, opening_mm: float
) -> np.ndarray:
    """The part of `tissue` that is the patient. `inside` is the field of view."""
    core = dilate(erode(tissue, opening_mm, spacing_mm), opening_mm, spacing_mm)
    thin, count = label_in_slices(tissue & ~core)
    is_sheet = _lengths_mm(thin, count, spacing_mm) > SHEET_LENGTH_MM
    step_mm = spacing_mm[1:].max()
    sheets = is_sheet[thin]
    body = _body_parts(core, dilate(sheets, step_mm, spacing_mm), density, spacing_mm)
    attached = voxels_per_label(thin, count, _touching(body, spacing_mm)) > 0
    return body | (attached & ~is_sheet)[thin]


def _touching(mask: np.ndarray, spacing_mm: np.ndarray) -> np.ndarray:
    near = dilate(mask, spacing_mm[1:].max(), spacing_mm).copy()
    near[1:] |= mask[:-1]
    near[:-1] |= mask[1:]
    return near


def _lengths_mm(labels: np.ndarray, count: int, spacing_mm: np.ndarray) -> np.ndarray:
    """The diagonal of each label's box within its slice; 0 for the background."""
    where = np.flatnonzero(labels > 0)
    owners = labels.ravel()[where]
    extents = []
    for index, step_mm in zip(np.unravel_index(where, labels.shape)[1:], spacing_mm[1:], strict=True):
        low, high = np.full(count + 1, max(labels.shape)), np.zeros(count + 1, int)
        np.minimum.at(low, owners, index)
        np.maximum.at(high, owners, index)
        extents.append(np.maximum(high - low, 0) * step_mm)
    return np.hypot(*extents)


def _body_parts(core: np.ndarray, by_sheet: np.ndarray, density: np.ndarray, spacing_mm: np.ndarray) -> np.ndarray:
    labels, _ = ndimage.label(core)
    body, has_trunk = np.zeros_like(core), False
    for label, box in enumerate(ndimage.find_objects(labels), start=1):
        part = labels[box] == label
        _, depth_mm, width_mm = part.shape * spacing_mm
        if width_mm > SLAB_ASPECT * depth_mm:
            continue
        is_thick = erode(np.pad(part, ((0, 0), (1, 1), (1, 1))), LIMB_RADIUS_MM, spacing_mm).any()
        has_trunk |= is_thick
        if is_thick or (
            SOFT_DENSITY[0] < np.median(density[box][part]) < SOFT_DENSITY[1] and not by_sheet[box][part].any()
        ):
            body[box] |= part
    return body & has_trunk
