"""A beam as a few directions, each with the fluence that passes its jaws and leaves."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import batched
from typing import NamedTuple

import numpy as np
from scipy import ndimage
from scipy.sparse import csr_array
from scipy.spatial.transform import Rotation

from cbct2ct.core.radiotherapy import PATIENT_TO_COUCH, Beam, Collimator
from cbct2ct.dose.engine.kernel import beam_quality

SECTOR_DEG, PIXEL_MM = 4.0, 1.25
LEAF_TRANSMISSION = 0.015
HALF_FIELD_MM = 210.0
# Moving leaves are sampled this finely.
LEAF_STEP_MM, MOST_LEAF_STEPS = 3.0, 20
# Without a flattening filter, a 6 MV beam falls by about a quarter this far from its axis.
UNFLATTENED_WIDTH_MM = 100.0
# A metal wedge's thin end lies about this far from the axis; a motorised one's, further.
WEDGE_TOE_MM = {"STANDARD": 110.0, "MOTORIZED": 130.0}
_MOMENTS_AT_ONCE = 8


class Fluence(NamedTuple):
    """Monitor units at the isocentre's distance, indexed (Y, X), and the pixels' centres along those axes."""

    units: np.ndarray
    y_mm: np.ndarray
    x_mm: np.ndarray

    def round_about(self, chosen: np.ndarray, margin_mm: float, *, within: bool = False) -> Fluence:
        """The box round some pixels, with a margin. Unless it is to stay `within` this one, 0 is added as needed."""
        margin = round(margin_mm / PIXEL_MM)
        added = 0 if within else margin
        ends = (np.flatnonzero(chosen.any(axis=other))[[0, -1]] + added for other in (1, 0))
        rows, columns = (slice(max(first - margin, 0), last + margin + 1) for first, last in ends)
        y_mm, x_mm = (mm[0] + PIXEL_MM * np.arange(-added, len(mm) + added) for mm in (self.y_mm, self.x_mm))
        return Fluence(np.pad(self.units, added)[rows, columns], y_mm[rows], x_mm[columns])


@dataclass(frozen=True, eq=False)
class Direction:
    """A sector of a beam. `moments` are fractional control-point numbers; each delivers its `monitor_units`."""

    beam: Beam
    moments: np.ndarray
    monitor_units: np.ndarray

    @cached_property
    def angles_deg(self) -> np.ndarray:
        """The mean angles of the couch, the gantry and the collimator."""
        return np.average(_angles_deg(self.beam, self.moments), 0, self.monitor_units)

    def fluence(self) -> Fluence:
        """What passes the jaws, the leaves and the wedge, in the collimator's axes."""
        edges_mm = {axis: _edges_mm(*_reach_mm(self.beam, axis)) for axis in "YX"}
        y_mm, x_mm = (edges_mm[axis][:-1] + PIXEL_MM / 2 for axis in "YX")
        total = np.zeros((len(y_mm), len(x_mm)), np.float32)
        for part in batched(range(len(self.moments)), _MOMENTS_AT_ONCE, strict=False):
            moments, passed = self.moments[[*part]], self.monitor_units[[*part], None].astype(np.float32)
            for collimator in sorted(self.beam.collimators, key=lambda one: one.boundaries_mm is not None):
                passed = passed * _transmission(collimator, moments, edges_mm)
            passed = np.broadcast_to(passed, (len(y_mm), len(moments), len(x_mm)))
            for moment, own in zip(moments, passed.swapaxes(0, 1), strict=True):
                is_wedged = self.beam.wedge and self.beam.wedge.inserted[int(moment)]
                total += own * _wedge_shape(self.beam, y_mm, x_mm, own) if is_wedged else own
        total *= np.outer(np.abs(y_mm) < HALF_FIELD_MM, np.abs(x_mm) < HALF_FIELD_MM)
        if self.beam.unflattened:
            half_width_mm = UNFLATTENED_WIDTH_MM * (6 / self.beam.energy_mv) ** 0.85
            total *= (1 + (x_mm**2 + y_mm[:, None] ** 2) / half_width_mm**2) ** -0.4
        return Fluence(total, y_mm, x_mm)


@dataclass(frozen=True)
class View:
    """Directions that come from one place with one quality, and so can share their rays. Arcs often do."""

    members: list[Direction]

    @property
    def beam(self) -> Beam:
        """The first of the beams, in whose collimator's axes the view is given."""
        return self.members[0].beam

    def to_patient(self) -> np.ndarray:
        """The 4x4 matrix from the collimator's axes (IEC 61217: about the isocentre, with Z towards the source)."""
        first = self.members[0].angles_deg
        turns = [(one.angles_deg - first + 180) % 360 - 180 for one in self.members]
        couch, gantry, _ = first + np.average(turns, 0, [one.monitor_units.sum() for one in self.members])
        matrix = np.eye(4)
        to_couch = Rotation.from_euler("ZYZ", [-couch, gantry, first[2]], degrees=True).as_matrix()
        matrix[:3, :3] = np.transpose(PATIENT_TO_COUCH[self.beam.position]) @ to_couch
        matrix[:3, 3] = self.beam.isocentre_mm
        return matrix

    def fluence(self) -> Fluence:
        """The sum of the members' fluences, each turned by its own collimator."""
        parts = [one.fluence() for one in self.members]
        if len(parts) == 1:
            return parts[0]
        turns = (np.radians(one.angles_deg[2] - self.members[0].angles_deg[2]) for one in self.members)
        to_view = [np.array([[np.cos(turn), np.sin(turn)], [-np.sin(turn), np.cos(turn)]]) for turn in turns]
        corners_mm = np.hstack(
            [
                turn @ [one.y_mm[[0, 0, -1, -1]], one.x_mm[[0, -1, 0, -1]]]
                for turn, one in zip(to_view, parts, strict=True)
            ]
        )
        y_mm, x_mm = (_edges_mm(along.min(), along.max())[:-1] + PIXEL_MM / 2 for along in corners_mm)
        total = np.zeros((len(y_mm), len(x_mm)), np.float32)
        for turn, one in zip(to_view, parts, strict=True):
            offset = (turn.T @ [y_mm[0], x_mm[0]] - [one.y_mm[0], one.x_mm[0]]) / PIXEL_MM
            total += ndimage.affine_transform(one.units, turn.T, offset, total.shape, order=1)
        return Fluence(total, y_mm, x_mm)


def views(beams: Sequence[Beam]) -> list[View]:
    """All the beams' directions, gathered by where they come from. A fixed beam keeps its exact angle."""
    gathered = defaultdict(list)
    for beam in beams:
        source = beam.energy_mv, beam.unflattened, beam.source_axis_mm, beam.position, tuple(beam.isocentre_mm)
        is_arc = np.ptp(beam.gantry_deg) > SECTOR_DEG
        for direction in directions(beam):
            couch, gantry, _ = direction.angles_deg.round(6) % 360
            gathered[source, is_arc, couch.round(1), gantry // SECTOR_DEG if is_arc else gantry].append(direction)
    return [*map(View, gathered.values())]


def directions(beam: Beam) -> Iterator[Direction]:
    """Split a beam into sectors of gantry, couch and collimator angle."""
    turns_deg = np.abs(np.diff(_angles_deg(beam, np.arange(len(beam.monitor_units))), axis=0)).max(axis=1)
    travels_mm = np.max([np.abs(np.diff(one.positions_mm, axis=0)).max(axis=(1, 2)) for one in beam.collimators], 0)
    counts = np.maximum(turns_deg / (SECTOR_DEG / 2), np.minimum(travels_mm / LEAF_STEP_MM, MOST_LEAF_STEPS))
    sectors = defaultdict(list)
    for index, (units, count) in enumerate(zip(np.diff(beam.monitor_units), np.ceil(counts).clip(1), strict=True)):
        moments = index + (np.arange(count if units > 0 else 0) + 0.5) / count
        for moment, angles in zip(moments, _angles_deg(beam, moments), strict=True):
            sectors[tuple(angles // SECTOR_DEG)].append((moment, units / count))
    return (Direction(beam, *np.transpose(samples)) for samples in sectors.values())


def _angles_deg(beam: Beam, moments: np.ndarray) -> np.ndarray:
    tracks = beam.couch_deg, beam.gantry_deg, beam.collimator_deg
    return np.column_stack([np.interp(moments, range(len(track)), track) for track in tracks])


def _reach_mm(beam: Beam, axis: str) -> tuple[float, float]:
    """How far along a collimator's axis anything passes: within the jaws, and where there are leaves."""
    low_mm, high_mm = -HALF_FIELD_MM, HALF_FIELD_MM
    for one in beam.collimators:
        if (one.axis == axis) == (one.boundaries_mm is None):
            limits_mm = one.positions_mm if one.boundaries_mm is None else one.boundaries_mm
            low_mm, high_mm = max(low_mm, limits_mm.min()), min(high_mm, limits_mm.max())
    return low_mm, max(low_mm, high_mm)


def _edges_mm(low_mm: float, high_mm: float) -> np.ndarray:
    """Of the pixels that hold a range, with one to spare at either end."""
    return np.arange(low_mm // PIXEL_MM - 1, np.ceil(high_mm / PIXEL_MM) + 2, dtype=np.float32) * PIXEL_MM


def _transmission(collimator: Collimator, moments: np.ndarray, edges_mm: dict[str, np.ndarray]) -> np.ndarray:
    """The share that passes, as (Y, moments, X). A jaw's has only one pixel across its motion."""
    before, after = (collimator.positions_mm[moments.astype(int) + step] for step in (0, 1))
    low_mm, high_mm = (before + (after - before) * (moments % 1)[:, None, None]).transpose(1, 2, 0)
    opening = _covered(low_mm, high_mm, edges_mm[collimator.axis])
    if (boundaries_mm := collimator.boundaries_mm) is not None:
        rows = _covered(boundaries_mm[:-1], boundaries_mm[1:], edges_mm["Y" if collimator.axis == "X" else "X"])
        passed = (LEAF_TRANSMISSION + (1 - LEAF_TRANSMISSION) * opening).reshape(len(rows), -1)
        opening = (csr_array(rows.T) @ passed).reshape(-1, *opening.shape[1:])
    return opening if collimator.axis == "X" else opening.T


def _wedge_shape(beam: Beam, y_mm: np.ndarray, x_mm: np.ndarray, opening: np.ndarray) -> np.ndarray:
    """What a wedge lets through. Its angle is that of the isodoses at 10 cm, so it offsets the fall with depth."""
    wedge = beam.wedge
    assert wedge
    fall_per_mm = -np.log(beam_quality(beam.energy_mv, unflattened=beam.unflattened)) / 100 + 2 / beam.source_axis_mm
    slope_per_mm, turn = fall_per_mm * np.tan(np.radians(wedge.angle_deg)), np.radians(wedge.orientation_deg)
    to_toe_mm = np.float32(np.cos(turn)) * y_mm[:, None] - np.float32(np.sin(turn)) * x_mm
    if wedge.factor:
        return np.exp(to_toe_mm * np.float32(slope_per_mm)) * np.float32(wedge.factor)
    # A dynamic wedge is a jaw that closes, so the field's far edge gets the whole beam.
    toe_mm = WEDGE_TOE_MM.get(wedge.kind) or to_toe_mm[opening >= opening.max() / 2].max()
    return np.exp(np.minimum(to_toe_mm - toe_mm, 0) * np.float32(slope_per_mm))


def _covered(low_mm: np.ndarray, high_mm: np.ndarray, edges_mm: np.ndarray) -> np.ndarray:
    """The share of each pixel that lies in each interval."""
    low_mm, high_mm = (each[..., None].astype(np.float32) for each in (low_mm, high_mm))
    return (np.minimum(high_mm, edges_mm[1:]) - np.maximum(low_mm, edges_mm[:-1])).clip(0) / PIXEL_MM
