"""Matter, as opposed to air, in a scan that may be shaded. Densities run from 0 for air to 1 for soft tissue."""

import numpy as np

from cbct2ct.masks.morphology import Regions, dilate

DENSE = 0.5
# Shading darkens tissue to this at most; in the rim of the field, nearly to air.
SHADED_DENSITY = 0.25
RIM_DENSITY = 0.1
RIM_MM = 30.0
FADED_MM = 10.0
# Shading changes density more slowly than this. Skin is faster, or on a coarse grid takes one step.
SHADING_PER_MM = 0.04
SHADING_STEP = 0.2
RIM_STEEPNESS = 2.0
END_SLICES = 2
DIMMED_GAINS = (0.2, 0.8)


def smooth_tissue(density: np.ndarray, inside: np.ndarray, spacing_mm: np.ndarray) -> np.ndarray:
    """Regions that are mostly dense and that no skin crosses. They take in a CBCT's shading and its dark rim."""
    steepness = _squared_steepness(density, inside, spacing_mm)
    gentle = inside & (density > SHADED_DENSITY) & (steepness < 1)
    # Only near something dense: a rim falls from tissue to air, where haze stays level.
    rim = dilate(~inside, RIM_MM, spacing_mm) & dilate(density > DENSE, 2 * FADED_MM, spacing_mm)
    gentle |= inside & rim & (density > RIM_DENSITY) & (steepness < RIM_STEEPNESS**2)
    regions = Regions(gentle)
    smooth = regions.select(regions.share(density > DENSE) > 0.5)
    # Tissue that fades to air without a skin goes on to the field's edge.
    faded = smooth & (density < SHADED_DENSITY) & dilate(~inside, FADED_MM, spacing_mm)
    return smooth | dilate(faded, FADED_MM, spacing_mm) & inside


def _squared_steepness(density: np.ndarray, inside: np.ndarray, spacing_mm: np.ndarray) -> np.ndarray:
    """The gradient, as a multiple of the steepest shading. The field's edge adds nothing."""
    total = np.zeros_like(density)
    for axis in range(3):
        along, valid, target = (np.moveaxis(array, axis, 0) for array in (density, inside, total))
        limit = min(2 * float(spacing_mm[axis]) * SHADING_PER_MM, SHADING_STEP)
        target[1:-1] += np.square((along[2:] - along[:-2]) * (valid[2:] & valid[:-2]) / limit)
    return total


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
