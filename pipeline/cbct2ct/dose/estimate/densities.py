"""The densities that the engine sees on the planning day and today, with the plan's overrides."""

from collections.abc import Sequence, Set
from dataclasses import dataclass, replace

import numpy as np
import SimpleITK as sitk

from cbct2ct.checks.dose import BOLUS_ABSENT, OVERRIDE_HIDES
from cbct2ct.core.axial import cropped_to
from cbct2ct.core.findings import Check
from cbct2ct.core.grids import AnyImage, Grid, as_itk, axial_grid, corners_mm, like
from cbct2ct.core.morphology import with_holes
from cbct2ct.core.radiotherapy import Beam, Structure
from cbct2ct.core.units import AIR_HU, DENSITY_TABLE
from cbct2ct.dose.motion import Motion
from cbct2ct.dose.regions import coarse_region, volume_mm3
from cbct2ct.errors import InputError
from cbct2ct.masks.contours import rasterise
from cbct2ct.registration.resampling import Resampler

_VOXELS, _FINEST_MM, _COARSE_MM, _MARGIN_MM = 12e6, 0.5, 2.5, 30.0
TISSUE_DENSITY = 0.5
# Smaller parts of an override cannot be compared, as a millimetre's misfit would decide.
_LEAST_COMPARED_MM3, _LEAST_BOLUS_SHARE, _MOST_HIDDEN_DENSITY, _DENSEST = 2000.0, 0.7, 0.25, 1.2


@dataclass(frozen=True)
class TreatmentDay:
    """The patient of one day: the synthetic CT, how it lay under the beams, and how it has moved since planning."""

    sct: AnyImage
    to_plan: sitk.Transform  # To the plan's frame, as the patient lay under the beams.
    motion: Motion
    seen: sitk.Image | None = None  # The part of `sct` that is from the CBCT; by default, all of it.
    no_data: sitk.Image | None = None  # Where the body goes on, but neither scan shows it.

    def seen_on(self, grid: sitk.Image, to_cbct: sitk.Transform) -> np.ndarray:
        """Which voxels of `grid` the CBCT shows."""
        seen = as_itk(self.sct) > -np.inf if self.seen is None else self.seen
        return sitk.GetArrayFromImage(sitk.Resample(seen, grid, to_cbct, sitk.sitkNearestNeighbor)) > 0


def overrides_in_use(structures: Sequence[Structure], beams: Sequence[Beam]) -> list[Structure]:
    """List the structures that override the density, the largest first. A bolus counts only if a beam uses it."""
    boluses = frozenset[int]().union(*(beam.boluses for beam in beams))
    if lacking := boluses - {one.number for one in structures}:
        raise InputError(
            f"The dose cannot be estimated: the plan's bolus, structure number {min(lacking)}, has no contours. Export "
            "the plan's own structure set."
        )
    used = [_as_bolus(one) for one in structures if one.number in boluses]
    dense = [one for one in structures if one.relative_electron_density is not None and one.number not in boluses]
    used += [one for one in dense if one.interpreted_type != "BOLUS"]
    return sorted(used, key=lambda one: (one.interpreted_type != "EXTERNAL", -volume_mm3(coarse_region(one))))


def _as_bolus(structure: Structure) -> Structure:
    density = 1.0 if structure.relative_electron_density is None else structure.relative_electron_density
    return replace(structure, interpreted_type="BOLUS", physical_properties={"REL_ELEC_DENSITY": density})


def compare_overrides(overrides: Sequence[Structure], ct: sitk.Image, day: TreatmentDay) -> dict[int, Check]:
    """A check, by its number, for each override that the day's image does not bear out."""
    checks, to_cbct = {}, day.motion.rigid.GetInverse()
    for structure in (one for one in overrides if one.interpreted_type != "SUPPORT"):
        region = coarse_region(structure)
        inside = (sitk.GetArrayViewFromImage(region) > 0) & day.seen_on(region, to_cbct)
        if inside.sum() * np.prod(region.GetSpacing()) < _LEAST_COMPARED_MM3:
            continue
        scans = (ct, sitk.Transform()), (day.sct, to_cbct)
        planned, today = (np.nan_to_num(densities_on(region, *scan)[inside]).clip(max=_DENSEST) for scan in scans)
        density = min(structure.relative_electron_density or 0, _DENSEST)
        if structure.interpreted_type == "BOLUS":
            if (share := float(np.mean(today >= density / 2))) < _LEAST_BOLUS_SHARE:
                checks[structure.number] = BOLUS_ABSENT(structure.number, share, value=round(share, 3))
        elif np.abs(today - density).mean() > np.abs(planned - density).mean() + _MOST_HIDDEN_DENSITY:
            checks[structure.number] = OVERRIDE_HIDES(structure.number, planned.mean(), today.mean())
    return checks


def density_grid(ct: sitk.Image, overrides: Sequence[Structure]) -> sitk.Image:
    """Make a grid round the patient and the overrides, with room for the day's shift."""
    points_mm = [contour for structure in overrides for contour in structure.contours_mm]
    if (matter := sitk.GetArrayViewFromImage(ct) > AIR_HU).any() or not points_mm:
        points_mm.append(corners_mm(cropped_to(ct, matter) if matter.any() else ct))
    every_mm = np.concatenate(points_mm)
    low_mm, high_mm = every_mm.min(axis=0) - _MARGIN_MM, every_mm.max(axis=0) + _MARGIN_MM
    # Only contours can be finer than the CT's pixels.
    finest_mm = _FINEST_MM if overrides else np.clip(min(ct.GetSpacing()), _FINEST_MM, _COARSE_MM)
    voxel_mm = max(((high_mm - low_mm).prod() / _VOXELS) ** (1 / 3), finest_mm)
    return axial_grid(low_mm, np.ceil((high_mm - low_mm) / voxel_mm) + 1, np.full(3, voxel_mm))


def densities_on(grid: sitk.Image, scan: AnyImage, to_scan: sitk.Transform) -> np.ndarray:
    """A scan's relative electron densities on `grid`; NaN where it does not reach."""
    densities = Resampler.of(scan, Grid.of(grid), to_scan).voxels(np.nan)
    for plane in densities:
        plane[:] = np.interp(plane, *DENSITY_TABLE)
    return densities


def planned_density(ct: sitk.Image, overrides: Sequence[Structure], grid: sitk.Image) -> sitk.Image:
    """The relative electron densities of the planning day, on `grid`."""
    densities = np.nan_to_num(densities_on(grid, ct, sitk.Transform()))
    outside = densities < TISSUE_DENSITY
    for structure in overrides:
        _override(densities, outside, structure, sitk.GetArrayFromImage(rasterise(structure.contours_mm, grid)))
    return like(densities, grid)


def todays_density(
    ct: sitk.Image,
    overrides: Sequence[Structure],
    grid: sitk.Image,
    day: TreatmentDay,
    *,
    worn: Set[int],
    absent: Set[int],
) -> sitk.Image:
    """Today's densities for beams with the boluses that are `worn`. For one that is `absent`, the CBCT is believed."""
    to_cbct = day.to_plan.GetInverse()
    densities = densities_on(grid, day.sct, to_cbct)
    planned = np.nan_to_num(densities_on(grid, ct, sitk.CompositeTransform([day.motion.rigid, to_cbct])), copy=False)
    np.copyto(densities, planned, where=np.isnan(densities))
    outside = densities < TISSUE_DENSITY
    for structure in overrides:
        if structure.interpreted_type == "EXTERNAL":
            share = filled(densities)
        else:
            mask = rasterise(structure.contours_mm, grid)
            if structure.interpreted_type != "SUPPORT":  # The couch stays where the plan has it.
                to_ct = sitk.CompositeTransform([day.motion.carrier(structure), to_cbct])
                mask = sitk.Resample(mask, to_ct, sitk.sitkLinear, 0, sitk.sitkFloat32)
            share = sitk.GetArrayFromImage(mask)
        is_bolus = structure.interpreted_type == "BOLUS"
        if is_bolus and structure.number in absent:
            share = share * ~day.seen_on(grid, to_cbct)
        if is_bolus and structure.number not in worn:  # It is taken off for these beams.
            densities += (planned - densities) * share
        else:
            _override(densities, outside, structure, share)
    return like(densities, grid)


def _override(densities: np.ndarray, outside: np.ndarray, structure: Structure, share: np.ndarray) -> None:
    """Give a structure its density, in place, by each voxel's `share` in it. A couch stays `outside` the patient."""
    if structure.interpreted_type == "SUPPORT":
        share = share * outside
    densities += (np.float32(structure.relative_electron_density) - densities) * share
    if structure.interpreted_type != "SUPPORT":
        outside &= (share == 0) | (densities < TISSUE_DENSITY)


def filled(densities: np.ndarray) -> np.ndarray:
    """Tissue, with the gas and lungs that it encloses in each axial slice."""
    return with_holes(densities >= TISSUE_DENSITY)
