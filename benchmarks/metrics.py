"""SSIM and MS-SSIM of the simulated case `pelvis_a`, against scikit-image's SSIM in the same run.

Usage: CBCT2CT_DATA=FOLDER python benchmarks/metrics.py
"""

import time

import numpy as np
import SimpleITK as sitk
from skimage.metrics import structural_similarity

from cbct2ct.metrics.conventions import CONVENTIONS
from cbct2ct.metrics.similarity import ms_ssim_3d, ssim_3d
from common import data_folder

FLOOR_HU, CEILING_HU = -1024, 3071
PEAK = CEILING_HU - FLOOR_HU
REPEATS = 3


def best_of(job):
    seconds = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        value = job()
        seconds.append(time.perf_counter() - start)
    return value, min(seconds)


def main():
    case = data_folder() / "cases" / "pelvis_a"
    cbct, ct, labels = (
        sitk.GetArrayFromImage(sitk.ReadImage(case / f"{name}.nii.gz", sitk.sitkFloat32))
        for name in ("cbct", "truth", "labels")
    )
    mask = labels > 0
    # Both sides get float32, which is scikit-image's faster path.
    first, second = ((np.clip(volume, FLOOR_HU, CEILING_HU) - FLOOR_HU) * mask for volume in (cbct, ct))
    inner = (slice(3, -3),) * 3

    def peer():
        return structural_similarity(first, second, data_range=PEAK, full=True)[1][inner][mask[inner]].mean(dtype=float)

    jobs = {
        "scikit-image SSIM": peer,
        "SSIM": lambda: ssim_3d(first, second, mask, data_range=PEAK),
        "MS-SSIM": lambda: ms_ssim_3d(first, second, mask, data_range=PEAK),
        "All six metrics (value: MAE)": lambda: CONVENTIONS["synthrad2025"].score(cbct, ct, mask).mae_hu,
    }
    results = {name: best_of(job) for name, job in jobs.items()}
    peer_value, peer_seconds = results["scikit-image SSIM"]
    np.testing.assert_allclose(results["SSIM"][0], peer_value, rtol=1e-4)
    print(f"{'x'.join(map(str, ct.shape[::-1]))} voxels, best of {REPEATS}\n")
    print("| Job | Value | Seconds | Speed against scikit-image's SSIM |\n|---|---|---|---|")
    for name, (value, seconds) in results.items():
        print(f"| {name} | {value:.6f} | {seconds:.2f} | {peer_seconds / seconds:.1f}x |")


if __name__ == "__main__":
    main()
