"""The patient alone: the body with what lies on its skin, and without the couch."""

import numpy as np
import SimpleITK as sitk

from cbct2ct.core.grids import as_float, axial_axis, like
from cbct2ct.core.units import AIR_HU
from cbct2ct.masks.air_level import air_offset_hu
from cbct2ct.masks.body import body_mask
from cbct2ct.masks.field_of_view import field_of_view
from cbct2ct.masks.surroundings import with_bolus, with_surroundings


def patient_alone(ct: sitk.Image, fov_mask: sitk.Image | None = None, *, compact: bool = False) -> sitk.Image:
    """The CT in float32, with air for its couch and NaN in its blank slices. `fov_mask` is its field of view.

    If it is to be `compact`, it has 16-bit integers wherever those lose nothing.
    """
    fov_mask, ct = field_of_view(ct) if fov_mask is None else fov_mask, as_float(ct)
    if offset_hu := air_offset_hu(ct, fov_mask):
        ct = ct + offset_hu
    kept, axis = with_surroundings(ct, with_bolus(ct, body_mask(ct, fov_mask))), axial_axis(ct)
    patient = np.empty(ct.GetSize()[::-1], np.int16 if compact else np.float32)
    stacks = (np.moveaxis(np.asarray(one), axis, 0) for one in (ct, kept, fov_mask))
    for index, (hu, is_kept, in_fov) in enumerate(zip(*stacks, strict=True)):
        hu = np.where(is_kept & in_fov, np.maximum(hu, AIR_HU), np.float32(AIR_HU if in_fov.any() else np.nan))
        if patient.dtype == np.int16 and not np.array_equal(hu, np.rint(hu).clip(max=np.iinfo(np.int16).max)):
            patient = patient.astype(np.float32)
        np.moveaxis(patient, axis, 0)[index] = hu
    return like(patient, ct)
