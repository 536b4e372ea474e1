"""Trilinear interpolation of volumes, compiled: five to ten times as fast as scipy's or ITK's. NaN spreads."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numba import njit


@njit(cache=True, inline="always", fastmath={"contract"})
def interpolated(values: np.ndarray, z: float, y: float, x: float) -> float:
    """The value at an index, which must lie between the first and the last."""
    # Signed indices would each be checked for counting from the end.
    k, j, i = np.uintp(int(z)), np.uintp(int(y)), np.uintp(int(x))
    z, y, x = z - int(z), y - int(y), x - int(x)
    next_k, next_j, next_i = k + np.uintp(z > 0), j + np.uintp(y > 0), i + np.uintp(x > 0)
    a = values[k, j, i] + (values[k, j, next_i] - values[k, j, i]) * x
    b = values[k, next_j, i] + (values[k, next_j, next_i] - values[k, next_j, i]) * x
    c = values[next_k, j, i] + (values[next_k, j, next_i] - values[next_k, j, i]) * x
    d = values[next_k, next_j, i] + (values[next_k, next_j, next_i] - values[next_k, next_j, i]) * x
    a, c = a + (b - a) * y, c + (d - c) * y
    return a + (c - a) * z


def at_indices(values: np.ndarray, matrix: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """The values at (n, 3) `indices`, after a 3x4 `matrix` has moved them. Beyond the volume they are NaN."""
    return _at_indices(*map(np.ascontiguousarray, (values, matrix, indices), (np.float32, float, np.intp)))


def on_lattice(values: np.ndarray, matrix: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """What `at_indices` gives for every index of an array of this shape."""
    indices = np.indices((1, *shape[1:])).reshape(3, -1).T.copy()
    values = np.ascontiguousarray(values, np.float32)
    return np.reshape([at_indices(values, matrix, indices + np.array([n, 0, 0])) for n in range(shape[0])], shape)


def between_probes(
    values: np.ndarray, probes: np.ndarray, steps: np.ndarray, shape: Sequence[int], fill: float
) -> np.ndarray:
    """A volume of this `shape`, of which every `steps`-th voxel lies at the (z, y, x, 3) indices `probes` in `values`.

    As in ITK, `values` reach half a voxel beyond their outermost centres, and further out is `fill`.
    """
    result, threads = np.empty(shape, np.float32), os.process_cpu_count() or 1

    def part(first: int) -> None:
        _between_probes(values, probes, tuple(steps.tolist()), float(fill), result, first, threads)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(part, range(threads)))
    return result


@njit(cache=True, nogil=True, fastmath={"contract"})
def _at_indices(values: np.ndarray, matrix: np.ndarray, indices: np.ndarray) -> np.ndarray:
    result, (depth, height, width) = np.full(len(indices), np.nan, np.float32), values.shape
    for n in range(len(indices)):
        k, j, i = indices[n, 0], indices[n, 1], indices[n, 2]
        z = matrix[0, 0] * k + matrix[0, 1] * j + matrix[0, 2] * i + matrix[0, 3]
        y = matrix[1, 0] * k + matrix[1, 1] * j + matrix[1, 2] * i + matrix[1, 3]
        x = matrix[2, 0] * k + matrix[2, 1] * j + matrix[2, 2] * i + matrix[2, 3]
        if 0 <= z <= depth - 1 and 0 <= y <= height - 1 and 0 <= x <= width - 1:
            result[n] = interpolated(values, z, y, x)
    return result


@njit(cache=True, nogil=True, fastmath={"contract"})
def _between_probes(
    values: np.ndarray, probes: np.ndarray, steps: tuple, fill: float, result: np.ndarray, first: int, every: int
) -> None:
    last_z, last_y, last_x = values.shape[0] - 1.0, values.shape[1] - 1.0, values.shape[2] - 1.0
    rows = probes.reshape(probes.shape[0], probes.shape[1], -1)
    row = np.zeros(rows.shape[2] + 3)
    for k in range(first, result.shape[0], every):
        below, above, up = rows[k // steps[0]], rows[-(-k // steps[0])], k % steps[0] / steps[0]
        for j in range(result.shape[1]):
            before, after, on = j // steps[1], -(-j // steps[1]), j % steps[1] / steps[1]
            for n in range(rows.shape[2]):
                low = below[before, n] + (below[after, n] - below[before, n]) * on
                row[n] = low + (above[before, n] + (above[after, n] - above[before, n]) * on - low) * up
            for n in range(probes.shape[2]):
                z, y, x = row[3 * n], row[3 * n + 1], row[3 * n + 2]
                dz, dy, dx = (
                    (row[3 * n + 3] - z) / steps[2],
                    (row[3 * n + 4] - y) / steps[2],
                    (row[3 * n + 5] - x) / steps[2],
                )
                for i in range(n * steps[2], min((n + 1) * steps[2], result.shape[2])):
                    if -0.5 <= z <= last_z + 0.5 and -0.5 <= y <= last_y + 0.5 and -0.5 <= x <= last_x + 0.5:
                        at_z, at_y, at_x = min(max(z, 0), last_z), min(max(y, 0), last_y), min(max(x, 0), last_x)
                        result[k, j, i] = interpolated(values, at_z, at_y, at_x)
                    else:
                        result[k, j, i] = fill
                    z, y, x = z + dz, y + dy, x + dx
