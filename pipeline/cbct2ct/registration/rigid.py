"""Rigid registration of a planning CT to a CBCT."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import SimpleITK as sitk

from cbct2ct.masks.field_of_view import field_of_view
from cbct2ct.registration.refine import Matcher, Pose
from cbct2ct.registration.search import best_translations_mm
from cbct2ct.registration.volumes import Volume
from cbct2ct.units import AIR_HU

FINE_MM = 3.0
# A CBCT's outermost ring is too bright or too dark wherever the field cuts the body.
RIM_MM = 9.0
PEAKS = 5
LEAST_SIMILARITY = 0.4
LEAST_OVERLAP = 0.3


@dataclass(frozen=True)
class RigidFit:
    """`cbct_to_ct` takes CBCT points to CT points, which is what resampling the CT needs.

    `similarity` is the correlation of the scans' fine structure (1 at best), and `overlap` the share of the CBCT's
    tissue that the CT covers. `origin` says whether the fit grew from the given start or from the search.
    """

    cbct_to_ct: sitk.Transform
    similarity: float
    overlap: float
    origin: Literal["given", "search"]
    trusted: bool


def register_rigid(
    cbct: sitk.Image, ct: sitk.Image, *, field: sitk.Image | None = None, start: np.ndarray | None = None
) -> RigidFit:
    """Align the skeletons. `field` is the CBCT's field of view; `start` is a 4x4 matrix from CBCT to CT points."""
    fixed = Volume.of(cbct, field_of_view(cbct) if field is None else field, step_mm=FINE_MM, rim_mm=RIM_MM)
    moving = Volume.of(ct, field_of_view(ct), step_mm=FINE_MM)
    coarse_fixed, coarse_moving = fixed.halved(), moving.halved()
    coarse, fine = Matcher(coarse_fixed, coarse_moving), Matcher(fixed, moving)

    def best_of(starts: list[np.ndarray], origin: Literal["given", "search"]) -> RigidFit:
        rough = max((coarse.refine(each) for each in starts), key=lambda pose: pose.similarity * pose.overlap**0.5)
        whole = fine.refine(rough.cbct_to_ct)
        return _fit(fine.refine_on_bone(whole.cbct_to_ct), origin)

    if start is not None:
        return best_of([np.asarray(start, float)], "given")
    shifts_mm = [np.zeros(3), *best_translations_mm(coarse_fixed, coarse_moving, count=PEAKS)]
    return best_of([np.block([[np.eye(3), shift[:, None]], [np.zeros(3), 1]]) for shift in shifts_mm], "search")


def resample_ct(ct: sitk.Image, cbct: sitk.Image, cbct_to_ct: sitk.Transform) -> tuple[sitk.Image, sitk.Image]:
    """The CT on the CBCT's grid, in float32, and the mask of where it has data. Elsewhere it is air."""
    field = field_of_view(ct)
    values = sitk.Mask(sitk.Cast(ct, sitk.sitkFloat32), field, AIR_HU)
    on_cbct = sitk.Resample(values, cbct, cbct_to_ct, sitk.sitkLinear, AIR_HU)
    # Full weight only: a voxel that is blended with fill, or with a blank slice, is not a measurement.
    coverage = sitk.Resample(field, cbct, cbct_to_ct, sitk.sitkLinear, 0.0, sitk.sitkFloat32) > 0.99
    return on_cbct, coverage


def _fit(pose: Pose, origin: Literal["given", "search"]) -> RigidFit:
    transform = sitk.Euler3DTransform()
    transform.SetMatrix(pose.cbct_to_ct[:3, :3].ravel().tolist(), 1e-6)
    transform.SetTranslation(pose.cbct_to_ct[:3, 3].tolist())
    trusted = pose.similarity >= LEAST_SIMILARITY and pose.overlap >= LEAST_OVERLAP
    return RigidFit(transform, pose.similarity, pose.overlap, origin, trusted)
