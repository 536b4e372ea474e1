"""Structural similarity (Wang et al. 2004) and its multi-scale form, with a uniform window, averaged in a mask.

Images are float32 and not negative. A score is NaN if the mask has no voxel with a whole window round it.
"""

import math
from collections import deque
from collections.abc import Iterator

import numpy as np

from cbct2ct.core.axial import index_ranges

WINDOW = 7
BORDER = WINDOW // 2
SCALE_WEIGHTS = (0.0448, 0.2856, 0.3001, 0.2363, 0.1333)
# The shortest axis that still holds one window at the coarsest scale.
_SHORTEST_AXIS = (WINDOW - 1) * 2 ** (len(SCALE_WEIGHTS) - 1) + 1


def ssim_2d(first: np.ndarray, second: np.ndarray, *, data_range: float) -> float:
    """The mean SSIM of a whole slice, less the border."""
    if min(first.shape) < WINDOW:
        return math.nan
    return float(_similarity(_plane_sums(first, second), WINDOW**2, data_range).mean(dtype=np.float64))


def ssim_3d(first: np.ndarray, second: np.ndarray, mask: np.ndarray, *, data_range: float) -> float:
    """The mean SSIM in the mask, with a cubic window."""
    return _mean_in_mask(first, second, mask, data_range, weight=None)


def ms_ssim_3d(first: np.ndarray, second: np.ndarray, mask: np.ndarray, *, data_range: float) -> float:
    """SynthRAD2025's MS-SSIM.

    It clips luminance, contrast and structure at 0 and gives all three one weight. Only structure can be negative,
    and with C3 = C2 / 2 their product is the SSIM map, so each scale is that map, clipped and raised to the weight.
    """
    missing = [max(_SHORTEST_AXIS - length, 0) for length in mask.shape]
    padding = [(count // 2, count - count // 2) for count in missing]
    first, second, mask = (np.pad(volume, padding, mode="edge") for volume in (first, second, mask))
    score = 1.0
    for scale, weight in enumerate(SCALE_WEIGHTS):
        if scale:
            first, second, mask = _halve(first), _halve(second), mask[::2, ::2, ::2]
        score *= _mean_in_mask(first, second, mask, data_range, weight=weight)
    return score


def _mean_in_mask(
    first: np.ndarray, second: np.ndarray, mask: np.ndarray, data_range: float, *, weight: float | None
) -> float:
    total, count = 0.0, 0
    for sums in _window_sums_in_mask(first, second, mask):
        values = _similarity(sums, WINDOW**3, data_range)
        if weight is not None:
            values = np.maximum(values, 0) ** weight
        total += float(values.sum(dtype=np.float64))
        count += values.size
    return total / count if count else math.nan


def _window_sums_in_mask(first: np.ndarray, second: np.ndarray, mask: np.ndarray) -> Iterator[np.ndarray]:
    """Slice by slice, and only within the mask's bounding box, so that the work stays in the processor's cache."""
    centres = mask[(slice(BORDER, -BORDER),) * 3]
    if not centres.any():
        return
    ranges = index_ranges(centres)
    centres = centres[tuple(slice(low, high + 1) for low, high in ranges)]
    box = tuple(slice(low, high + WINDOW) for low, high in ranges)
    planes: deque[np.ndarray] = deque(maxlen=WINDOW)
    for index, pair in enumerate(zip(first[box], second[box], strict=True)):
        planes.append(_plane_sums(*pair))
        if len(planes) == WINDOW:
            sums = planes.popleft()
            for plane in planes:
                sums += plane
            yield sums.reshape(len(sums), -1).compress(centres[index - WINDOW + 1].ravel(), axis=1)


def _plane_sums(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Sums, in each whole 7x7 window, of the pair's sum, its difference and their squares."""
    total, difference = first + second, first - second
    sums = np.stack([total, difference, total * total, difference * difference])
    for _ in range(2):
        twos = sums[:, :-1] + sums[:, 1:]
        sevens = twos[:, :-5] + twos[:, 2:-3]
        sevens += twos[:, 4:-1]
        sevens += sums[:, 6:]
        sums = sevens.swapaxes(1, 2)
    return sums


def _similarity(sums: np.ndarray, count: int, data_range: float) -> np.ndarray:
    """SSIM from the pair's sum and difference: four filters in place of five, and no cancellation in float32."""
    squared_means = np.square(sums[:2] / count)
    variances = (sums[2:] / count - squared_means) * (count / (count - 1))
    luminance = 1 - 2 * squared_means[1] / (squared_means[0] + squared_means[1] + 2 * (0.01 * data_range) ** 2)
    contrast_structure = 1 - 2 * variances[1] / (variances[0] + variances[1] + 2 * (0.03 * data_range) ** 2)
    return luminance * contrast_structure


def _halve(volume: np.ndarray) -> np.ndarray:
    """Every second voxel of a "same" convolution with a 2x2x2 mean, which reads zeros before each axis."""
    for axis in range(3):
        volume = volume.swapaxes(0, axis)
        halved = volume[::2].copy(order="K")
        halved[1:] += volume[1:-1:2]
        volume = halved.swapaxes(0, axis)
    return volume / 8
