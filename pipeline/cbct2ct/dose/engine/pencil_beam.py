"""A pencil-beam dose engine for photons, made to compare two CTs under one plan. It is commissioned for no machine."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import numpy as np
import SimpleITK as sitk
from scipy import fft, ndimage

from cbct2ct.core.axial import index_ranges
from cbct2ct.core.grids import Grid, applied, as_float, corners_mm, index_to_mm, like
from cbct2ct.core.memory import recalled
from cbct2ct.core.radiotherapy import Beam
from cbct2ct.dose.engine.fluence import PIXEL_MM, Fluence, View, views
from cbct2ct.dose.engine.kernel import PencilKernel, beam_quality
from cbct2ct.dose.engine.rays import deposit, trace

SOURCE_BLUR_MM = 1.0
# Scatter is followed this far beyond the part of the fluence that is above the given share of its peak.
MARGIN_MM, OPEN_SHARE = 50.0, 0.03
# The primary part reaches no further than this beyond the jaws.
PENUMBRA_MM = 10.0
# Scatter is spread with these three kernels, between which each depth's own is interpolated.
SCATTER_FALLS_PER_MM = (0.0048, 0.01, 0.019)
# Many views blur each other. They take the densities in voxels twice as large, and their rays lie as far apart.
RAY_MM, COARSEST_RAY_MM, MANY_VIEWS = 2.5, 5.0, 36
# Scatter is smooth, so it is calculated on voxels of up to this many rays.
SCATTER_RAYS = 1.7
_PADDING_MM, _DEEPEST_MM, _MOST_THREADS = 300.0, 1000, 8
_KEPT_VIEWS = 270  # Three full arcs. A large field's take 0.5 MB each.
_GY_PER_MONITOR_UNIT, _REFERENCE_FIELD_MM = 0.01, 100.0


def calculate_doses(
    beams: Sequence[Beam], densities: Sequence[sitk.Image], grid: sitk.Image, known: dict[Any, Any] | None = None
) -> list[sitk.Image]:
    """The dose in Gy on `grid` for each image of densities relative to water, in the plan's frame.

    A monitor unit gives 1 cGy at the depth of maximum dose, at the isocentre of a 10 cm square field.
    `known` keeps what depends only on the beams, for the next call with the same ones.
    """
    known = {} if known is None else known
    densities, every = [*map(as_float, densities)], recalled(known, "views", lambda: views(beams))
    if len(every) >= MANY_VIEWS and 2 * max(densities[0].GetSpacing()) <= COARSEST_RAY_MM:
        densities = [sitk.BinShrink(sitk.ConstantPad(one, [2] * 3, [3] * 3), [2] * 3) for one in densities]
    densities = [*map(_without_empty_sides, densities)]
    ray_mm = float(np.clip(min(densities[0].GetSpacing()) * (len(every) >= MANY_VIEWS), RAY_MM, COARSEST_RAY_MM))
    steps = np.maximum(SCATTER_RAYS * ray_mm // np.array(grid.GetSpacing()), 1)
    coarse = sitk.Image(np.ceil((np.array(grid.GetSize()) - 1) / steps + 1).astype(int).tolist(), sitk.sitkUInt8)
    lattices = grid, Grid.of(grid)._replace(spacing_mm=(steps * grid.GetSpacing()).tolist()).place(coarse)
    threads = max(min(os.process_cpu_count() or 1, len(every), _MOST_THREADS), 1)

    def share(first: int) -> list[np.ndarray]:
        doses = [np.zeros((len(densities), *one.GetSize()[::-1]), np.float32) for one in lattices]
        for number, view in list(enumerate(every))[first::threads]:
            parts = recalled(known if number < _KEPT_VIEWS else {}, number, partial(_spread_of, view))
            if parts:
                _add(view, parts, densities, lattices, doses, ray_mm)
        return doses

    with ThreadPoolExecutor(threads) as pool:
        primary, scatter = (np.sum(shares, axis=0) for shares in zip(*pool.map(share, range(threads)), strict=True))
    return [like(own, grid) + sitk.Resample(like(far, coarse), grid) for own, far in zip(primary, scatter, strict=True)]


def _without_empty_sides(density: sitk.Image) -> sitk.Image:
    if not (matter := sitk.GetArrayViewFromImage(density) > 0).any():
        return density
    return density[tuple(slice(max(int(first) - 1, 0), int(last) + 2) for first, last in index_ranges(matter)[::-1])]


def _spread_of(view: View) -> Sequence[Fluence]:
    fluence = view.fluence()
    return _spread(fluence, _quality(view.beam)) if fluence.units.any() else ()


def _quality(beam: Beam) -> float:
    return beam_quality(beam.energy_mv, unflattened=beam.unflattened)


def _add(
    view: View,
    parts: Sequence[Fluence],
    densities: list[sitk.Image],
    lattices: Sequence[sitk.Image],
    doses: list[np.ndarray],
    ray_mm: float,
) -> None:
    """Add a view's primary dose and its scatter, each on its own lattice and for each density."""
    to_patient, quality, sad_mm = view.to_patient(), _quality(view.beam), view.beam.source_axis_mm
    to_beam = np.linalg.inv(to_patient)
    y_mm, x_mm = (np.arange(mm[0] - ray_mm, mm[-1] + 2 * ray_mm, ray_mm) for mm in (parts[1].y_mm, parts[1].x_mm))
    ray_directions = np.stack(np.broadcast_arrays(x_mm, y_mm[:, None], -sad_mm), axis=-1) / sad_mm
    furthest_mm = sad_mm - applied(to_beam, corners_mm(lattices[1]))[:, 2].min()

    for number, density in enumerate(densities):
        step_mm, distances_mm = min(density.GetSpacing()), sad_mm - applied(to_beam, corners_mm(density))[:, 2]
        nearest_mm = max(distances_mm.min(), 0)
        fan = np.empty((len(y_mm), len(x_mm), max(int((furthest_mm - nearest_mm) / step_mm), 0) + 2), np.float32)
        to_index = np.linalg.solve(index_to_mm(density), to_patient)
        starts = applied(to_index, ray_directions * nearest_mm + [0, 0, sad_mm])
        steps, lengths = ray_directions @ to_index[:3, :3].T, np.linalg.norm(ray_directions, axis=-1)
        trace(sitk.GetArrayViewFromImage(density), starts, steps * step_mm, lengths * step_mm, fan)
        for part, weights, lattice, dose in zip(parts, _by_depth(quality), lattices, doses, strict=True):
            (x, y, z), pixel_mm = (to_beam @ index_to_mm(lattice))[:3], part.x_mm[1] - part.x_mm[0]
            relative, along = [0, 0, 0, 1] - z / sad_mm, ([0, 0, 0, sad_mm - nearest_mm] - z) / step_mm
            across = (y - part.y_mm[0] * relative) / pixel_mm, (x - part.x_mm[0] * relative) / pixel_mm
            to_rays = np.array([pixel_mm, part.y_mm[0] - y_mm[0], part.x_mm[0] - x_mm[0]], np.float32) / ray_mm
            deposit(dose[number], np.stack([*across, relative, along]), part.units, weights, fan, to_rays)


def _spread(fluence: Fluence, quality: float) -> tuple[Fluence, Fluence]:
    """The fluence under the primary kernel; and under scatter's three, on pixels twice as large."""
    wide = fluence.round_about(fluence.units > OPEN_SHARE * fluence.units.max(), MARGIN_MM)
    near = wide.round_about(wide.units > 0, PENUMBRA_MM, within=True)
    primary = _convolved(near.units, PIXEL_MM, 0, PencilKernel(quality).falls_per_mm(np.array(100.0))[:1].tolist())
    units = wide.units
    for axis in range(2):
        units = ndimage.convolve1d(units, [0.25, 0.5, 0.25], axis, mode="constant")
    scatter = _convolved(units[::2, ::2], 2 * PIXEL_MM, _PADDING_MM, SCATTER_FALLS_PER_MM)
    return near._replace(units=primary), Fluence(scatter, wide.y_mm[::2], wide.x_mm[::2])


def _convolved(units: np.ndarray, pixel_mm: float, padding_mm: float, falls: Sequence[float]) -> np.ndarray:
    """With a exp(-a r) / r for each of the `falls`, whose transform is known, and with the source's blur."""
    shape = [fft.next_fast_len(count + round(padding_mm / pixel_mm), real=True) for count in units.shape]
    rows, columns = fft.fftfreq(shape[0], pixel_mm), fft.rfftfreq(shape[1], pixel_mm)
    squared = ((2 * np.pi) ** 2 * (rows[:, None] ** 2 + columns**2)).astype(np.float32)
    spectrum = fft.rfft2(units, shape) * np.exp(-squared * SOURCE_BLUR_MM**2 / 2)
    parts = (fft.irfft2(spectrum * (fall / np.sqrt(fall**2 + squared)), shape) for fall in falls)
    return np.stack([part[: units.shape[0], : units.shape[1]] for part in parts]).clip(0)


@cache
def _by_depth(quality: float) -> list[np.ndarray]:
    """The Gy for each unit of `_spread`'s primary part and of its scatter, by mm of depth."""
    kernel, depths_mm = PencilKernel(quality), np.arange(float(_DEEPEST_MM))
    (primary, scatter), falls = kernel.weights(depths_mm), kernel.falls_per_mm(depths_mm)[1]
    shares = (np.interp(falls, SCATTER_FALLS_PER_MM, one) for one in np.eye(len(SCATTER_FALLS_PER_MM)))
    weights = np.column_stack([primary, *(scatter * share for share in shares)])
    side_mm = np.arange(0, _REFERENCE_FIELD_MM, PIXEL_MM)
    parts = _spread(Fluence(np.ones((len(side_mm),) * 2, np.float32), side_mm, side_mm), quality)
    on_axis = np.concatenate([part.units.max(axis=(1, 2)) for part in parts])
    weights *= _GY_PER_MONITOR_UNIT / (weights @ on_axis).max()
    return np.split(weights.T.astype(np.float32, order="C"), [1])
