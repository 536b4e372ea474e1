"""Each structure's DVH on the planning day and today, and whether the change deserves a look."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import SimpleITK as sitk

from cbct2ct.checks import dose as rules
from cbct2ct.core.findings import Check
from cbct2ct.core.goals import Criteria
from cbct2ct.core.grids import AnyImage, Grid, applied, axial_grid, like, matrix_of, moved, transform_of
from cbct2ct.core.memory import recalled
from cbct2ct.core.radiotherapy import Structure, Treatment
from cbct2ct.dose.analysis.dvh import DVH, beam_edge_gy, dvh_of_samples, highest_of
from cbct2ct.dose.analysis.judging import Change, Judgement, judge
from cbct2ct.dose.estimate.day import estimate_dose, place_plan
from cbct2ct.dose.estimate.densities import TreatmentDay
from cbct2ct.dose.motion import Motion, Target
from cbct2ct.dose.regions import judged_regions, share_inside, source_box_mm
from cbct2ct.dose.resampling import dose_at
from cbct2ct.errors import InputError
from cbct2ct.registration.resampling import Resampler, resample

_PLENTY_OF_SAMPLES = 1e5


def dvh_changes(
    planned: sitk.Image,
    today: sitk.Image,
    structures: Sequence[Structure],
    day: TreatmentDay,
    criteria: Criteria,
    known: dict[Any, Any],
) -> Iterator[tuple[Change, float]]:
    """Each structure's DVHs, on one lattice so that sampling adds no change; and its share in the CBCT."""
    for structure, region in judged_regions(structures, planned, criteria, known):
        moved, carrier = region, day.motion.carrier(structure)
        to_cbct = (carrier if carrier.IsLinear() else day.motion.rigid).GetInverse()
        if not carrier.IsLinear():
            moved = _deformed_region(region, structure.contours_mm, sitk.CompositeTransform([carrier, to_cbct]))
        before = recalled(known, ("dvh", structures.index(structure)), partial(_dvh, planned, region, sitk.Transform()))
        curves = before, _dvh(today, moved, sitk.CompositeTransform([day.to_plan, to_cbct]))
        target = day.motion.targets.get(structure.number)
        change = Change(structure.name, structure.target_kind, *curves, has_ctv=bool(target and target.has_ctv))
        yield change, 1.0 if day.seen is None else share_inside(_thinned(moved), day.seen, to_cbct)


def _thinned(region: sitk.Image) -> sitk.Image:
    """Every second sample of a region that has plenty. That is enough for its share in the CBCT, not for a margin."""
    return sitk.Shrink(region, [2] * 3) if np.count_nonzero(np.asarray(region)) > _PLENTY_OF_SAMPLES else region


def _dvh(dose: sitk.Image, region: sitk.Image, to_dose: sitk.Transform) -> DVH:
    """`dvh_of`, by the compiled loops. They are loaded here, where a mere `dvh` would have to wait for them."""
    return dvh_of_samples(Resampler.of(dose, Grid.of(region), to_dose).voxels(np.nan), region)


def _deformed_region(region: sitk.Image, contours_mm: Sequence[np.ndarray], transform: sitk.Transform) -> sitk.Image:
    """The points that `transform` takes into `region`, on its lattice: so no deformation gives no change at all."""
    spacing_mm, origin_mm = np.array(region.GetSpacing()), np.array(region.GetOrigin())
    low_mm, high_mm = source_box_mm(contours_mm, transform, sitk.Transform())
    first, last = np.floor((low_mm - origin_mm) / spacing_mm), np.ceil((high_mm - origin_mm) / spacing_mm)
    grid = axial_grid(origin_mm + first * spacing_mm, last - first + 1, spacing_mm)
    return resample(region, Grid.of(grid), transform, 0) > 0.5


@dataclass(frozen=True)
class DayAssessment:
    """The day's dose, as if every fraction were like it, and what it comes to."""

    dose_gy: sitk.Image  # In the CBCT's frame.
    on_ct_gy: sitk.Image  # What each point of the planning CT got, on the planned dose's grid.
    to_plan: sitk.Transform
    judgement: Judgement
    checks: list[Check]
    facts: dict[str, Any]


def assess_day(
    treatment: Treatment,
    structures: Sequence[Structure],
    ct: sitk.Image,
    sct: AnyImage,
    motion: Motion,
    *,
    seen: sitk.Image,
    no_data: sitk.Image | None,
    doubt: sitk.Image,
    cgy_per_mu: float,
    criteria: Criteria,
    known: dict[Any, Any],
) -> DayAssessment:
    """Place the plan on `sct`, estimate its dose there, and judge it. `doubt` masks the patches that may be wrong.

    `known` keeps what depends only on `ct`, the `structures`, the beams and the planned dose, for the next day.
    """
    planned, targets = treatment.planned_gy, motion.targets.values()
    to_plan, placed = place_plan(treatment, motion.rigid, [one.fit.shift_mm for one in targets if one.trusted])
    shifts = list(_target_shifts(motion, to_plan))
    motion = motion.settled_on(to_plan, treatment.beams[0].isocentre_mm)
    day = TreatmentDay(sct, to_plan, motion, seen, no_data)
    estimate = estimate_dose(planned, treatment.beams, structures, ct, day, known)
    model = [rules.BEAM_MODEL(estimate.model_error_percent), _scale_check(treatment, estimate.scale / cgy_per_mu)]
    if failed := [check.message for check in model if check.verdict == "fail"]:
        raise InputError(" ".join(failed))
    found, highest_gy = list(dvh_changes(planned, estimate.dose, structures, day, criteria, known)), highest_of(planned)
    judgement = judge(
        [one for one, _ in found],
        criteria,
        highest_gy=highest_gy,
        prescriptions_gy=treatment.prescriptions_gy,
        may_be_part=treatment.may_be_part,
    )
    in_grid = [min(one.planned.in_grid_share, one.today.in_grid_share) for one, _ in found if one.is_target]
    checks = [*judgement.checks, placed, *model, *estimate.checks, rules.of_targets(rules.TARGETS_IN_GRID, in_grid)]
    checks.append(rules.of_targets(rules.TARGETS_SEEN, [share for one, share in found if one.is_target]))
    checks.append(_doubt_in_beams(planned, doubt, to_plan))
    if (outside := _share_outside_ptvs(motion, to_plan)) > rules.MOST_OUTSIDE_PTV:
        checks.append(rules.OUTSIDE_PTV(outside, value=round(outside, 3)))
    if no_data is not None and any(one.share_in(no_data, motion) for one in targets):
        checks.append(rules.TARGET_IN_NO_DATA())
    facts = {
        "estimate": True,
        "placed_by": treatment.placed_by,
        "target_limit_percent": criteria.target_limit_percent,
        "organ_limit_percent": criteria.organ_limit_percent,
        "fractions_planned": treatment.fractions,
        "highest_gy": round(highest_gy, 4),
        "structures": [
            change.record() | {"in_cbct_percent": round(100 * share, 1)}
            for change, (_, share) in zip(judgement.changes, found, strict=True)
        ],
        "goals": [one.record() for one in judgement.goals],
        "targets": shifts,
    }
    dose_gy = moved(estimate.dose, np.linalg.inv(matrix_of(to_plan)))
    on_ct_gy = like(dose_at(dose_gy, motion.places_today_mm(planned)), planned)
    return DayAssessment(dose_gy, on_ct_gy, to_plan, judgement, checks, facts)


def _to_beams(target: Target, motion: Motion, to_plan: sitk.Transform) -> np.ndarray:
    """The matrix from a target's planned points to where they lie under the beams today."""
    return matrix_of(to_plan) @ np.linalg.inv(motion.matrix_of(target))


def _share_outside_ptvs(motion: Motion, to_plan: sitk.Transform) -> float:
    """The most of a CTV that has left its PTV. A D95 does not show a rim that is missed."""
    lost = [0.0]
    for ptv in (one for one in motion.targets.values() if one.has_ctv):
        ctv = motion.targets[ptv.leader.number]
        under_beams = transform_of(_to_beams(ctv, motion, to_plan))
        planned, today = (share_inside(ctv.region, ptv.region, one) for one in (sitk.Transform(), under_beams))
        lost.append(planned - today)
    return max(lost)


def _target_shifts(motion: Motion, to_plan: sitk.Transform) -> Iterator[dict[str, Any]]:
    """How far each target's centre lies from where the bones would put it, and from where the beams expect it."""
    for target in motion.targets.values():
        centre_mm = target.centre_mm
        under_beams_mm = applied(_to_beams(target, motion, to_plan), centre_mm)
        yield {
            "name": target.structure.name,
            "moves_with": target.leader.name,
            "from_bones_mm": (target.fit.shift_mm.round(2) + 0.0).tolist(),
            "from_treated_mm": ((under_beams_mm - centre_mm).round(2) + 0.0).tolist(),
            "markers": target.fit.markers,
            "match": round(target.fit.match, 3),
            "trusted": target.trusted,
        }


def _scale_check(treatment: Treatment, scale: float) -> Check:
    if not treatment.fractions:
        return rules.UNKNOWN_SCALE()
    limit = rules.WEDGED_DOSE_SCALE if any(beam.wedge for beam in treatment.beams) else rules.DOSE_SCALE
    return limit(max(scale, 1 / scale), scale)


def _doubt_in_beams(planned: sitk.Image, doubt: sitk.Image, to_plan: sitk.Transform) -> Check:
    dose_gy, on_dose = sitk.GetArrayViewFromImage(planned), resample(doubt, Grid.of(planned), to_plan.GetInverse(), 0)
    in_beams = dose_gy >= beam_edge_gy(planned)
    shares, dose_gy = sitk.GetArrayViewFromImage(on_dose)[in_beams], dose_gy[in_beams]
    return rules.DOUBT_IN_BEAMS(
        float(shares @ dose_gy / dose_gy.sum()), shares.sum() * np.prod(planned.GetSpacing()) / 1000
    )
