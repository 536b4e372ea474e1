"""What happens to a patient between two scans, painted into slices (z, y, x) of attenuation, in place."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.random import Generator
from scipy import ndimage

from cbct2ct.core.morphology import dilate

_SURVEY_MM = 4.0
# Contrast agent makes this share of a slice's soft tissue at least this dense.
_ENHANCED_SHARE, _ENHANCED = 0.05, 1.09


def smooth_noise(rng: Generator, shape: Sequence[int], step: float | Sequence[float]) -> np.ndarray:
    """A smooth random picture with a spread of about 1, which changes over `step` pixels."""
    steps = np.maximum(np.broadcast_to(step, 2), 1)
    values = rng.standard_normal((np.array(shape) / steps).astype(int) + 5, np.float32)
    for axis in (1, 0):  # A quadratic B-spline.
        place = np.arange(shape[axis], dtype=np.float32) / np.float32(steps[axis]) + rng.random()
        node, share = place.astype(int), np.expand_dims(place % 1, 1 - axis)
        weights = (1 - share) ** 2 / 2, 0.5 + share * (1 - share), share**2 / 2
        values = sum(1.35 * weight * values.take(node + offset, axis) for offset, weight in enumerate(weights))  # type: ignore[assignment]
    return values


def softness(values: np.ndarray) -> np.ndarray:
    """1 in soft tissue, fading to 0 in bone and at the skin."""
    return np.clip(np.minimum(values - 0.55, 1.4 - values) * 4, 0, 1)


@dataclass(frozen=True)
class Blob:
    """A lumpy ellipsoid in a `box` of the slices. `offsets_mm` are its voxels' z, y and x from the centre."""

    box: tuple[slice, ...]
    offsets_mm: tuple[np.ndarray, ...]
    radius_mm: float
    outline: np.ndarray  # Its radius in each pixel's direction, relative to `radius_mm`.
    edge_mm: float
    level_mm: float  # It ends here towards the back, as gas does on fluid.

    def share(self, *, shift_mm: Sequence[float] | np.ndarray = (0, 0, 0), grown_mm: float = 0.0) -> np.ndarray:
        """Each voxel's share in it."""
        z_mm, y_mm, x_mm = (mm - float(shift) for mm, shift in zip(self.offsets_mm, shift_mm, strict=True))
        depth_mm = self.radius_mm + float(grown_mm) - np.sqrt((y_mm**2 + x_mm**2) / self.outline**2 + z_mm**2)
        return np.clip(np.minimum(depth_mm, self.level_mm - y_mm) / self.edge_mm + 0.5, 0, 1)


class Painter:
    """Paints changes into slices. Each picks its own place, size and strength."""

    def __init__(self, slices: np.ndarray, rng: Generator, pixel_mm: float, slice_mm: float = 2.5) -> None:
        self.slices, self.rng, self.pixel_mm, self.slice_mm = slices, rng, pixel_mm, slice_mm
        self._step = max(round(_SURVEY_MM / pixel_mm), 1)

    def size_mm(self, least_mm: float, most_mm: float) -> float:
        """A size that is as likely to be small as large."""
        return float(np.exp(self.rng.uniform(np.log(least_mm), np.log(most_mm))))

    @property
    def _survey(self) -> np.ndarray:
        return self.slices[len(self.slices) // 2, :: self._step, :: self._step]

    @cached_property
    def _depth_mm(self) -> np.ndarray:
        """How far under the skin each pixel of the survey lies."""
        body = np.pad(ndimage.binary_fill_holes(self._survey > 0.5), 1)
        return ndimage.distance_transform_edt(body)[1:-1, 1:-1] * self._step * self.pixel_mm

    def _place(self, allowed: np.ndarray) -> np.ndarray:
        places = np.argwhere(allowed if allowed.any() else self._survey > -np.inf)
        return self._step * places[self.rng.integers(len(places))]

    def blob(
        self,
        radius_mm: float,
        *,
        centre: np.ndarray | None = None,
        on_edge: bool = False,
        margin_mm: float = 0.0,
        floats: bool = False,
    ) -> Blob:
        """A blob in soft tissue, or `on_edge` of gas inside the body. One that `floats` is gas, and lies deep."""
        rng, allowed = self.rng, np.abs(self._survey - 0.99) < 0.19
        if on_edge or floats:
            deep = allowed & (self._depth_mm > (20 if on_edge else 1.2 * radius_mm + margin_mm + 4))
            allowed = deep if deep.any() else allowed
        if on_edge and (beside_gas := allowed & (ndimage.minimum_filter(self._survey, 3) < 0.1)).any():
            allowed = beside_gas
        centre = self._place(allowed) if centre is None else centre
        reach, shape = int((1.9 * radius_mm + margin_mm) / self.pixel_mm) + 3, self.slices.shape
        box = tuple(slice(max(c - reach, 0), min(c + reach, n)) for c, n in zip(centre, shape[1:], strict=True))
        offsets = (axis - c + rng.random() for axis, c in zip(np.ogrid[box], centre, strict=True))
        y_mm, x_mm = ((offset * self.pixel_mm).astype(np.float32) for offset in offsets)
        angle, lumps = np.arctan2(y_mm, x_mm), rng.uniform(0, 1) ** 2
        waves = (
            rng.uniform(0, most) * np.cos(n * angle + rng.uniform(0, 7)) for n, most in enumerate(_lumps(lumps), 2)
        )
        z_mm = (np.arange(shape[0]) - shape[0] // 2) * self.slice_mm + rng.uniform(-0.9, 0.9) * radius_mm
        level_mm = rng.uniform(-0.5, 0.3) * radius_mm if floats and rng.random() < 0.3 else np.inf
        offsets_mm = z_mm.astype(np.float32)[:, None, None], y_mm, x_mm
        return Blob((slice(0, None), *box), offsets_mm, radius_mm, 1 + sum(waves), self.size_mm(0.6, 3.2), level_mm)  # type: ignore[arg-type]

    def _mix(self, blob: Blob, new: Callable[[np.ndarray], np.ndarray | float], *, soft_only: bool = True) -> None:
        old = self.slices[blob.box]
        old += (new(old) - old) * blob.share() * (softness(old) if soft_only else 1)

    def _grain(self, shape: tuple[int, ...], sigma_mm: float) -> np.ndarray:
        grain = ndimage.gaussian_filter(
            self.rng.random(shape, np.float32) - 0.5, (0.4, *[sigma_mm / self.pixel_mm] * 2)
        )
        return grain / (grain.std() + 1e-6)

    def denser_or_lighter(self, where: np.ndarray | None = None) -> None:
        """Paint a region of slightly other density: anywhere in soft tissue, or about a pixel of the mask `where`."""
        centre = None if where is None else self._place(where[:: self._step, :: self._step])
        step = self.size_mm(0.03, 0.25) * int(self.rng.choice([-1, 1, 1]))
        self._mix(self.blob(self.size_mm(5, 35), centre=centre), lambda old: old + step)

    def organ(self) -> None:
        """Paint a bladder that filled, a tumour, or the fat that took their place."""
        value = float(self.rng.choice([0.89, 1.005, 1.04])) + self.rng.normal(0, 0.012)
        self._mix(self.blob(self.size_mm(10, 60)), lambda old: value)

    def moved(self) -> None:
        """Move an organ, such as the uterus, with all that is in it."""
        blob = self.blob(self.size_mm(15, 55))
        angle, reach = self.rng.uniform(0, 2 * np.pi), self.rng.uniform(5, 45) / self.pixel_mm
        new = np.roll(self.slices, (round(reach * np.sin(angle)), round(reach * np.cos(angle))), (1, 2))[blob.box]
        old = self.slices[blob.box]
        old += (new - old) * blob.share() * (softness(old) * softness(new) if self.rng.random() < 0.75 else 1)

    def contrast_agent(self) -> None:
        """Paint contrast agent: in a bladder, a vessel or a swab, or taken up by organs and not by fat."""
        step, uptake = self.size_mm(0.06, 0.7), self.size_mm(0.05, 0.3)
        if self.rng.random() < 0.4:
            self._mix(self.blob(self.size_mm(4, 45)), lambda old: old + step)
        else:
            self._mix(self.blob(self.size_mm(8, 90)), lambda old: old + uptake * np.clip((old - 0.94) / 0.08, 0, 1))

    def wash_out(self) -> None:
        """Take the contrast agent out of the organs of a CT that has some."""
        soft = (self._survey > 0.95) & (self._survey < 1.3) & (ndimage.maximum_filter(self._survey, 3) < 1.33)
        if (self._survey[soft] > _ENHANCED).sum() > _ENHANCED_SHARE * soft.sum():
            bone = ndimage.binary_fill_holes(dilate(self.slices > 1.37, 3.0, [self.pixel_mm] * 3).any(axis=0))
            away = 1 - ndimage.uniform_filter(bone.astype(np.float32), 5)
            uptake = ndimage.uniform_filter(self.slices, 3, axes=(1, 2)) - self.rng.uniform(1.025, 1.055)
            self.slices -= self.rng.uniform(0.8, 1) * away * np.clip(uptake, 0, 0.3)

    def gas_value(self) -> float:
        """What a CT makes of bowel gas: in the training CTs, about -950 HU and not -1000."""
        return max(self.rng.normal(0.045, 0.016), 0)

    def gas(self) -> None:
        """Paint a pocket of gas, or the froth of a bowel's contents."""

        def froth(old: np.ndarray) -> np.ndarray:
            grain = self._grain(old.shape, self.rng.uniform(1, 3))
            return old * np.clip(self.rng.uniform(0.7, 1.3) + 0.6 * grain, 0, 1)

        value = self.gas_value()
        self._mix(self.blob(self.size_mm(3, 30), floats=True), froth if self.rng.random() < 0.2 else lambda old: value)

    def gas_gone(self) -> None:
        """Fill the gas in a stretch of bowel, or an airway."""
        blob, value = self.blob(self.size_mm(15, 70), on_edge=True), self.rng.uniform(0.99, 1.04)
        old, spacing_mm = self.slices[blob.box], [self.pixel_mm] * 3
        gas = (old < 0.78) & self._under_skin(blob.box, 12)
        if gas.any() and np.percentile(old[gas], 20) < 0.08:  # Not a lung.
            old += blob.share() * dilate(gas, 1.5, spacing_mm) * np.maximum(value - old, 0)

    def _under_skin(self, box: tuple[slice, ...], depth_mm: float) -> np.ndarray:
        rows, columns = (np.arange(part.start, part.stop) // self._step for part in box[1:])
        return self._depth_mm[rows[:, None], columns] > depth_mm

    def lung(self) -> None:
        """Paint a piece of lung."""
        value = self.rng.uniform(0.1, 0.45)
        self._mix(self.blob(self.size_mm(25, 70), floats=True), lambda old: value + (old - 1) * 0.8)

    def mass_in_lung(self) -> None:
        """Paint a tumour, an effusion or a collapsed lobe, if there is a lung."""
        lung = (self._depth_mm > 10) & (self._survey > 0.05) & (self._survey < 0.45)
        if lung.sum() * (self._step * self.pixel_mm) ** 2 > 2000:
            blob = self.blob(self.size_mm(6, 65), centre=self._place(lung))
            value = self.rng.normal(1.03, 0.015) if self.rng.random() < 0.85 else self.rng.uniform(0.45, 0.95)
            under_skin = self._under_skin(blob.box, 6)
            self._mix(blob, lambda old: np.where(under_skin, np.maximum(old, value), old), soft_only=False)

    def metal(self) -> None:
        """Paint a marker, a clip, a screw or a filling."""
        value, blob = self.rng.uniform(1.8, 6), self.blob(self.size_mm(1, 5))
        self._mix(blob, lambda old: value, soft_only=False)

    def hips(self) -> None:
        """Paint a prosthesis into a bone at one side, or at both."""
        across = np.arange(self._survey.shape[1]) - ndimage.center_of_mass(self._depth_mm + 1e-6)[1]
        aside = np.abs(across) * self._step * self.pixel_mm > 50
        centre, value = self._place((self._survey > 1.2) & aside), self.rng.uniform(4, 6)
        mirrored = np.array([centre[0], centre[1] - 2 * across[centre[1] // self._step] * self._step], int)
        for each in [centre, np.clip(mirrored, 0, np.array(self.slices.shape[1:]) - 1)][: self.rng.integers(1, 3)]:
            self._mix(self.blob(self.rng.uniform(8, 26), centre=each), lambda old: value, soft_only=False)

    def bolus(self) -> None:
        """Paint a bolus, or the fat that the other scan has lost."""
        value = self.rng.uniform(0.88, 1.12)
        self._on_skin(0, self.rng.uniform(1.5, 14), value)

    def shell(self) -> None:
        """Paint an immobilisation shell, or a bolus, just off the skin."""
        gap_mm = self.rng.uniform(0, 6)
        self._on_skin(gap_mm, gap_mm + self.size_mm(1.5, 6), self.rng.uniform(0.3, 1.15))

    def _on_skin(self, near_mm: float, far_mm: float, value: float) -> None:
        skin = (self._depth_mm > 0) & (self._depth_mm <= self._step * self.pixel_mm)
        blob = self.blob(self.size_mm(30, 110), centre=self._place(skin))
        old, spacing_mm = self.slices[blob.box], [self.pixel_mm] * 3
        layer = dilate(old > 0.5, far_mm, spacing_mm) & ~self._under_skin(blob.box, 8)
        if near_mm >= self.pixel_mm:
            layer &= ~dilate(old > 0.5, near_mm, spacing_mm)
        np.maximum(old, value * ndimage.gaussian_filter(layer * blob.share(), 0.8, axes=(1, 2)), out=old)

    def noise(self) -> None:
        """Add the grain of a CT that was taken at a low dose."""
        grain = self._grain(self.slices.shape, self.rng.uniform(0.5, 1))
        self.slices += self.size_mm(0.005, 0.025) * grain * np.minimum(4 * self.slices, 1)


def _lumps(lumpiness: float) -> tuple[float, ...]:
    """The largest heights of an outline's waves, with two, three, four and five to a turn."""
    return 0.3, 0.2 * lumpiness, 0.1 * lumpiness, 0.1 * lumpiness
