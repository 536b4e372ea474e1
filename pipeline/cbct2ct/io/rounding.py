"""HU as whole numbers, which halves a file and the time to compress it."""

import numpy as np
import SimpleITK as sitk

from cbct2ct.images import like


def as_whole_numbers(image: sitk.Image) -> sitk.Image:
    """Rounded, in 16 bits wherever the values fit. Nothing is clipped."""
    values = np.rint(sitk.GetArrayViewFromImage(image))
    fits = np.iinfo(np.int16).min <= values.min() and values.max() <= np.iinfo(np.int16).max
    return like(values.astype(np.int16 if fits else np.int32), image)
