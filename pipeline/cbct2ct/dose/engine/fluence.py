"""A beam as a few directions, each with the fluence that passes its jaws and leaves."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from cbct2ct.core.radiotherapy import PATIENT_TO_COUCH, Beam, Collimator
from cbct2ct.dose.engine.kernel import beam_quality

SECTOR_DEG = 4.0
LEAF_TRANSMISSION = 0.015
HALF_FIELD_MM = 210.0
# Moving leaves are sampled this finely.
LEAF_STEP_MM, MOST_LEAF_STEPS = 3.0, 20
# Without a flattening filter, a 6 MV beam falls by about a quarter this far from its axis.
UNFLATTENED_WIDTH_MM = 100.0
# A metal wedge's thin end lies about this far from the axis; a motorised one's, further.
WEDGE_TOE_MM = {"STANDARD": 110.0, "MOTORIZED": 130.0}


@dataclass(frozen=True, eq=False)
class Direction:
    """A sector of a beam. `moments` are fractional control-point numbers; each delivers its `monitor_units`."""

    beam: Beam
    moments: np.ndarray
    monitor_units: np.ndarray

    def to_patient(self) -> np.ndarray:
        """The 4x4 matrix from the collimator's axes (IEC 61217: about the isocentre, with Z towards the source)."""
        couch, gantry, collimator = np.average(_angles_deg(self.beam, self.moments), 0, self.monitor_units)
        matrix = np.eye(4)
        to_couch = Rotation.from_euler("ZYZ", [-couch, gantry, collimator], degrees=True).as_matrix()
        matrix[:3, :3] = np.transpose(PATIENT_TO_COUCH[self.beam.position]) @ to_couch
        matrix[:3, 3] = self.beam.isocentre_mm
        return matrix

    def fluence(self, pixel_mm: float) -> tuple[np.ndarray, np.ndarray]:
        """Monitor units at the isocentre's distance, indexed (Y, X), and the pixels' centres along either axis."""
        edges_mm = np.arange(-HALF_FIELD_MM, HALF_FIELD_MM + pixel_mm / 2, pixel_mm, dtype=np.float32)
        total, axis_mm = np.zeros((len(edges_mm) - 1,) * 2, np.float32), edges_mm[:-1] + pixel_mm / 2
        for moment, units in zip(self.moments, self.monitor_units, strict=True):
            passed: Any = np.float32(units)
            for collimator in sorted(self.beam.collimators, key=lambda one: one.boundaries_mm is not None):
                passed = passed * _transmission(collimator, moment, edges_mm)
            is_wedged = self.beam.wedge and self.beam.wedge.inserted[int(moment)]
            total += passed * _wedge_shape(self.beam, axis_mm, passed) if is_wedged else passed
        if self.beam.unflattened:
            half_width_mm = UNFLATTENED_WIDTH_MM * (6 / self.beam.energy_mv) ** 0.85
            total *= (1 + (axis_mm**2 + axis_mm[:, None] ** 2) / half_width_mm**2) ** -0.4
        return total, axis_mm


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


def _transmission(collimator: Collimator, moment: float, edges_mm: np.ndarray) -> np.ndarray:
    before, after = collimator.positions_mm[int(moment) : int(moment) + 2]
    low_mm, high_mm = before + (after - before) * (moment % 1)
    opening = _covered(low_mm, high_mm, edges_mm)
    if (boundaries_mm := collimator.boundaries_mm) is not None:
        rows = _covered(boundaries_mm[:-1], boundaries_mm[1:], edges_mm)
        opening = rows.T @ (LEAF_TRANSMISSION + (1 - LEAF_TRANSMISSION) * opening)
    return opening if collimator.axis == "X" else opening.T


def _wedge_shape(beam: Beam, axis_mm: np.ndarray, opening: np.ndarray) -> np.ndarray:
    """What a wedge lets through. Its angle is that of the isodoses at 10 cm, so it offsets the fall with depth."""
    wedge = beam.wedge
    assert wedge
    fall_per_mm = -np.log(beam_quality(beam.energy_mv, unflattened=beam.unflattened)) / 100 + 2 / beam.source_axis_mm
    slope_per_mm, turn = fall_per_mm * np.tan(np.radians(wedge.angle_deg)), np.radians(wedge.orientation_deg)
    to_toe_mm = np.float32(np.cos(turn)) * axis_mm[:, None] - np.float32(np.sin(turn)) * axis_mm
    if wedge.factor:
        return np.exp(to_toe_mm * np.float32(slope_per_mm)) * np.float32(wedge.factor)
    # A dynamic wedge is a jaw that closes, so the field's far edge gets the whole beam.
    toe_mm = WEDGE_TOE_MM.get(wedge.kind) or to_toe_mm[opening >= opening.max() / 2].max()
    return np.exp(np.minimum(to_toe_mm - toe_mm, 0) * np.float32(slope_per_mm))


def _covered(low_mm: np.ndarray, high_mm: np.ndarray, edges_mm: np.ndarray) -> np.ndarray:
    """The share of each pixel that lies in each interval."""
    overlap_mm = np.minimum(high_mm[:, None], edges_mm[1:]) - np.maximum(low_mm[:, None], edges_mm[:-1])
    return (overlap_mm.clip(0) / (edges_mm[1] - edges_mm[0])).astype(np.float32)
