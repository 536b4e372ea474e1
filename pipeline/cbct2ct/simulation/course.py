"""A simulated prostate patient under treatment, who loses weight: the planning day, the plan, and the weekly CBCTs."""

import datetime
from typing import NamedTuple

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from cbct2ct.core.grids import like, voxels_mm
from cbct2ct.core.radiotherapy import Beam, Collimator, Structure
from cbct2ct.core.units import AIR_HU
from cbct2ct.simulation.pairs import SimulatedPair, simulate_pair
from cbct2ct.simulation.phantoms import Triple, generate_patient
from cbct2ct.simulation.scanner import Scanner

PRESCRIPTION_GY, FRACTIONS = 78.0, 39
PLANNING_DATE, _FIRST_DATE = datetime.date(2025, 2, 21), datetime.date(2025, 3, 3)


class Day(NamedTuple):
    """How the patient differs from the planning CT at a fraction that has a CBCT."""

    fraction: int
    lost_fat_mm: float = 0.0  # At the front and the sides. The back lies on the couch.
    prostate_shift_mm: Triple = (0.0, 0.0, 0.0)


DAYS = Day(1, 0, (0.5, -1, 0.5)), Day(6, 5, (-0.5, 1.5, 0)), Day(11, 10, (1, 0.5, -1)), Day(16, 14, (0, -1.5, 1))


class _Organ(NamedTuple):
    kind: str
    centre_mm: Triple
    radii_mm: Triple
    colour_rgb: tuple[int, int, int]
    hu: float | None = None  # None for a margin.


_ISOCENTRE_MM = (0.0, -4.0, -30.0)
_ORGANS = {
    "CTV": _Organ("CTV", _ISOCENTRE_MM, (23, 19, 20), (255, 128, 0), 45),
    "PTV": _Organ("PTV", _ISOCENTRE_MM, (30, 26, 27), (255, 0, 0)),
    "Rectum": _Organ("ORGAN", (0, 31, -34), (15, 13, 42), (170, 110, 40), 25),
    "Bladder": _Organ("ORGAN", (0, -26, 6), (32, 24, 19), (255, 255, 0), 10),
}
_FAT = _Organ("", (0, -2, -18), (46, 54, 64), (0, 0, 0), -95)
_SPACING_MM, _SCAN_LENGTH_MM, _FIELD_RADIUS_MM = (1.5, 1.5, 3.0), 100.0, 215.0
_GANTRY_DEG, _LEAF_BOUNDARIES_MM, _PENUMBRA_MM = (260, 310, 0, 50, 100), np.arange(-50.0, 51, 5), 6.0
_SOFT_TISSUE_HU = 120


def date_of_fraction(fraction: int) -> datetime.date:
    """The patient is treated on each weekday."""
    return np.busday_offset(_FIRST_DATE, fraction - 1).item()


class SimulatedPatient:
    """The patient, with the planning `ct`. Every day follows from a fixed seed."""

    def __init__(self) -> None:
        # This seed's patient has fat to lose. Only the slices round the prostate are kept.
        self._pelvis = generate_patient("pelvis", 0, spacing_mm=_SPACING_MM, length_mm=204.0)[:, :, 4:47]
        self._points_mm, hu = voxels_mm(self._pelvis), sitk.GetArrayViewFromImage(self._pelvis)
        body = ndimage.binary_fill_holes(hu > AIR_HU / 2, axes=(1, 2))
        depth_mm = ndimage.distance_transform_edt(body, _SPACING_MM[::-1]).astype(np.float32) - _SPACING_MM[0] / 2
        self._depth_mm = ndimage.gaussian_filter(depth_mm, 1.0, axes=(1, 2))
        self._scanner = Scanner.draw(np.random.default_rng(4), field_radius_mm=_FIELD_RADIUS_MM, severity=0.8)
        self.ct = self.anatomy(Day(0))

    def anatomy(self, day: Day) -> sitk.Image:
        """The CT that this day would have given, in the planning CT's frame."""
        hu = sitk.GetArrayFromImage(self._pelvis)
        # The pelvis's own organs have no known outlines, so they give way to ours. Its bones stay.
        hu += self._share(_FAT) * (hu < _SOFT_TISSUE_HU) * (_FAT.hu - hu)
        for organ in (one for one in _ORGANS.values() if one.hu is not None):
            hu += self._share(organ, day.prostate_shift_mm) * (organ.hu - hu)
        if day.lost_fat_mm:
            lost_mm = day.lost_fat_mm * np.clip((80 - self._points_mm[..., 1]) / 50, 0, 1)
            hu += np.clip((lost_mm - self._depth_mm) / _SPACING_MM[0] + 0.5, 0, lost_mm.clip(max=1)) * (AIR_HU - hu)
        return like(hu.round(), self._pelvis)

    def scan(self, day: Day) -> SimulatedPair:
        """The day's CBCT, after a random set-up."""
        return simulate_pair(
            self.anatomy(day), day.fraction, pixel_mm=_SPACING_MM[0], length_mm=_SCAN_LENGTH_MM, scanner=self._scanner
        )

    def structures(self) -> list[Structure]:
        """The targets and organs, drawn on the planning CT's slices."""
        angles, found = np.linspace(0, 2 * np.pi, 48, endpoint=False), []
        circle = np.column_stack([np.cos(angles), np.sin(angles)])
        for number, (name, organ) in enumerate(_ORGANS.items(), start=1):
            heights = (self._points_mm[:, 0, 0, 2] - organ.centre_mm[2]) / organ.radii_mm[2]
            rings = [np.insert(circle * np.sqrt(1 - one**2), 2, one, axis=1) for one in heights[abs(heights) < 1]]
            contours_mm = tuple(organ.centre_mm + ring * organ.radii_mm for ring in rings)
            found.append(Structure(name, number, organ.kind, organ.colour_rgb, None, contours_mm))
        return found

    def _share(self, organ: _Organ, shift_mm: Triple = (0, 0, 0)) -> np.ndarray:
        """How much of each voxel the organ fills."""
        axes_mm = self._points_mm[:1, :1, :, 0], self._points_mm[:1, :, :1, 1], self._points_mm[:, :1, :1, 2]
        sides = zip(axes_mm, organ.centre_mm, shift_mm, organ.radii_mm, strict=True)
        x, y, z = (((mm - (centre + shift)) / radius) ** 2 for mm, centre, shift, radius in sides)
        return np.clip((1 - np.sqrt(x + y + z)) * (min(organ.radii_mm) / _SPACING_MM[0]) + 0.5, 0, 1)


def conformal_beams(monitor_units: float) -> list[Beam]:
    """Five fields of 6 MV whose leaves follow the PTV, each with these monitor units over the whole course."""
    (across_mm, deep_mm, long_mm), beams = _ORGANS["PTV"].radii_mm, []
    leaves_mm = (_LEAF_BOUNDARIES_MM[1:] + _LEAF_BOUNDARIES_MM[:-1]) / 2
    for number, gantry_deg in enumerate(_GANTRY_DEG, start=1):
        angle = np.radians(gantry_deg)
        half_x_mm, half_y_mm = np.hypot(across_mm * np.cos(angle), deep_mm * np.sin(angle)), long_mm
        half_x_mm, half_y_mm = half_x_mm + _PENUMBRA_MM, half_y_mm + _PENUMBRA_MM
        openings_mm = half_x_mm * np.sqrt(np.clip(1 - (leaves_mm / half_y_mm) ** 2, 0, None))
        devices = ("X", None, [half_x_mm]), ("Y", None, [half_y_mm + 2]), ("X", _LEAF_BOUNDARIES_MM, openings_mm)
        beams.append(
            Beam(
                number=number,
                energy_mv=6.0,
                unflattened=False,
                source_axis_mm=1000.0,
                position="HFS",
                isocentre_mm=_ISOCENTRE_MM,
                monitor_units=np.array([0, monitor_units]),
                gantry_deg=np.full(2, float(gantry_deg)),
                collimator_deg=np.zeros(2),
                couch_deg=np.zeros(2),
                collimators=tuple(
                    Collimator(axis, boundaries_mm, np.round([[np.negative(half_mm), half_mm]] * 2, 1))
                    for axis, boundaries_mm, half_mm in devices
                ),
            )
        )
    return beams
