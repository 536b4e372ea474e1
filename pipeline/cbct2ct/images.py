"""Arrays as images."""

import numpy as np
import SimpleITK as sitk


def like(values: np.ndarray, grid: sitk.Image) -> sitk.Image:
    """The (z, y, x) `values`, at the places of the voxels of `grid`."""
    image = sitk.GetImageFromArray(values)
    image.CopyInformation(grid)
    return image
