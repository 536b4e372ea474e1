"""One randomised CBCT scanner. It images a whole slice or only a patch, so it is cheap enough for training."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from cbct2ct.core.units import HU_PER_ATTENUATION
from cbct2ct.simulation import scatter

_WHOLE = (slice(None), slice(None))
_RING_STEP_MM, _LARGEST_RADIUS_MM = 0.5, 300.0
_STREAK_ANGLES = 720
_SOURCE_MM = 1000.0
_PELVIS_MM2 = 60_000.0


class RandomScanner:
    """A scanner that draws its faults once, from `rng`. All values are attenuation relative to water's.

    `severity` scales scatter, shading, miscalibration, noise, streaks, rings and the rim. It is a value or a
    range to draw from, by default 0.1 to 1. A `rough` scan also has motion, strong streaks and a lopsided rim.
    """

    def __init__(
        self,
        rng: np.random.Generator,
        *,
        field_radius_mm: float,
        severity: float | tuple[float, float] | None = None,
        rough: bool = False,
    ) -> None:
        between = rng.uniform
        self.rng, self.field_radius_mm, self.rough = rng, field_radius_mm, rough
        severity = between(*np.broadcast_to((0.1, 1.0) if severity is None else severity, 2))
        # Most clinical scanners are calibrated to within 50 HU or so; a minority are far too dark.
        self.water = 1 + between(-0.04, 0.04) + severity**2 * between(-0.42, 0.14)
        self.contrast_loss = severity * between(0, 0.45)
        self.bone_contrast = 1 + between(-0.25, 0.35)  # The beam is mostly softer than a CT's, but it hardens.
        self.scatter_to_primary = severity * between(0, 1.6)
        self.scatter_left = between(-0.3, 1.0)  # Negative where the vendor's correction overshoots.
        self.shading = severity * between(0, 0.04)
        self.shading_waves = rng.normal(0, [1 / 90, 1 / 90, 1 / 120], (4, 3)), between(0, 2 * np.pi, 4)
        self.blur_mm = between(0.2, 1.3)
        self.noise = between(4, 22 + 35 * severity) / HU_PER_ATTENUATION
        self.noise_grain_mm = between(0.3, 1.0)
        self.streaks = severity * between(0, 30) / HU_PER_ATTENUATION
        self.radial_gain = self._draw_radial_gain(severity * (1.6 if rough else 1))
        self.hardening, self.hardening_depth_mm = between(-0.02, 0.1), between(10, 40)
        self.noise_lines, self.noise_line_mm = between(0, 1) ** 2, between(4, 25)
        self.unevenness = severity * between(0, 0.02)
        self.slice_blur = between(0, 0.15)

    def _draw_radial_gain(self, severity: float) -> np.ndarray:
        """Rings from uneven detector cells, a band from the bow-tie filter, and a bright or dark rim."""
        between = self.rng.uniform
        radius_mm = np.arange(0, _LARGEST_RADIUS_MM, _RING_STEP_MM)
        faulty = self.rng.standard_normal(radius_mm.size) * (self.rng.random(radius_mm.size) < between(0.02, 0.5))
        rings = ndimage.gaussian_filter1d(faulty, between(1, 3)) * between(0, 0.07) / (1 + radius_mm / 80)
        band = between(-0.06, 0.06) * np.exp(-(((radius_mm - between(0, 130)) / between(6, 40)) ** 2))
        rim = between(-0.45, 0.6) * np.exp(np.minimum(radius_mm - self.field_radius_mm, 0) / between(2, 12))
        return (1 + severity * (rings + band + rim)).astype(np.float32)

    def scan(
        self,
        volume: np.ndarray,
        indices: Sequence[int] | np.ndarray,
        *,
        pixel_mm: float,
        z_mm: float = 0.0,
        cone_mm: float = np.inf,
        region: tuple[slice, slice] = _WHOLE,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Image `region` in neighbouring slices of a `volume` (z, y, x) that is centred on the axis of rotation.

        `cone_mm` is half the scan's length on that axis. Returns the CBCT, and the field of view as one slice.
        """
        y_mm, x_mm = (
            ((np.arange(count, dtype=np.float32) - (count - 1) / 2) * pixel_mm)[part]
            for count, part in zip(volume.shape[1:], region, strict=True)
        )
        coarse = _coarse_copy(volume[indices[len(indices) // 2]], pixel_mm)
        truth = volume[np.asarray(indices), region[0], region[1]]
        return self.image(truth, y_mm, x_mm, coarse=coarse, pixel_mm=pixel_mm, z_mm=z_mm, cone_mm=cone_mm)

    def image(
        self,
        truth: np.ndarray,
        y_mm: np.ndarray,
        x_mm: np.ndarray,
        *,
        coarse: np.ndarray,
        pixel_mm: float,
        z_mm: float = 0.0,
        cone_mm: float = np.inf,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Image a patch at `y_mm` and `x_mm` from the axis, in the section that `coarse` shows."""
        bulk = min(float(coarse.sum()) * scatter.CELL_MM**2 / _PELVIS_MM2, 1.0)  # Scatter grows with the area.
        contrast = 1 - bulk * self.contrast_loss
        radius_mm = np.sqrt(y_mm[:, None] ** 2 + x_mm**2)

        smooth = (
            np.minimum(1.8 * scatter.blur(coarse, 30), 1),
            self._smooth_gain(coarse, z_mm, bulk),
            0.4 + scatter.blur(coarse, 60),
            self.bone_contrast + self.unevenness * 8 * self._draw_patches(25),
        )
        haze, gain, noisiness, bone_contrast = scatter.enlarge(np.stack(smooth), y_mm, x_mm)
        gain *= self.radial_gain.take((radius_mm / _RING_STEP_MM).astype(np.int32), mode="clip")

        image = truth + (bone_contrast - 1) * np.maximum(truth - 1.1, 0)
        if self.rough:
            image = self._with_motion(image, pixel_mm)
            for _ in range(self.rng.integers(1, 4)):
                image += self._rough_streaks(truth[len(truth) // 2], y_mm, x_mm)
            gain *= self._lopsided_rim(y_mm, x_mm, radius_mm)
        if len(image) > 1:
            image += self.slice_blur * np.diff(image, 2, axis=0, prepend=image[:1], append=image[-1:])
        image = _blur(image, self.blur_mm / pixel_mm)
        image *= contrast * gain
        image += (1 - contrast) * gain * haze + self._draw_streaks(coarse, y_mm, x_mm)
        image += self._draw_noise(image.shape, pixel_mm) * noisiness

        fov_mask = radius_mm <= min(self.field_radius_mm, _SOURCE_MM * (1 - abs(z_mm) / cone_mm))
        return np.maximum(image, 0) * fov_mask, fov_mask

    def _smooth_gain(self, coarse: np.ndarray, z_mm: float, bulk: float) -> np.ndarray:
        axis = scatter.AXIS_MM
        waves = sum(
            np.cos(kx * axis + ky * axis[:, None] + kz * z_mm + phase, dtype=np.float32)
            for (kx, ky, kz), phase in zip(*self.shading_waves, strict=True)
        )
        cupping = self.scatter_left * scatter.scatter_gain(coarse, bulk * self.scatter_to_primary)
        # The beam hardens on its way in, so tissue darkens with its depth.
        depth = 2 * scatter.blur((coarse > 0.5).astype(np.float32), self.hardening_depth_mm) - 1
        bands = self.unevenness * (self._draw_patches(12) + self._draw_band(coarse))
        return (self.water * (1 + cupping + self.shading * waves - self.hardening * depth + bands)).astype(np.float32)

    def _draw_patches(self, sigma_mm: float) -> np.ndarray:
        patches = scatter.blur(self.rng.standard_normal((scatter.CELLS,) * 2, np.float32), sigma_mm)
        return patches / patches.std()

    def _draw_band(self, coarse: np.ndarray) -> np.ndarray:
        """A soft band, mostly dark, through bone or gas."""
        row, column = self._draw_place((scatter.blur((coarse > 0.5).astype(np.float32), 10) > 0.6) * (coarse - 1) ** 2)
        y_mm, x_mm = scatter.AXIS_MM[:, None] - scatter.AXIS_MM[row], scatter.AXIS_MM - scatter.AXIS_MM[column]
        angle = self.rng.normal(0, 0.7)
        across = (y_mm * np.cos(angle) - x_mm * np.sin(angle)) / self.rng.uniform(8, 22)
        return self.rng.uniform(-4, 2) * np.exp(-(across**2) - (x_mm**2 + y_mm**2) / 100**2)

    def _draw_streaks(self, coarse: np.ndarray, y_mm: np.ndarray, x_mm: np.ndarray) -> np.ndarray:
        """Rays that fan out from a piece of bone, metal or moving gas."""
        inside = scatter.blur((coarse > 0.5).astype(np.float32), 10) > 0.6
        row, column = self._draw_place(inside * (coarse - 1) ** 2)
        return self.streaks * self._fan(y_mm - scatter.AXIS_MM[row], x_mm - scatter.AXIS_MM[column], 100)

    def _rough_streaks(self, section: np.ndarray, y_mm: np.ndarray, x_mm: np.ndarray) -> np.ndarray:
        """Strong rays close to metal, or to gas that moved during the scan."""
        row, column = self._draw_place(np.abs(np.diff(section[::4, ::4], axis=0, append=section[-1:, ::4])) ** 4)
        rays = self._fan(y_mm - y_mm[4 * row], x_mm - x_mm[4 * column], self.rng.uniform(8, 40))
        return rays * (0.2 * self.rng.random() ** 2 * (section > 0.3)).astype(np.float32)

    def _draw_place(self, weights: np.ndarray) -> tuple[int, int]:
        chance = weights.ravel().astype(float) + 1e-9
        return divmod(int(self.rng.choice(chance.size, p=chance / chance.sum())), weights.shape[1])

    def _fan(self, y_mm: np.ndarray, x_mm: np.ndarray, reach_mm: float) -> np.ndarray:
        fan = ndimage.gaussian_filter1d(self.rng.standard_normal(_STREAK_ANGLES), self.rng.uniform(2, 14), mode="wrap")
        ray = ((np.arctan2(y_mm[:, None], x_mm) + np.pi) * (_STREAK_ANGLES / np.pi)).astype(np.int32)
        falling = 0.7 + np.sqrt(y_mm[:, None] ** 2 + x_mm**2) / reach_mm
        return (fan / fan.std()).astype(np.float32).take(ray, mode="wrap") / falling

    def _with_motion(self, image: np.ndarray, pixel_mm: float) -> np.ndarray:
        """Double edges: part of the scan saw the patient a few millimetres away, on either side."""
        rows, columns = np.round(self.rng.normal(0, 1.2 / pixel_mm, 2)).astype(int)
        ghosts = np.roll(image, (rows, columns), (1, 2)) + np.roll(image, (-rows, -columns), (1, 2))
        return image + np.float32(self.rng.uniform(0, 0.3)) * (ghosts - 2 * image)

    def _lopsided_rim(self, y_mm: np.ndarray, x_mm: np.ndarray, radius_mm: np.ndarray) -> np.ndarray:
        """Bright on the side where the field cuts the body, and dark on the other."""
        towards_y, towards_x, even = self.rng.normal(0, 0.3, 3).astype(np.float32)
        side = (towards_y * y_mm[:, None] + towards_x * x_mm) / (radius_mm + 1) + even
        return np.exp(side * np.exp(np.minimum(radius_mm - self.field_radius_mm, 0) / self.rng.uniform(4, 25)))

    def _draw_noise(self, shape: tuple[int, ...], pixel_mm: float) -> np.ndarray:
        # Uniform numbers are several times cheaper than normal ones, and the blur rounds them off.
        white = self.rng.random(shape, np.float32) - 0.5
        # Few photons cross the patient's long axis, so noise runs in lines along it.
        length = round(self.noise_line_mm / pixel_mm) | 1
        white += self.noise_lines * length**0.5 * ndimage.uniform_filter1d(white, length, axis=2)
        grain = _blur(white, self.noise_grain_mm / pixel_mm)
        return grain * (self.noise / max(float(grain[0].std()), 1e-6))


def _coarse_copy(section: np.ndarray, pixel_mm: float) -> np.ndarray:
    rows, columns = (np.round(scatter.AXIS_MM / pixel_mm + (count - 1) / 2).astype(int) for count in section.shape)
    inside = ((rows >= 0) & (rows < section.shape[0]))[:, None] & (columns >= 0) & (columns < section.shape[1])
    return np.clip(section.take(rows, 0, mode="clip").take(columns, 1, mode="clip"), 0, 3) * inside


def _blur(slices: np.ndarray, sigma_pixels: float) -> np.ndarray:
    """A three-tap in-plane blur of about that width, twice if once is not enough."""
    if sigma_pixels**2 > 0.67:
        half = min(sigma_pixels**2 / 2, 0.66) ** 0.5
        return _blur(_blur(slices, half), half)
    side = min(sigma_pixels**2 / 2, 1 / 3)
    padded = np.pad(slices, ((0, 0), (1, 1), (1, 1)), mode="edge")
    rows = (1 - 2 * side) * padded[:, 1:-1] + side * (padded[:, :-2] + padded[:, 2:])
    return (1 - 2 * side) * rows[:, :, 1:-1] + side * (rows[:, :, :-2] + rows[:, :, 2:])
