"""The purely axial grid that planning systems require."""

import itertools
import logging

import numpy as np
import SimpleITK as sitk

from cbct2ct.images import orientation, steps_mm
from cbct2ct.units import AIR_HU

logger = logging.getLogger(__name__)

# A tilt that moves no voxel farther than this is rounding in the header, not a rotation.
_NEGLIGIBLE_MM = 0.002


def to_axial(image: sitk.Image) -> sitk.Image:
    """The same anatomy at the same coordinates, on a right-handed grid whose axes are the patient's.

    Axial slices keep their rows and columns, since planning systems check them against the patient position.
    """
    code = orientation(image)
    if code[2] not in "SI":
        image = sitk.DICOMOrient(image, code := "LPS")
    axes = np.array([[(letter == plus) - (letter == minus) for letter in code] for plus, minus in ("LR", "PA", "SI")])
    if np.linalg.det(axes) < 0:
        image, axes = image[:, :, ::-1], axes * [1, 1, -1]

    spacing_mm, half = np.array(image.GetSpacing()), (np.array(image.GetSize()) - 1) / 2
    corners = np.array(list(itertools.product((-1, 1), repeat=3))) * half
    corners_mm = corners @ steps_mm(image).T @ axes
    margin = np.maximum(np.round(np.abs(corners_mm).max(axis=0) / spacing_mm - half), 0)
    centre_mm = image.TransformContinuousIndexToPhysicalPoint(half.tolist())
    origin_mm = (centre_mm - axes @ ((half + margin) * spacing_mm)).tolist()
    direction = axes.ravel().astype(float).tolist()
    if np.abs(corners_mm - corners * spacing_mm).max() <= _NEGLIGIBLE_MM:
        axial = sitk.Image(image)
        if axial.GetDirection() != tuple(direction):
            axial.SetDirection(direction)
        return axial
    logger.info("The scan's grid is rotated, so its DICOM series is resampled to a purely axial one.")
    size = (2 * (half + margin) + 1).astype(int).tolist()
    return sitk.Resample(
        image,
        size,
        sitk.Transform(),
        sitk.sitkLinear,
        origin_mm,
        image.GetSpacing(),
        direction,
        AIR_HU,
        sitk.sitkFloat32,
    )
