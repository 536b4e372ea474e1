"""The day's dose: the planned dose, scaled by the ratio of one engine's doses on the two CTs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from cbct2ct.checks.dose import ISOCENTRE, PLACED_BY_FIT
from cbct2ct.core.findings import Check
from cbct2ct.core.geometry import applied, matrix_of, transform_of
from cbct2ct.core.grids import like
from cbct2ct.core.radiotherapy import Beam, Structure, Treatment
from cbct2ct.dose.carry import moves_rigidly
from cbct2ct.dose.engine.pencil_beam import calculate_doses
from cbct2ct.dose.estimate.densities import (
    TISSUE_DENSITY,
    densities_on,
    density_grid,
    override,
    overrides_in_use,
    planned_density,
)
from cbct2ct.errors import InputError
from cbct2ct.masks.contours import rasterise

# Below this share of the highest dose the engine's ratio means little, so its difference is added instead.
LOW_DOSE_SHARE = 0.02
_HIGH_DOSE_SHARE = 0.5


@dataclass(frozen=True)
class TreatmentDay:
    """All three transforms start from the CBCT's points."""

    sct: sitk.Image
    to_plan: sitk.Transform
    """To the plan's frame, as the patient lay under the beams."""
    rigid: sitk.Transform
    """To the same bones in the planning CT."""
    to_ct: sitk.Transform
    """To the same tissue in the planning CT."""
    deform_targets: bool = False

    def carrier(self, structure: Structure) -> sitk.Transform:
        return self.rigid if moves_rigidly(structure, deform_targets=self.deform_targets) else self.to_ct


@dataclass(frozen=True)
class Estimate:
    dose: sitk.Image
    """On the planned dose's grid."""
    model_error_percent: float
    """The engine's mean distance from the planned dose where that is high, after one common scale."""


def estimate_dose(
    planned: sitk.Image, beams: Sequence[Beam], structures: Sequence[Structure], ct: sitk.Image, day: TreatmentDay
) -> Estimate:
    """`ct` is the planning CT without its couch, as the synthetic CT is."""
    overrides = overrides_in_use(structures, beams)
    grid = density_grid(ct, overrides)
    densities = planned_density(ct, overrides, grid), _todays_density(ct, overrides, grid, day)
    before, after = map(sitk.GetArrayFromImage, calculate_doses(beams, densities, planned))
    was_body, is_body = (
        sitk.GetArrayFromImage(sitk.Resample(_body(one), planned, interpolator=sitk.sitkNearestNeighbor)) > 0
        for one in densities
    )

    planned_gy = sitk.GetArrayViewFromImage(planned)
    high = planned_gy >= _HIGH_DOSE_SHARE * planned_gy.max()
    scale = float(planned_gy[high].sum() / max(before[high].sum(), 1e-9))
    low_gy = LOW_DOSE_SHARE * planned_gy.max() / scale
    today_gy = planned_gy + (after - before) * (planned_gy + scale * low_gy) / (before + low_gy)
    # Planning systems leave out the dose beyond the skin.
    today_gy = np.where(is_body == was_body, today_gy, is_body * scale * after).clip(0).astype(np.float32)
    error = np.abs(scale * before[high] - planned_gy[high]).sum() / planned_gy[high].sum()
    return Estimate(like(today_gy, planned), 100 * float(error))


def _body(density: sitk.Image) -> sitk.Image:
    return like(_filled(sitk.GetArrayViewFromImage(density)).view(np.uint8), density)


def _filled(densities: np.ndarray) -> np.ndarray:
    """Tissue, with the gas and lungs that it encloses in each axial slice."""
    filled = np.empty(densities.shape, bool)
    for index, plane in enumerate(densities):
        air = ndimage.label(plane < TISSUE_DENSITY)[0]
        filled[index] = air != air[0, 0]
    return filled


def _todays_density(ct: sitk.Image, overrides: Sequence[Structure], grid: sitk.Image, day: TreatmentDay) -> sitk.Image:
    to_cbct = day.to_plan.GetInverse()
    densities = densities_on(grid, day.sct, to_cbct)
    beyond = np.isnan(densities)
    densities[beyond] = np.nan_to_num(densities_on(grid, ct, sitk.CompositeTransform([day.rigid, to_cbct]))[beyond])
    for structure in overrides:
        if structure.interpreted_type == "EXTERNAL":
            share = _filled(densities)
        else:
            mask = rasterise(structure.contours_mm, grid)
            if structure.interpreted_type != "SUPPORT":  # The couch stays where the plan has it.
                to_ct = sitk.CompositeTransform([day.carrier(structure), to_cbct])
                mask = sitk.Resample(mask, to_ct, sitk.sitkLinear, 0, sitk.sitkFloat32)
            share = sitk.GetArrayFromImage(mask)
        override(densities, structure, share)
    return like(densities, grid)


_SOURCES = {
    "given": "the isocentre that was given",
    "registration": "the treatment's registration",
    "cbct_isocentre": "the CBCT's isocentre, before any couch shift",
    "shared_frame": "the frame that both scans share",
}


def place_plan(treatment: Treatment, rigid: sitk.Transform) -> tuple[sitk.Transform, Check]:
    """The transform from the CBCT's points to the plan's, and its check against `rigid`, the fit of the bones."""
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
    error_mm = float(np.linalg.norm(on_bones_mm - isocentres_mm, axis=1).max())
    if (check := ISOCENTRE(error_mm, _SOURCES[treatment.placed_by])).verdict == "fail":
        raise InputError(check.message)
    return transform_of(matrix), check
