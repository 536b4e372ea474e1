"""Closed planar contours, as a mask on any grid."""

from collections.abc import Iterator, Sequence

import numpy as np
import SimpleITK as sitk

from cbct2ct.core.grids import like
from cbct2ct.core.radiotherapy import PLANE_TOLERANCE_MM, area_vectors
from cbct2ct.errors import InputError

# A gap this many times the usual one parts two pieces of a structure, unless the slices there are just thicker.
BREAK_RATIO = 1.5
# Slabs undercount a rounded end. Gregory's rule mends that: the end slab gives this share of a gap to its neighbour.
END_CORRECTION = 1 / 12
# Settles a voxel centre that lies exactly on a border, the same way whatever the rounding.
TIE_MM = 1e-4


def rasterise(contours_mm: Sequence[np.ndarray], grid: sitk.Image, *, slice_mm: float | None = None) -> sitk.Image:
    """1 at the voxel centres of `grid` that the contours enclose. Each contour is (points, 3) in LPS.

    A plane's contours reach half-way to the next plane, and as far past the last one. Within a plane the even-odd rule
    holds, so nested and keyhole contours make rings. `slice_mm`, of the scan that they were drawn on, keeps
    lone planes thin; without it a single plane is one slice of the grid thick.
    """
    steps_mm = (np.reshape(grid.GetDirection(), (3, 3)) * grid.GetSpacing())[:, ::-1]
    voxels = np.zeros(grid.GetSize()[::-1], bool)
    contours = [np.asarray(contour, float) - grid.GetOrigin() - TIE_MM for contour in contours_mm]
    normal = _normal(contours)
    if normal is not None:
        # Work in slices of the grid that lie most nearly in the contours' planes.
        order = np.argsort(-np.abs(normal @ steps_mm) / grid.GetSpacing()[::-1], kind="stable")
        order[1:].sort()
        _draw(contours, normal, steps_mm[:, order], voxels.transpose(order), slice_mm)
    return like(voxels.view(np.uint8), grid)


def _normal(contours: list[np.ndarray]) -> np.ndarray | None:
    """Of the planes; None if the contours enclose nothing."""
    areas = area_vectors(contours)
    if not areas.any():
        return None
    largest = areas[np.linalg.norm(areas, axis=1).argmax()]
    normal = np.sign(areas @ largest) @ areas
    normal *= np.sign(normal[np.abs(normal).argmax()]) / np.linalg.norm(normal)
    if any(np.ptp(contour @ normal) > 2 * PLANE_TOLERANCE_MM for contour in contours):
        raise InputError("A structure's contours do not lie in parallel planes. Export it on the scan's own slices.")
    return normal


def _draw(
    contours: list[np.ndarray], normal: np.ndarray, steps_mm: np.ndarray, voxels: np.ndarray, slice_mm: float | None
) -> None:
    to_index = np.linalg.inv(steps_mm)
    rise_mm, across = normal @ steps_mm, to_index @ normal
    rows, columns = np.ogrid[: voxels.shape[1], : voxels.shape[2]]
    tilt_mm = rows * rise_mm[1] + columns * rise_mm[2]
    slices_mm = np.arange(len(voxels)) * rise_mm[0]
    lowest_mm, highest_mm = slices_mm + tilt_mm.min(), slices_mm + tilt_mm.max()
    slabs = _slabs(contours, normal, lone_mm=slice_mm or abs(rise_mm[0]), most_mm=slice_mm or np.inf)
    for plane, low_mm, high_mm in slabs:
        starts = np.concatenate(plane) @ to_index.T
        stops = np.concatenate([np.roll(contour, -1, axis=0) for contour in plane]) @ to_index.T
        inside = None
        for index in np.flatnonzero((highest_mm >= low_mm) & (lowest_mm < high_mm)):
            if inside is None or np.abs(across[1:]).max() > 1e-9:
                # The contours' shadow on this slice, cast along their normal.
                shadow = [(ends + (index - ends[:, :1]) * across / across[0])[:, 1:] for ends in (starts, stops)]
                inside = _fill(shadow[0], shadow[1], voxels.shape[1:])
            if lowest_mm[index] < low_mm or highest_mm[index] >= high_mm:
                in_slab = (tilt_mm >= low_mm - slices_mm[index]) & (tilt_mm < high_mm - slices_mm[index])
                voxels[index] |= inside & in_slab
            else:
                voxels[index] |= inside


def _slabs(
    contours: list[np.ndarray], normal: np.ndarray, *, lone_mm: float, most_mm: float
) -> Iterator[tuple[list[np.ndarray], float, float]]:
    """Each plane's contours, and the heights between which they hold. A lone plane is `lone_mm` thick."""
    heights_mm = np.array([(contour @ normal).mean() for contour in contours])
    order = np.argsort(heights_mm)
    planes = np.split(order, np.flatnonzero(np.diff(heights_mm[order]) > PLANE_TOLERANCE_MM) + 1)
    levels_mm = np.array([heights_mm[plane].mean() for plane in planes])
    gaps_mm = np.diff(levels_mm)
    usual_mm = min(np.quantile(gaps_mm, 0.5, method="lower"), most_mm) if gaps_mm.size else lone_mm
    like_next = np.abs(np.diff(gaps_mm)) < PLANE_TOLERANCE_MM
    joined = (gaps_mm < BREAK_RATIO * usual_mm) | np.r_[like_next, False] | np.r_[False, like_next]
    middles_mm = levels_mm[:-1] + gaps_mm / 2
    if len(gaps_mm) > 2:
        middles_mm[[0, -1]] += gaps_mm[[0, -1]] * [-END_CORRECTION, END_CORRECTION]
    lows_mm = np.r_[levels_mm[0] - usual_mm / 2, np.where(joined, middles_mm, levels_mm[1:] - usual_mm / 2)]
    highs_mm = np.r_[np.where(joined, middles_mm, levels_mm[:-1] + usual_mm / 2), levels_mm[-1] + usual_mm / 2]
    for plane, low_mm, high_mm in zip(planes, lows_mm, highs_mm, strict=True):
        yield [contours[index] for index in plane], low_mm, high_mm


def _fill(starts: np.ndarray, stops: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Even-odd fill of edges in (row, column): where an edge crosses a row, it flips all that lies to its right."""
    first, last = np.ceil(np.sort([starts[:, 0], stops[:, 0]], axis=0)).clip(0, shape[0]).astype(int)
    counts = last - first
    edges = np.repeat(np.arange(len(counts)), counts)
    rows = np.arange(len(edges)) - np.repeat(np.cumsum(counts) - counts - first, counts)
    start, run = starts[edges], (stops - starts)[edges]
    columns = np.ceil(start[:, 1] + (rows - start[:, 0]) * run[:, 1] / run[:, 0]).clip(0, shape[1]).astype(int)
    # Every row is crossed an even number of times, so the flat image is runs of 0 and 1 by turns.
    lengths = np.diff(np.r_[0, np.sort(rows * shape[1] + columns), shape[0] * shape[1]])
    return (np.arange(len(lengths)) % 2 == 1).repeat(lengths).reshape(shape)
