"""Whether two images are copies of one scan. Anatomy can repeat, but noise cannot."""

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from cbct2ct.core.grids import oriented
from cbct2ct.core.units import AIR_HU
from cbct2ct.metrics.conventions import TISSUES_HU

_MOST_SLICES, _LEAST_VOXELS = 16, 500


def shared_noise(first: sitk.Image, second: sitk.Image, first_to_second: sitk.Transform) -> float:
    """The correlation of the finest detail, in the flatter half of the soft tissue that both show. 0 if there is none.

    It is taken from how often the detail has the same sign, so that a few edges cannot outweigh the rest.
    """
    first = oriented(first, "LPS")
    first = first[:, :, :: -(-first.GetDepth() // _MOST_SLICES)]
    second = sitk.Resample(second, first, first_to_second, sitk.sitkLinear, AIR_HU, sitk.sitkFloat32)
    pair = np.array([sitk.GetArrayViewFromImage(image) for image in (first, second)], np.float32)
    smooth, (low, high) = ndimage.uniform_filter(pair, 3, axes=(2, 3)), TISSUES_HU["soft_tissue"]
    soft = ndimage.minimum_filter(((smooth > low) & (smooth < high)).all(axis=0), 5, axes=(1, 2))
    if np.count_nonzero(soft) < _LEAST_VOXELS:
        return 0.0
    unevenness = ndimage.morphological_gradient(smooth.sum(axis=0), (1, 5, 5))
    signs = np.sign(np.round(pair - smooth, 2))[:, soft & (unevenness <= np.median(unevenness[soft]))]
    return float(-np.cos(np.pi * np.mean(signs[0] == signs[1])))
