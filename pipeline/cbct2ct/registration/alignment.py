"""A pair's whole registration, with a verdict on it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

from cbct2ct.checks.registration import GIVEN_ALIGNMENT, JACOBIAN, STORED_ALIGNMENT, UNCLEAR_LEVEL, check_fit
from cbct2ct.core.findings import Check, Checked, at_most_warning, worst
from cbct2ct.core.grids import Grid
from cbct2ct.core.process import timed
from cbct2ct.masks.body import body_mask
from cbct2ct.masks.field_of_view import field_of_view
from cbct2ct.registration.rigid import register_rigid
from cbct2ct.registration.volumes import MovingCT


@dataclass(frozen=True)
class Alignment(Checked):
    """A registered pair. `rigid` fits the bones alone. Both transforms take CBCT points to CT points."""

    cbct_to_ct: sitk.Transform
    rigid: sitk.Transform
    checks: list[Check]
    facts: dict[str, Any]


@timed("Registration")
def align(
    cbct: sitk.Image,
    ct: sitk.Image | MovingCT,
    *,
    deformable: bool,
    fov_mask: sitk.Image | None = None,
    start: np.ndarray | None = None,
    given: sitk.Transform | None = None,
    device: Any = "cpu",
) -> Alignment:
    """Register `ct` to `cbct`. A `start` is refined, while a `given` transform is only checked.

    A pair whose bones do not fit is never deformed, since that could make any two patients look alike.
    """
    fov_mask, ct = field_of_view(cbct) if fov_mask is None else fov_mask, MovingCT.of(ct)
    if given is None:
        fit = register_rigid(cbct, ct, fov_mask=fov_mask, start=start)
        rigid, checks = fit.cbct_to_ct, [] if fit.moved_mm is None else [STORED_ALIGNMENT(fit.moved_mm)]
        if start is not None and np.array_equal(start, np.eye(4)):  # A shared frame promises no alignment.
            checks = [*map(at_most_warning, checks)]
    else:
        body = body_mask(cbct, fov_mask)
        fit = register_rigid(cbct, ct, fov_mask=fov_mask, start=_nearest_rigid(given, body), search=False)
        rigid, checks = given if given.IsLinear() else fit.cbct_to_ct, [GIVEN_ALIGNMENT(fit.moved_mm or 0)]
    checks = (
        check_fit(fit.similarity, fit.mirror_similarity, fit.overlap)
        + checks
        + [UNCLEAR_LEVEL()] * fit.level_is_unclear
    )
    facts: dict[str, Any] = {"kind": "rigid", "start": fit.origin if given is None else "user"}
    facts |= {name: round(getattr(fit, name), 4) for name in ("similarity", "mirror_similarity", "overlap")}
    if given is not None and not given.IsLinear():
        checks.append(JACOBIAN(_least_jacobian(given, body)))
        return Alignment(given, rigid, checks, facts | {"kind": "deformable"})
    if not deformable or worst(checks) == "fail":
        return Alignment(rigid, rigid, checks, facts)
    from cbct2ct.registration.deformable import register_deformable  # Loads torch.

    bent = register_deformable(cbct, ct, rigid, fov_mask=fov_mask, device=device)
    figures = {name: round(getattr(bent, name), 3) for name in ("least_jacobian", "largest_jacobian", "shift_p95_mm")}
    checks.append(JACOBIAN(bent.least_jacobian))
    return Alignment(bent.cbct_to_ct, rigid, checks, facts | figures | {"kind": "deformable"})


def _survey(transform: sitk.Transform, body: sitk.Image) -> tuple[sitk.Image, np.ndarray]:
    """The displacements on a coarse copy of the body, and that copy's mask."""
    steps = [max(min(round(5 / mm), n // 2), 1) for mm, n in zip(body.GetSpacing(), body.GetSize(), strict=True)]
    coarse = sitk.Shrink(body, steps)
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
