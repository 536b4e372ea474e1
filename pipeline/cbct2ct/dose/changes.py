"""Each structure's DVH on the planning day and today, and whether the change deserves a look."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import SimpleITK as sitk

from cbct2ct.dose.carry import NOT_CARRIED
from cbct2ct.dose.dvh import DVH, dvh_of
from cbct2ct.dose.estimate import Day
from cbct2ct.dose.geometry import axial_grid
from cbct2ct.dose.regions import contour_region, share_inside, slice_spacing_mm, source_box_mm
from cbct2ct.images import Grid
from cbct2ct.radiotherapy import Structure
from cbct2ct.registration.resampling import resample
from cbct2ct.verdicts import Check, graded

# Which figures are judged, and whether a rise (1) or a fall (-1) is the harm.
TARGET_FIGURES, ORGAN_FIGURES = {"d95_gy": -1, "d2_gy": 1}, {"dmean_gy": 1, "d2_gy": 1}
# A target that the plan does not treat is not judged by a share of its own dose.
_LEAST_TARGET_SHARE = 0.3
_NOT_TISSUE = (*NOT_CARRIED, "BOLUS", "FIXATION")


@dataclass(frozen=True)
class Change:
    """`percents` are of the planned value for a target, and of the plan's highest dose for an organ."""

    name: str
    is_target: bool
    planned: DVH
    today: DVH
    in_cbct_share: float
    percents: dict[str, float]
    over_limit: list[str]

    def record(self) -> dict[str, Any]:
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
    day: Day,
    *,
    seen: sitk.Image,
    target_limit_percent: float,
    organ_limit_percent: float,
) -> list[Change]:
    """Targets first. Both days are sampled on one lattice, so sampling adds no change. `seen` masks the CBCT's part."""
    to_cbct, highest_gy = day.rigid.GetInverse(), float(sitk.GetArrayViewFromImage(planned).max())
    slice_mm = slice_spacing_mm([one.contours_mm for one in structures]) or planned.GetSpacing()[2]
    changes = []
    for structure in (one for one in structures if one.interpreted_type not in _NOT_TISSUE):
        moved = region = contour_region(
            structure.contours_mm, slice_mm=slice_mm, coarsest_mm=min(planned.GetSpacing()) / 2
        )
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
        in_cbct = share_inside(moved, seen, to_cbct)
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
    """By count, since this is logged and people type patients' names into structure names."""
    judged = [change for change in changes if change.percents]
    targets, organs = (sum(bool(one.over_limit) for one in judged if one.is_target == kind) for kind in (True, False))
    if targets or organs:
        message = (
            f"Replanning deserves a look: the estimate exceeds a limit for {targets} target(s) and {organs} organ(s)."
        )
        return Check("replanning", "warn", message, targets + organs)
    if not any(change.is_target for change in judged):
        message = "No target lies in the dose grid, so the estimate cannot say whether the plan still fits."
        return Check("replanning", "warn", f"{message} Give the targets the type PTV, CTV or GTV.")
    return Check(
        "replanning", "pass", "The estimate gives no reason to replan: every structure is within its limits.", 0
    )


def coverage_check(changes: Sequence[Change]) -> Check:
    least = float(np.min([1.0, *(change.in_cbct_share for change in changes if change.is_target)]))
    finding = f"The CBCT shows at least {least:.0%} of each target."
    advice = "A change round the rest is not in the estimate."
    return graded("targets_seen", least, warn=0.99, fail=0, finding=finding, advice=advice)
