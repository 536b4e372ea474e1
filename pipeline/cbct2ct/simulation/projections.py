"""Line integrals through axial slices, and their filtered back-projection, as parallel rays a pixel apart.

Slices are (z, y, x), and sinograms (z, view, ray). The middle ray passes through the `axis`, which is a (row, column).
At an angle of 0 the rays run along y, and are counted along x. Lengths are in pixels.
"""

from collections.abc import Iterator

import numpy as np
from numba import njit
from scipy import fft

Axis = tuple[float, float]


def project(
    slices: np.ndarray, axis: Axis, angles: np.ndarray, sinogram: np.ndarray, weights: np.ndarray | None = None
) -> np.ndarray:
    """Add the line integrals at `angles`, each view's times its weight, to `sinogram`."""
    weights = np.ones(len(angles)) if weights is None else weights
    for order, views, along, across in _steep_and_flat(angles):
        if len(views := views[weights[views] != 0]):
            turned = np.pad(slices.transpose(order).astype(np.float32, copy=False), ((0, 0), (0, 0), (1, 1)))
            row, column = axis[order[1] - 1], axis[order[2] - 1] + 1
            turned = np.ascontiguousarray(turned)
            _add_rows(turned, _spans(turned != 0), float(row), float(column), views, along, across, weights, sinogram)
    return sinogram


def reconstruct(
    sinogram: np.ndarray, axis: Axis, angles: np.ndarray, where: np.ndarray, *, cut_off: float
) -> np.ndarray:
    """The slices, in the mask `where`, from views that share half a turn evenly.

    The filter's Hann window ends at `cut_off` times the rays' Nyquist frequency.
    """
    rays = sinogram.shape[2]
    size = fft.next_fast_len(2 * rays, real=True)
    lag = np.minimum(np.arange(size), size - np.arange(size))
    ramp = fft.rfft(np.where(lag == 0, 0.25, -(lag % 2) / (np.pi * np.maximum(lag, 1)) ** 2)).real
    window = np.cos(np.pi / 2 * np.minimum(np.linspace(0, 1 / cut_off, len(ramp)), 1)) ** 2
    window /= np.sinc(np.linspace(0, 0.5, len(ramp))) ** 2  # Makes up for one of the two interpolations.
    spectrum = fft.rfft(sinogram, size)
    spectrum *= (ramp * window * np.pi / len(angles)).astype(np.float32)
    filtered = np.ascontiguousarray(fft.irfft(spectrum, size)[..., :rays])
    slices = np.zeros((len(sinogram), *where.shape), np.float32)
    for order, views, along, across in _steep_and_flat(angles):
        part, spans = np.zeros(slices.transpose(order).shape, np.float32), _spans(where[None].transpose(order))[0]
        row, column = axis[order[1] - 1], axis[order[2] - 1]
        _spread_rows(part, spans, float(row), float(column), views, along, across, filtered)
        slices += part.transpose(order)
    return slices * where


def _steep_and_flat(angles: np.ndarray) -> Iterator[tuple[tuple[int, int, int], np.ndarray, np.ndarray, np.ndarray]]:
    """A view is a sum of shifted rows, or else of shifted columns. The processor adds whole rows quickly."""
    cosines, sines = np.cos(angles), np.sin(angles)
    is_steep = np.abs(cosines) >= np.abs(sines)
    yield (0, 1, 2), np.flatnonzero(is_steep), cosines, sines
    yield (0, 2, 1), np.flatnonzero(~is_steep), sines, cosines


def _spans(filled: np.ndarray) -> np.ndarray:
    """The start and the stop of what is filled in each row."""
    stop = (filled.shape[-1] - filled[..., ::-1].argmax(-1)) * filled.any(-1)
    return np.stack([filled.argmax(-1), stop], axis=-1)


@njit(cache=True, nogil=True, fastmath=True)
def _add_rows(
    slices: np.ndarray,
    spans: np.ndarray,
    row: float,
    column: float,
    views: np.ndarray,
    along: np.ndarray,
    across: np.ndarray,
    weights: np.ndarray,
    sinogram: np.ndarray,
) -> None:
    depth, height, width = slices.shape
    line, middle = np.empty(height + width + 3, np.float32), sinogram.shape[2] // 2
    for z in range(depth):
        for view in views:
            slope = across[view] / along[view]
            lowest = min(0.0, slope * (height - 1))
            line[:] = 0
            for y in range(height):
                start, stop = spans[z, y]
                if stop:
                    shift = max(slope * y - lowest, 0.0)
                    share = np.float32(shift - int(shift))
                    target, here, before = line[int(shift) + start :], slices[z, y, start:], slices[z, y, start - 1 :]
                    for x in range(stop - start + 1):
                        target[x] += here[x] + share * (before[x] - here[x])
            centre, step, scale = column + slope * row - lowest, 1 / along[view], weights[view] / abs(along[view])
            ends = middle - centre / step, middle + (len(line) - 2 - centre) / step
            for ray in range(max(int(min(ends)) + 1, 0), min(int(np.ceil(max(ends))), sinogram.shape[2])):
                place = centre + (ray - middle) * step
                below = int(place)
                sinogram[z, view, ray] += scale * (line[below] + (place - below) * (line[below + 1] - line[below]))


@njit(cache=True, nogil=True, fastmath=True)
def _spread_rows(
    slices: np.ndarray,
    spans: np.ndarray,
    row: float,
    column: float,
    views: np.ndarray,
    along: np.ndarray,
    across: np.ndarray,
    sinogram: np.ndarray,
) -> None:
    depth, height, width = slices.shape
    line, rays = np.empty(height + width + 3, np.float32), sinogram.shape[2]
    for z in range(depth):
        for view in views:
            slope, values = across[view] / along[view], sinogram[z, view]
            lowest = min(0.0, slope * (height - 1))
            centre = column + slope * row - lowest
            for index in range(len(line)):
                place = min(max(rays // 2 + (index - centre) * along[view], 0.0), rays - 1.001)
                below = int(place)
                line[index] = values[below] + (place - below) * (values[below + 1] - values[below])
            for y in range(height):
                start, stop = spans[y]
                shift = max(slope * y - lowest, 0.0)
                share = np.float32(shift - int(shift))
                target, here, after = slices[z, y, start:], line[int(shift) + start :], line[int(shift) + start + 1 :]
                for x in range(stop - start):
                    target[x] += here[x] + share * (after[x] - here[x])
