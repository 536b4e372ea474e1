"""The day's dose: the planned dose, scaled by the ratio of one engine's doses on the two CTs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from cbct2ct.checks.dose import ISOCENTRE, PLACED_BY_FIT
from cbct2ct.core.axial import index_ranges
from cbct2ct.core.findings import Check
from cbct2ct.core.grids import applied, axial_grid, corners_mm, like, matrix_of, transform_of
from cbct2ct.core.radiotherapy import Beam, Structure, Treatment
from cbct2ct.core.units import AIR_HU, DENSITY_TABLE
from cbct2ct.dose.carry import moves_rigidly
from cbct2ct.dose.engine.pencil_beam import calculate_doses
from cbct2ct.dose.regions import contour_region
from cbct2ct.errors import InputError
from cbct2ct.masks.contours import rasterise

# Below this share of the highest dose the engine's ratio means little, so its difference is added instead.
LOW_DOSE_SHARE = 0.02
_HIGH_DOSE_SHARE = 0.5


@dataclass(frozen=True)
class TreatmentDay:
    """The patient of one day: the synthetic CT, and three transforms from the CBCT's points."""

    sct: sitk.Image
    to_plan: sitk.Transform  # To the plan's frame, as the patient lay under the beams.
    rigid: sitk.Transform  # To the same bones in the planning CT.
    to_ct: sitk.Transform  # To the same tissue in the planning CT.
    deform_targets: bool = False

    def carrier(self, structure: Structure) -> sitk.Transform:
        """The transform that this structure follows."""
        return self.rigid if moves_rigidly(structure, deform_targets=self.deform_targets) else self.to_ct


@dataclass(frozen=True)
class Estimate:
    """The day's dose, and how well the engine gives the planned one."""

    dose: sitk.Image  # On the planned dose's grid.
    model_error_percent: (
        float  # The engine's mean distance from the planned dose where that is high, after one common scale.
    )


def estimate_dose(
    planned: sitk.Image, beams: Sequence[Beam], structures: Sequence[Structure], ct: sitk.Image, day: TreatmentDay
) -> Estimate:
    """Scale the `planned` dose to the day. `ct` is the planning CT without its couch, as the synthetic CT is."""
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


_VOXELS, _FINEST_MM, _MARGIN_MM = 12e6, 0.5, 30.0
TISSUE_DENSITY = 0.5


def overrides_in_use(structures: Sequence[Structure], beams: Sequence[Beam]) -> list[Structure]:
    """List the structures that override the density, the largest first. A bolus counts only if the beams use it."""
    boluses = {beam.boluses for beam in beams}
    dense = {one.number for one in structures if one.relative_electron_density is not None}
    used = [one for one in structures if one.number in (max(boluses) if one.interpreted_type == "BOLUS" else dense)]
    if len(boluses) > 1 or not max(boluses) <= dense:
        raise InputError(
            "The dose cannot be estimated: the plan has a bolus for some beams only, or one without contours and a "
            "density. Recalculate the plan in the planning system."
        )
    return sorted(used, key=lambda one: (one.interpreted_type != "EXTERNAL", -_volume_mm3(one)))


def _volume_mm3(structure: Structure) -> float:
    region = contour_region(structure.contours_mm, slice_mm=3, coarsest_mm=5, samples=1e5)
    return float(np.count_nonzero(sitk.GetArrayViewFromImage(region)) * np.prod(region.GetSpacing()))


def density_grid(ct: sitk.Image, overrides: Sequence[Structure]) -> sitk.Image:
    """Make a grid round the patient and the overrides, with room for the day's shift."""
    points_mm = [contour for structure in overrides for contour in structure.contours_mm]
    if (matter := sitk.GetArrayViewFromImage(ct) > AIR_HU).any() or not points_mm:
        ranges = index_ranges(matter if matter.any() else ~matter)[::-1]
        points_mm.append(corners_mm(ct[tuple(slice(int(first), int(last) + 1) for first, last in ranges)]))
    every_mm = np.concatenate(points_mm)
    low_mm, high_mm = every_mm.min(axis=0) - _MARGIN_MM, every_mm.max(axis=0) + _MARGIN_MM
    voxel_mm = max(((high_mm - low_mm).prod() / _VOXELS) ** (1 / 3), _FINEST_MM)
    return axial_grid(low_mm, np.ceil((high_mm - low_mm) / voxel_mm) + 1, np.full(3, voxel_mm))


def densities_on(grid: sitk.Image, scan: sitk.Image, to_scan: sitk.Transform) -> np.ndarray:
    """A scan's relative electron densities on `grid`; NaN where it does not reach."""
    hu = sitk.Resample(scan, grid, to_scan, sitk.sitkLinear, np.nan, sitk.sitkFloat32)
    return np.interp(sitk.GetArrayViewFromImage(hu), *DENSITY_TABLE).astype(np.float32)


def override(densities: np.ndarray, structure: Structure, share: np.ndarray) -> None:
    """Give a structure its density, in place, by each voxel's `share` in it. A couch gives way to the patient."""
    if structure.interpreted_type == "SUPPORT":
        share = share * (densities < TISSUE_DENSITY)
    densities += (np.float32(structure.relative_electron_density) - densities) * share


def planned_density(ct: sitk.Image, overrides: Sequence[Structure], grid: sitk.Image) -> sitk.Image:
    """The relative electron densities of the planning day, on `grid`."""
    densities = np.nan_to_num(densities_on(grid, ct, sitk.Transform()))
    for structure in overrides:
        override(densities, structure, sitk.GetArrayFromImage(rasterise(structure.contours_mm, grid)))
    return like(densities, grid)
