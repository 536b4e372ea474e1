"""A planning CT's patient alone."""

import numpy as np
import SimpleITK as sitk

from cbct2ct.guidance.surroundings import with_surroundings
from cbct2ct.images import Grid, as_float, axial_axis
from cbct2ct.masks.air_level import air_offset_hu
from cbct2ct.masks.body import body_mask
from cbct2ct.masks.field_of_view import field_of_view
from cbct2ct.units import AIR_HU


def patient_alone(ct: sitk.Image, field: sitk.Image | None = None) -> sitk.Image:
    """The CT in float32, with air for its couch and NaN in its blank slices. `field` is its field of view."""
    field, ct = field_of_view(ct) if field is None else field, as_float(ct)
    if offset_hu := air_offset_hu(ct, field):
        ct = ct + offset_hu
    kept = with_surroundings(ct, body_mask(ct, field)) & field
    patient, values = Grid.of(ct).allocate()
    values.fill(AIR_HU)
    np.maximum(sitk.GetArrayViewFromImage(ct), AIR_HU, out=values, where=sitk.GetArrayViewFromImage(kept).view(bool))
    axis = axial_axis(ct)
    np.moveaxis(values, axis, 0)[np.moveaxis(sitk.GetArrayViewFromImage(field), axis, 0).max(axis=(1, 2)) == 0] = np.nan
    return patient
