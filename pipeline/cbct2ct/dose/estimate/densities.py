"""The patient as the beams meet it: densities in the plan's frame, with the structure set's overrides."""

from collections.abc import Sequence

import numpy as np
import SimpleITK as sitk

from cbct2ct.core.axial import index_ranges
from cbct2ct.core.geometry import axial_grid, corners_mm
from cbct2ct.core.grids import like
from cbct2ct.core.radiotherapy import Beam, Structure
from cbct2ct.core.units import AIR_HU, DENSITY_TABLE
from cbct2ct.dose.regions import contour_region
from cbct2ct.errors import InputError
from cbct2ct.masks.contours import rasterise

_VOXELS, _FINEST_MM, _MARGIN_MM = 12e6, 0.5, 30.0
TISSUE_DENSITY = 0.5


def overrides_in_use(structures: Sequence[Structure], beams: Sequence[Beam]) -> list[Structure]:
    """The largest first, so that one inside another wins. A bolus counts only if the beams use it."""
    boluses = {beam.boluses for beam in beams}
    used = [
        one
        for one in structures
        if (
            one.number in max(boluses) if one.interpreted_type == "BOLUS" else one.relative_electron_density is not None
        )
    ]
    if len(boluses) > 1 or not max(boluses) <= {
        one.number for one in used if one.relative_electron_density is not None
    }:
        raise InputError(
            "The dose cannot be estimated: the plan has a bolus for some beams only, or one without contours and a "
            "density. Recalculate the plan in the planning system."
        )
    return sorted(used, key=lambda one: (one.interpreted_type != "EXTERNAL", -_volume_mm3(one)))


def _volume_mm3(structure: Structure) -> float:
    region = contour_region(structure.contours_mm, slice_mm=3, coarsest_mm=5, samples=1e5)
    return float(np.count_nonzero(sitk.GetArrayViewFromImage(region)) * np.prod(region.GetSpacing()))


def density_grid(ct: sitk.Image, overrides: Sequence[Structure]) -> sitk.Image:
    """Round the patient and the overrides, with room for the day's shift."""
    points_mm = [contour for structure in overrides for contour in structure.contours_mm]
    if (matter := sitk.GetArrayViewFromImage(ct) > AIR_HU).any() or not points_mm:
        ranges = index_ranges(matter if matter.any() else ~matter)[::-1]
        points_mm.append(corners_mm(ct[tuple(slice(int(first), int(last) + 1) for first, last in ranges)]))
    low_mm, high_mm = (
        np.concatenate(points_mm).min(axis=0) - _MARGIN_MM,
        np.concatenate(points_mm).max(axis=0) + _MARGIN_MM,
    )
    voxel_mm = max(((high_mm - low_mm).prod() / _VOXELS) ** (1 / 3), _FINEST_MM)
    return axial_grid(low_mm, np.ceil((high_mm - low_mm) / voxel_mm) + 1, np.full(3, voxel_mm))


def densities_on(grid: sitk.Image, scan: sitk.Image, to_scan: sitk.Transform) -> np.ndarray:
    """NaN where the scan does not reach."""
    hu = sitk.Resample(scan, grid, to_scan, sitk.sitkLinear, np.nan, sitk.sitkFloat32)
    return np.interp(sitk.GetArrayViewFromImage(hu), *DENSITY_TABLE).astype(np.float32)


def override(densities: np.ndarray, structure: Structure, share: np.ndarray) -> None:
    """In place. `share` is each voxel's part in the structure. A couch gives way to a patient who lies lower."""
    if structure.interpreted_type == "SUPPORT":
        share = share * (densities < TISSUE_DENSITY)
    densities += (np.float32(structure.relative_electron_density) - densities) * share


def planned_density(ct: sitk.Image, overrides: Sequence[Structure], grid: sitk.Image) -> sitk.Image:
    densities = np.nan_to_num(densities_on(grid, ct, sitk.Transform()))
    for structure in overrides:
        override(densities, structure, sitk.GetArrayFromImage(rasterise(structure.contours_mm, grid)))
    return like(densities, grid)
