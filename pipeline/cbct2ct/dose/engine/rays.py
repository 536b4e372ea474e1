"""The engine's compiled loops. A fan is indexed (Y, X, distance from the source) along rays that diverge."""

import numpy as np
from numba import njit

from cbct2ct.core.interpolation import bilinear


@njit(cache=True, inline="always", fastmath=True)
def _where_positive(first: int, stop: int, start: float, slope: float) -> tuple[int, int]:
    """The part of a range of n in which `start + n * slope` is clearly above 0."""
    if abs(slope) < 1e-9:
        return first, stop if start > 1e-4 else first
    crossing = min(max((1e-4 - start) / slope, first - 1.0), stop + 1.0)
    return (max(first, int(np.ceil(crossing))), stop) if slope > 0 else (first, min(stop, int(np.ceil(crossing))))


@njit(cache=True, nogil=True, fastmath=True)
def trace(density: np.ndarray, starts: np.ndarray, steps: np.ndarray, steps_mm: np.ndarray, fan: np.ndarray) -> None:
    """Fill `fan` with water-equivalent depths. Each ray has its start and step as indices into `density`."""
    flat, width, plane = density.ravel(), np.uintp(density.shape[2]), np.uintp(density[0].size)
    for row in range(fan.shape[0]):
        for column in range(fan.shape[1]):
            first, stop = 0, fan.shape[2]
            for axis in range(3):
                start, step = starts[row, column, axis], steps[row, column, axis]
                first, stop = _where_positive(first, stop, start, step)
                first, stop = _where_positive(first, stop, density.shape[axis] - 1 - start, -step)
            (z, y, x), (dz, dy, dx), depth_mm = starts[row, column], steps[row, column], 0.0
            ray, step_mm = fan[row, column], steps_mm[row, column]
            ray[:first] = 0
            for k in range(first, stop):
                at_z, at_y, at_x = z + k * dz, y + k * dy, x + k * dx
                cell = np.uintp(int(at_z)) * plane + np.uintp(int(at_y)) * width + np.uintp(int(at_x))
                near = bilinear(flat, cell, width, at_y - int(at_y), at_x - int(at_x))
                far = bilinear(flat, cell + plane, width, at_y - int(at_y), at_x - int(at_x))
                passed_mm = (near + (far - near) * (at_z - int(at_z))) * step_mm
                ray[np.uintp(k)] = depth_mm + passed_mm / 2
                depth_mm += passed_mm
            ray[max(first, stop) :] = depth_mm


@njit(cache=True, nogil=True, fastmath=True, error_model="numpy")
def deposit(
    dose: np.ndarray,
    to_beam: np.ndarray,
    spread: np.ndarray,
    by_depth: np.ndarray,
    fan: np.ndarray,
    to_rays: np.ndarray,
) -> None:
    """Add some parts of the kernel to `dose`. `spread` has the fluence under each, and `by_depth` their weights by mm.

    `to_beam` takes a voxel's index to its row and column in `spread`, each times its relative distance; to that
    distance; and to its place along the ray. `to_rays` is the scale, and the two offsets, from those pixels to the fan.
    """
    (parts, height, width), (_, columns, length), (scale, first_row, first_column) = spread.shape, fan.shape, to_rays
    pixels, depths_mm, slopes, zero = spread.ravel(), fan.ravel(), to_beam[:, 2].copy(), np.float32(0)
    last_row, last_column, last_step = (np.array([height, width, length]) - 1.001).astype(np.float32)
    cells, shares = np.empty((2, dose.shape[2]), np.uint32), np.empty((6, dose.shape[2]), np.float32)
    d_row, d_column, d_relative, d_along = slopes.astype(np.float32)
    starts, deepest_mm = np.empty(4), np.float32(by_depth.shape[1] - 2)
    for z in range(dose.shape[0]):
        for y in range(dose.shape[1]):
            for n in range(4):
                starts[n] = to_beam[n, 0] * z + to_beam[n, 1] * y + to_beam[n, 3]
            first, stop = 0, dose.shape[2]
            for n, last in (0, height - 1), (1, width - 1):
                first, stop = _where_positive(first, stop, starts[n], slopes[n])
                first, stop = _where_positive(first, stop, last * starts[2] - starts[n], last * slopes[2] - slopes[n])
            row_0, column_0 = np.float32(starts[0]), np.float32(starts[1])
            relative_0, along_0 = np.float32(starts[2]), np.float32(starts[3])
            # First the places, which the compiler does eight at once, and then the values there.
            for n in range(stop - first):
                x = np.float32(np.int32(first + n))
                nearness = np.float32(1) / (relative_0 + d_relative * x)
                row = min(max((row_0 + d_row * x) * nearness, zero), last_row)
                column = min(max((column_0 + d_column * x) * nearness, zero), last_column)
                along = min(max(along_0 + d_along * x, zero), last_step)
                ray_row, ray_column = row * scale + first_row, column * scale + first_column
                cells[0, n] = np.int32(row) * width + np.int32(column)
                cells[1, n] = (np.int32(ray_row) * columns + np.int32(ray_column)) * length + np.int32(along)
                shares[0, n], shares[1, n] = row - np.floor(row), column - np.floor(column)
                shares[2, n], shares[3, n] = ray_row - np.floor(ray_row), ray_column - np.floor(ray_column)
                shares[4, n], shares[5, n] = along - np.floor(along), nearness * nearness
            for n in range(stop - first):
                ray, plane = np.uintp(cells[1, n]), np.uintp(columns * length)
                near = bilinear(depths_mm, ray, np.uintp(length), shares[3, n], shares[4, n])
                far = bilinear(depths_mm, ray + plane, np.uintp(length), shares[3, n], shares[4, n])
                shares[2, n] = min(max(near + (far - near) * shares[2, n], zero), deepest_mm)
            for part in range(parts):
                for n in range(stop - first):
                    pixel, depth_mm = np.uintp(part * height * width) + np.uintp(cells[0, n]), shares[2, n]
                    k = np.uintp(np.int32(depth_mm))
                    weight = by_depth[part, k]
                    weight += (by_depth[part, k + np.uintp(1)] - weight) * (depth_mm - np.floor(depth_mm))
                    units = bilinear(pixels, pixel, np.uintp(width), shares[0, n], shares[1, n])
                    dose[z, y, np.uintp(first + n)] += units * weight * shares[5, n]
