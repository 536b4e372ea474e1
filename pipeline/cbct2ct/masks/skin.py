"""Places the skin on the scan's own grid. Densities run from 0 for air to 1 for soft tissue."""

import numpy as np
from scipy import ndimage

from cbct2ct.masks.air_level import Levels

# The skin lies half-way up from the haze beside it.
SKIN_DENSITY = 0.55
# Planning systems draw it a little further in. That is followed only on the slope up to brighter tissue, so that
# shaded skin, a thin ear or an immobilisation shell loses nothing by it.
SLOPE_DENSITY = 0.65
SLOPE_RISE = 0.1
# A couch top's shell is a thin ridge that runs level for this far, clear of the patient.
SHELL_WIDTH_MM = 120.0
SHELL_DEPTH_MM = 12.0
SHELL_DENSITY = 0.2


def couch_shell(values: np.ndarray, clear: np.ndarray, levels: Levels, spacing_mm: np.ndarray) -> np.ndarray:
    """The density that a flat couch top adds to each row (z, y), read from the voxels that are `clear` of the body."""
    every = max(1, round(SHELL_DEPTH_MM / 2 / spacing_mm[2]))
    samples = np.where(clear[:, :, ::every], values[:, :, ::every], levels.air)
    rank = min(round(SHELL_WIDTH_MM / (every * spacing_mm[2])), samples.shape[2])
    level = (np.sort(samples, axis=2)[:, :, -rank] - levels.air) / levels.contrast
    ridge = ndimage.white_tophat(level, (1, max(3, round(SHELL_DEPTH_MM / spacing_mm[1]))))
    return np.where(ridge > SHELL_DENSITY, ridge, 0)


def under_skin(
    values: np.ndarray, doubtful: np.ndarray, levels: Levels, *, gains: np.ndarray, shell: np.ndarray
) -> tuple[np.ndarray, ...]:
    """The indices of the `doubtful` voxels that lie inside the skin. `gains` is by slice, and `shell` by row."""
    z, y, x = np.unravel_index(np.flatnonzero(doubtful), doubtful.shape)

    def density(z: np.ndarray, y: np.ndarray, x: np.ndarray) -> np.ndarray:
        return ((values[z, y, x] - levels.air) / levels.contrast - shell[z, y]) / gains[z]

    own = density(z, y, x)
    inside = own > SKIN_DENSITY
    faint = np.flatnonzero(inside & (own <= SLOPE_DENSITY) & (shell[z, y] == 0))
    rows = np.clip(y[faint] + np.array([[-1], [1], [0], [0]]), 0, values.shape[1] - 1)
    columns = np.clip(x[faint] + np.array([[0], [0], [-1], [1]]), 0, values.shape[2] - 1)
    around = density(z[faint], rows, columns)
    inside[faint] = (around.min(axis=0) >= SKIN_DENSITY) | (around.max(axis=0) <= own[faint] + SLOPE_RISE)
    return z[inside], y[inside], x[inside]
