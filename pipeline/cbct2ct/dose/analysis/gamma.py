"""The gamma index of Low et al. (1998), as the distance to the trilinearly interpolated dose, without search steps."""

import math
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import SimpleITK as sitk
from numba import njit

from cbct2ct.checks import limits
from cbct2ct.core.grids import applied, index_to_index, like
from cbct2ct.core.process import timed
from cbct2ct.errors import InputError, LimitError

LARGEST_GAMMA = 2.0
BELOW_CUTOFF = -1.0
_CHUNK_POINTS = 50_000
# Rounding must not fail a point that lies exactly on the limit.
_PASS_UP_TO = 1 + 1e-4
_ON_GRID_MM = 0.01


class Criterion(NamedTuple):
    """The difference in dose and the distance that count as a gamma of 1."""

    percent: float
    distance_mm: float

    def __str__(self) -> str:
        return f"{self.percent:g}%/{self.distance_mm:g} mm"


PAPER_CRITERIA = (Criterion(2, 2), Criterion(3, 2), Criterion(3, 3))


@dataclass(frozen=True)
class Gamma:
    """The result for one criterion. Of the reference `points` at or above the cut-off, some miss the evaluated grid.

    `image` is on the reference's grid, capped at `LARGEST_GAMMA`, and `BELOW_CUTOFF` elsewhere.
    """

    criterion: Criterion
    pass_percent: float
    points: int
    outside_points: int
    mean_gamma: float
    normalisation_gy: float
    image: sitk.Image

    def record(self) -> dict[str, Any]:
        """The figures, as JSON gives them."""
        counts = {"points": self.points, "outside_points": self.outside_points}
        rate = {"criterion": str(self.criterion), "pass_percent": round(self.pass_percent, 4)}
        return rate | counts | {"mean_gamma": round(self.mean_gamma, 4)}


@timed("The gamma index")
def gamma_index(
    reference: sitk.Image,
    evaluated: sitk.Image,
    criterion: Criterion,
    *,
    local: bool = False,
    cutoff_percent: float = 10.0,
    normalisation_gy: float | None = None,
    to_evaluated: sitk.Transform | None = None,
) -> Gamma:
    """Compare two doses. Both percentages are of `normalisation_gy`, by default the reference's maximum."""
    reference_gy = sitk.GetArrayViewFromImage(reference)
    normalisation_gy = float(reference_gy.max()) if normalisation_gy is None else normalisation_gy
    if not (0 < criterion.percent <= 100 and 0 < criterion.distance_mm <= 20 and 0 <= cutoff_percent <= 100):
        raise InputError("A criterion takes up to 100% and 20 mm, both above 0, and the cut-off 0 to 100%.")
    most = limits.MAX_GAMMA_VOXELS if evaluated.GetDepth() > 1 else limits.MAX_GAMMA_PIXELS
    if criterion.distance_mm > most * (finest_mm := min(evaluated.GetSpacing())):
        raise LimitError(
            f"{criterion.distance_mm:g} mm is past the limit of {most} voxels of the evaluated dose, which has "
            f"{finest_mm:.2g} mm. Resample it more coarsely, or take a shorter distance."
        )
    chosen = np.flatnonzero((reference_gy >= cutoff_percent / 100 * normalisation_gy) & (reference_gy > 0))
    if not (chosen.size and 0 < normalisation_gy < np.inf):
        raise InputError("No point of the reference dose reaches the cut-off. Check the dose and its normalisation.")
    evaluated_gy = np.array(sitk.GetArrayViewFromImage(evaluated), np.float32)
    matrix, spacing_mm = index_to_index(reference, evaluated, to_evaluated), np.array(evaluated.GetSpacing()[::-1])
    last, cell = np.array(evaluated_gy.shape) - 1, spacing_mm / criterion.distance_mm

    def measure(part: np.ndarray) -> tuple[np.ndarray, int]:
        places = applied(matrix, np.column_stack(np.unravel_index(part, reference_gy.shape)))
        wanted_gy = reference_gy.ravel()[part].astype(float)
        tolerance_gy = criterion.percent / 100 * (wanted_gy if local else np.full(len(part), normalisation_gy))
        squared = np.full(len(part), LARGEST_GAMMA**2)
        nearest_squared(evaluated_gy, cell, np.ascontiguousarray(places), wanted_gy, tolerance_gy, squared)
        beyond_mm = np.abs(places - places.clip(0, last)) * spacing_mm
        return np.sqrt(squared), int(np.count_nonzero(beyond_mm.max(axis=1) > _ON_GRID_MM))

    with ThreadPoolExecutor(os.process_cpu_count()) as threads:
        chunks = np.array_split(chosen, chosen.size // _CHUNK_POINTS + 1)
        parts, outside = zip(*threads.map(measure, chunks), strict=True)
    gammas = np.concatenate(parts)
    if sum(outside) == chosen.size and gammas.min() >= LARGEST_GAMMA:
        raise InputError("The two doses do not overlap. Check that they are in one frame, or give their transform.")
    values = np.full(reference_gy.shape, BELOW_CUTOFF, np.float32)
    values.ravel()[chosen] = gammas
    passed = 100 * float(np.mean(gammas <= _PASS_UP_TO))
    counts = chosen.size, sum(outside)
    return Gamma(criterion, passed, *counts, float(gammas.mean()), normalisation_gy, like(values, reference))


# The compiled search. Its distances count in criteria, so that gamma is a plain distance.
_MOST_STEPS = 24
_TWISTED = 2.0


@njit(cache=True, nogil=True, error_model="numpy")
def nearest_squared(
    dose: np.ndarray, cell: np.ndarray, places: np.ndarray, wanted: np.ndarray, tolerance: np.ndarray, best: np.ndarray
) -> None:
    """Lower each of `best` to its point's gamma squared. `places` index `dose`, whose cells measure `cell`."""
    cz, cy, cx = cell[0], cell[1], cell[2]
    # A plane's cells have no thickness.
    tz, ty, tx = int(dose.shape[0] > 1), int(dose.shape[1] > 1), int(dose.shape[2] > 1)
    nz, ny, nx = dose.shape[0] - tz, dose.shape[1] - ty, dose.shape[2] - tx
    for n in range(len(best)):
        pz, py, px, level, scale, found = places[n, 0], places[n, 1], places[n, 2], wanted[n], 1 / tolerance[n], best[n]
        for sweep in range(2):  # The point's own cell mostly leaves little to search.
            reach = sweep * math.sqrt(found)
            for z in range(max(math.floor(pz - reach / cz), 0), min(math.floor(pz + reach / cz) + 1, nz)):
                gap_z = _gap(pz - z, tz) * cz
                for y in range(max(math.floor(py - reach / cy), 0), min(math.floor(py + reach / cy) + 1, ny)):
                    gap_y = _gap(py - y, ty) * cy
                    for x in range(max(math.floor(px - reach / cx), 0), min(math.floor(px + reach / cx) + 1, nx)):
                        gap_x = _gap(px - x, tx) * cx
                        apart = gap_z * gap_z + gap_y * gap_y + gap_x * gap_x
                        if apart >= found:
                            continue
                        a, b, c, d = dose[z, y, x], dose[z, y, x + tx], dose[z, y + ty, x], dose[z, y + ty, x + tx]
                        e, f = dose[z + tz, y, x], dose[z + tz, y, x + tx]
                        g, h = dose[z + tz, y + ty, x], dose[z + tz, y + ty, x + tx]
                        miss = max(min(a, b, c, d, e, f, g, h) - level, level - max(a, b, c, d, e, f, g, h), 0) * scale
                        if apart + miss * miss >= found:
                            continue
                        corners, point = (a, b, c, d, e, f, g, h), (pz - z, py - y, px - x)
                        twist = max(abs(a - b - c + d), abs(a - b - e + f), abs(a - c - e + g), abs(h - g - f + e))
                        # A twisted cell can have several minima, so each of its corners is a start too.
                        for k in range(-1, 8 if twist * scale > _TWISTED else 0):
                            start = point if k < 0 else (float(k >> 2), float(k >> 1 & 1), float(k & 1))
                            here = _in_cell(corners, level, scale, point, start, (tz, ty, tx), (cz, cy, cx))
                            found = min(found, here)
        best[n] = found


@njit(cache=True, error_model="numpy")
def _gap(place: float, thickness: int) -> float:
    return max(-place, place - thickness, 0.0)


@njit(cache=True, error_model="numpy")
def _clipped(place: float, thickness: int) -> float:
    return min(max(place, 0.0), float(thickness))


@njit(cache=True, error_model="numpy")
def _in_cell(
    corners: tuple, level: float, scale: float, point: tuple, start: tuple, thickness: tuple, cell: tuple
) -> float:
    """Gauss-Newton steps inside one cell. Every value is that of a real place, so gamma is never too low."""
    (a, b, c, d, e, f, g, h), (pz, py, px), (tz, ty, tx), (cz, cy, cx) = corners, point, thickness, cell
    z, y, x, found = _clipped(start[0], tz), _clipped(start[1], ty), _clipped(start[2], tx), np.inf
    best_z, best_y, best_x = z, y, x
    for _ in range(_MOST_STEPS):
        ab, cd, ef, gh = a + (b - a) * x, c + (d - c) * x, e + (f - e) * x, g + (h - g) * x
        low, high = ab + (cd - ab) * y, ef + (gh - ef) * y
        miss = (low + (high - low) * z - level) * scale
        dz, dy, dx = (z - pz) * cz, (y - py) * cy, (x - px) * cx
        value = miss * miss + dz * dz + dy * dy + dx * dx
        if abs(value - found) < 1e-5:
            return min(found, value)
        if value > found:  # The step was too long.
            z, y, x = (z + best_z) / 2, (y + best_y) / 2, (x + best_x) / 2
            continue
        found, best_z, best_y, best_x = value, z, y, x
        gz, gy = (high - low) * scale, ((cd - ab) * (1 - z) + (gh - ef) * z) * scale
        gx = (((b - a) * (1 - y) + (d - c) * y) * (1 - z) + ((f - e) * (1 - y) + (h - g) * y) * z) * scale
        # The best place lies down the gradient by its own miss, held inside the cell. That equation in one unknown is
        # linear between the misses at which a face is reached.
        sz, sy, sx = gz / (cz * cz), gy / (cy * cy), gx / (cx * cx)
        below, above, error_below, error_above = -1e12, 1e12, -1e12, 1e12
        for trial in (pz / sz, (pz - tz) / sz, py / sy, (py - ty) / sy, px / sx, (px - tx) / sx):
            if below < trial < above:
                error = trial - miss - gz * (_clipped(pz - trial * sz, tz) - z)
                error -= gy * (_clipped(py - trial * sy, ty) - y) + gx * (_clipped(px - trial * sx, tx) - x)
                if error <= 0:
                    below, error_below = trial, error
                else:
                    above, error_above = trial, error
        root = (below * error_above - above * error_below) / (error_above - error_below)
        z, y, x = _clipped(pz - root * sz, tz), _clipped(py - root * sy, ty), _clipped(px - root * sx, tx)
    return found
