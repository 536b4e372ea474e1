"""Generated planning CTs of a pelvis or a head and neck, painted as warped shapes. Each seed gives another patient."""

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from cbct2ct.core.units import AIR_HU
from cbct2ct.errors import InputError

Triple = tuple[float, float, float]

_WARP_MM = 5.0
_EDGE_MM = 1.5


class Canvas:
    """A volume to paint organs on. Coordinates are LPS millimetres from its centre; arrays are indexed z, y, x."""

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


SITES = ("pelvis", "head")
_FAT_HU, _MUSCLE_HU = -100.0, 45.0


def generate_patient(
    site: str, seed: int, *, spacing_mm: Triple = (1.5, 1.5, 3.0), length_mm: float = 240.0
) -> sitk.Image:
    """A planning CT in HU, lying head first and supine on a couch."""
    painters = {"pelvis": (_paint_pelvis, (460.0, 380.0)), "head": (_paint_head, (460.0, 300.0))}
    if site not in painters:
        raise InputError(f"There is no phantom of the site {site!r}. Choose {' or '.join(SITES)}.")
    paint, section_mm = painters[site]
    canvas = Canvas((*section_mm, length_mm), spacing_mm, np.random.default_rng(seed))
    paint(canvas)
    return canvas.image()


def _paint_pelvis(canvas: Canvas) -> None:
    between, z = canvas.rng.uniform, canvas.z_mm
    size, fat_mm = between(0.9, 1.08), between(8, 30)
    hips = 1 - between(0.05, 0.14) / (1 + np.exp(-(z - 45) / 25))
    half_width, half_depth = 146 * size * hips, between(82, 96) * size * (1 + 0.03 * np.sin(z / between(40, 70)))
    canvas.column(0, half_width + fat_mm, half_depth + 0.7 * fat_mm, _FAT_HU + between(-10, 10))
    canvas.column(0, half_width, half_depth, _MUSCLE_HU + between(-8, 8))
    cortex_hu, marrow_hu = between(650, 1100), between(150, 280)

    def organ(centre: Triple, radii: Triple, hu: float, turn_deg: float = 0, shell_hu: float | None = None) -> None:
        x, y, height = np.multiply(centre, size) + between(-3, 3, 3)
        a, b, c = np.multiply(radii, size) * between(0.88, 1.12, 3)
        canvas.ellipsoid((x, y, height), (a, b, c), hu, turn_deg=turn_deg, shell_hu=shell_hu)

    organ((0, -6, 60), (68, 60, 130), _FAT_HU)
    for side in (-1, 1):
        organ((side * 112, -14, -20), (5, 36, 110), _FAT_HU, side * 15)
        organ((side * 70, 52, -30), (40, 4, 70), _FAT_HU, side * -20)
        organ((side * 44, -14, 70), (14, 15, 80), _MUSCLE_HU)
        for centre, radii, turn_deg in [
            ((78, 12, 52), (52, 9, 50), -50),  # Iliac wing
            ((68, 2, -12), (14, 34, 36), 0),  # Acetabulum
            ((90, -2, -30), (22, 22, 22), 0),  # Femoral head
            ((112, 8, -100), (15, 16, 72), 0),  # Femur
            ((27, -50, -48), (25, 8, 14), 25),  # Pubis
            ((56, 32, -66), (12, 19, 28), 20),  # Ischium
        ]:
            organ((side * centre[0], *centre[1:]), radii, marrow_hu, side * turn_deg, cortex_hu)
    organ((0, 56, 40), (38, 13, 52), marrow_hu, 0, cortex_hu)
    for height in (98, 130, 162):
        organ((0, 32, height), (23, 17, 13), marrow_hu, 0, cortex_hu)
    filling = between(0.6, 1.2)
    organ((0, -22, -12), (38 * filling, 28 * filling, 34 * filling), between(0, 20))
    organ((between(-14, 14), 10, between(5, 30)), (20, 15, 30), between(40, 60), between(-40, 40))
    organ((0, 32, -35), (14, 13, 55), 30)
    organ((0, 31, between(-50, -20)), (8, 7, between(6, 25)), AIR_HU)
    for _ in range(14):
        place = (between(-38, 38), between(-42, 4), between(35, 130))
        contents_hu = AIR_HU if between() < 0.3 else between(0, 50)
        organ(place, (between(9, 22), between(8, 12), between(8, 18)), contents_hu, between(0, 180), 35)
    canvas.couch(float(half_depth.max()) + 0.7 * fat_mm + 1, 215)


def _paint_head(canvas: Canvas) -> None:
    between, z = canvas.rng.uniform, canvas.z_mm
    size, fat_mm = between(0.9, 1.08), between(2, 7)
    cortex_hu, marrow_hu = between(900, 1500), between(250, 450)

    def organ(centre: Triple, radii: Triple, hu: float, turn_deg: float = 0, shell_hu: float | None = None) -> None:
        x, y, height = np.multiply(centre, size) + between(-1, 1, 3)
        a, b, c = np.multiply(radii, size) * between(0.97, 1.03, 3)
        canvas.ellipsoid((x, y, height), (a, b, c), hu, turn_deg=turn_deg, shell_hu=shell_hu)

    shoulders, below_skull = 1 / (1 + np.exp((z + between(85, 105)) / 12)), 1 / (1 + np.exp((z - 70) / 8)) + 1e-3
    half_width = (between(46, 56) + between(115, 140) * shoulders) * size * below_skull
    half_depth = (50 + 22 * shoulders) * size * below_skull
    for margin_mm, hu in ((fat_mm, _FAT_HU), (0, _MUSCLE_HU)):
        canvas.column(20, half_width + margin_mm * below_skull, half_depth + margin_mm * below_skull, hu)
        organ((0, 0, 70), (73 + margin_mm, 91 + margin_mm, 72 + margin_mm), hu)
        organ((0, -36, 8), (56 + margin_mm, 58 + margin_mm, 58 + margin_mm), hu)
    organ((0, -92, 32), (12, 18, 22), 20)  # Nose
    organ((0, 3, 80), (67, 84, 56), marrow_hu, 0, cortex_hu)
    organ((0, 3, 80), (61, 78, 50), between(28, 38))
    for height in range(14, -170, -18):
        organ((0, 16, height), (13, 10, 8), marrow_hu, 0, cortex_hu)
        organ((0, 37, height - 3), (19, 15, 5), marrow_hu, 0, cortex_hu)
    organ((0, 35, -60), (8, 7, 130), 30)  # Spinal canal
    for side in (-1, 1):
        organ((side * 27, -52, -20), (36, 6, 13), marrow_hu, side * 56, cortex_hu)  # Jaw
        organ((side * 44, -22, 4), (4, 14, 26), marrow_hu, 0, cortex_hu)
        organ((side * 22, -60, 32), (between(9, 14), 14, 14), AIR_HU, 0, cortex_hu)  # Sinus
        organ((side * 50, 2, 10), (9, 12, 20), between(-40, 20))  # Parotid
        organ((side * 30, 8, -45), (6, 16, 40), _FAT_HU)
        organ((side * 72, -8, -122), (50, 6, 7), marrow_hu, side * 18, cortex_hu)  # Clavicle
        organ((side * 62, 30, -185), (40, 40, 55), -820)  # Lung
    for angle in np.radians(np.linspace(-80, 80, 12)):
        if between() < 0.85:
            organ((25 * np.sin(angle), -50 - 28 * np.cos(angle), -2), (3.5, 4, 10), between(1600, 2400))
    organ((between(-3, 3), -8, -50), (between(8, 13), between(6, 9), 85), AIR_HU)  # Airway
    canvas.couch(100 * size + fat_mm, 215)
