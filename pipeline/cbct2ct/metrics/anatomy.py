"""Whether a synthetic CT shows the CBCT's anatomy, with a CT's values."""

import numpy as np
import SimpleITK as sitk
from scipy import fft, ndimage

from cbct2ct.checks import images as rules
from cbct2ct.core.axial import AxialStack, block_mean, whole_blocks
from cbct2ct.core.findings import Check
from cbct2ct.core.grids import AnyImage
from cbct2ct.core.morphology import dilate, erode, opened
from cbct2ct.core.units import to_hu
from cbct2ct.masks.surroundings import couch_rows
from cbct2ct.registration.differences import AnatomyComparison

SKIN_LAYER_MM = 12.0
# Organs are this large, while noise and thin streaks are finer and shading is wider.
DETAIL_MM, ORGAN_MM = 4.0, 14.0
ORGAN_CONTRAST, LEAST_CLEAR_MM3 = 0.025, 5000.0
MASS_MM, MASS_CONTRAST, CONFIRMED_SHARE, COUCH_RADIUS_MM = 40.0, 0.045, 0.4, 12.0
SLOW_SHADING_MM = 30.0
# An edge, smoothed this much, is this much steeper than the shading round it.
EDGE_MM, EDGE_PER_MM, SHADING_WIDTH_MM = 2.0, 0.006, 28.0
SOFT_HU, BONE_HU, USUAL_SOFT_HU = 150.0, 300.0, -25.0


def check_against_cbct(both: AnatomyComparison, body: AnyImage) -> list[Check]:
    """Look for anatomy that the network invented or erased. `both` compares the CBCT with the result."""
    inside = whole_blocks(AxialStack.of(body).values > 0, both.block)
    deep, differs = erode(inside, SKIN_LAYER_MM, both.spacing_mm), both.air_against_tissue()
    body_cc = max(both.volume_cc(inside), 1e-3)
    masks = {
        rules.OUTLINE: differs & inside & ~deep | _left_out(both, differs & ~inside, inside),
        rules.GAS: differs & deep,
        rules.BONE: both.dense_against_soft() & inside,
    }
    volumes_cc = {limit: both.volume_cc(mask) for limit, mask in masks.items()}
    return [limit(100 * cc / body_cc, cc) for limit, cc in volumes_cc.items()] + _soft_tissue(both, deep)


def _left_out(both: AnatomyComparison, differs: np.ndarray, inside: np.ndarray) -> np.ndarray:
    """The differences beyond our own mask. A couch's shell and rails are thinner, or lie under the patient."""
    thick = opened(differs, COUCH_RADIUS_MM, both.spacing_mm)
    differs = opened(differs, both.spacing_mm[1:].max(), both.spacing_mm)
    differs[:, couch_rows(to_hu(both.cbct), inside | thick, both.spacing_mm)] = False
    return differs | thick


def _soft_tissue(both: AnatomyComparison, deep: np.ndarray) -> list[Check]:
    every = (1, 2, 2)
    cbct, sct = (block_mean(each, every) for each in (both.cbct, both.ct))
    # The blurred edges of bone and gas would pass for soft-tissue contrast.
    hard = (np.minimum(both.cbct, both.ct) > 1.22) | (np.maximum(np.abs(both.cbct - 1), np.abs(both.ct - 1)) > 0.35)
    soft = whole_blocks(deep & both.away_from_rim & ~dilate(hard, DETAIL_MM, both.spacing_mm), every)
    soft[1:] &= whole_blocks(~hard[:-1], every)
    soft[:-1] &= whole_blocks(~hard[1:], every)
    spacing_mm = both.spacing_mm * every

    def blurred(values: np.ndarray, sigma_mm: float) -> np.ndarray:
        return ndimage.gaussian_filter(values, sigma_mm / spacing_mm, output=np.float32, truncate=2)[soft]

    fine, wide = (blurred(soft, sigma_mm) for sigma_mm in (DETAIL_MM, ORGAN_MM))
    seen, shown = (
        blurred(each * soft, DETAIL_MM) / fine - blurred(each * soft, ORGAN_MM) / wide for each in (cbct, sct)
    )
    checks = []
    for limit, here, there in (rules.CONTRAST_KEPT, seen, shown), (rules.CONTRAST_REAL, shown, seen):
        clear = np.abs(here) > ORGAN_CONTRAST
        if np.count_nonzero(clear) * spacing_mm.prod() > LEAST_CLEAR_MM3:
            checks.append(limit(float(here[clear] @ there[clear] / (here[clear] @ here[clear]))))
    # Only the slow shading is taken out: as it was fitted to the result, it would lend the CBCT an invented mass.
    shading = block_mean(both.shading, every)
    slow = ndimage.gaussian_filter(shading, SLOW_SHADING_MM / spacing_mm, truncate=2)
    return checks + _check_patches(cbct * shading / slow, sct, soft, spacing_mm)


def _check_patches(cbct: np.ndarray, sct: np.ndarray, soft: np.ndarray, spacing_mm: np.ndarray) -> list[Check]:
    """One mass is lost in the figures of the whole scan, so the largest patch that only one image has is measured.

    Scatter can fake a patch in a CBCT, or cancel one, but it makes and removes no edge. So the edges that only one
    image has are summed up into an image of their own, in which a closed edge gives a patch.
    """
    sigma = EDGE_MM / spacing_mm
    weight = ndimage.gaussian_filter(soft, sigma, output=np.float32, truncate=2) + 1e-6
    scans = [ndimage.gaussian_filter(each * soft, sigma, truncate=2) / weight for each in (sct, cbct)]
    sources, bending = np.zeros((2, *soft.shape), np.float32), np.array(MASS_MM**-2, np.float32)
    for axis, step_mm in enumerate(spacing_mm.tolist()):
        ahead = np.roll(soft, -1, axis) & soft
        np.moveaxis(ahead, axis, 0)[-1] = False
        slopes = np.stack([(np.roll(each, -1, axis) - each) * ahead / step_mm for each in scans])
        sharp = slopes - ndimage.uniform_filter1d(slopes, round(SHADING_WIDTH_MM / step_mm) | 1, axis + 1)
        alone = (np.abs(sharp) > EDGE_PER_MM) & (sharp[::-1] * np.sign(sharp) < CONFIRMED_SHARE * np.abs(sharp))
        edges = (slopes - slopes[::-1]) * ndimage.maximum_filter1d(alone & (sharp * slopes > 0), 3, axis + 1)
        sources += (np.roll(edges, 1, axis + 1) - edges) / step_mm
        waves = 2 * np.sin(np.pi / 2 * np.arange(soft.shape[axis], dtype=np.float32) / soft.shape[axis]) / step_mm
        bending = bending + np.expand_dims(waves**2, tuple(other for other in range(3) if other != axis))
    patches = fft.idctn(fft.dctn(sources, axes=(1, 2, 3)) / bending, axes=(1, 2, 3))
    labels = (ndimage.label(soft & (np.abs(each) > MASS_CONTRAST))[0] for each in patches)
    volumes_cc = [np.bincount(each.ravel())[1:].max(initial=0) * spacing_mm.prod() / 1000 for each in labels]
    return [rules.INVENTED(volumes_cc[0]), rules.ERASED(volumes_cc[1])]


def check_values(sct: AnyImage, ct: sitk.Image | None, body: AnyImage) -> list[Check]:
    """Compare the HU with the registered planning `ct`, which is NaN where it has no data, or with usual tissue."""
    sparse = np.s_[:, ::3, ::3]
    inside = np.asarray(body)[sparse] > 0
    today = np.asarray(sct)[sparse][inside]
    if ct is None:
        tissue = today[today > -600]
        median_hu = float(np.median(tissue)) if tissue.size else -1000.0
        return [rules.UNGUIDED_VALUES(abs(median_hu - USUAL_SOFT_HU), median_hu)]
    planned, checks = np.asarray(ct)[sparse][inside], []
    for limit, chosen in (rules.SOFT_TISSUE_VALUES, np.abs(planned) < SOFT_HU), (rules.BONE_VALUES, planned > BONE_HU):
        if chosen.any():
            gap_hu = float(np.median(today[chosen] - planned[chosen]))
            checks.append(limit(abs(gap_hu), round(gap_hu)))
    return [*checks, rules.GUIDED_SHARE(np.isfinite(planned).mean())]
