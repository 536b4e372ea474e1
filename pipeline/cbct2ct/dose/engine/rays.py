"""The dose engine's compiled loops. A fan is indexed (Y, X, distance from the source) along rays that diverge."""

import numpy as np
from numba import njit


@njit(cache=True, inline="always", fastmath=True)
def _interpolated(values: np.ndarray, z: float, y: float, x: float) -> float:
    """0 outside."""
    if not (0 <= z < values.shape[0] - 1 and 0 <= y < values.shape[1] - 1 and 0 <= x < values.shape[2] - 1):
        return 0.0
    # Signed indices would each be checked for counting from the end.
    k, j, i, one = np.uintp(int(z)), np.uintp(int(y)), np.uintp(int(x)), np.uintp(1)
    z, y, x = z - int(z), y - int(y), x - int(x)
    a = values[k, j, i] + (values[k, j, i + one] - values[k, j, i]) * x
    b = values[k, j + one, i] + (values[k, j + one, i + one] - values[k, j + one, i]) * x
    c = values[k + one, j, i] + (values[k + one, j, i + one] - values[k + one, j, i]) * x
    d = values[k + one, j + one, i] + (values[k + one, j + one, i + one] - values[k + one, j + one, i]) * x
    return (a + (b - a) * y) * (1 - z) + (c + (d - c) * y) * z


@njit(cache=True, nogil=True, fastmath=True)
def trace(density: np.ndarray, starts: np.ndarray, steps: np.ndarray, steps_mm: np.ndarray, fan: np.ndarray) -> None:
    """Fill `fan` with water-equivalent depths. Each ray has its start and step as indices into `density`."""
    for row in range(fan.shape[0]):
        for column in range(fan.shape[1]):
            (z, y, x), (dz, dy, dx), depth_mm = starts[row, column], steps[row, column], 0.0
            for k in range(fan.shape[2]):
                passed_mm = _interpolated(density, z + k * dz, y + k * dy, x + k * dx) * steps_mm[row, column]
                fan[row, column, k] = depth_mm + passed_mm / 2
                depth_mm += passed_mm


@njit(cache=True, nogil=True, fastmath=True)
def deposit(
    dose: np.ndarray, to_fan: np.ndarray, fan: np.ndarray, spread: np.ndarray, pixels_per_ray: int, by_depth: np.ndarray
) -> None:
    """Add one direction to `dose`.

    `to_fan` takes a voxel's index to its row and column, each times its relative distance, then that distance, and then
    its place along the ray. `spread` is the fluence under each part of the kernel; `by_depth` has their weights by mm.
    """
    for z in range(dose.shape[0]):
        for y in range(dose.shape[1]):
            first = to_fan[:, 0] * z + to_fan[:, 1] * y + to_fan[:, 3]
            for x in range(dose.shape[2]):
                nearness = 1 / (first[2] + to_fan[2, 2] * x)
                row, column = (first[0] + to_fan[0, 2] * x) * nearness, (first[1] + to_fan[1, 2] * x) * nearness
                if not (0 <= row < fan.shape[0] - 1 and 0 <= column < fan.shape[1] - 1):
                    continue
                depth_mm = min(_interpolated(fan, row, column, first[3] + to_fan[3, 2] * x), len(by_depth) - 2.0)
                row, column = row * pixels_per_ray, column * pixels_per_ray
                j, i, k, total = int(row), int(column), int(depth_mm), 0.0
                for part in range(spread.shape[2]):
                    top = spread[j, i, part] + (spread[j, i + 1, part] - spread[j, i, part]) * (column - i)
                    low = spread[j + 1, i, part] + (spread[j + 1, i + 1, part] - spread[j + 1, i, part]) * (column - i)
                    weight = by_depth[k, part] + (by_depth[k + 1, part] - by_depth[k, part]) * (depth_mm - k)
                    total += (top + (low - top) * (row - j)) * weight
                dose[z, y, x] += total * nearness * nearness
