"""How well a target is found in real anatomy: a ball of a pelvis CT's soft tissue is moved 8 mm, and scanned.

python benchmarks/targets.py [TRIALS]
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from cbct2ct.core.grids import Grid, as_float, like, voxels_mm
from cbct2ct.core.radiotherapy import Structure
from cbct2ct.dose.motion import Motion, follow_targets
from cbct2ct.io.images import read_image
from cbct2ct.masks.field_of_view import field_of_view
from cbct2ct.registration.alignment import align
from cbct2ct.simulation.pairs import simulate_pair
from common import planning_ct

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from structure_files import ellipse

RADIUS_MM, SHIFT_MM, FADE_MM, LENGTH_MM = 20, 8, 14, 150
SEEDS_MM = np.array([[-10, -6, 8], [11, 2, 1], [-2, 9, -10]])


def trial(whole: sitk.Image, seed: int, *, seeds: bool) -> tuple[float, bool]:
    rng, slices = np.random.default_rng(seed), round(LENGTH_MM / whole.GetSpacing()[2])
    first = int(rng.integers(whole.GetDepth() // 6, whole.GetDepth() // 2 - slices // 4))
    ct = whole[:, :, first : first + slices]
    hu, points_mm, spacing_mm = sitk.GetArrayFromImage(ct), voxels_mm(ct), np.array(ct.GetSpacing()[::-1])
    middle = len(hu) // 2
    # Where neither bone nor gas would have to move with it.
    soft = ndimage.distance_transform_edt((np.abs(hu) < 200)[:, ::3, ::3], spacing_mm * (1, 3, 3))[middle]
    near = points_mm[middle, ::3, ::3][soft > min(RADIUS_MM, 0.8 * soft.max())]
    centre_mm, shift_mm = near[rng.integers(len(near))], rng.normal(size=3)
    shift_mm *= SHIFT_MM / np.linalg.norm(shift_mm)
    for seed_mm in SEEDS_MM[: 3 * seeds]:
        hu += 3000 * np.exp(-np.square((points_mm - centre_mm - seed_mm) / (1.2, 1.2, 2.5)).sum(axis=-1))
    share = np.clip(
        (RADIUS_MM + 2 + FADE_MM - np.linalg.norm(points_mm - centre_mm - shift_mm, axis=-1)) / FADE_MM, 0, 1
    )
    ct, bend = like(hu, ct), sitk.DisplacementFieldTransform(Grid.of(ct).image(-share[..., None] * shift_mm))
    day = simulate_pair(sitk.Resample(ct, bend), seed, pixel_mm=1.2, length_mm=120, severity=0.8, field_radius_mm=220)
    fit = align(day.cbct, ct, deformable=True, fov_mask=(seen := field_of_view(day.cbct)))
    heights_mm = np.arange(1 - RADIUS_MM, RADIUS_MM, 2)
    drawn = (ellipse(centre_mm[2] + z, np.sqrt(RADIUS_MM**2 - z**2), centre=centre_mm[:2]) for z in heights_mm)
    ball, motion = Structure("CTV", 1, "CTV", None, None, tuple(drawn)), Motion(fit.rigid, fit.cbct_to_ct)
    target = follow_targets([ball], ct, motion, scan=day.cbct, hu=day.ct, seen=seen).targets[1]
    return float(np.linalg.norm(target.fit.shift_mm - shift_mm)), target.trusted


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        pelvis = as_float(read_image(planning_ct("pelvis_a", Path(scratch))))
    for has_seeds in True, False:
        found = [trial(pelvis, number, seeds=has_seeds) for number in range(int([*sys.argv, 10][1]))]
        for is_trusted in True, False:
            errors_mm = sorted(round(mm, 1) for mm, trusted in found if trusted == is_trusted)
            print(
                f"{'With' if has_seeds else 'Without'} seeds, {'trusted' if is_trusted else 'warned'}: {errors_mm} "
                "mm off"
            )
