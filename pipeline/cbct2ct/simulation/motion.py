"""What moves while the gantry turns: bowel gas, and breathing. Slices are (z, y, x) attenuation.

Each function leaves the mean over the scan in `slices`, which is what a dose would meet.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from scipy import ndimage

from cbct2ct.simulation.changes import Painter, softness

_MOMENTS = np.linspace(0, 1, 360)
_STOPS = np.linspace(-1, 1, 5)


@dataclass(frozen=True)
class Motion:
    """A `box` that passes through several states. `phase` is the index among them, evenly over the scan's time."""

    box: tuple[slice, ...]
    departures: np.ndarray  # Of each state from the mean.
    phase: np.ndarray

    @classmethod
    def through(cls, states: Sequence[np.ndarray], phase: np.ndarray, slices: np.ndarray, box: tuple) -> Motion:
        """Leave the mean of `states` in the `box` of `slices`."""
        shares = _shares(phase, len(states)).mean(axis=1).tolist()
        slices[box] = sum(share * state for share, state in zip(shares, states, strict=True))
        return cls(box, np.stack(states) - slices[box], phase)

    def shares(self, views: int) -> np.ndarray:
        """How much of each state each of the scan's views sees."""
        moments = np.linspace(0, len(self.phase) - 1, views)
        return _shares(np.interp(moments, np.arange(len(self.phase)), self.phase), len(self.departures))


def _shares(phase: np.ndarray, states: int) -> np.ndarray:
    return np.maximum(1 - np.abs(phase - np.arange(states)[:, None]), 0)


def _course(rng: Generator) -> np.ndarray:
    """Between 0 and 1 over the scan: a drift, a sudden change that may be undone, a rhythm, or a wandering."""
    match rng.integers(4):
        case 0:
            return _MOMENTS
        case 1:
            start, length, speed = rng.uniform(0.05, 0.9), rng.uniform(0.08, 1.2), np.exp(rng.uniform(3, 5.7))
            return (np.tanh((_MOMENTS - start) * speed) - np.tanh((_MOMENTS - start - length) * speed)) / 2
        case 2:
            return 0.5 + 0.5 * np.cos(_MOMENTS * np.exp(rng.uniform(1, 3.8)) + rng.uniform(0, 7))
    steps = ndimage.gaussian_filter1d(rng.standard_normal(len(_MOMENTS)), rng.uniform(5, 50))
    return np.clip(0.5 + (steps - steps.mean()) / steps.std() * rng.uniform(0.25, 1), 0, 1)


def passing_gas(painter: Painter) -> Motion:
    """A new pocket of gas that slides along the bowel, swells, or is there for only a part of the scan."""
    rng, radius_mm = painter.rng, painter.size_mm(4, 24)
    travel_mm = rng.normal(0, 1, 3) * [0.4, 1, 1] * min(painter.size_mm(1, 9), 0.6 * radius_mm)
    blob, kind = painter.blob(radius_mm, margin_mm=float(np.abs(travel_mm).max()), floats=True), rng.random()
    old = painter.slices[blob.box]
    if kind < 0.65:
        shares = [blob.share(shift_mm=stop * travel_mm) for stop in _STOPS]
    elif kind < 0.85:
        growth_mm = rng.uniform(0.1, 0.35) * radius_mm
        shares = [blob.share(grown_mm=stop * growth_mm) for stop in _STOPS]
    else:
        shares = [np.zeros_like(old), blob.share()]
    emptied = (painter.gas_value() - old) * softness(old)
    states = [old + share * emptied for share in shares]
    return Motion.through(states, _course(rng) * (len(states) - 1), painter.slices, blob.box)


def stirring_bowel(painter: Painter) -> Motion:
    """A stretch of bowel that shifts with its gas, if the slices hold any."""
    rng, blob = painter.rng, painter.blob(painter.size_mm(10, 45), on_edge=True)
    old, travel = painter.slices[blob.box], rng.normal(0, painter.size_mm(1, 4) / painter.pixel_mm, 2)
    travel /= min(np.abs(travel).max(), 1)  # At least a pixel.
    share = blob.share() * (ndimage.maximum_filter(old, (1, 5, 5)) < 1.3)
    moved = (np.roll(old, np.round(stop * travel).astype(int), (1, 2)) for stop in (-1, 0, 1))
    states = [old + share * (np.minimum(new, 1.1) - np.minimum(old, 1.1)) for new in moved]
    return Motion.through(states, _course(rng) * 2, painter.slices, blob.box)


def breathing(painter: Painter) -> Motion:
    """The front of the body rises, and the soft tissue slides lengthways, 4 to 18 times in a scan."""
    rng, old = painter.rng, painter.slices
    front = np.clip(np.linspace(1.3, -0.6, old.shape[1], dtype=np.float32), 0, 1)[:, None]
    rise = front * (np.roll(old, -max(round(rng.uniform(0.5, 4) / painter.pixel_mm), 1), axis=1) - old)
    lengthways = np.diff(old, axis=0, append=old[-1:]) * (old < 1.15) * rng.uniform(0, 1)
    phase = np.cos(_MOMENTS * np.pi * rng.uniform(4, 18) + rng.uniform(0, 7)) ** 4  # Longer at rest than breathing in.
    return Motion.through([old.copy(), np.maximum(old + rise + lengthways, 0)], phase, old, np.s_[0:, 0:, 0:])
