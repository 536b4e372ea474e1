"""Interpolation of volumes in compiled loops, several times as fast as scipy's. Places are indices, and NaN spreads."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numba import njit
from scipy import ndimage

_ROW = 512  # This many places are worked on at once.


def linear_at(values: np.ndarray, places: np.ndarray, *, reach: float = 0.0) -> np.ndarray:
    """The values at (3, ...) `places`. The volume's faces stand for what is within `reach`; further out is NaN."""
    values, points = _with_neighbours(values), np.ascontiguousarray(places, np.float32).reshape(3, -1)
    return _linear_at(values, points, np.float32(reach)).reshape(places.shape[1:])


def linear_on_lattice(values: np.ndarray, matrix: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """What `linear_at` gives where a 3x4 `matrix` takes each index of an array of this shape."""
    values, plane = _with_neighbours(values), np.tensordot(matrix[:, 1:3], np.indices(shape[1:]), 1)
    return np.stack([linear_at(values, plane + (matrix @ [n, 0, 0, 1])[:, None, None]) for n in range(shape[0])])


def between_probes(
    values: np.ndarray, probes: np.ndarray, steps: np.ndarray, box: Sequence[range], fill: float
) -> np.ndarray:
    """A `box` of a volume, of which every `steps`-th voxel lies at the (3, z, y, x) places `probes` in `values`.

    As in ITK, `values` reach half a voxel beyond their outermost centres, and further out is `fill`.
    """
    values, corner = _with_neighbours(values), tuple(along.start for along in box)
    result, threads = np.empty([*map(len, box)], np.float32), min(os.process_cpu_count() or 1, len(box[0]))

    def part(first: int) -> None:
        _between_probes(values, probes, tuple(steps.tolist()), corner, np.float32(fill), result, first, threads)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(part, range(threads)))
    return result


def cubic_at(values: np.ndarray, places: np.ndarray) -> np.ndarray:
    """The cubic spline through `values`, at (3, ...) `places`. Beyond the volume, its nearest face counts."""
    coefficients = np.pad(ndimage.spline_filter(values, output=np.float32, mode="mirror"), (1, 2), mode="reflect")
    points = np.clip(places.reshape(3, -1), 0, np.array(values.shape, np.float32)[:, None] - 1, dtype=np.float32)
    return _cubic_at(coefficients, np.ascontiguousarray(points)).reshape(places.shape[1:])


def _with_neighbours(values: np.ndarray) -> np.ndarray:
    """The volume as the loops take it. An axis of one voxel gets it twice, and so reaches a voxel further."""
    dtype = np.int16 if values.dtype == np.int16 else np.float32
    values = np.ascontiguousarray(np.broadcast_to(values, np.maximum(values.shape, 2)), dtype).view()
    values.flags.writeable = False  # As ITK's are, so that the loops are compiled once.
    return values


@njit(cache=True, inline="always", fastmath={"contract"})
def bilinear(flat: np.ndarray, at: np.uintp, row: np.uintp, down: np.float32, right: np.float32) -> np.float32:
    """Interpolate from the element `at` of a flat array, towards the next and towards the one a `row` further on."""
    one = np.uintp(1)  # Signed indices would each be checked for counting from the end.
    top, low = np.float32(flat[at]), np.float32(flat[at + row])
    top += (np.float32(flat[at + one]) - top) * right
    low += (np.float32(flat[at + row + one]) - low) * right
    return top + (low - top) * down


@njit(cache=True, nogil=True, fastmath={"contract"}, error_model="numpy")
def _linear_row(
    values: np.ndarray, places: np.ndarray, cells: np.ndarray, reach: np.float32, fill: np.float32, result: np.ndarray
) -> None:
    """Use up the `places`. Their cells are found first, which the compiler does eight at once."""
    flat, stride, count = values.ravel(), 1, len(result)
    cells[:, :count] = 0
    for axis in 2, 1, 0:
        last, last_cell = np.float32(values.shape[axis] - 1), np.float32(values.shape[axis] - 2)
        for n in range(count):
            place = places[axis, n]
            inside = place if place > 0 else np.float32(0)
            inside = inside if inside < last else last
            cell = np.floor(inside) if inside < last_cell else last_cell
            places[axis, n] = inside - cell
            cells[0, n] += np.int32(cell) * stride
            cells[1, n] |= not abs(place - inside) <= reach
        stride *= values.shape[axis]
    row, plane = np.uintp(values.shape[2]), np.uintp(values[0].size)
    for n in range(count):
        if cells[1, n]:
            result[n] = fill
        else:
            near = bilinear(flat, np.uintp(cells[0, n]), row, places[1, n], places[2, n])
            far = bilinear(flat, np.uintp(cells[0, n]) + plane, row, places[1, n], places[2, n])
            result[n] = near + (far - near) * places[0, n]


@njit(cache=True, nogil=True)
def _linear_at(values: np.ndarray, points: np.ndarray, reach: np.float32) -> np.ndarray:
    result, cells = np.empty(points.shape[1], np.float32), np.empty((2, _ROW), np.uint32)
    for first in range(0, len(result), _ROW):
        places = points[:, first : first + _ROW].copy()
        _linear_row(values, places, cells, reach, np.float32(np.nan), result[first : first + _ROW])
    return result


@njit(cache=True, nogil=True, fastmath={"contract"}, error_model="numpy")
def _between_probes(
    values: np.ndarray,
    probes: np.ndarray,
    steps: tuple,
    corner: tuple,
    fill: np.float32,
    result: np.ndarray,
    first: int,
    every: int,
) -> None:
    row, places = np.zeros(probes.shape[3] + 1, np.float32), np.empty((3, probes.shape[3] * steps[2]), np.float32)
    cells = np.empty((2, result.shape[2]), np.uint32)
    for k in range(corner[0] + first, corner[0] + result.shape[0], every):
        below, above, up = k // steps[0], -(-k // steps[0]), np.float32(k % steps[0] / steps[0])
        for j in range(corner[1], corner[1] + result.shape[1]):
            before, after, on = j // steps[1], -(-j // steps[1]), np.float32(j % steps[1] / steps[1])
            for axis in range(3):
                a, b = probes[axis, below, before], probes[axis, below, after]
                c, d = probes[axis, above, before], probes[axis, above, after]
                for n in range(len(a)):
                    low = a[n] + (b[n] - a[n]) * on
                    row[n] = low + (c[n] + (d[n] - c[n]) * on - low) * up
                for i in range(steps[2]):
                    share = np.float32(i / steps[2])
                    for n in range(len(a)):
                        places[axis, np.uintp(n * steps[2] + i)] = row[n] + (row[n + 1] - row[n]) * share
                for n in range(result.shape[2] if corner[2] else 0):
                    places[axis, n] = places[axis, np.uintp(n + corner[2])]
            _linear_row(values, places, cells, np.float32(0.5), fill, result[k - corner[0], j - corner[1]])


@njit(cache=True, inline="always", fastmath=True)
def _spline_weights(place: float) -> tuple[float, float, float, float]:
    t = place - np.floor(place)
    u = 1 - t
    return u * u * u / 6, 2 / 3 - t * t * (1 - t / 2), 2 / 3 - u * u * (1 - u / 2), t * t * t / 6


@njit(cache=True, nogil=True, fastmath=True)
def _cubic_at(coefficients: np.ndarray, points: np.ndarray) -> np.ndarray:
    result, flat, (_, height, width) = np.empty(points.shape[1], np.float32), coefficients.ravel(), coefficients.shape
    for n in range(len(result)):
        z, y, x = points[0, n], points[1, n], points[2, n]
        along_z, along_y, (a, b, c, d), total = _spline_weights(z), _spline_weights(y), _spline_weights(x), 0.0
        for k in range(4):
            for j in range(4):
                at = np.uintp(((int(z) + k) * height + int(y) + j) * width + int(x))
                row = (
                    a * flat[at] + b * flat[at + np.uintp(1)] + c * flat[at + np.uintp(2)] + d * flat[at + np.uintp(3)]
                )
                total += along_z[k] * along_y[j] * row
        result[n] = total
    return result
