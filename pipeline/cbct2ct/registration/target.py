"""Where a target lies today: the shift, against the bones, that fits the tissue and markers in and round it."""

from typing import NamedTuple

import numpy as np
import SimpleITK as sitk
from scipy import fft, ndimage

from cbct2ct.core.axial import block_shape
from cbct2ct.core.grids import Grid, as_itk, axial_grid, corners_mm
from cbct2ct.registration.resampling import resample

REACH_MM, MARGIN_MM = 20.0, 8.0
_VOXELS, _FINEST_MM = 6e5, 1.25
# Detail between these two sizes is alike in a CT and a CBCT. Finer is noise, and coarser is shading.
_NOISE_MM, _SHADING_MM = 1.2, 5.0
_BONE_HU, _MARKER_HU, _GAS_HU, _LUNG_HU = 200.0, 450.0, -400.0, (-950.0, -500.0)
_LARGEST_MARKER_MM3, _BESIDE_MM = 1000.0, 4.0
# A target with this much bone in it, or lung round it, is found by those too.
_BONY_SHARE, _LUNG_SHARE = 0.25, 0.15
_EDGE_HU, _MARKER_WEIGHT, _LEAST_MARKER_MATCH = 80.0, 2.0, 0.6
_RIVAL_MM, _MOST_PENALTY = 5.0, 0.2


class TargetFit(NamedTuple):
    """A shift along the planning CT's axes, its `match` up to 1, and its `lead` over any shift a few mm away."""

    shift_mm: np.ndarray
    match: float = 0.0
    lead: float = 0.0
    markers: int = 0


def fit_target(
    region: sitk.Image,
    ct: sitk.Image,
    *,
    scan: sitk.Image,
    hu: sitk.Image,
    seen: sitk.Image,
    rigid: sitk.Transform,
    likely_mm: np.ndarray,
) -> TargetFit:
    """Try every shift of a `region` of `ct` against today's `scan`, whose bones `rigid` takes to the CT's.

    `hu` is the scan in true HU. It only shows the gas, since a synthetic CT has been guided by the planning CT. Where
    shifts match alike, as along an edge, the one nearest to `likely_mm` wins.
    """
    corners = corners_mm(region)
    sides_mm = np.ptp(corners, axis=0) + 2 * (MARGIN_MM + REACH_MM)
    step_mm, to_scan = max((sides_mm.prod() / _VOXELS) ** (1 / 3), _FINEST_MM), rigid.GetInverse()
    size = np.array([fft.next_fast_len(int(mm / step_mm) + 3, real=True) for mm in sides_mm])
    grid = axial_grid(corners.mean(axis=0) - (size - 1) / 2 * step_mm, size, np.full(3, step_mm))
    planned, today = _averaged_on(grid, ct, sitk.Transform()), _averaged_on(grid, scan, to_scan)
    inside, in_scan = _on(grid, region, sitk.Transform()) > 0.5, _on(grid, seen, to_scan) > 0.99
    if not inside.any():  # It is thinner than the lattice.
        inside[*size[::-1] // 2] = True
    distance_mm = ndimage.distance_transform_edt(~inside, step_mm)
    near, known, in_scan = distance_mm <= MARGIN_MM, np.isfinite(planned), in_scan & np.isfinite(today)
    bone, markers = _bone_and_markers(planned, distance_mm, step_mm)
    if bone[inside].mean() < _BONY_SHARE:
        bone = _beside(bone, step_mm)
        known, in_scan = known & ~bone, in_scan & ~bone
    if np.mean((planned[near] > _LUNG_HU[0]) & (planned[near] < _LUNG_HU[1])) < _LUNG_SHARE:  # Gas comes and goes.
        known &= ~_beside(planned < _GAS_HU, step_mm)
        in_scan &= ~_beside(_on(grid, hu, to_scan) < _GAS_HU, step_mm)

    before, after = _detail(planned, known, step_mm), _detail(today, in_scan, step_mm)
    reach = int(np.ceil(REACH_MM / step_mm))
    match = _matches(np.tanh(before / _EDGE_HU), near & known, np.tanh(after / _EDGE_HU), in_scan, reach)
    count = 0
    if markers.any():
        of_markers = _matches(before, _beside(markers, step_mm) & known, after, in_scan, reach)
        if of_markers.max() > _LEAST_MARKER_MATCH:
            match, count = (match + _MARKER_WEIGHT * of_markers) / (1 + _MARKER_WEIGHT), ndimage.label(markers)[1]
    return _best(match, step_mm, likely_mm)._replace(markers=count)


def _on(grid: sitk.Image, image: sitk.Image, to_image: sitk.Transform) -> np.ndarray:
    return sitk.GetArrayFromImage(resample(image, Grid.of(grid), to_image, np.nan))


def _averaged_on(grid: sitk.Image, image: sitk.Image, to_image: sitk.Transform) -> np.ndarray:
    block = np.minimum(block_shape(np.array(image.GetSpacing()), grid.GetSpacing()[0]), image.GetSize())
    return _on(grid, sitk.BinShrink(as_itk(image), block.tolist()) if block.max() > 1 else image, to_image)


def _beside(mask: np.ndarray, step_mm: float) -> np.ndarray:
    return ndimage.maximum_filter(mask, 2 * max(round(0.8 * _BESIDE_MM / step_mm), 1) + 1) if mask.any() else mask


def _bone_and_markers(hu: np.ndarray, distance_mm: np.ndarray, step_mm: float) -> tuple[np.ndarray, np.ndarray]:
    """Markers are the small, dense things of the target that lie clear of bone: seeds, clips and calcifications."""
    pieces = ndimage.label(dense := hu > _BONE_HU)[0]
    bone = dense & (np.bincount(pieces.ravel()) * step_mm**3 > _LARGEST_MARKER_MM3)[pieces]
    chosen = np.unique(pieces[(hu > _MARKER_HU) & (distance_mm <= _BESIDE_MM) & ~_beside(bone, step_mm)])
    return bone, np.isin(pieces, chosen)


def _detail(values: np.ndarray, valid: np.ndarray, step_mm: float) -> np.ndarray:
    """Only valid voxels are averaged, so that what is left out leaves no edge."""

    def mean(sigma_mm: float) -> np.ndarray:
        total, weight = (
            ndimage.gaussian_filter(each, sigma_mm / step_mm, output=np.float32, truncate=2.5)
            for each in (np.where(valid, values, 0), valid)
        )
        return total / np.maximum(weight, 1e-3)

    return (mean(max(_NOISE_MM, 0.6 * step_mm)) - mean(max(_SHADING_MM, 2 * step_mm))) * valid


def _matches(before: np.ndarray, used: np.ndarray, after: np.ndarray, valid: np.ndarray, reach: int) -> np.ndarray:
    """The correlation of the `used` voxels with those of the `valid` ones that they meet, for each shift in reach."""

    def summed(planned: np.ndarray, today: np.ndarray) -> np.ndarray:
        spectra = [fft.rfftn(each.astype(np.float32)) for each in (planned, today)]
        return fft.irfftn(spectra[0].conj() * spectra[1], used.shape)[np.ix_(*[np.arange(-reach, reach + 1)] * 3)]

    before = before * used
    # Less than half of the target's detail cannot make a good match, and flat tissue none.
    energies = np.maximum(summed(before**2, valid), 0.5 * (before**2).sum()), summed(used, after**2)
    return summed(before, after) / np.sqrt(energies[0] * np.maximum(energies[1], 1e-3 * energies[0]) + 1e-6)


def _best(match: np.ndarray, step_mm: float, likely_mm: np.ndarray) -> TargetFit:
    reach = len(match) // 2
    shifts_mm = (np.moveaxis(np.indices(match.shape), 0, -1) - reach) * step_mm
    unlikely = np.square(shifts_mm - likely_mm[::-1]).sum(axis=-1) / _RIVAL_MM**2
    score = match - _MOST_PENALTY * unlikely / (1 + unlikely)
    peak = np.array(np.unravel_index(score.argmax(), score.shape))
    if np.abs(peak - reach).max() == reach:  # The best may lie further out.
        return TargetFit(np.zeros(3))
    # The top of the quadratic through the peak's neighbours.
    around = score[tuple(slice(at - 1, at + 2) for at in peak)].astype(float)
    slopes = np.gradient(around, edge_order=2)
    curvature = np.array([np.gradient(slope) for slope in slopes])[..., 1, 1, 1]
    within = -np.linalg.lstsq(curvature, np.array(slopes)[:, 1, 1, 1], rcond=1e-3)[0].clip(-1, 1)
    shift_mm = shifts_mm[*peak] + within * step_mm
    rival = score[np.linalg.norm(shifts_mm - shift_mm, axis=-1) >= max(_RIVAL_MM, 2 * step_mm)].max()
    return TargetFit(shift_mm[::-1], float(match[*peak]), float(score.max() - rival))
