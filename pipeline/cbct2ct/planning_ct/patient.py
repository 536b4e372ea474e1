"""The patient alone: the body with what lies on its skin, and without the couch."""

import numpy as np
import SimpleITK as sitk

from cbct2ct.core.axial import AxialStack
from cbct2ct.core.grids import as_float, axial_axis
from cbct2ct.core.morphology import dilate
from cbct2ct.core.units import AIR_HU
from cbct2ct.masks.air_level import air_offset_hu
from cbct2ct.masks.body import body_mask
from cbct2ct.masks.field_of_view import field_of_view

SHELL_REACH_MM, SKIN_BLUR_MM = 10.0, 2.0
# The patient sinks this far into the couch, or is joined to this much of its top.
COUCH_TOP_MM = 8.0
COUCH_DEPTH_MM, COUCH_ABOVE_HU = 60.0, -700.0


def with_surroundings(image: sitk.Image, body: sitk.Image) -> sitk.Image:
    """`body`, widened to hold an immobilisation shell, but not downwards into the couch."""
    stack = AxialStack.of(image)
    inside, spacing_mm = stack.read(body) > 0, stack.spacing_mm
    rows = inside.max(axis=2)
    rows = rows[rows.any(axis=1)]
    if not len(rows):
        return body
    front = int(np.percentile(rows.argmax(axis=1), 10))
    back = rows.shape[1] - int(np.percentile(rows[:, ::-1].argmax(axis=1), 10))
    top, depth = (round(mm / spacing_mm[1]) for mm in (COUCH_TOP_MM, COUCH_DEPTH_MM))
    dense = ((stack.values[::4] > COUCH_ABOVE_HU) & ~inside[::4]).sum(axis=(0, 2))
    lies_prone = dense[max(front - depth, 0) : front].sum() > 2 * dense[back : back + depth].sum()
    near = dilate(inside, SHELL_REACH_MM, spacing_mm)
    near[:, slice(front + top) if lies_prone else slice(max(back - top, 0), None)] = False
    return stack.to_mask(near | dilate(inside, SKIN_BLUR_MM, spacing_mm))


def patient_alone(ct: sitk.Image, fov_mask: sitk.Image | None = None) -> sitk.Image:
    """The CT in float32, with air for its couch and NaN in its blank slices. `fov_mask` is its field of view."""
    fov_mask, ct = field_of_view(ct) if fov_mask is None else fov_mask, as_float(ct)
    if offset_hu := air_offset_hu(ct, fov_mask):
        ct = ct + offset_hu
    couch_and_air = (with_surroundings(ct, body_mask(ct, fov_mask)) & fov_mask) == 0
    patient, axis = sitk.Maximum(ct, AIR_HU), axial_axis(ct)
    patient[couch_and_air] = AIR_HU
    for blank in np.flatnonzero(np.moveaxis(sitk.GetArrayViewFromImage(fov_mask), axis, 0).max(axis=(1, 2)) == 0):
        patient[tuple(int(blank) if index == axis else slice(None) for index in (2, 1, 0))] = np.nan
    return patient
