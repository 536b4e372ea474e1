"""What happens to a patient between two scans, painted into a few slices (z, y, x) of attenuation, in place."""

from collections.abc import Callable

import numpy as np
from scipy import ndimage

from cbct2ct.core.morphology import dilate

_SOFT = (0.8, 1.18)


class Painter:
    """Paints changes into slices. Each picks its own place, size and strength."""

    def __init__(self, slices: np.ndarray, rng: np.random.Generator, pixel_mm: float) -> None:
        self.slices, self.rng, self.pixel_mm = slices, rng, pixel_mm

    def _size_mm(self, least_mm: float, most_mm: float) -> float:
        return float(np.exp(self.rng.uniform(np.log(least_mm), np.log(most_mm))))

    def _blob(self, radius_mm: float, *, on_skin: bool = False) -> tuple[tuple[slice, ...], np.ndarray]:
        """A box, and each of its voxels' share in a lumpy ellipsoid."""
        rng, survey = self.rng, self.slices[len(self.slices) // 2, ::4, ::4]
        places = np.argwhere(_is_soft(survey) & (ndimage.minimum_filter(survey, 3) < 0.3 if on_skin else True))
        centre = 4 * places[rng.integers(len(places))] if len(places) else rng.integers(self.slices.shape[1:])
        reach = int(1.9 * radius_mm / self.pixel_mm) + 3
        shape = self.slices.shape[1:]
        box = tuple(slice(max(c - reach, 0), min(c + reach, n)) for c, n in zip(centre, shape, strict=True))
        offsets = (axis - c for axis, c in zip(np.ogrid[box], centre, strict=True))
        y_mm, x_mm = ((offset * self.pixel_mm).astype(np.float32) for offset in offsets)
        angle, lumps = np.arctan2(y_mm, x_mm), rng.uniform(0, 1) ** 2
        outline = 1 + sum(rng.uniform(0, 0.6 / n) * lumps * np.cos(n * angle + rng.uniform(0, 7)) for n in (2, 3, 5))
        z_mm = (np.arange(len(self.slices)) - len(self.slices) // 2) * 2.5 + rng.uniform(-0.8, 0.8) * radius_mm
        distance_mm = np.sqrt((y_mm**2 + x_mm**2) / outline**2 + (z_mm**2).astype(np.float32)[:, None, None])
        return (slice(None), *box), np.clip((radius_mm - distance_mm) / rng.uniform(0.6, 2.6) + 0.5, 0, 1)

    def _mix(
        self, radius_mm: float, new: Callable[[np.ndarray], np.ndarray | float], *, soft_only: bool = True
    ) -> None:
        box, share = self._blob(radius_mm)
        old = self.slices[box]
        old += (new(old) - old) * share * (_softness(old) if soft_only else 1)

    def denser_or_lighter(self) -> None:
        """Paint a region of slightly other density."""
        step = self._size_mm(0.03, 0.2) * self.rng.choice([-1, 1, 1])
        self._mix(self._size_mm(5, 40), lambda old: old + step)

    def organ(self) -> None:
        """Paint a bladder that filled, a tumour, or the fat that took their place."""
        value = self.rng.choice([0.89, 1.005, 1.04]) + self.rng.normal(0, 0.012)
        self._mix(self._size_mm(10, 60), lambda old: value)

    def moved(self) -> None:
        """Move an organ, such as the uterus, with all that is in it."""
        box, share = self._blob(self._size_mm(15, 55))
        angle, reach = self.rng.uniform(0, 2 * np.pi), self.rng.uniform(5, 45) / self.pixel_mm
        new = np.roll(self.slices, (round(reach * np.sin(angle)), round(reach * np.cos(angle))), (1, 2))[box]
        old = self.slices[box]
        old += (new - old) * share * (_softness(old) * _softness(new) if self.rng.random() < 0.75 else 1)

    def contrast_agent(self) -> None:
        """Paint contrast agent: in a bladder, a vessel or a swab, or taken up by organs and not by fat."""
        step = self._size_mm(0.06, 0.7)
        if self.rng.random() < 0.4:
            self._mix(self._size_mm(4, 45), lambda old: old + step)
        else:
            uptake = self._size_mm(0.05, 0.3)
            self._mix(self._size_mm(8, 70), lambda old: old + uptake * np.clip((old - 0.94) / 0.08, 0, 1))

    def gas(self) -> None:
        """Paint a pocket of gas, or the froth of a bowel's contents."""

        def froth(old: np.ndarray) -> np.ndarray:
            white = self.rng.random(old.shape, np.float32) - 0.5
            grain = ndimage.gaussian_filter(white, (0.4, *[self.rng.uniform(1, 3)] * 2))
            return old * np.clip(self.rng.uniform(0.7, 1.3) + grain / (grain.std() + 1e-6) * 0.6, 0, 1)

        value = self.rng.uniform(0, 0.04)
        self._mix(self._size_mm(3, 32), froth if self.rng.random() < 0.25 else lambda old: value)

    def lung(self) -> None:
        """Paint a piece of lung."""
        value = self.rng.uniform(0.1, 0.45)
        self._mix(self._size_mm(25, 70), lambda old: value + (old - 1) * 0.8)

    def metal(self) -> None:
        """Paint a marker, a clip, a filling or, now and then, a hip."""
        value, radius_mm = self.rng.uniform(1.8, 4), self._size_mm(*(8, 18) if self.rng.random() < 0.15 else (1, 4))
        self._mix(radius_mm, lambda old: value, soft_only=False)

    def bolus(self) -> None:
        """Paint a bolus, or the fat that the other scan has lost."""
        value = self.rng.uniform(0.88, 1.12)
        self._on_skin(0, self.rng.uniform(1.5, 14), value)

    def shell(self) -> None:
        """Paint an immobilisation shell just off the skin."""
        gap_mm = self.rng.uniform(0, 6)
        self._on_skin(gap_mm, gap_mm + self.rng.uniform(1.5, 3.5), self.rng.uniform(0.35, 1.1))

    def _on_skin(self, near_mm: float, far_mm: float, value: float) -> None:
        box, share = self._blob(self._size_mm(30, 110), on_skin=True)
        old, spacing_mm = self.slices[box], [self.pixel_mm] * 3
        layer = dilate(old > 0.5, far_mm, spacing_mm)
        if near_mm >= self.pixel_mm:
            layer &= ~dilate(old > 0.5, near_mm, spacing_mm)
        np.maximum(old, value * ndimage.gaussian_filter(layer * share, (0, 0.8, 0.8)), out=old)


def _is_soft(values: np.ndarray) -> np.ndarray:
    return (values > _SOFT[0]) & (values < _SOFT[1])


def _softness(values: np.ndarray) -> np.ndarray:
    """1 in soft tissue, fading to 0 in bone and at the skin."""
    return np.clip(np.minimum(values - 0.55, 1.4 - values) * 4, 0, 1)
