"""Rigid registration of a planning CT to a CBCT."""

import logging
from dataclasses import dataclass
from typing import Literal

import numpy as np
import SimpleITK as sitk

from cbct2ct.errors import InputError
from cbct2ct.masks.field_of_view import field_of_view
from cbct2ct.registration.refine import Matcher, Pose
from cbct2ct.registration.search import best_translations_mm
from cbct2ct.registration.volumes import Volume
from cbct2ct.units import AIR_HU

logger = logging.getLogger(__name__)

Origin = Literal["given", "search"]

FINE_MM = 3.0
COARSE_POINTS, FINE_POINTS = 10_000, 30_000
# A CBCT's outermost ring is too bright or too dark wherever the field cuts the body.
RIM_MM = 9.0
PEAKS = 5
CLEARLY_BETTER = 1.1
LEAST_SIMILARITY = 0.6
LEAST_OVERLAP = 0.3


@dataclass(frozen=True)
class RigidFit:
    """`cbct_to_ct` takes CBCT points to CT points, which is what resampling the CT needs.

    `similarity` is the correlation of the scans' fine structure round the bones (1 at best), and `overlap` the share
    of the CBCT's tissue that the CT covers. `origin` says whether the fit grew from the start or the search.
    """

    cbct_to_ct: sitk.Transform
    similarity: float
    overlap: float
    origin: Origin
    trusted: bool


def register_rigid(
    cbct: sitk.Image, ct: sitk.Image, *, field: sitk.Image | None = None, start: np.ndarray | None = None
) -> RigidFit:
    """Align the skeletons. `field` is the CBCT's field of view; `start` is a 4x4 matrix from CBCT to CT points.

    A start is refined, and given up only if the search finds a clearly better place: a shared frame of reference
    does not promise that the scans are aligned.
    """
    given = None if start is None else _rigid_matrix(start)
    fixed = Volume.of(cbct, field_of_view(cbct) if field is None else field, step_mm=FINE_MM, rim_mm=RIM_MM)
    moving = Volume.of(ct, field_of_view(ct), step_mm=FINE_MM)
    coarse_fixed, coarse_moving = fixed.halved(), moving.halved()
    coarse = Matcher(coarse_fixed, coarse_moving, points=COARSE_POINTS)
    fine = Matcher(fixed, moving, points=FINE_POINTS)

    def finish(rough: Pose, origin: Origin) -> RigidFit:
        return _fit(fine.refine_on_bone(fine.refine(rough.cbct_to_ct).cbct_to_ct), origin)

    shifts_mm = [np.zeros(3), *best_translations_mm(coarse_fixed, coarse_moving, count=PEAKS)]
    found = max((coarse.refine(_translation(shift_mm)) for shift_mm in shifts_mm), key=lambda pose: pose.merit)
    if given is None:
        return finish(found, "search")
    refined = coarse.refine(given)
    if found.merit > CLEARLY_BETTER * refined.merit and (fit := finish(found, "search")).trusted:
        logger.warning("The stored alignment of the CT and the CBCT does not fit them, so a search has replaced it.")
        return fit
    return finish(refined, "given")


def resample_ct(ct: sitk.Image, cbct: sitk.Image, cbct_to_ct: sitk.Transform) -> tuple[sitk.Image, sitk.Image]:
    """The CT on the CBCT's grid, in float32, and the mask of where it has data. Elsewhere it is air."""
    field = field_of_view(ct)
    values = sitk.Mask(sitk.Cast(ct, sitk.sitkFloat32), field, AIR_HU)
    on_cbct = sitk.Resample(values, cbct, cbct_to_ct, sitk.sitkLinear, AIR_HU)
    # Full weight only: a voxel that is blended with fill, or with a blank slice, is not a measurement.
    coverage = sitk.Resample(field, cbct, cbct_to_ct, sitk.sitkLinear, 0.0, sitk.sitkFloat32) > 0.99
    return on_cbct, coverage


def _rigid_matrix(start: np.ndarray) -> np.ndarray:
    """`start`, less the rounding of a matrix that was stored as text."""
    matrix = np.array(start, float)
    if matrix.shape != (4, 4) or not np.isfinite(matrix).all():
        raise InputError("The start of a registration must be a 4x4 matrix of finite numbers.")
    left, stretches, right = np.linalg.svd(matrix[:3, :3])
    if np.abs(np.r_[stretches - 1, matrix[3] - (0, 0, 0, 1)]).max() > 0.01 or np.linalg.det(matrix[:3, :3]) < 0:
        raise InputError("The start of the registration mirrors, scales or shears. Give a rigid one, or none.")
    matrix[:3, :3] = left @ right
    return matrix


def _translation(shift_mm: np.ndarray) -> np.ndarray:
    return np.block([[np.eye(3), shift_mm[:, None]], [np.zeros(3), 1]])


def _fit(pose: Pose, origin: Origin) -> RigidFit:
    transform = sitk.Euler3DTransform()
    transform.SetMatrix(pose.cbct_to_ct[:3, :3].ravel().tolist(), 1e-6)
    transform.SetTranslation(pose.cbct_to_ct[:3, 3].tolist())
    trusted = pose.similarity >= LEAST_SIMILARITY and pose.overlap >= LEAST_OVERLAP
    return RigidFit(transform, pose.similarity, pose.overlap, origin, trusted)
