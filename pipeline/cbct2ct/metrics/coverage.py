"""How much of the patient a CBCT shows, and how the way from the skin to its axis has changed since planning."""

from dataclasses import replace
from typing import Any

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from cbct2ct.checks.images import (
    CONE_ENDS,
    CUT_OFF,
    DEPTH_CHANGE,
    METAL,
    NO_DATA,
    OUTLINE_CHANGE,
    TRUNCATION,
    USABLE_LENGTH,
)
from cbct2ct.core.axial import AxialStack
from cbct2ct.core.findings import Check
from cbct2ct.core.grids import AnyImage, Grid, index_to_mm
from cbct2ct.core.radiotherapy import PATIENT_TO_COUCH
from cbct2ct.core.units import AIR_HU, DENSITY_TABLE, FROM_CT
from cbct2ct.masks.couch import field_edge
from cbct2ct.registration.resampling import resample

# Slices with less of the widest field than this are the cone's ends.
FULL_FIELD_SHARE = 0.9
CUT_EDGE_MM, METAL_HU = 40.0, 2800.0


def full_slices(fov_mask: np.ndarray) -> np.ndarray:
    """Which slices of a (z, y, x) field of view are not narrowed by the cone."""
    areas = np.count_nonzero(fov_mask, axis=(1, 2))
    return areas >= FULL_FIELD_SHARE * areas.max()


def check_coverage(body: AnyImage, fov_mask: AnyImage, *, whole: tuple[AnyImage, AnyImage] | None) -> list[Check]:
    """Measure how much of the body the CBCT shows. `whole` is the filled-in synthetic CT, and its source."""
    stack = AxialStack.of(fov_mask)
    in_fov, pixel_mm = stack.values > 0, stack.spacing_mm[1:].max()
    edge = in_fov & field_edge(in_fov, stack.spacing_mm)
    cut = np.count_nonzero(edge & (stack.read(body) > 0), axis=(1, 2)) * pixel_mm > CUT_EDGE_MM
    full = full_slices(in_fov)
    length_mm = np.count_nonzero(full | ~cut & in_fov.any(axis=(1, 2))) * stack.spacing_mm[0]
    checks = [USABLE_LENGTH(length_mm)]
    if whole:
        sct, source = map(AxialStack.of, whole)
        beside = _slices_at(sct, _heights_mm(stack)[full])
        sources, hu = source.values, sct.values
        tissue = np.concatenate([sources[index][hu[index] > SKIN_HU] for index in beside])
        check = TRUNCATION(share := float(np.mean(tissue == FROM_CT)) if tissue.size else 0.0)
        checks.append(replace(check, note=check.verdict == "pass" and share >= 0.01))
    return checks


def _heights_mm(stack: AxialStack) -> np.ndarray:
    """Each slice's place along the scan's own axis."""
    to_mm, axis = index_to_mm(stack.image), stack.array_axes[0]
    along = to_mm[:3, axis] / np.linalg.norm(to_mm[:3, axis]) * (-1 if 0 in stack.flipped else 1)
    return np.sort(along @ to_mm[:3, 3] + np.arange(len(stack.values)) * (along @ to_mm[:3, axis]))


def check_no_data(
    no_data: AnyImage | None, fov_mask: AnyImage, *, has_ct: bool
) -> tuple[list[list[float]] | None, list[Check]]:
    """The ranges of z in which the body is cut off and nothing fills it in, and their check."""
    if no_data is None:
        return None, []
    marks, field = AxialStack.of(no_data), AxialStack.of(fov_mask)
    is_cut, heights_mm = marks.values.any(axis=(1, 2)), _heights_mm(marks)
    ends = np.flatnonzero(np.diff(is_cut, prepend=False, append=False)).reshape(-1, 2) - (0, 1)
    ranges_mm = heights_mm[ends].round(1).tolist()
    where = " and ".join(f"{low:.0f} to {high:.0f}" for low, high in ranges_mm)
    share = float(is_cut[_slices_at(marks, _heights_mm(field)[full_slices(field.values)])].mean())
    return ranges_mm, [(NO_DATA if has_ct else CUT_OFF)(share, where) if share else CONE_ENDS(where)]


def _slices_at(stack: AxialStack, heights_mm: np.ndarray) -> np.ndarray:
    return np.abs(_heights_mm(stack) - heights_mm[:, None]).argmin(axis=1)


def check_metal(sct: AnyImage) -> Check:
    """Measure the volume that is as dense as metal."""
    return METAL(np.count_nonzero(np.asarray(sct) > METAL_HU) * np.prod(sct.GetSpacing()) / 1000)


GANTRY_DEG = np.arange(0, 360, 10)
PLANES, PIXEL_MM, REACH_MM = 11, 2.0, 330.0
SKIN_HU = -400.0


def depth_change(
    sct: AnyImage, ct: sitk.Image, rigid: sitk.Transform, *, fov_mask: AnyImage, position: str
) -> tuple[dict[str, Any] | None, list[Check]]:
    """Today's depths less the planning day's, by gantry angle and as means over the scan's length, and their checks.

    The bones are aligned by `rigid`. `ct` has no couch, and is NaN where blank. If it misses the axis, there are none.
    """
    stack = AxialStack.of(fov_mask)
    full = full_slices(stack.values)
    shape = sitk.LabelShapeStatisticsImageFilter()
    shape.ComputePerimeterOff()
    shape.Execute(stack.to_mask(stack.values * full[:, None, None]))
    step_mm, side = full.sum() * stack.spacing_mm[0] / (PLANES + 1), round(2 * REACH_MM / PIXEL_MM) + 1
    origin_mm = np.subtract(shape.GetCentroid(1), (REACH_MM, REACH_MM, step_mm * (PLANES - 1) / 2)).tolist()
    grid = Grid((side, side, PLANES), origin_mm, (PIXEL_MM, PIXEL_MM, step_mm), tuple(np.eye(3).ravel()))
    today, planned = (
        np.asarray(resample(image, grid, move, np.nan)) for image, move in ((sct, sitk.Transform()), (ct, rigid))
    )
    both = np.isfinite((today + planned)[:, side // 2, side // 2])
    if not both.any():
        return None, []
    position = position if position in PATIENT_TO_COUCH else "HFS"
    outline_mm, water_mm = (_depths_mm(today[both], position) - _depths_mm(planned[both], position)).round(1).tolist()
    checks = []
    for limit, changes_mm in (OUTLINE_CHANGE, outline_mm), (DEPTH_CHANGE, water_mm):
        most = int(np.abs(changes_mm).argmax())
        checks.append(limit(abs(changes_mm[most]), changes_mm[most], GANTRY_DEG[most]))
    change = {"gantry_deg": GANTRY_DEG.tolist(), "outline_mm": outline_mm, "water_equivalent_mm": water_mm}
    body_share = np.count_nonzero(today[both] > SKIN_HU) / max(int(np.sum(planned[both] > SKIN_HU)), 1)
    return change | {"body_volume_percent": round(100 * float(body_share - 1), 2), "position": position}, checks


def _depths_mm(planes: np.ndarray, position: str) -> np.ndarray:
    """The distance to the skin, and the water-equivalent one, for each angle."""
    (left, _, _), _, (_, back, _) = PATIENT_TO_COUCH[position]
    angles, way_mm = np.radians(GANTRY_DEG)[:, None], np.arange(0.5, REACH_MM)
    rays = (np.stack([back * np.cos(angles) * way_mm, left * np.sin(angles) * way_mm]) + REACH_MM) / PIXEL_MM
    hu = np.stack([ndimage.map_coordinates(np.nan_to_num(plane, nan=AIR_HU), rays, order=1) for plane in planes])
    skin_mm, water_mm = ((hu > SKIN_HU) * way_mm).max(axis=2), np.interp(hu, *DENSITY_TABLE).sum(axis=2)
    return np.stack([skin_mm.mean(axis=0), water_mm.mean(axis=0)])
