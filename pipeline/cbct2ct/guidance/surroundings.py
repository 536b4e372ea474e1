"""The body with what lies on its skin."""

import numpy as np
import SimpleITK as sitk

from cbct2ct.masks.axial import AxialStack
from cbct2ct.masks.morphology import dilate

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
