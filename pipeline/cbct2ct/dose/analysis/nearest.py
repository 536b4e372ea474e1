"""The compiled search of the gamma index. Distances count in criteria, so that gamma is a plain distance."""

import math

import numpy as np
from numba import njit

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
