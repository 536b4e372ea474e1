"""A beam as a few directions, each with the fluence that passes its jaws and leaves."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.spatial.transform import Rotation

from cbct2ct.core.radiotherapy import PATIENT_TO_COUCH, Beam, Collimator

SECTOR_DEG = 4.0
LEAF_TRANSMISSION = 0.015
HALF_FIELD_MM = 210.0
# Moving leaves are sampled this finely.
LEAF_STEP_MM, MOST_LEAF_STEPS = 3.0, 20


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
        total = np.zeros((len(edges_mm) - 1,) * 2, np.float32)
        for moment, units in zip(self.moments, self.monitor_units, strict=True):
            passed = np.float32(units)
            for collimator in sorted(self.beam.collimators, key=lambda one: one.boundaries_mm is not None):
                passed = passed * _transmission(collimator, moment, edges_mm)
            total += passed
        return total, edges_mm[:-1] + pixel_mm / 2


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


def _covered(low_mm: np.ndarray, high_mm: np.ndarray, edges_mm: np.ndarray) -> np.ndarray:
    """The share of each pixel that lies in each interval."""
    overlap_mm = np.minimum(high_mm[:, None], edges_mm[1:]) - np.maximum(low_mm[:, None], edges_mm[:-1])
    return (overlap_mm.clip(0) / (edges_mm[1] - edges_mm[0])).astype(np.float32)
