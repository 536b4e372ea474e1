"""Cupping and dark bands from scatter, by projecting and reconstructing a coarse copy of a slice."""

from functools import cache

import numpy as np
from scipy import ndimage, sparse

CELLS, CELL_MM = 48, 10.0
AXIS_MM = ((np.arange(CELLS) - (CELLS - 1) / 2) * CELL_MM).astype(np.float32)
_ANGLES, _DETECTORS = 32, 72
_WATER_PER_MM = 0.02


@cache
def _operators() -> tuple[sparse.csr_array, sparse.csr_array, np.ndarray]:
    """Parallel-beam projection, back-projection, and the ramp filter between them."""
    angles = np.arange(_ANGLES)[:, None, None] * np.pi / _ANGLES
    position = (AXIS_MM * np.cos(angles) + AXIS_MM[:, None] * np.sin(angles)) / CELL_MM + (_DETECTORS - 1) / 2
    below, share = np.floor(position).astype(int), (position % 1).ravel()
    rays = (below + _DETECTORS * np.arange(_ANGLES)[:, None, None]).ravel()
    cells = np.tile(np.arange(CELLS**2), _ANGLES)
    weights, places = np.r_[1 - share, share].astype(np.float32), (np.r_[rays, rays + 1], np.r_[cells, cells])
    project = sparse.csr_array((weights, places), shape=(_ANGLES * _DETECTORS, CELLS**2))
    lag = np.abs(np.subtract.outer(np.arange(_DETECTORS), np.arange(_DETECTORS)))
    ramp = np.where(lag == 0, 0.25, -(lag % 2) / (np.pi * np.maximum(lag, 1)) ** 2) * np.pi / _ANGLES
    return project, project.T.tocsr(), ramp.astype(np.float32)


@cache
def _blur_matrix(sigma_mm: float) -> np.ndarray:
    return ndimage.gaussian_filter1d(np.eye(CELLS, dtype=np.float32), sigma_mm / CELL_MM, axis=0, mode="constant")


def blur(cells: np.ndarray, sigma_mm: float) -> np.ndarray:
    """Blur a coarse map with a Gaussian."""
    return _blur_matrix(sigma_mm) @ cells @ _blur_matrix(sigma_mm).T


def scatter_gain(attenuation: np.ndarray, scatter_to_primary: float) -> np.ndarray:
    """The relative error of each coarse cell, about a mean of zero in the body."""
    project, back_project, ramp = _operators()
    cell_depth = _WATER_PER_MM * CELL_MM
    depth = (project @ attenuation.ravel()).reshape(_ANGLES, _DETECTORS) * cell_depth
    # Scatter matters most behind the thickest parts, where few primary photons arrive.
    lost = np.log1p(scatter_to_primary * np.exp(0.6 * (depth - 0.9 * depth.max())))
    error = -(back_project @ ((lost - lost.min()) @ ramp).ravel()).reshape(CELLS, CELLS) / cell_depth
    body = (attenuation > 0.5).astype(np.float32)
    mean = (error * body).sum() / max(body.sum(), 1)
    return np.clip(blur((error - mean) * body, 10) / (blur(body, 10) + 0.05), -0.4, 0.4)


def enlarge(cells: np.ndarray, y_mm: np.ndarray, x_mm: np.ndarray) -> np.ndarray:
    """Interpolate a stack of coarse maps linearly at the given rows and columns.

    Not as a matrix product: that would wake the BLAS threads, which then take the cores from training.
    """
    for axis, mm in ((2, x_mm), (1, y_mm)):
        position = np.clip((mm - AXIS_MM[0]) / CELL_MM, 0, CELLS - 1.001)
        below, share = position.astype(int), position % 1
        slopes = np.diff(cells, axis=axis).take(below, axis)
        slopes *= share if axis == 2 else share[:, None]
        cells = cells.take(below, axis) + slopes
    return cells
