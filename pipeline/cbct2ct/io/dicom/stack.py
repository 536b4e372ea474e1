"""Slices put in order, and their grid, from positions and orientations: never from numbers, names or thickness."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cbct2ct.core.grids import GRID_TOLERANCE_MM, Grid
from cbct2ct.errors import InputError
from cbct2ct.io.dicom.header import Slice
from cbct2ct.io.grid import MAX_SKEW, checked_grid

_SAME_POSITION_MM = 0.01


@dataclass(frozen=True)
class Stack:
    """A series' slices in order, and their grid."""

    planes: list[list[Slice]]  # In order along the normal; the slices of one plane repeat each other's position.
    grid: Grid  # With `unevenness`, the even grid that covers the slices.
    unevenness: str | None
    has_gaps: bool

    def indices(self) -> np.ndarray:
        """Where each plane's first pixel lies, in the grid's (x, y, z) voxels."""
        offsets_mm = np.array([plane[0].position_mm for plane in self.planes]) - self.grid.origin_mm
        return offsets_mm @ np.reshape(self.grid.direction, (3, 3)) / self.grid.spacing_mm


def position_text(one: Slice) -> str:
    """The coordinate along the patient axis that the slices advance on, as a viewer shows it."""
    axis = int(np.abs(np.cross(one.orientation[:3], one.orientation[3:])).argmax())
    return f"{'xyz'[axis]} = {round(one.position_mm[axis], 2) + 0.0:g} mm"


def stack_slices(slices: Sequence[Slice], *, name: str) -> Stack:
    """Put slices in order. Gaps and tilt are noted; any other flaw is refused, under the series' `name`."""
    first = slices[0]
    axes = _common_axes(slices, name)
    coordinates_mm = np.array([one.position_mm for one in slices]) @ axes
    order = np.argsort(coordinates_mm[:, 2], kind="stable")
    starts = np.flatnonzero(np.diff(coordinates_mm[order, 2], prepend=-np.inf) > _SAME_POSITION_MM)
    groups = np.split(order, starts[1:])
    planes = [[slices[index] for index in group] for group in groups]
    for group in groups:
        if len(group) > 1 and np.ptp(coordinates_mm[group], axis=0).max() > GRID_TOLERANCE_MM:
            raise conflict(slices[group[0]], name=name)
    if len(planes) < 2:
        raise InputError(f"{name} is a single slice, not a volume. Give the folder that holds the whole scan.")

    relative_mm = coordinates_mm[order[starts]] - coordinates_mm[order[0]]
    length_mm = relative_mm[-1, 2]
    gaps, tilt = _gaps(planes, relative_mm[:, 2]), _tilt(relative_mm)
    count = round(length_mm / _usual_gap_mm(relative_mm[:, 2])) + 1 if gaps else len(planes)
    spacing_mm = np.array([*first.pixel_spacing_mm[::-1], length_mm / (count - 1)])
    size, origin_mm = np.array([first.storage.columns, first.storage.rows, count]), np.array(planes[0][0].position_mm)
    if tilt:
        shifts = np.round(relative_mm[:, :2] / spacing_mm[:2], 3)
        low, high = np.floor(shifts.min(axis=0)), np.ceil(shifts.max(axis=0))
        size[:2] += (high - low).astype(int)
        origin_mm += axes[:, :2] @ (low * spacing_mm[:2])
    grid = checked_grid(size.tolist(), axes * spacing_mm, origin_mm, name=name)
    return Stack(planes, grid, f"{name} {gaps or tilt}." if gaps or tilt else None, bool(gaps))


def conflict(one: Slice, *, name: str) -> InputError:
    """The error for two different slices at one position."""
    return InputError(
        f"{name} has conflicting slices at {position_text(one)}: two scans or phases share one series UID. "
        "Export one of them by itself."
    )


def _common_axes(slices: Sequence[Slice], name: str) -> np.ndarray:
    """The directions of the rows, the columns and their normal, as columns."""
    first = slices[0]
    for what, values, tolerance in (
        ("size", [(one.storage.rows, one.storage.columns) for one in slices], 0),
        ("pixel spacing", [one.pixel_spacing_mm for one in slices], 1e-4),
        ("orientation", [one.orientation for one in slices], 1e-4),
    ):
        differs = np.abs(np.array(values) - np.median(values, axis=0)).max(axis=1) > tolerance
        if differs.any():
            odd = slices[int(differs.argmax())]
            raise InputError(f"{name} changes its {what} at {position_text(odd)}. Export the axial scan by itself.")
    in_plane = np.reshape(first.orientation, (2, 3))
    if np.abs(in_plane @ in_plane.T - np.eye(2)).max() > 2 * MAX_SKEW:
        raise InputError(f"{name} has an orientation that is not two perpendicular unit vectors. Export it again.")
    axes = np.column_stack([*in_plane, np.cross(*in_plane)])
    return axes / np.linalg.norm(axes, axis=0)


def _usual_gap_mm(along_mm: np.ndarray) -> float:
    # The lower quartile: missing slices only widen gaps, and one stray close pair should not set the spacing.
    return float(np.quantile(np.diff(along_mm), 0.25, method="lower"))


def _gaps(planes: list[list[Slice]], along_mm: np.ndarray) -> str | None:
    if np.abs(along_mm - np.linspace(0, along_mm[-1], len(along_mm))).max() <= GRID_TOLERANCE_MM + 1e-6:
        return None
    gaps_mm, usual_mm = np.diff(along_mm), _usual_gap_mm(along_mm)
    worst = int(np.abs(gaps_mm - usual_mm).argmax())
    steps = gaps_mm / usual_mm
    missing = int((np.round(steps) - 1).sum()) if np.abs(steps - np.round(steps)).max() < 0.05 else 0
    between = f"between {position_text(planes[worst][0])} and {position_text(planes[worst + 1][0])}"
    sizes = f"the gap {between} is {gaps_mm[worst]:.4g} mm where the usual one is {usual_mm:.4g} mm"
    if missing <= 0:
        return f"has uneven gaps between its slices: {sizes}"
    before = planes[worst][0]
    towards = np.subtract(planes[worst + 1][0].position_mm, before.position_mm) / steps[worst]
    absent = position_text(before._replace(position_mm=tuple(before.position_mm + towards)))
    return f"is missing {f'{missing} slices, one' if missing > 1 else 'a slice'} at {absent}: {sizes}"


def _tilt(relative_mm: np.ndarray) -> str | None:
    sideways_mm = np.linalg.norm(relative_mm[:, :2], axis=1)
    if sideways_mm.max() <= 2 * GRID_TOLERANCE_MM:
        return None
    worst, most_mm = int(sideways_mm.argmax()), sideways_mm.max()
    degrees = np.degrees(np.arctan2(most_mm, relative_mm[worst, 2]))
    return f"is sheared, as by a gantry tilt of {degrees:.2g} degrees: slices shift {most_mm:.3g} mm sideways"
