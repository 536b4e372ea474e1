"""The threshold body mask against known outlines, and against SimpleITK's own tools in the same run.

Usage: CBCT2CT_DATA=FOLDER python benchmarks/masks.py [CASE ...]
"""

import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path

import SimpleITK as sitk

from cbct2ct.io.external import external_beside
from cbct2ct.io.images import Scan, read_image
from cbct2ct.masks.body import CLOSING_MM, OPENING_MM, body_mask
from cbct2ct.masks.contours import rasterise
from cbct2ct.masks.field_of_view import field_of_view
from cbct2ct.masks.morphology import erode
from common import data_folder, run_module, unpack_dicom

CASES = ("pelvis_a_planning", "pelvis_b_planning", "pelvis_a", "pelvis_b", "head_a", "abdomen")
SHIFTS_HU = (0, -300, 1000)


def peer_mask(image):
    """Threshold, open, keep the largest part, close, and fill each slice."""
    opening, closing = ([round(mm / step) for step in image.GetSpacing()[:2]] + [0] for mm in (OPENING_MM, CLOSING_MM))
    parts = sitk.ConnectedComponent(sitk.BinaryMorphologicalOpening(image > -500, opening))
    body = sitk.BinaryMorphologicalClosing(sitk.RelabelComponent(parts) == 1, closing)
    for index in range(body.GetDepth()):
        body[:, :, index] = sitk.BinaryFillhole(body[:, :, index])
    return body


def command_seconds(*arguments):
    """The median wall and CPU time of a whole command."""
    runs = []
    for _ in range(3):
        start = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        run_module(*arguments)
        runs.append((time.perf_counter() - start[0], sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start[1]))
    return [statistics.median(column) for column in zip(*runs, strict=True)]


def dark_rim(scratch):
    """The real CBCT has no outline, but was delivered roughly aligned to its CT."""
    folder = unpack_dicom("abdomen", scratch)
    ct, cbct = (read_image(next(folder.glob(f"*{name}*"))) for name in ("PANCREAS", "CB02"))
    field, hu = map(sitk.GetArrayFromImage, (field_of_view(cbct), cbct))
    ct_body, ct_hu = (sitk.GetArrayFromImage(sitk.Resample(image, cbct)) for image in (body_mask(ct), ct))
    spacing_mm = cbct.GetSpacing()[::-1]
    rim = (field > 0) & ~erode(field > 0, 20, spacing_mm) & erode(ct_body > 0, 5, spacing_mm)
    dark = rim & (ct_hu > -200) & (hu < -500)
    print("abdomen: real CBCT, its outer 20 mm, where it is under -500 HU and the CT shows tissue 5 mm or more deep")
    for name, method in (("cbct2ct", body_mask), ("SimpleITK", peer_mask)):
        print(f"  {name:10} keeps {sitk.GetArrayFromImage(method(cbct))[dark].mean():.1%} of {dark.sum():,} voxels")


def run_case(case, scratch, start_up):
    if case == "abdomen":
        return dark_rim(scratch)
    if case.endswith("_planning"):
        print(f"{case}: real CT, against its External")
        path = unpack_dicom(case, scratch)
        image = read_image(path)
        reference = rasterise(external_beside(Scan(path)).structure.contours_mm, image)
    else:
        print(f"{case}: simulated CBCT, against its labels")
        path = data_folder() / "cases" / case / "cbct.nii.gz"
        image, reference = read_image(path), read_image(path.with_name("labels.nii.gz"))
    truth = sitk.GetArrayFromImage(reference) > 0

    seconds = {}
    for name, method, shifts_hu in (("cbct2ct", body_mask, SHIFTS_HU), ("SimpleITK", peer_mask, (0,))):
        for shift_hu in shifts_hu:
            shifted, start = image + shift_hu, time.process_time()
            mask = method(shifted)
            seconds[name, shift_hu] = time.process_time() - start
            body = sitk.GetArrayFromImage(mask) > 0
            dice = 2 * (body & truth).sum() / (body.sum() + truth.sum())
            print(
                f"  {name:10}{shift_hu:+6} HU  Dice {dice:.4f}, {1 - body[truth].mean():.2%} of the reference missed, "
                f"{seconds[name, shift_hu]:.2f} CPU s"
            )
    print(f"  SimpleITK takes {seconds['SimpleITK', 0] / seconds['cbct2ct', 0]:.1f} times the CPU time")
    wall, cpu = command_seconds("cbct2ct", "mask", path, "--out", scratch / "body.nii.gz", "--overwrite")
    print(f"  cbct2ct mask, beyond start-up: {wall - start_up[0]:.2f} s, {cpu - start_up[1]:.2f} CPU s", flush=True)


if __name__ == "__main__":
    # Start-up is Python and the imports that the command needs.
    start_up = command_seconds("timeit", "-n1", "-r1", "import cbct2ct.cli.app, cbct2ct.workflows.mask")
    print(f"Start-up: {start_up[0]:.2f} s, {start_up[1]:.2f} CPU s")
    for case in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as folder:
            run_case(case, Path(folder), start_up)
