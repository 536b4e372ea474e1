"""HU as whole numbers, which halves a file and the time to compress it."""

import numpy as np
import SimpleITK as sitk

from cbct2ct.images import Grid


def as_whole_numbers(image: sitk.Image) -> sitk.Image:
    """Rounded, in 16 bits wherever the values fit. Nothing is clipped."""
    values = sitk.GetArrayViewFromImage(image)
    fits = np.iinfo(np.int16).min <= np.rint(values.min()) and np.rint(values.max()) <= np.iinfo(np.int16).max
    rounded, voxels = Grid.of(image).allocate(sitk.sitkInt16 if fits else sitk.sitkInt32)
    np.rint(values, out=voxels, casting="unsafe")
    return rounded
