"""A CBCT scanner, whose faults arise in its projections. Slices are (z, y, x) attenuation, relative to water's.

The fan's rays are sorted into parallel views. Only the fault is reconstructed, as the measured paths less the true
ones, and added to the slices. So a flawless scanner gives them back exactly, and the projector's own blur cancels.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
from numpy.random import Generator
from scipy import ndimage

from cbct2ct.core.units import HU_PER_ATTENUATION
from cbct2ct.simulation.changes import smooth_noise
from cbct2ct.simulation.motion import Motion
from cbct2ct.simulation.projections import Axis, project, reconstruct

Orbit = Literal["half fan", "full fan", "short scan"]

SOURCE_MM = 1000.0
_WATER_PER_MM = 0.02
# Views in half a turn, for pixels of 1 mm, and the fewest for any.
_VIEWS, _FEWEST_VIEWS = 270, 90
_SHORT_SCAN_DEG, _HALF_FAN_OVERLAP_MM = 200, 30.0
# A panel sees no wider than this unless it is moved aside.
_WIDEST_FULL_FAN_MM = 170.0
# Above these a voxel holds bone, and metal.
_BONE, _METAL = 1.15, 2.9
# The beam has two energies. Water's attenuation at each is this share off its mean.
_WATER_SPREAD = 0.17
_SCATTER_CELL_MM, _LAG_TURNS = 12.0, 0.06


def draw_field_radius_mm(rng: Generator, body_width_mm: float, cut_chance: float = 0.15) -> float:
    """Draw a field of view: full fan for a head, half fan for a trunk, and now and then one that cuts it."""
    return rng.uniform(120, 140) if body_width_mm < 260 or rng.random() < cut_chance else rng.uniform(200, 230)


@dataclass(frozen=True, kw_only=True)
class Scanner:
    """A scanner and its faults. The defaults are flawless, but for what lies beyond the field."""

    field_radius_mm: float
    orbit: Orbit = "full fan"
    start_deg: float = 0.0
    water: float = 1.0  # What the calibration makes of water.
    bone_contrast: float = 1.0
    metal: float = 0.0  # How much denser metal is than a CT's scale shows.
    hardening: float = 0.0  # The spread of bone's and metal's attenuation between the two energies.
    water_correction: float = 1.0  # The share of water's hardening that the vendor undoes.
    bow_tie: float = 0.0  # Its attenuation at the field's edge.
    sag_mm: float = 0.0  # How far it moves as the gantry turns.
    scatter: float = 0.0  # The share of the photons stopped in a ray that reach the panel after all.
    scatter_width_mm: float = 80.0
    scatter_correction: float = 0.0  # The share of it that the vendor takes out.
    noise_hu: float = 0.0  # Roughly, in the middle of the body: the exposure follows the patient's size.
    lag: float = 0.0  # The share of its signal that the panel gives late.
    saturation: float = 0.0  # Rays that are attenuated less than this look alike.
    rings: float = 0.0  # The spread of the cells' gains.
    flicker: float = 0.0  # Slow errors over the panel and over time.
    extension_mm: float = 80.0  # How far the body is guessed to go on beyond the field.
    cut_off: float = 1.2
    blur_mm: float = 0.0
    slice_blur: float = 0.0  # The share that a slice takes from each neighbour.
    unevenness: float = 0.0  # Patches of shading, and a lopsided rim, from causes that the rest leaves out.
    lopsidedness: float = 0.0

    @classmethod
    def draw(
        cls, rng: Generator, *, field_radius_mm: float, severity: float | tuple[float, float] | None = None
    ) -> Self:
        """A random scanner. `severity` is a value, or a range to draw from: by default 0.1 to 1."""
        between = rng.uniform
        severity = float(between(*np.broadcast_to((0.1, 1.0) if severity is None else severity, 2)))

        def sometimes(chance: float, low: float, high: float) -> float:
            return between(low, high) * (rng.random() < chance)

        narrow: Orbit = "short scan" if rng.random() < 0.6 else "full fan"
        return cls(
            field_radius_mm=field_radius_mm,
            orbit="half fan" if field_radius_mm > _WIDEST_FULL_FAN_MM and rng.random() < 0.8 else narrow,
            start_deg=between(0, 360),
            # Most clinical scanners are calibrated to within 50 HU or so; a minority are far too dark.
            water=1 + between(-0.04, 0.04) + severity**2 * between(-0.42, 0.14),
            bone_contrast=between(0.85, 1.5),
            metal=between(0, 5),
            hardening=between(0, 0.45),
            water_correction=1 - severity * between(-0.15, 1),
            bow_tie=sometimes(0.75, 0.5, 2.5),
            sag_mm=severity * sometimes(0.4, 0, 2),
            scatter=severity * between(0.02, 0.2),
            scatter_width_mm=between(45, 200),
            scatter_correction=sometimes(0.4, 0.3, 1.03),
            noise_hu=between(5, 30 + 45 * severity),
            lag=severity * sometimes(0.6, 0, 0.015),
            saturation=severity * sometimes(0.3, 0, 0.5),
            rings=severity * between(0, 0.003),
            flicker=severity * between(0, 1) ** 2,
            extension_mm=float(np.exp(between(np.log(10), np.log(130)))),
            cut_off=1 / between(0.2, 1.1),
            blur_mm=between(0.4, 1.15),
            slice_blur=between(0, 0.16),
            unevenness=0.05 * severity * between(0, 1) ** 2,
            lopsidedness=severity * sometimes(0.45, 0, 1.0),
        )

    def field(self, shape: Sequence[int], axis: Axis | None, pixel_mm: float) -> np.ndarray:
        """The pixels of a slice that every view sees."""
        return np.hypot(*_offsets_mm(shape, axis or _middle(shape), pixel_mm)) <= self.field_radius_mm

    def scan(
        self,
        slices: np.ndarray,
        rng: Generator,
        *,
        pixel_mm: float,
        axis: Axis | None = None,
        motions: Sequence[Motion] = (),
        where: np.ndarray | None = None,
    ) -> np.ndarray:
        """The CBCT of `slices`, which are the mean of their `motions`. It is 0 outside the field and the mask `where`.

        The gantry turns about the (row, column) `axis`, by default the middle.
        """
        axis = axis or _middle(slices.shape[1:])
        seen = self.field(slices.shape[1:], axis, pixel_mm) & (True if where is None else where)
        excess = (self.bone_contrast - 1) * np.clip(slices - _BONE, 0, 1.5)
        slices = (slices + excess + self.metal * np.maximum(slices - _METAL, 0)).astype(np.float32)
        rays = _Rays(self, slices.shape, axis, pixel_mm)
        true = rays.through(slices)
        paths = rays.as_measured(true) + rays.of_motions(motions)
        dense = rays.as_measured(rays.through(np.maximum(slices - _BONE, 0)))
        measured = rays.folded(self._measured(paths, dense, rays, rng))
        inner = true[..., rays.in_field]
        # A scanner is calibrated on a phantom of about the patient's size.
        measured *= float(np.square(inner).sum() + 1e-6) / float((inner * measured).sum() + 1e-6)
        fault = (self._extended(measured, rays) - true) / (_WATER_PER_MM * pixel_mm)
        cbct = ndimage.gaussian_filter(slices, self.blur_mm / pixel_mm, axes=(1, 2), truncate=3)
        cbct += reconstruct(fault, axis, rays.angles[: rays.half_turn], seen, cut_off=self.cut_off)
        cbct += self.slice_blur * np.diff(cbct, 2, axis=0, prepend=cbct[:1], append=cbct[-1:])
        return np.maximum(self._shaded(cbct, axis, pixel_mm, rng), 0) * seen

    def _measured(self, paths: np.ndarray, dense: np.ndarray, rays: _Rays, rng: Generator) -> np.ndarray:
        """What the panel and the vendor's corrections make of each ray's attenuation."""
        paths = np.maximum(paths, 0)
        of_water = _WATER_SPREAD * paths
        paths -= _log_cosh(of_water + self.hardening * dense) - self.water_correction * _log_cosh(of_water)
        sag_mm = self.sag_mm * np.cos(rays.angles + rng.uniform(0, 7), dtype=np.float32)[:, None]
        flux, expected_flux = (self._flux(rays.cells_mm + mm) for mm in (sag_mm, 0))
        counts = flux * np.exp(-paths)
        scatter = self.scatter * self._spread(counts * paths, rays)
        counts += scatter
        if self.noise_hu:
            # That of one ray behind the usual thickness, as a reconstruction from all views would leave it.
            spread = self.noise_hu / HU_PER_ATTENUATION * rays.pixel_mm * (rays.half_turn / _VIEWS) ** 0.5
            thick = np.minimum(paths - 0.8 * dense, 12).max(axis=2)
            photon = spread**2 * float(np.exp(-np.median(thick)))
            # Uniform numbers are several times cheaper than normal ones, and the views round them off.
            counts += np.sqrt(12 * photon * counts + 12 * photon**2) * (rng.random(counts.shape, np.float32) - 0.5)
            floor = photon
        else:
            floor = 1e-12
        if self.lag:
            fading = np.exp(np.arange(len(rays.angles), dtype=np.float32) / (2 * rays.half_turn * _LAG_TURNS))[:, None]
            counts += self.lag * (np.cumsum(counts * fading, axis=1) / np.cumsum(fading, axis=0) - counts)
        counts = np.maximum(counts - self.scatter_correction * scatter, np.maximum(0.15 * counts, floor))
        if self.saturation:
            np.minimum(counts, np.exp(-self.saturation), out=counts, dtype=np.float32)
        return self._uneven_cells(rays, len(paths), rng) - np.log(counts / expected_flux)

    def _flux(self, cells_mm: np.ndarray) -> np.ndarray:
        return np.exp(-self.bow_tie * np.sin(np.pi / 2 * np.minimum(np.abs(cells_mm) / self.field_radius_mm, 1)) ** 2)

    def _spread(self, source: np.ndarray, rays: _Rays) -> np.ndarray:
        """Blur scatter over the panel. It has no fine detail, so it is worked out on wide cells."""
        step, cells = max(round(_SCATTER_CELL_MM / rays.pixel_mm), 1), source.shape[2]
        wide = np.add.reduceat(source, np.arange(0, cells, step), axis=2) / step
        sigmas = 10, self.scatter_width_mm / (step * rays.pixel_mm)
        wide = ndimage.gaussian_filter(wide, sigmas, axes=(0, 2), mode="reflect", radius=(len(wide), wide.shape[2]))
        place = np.clip((np.arange(cells, dtype=np.float32) - (step - 1) / 2) / step, 0, wide.shape[2] - 1.001)
        return wide.take(place.astype(int), 2) + np.diff(wide).take(place.astype(int), 2) * (place % 1)

    def _uneven_cells(self, rays: _Rays, depth: int, rng: Generator) -> np.ndarray:
        """Rings from cells that keep their error, and soft streaks and arcs from errors that come and go."""
        cells, views = len(rays.cells_mm), len(rays.angles)
        faulty = rng.random(cells) < rng.uniform(0.03, 1)
        rings = self.rings * (rng.standard_normal((depth, 1, cells), np.float32) * faulty)
        width_mm, lasting_views = np.exp(rng.uniform([1.2, 1.3], [3.3, 5]))
        passing = smooth_noise(rng, (views, cells), (lasting_views * views / 540, width_mm / rays.pixel_mm))
        return rings + float(self.flicker * width_mm / 300) * passing

    def _extended(self, measured: np.ndarray, rays: _Rays) -> np.ndarray:
        """Rays beyond the field are not measured, so the last ones are made to fade away."""
        beyond_mm = np.arange(1, rays.in_field.start + 1, dtype=np.float32) * rays.pixel_mm
        fading = np.cos(np.pi / 2 * np.minimum(beyond_mm / self.extension_mm, 1)) ** 2
        first, last = (edge.mean(axis=2, keepdims=True) for edge in (measured[..., :3], measured[..., -3:]))
        return np.concatenate([first * fading[::-1], measured, last * fading], axis=2)

    def _shaded(self, cbct: np.ndarray, axis: Axis, pixel_mm: float, rng: Generator) -> np.ndarray:
        y, x = (mm / self.field_radius_mm for mm in _offsets_mm(cbct.shape[1:], axis, pixel_mm))
        towards_y, towards_x, even = rng.normal([0, 0, -0.2], [1, 1, 0.6]).tolist()
        rim = np.exp(np.minimum(np.hypot(y, x) - 1, 0) * (self.field_radius_mm / rng.uniform(6, 45)))
        by_slice = self.lopsidedness * (1 + 0.1 * rng.standard_normal((len(cbct), 1, 1), np.float32))
        lopsided = by_slice * ((towards_y * y + towards_x * x + even) * rim)
        patches = self.unevenness * smooth_noise(rng, cbct.shape[1:], rng.uniform(25, 110) / pixel_mm)
        if rng.random() < 0.5:  # As an offset it keeps the contrast, and can take tissue below air.
            return self.water * (cbct * np.exp(patches) + lopsided * np.where(lopsided < 0, 1, np.minimum(cbct, 1)))
        return self.water * cbct * np.exp(patches + lopsided)


class _Rays:
    """The rays of one scan: the lines of half a turn, and the panel's cells in each view, which measure them."""

    def __init__(self, scanner: Scanner, shape: tuple[int, ...], axis: Axis, pixel_mm: float) -> None:
        self.depth, self.axis, self.pixel_mm = shape[0], axis, pixel_mm
        self.half_turn = half_turn = max(round(_VIEWS / pixel_mm), _FEWEST_VIEWS)
        views = round(half_turn * _SHORT_SCAN_DEG / 180) if scanner.orbit == "short scan" else 2 * half_turn
        self.angles = np.radians(scanner.start_deg) + np.arange(views) * np.pi / half_turn
        field = int(scanner.field_radius_mm / pixel_mm) + 2
        reach = max(*axis, shape[1] - axis[0], shape[2] - axis[1], field + scanner.extension_mm / pixel_mm)
        self.reach = int(1.1 * reach) + 1
        self.in_field = slice(self.reach - field, self.reach + field + 1)
        first = -min(int(_HALF_FAN_OVERLAP_MM / pixel_mm), field) if scanner.orbit == "half fan" else -field
        self.cells = slice(self.reach + first, self.in_field.stop)
        self.cells_mm = np.arange(first, field + 1, dtype=np.float32) * np.float32(pixel_mm)
        # A line that is measured twice is shared between its measurements, without a step.
        if scanner.orbit == "half fan":
            self.shares = 0.5 + 0.5 * np.sin(np.pi / 2 * np.clip(self.cells_mm / (-first * pixel_mm), -1, 1))
        elif scanner.orbit == "short scan":
            from_ends = np.minimum(np.arange(views), np.arange(views)[::-1]).astype(np.float32) + 0.5
            self.shares = np.sin(np.pi / 2 * np.minimum(from_ends / (views - half_turn), 1))[:, None] ** 2
        else:
            self.shares = np.array(0.5, np.float32)

    def through(self, slices: np.ndarray) -> np.ndarray:
        """The attenuation along each line."""
        lines = np.zeros((self.depth, self.half_turn, 2 * self.reach + 1), np.float32)
        weights = np.full(self.half_turn, _WATER_PER_MM * self.pixel_mm)
        return project(slices, self.axis, self.angles[: self.half_turn], lines, weights)

    def as_measured(self, lines: np.ndarray) -> np.ndarray:
        """The line that each cell of each view measures. The second half of a turn sees the first from behind."""
        behind = lines[:, : len(self.angles) - self.half_turn, ::-1]
        return np.concatenate([lines[..., self.cells], behind[..., self.cells]], axis=1)

    def of_motions(self, motions: Sequence[Motion]) -> np.ndarray:
        """What each cell of each view sees apart from the mean over the scan."""
        views = np.zeros((self.depth, len(self.angles), self.in_field.stop - self.in_field.start), np.float32)
        for motion in motions:
            slab, rows, columns = motion.box
            axis = self.axis[0] - rows.start, self.axis[1] - columns.start
            for departure, shares in zip(motion.departures, motion.shares(len(self.angles)), strict=True):
                project(departure, axis, self.angles, views[slab], shares * _WATER_PER_MM * self.pixel_mm)
        return views[..., -len(self.cells_mm) :]

    def folded(self, measured: np.ndarray) -> np.ndarray:
        """The lines in the field, from all their measurements."""
        lines = np.zeros((self.depth, self.half_turn, self.in_field.stop - self.in_field.start), np.float32)
        measured, cells = measured * self.shares, len(self.cells_mm)
        lines[..., -cells:] = measured[:, : self.half_turn]
        lines[:, : len(self.angles) - self.half_turn, :cells] += measured[:, self.half_turn :, ::-1]
        return lines


def _middle(shape: Sequence[int]) -> Axis:
    return (shape[0] - 1) / 2, (shape[1] - 1) / 2


def _offsets_mm(shape: Sequence[int], axis: Axis, pixel_mm: float) -> tuple[np.ndarray, np.ndarray]:
    y_mm, x_mm = (
        ((np.arange(count) - at) * pixel_mm).astype(np.float32) for count, at in zip(shape, axis, strict=True)
    )
    return y_mm[:, None], x_mm


def _log_cosh(values: np.ndarray) -> np.ndarray:
    """How much less a beam of two energies is attenuated than one of their mean."""
    return values + np.log(0.5 + 0.5 * np.exp(-2 * values))
