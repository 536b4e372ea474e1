"""How the way from the skin to the CBCT's axis has changed since the planning day, by gantry angle."""

from dataclasses import dataclass

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from cbct2ct.checks.coverage import full_slices
from cbct2ct.masks.axial import AxialStack
from cbct2ct.radiotherapy import PATIENT_TO_COUCH
from cbct2ct.units import AIR_HU, DENSITY_TABLE
from cbct2ct.verdicts import Check, graded

GANTRY_DEG = np.arange(0, 360, 10)
PLANES, PIXEL_MM, REACH_MM = 11, 2.0, 330.0
SKIN_HU = -400.0
CHANGE_WORTH_A_LOOK_MM = 10.0


@dataclass(frozen=True)
class DepthChange:
    """Today less the planning day, as means over the scan's length. `position` is the one that the angles assume."""

    gantry_deg: list[int]
    outline_mm: list[float]
    water_equivalent_mm: list[float]
    position: str

    def checks(self) -> list[Check]:
        checks = []
        for name, words, changes_mm in (
            ("outline_change", "outline", self.outline_mm),
            ("depth_change", "water-equivalent depth", self.water_equivalent_mm),
        ):
            most = int(np.abs(changes_mm).argmax())
            finding = f"The {words} has changed by up to {changes_mm[most]:+.1f} mm, at gantry {self.gantry_deg[most]}."
            advice = "Check the plan's dose on this synthetic CT."
            limits = {"warn": CHANGE_WORTH_A_LOOK_MM, "fail": None}
            checks.append(graded(name, abs(changes_mm[most]), **limits, finding=finding, advice=advice))  # type: ignore[arg-type]
        return checks


def depth_change(
    sct: sitk.Image, ct: sitk.Image, rigid: sitk.Transform, *, field: sitk.Image, position: str
) -> DepthChange | None:
    """With the bones aligned by `rigid`. `ct` has no couch, and is NaN where blank. None if it misses the axis."""
    stack = AxialStack.of(field)
    full = full_slices(stack.values)
    shape = sitk.LabelShapeStatisticsImageFilter()
    shape.ComputePerimeterOff()
    shape.Execute(stack.to_mask(stack.values * full[:, None, None]))
    step_mm, side = full.sum() * stack.spacing_mm[0] / (PLANES + 1), round(2 * REACH_MM / PIXEL_MM) + 1
    origin_mm = np.subtract(shape.GetCentroid(1), (REACH_MM, REACH_MM, step_mm * (PLANES - 1) / 2)).tolist()
    grid = origin_mm, (PIXEL_MM, PIXEL_MM, step_mm), np.eye(3).ravel().tolist()
    today, planned = (
        sitk.GetArrayFromImage(
            sitk.Resample(image, (side, side, PLANES), move, sitk.sitkLinear, *grid, np.nan, sitk.sitkFloat32)
        )
        for image, move in ((sct, sitk.Transform()), (ct, rigid))
    )
    both = np.isfinite((today + planned)[:, side // 2, side // 2])
    if not both.any():
        return None
    position = position if position in PATIENT_TO_COUCH else "HFS"
    change_mm = _depths_mm(today[both], position) - _depths_mm(planned[both], position)
    return DepthChange(GANTRY_DEG.tolist(), *change_mm.round(1).tolist(), position=position)  # type: ignore[misc]


def _depths_mm(planes: np.ndarray, position: str) -> np.ndarray:
    """The distance to the skin, and the water-equivalent one, for each angle."""
    (left, _, _), _, (_, back, _) = PATIENT_TO_COUCH[position]
    angles, way_mm = np.radians(GANTRY_DEG)[:, None], np.arange(0.5, REACH_MM)
    rays = (np.stack([back * np.cos(angles) * way_mm, left * np.sin(angles) * way_mm]) + REACH_MM) / PIXEL_MM
    hu = np.stack([ndimage.map_coordinates(np.nan_to_num(plane, nan=AIR_HU), rays, order=1) for plane in planes])
    skin_mm, water_mm = ((hu > SKIN_HU) * way_mm).max(axis=2), np.interp(hu, *DENSITY_TABLE).sum(axis=2)
    return np.stack([skin_mm.mean(axis=0), water_mm.mean(axis=0)])
