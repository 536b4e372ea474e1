"""Matter, as opposed to air, in a scan that may be shaded. Intensities run from 0 for air to 1 for soft tissue."""

from typing import Any, NamedTuple

import numpy as np
from scipy import ndimage

from cbct2ct.core.morphology import Regions, dilate
from cbct2ct.masks.air_level import Levels

DENSE = 0.5
# Shading darkens tissue to this at most; in the rim of the field, nearly to air.
SHADED_INTENSITY = 0.25
RIM_INTENSITY = 0.1
RIM_MM = 30.0
FADED_MM = 10.0
# Shading changes intensity more slowly than this. Skin is faster, or on a coarse grid takes one step.
SHADING_PER_MM = 0.04
SHADING_STEP = 0.2
RIM_STEEPNESS = 2.0
END_SLICES = 2
DIMMED_GAINS = (0.2, 0.8)


def smooth_tissue(intensity: np.ndarray, inside: np.ndarray, spacing_mm: np.ndarray) -> np.ndarray:
    """Regions that are mostly dense and that no skin crosses. They take in a CBCT's shading and its dark rim."""
    is_flat, is_nearly_flat = np.empty((2, *intensity.shape), bool)
    for z in range(len(intensity)):
        steepness = _squared_steepness(intensity, inside, spacing_mm, z)
        is_flat[z], is_nearly_flat[z] = steepness < 1, steepness < RIM_STEEPNESS**2
    gentle = inside & (intensity > SHADED_INTENSITY) & is_flat
    # Only near something dense: a rim falls from tissue to air, where haze stays level.
    rim = dilate(~inside, RIM_MM, spacing_mm) & dilate(intensity > DENSE, 2 * FADED_MM, spacing_mm)
    gentle |= inside & rim & (intensity > RIM_INTENSITY) & is_nearly_flat
    regions = Regions(gentle)
    smooth = regions.select(regions.share(intensity > DENSE) > 0.5)
    # Tissue that fades to air without a skin goes on to the field's edge.
    faded = smooth & (intensity < SHADED_INTENSITY) & dilate(~inside, FADED_MM, spacing_mm)
    return smooth | dilate(faded, FADED_MM, spacing_mm) & inside


def _squared_steepness(intensity: np.ndarray, inside: np.ndarray, spacing_mm: np.ndarray, z: int) -> np.ndarray:
    """The gradient in one slice, as a multiple of the steepest shading. The field's edge adds nothing."""
    total = np.zeros_like(intensity[z])
    neighbours: list[Any] = [(z + 1, z - 1, np.s_[:])] if 0 < z < len(intensity) - 1 else [None]
    neighbours += [(np.s_[z, 2:], np.s_[z, :-2], np.s_[1:-1]), (np.s_[z, :, 2:], np.s_[z, :, :-2], np.s_[:, 1:-1])]
    for step_mm, places in zip(spacing_mm.tolist(), neighbours, strict=True):
        if places:
            (after, before, middle), limit = places, min(2 * step_mm * SHADING_PER_MM, SHADING_STEP)
            total[middle] += np.square(
                (intensity[after] - intensity[before]) * (inside[after] & inside[before]) / limit
            )
    return total


def end_slice_gains(intensity: np.ndarray, inside: np.ndarray) -> np.ndarray:
    """How far each slice is dimmed, with shape (z, 1, 1). Resampling blends a scan's last slices with the fill."""
    gains = np.ones((len(intensity), 1, 1), np.float32)
    filled = np.flatnonzero(inside.any(axis=(1, 2)))
    for inwards in (filled, filled[::-1]) if len(filled) > 2 * END_SLICES else ():
        body = intensity[inwards[END_SLICES]] > DENSE
        for index in inwards[:END_SLICES]:
            same_place = intensity[index][body & inside[index]]
            if same_place.size and DIMMED_GAINS[0] < (gain := np.median(same_place)) < DIMMED_GAINS[1]:
                gains[index] = gain
    return gains


# The skin lies half-way up from the haze beside it.
SKIN_INTENSITY = 0.55
# Planning systems draw it a little further in. That is followed only on the slope up to brighter tissue, so that
# shaded skin, a thin ear or an immobilisation shell loses nothing by it.
SLOPE_INTENSITY = 0.65
SLOPE_RISE = 0.1
# A couch top's shell is a thin ridge that runs straight for this far, clear of the patient.
SHELL_WIDTH_MM = 120.0
SHELL_DEPTH_MM = 12.0
SHELL_INTENSITY = 0.2
# A couch can roll, and an export can turn the image. The roll with the sharpest top counts; level wins a tie.
ROLLS_DEG = sorted(np.arange(-5, 5.1, 0.5), key=abs)
_SURVEYED_SLICES = 5


def couch_shell(values: np.ndarray, clear: np.ndarray, levels: Levels, spacing_mm: np.ndarray) -> CouchShell:
    """A flat couch top, from the voxels that are `clear` of the body."""
    every = max(1, round(SHELL_DEPTH_MM / 2 / spacing_mm[2]))
    samples = np.where(clear[:, :, ::every], values[:, :, ::every], levels.air)
    rank = min(round(SHELL_WIDTH_MM / (every * spacing_mm[2])), samples.shape[2])
    (height, width), survey = values.shape[1:], samples[:: max(len(samples) // _SURVEYED_SLICES, 1)]

    def levelled(samples: np.ndarray, drops: np.ndarray) -> np.ndarray:
        rows = np.clip(np.arange(height)[:, None] + drops[::every], 0, height - 1)
        return samples[:, rows, np.arange(samples.shape[2])]

    across = (np.arange(width) - width / 2) * spacing_mm[2] / spacing_mm[1]
    tried = np.round(np.outer(np.tan(np.radians(ROLLS_DEG)), across)).astype(int)
    drops = max(tried, key=lambda drops: np.square(np.diff(levelled(survey, drops).mean(axis=2))).sum())
    level = (np.sort(levelled(samples, drops), axis=2)[:, :, -rank] - levels.air) / levels.contrast
    ridge = ndimage.white_tophat(level, (1, max(3, round(SHELL_DEPTH_MM / spacing_mm[1]))))
    return CouchShell(np.where(ridge > SHELL_INTENSITY, ridge, 0), drops)


class CouchShell(NamedTuple):
    """The intensity that a couch top adds to each row (z, y), and how many rows lower that lies in each column."""

    ridge: np.ndarray
    drops: np.ndarray

    def level_rows(self, y: np.ndarray, x: np.ndarray) -> np.ndarray:
        """The row of `ridge` for each pixel."""
        return np.clip(y - self.drops[x], 0, self.ridge.shape[1] - 1)

    def at(self, z: np.ndarray, y: np.ndarray, x: np.ndarray) -> np.ndarray:
        """What it adds to these voxels."""
        return self.ridge[z, self.level_rows(y, x)]


def under_skin(
    values: np.ndarray, doubtful: np.ndarray, levels: Levels, *, gains: np.ndarray, shell: CouchShell
) -> tuple[np.ndarray, ...]:
    """The indices of the `doubtful` voxels that lie inside the skin. `gains` is by slice."""
    z, y, x = np.unravel_index(np.flatnonzero(doubtful), doubtful.shape)

    def intensity(z: np.ndarray, y: np.ndarray, x: np.ndarray) -> np.ndarray:
        return ((values[z, y, x] - levels.air) / levels.contrast - shell.at(z, y, x)) / gains[z]

    own = intensity(z, y, x)
    inside = own > SKIN_INTENSITY
    faint = np.flatnonzero(inside & (own <= SLOPE_INTENSITY) & (shell.at(z, y, x) == 0))
    rows = np.clip(y[faint] + np.array([[-1], [1], [0], [0]]), 0, values.shape[1] - 1)
    columns = np.clip(x[faint] + np.array([[0], [0], [-1], [1]]), 0, values.shape[2] - 1)
    around = intensity(z[faint], rows, columns)
    inside[faint] = (around.min(axis=0) >= SKIN_INTENSITY) | (around.max(axis=0) <= own[faint] + SLOPE_RISE)
    return z[inside], y[inside], x[inside]
