"""A dose at other points than its own voxels."""

import numpy as np
import SimpleITK as sitk

from cbct2ct.core.grids import applied, index_to_mm, is_tilted, like, to_axial, voxels_mm
from cbct2ct.core.interpolation import cubic_at


def dose_at(dose: sitk.Image, places_mm: np.ndarray, *, reach_mm: float = 15.0) -> np.ndarray:
    """A dose at (..., 3) points. Its faces stand for what lies within `reach_mm` of them; beyond that it is 0.

    It is interpolated cubically, since a DVH will interpolate again, and twice linearly would widen the penumbra.
    """
    indices = np.moveaxis(applied(np.linalg.inv(index_to_mm(dose)).astype(np.float32), places_mm), -1, 0)
    gy, reached = sitk.GetArrayViewFromImage(dose), np.ones(places_mm.shape[:-1], bool)
    for along, count, step_mm in zip(indices, gy.shape, dose.GetSpacing()[::-1], strict=True):
        reached &= np.abs(along - (count - 1) / 2) <= (count - 1) / 2 + reach_mm / step_mm
    return cubic_at(gy, indices).clip(0, gy.max()) * reached


def axial_dose(dose: sitk.Image) -> sitk.Image:
    """A dose on a grid along the patient's axes, as planning systems need it."""
    grid = to_axial(dose)
    return like(dose_at(dose, voxels_mm(grid), reach_mm=min(dose.GetSpacing()) / 2), grid) if is_tilted(dose) else grid
