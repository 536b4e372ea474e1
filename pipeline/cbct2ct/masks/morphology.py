"""Binary morphology within each slice of a (z, y, x) stack, as whole-array shifts: far quicker than a kernel."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage
from scipy.optimize import isotonic_regression

Spacing = Sequence[float] | np.ndarray

_IN_PLANE = np.zeros((3, 3, 3), bool)
_IN_PLANE[1] = ndimage.generate_binary_structure(2, 1)
# An octagon is a square plus a diamond; this share of the radius as square brings it nearest to a disc.
_SQUARE_SHARE = np.sqrt(2) - 1


def dilate(mask: np.ndarray, radius_mm: float, spacing_mm: Spacing) -> np.ndarray:
    """Grow each slice by an octagon. `spacing_mm` is the stack's (z, y, x)."""
    rows, columns = (round(radius_mm / step_mm) for step_mm in spacing_mm[1:])
    diamond = round(min(rows, columns) * (1 - _SQUARE_SHARE))
    steps = [(1, 2)] * diamond + [(1,)] * (rows - diamond) + [(2,)] * (columns - diamond)
    for axes in steps:
        grown = mask.copy()
        for axis in axes:
            target, source = np.moveaxis(grown, axis, 0), np.moveaxis(mask, axis, 0)
            target[1:] |= source[:-1]
            target[:-1] |= source[1:]
        mask = grown
    return mask


def erode(mask: np.ndarray, radius_mm: float, spacing_mm: Spacing) -> np.ndarray:
    """Shrink each slice by an octagon. The array's border does not eat into the mask."""
    return ~dilate(~mask, radius_mm, spacing_mm)


def label_in_slices(mask: np.ndarray) -> tuple[np.ndarray, int]:
    return ndimage.label(mask, _IN_PLANE)


def voxels_per_label(labels: np.ndarray, count: int, where: np.ndarray) -> np.ndarray:
    """How many voxels of each label lie in `where`; 0 for the background."""
    voxels = np.bincount(labels[where], minlength=count + 1)
    voxels[0] = 0
    return voxels


def convex_hulls(mask: np.ndarray) -> np.ndarray:
    """The convex hull of each slice."""
    hulls = np.zeros(mask.shape, bool)
    columns = np.arange(mask.shape[2], dtype=np.int32)
    for plane, hull in zip(mask, hulls, strict=True):
        rows = np.flatnonzero(plane.any(axis=1))
        if rows.size:
            first = _convex_floor(rows, plane.argmax(axis=1)[rows])
            last = columns[-1] - _convex_floor(rows, plane[:, ::-1].argmax(axis=1)[rows])
            hull[rows[0] : rows[-1] + 1] = (columns >= first[:, None]) & (columns <= last[:, None])
    return hulls


def _convex_floor(rows: np.ndarray, edge: np.ndarray) -> np.ndarray:
    """The greatest convex function under `edge`, at every row. Its slopes are the isotonic fit to the edge's."""
    if rows.size == 1:
        return edge
    gaps = np.diff(rows)
    slopes = isotonic_regression(np.diff(edge) / gaps, weights=gaps).x
    return np.ceil(edge[0] + np.r_[0, np.cumsum(np.repeat(slopes, gaps))] - 1e-6).astype(np.int32)
