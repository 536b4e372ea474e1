"""A simulated treatment day: the patient of a CT is set up on the couch and given a CBCT."""

from dataclasses import dataclass

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from cbct2ct.core.grids import like
from cbct2ct.core.units import AIR_HU, to_attenuation, to_hu
from cbct2ct.errors import InputError
from cbct2ct.simulation.changes import Painter
from cbct2ct.simulation.motion import Motion, breathing, passing_gas
from cbct2ct.simulation.scanner import SOURCE_MM, Scanner, draw_field_radius_mm

_TISSUE_HU = -300
_SURVEY_MM = 5.0
_SETUP_ERROR_DEG = 3.0
_BONE_HU, _MOTION_WIDTH_MM = 200, 22.0


@dataclass(frozen=True)
class SimulatedPair:
    """A simulated CBCT, and its exact truth."""

    cbct: sitk.Image  # In the treatment room's frame, with the isocentre at 0.
    ct: sitk.Image  # What a perfect scanner would have given, on the CBCT's grid.
    cbct_to_ct: sitk.Transform  # From the CBCT's points to those of the source CT.


def simulate_pair(
    ct: sitk.Image,
    seed: int,
    *,
    pixel_mm: float = 1.0,
    length_mm: float = 150.0,
    severity: float | tuple[float, float] | None = None,
    field_radius_mm: float | None = None,
    vary_anatomy: bool = False,
    motion_mm: float = 0.0,
    restless: bool = False,
    scanner: Scanner | None = None,
) -> SimulatedPair:
    """Scan a random stretch of `ct` with a `scanner`, or a random one of that `severity` and `field_radius_mm`.

    `vary_anatomy` rescales the patient and adds gas, in both images, so that one CT gives unlike pairs.
    `motion_mm` makes it another day: soft tissue has moved by about that much along each axis, and there is new gas.
    A `restless` patient may breathe and have gas that moves during the scan. The truth is then the mean over it.
    """
    rng = np.random.default_rng(seed)
    isocentre_mm, width_mm, length_mm = _draw_isocentre(ct, rng, length_mm)
    field_radius_mm = field_radius_mm or draw_field_radius_mm(rng, width_mm)
    scanner = scanner or Scanner.draw(rng, field_radius_mm=field_radius_mm, severity=severity)
    setup = sitk.Euler3DTransform((0, 0, 0), *np.radians(rng.uniform(-1, 1, 3) * _SETUP_ERROR_DEG), isocentre_mm)
    scale = rng.uniform(0.9, 1.1) if vary_anatomy else 1.0
    cbct_to_ct: sitk.Transform = sitk.AffineTransform(np.multiply(setup.GetMatrix(), scale).tolist(), isocentre_mm)
    if motion_mm:
        cbct_to_ct = sitk.CompositeTransform([_draw_motion(ct, rng, motion_mm), cbct_to_ct])

    spacing_mm = np.array([pixel_mm, pixel_mm, rng.choice([2.0, 2.5, 3.0])])
    size = np.ceil(np.array([*[2 * scanner.field_radius_mm] * 2, length_mm]) / spacing_mm).astype(int)
    origin_mm = -(size - 1) / 2 * spacing_mm
    grid = origin_mm.tolist(), spacing_mm.tolist(), np.eye(3).ravel().tolist()
    today = sitk.Resample(ct, size.tolist(), cbct_to_ct, sitk.sitkLinear, *grid, AIR_HU, sitk.sitkFloat32)
    truth = np.maximum(to_attenuation(sitk.GetArrayViewFromImage(today)), 0)
    if vary_anatomy or motion_mm:
        _add_gas(truth, spacing_mm[::-1], rng)
    motions = _draw_motions(Painter(truth, rng, pixel_mm, spacing_mm[2])) if restless else []
    cbct = scanner.scan(truth, rng, pixel_mm=pixel_mm, motions=motions)
    # Towards the scan's ends the cone of rays narrows the field.
    x_mm, y_mm, z_mm = (start + np.arange(n) * mm for start, n, mm in zip(origin_mm, size, spacing_mm, strict=True))
    cone_mm = SOURCE_MM * (1 - np.abs(z_mm) / (length_mm / 2 * rng.uniform(1.1, 1.4)))
    cbct *= np.hypot(y_mm[:, None], x_mm) <= cone_mm[:, None, None]
    return SimulatedPair(_as_hu_image(cbct, today), _as_hu_image(truth, today), cbct_to_ct)


def _draw_motions(painter: Painter) -> list[Motion]:
    motions = [passing_gas(painter) for _ in range(painter.rng.poisson(1.5))]
    return [*motions, breathing(painter)] if painter.rng.random() < 0.3 else motions


def _draw_isocentre(ct: sitk.Image, rng: np.random.Generator, length_mm: float) -> tuple[list[float], float, float]:
    """An isocentre near the body's axis, the body's width there, and a scan length that stays inside the CT."""
    steps = np.maximum(_SURVEY_MM / np.array(ct.GetSpacing()), 1).astype(int)
    survey = sitk.GetArrayViewFromImage(ct)[:: steps[2], :: steps[1], :: steps[0]]
    if survey.min() > -700 or survey.max() < _TISSUE_HU:
        raise InputError("The image does not hold both air and tissue in HU. Simulation needs a calibrated CT.")
    indices = np.argwhere(survey > _TISSUE_HU)[:, ::-1] * steps
    points_mm = ct.GetOrigin() + (indices * ct.GetSpacing()) @ np.reshape(ct.GetDirection(), (3, 3)).T
    low_mm, high_mm = points_mm[:, 2].min(), points_mm[:, 2].max()
    length_mm = min(length_mm, 0.8 * (high_mm - low_mm))
    if length_mm < 6:
        raise InputError("The CT shows less than a centimetre of the patient. Simulation needs a volume.")
    z_mm = rng.uniform(low_mm + 0.6 * length_mm, high_mm - 0.6 * length_mm)
    distance_mm = np.abs(points_mm[:, 2] - z_mm)
    nearby_mm = points_mm[distance_mm <= distance_mm.min() + 20]
    x_mm, y_mm = np.median(nearby_mm[:, :2], axis=0) + rng.uniform(-12, 12, 2)
    return [x_mm, y_mm, z_mm], float(np.ptp(np.percentile(nearby_mm[:, 0], [3, 97]))), length_mm


def _draw_motion(ct: sitk.Image, rng: np.random.Generator, size_mm: float) -> sitk.Transform:
    """A smooth random displacement that dies away towards the bones."""
    survey = sitk.BinShrink(ct, np.maximum(_SURVEY_MM / np.array(ct.GetSpacing()), 1).astype(int).tolist())
    spacing_mm, bone = np.array(survey.GetSpacing()[::-1]), sitk.GetArrayViewFromImage(survey) > _BONE_HU
    shifts = ndimage.gaussian_filter(rng.standard_normal((*bone.shape, 3)), (*_MOTION_WIDTH_MM / spacing_mm, 0))
    freedom = 1 - np.exp(-((ndimage.distance_transform_edt(~bone, spacing_mm) / _MOTION_WIDTH_MM) ** 2))
    displacement_mm = sitk.GetImageFromArray(shifts * (size_mm / shifts.std()) * freedom[..., None], isVector=True)
    displacement_mm.CopyInformation(survey)
    return sitk.DisplacementFieldTransform(displacement_mm)


def _add_gas(attenuation: np.ndarray, spacing_mm: np.ndarray, rng: np.random.Generator) -> None:
    """Open a few pockets of gas in soft tissue, well under the skin."""
    steps = np.maximum(_SURVEY_MM / spacing_mm, 1).astype(int)
    survey = attenuation[:: steps[0], :: steps[1], :: steps[2]]
    soft = np.abs(survey - 1) < 0.15
    places = np.argwhere(soft & (ndimage.distance_transform_edt(survey > 0.5, steps * spacing_mm) > 55)) * steps
    for centre in places[rng.integers(len(places), size=rng.integers(5))] if len(places) else ():
        radii = rng.uniform(4, 20, 3) / spacing_mm
        axes = zip(centre, radii, attenuation.shape, strict=True)
        box = tuple(slice(max(int(c - r) - 1, 0), min(int(c + r) + 2, n)) for c, r, n in axes)
        distance = np.sqrt(sum(((axis - c) / r) ** 2 for axis, c, r in zip(np.ogrid[box], centre, radii, strict=True)))
        attenuation[box] *= np.where(attenuation[box] < 1.15, np.clip((distance - 1) * radii[2] / 2 + 0.5, 0, 1), 1)


def _as_hu_image(attenuation: np.ndarray, grid: sitk.Image) -> sitk.Image:
    return like(np.round(to_hu(attenuation)).astype(np.float32), grid)
