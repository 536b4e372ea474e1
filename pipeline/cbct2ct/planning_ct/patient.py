"""The patient alone: the body with what lies on its skin, and without the couch."""

import numpy as np
import SimpleITK as sitk

from cbct2ct.core.grids import as_float, axial_axis
from cbct2ct.core.units import AIR_HU
from cbct2ct.masks.air_level import air_offset_hu
from cbct2ct.masks.body import body_mask
from cbct2ct.masks.field_of_view import field_of_view
from cbct2ct.masks.surroundings import with_bolus, with_surroundings


def patient_alone(ct: sitk.Image, fov_mask: sitk.Image | None = None) -> sitk.Image:
    """The CT in float32, with air for its couch and NaN in its blank slices. `fov_mask` is its field of view."""
    fov_mask, ct = field_of_view(ct) if fov_mask is None else fov_mask, as_float(ct)
    if offset_hu := air_offset_hu(ct, fov_mask):
        ct = ct + offset_hu
    couch_and_air = (with_surroundings(ct, with_bolus(ct, body_mask(ct, fov_mask))) & fov_mask) == 0
    patient, axis = sitk.Maximum(ct, AIR_HU), axial_axis(ct)
    patient[couch_and_air] = AIR_HU
    for blank in np.flatnonzero(np.moveaxis(sitk.GetArrayViewFromImage(fov_mask), axis, 0).max(axis=(1, 2)) == 0):
        patient[tuple(int(blank) if index == axis else slice(None) for index in (2, 1, 0))] = np.nan
    return patient
