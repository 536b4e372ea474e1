"""Each structure's DVH on the planning day and today, and whether the change deserves a look."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import SimpleITK as sitk

from cbct2ct.checks.dose import (
    BEAM_MODEL,
    DOSE_SCALE,
    DOUBT_IN_BEAMS,
    NO_TARGET,
    PLAN_FITS,
    REPLAN,
    TARGET_IN_NO_DATA,
    TARGETS_IN_GRID,
    TARGETS_SEEN,
    UNKNOWN_SCALE,
    WEDGED_DOSE_SCALE,
    of_targets,
)
from cbct2ct.core.findings import Check
from cbct2ct.core.grids import Grid, axial_grid, matrix_of, moved
from cbct2ct.core.radiotherapy import Structure, Treatment
from cbct2ct.dose.analysis.dvh import DVH, dvh_of
from cbct2ct.dose.carry import NOT_CARRIED
from cbct2ct.dose.estimate.day import estimate_dose, place_plan
from cbct2ct.dose.estimate.densities import TreatmentDay
from cbct2ct.dose.regions import contour_region, share_inside, shares_of_targets, slice_spacing_mm, source_box_mm
from cbct2ct.errors import InputError
from cbct2ct.planning_ct.placement import Planning
from cbct2ct.registration.resampling import resample

# Which figures are judged, and whether a rise (1) or a fall (-1) is the harm.
TARGET_FIGURES, ORGAN_FIGURES = {"d95_gy": -1, "d2_gy": 1}, {"dmean_gy": 1, "d2_gy": 1}
# A target that the plan does not treat is not judged by a share of its own dose.
_LEAST_TARGET_SHARE = 0.3
# The beams are where the planned dose is at least this share of its highest.
_BEAM_SHARE = 0.1
_NOT_TISSUE = (*NOT_CARRIED, "BOLUS", "FIXATION")


@dataclass(frozen=True)
class Change:
    """A structure's two DVHs. `percents` are of a target's planned value, or for an organ of the highest dose."""

    name: str
    is_target: bool
    planned: DVH
    today: DVH
    in_cbct_share: float
    percents: dict[str, float]
    over_limit: list[str]

    def record(self) -> dict[str, Any]:
        """The change as JSON gives it."""
        figures = ("dmean_gy", "d95_gy", "d50_gy", "d2_gy", "dmax_gy")
        return {
            "name": self.name,
            "kind": "target" if self.is_target else "organ",
            "in_cbct_percent": round(100 * self.in_cbct_share, 1),
            "planned": self.planned.figures(figures),
            "today": self.today.figures(figures),
            "change_percent": {key: round(percent, 2) for key, percent in self.percents.items()},
            "over_limit": self.over_limit,
        }


def dvh_changes(
    planned: sitk.Image,
    today: sitk.Image,
    structures: Sequence[Structure],
    day: TreatmentDay,
    *,
    target_limit_percent: float,
    organ_limit_percent: float,
) -> list[Change]:
    """Compare each structure's DVHs on one lattice, so that sampling adds no change."""
    to_cbct, highest_gy = day.rigid.GetInverse(), float(sitk.GetArrayViewFromImage(planned).max())
    slice_mm = slice_spacing_mm([one.contours_mm for one in structures]) or planned.GetSpacing()[2]
    changes = []
    for structure in (one for one in structures if one.interpreted_type not in _NOT_TISSUE):
        coarsest_mm = min(planned.GetSpacing()) / 2
        sizes = {"slice_mm": structure.slab_mm or slice_mm, "coarsest_mm": coarsest_mm}
        moved = region = contour_region(structure.contours_mm, **sizes, to_move=True)
        if (carrier := day.carrier(structure)) is not day.rigid:
            moved = _deformed_region(region, structure.contours_mm, sitk.CompositeTransform([carrier, to_cbct]))
        before, after = dvh_of(planned, region), dvh_of(today, moved, sitk.CompositeTransform([day.to_plan, to_cbct]))
        harms, percents = TARGET_FIGURES if structure.is_target else ORGAN_FIGURES, {}
        for key in harms:
            if (was_gy := before.figure(key)) is not None and (is_gy := after.figure(key)) is not None:
                base_gy = max(was_gy, _LEAST_TARGET_SHARE * highest_gy) if structure.is_target else highest_gy
                percents[key] = 100 * (is_gy - was_gy) / base_gy
        limit = target_limit_percent if structure.is_target else organ_limit_percent
        over = [key for key, percent in percents.items() if harms[key] * percent > limit]
        in_cbct = 1.0 if day.seen is None else share_inside(moved, day.seen, to_cbct)
        changes.append(Change(structure.name, structure.is_target, before, after, in_cbct, percents, over))
    return sorted(changes, key=lambda change: not change.is_target)


def _deformed_region(region: sitk.Image, contours_mm: Sequence[np.ndarray], transform: sitk.Transform) -> sitk.Image:
    """The points that `transform` takes into `region`, on its lattice: so no deformation gives no change at all."""
    spacing_mm, origin_mm = np.array(region.GetSpacing()), np.array(region.GetOrigin())
    low_mm, high_mm = source_box_mm(contours_mm, transform, sitk.Transform())
    first, last = np.floor((low_mm - origin_mm) / spacing_mm), np.ceil((high_mm - origin_mm) / spacing_mm)
    grid = axial_grid(origin_mm + first * spacing_mm, last - first + 1, spacing_mm)
    return resample(region, Grid.of(grid), transform, 0) > 0.5


def replanning_check(changes: Sequence[Change]) -> Check:
    """Count the structures that are past their limits."""
    judged = [change for change in changes if change.percents]
    targets, organs = (sum(bool(one.over_limit) for one in judged if one.is_target == kind) for kind in (True, False))
    if targets or organs:
        return REPLAN(targets, organs, value=targets + organs)
    return PLAN_FITS(value=0) if any(change.is_target for change in judged) else NO_TARGET()


@dataclass(frozen=True)
class DayAssessment:
    """The day's dose in the CBCT's frame, each structure's change, and what they come to."""

    dose_gy: sitk.Image
    changes: list[Change]
    checks: list[Check]


def assess_day(
    treatment: Treatment,
    structures: Sequence[Structure],
    planning: Planning,
    sct: sitk.Image,
    *,
    seen: sitk.Image,
    no_data: sitk.Image | None,
    doubt: sitk.Image,
    deform_targets: bool,
    cgy_per_mu: float,
    **limits: float,
) -> DayAssessment:
    """Place the plan on `sct`, estimate its dose there, and judge the changes by the `limits` of `dvh_changes`.

    `doubt` masks the patches that may be wrong.
    """
    to_plan, placed = place_plan(treatment, planning.rigid)
    day = TreatmentDay(sct, to_plan, planning.rigid, planning.cbct_to_ct, deform_targets, seen, no_data)
    estimate = estimate_dose(treatment.planned_gy, treatment.beams, structures, planning.ct, day)
    model = [BEAM_MODEL(estimate.model_error_percent), _scale_check(treatment, estimate.scale / cgy_per_mu)]
    if failed := [check.message for check in model if check.verdict == "fail"]:
        raise InputError(" ".join(failed))
    changes = dvh_changes(treatment.planned_gy, estimate.dose, structures, day, **limits)
    targets = [one for one in changes if one.is_target]
    checks = [replanning_check(changes), placed, *model, *estimate.checks]
    checks.append(of_targets(TARGETS_SEEN, [one.in_cbct_share for one in targets]))
    checks.append(
        of_targets(TARGETS_IN_GRID, [min(one.planned.in_grid_share, one.today.in_grid_share) for one in targets])
    )
    checks.append(_doubt_in_beams(treatment.planned_gy, doubt, to_plan))
    if no_data is not None and any(shares_of_targets(structures, no_data, planning.rigid)):
        checks.append(TARGET_IN_NO_DATA())
    return DayAssessment(moved(estimate.dose, np.linalg.inv(matrix_of(to_plan))), changes, checks)


def _scale_check(treatment: Treatment, scale: float) -> Check:
    if not treatment.fractions_known:
        return UNKNOWN_SCALE()
    limit = WEDGED_DOSE_SCALE if any(beam.wedge for beam in treatment.beams) else DOSE_SCALE
    return limit(max(scale, 1 / scale), scale)


def _doubt_in_beams(planned: sitk.Image, doubt: sitk.Image, to_plan: sitk.Transform) -> Check:
    dose_gy, on_dose = sitk.GetArrayViewFromImage(planned), resample(doubt, Grid.of(planned), to_plan.GetInverse(), 0)
    in_beams = dose_gy >= _BEAM_SHARE * dose_gy.max()
    shares, dose_gy = sitk.GetArrayViewFromImage(on_dose)[in_beams], dose_gy[in_beams]
    return DOUBT_IN_BEAMS(float(shares @ dose_gy / dose_gy.sum()), shares.sum() * np.prod(planned.GetSpacing()) / 1000)
