"""Gas, lungs and airways: the air that belongs to the body."""

import numpy as np

from cbct2ct.masks.morphology import convex_hulls, dilate, erode, label_in_slices, voxels_per_label

# Air round a patient lies mostly outside the body's hull; a lung that the field cuts lies mostly within it.
POCKET_HULL_SHARE = 0.5
LUNG_DENSITY = 0.05


def fill_cavities(
    body: np.ndarray, density: np.ndarray, inside: np.ndarray, spacing_mm: np.ndarray, *, closing_mm: float
) -> np.ndarray:
    """`body` with its cavities. Slices are filled one by one, so the scan's ends open nothing."""
    body = erode(dilate(body, closing_mm, spacing_mm), closing_mm, spacing_mm) & inside
    air = inside & ~body
    labels, count = label_in_slices(air)
    edge = dilate(~inside, spacing_mm[1:].max(), spacing_mm)
    edge[:, [0, -1]] = edge[:, :, [0, -1]] = True
    enclosed = voxels_per_label(labels, count, edge & air) == 0
    size = voxels_per_label(labels, count, air)
    in_hull = convex_hulls(body) & air
    pocket = voxels_per_label(labels, count, in_hull) > POCKET_HULL_SHARE * size
    pocket &= voxels_per_label(labels, count, in_hull & (density > LUNG_DENSITY)) > POCKET_HULL_SHARE * size
    return body | air & (enclosed | pocket)[labels]
