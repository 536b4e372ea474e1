"""A volume on which organs are painted as smooth-edged, gently warped shapes."""

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from cbct2ct.core.units import AIR_HU

Triple = tuple[float, float, float]

_WARP_MM = 5.0
_EDGE_MM = 1.5


class Canvas:
    """Coordinates are LPS millimetres from the volume's centre; arrays are indexed z, y, x."""

    def __init__(self, extent_mm: Triple, spacing_mm: Triple, rng: np.random.Generator) -> None:
        self.spacing_mm, self.rng = spacing_mm, rng
        counts = [max(round(extent / step), 1) for extent, step in zip(extent_mm, spacing_mm, strict=True)]
        self.axes_mm = [
            ((np.arange(count) - (count - 1) / 2) * step).astype(np.float32)
            for count, step in zip(counts, spacing_mm, strict=True)
        ]
        x, y, self.z_mm = self.axes_mm[0][None, None], self.axes_mm[1][None, :, None], self.axes_mm[2][:, None, None]
        self.hu = np.full(counts[::-1], AIR_HU, np.float32)
        # One warp for all organs makes the patient lopsided without pulling neighbours apart.
        self.x_mm = x + self._wave(y) + self._wave(self.z_mm)
        self.y_mm = y + self._wave(x) + self._wave(self.z_mm)

    def _wave(self, along_mm: np.ndarray) -> np.ndarray:
        return _WARP_MM / 2 * np.sin(along_mm / self.rng.uniform(25, 60) + self.rng.uniform(0, 2 * np.pi))

    def column(self, centre_y_mm: float, half_width_mm: np.ndarray, half_depth_mm: np.ndarray, hu: float) -> None:
        """Paint a trunk or neck: a rounded box in each slice, whose size follows `z_mm`."""
        across, deep = np.abs(self.x_mm / half_width_mm), np.abs((self.y_mm - centre_y_mm) / half_depth_mm)
        radius = (across**2.5 + deep**2.5) ** 0.4
        self.hu += np.clip((1 - radius) * half_depth_mm / _EDGE_MM + 0.5, 0, 1) * (hu - self.hu)

    def ellipsoid(
        self, centre_mm: Triple, radii_mm: Triple, hu: float, *, turn_deg: float = 0, shell_hu: float | None = None
    ) -> None:
        """Paint an ellipsoid turned about z, with a cortex of `shell_hu` if given."""
        reach_mm = (max(radii_mm[:2]) + _WARP_MM + _EDGE_MM,) * 2 + (radii_mm[2] + _EDGE_MM,)
        box = tuple(
            slice(*np.searchsorted(axis, [centre - reach, centre + reach]))
            for axis, centre, reach in zip(self.axes_mm, centre_mm, reach_mm, strict=True)
        )[::-1]
        x, y, z = self.x_mm[box] - centre_mm[0], self.y_mm[box] - centre_mm[1], self.z_mm[box[0]] - centre_mm[2]
        cos, sin = np.cos(np.radians(turn_deg)), np.sin(np.radians(turn_deg))
        along, across = (cos * x + sin * y) / radii_mm[0], (cos * y - sin * x) / radii_mm[1]
        depth_mm = (1 - np.sqrt(along**2 + across**2 + (z / radii_mm[2]) ** 2)) * min(radii_mm)
        layers = [(0.0, hu)] if shell_hu is None else [(0.0, shell_hu), (2.5, hu)]
        for start_mm, value in layers:
            self.hu[box] += np.clip((depth_mm - start_mm) / _EDGE_MM + 0.5, 0, 1) * (value - self.hu[box])

    def couch(self, top_mm: float, half_width_mm: float) -> None:
        """Paint a foam-filled couch with thin carbon skins, wherever there is still air."""
        x, y = self.axes_mm[0][None], self.axes_mm[1][:, None] - top_mm
        core = (np.abs(x) < half_width_mm) & (y > 0) & (y < 40)
        section = np.where(core, np.where((y < 3) | (y > 37), -250, -930), AIR_HU)
        np.maximum(self.hu, section.astype(np.float32), out=self.hu, where=self.hu < -990)

    def image(self) -> sitk.Image:
        """The finished CT, with mottled tissue and marrow."""
        mottle = ndimage.uniform_filter(self.rng.standard_normal(self.hu.shape, np.float32), 3)
        strength_hu = np.where(self.hu > 120, 150, np.where(self.hu > -200, 25, 0)).astype(np.float32)
        image = sitk.GetImageFromArray(np.round(self.hu + mottle * strength_hu))
        image.SetSpacing(self.spacing_mm)
        image.SetOrigin([float(axis[0]) for axis in self.axes_mm])
        return image
