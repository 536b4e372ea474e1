"""Binary morphology within each slice of a (z, y, x) stack, as whole-array shifts: far quicker than a kernel."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.optimize import isotonic_regression
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

Spacing = Sequence[float] | np.ndarray

# An octagon is a square plus a diamond; this share of the radius as square brings it nearest to a disc.
_SQUARE_SHARE = np.sqrt(2) - 1


def dilate(mask: np.ndarray, radius_mm: float, spacing_mm: Spacing) -> np.ndarray:
    """Grow each slice by an octagon. `spacing_mm` is the stack's (z, y, x)."""
    rows, columns = (round(radius_mm / step_mm) for step_mm in spacing_mm[1:])
    diamond = round(min(rows, columns) * (1 - _SQUARE_SHARE))
    steps = [(1, 2)] * diamond + [(1,)] * (rows - diamond) + [(2,)] * (columns - diamond)
    # Eight slices share each byte, and move together.
    packed = np.zeros((-(-len(mask) // 8), *mask.shape[1:]), np.uint8)
    for bit in range(8):
        packed[: len(mask[bit::8])] |= mask[bit::8].view(np.uint8) * np.uint8(1 << bit)
    for axes in steps:
        before = packed.copy()
        for axis in axes:
            target, source = np.moveaxis(packed, axis, 0), np.moveaxis(before, axis, 0)
            target[1:] |= source[:-1]
            target[:-1] |= source[1:]
    grown = np.empty(mask.shape, bool)
    for bit in range(8):
        np.not_equal(packed[: len(mask[bit::8])] & np.uint8(1 << bit), 0, out=grown[bit::8])
    return grown


def erode(mask: np.ndarray, radius_mm: float, spacing_mm: Spacing, *, border: bool = True) -> np.ndarray:
    """Shrink each slice by an octagon. `border` is what lies beyond the array."""
    if border:
        return ~dilate(~mask, radius_mm, spacing_mm)
    return erode(np.pad(mask, ((0, 0), (1, 1), (1, 1))), radius_mm, spacing_mm)[:, 1:-1, 1:-1]


def opened(mask: np.ndarray, radius_mm: float, spacing_mm: Spacing) -> np.ndarray:
    """Erode each slice, then dilate it: this takes off what is thin."""
    return dilate(erode(mask, radius_mm, spacing_mm), radius_mm, spacing_mm)


def grown_in_3d[Mask: Any](mask: Mask) -> Mask:
    """Grow a mask by one voxel in every direction, across slices too. It takes a torch tensor as well."""
    for axis in range(3):
        earlier, later = ((slice(None),) * axis + (part,) for part in (slice(-1), slice(1, None)))
        before, mask = mask, mask | mask
        mask[later] |= before[earlier]
        mask[earlier] |= before[later]
    return mask


class Regions:
    """The connected regions of each slice, held as runs along the rows, so that work grows with their outlines."""

    def __init__(self, mask: np.ndarray) -> None:
        # A blank column and row keep runs and slices apart once the stack is flat.
        self._padded_shape = (len(mask), mask.shape[1] + 1, mask.shape[2] + 1)
        self._edges = self._run_edges(mask)
        starts, stops = self._edges[::2], self._edges[1::2]
        row = self._padded_shape[2]
        first_below = np.searchsorted(stops, starts + row, side="right")
        links = np.searchsorted(starts, stops + row) - first_below
        offsets = np.r_[0, np.cumsum(links)]
        below = np.arange(offsets[-1]) + np.repeat(first_below - offsets[:-1], links)
        graph = csr_array((np.ones(len(below)), below, offsets), shape=(len(starts),) * 2)
        self._count, self._region_of_run = connected_components(graph, directed=False)

    def share(self, where: np.ndarray) -> np.ndarray:
        """For each region, the share of its voxels that lie in `where`."""
        edges = self._run_edges(where)
        if not edges.size:
            return np.zeros(self._count)
        marked_at_edges = np.r_[0, np.cumsum(np.diff(edges) * (np.arange(1, len(edges)) % 2))]
        marked_before = np.interp(self._edges, edges, marked_at_edges)
        by_run = np.diff(marked_before)[::2], np.diff(self._edges)[::2]
        marked, size = (np.bincount(self._region_of_run, counts, self._count) for counts in by_run)
        return marked / size

    def lengths_mm(self, spacing_mm: Spacing) -> np.ndarray:
        """For each region, the diagonal of its box."""
        owners, extents_mm = self._region_of_run.repeat(2), []
        for index, step_mm in zip(np.unravel_index(self._edges, self._padded_shape)[1:], spacing_mm[1:], strict=True):
            low, high = np.full(self._count, max(self._padded_shape)), np.zeros(self._count, int)
            np.minimum.at(low, owners, index)
            np.maximum.at(high, owners, index)
            extents_mm.append((high - low) * step_mm)
        return np.hypot(*extents_mm)

    def select(self, chosen: np.ndarray) -> np.ndarray:
        """The mask of the regions for which `chosen` is true."""
        values = np.zeros(len(self._edges) + 1, bool)
        values[1::2] = chosen[self._region_of_run]
        flat = values.repeat(np.diff(np.r_[0, self._edges, np.prod(self._padded_shape)]))
        return flat.reshape(self._padded_shape)[:, :-1, :-1]

    def _run_edges(self, mask: np.ndarray) -> np.ndarray:
        """Where runs start and stop, by turns, in the flat padded stack."""
        flat = np.zeros(np.prod(self._padded_shape) + 1, bool)
        flat[1:].reshape(self._padded_shape)[:, :-1, :-1] = mask
        return np.flatnonzero(flat[1:] != flat[:-1])


def with_holes(mask: np.ndarray) -> np.ndarray:
    """`mask`, with all that it encloses in each slice."""
    gaps, border = Regions(~mask), np.ones_like(mask)
    border[:, 1:-1, 1:-1] = False
    return mask | gaps.select(gaps.share(border) == 0)


def convex_hulls(mask: np.ndarray) -> np.ndarray:
    """The convex hull of each slice."""
    columns, filled = np.arange(mask.shape[2], dtype=np.int32), mask.any(axis=2)
    left, right = (_convex_floors(side.argmax(axis=2), filled, len(columns)) for side in (mask, mask[..., ::-1]))
    return (columns >= left[..., None]) & (columns[::-1] >= right[..., None])


def _convex_floors(edges: np.ndarray, filled: np.ndarray, beyond: int) -> np.ndarray:
    """For each slice, the greatest convex function under the edge of its `filled` rows, and `beyond` past them."""
    floors = np.full(edges.shape, beyond, np.int32)
    for edge, rows, floor in zip(edges, map(np.flatnonzero, filled), floors, strict=True):
        if rows.size:
            gaps = np.diff(rows)  # The floor's slopes are the isotonic fit to the edge's.
            slopes = isotonic_regression(np.diff(edge[rows]) / gaps, weights=gaps).x if gaps.size else gaps
            floor[rows[0] : rows[-1] + 1] = np.ceil(edge[rows[0]] + np.r_[0, np.cumsum(slopes.repeat(gaps))] - 1e-6)
    return floors
