"""The day's dose: the planned dose, scaled by the ratio of one engine's doses on the two CTs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import SimpleITK as sitk

from cbct2ct.checks.dose import DOSE_IN_NO_DATA, ISOCENTRE, PLACED_BY_FIT
from cbct2ct.core.findings import Check
from cbct2ct.core.grids import applied, like, matrix_of, moved, transform_of
from cbct2ct.core.memory import recalled
from cbct2ct.core.radiotherapy import Beam, Structure, Treatment
from cbct2ct.dose.engine.pencil_beam import calculate_doses
from cbct2ct.dose.estimate.densities import (
    TreatmentDay,
    compare_overrides,
    density_grid,
    filled,
    overrides_in_use,
    planned_density,
    todays_density,
)
from cbct2ct.errors import InputError

# Below this share of the highest dose the engine's ratio means little, so its difference is added instead.
LOW_DOSE_SHARE = 0.02
_CLEARLY_NEARER_MM = 2.0
_HIGH_DOSE_SHARE, _NO_DATA_STEP_MM = 0.5, 3.0


@dataclass(frozen=True)
class Estimate:
    """The day's dose on the planned dose's grid, and how well the engine gives the planned one where that is high."""

    dose: sitk.Image
    scale: float  # The planned dose over the engine's.
    model_error_percent: float  # Their mean difference after that.
    checks: list[Check]


def estimate_dose(
    planned: sitk.Image,
    beams: Sequence[Beam],
    structures: Sequence[Structure],
    ct: sitk.Image,
    day: TreatmentDay,
    known: dict[Any, Any] | None = None,
) -> Estimate:
    """Scale the `planned` dose to the day. `ct` is the planning CT without its couch, as the synthetic CT is.

    The planning day's half of the work is taken from `known` if it is there, and is otherwise put there.
    """
    known, overrides = {} if known is None else known, overrides_in_use(structures, beams)
    grid = recalled(known, "grid", lambda: density_grid(ct, overrides))
    doubts, shape = compare_overrides(overrides, ct, day), (2, *planned.GetSize()[::-1])
    doses, bodies = np.zeros(shape, np.float32), np.zeros(shape, bool)
    for worn in sorted({beam.boluses for beam in beams}, key=sorted):
        own = [one for one in overrides if one.interpreted_type != "BOLUS" or one.number in worn]
        today = todays_density(ct, overrides, grid, day, worn=worn, absent=doubts.keys())
        densities = [today] if worn in known else [planned_density(ct, own, grid), today]
        wearing = [beam for beam in beams if beam.boluses == worn]
        found = calculate_doses(wearing, densities, planned, known.setdefault(("beams", worn), {}))
        days = [(sitk.GetArrayFromImage(gy), _body(one, planned)) for gy, one in zip(found, densities, strict=True)]
        for number, (dose, body) in enumerate((known.setdefault(worn, days[0]), days[-1])):
            doses[number] += dose
            bodies[number] |= body
    (before, after), (was_body, is_body), checks = doses, bodies, list(doubts.values())
    if day.no_data is not None:
        checks.append(DOSE_IN_NO_DATA(100 * _highest_in_no_data(beams, today, day) / max(float(before.max()), 1e-9)))
    planned_gy = sitk.GetArrayViewFromImage(planned)
    if not planned_gy.max() > 0:
        raise InputError("The planned dose is 0 everywhere. Calculate it, and export it again.")
    high = planned_gy >= _HIGH_DOSE_SHARE * planned_gy.max()
    scale = float(planned_gy[high].sum() / max(before[high].sum(), 1e-9))
    low_gy = LOW_DOSE_SHARE * planned_gy.max() / scale
    today_gy = planned_gy + (after - before) * (planned_gy + scale * low_gy) / (before + low_gy)
    # Planning systems leave out the dose beyond the skin.
    today_gy = np.where(is_body == was_body, today_gy, is_body * scale * after).clip(0).astype(np.float32)
    error = np.abs(scale * before[high] - planned_gy[high]).sum() / planned_gy[high].sum()
    return Estimate(like(today_gy, planned), scale, 100 * float(error), checks)


def _highest_in_no_data(beams: Sequence[Beam], density: sitk.Image, day: TreatmentDay) -> float:
    """The engine's own, since the planned dose's grid need not reach there."""
    assert day.no_data is not None
    steps = [max(round(_NO_DATA_STEP_MM / mm), 1) for mm in day.no_data.GetSpacing()]
    region = moved(sitk.Shrink(day.no_data, steps), matrix_of(day.to_plan))
    (dose,) = calculate_doses(beams, [density], region)
    return float(np.max(sitk.GetArrayViewFromImage(dose), where=sitk.GetArrayViewFromImage(region) > 0, initial=0))


def _body(density: sitk.Image, grid: sitk.Image) -> np.ndarray:
    body = like(filled(sitk.GetArrayViewFromImage(density)).view(np.uint8), density)
    return sitk.GetArrayFromImage(sitk.Resample(body, grid, interpolator=sitk.sitkNearestNeighbor)) > 0


_SOURCES = {
    "given": "the isocentre that was given",
    "registration": "the treatment's registration",
    "cbct_isocentre": "the CBCT's isocentre, before any couch shift",
    "shared_frame": "the frame that both scans share",
}


def place_plan(
    treatment: Treatment, rigid: sitk.Transform, target_shifts_mm: Sequence[np.ndarray] = ()
) -> tuple[sitk.Transform, Check]:
    """The transform from the CBCT's points to the plan's, and its check against `rigid`, the fit of the bones.

    A couch may as well have been matched on a target, which has moved against the bones.
    """
    if (known := treatment.place) is None:
        return rigid, PLACED_BY_FIT()
    isocentres_mm = np.array([beam.isocentre_mm for beam in treatment.beams])
    matrix = known if known.ndim == 2 else np.eye(4)
    if known.ndim == 1:
        if np.ptp(isocentres_mm, axis=0).max() > 1:
            raise InputError(
                "The plan has several isocentres, so one point cannot place it. Export the treatment's REG."
            )
        matrix[:3, 3] = isocentres_mm[0] - known
    on_bones_mm = applied(matrix_of(rigid) @ np.linalg.inv(matrix), isocentres_mm)
    errors_mm = [np.linalg.norm(on_bones_mm - isocentres_mm - mm, axis=1).max() for mm in (0, *target_shifts_mm)]
    is_on_target = min(errors_mm) < errors_mm[0] - _CLEARLY_NEARER_MM
    error_mm, matched = (min(errors_mm), "a target") if is_on_target else (errors_mm[0], "the bones")
    if (check := ISOCENTRE(error_mm, _SOURCES[treatment.placed_by], matched)).verdict == "fail":
        raise InputError(check.message)
    return transform_of(matrix), check
