"""A pencil-beam dose engine for photons, made to compare two CTs under one plan. It is commissioned for no machine."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import SimpleITK as sitk
from numba import njit
from scipy import fft

from cbct2ct.core.axial import index_ranges
from cbct2ct.core.grids import applied, as_float, corners_mm, index_to_mm, like
from cbct2ct.core.radiotherapy import Beam
from cbct2ct.dose.engine.fluence import Direction, directions
from cbct2ct.dose.engine.kernel import PencilKernel, beam_quality

PIXEL_MM, PIXELS_PER_RAY = 1.25, 2
SOURCE_BLUR_MM = 1.0
# Dose is followed this far beyond the part of the fluence that is above the given share of its peak.
MARGIN_MM, OPEN_SHARE = 50.0, 0.03
# Scatter is spread with these three kernels, between which each depth's own is interpolated.
SCATTER_FALLS_PER_MM = (0.0048, 0.01, 0.019)
_PADDING_MM, _DEEPEST_MM, _MOST_THREADS = 300.0, 1000, 8
_GY_PER_MONITOR_UNIT, _REFERENCE_FIELD_MM = 0.01, 100.0


def calculate_doses(beams: Sequence[Beam], densities: Sequence[sitk.Image], grid: sitk.Image) -> list[sitk.Image]:
    """The dose in Gy on `grid` for each image of densities relative to water, in the plan's frame.

    A monitor unit gives 1 cGy at the depth of maximum dose, at the isocentre of a 10 cm square field.
    """
    densities = [_without_empty_sides(as_float(density)) for density in densities]
    volumes = [sitk.GetArrayFromImage(density) for density in densities]
    every = [direction for beam in beams for direction in directions(beam)]
    threads = min(os.process_cpu_count() or 1, len(every), _MOST_THREADS)

    def part(first: int) -> np.ndarray:
        doses = np.zeros((len(volumes), *grid.GetSize()[::-1]), np.float32)
        for direction in every[first::threads]:
            _add(direction, densities, volumes, grid, doses)
        return doses

    with ThreadPoolExecutor(threads) as pool:
        return [like(dose, grid) for dose in np.sum(list(pool.map(part, range(threads))), axis=0)]


def _without_empty_sides(density: sitk.Image) -> sitk.Image:
    if not (matter := sitk.GetArrayViewFromImage(density) > 0).any():
        return density
    return density[tuple(slice(max(int(first) - 1, 0), int(last) + 2) for first, last in index_ranges(matter)[::-1])]


def _add(
    direction: Direction, densities: list[sitk.Image], volumes: list[np.ndarray], grid: sitk.Image, doses: np.ndarray
) -> None:
    beam, to_patient = direction.beam, direction.to_patient()
    fluence, axis_mm = direction.fluence(PIXEL_MM)
    if not fluence.any():
        return
    margin, is_open = round(MARGIN_MM / PIXEL_MM), fluence > OPEN_SHARE * fluence.max()
    ends = [np.flatnonzero(is_open.any(axis=other))[[0, -1]] for other in (1, 0)]
    fluence = np.pad(fluence, margin)[tuple(slice(first, last + 2 * margin + 1) for first, last in ends)]
    quality = beam_quality(beam.energy_mv, unflattened=beam.unflattened)
    spread, ray_mm = _spread(fluence, quality), PIXEL_MM * PIXELS_PER_RAY
    y_mm, x_mm = (
        axis_mm[first] + PIXEL_MM * (np.arange(0, count, PIXELS_PER_RAY) - margin)
        for (first, _), count in zip(ends, fluence.shape, strict=True)
    )
    sad_mm, to_beam = beam.source_axis_mm, np.linalg.inv(to_patient)
    ray_directions = np.stack(np.broadcast_arrays(x_mm, y_mm[:, None], -sad_mm), axis=-1) / sad_mm
    x, y, z = (to_beam @ index_to_mm(grid))[:3]
    distance_mm = np.array([0, 0, 0, sad_mm]) - z
    furthest_mm = sad_mm - applied(to_beam, corners_mm(grid))[:, 2].min()

    for density, volume, dose in zip(densities, volumes, doses, strict=True):
        step_mm, distances_mm = min(density.GetSpacing()), sad_mm - applied(to_beam, corners_mm(density))[:, 2]
        nearest_mm = max(distances_mm.min(), 0)
        fan = np.empty((len(y_mm), len(x_mm), max(int((furthest_mm - nearest_mm) / step_mm), 0) + 2), np.float32)
        to_index = np.linalg.solve(index_to_mm(density), to_patient)
        starts = applied(to_index, ray_directions * nearest_mm + [0, 0, sad_mm])
        steps = ray_directions @ to_index[:3, :3].T
        trace(volume, starts, steps * step_mm, np.linalg.norm(ray_directions, axis=-1) * step_mm, fan)
        relative = distance_mm / sad_mm
        along = (distance_mm - [0, 0, 0, nearest_mm]) / step_mm
        to_fan = np.stack([(y - y_mm[0] * relative) / ray_mm, (x - x_mm[0] * relative) / ray_mm, relative, along])
        deposit(dose, to_fan, fan, spread, PIXELS_PER_RAY, _by_depth(quality))


def _spread(fluence: np.ndarray, quality: float) -> np.ndarray:
    """Under the primary kernel and each of scatter's, as (Y, X, 4). The transform of a exp(-a r) / r is known."""
    shape = [fft.next_fast_len(count + round(_PADDING_MM / PIXEL_MM), real=True) for count in fluence.shape]
    rows, columns = fft.fftfreq(shape[0], PIXEL_MM), fft.rfftfreq(shape[1], PIXEL_MM)
    squared = ((2 * np.pi) ** 2 * (rows[:, None] ** 2 + columns**2)).astype(np.float32)
    spectrum = fft.rfft2(fluence, shape) * np.exp(-squared * SOURCE_BLUR_MM**2 / 2)
    falls = float(PencilKernel(quality).falls_per_mm(np.array(100.0))[0]), *SCATTER_FALLS_PER_MM
    parts = [fft.irfft2(spectrum * (fall / np.sqrt(fall**2 + squared)), shape) for fall in falls]
    return np.stack([part[: fluence.shape[0], : fluence.shape[1]] for part in parts], axis=-1).clip(0)


@cache
def _by_depth(quality: float) -> np.ndarray:
    kernel, depths_mm = PencilKernel(quality), np.arange(float(_DEEPEST_MM))
    (primary, scatter), falls = kernel.weights(depths_mm), kernel.falls_per_mm(depths_mm)[1]
    shares = (np.interp(falls, SCATTER_FALLS_PER_MM, one) for one in np.eye(len(SCATTER_FALLS_PER_MM)))
    weights = np.column_stack([primary, *(scatter * share for share in shares)])
    side = round(_REFERENCE_FIELD_MM / PIXEL_MM)
    on_axis = _spread(np.ones((side, side), np.float32), quality)[side // 2, side // 2]
    return weights * (_GY_PER_MONITOR_UNIT / (weights @ on_axis).max())


# The compiled loops. A fan is indexed (Y, X, distance from the source) along rays that diverge.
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
