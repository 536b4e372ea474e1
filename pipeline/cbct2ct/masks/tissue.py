"""Matter, as opposed to air, in a scan that may be shaded. Densities run from 0 for air to 1 for soft tissue."""

import numpy as np

from cbct2ct.masks.morphology import Regions, dilate

DENSE = 0.5
# Shading darkens tissue to this at most; in the rim of the field, nearly to air.
SHADED_DENSITY = 0.25
RIM_DENSITY = 0.1
RIM_MM = 20.0
# Shading changes density more slowly than this, and skin faster.
SHADING_PER_MM = 0.04
END_SLICES = 2
DIMMED_GAINS = (0.2, 0.8)


def find_tissue(density: np.ndarray, inside: np.ndarray, spacing_mm: np.ndarray) -> np.ndarray:
    """All that is dense, and darker regions that fade into it with no skin between: a CBCT's shading and dark rim."""
    dense = (density > DENSE) & inside
    rim = dilate(~inside, RIM_MM, spacing_mm)
    gentle = inside & ((density > SHADED_DENSITY) | rim & (density > RIM_DENSITY))
    for axis in (1, 2):
        along, valid, flat = (np.moveaxis(array, axis, 0) for array in (density, inside, gentle))
        steep = np.abs(along[2:] - along[:-2]) > float(2 * spacing_mm[axis] * SHADING_PER_MM)
        flat[1:-1] &= ~(steep & valid[2:] & valid[:-2])
    regions = Regions(gentle)
    return dense | regions.select(regions.share(dense) > 0.5)


def end_slice_gains(density: np.ndarray, inside: np.ndarray) -> np.ndarray:
    """How far each slice is dimmed, with shape (z, 1, 1). Resampling blends a scan's last slices with the fill."""
    gains = np.ones((len(density), 1, 1), np.float32)
    filled = np.flatnonzero(inside.any(axis=(1, 2)))
    for inwards in (filled, filled[::-1]) if len(filled) > 2 * END_SLICES else ():
        body = density[inwards[END_SLICES]] > DENSE
        for index in inwards[:END_SLICES]:
            same_place = density[index][body & inside[index]]
            if same_place.size and DIMMED_GAINS[0] < (gain := np.median(same_place)) < DIMMED_GAINS[1]:
                gains[index] = gain
    return gains
