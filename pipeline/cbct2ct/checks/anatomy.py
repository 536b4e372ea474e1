"""Whether a synthetic CT shows the CBCT's anatomy, with a CT's values."""

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from cbct2ct.masks.axial import AxialStack, block_mean, whole_blocks
from cbct2ct.masks.morphology import dilate, erode
from cbct2ct.registration.differences import Comparison
from cbct2ct.verdicts import Check, graded

SKIN_LAYER_MM = 12.0
# Organs are this large, while noise and thin streaks are finer and shading is wider.
DETAIL_MM, ORGAN_MM = 4.0, 14.0
ORGAN_CONTRAST, LEAST_CLEAR_MM3 = 0.025, 5000.0
SOFT_HU, BONE_HU, USUAL_SOFT_HU = 150.0, 300.0, -25.0
_LOOK = "Compare the two in the viewer."


def check_against_cbct(cbct: sitk.Image, sct: sitk.Image, *, field: sitk.Image, body: sitk.Image) -> list[Check]:
    """Anatomy that the network invented or erased."""
    both = Comparison.of(cbct, sct, field=field, where=field)
    inside = whole_blocks(AxialStack.of(cbct).read(body) > 0, both.block)
    deep, differs = erode(inside, SKIN_LAYER_MM, both.spacing_mm), both.air_against_tissue()
    body_cc = max(both.volume_cc(inside), 1e-3)
    checks = []
    for name, words, mask, warn, fail in (
        ("outline", "The outline differs", differs & inside & ~deep, 0.3, 3),
        ("gas", "Gas differs", differs & deep, 0.15, 1.5),
        ("bone", "Bone and metal differ", both.dense_against_soft() & inside, 0.15, 1.5),
    ):
        volume_cc = both.volume_cc(mask)
        percent = 100 * volume_cc / body_cc
        finding = f"{words} from the CBCT's in {volume_cc:.1f} cc, {percent:.2f}% of the body."
        checks.append(graded(name, percent, warn=warn, fail=fail, finding=finding, advice=_LOOK))
    return [*checks, *_soft_tissue(both, deep)]


def _soft_tissue(both: Comparison, deep: np.ndarray) -> list[Check]:
    every = (1, 2, 2)
    cbct, sct = (block_mean(each, every) for each in (both.cbct, both.ct))
    # The blurred edges of bone and gas would pass for soft-tissue contrast.
    hard = (np.minimum(both.cbct, both.ct) > 1.15) | (np.maximum(np.abs(both.cbct - 1), np.abs(both.ct - 1)) > 0.35)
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
    for name, here, there, finding in (
        ("contrast_kept", seen, shown, "The result keeps {:.0%} of the CBCT's clear soft-tissue contrast."),
        ("contrast_real", shown, seen, "The CBCT confirms {:.0%} of the result's clear soft-tissue contrast."),
    ):
        clear = np.abs(here) > ORGAN_CONTRAST
        if np.count_nonzero(clear) * spacing_mm.prod() > LEAST_CLEAR_MM3:
            share = float(here[clear] @ there[clear] / (here[clear] @ here[clear]))
            checks.append(graded(name, share, warn=0.4, fail=0.08, finding=finding.format(share), advice=_LOOK))
    return checks


def check_values(sct: sitk.Image, ct: sitk.Image | None, body: sitk.Image) -> list[Check]:
    """Against the registered planning `ct`, which is NaN where it has no data, or else against usual tissue."""
    sparse = np.s_[:, ::3, ::3]
    inside = sitk.GetArrayViewFromImage(body)[sparse] > 0
    today, advice = sitk.GetArrayViewFromImage(sct)[sparse][inside], "Dose on it would be off; check the network."
    if ct is None:
        tissue = today[today > -600]
        median_hu = float(np.median(tissue)) if tissue.size else -1000.0
        finding = f"The median tissue value is {median_hu:.0f} HU. There is no planning CT to compare it with."
        return [
            graded(
                "soft_tissue_hu", abs(median_hu - USUAL_SOFT_HU), warn=100, fail=None, finding=finding, advice=advice
            )
        ]
    planned, checks = sitk.GetArrayViewFromImage(ct)[sparse][inside], []
    for name, words, chosen, warn, fail in (
        ("soft_tissue_hu", "Soft tissue", np.abs(planned) < SOFT_HU, 25, 80),
        ("bone_hu", "Bone", planned > BONE_HU, 120, None),
    ):
        if chosen.any():
            gap_hu = float(np.median(today[chosen] - planned[chosen]))
            finding = f"{words} differs from the planning CT's by a median of {round(gap_hu):+d} HU."
            checks.append(graded(name, abs(gap_hu), warn=warn, fail=fail, finding=finding, advice=advice))
    share = np.isfinite(planned).mean()
    finding = f"The planning CT reaches {share:.0%} of the body in the CBCT."
    return [
        *checks,
        graded(
            "guided_share",
            share,
            warn=0.9,
            fail=0,
            finding=finding,
            advice="The rest comes from the CBCT alone, and is less exact.",
        ),
    ]
