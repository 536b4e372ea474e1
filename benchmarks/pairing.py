"""Body mask and rigid registration of the simulated cases, against SimpleITK's own tools in the same run.

Usage: CBCT2CT_DATA=FOLDER python benchmarks/pairing.py [CASE ...]
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from cbct2ct.io.images import read_image
from cbct2ct.masks.body import CLOSING_MM, OPENING_MM, body_mask
from cbct2ct.registration.rigid import register_rigid
from common import data_folder, unpack_dicom

CASES = ("pelvis_a", "pelvis_b", "head_a")


def peer_mask(cbct):
    """Threshold, open, keep the largest part, close, and fill each slice."""
    opening, closing = ([round(mm / step) for step in cbct.GetSpacing()[:2]] + [0] for mm in (OPENING_MM, CLOSING_MM))
    parts = sitk.ConnectedComponent(sitk.BinaryMorphologicalOpening(cbct > -500, opening))
    body = sitk.BinaryMorphologicalClosing(sitk.RelabelComponent(parts) == 1, closing)
    for index in range(body.GetDepth()):
        body[:, :, index] = sitk.BinaryFillhole(body[:, :, index])
    return body


def peer_registration(cbct, ct):
    """Mattes mutual information on three levels, from the centres of mass."""
    start = sitk.CenteredTransformInitializer(
        cbct + 1000, ct + 1000, sitk.Euler3DTransform(), sitk.CenteredTransformInitializerFilter.MOMENTS
    )
    method = sitk.ImageRegistrationMethod()
    method.SetMetricAsMattesMutualInformation(50)
    method.SetMetricSamplingStrategy(method.RANDOM)
    method.SetMetricSamplingPercentagePerLevel([0.3, 0.1, 0.02], seed=1)
    method.SetMetricUseFixedImageGradientFilter(False)
    method.SetMetricUseMovingImageGradientFilter(False)
    method.SetInterpolator(sitk.sitkLinear)
    method.SetOptimizerAsRegularStepGradientDescent(4.0, 0.02, 100, gradientMagnitudeTolerance=1e-8)
    method.SetOptimizerScalesFromPhysicalShift()
    method.SetShrinkFactorsPerLevel([8, 4, 2])
    method.SetSmoothingSigmasPerLevel([4, 2, 0])
    method.SetInitialTransform(start)
    return method.Execute(cbct, ct)


def planning_ct(data, case):
    if (data / "cases" / case / "ct.nii.gz").exists():
        return read_image(data / "cases" / case / "ct.nii.gz")
    with tempfile.TemporaryDirectory() as folder:
        return read_image(unpack_dicom(f"{case}_planning", Path(folder)))


def compare(title, ours, peer, score):
    """Print each side's score and CPU time, and the ratio of the times."""
    seconds = []
    for name, job in (("cbct2ct", ours), ("SimpleITK", peer)):
        start = time.process_time()
        result = job()
        seconds.append(time.process_time() - start)
        print(f"{title:24}{name:11}{seconds[-1]:6.2f} CPU s   {score(result)}")
    print(f"{title:24}SimpleITK takes {seconds[1] / seconds[0]:.1f} times as long", flush=True)


def run_case(data, case):
    cbct, ct = read_image(data / "cases" / case / "cbct.nii.gz"), planning_ct(data, case)
    truth = sitk.GetArrayFromImage(read_image(data / "cases" / case / "labels.nii.gz")) > 0
    bone = json.loads((data / "cases" / case / "landmarks.json").read_text())["bone"]

    def outline(mask):
        body = sitk.GetArrayFromImage(mask) > 0
        dice = 2 * (body & truth).sum() / (body.sum() + truth.sum())
        return f"Dice {dice:.4f}, {1 - body[truth].mean():.3%} of the body missed"

    def bone_error(transform):
        mapped = np.array([transform.TransformPoint(point) for point in bone["cbct"]])
        return f"bone error {np.linalg.norm(mapped - bone['ct'], axis=1).mean():.2f} mm"

    compare(f"{case} mask", lambda: body_mask(cbct), lambda: peer_mask(cbct), outline)
    compare(
        f"{case} rigid", lambda: register_rigid(cbct, ct).cbct_to_ct, lambda: peer_registration(cbct, ct), bone_error
    )


if __name__ == "__main__":
    print("Simulated CBCTs of real planning CTs")
    for name in sys.argv[1:] or CASES:
        run_case(data_folder(), name)
