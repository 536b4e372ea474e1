"""A pair's whole registration, with a verdict on it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

from cbct2ct.images import Grid
from cbct2ct.masks.body import body_mask
from cbct2ct.masks.field_of_view import field_of_view
from cbct2ct.registration.moving import MovingCT
from cbct2ct.registration.rigid import LEAST_OVERLAP, LEAST_SIMILARITY, RigidFit, register_rigid
from cbct2ct.verdicts import Check, Verdict, graded, worst

GOOD_SIMILARITY, GOOD_OVERLAP = 0.75, 0.6
# A body is nearly symmetric, so a mirrored scan fits fairly well. Its own mirror image then fits better by this much.
MIRROR_LEAD = 0.03
SHIFT_WORTH_A_NOTE_MM, GIVEN_WARN_MM, GIVEN_FAIL_MM = 5.0, 4.0, 12.0
STRAINED_JACOBIAN = 0.2


@dataclass(frozen=True)
class Alignment:
    """`rigid` fits the bones alone. Both transforms take CBCT points to CT points."""

    cbct_to_ct: sitk.Transform
    rigid: sitk.Transform
    checks: list[Check]
    facts: dict[str, Any]

    @property
    def verdict(self) -> Verdict:
        return worst(self.checks)


def align(
    cbct: sitk.Image,
    ct: sitk.Image | MovingCT,
    *,
    deformable: bool,
    field: sitk.Image | None = None,
    start: np.ndarray | None = None,
    given: sitk.Transform | None = None,
    device: Any = "cpu",
) -> Alignment:
    """Register `ct` to `cbct`. A `start` is refined, while a `given` transform is only checked.

    A pair whose bones do not fit is never deformed, since that could make any two patients look alike.
    """
    field, ct = field_of_view(cbct) if field is None else field, MovingCT.of(ct)
    if given is None:
        fit = register_rigid(cbct, ct, field=field, start=start)
        rigid, checks = fit.cbct_to_ct, [*_judge(fit), *_stored_start(fit)]
    else:
        body = body_mask(cbct, field)
        fit = register_rigid(cbct, ct, field=field, start=_nearest_rigid(given, body), search=False)
        rigid, checks = given if given.IsLinear() else fit.cbct_to_ct, [*_judge(fit), _given_place(fit)]
    facts: dict[str, Any] = {"kind": "rigid", "start": fit.origin if given is None else "user"}
    facts |= {name: round(getattr(fit, name), 4) for name in ("similarity", "mirror_similarity", "overlap")}
    if given is not None and not given.IsLinear():
        return Alignment(
            given, rigid, [*checks, _folding(_least_jacobian(given, body))], facts | {"kind": "deformable"}
        )
    if not deformable or worst(checks) == "fail":
        return Alignment(rigid, rigid, checks, facts)
    from cbct2ct.registration.deformable import register_deformable  # Loads torch.

    bent = register_deformable(cbct, ct, rigid, field=field, device=device)
    figures = {name: round(getattr(bent, name), 3) for name in ("least_jacobian", "largest_jacobian", "shift_p95_mm")}
    checks.append(_folding(bent.least_jacobian))
    return Alignment(bent.cbct_to_ct, rigid, checks, facts | figures | {"kind": "deformable"})


def _judge(fit: RigidFit) -> list[Check]:
    similarity = graded(
        "similarity",
        fit.similarity,
        warn=GOOD_SIMILARITY,
        fail=LEAST_SIMILARITY,
        finding=f"The bones of the two scans match with a similarity of {fit.similarity:.2f}.",
        advice=f"One patient's give {GOOD_SIMILARITY} or more. Check that both scans show the same patient and site.",
    )
    overlap = graded(
        "overlap",
        fit.overlap,
        warn=GOOD_OVERLAP,
        fail=LEAST_OVERLAP,
        finding=f"The planning CT covers {fit.overlap:.0%} of the CBCT's tissue.",
        advice="Check that the whole planning CT was exported.",
    )
    lead = fit.mirror_similarity - fit.similarity
    figures = f"(similarity {fit.mirror_similarity:.2f} against {fit.similarity:.2f})"
    if lead > MIRROR_LEAD and fit.mirror_similarity >= LEAST_SIMILARITY:
        message = f"One scan is mirrored: the CT's mirror image fits better {figures}. Export both scans again."
        return [Check("mirroring", "fail", message, round(lead, 4)), similarity, overlap]
    return [
        similarity,
        overlap,
        Check("mirroring", "pass", f"The CT's mirror image is no real match {figures}.", round(lead, 4)),
    ]


def _stored_start(fit: RigidFit) -> list[Check]:
    if fit.moved_mm is None:
        return []
    finding = f"The bones fit {fit.moved_mm:.1f} mm from the alignment that the DICOM files store."
    advice = "The images are paired by the fit of the bones; look at the pictures."
    return [
        graded("stored_alignment", fit.moved_mm, warn=SHIFT_WORTH_A_NOTE_MM, fail=None, finding=finding, advice=advice)
    ]


def _given_place(fit: RigidFit) -> Check:
    return graded(
        "given_alignment",
        fit.moved_mm or 0,
        warn=GIVEN_WARN_MM,
        fail=GIVEN_FAIL_MM,
        finding=f"The given alignment is used, and lies {fit.moved_mm:.1f} mm from the nearest fit of the bones.",
        advice="Check it. A transform must take CBCT points to CT points.",
    )


def _folding(least_jacobian: float) -> Check:
    return graded(
        "jacobian",
        least_jacobian,
        warn=STRAINED_JACOBIAN,
        fail=1e-6,
        finding=f"The deformation's least Jacobian in the body is {least_jacobian:.2f}.",
        advice="It crushes or folds tissue. Look at the pictures, or register rigidly.",
    )


def _survey(transform: sitk.Transform, body: sitk.Image) -> tuple[sitk.Image, np.ndarray]:
    """The displacements on a coarse copy of the body, and that copy's mask."""
    coarse = sitk.Shrink(
        body, [max(min(round(5 / mm), n // 2), 1) for mm, n in zip(body.GetSpacing(), body.GetSize(), strict=True)]
    )
    shifts = sitk.TransformToDisplacementField(transform, sitk.sitkVectorFloat64, *Grid.of(coarse))
    return shifts, sitk.GetArrayFromImage(coarse) > 0


def _nearest_rigid(transform: sitk.Transform, body: sitk.Image) -> np.ndarray:
    shifts, inside = _survey(transform, body)
    points_mm = sitk.GetArrayFromImage(sitk.PhysicalPointSource(sitk.sitkVectorFloat64, *Grid.of(shifts)))[inside]
    mapped_mm = points_mm + sitk.GetArrayViewFromImage(shifts)[inside]
    centres = points_mm.mean(axis=0), mapped_mm.mean(axis=0)
    matrix = np.eye(4)
    matrix[:3, :3] = Rotation.align_vectors(mapped_mm - centres[1], points_mm - centres[0])[0].as_matrix()
    matrix[:3, 3] = centres[1] - matrix[:3, :3] @ centres[0]
    return matrix


def _least_jacobian(transform: sitk.Transform, body: sitk.Image) -> float:
    shifts, inside = _survey(transform, body)
    along_axes = np.stack(np.gradient(sitk.GetArrayViewFromImage(shifts), axis=(2, 1, 0)), axis=-1)[inside]
    per_mm = np.reshape(shifts.GetDirection(), (3, 3)).T / np.array(shifts.GetSpacing())[:, None]
    return float(np.linalg.det(np.eye(3) + along_axes @ per_mm).min())
