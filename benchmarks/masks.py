"""The threshold body mask against known outlines, beside SimpleITK's own tools.

Usage: CBCT2CT_DATA=FOLDER python benchmarks/masks.py [CASE ...]
"""

import sys
import tempfile
from pathlib import Path

import SimpleITK as sitk

from cbct2ct.cases.external import external_beside
from cbct2ct.core.morphology import erode
from cbct2ct.io.images import Scan, read_image
from cbct2ct.masks.body import body_mask
from cbct2ct.masks.contours import rasterise
from cbct2ct.masks.field_of_view import field_of_view
from common import data_folder, unpack_dicom
from speed_peers import threshold_mask

CASES = ("pelvis_a_planning", "pelvis_b_planning", "pelvis_a", "pelvis_b", "head_a", "abdomen")
SHIFTS_HU = (0, -300, 1000)


def dark_rim(scratch):
    """The real CBCT has no outline, but was delivered roughly aligned to its CT."""
    folder = unpack_dicom("abdomen", scratch)
    ct, cbct = (read_image(next(folder.glob(f"*{name}*"))) for name in ("PANCREAS", "CB02"))
    fov_mask, hu = map(sitk.GetArrayFromImage, (field_of_view(cbct), cbct))
    ct_body, ct_hu = (sitk.GetArrayFromImage(sitk.Resample(image, cbct)) for image in (body_mask(ct), ct))
    spacing_mm = cbct.GetSpacing()[::-1]
    rim = (fov_mask > 0) & ~erode(fov_mask > 0, 20, spacing_mm) & erode(ct_body > 0, 5, spacing_mm)
    dark = rim & (ct_hu > -200) & (hu < -500)
    print("abdomen: real CBCT, its outer 20 mm, where it is under -500 HU and the CT shows tissue 5 mm or more deep")
    for name, method in (("cbct2ct", body_mask), ("SimpleITK", threshold_mask)):
        print(f"  {name:10} keeps {sitk.GetArrayFromImage(method(cbct))[dark].mean():.1%} of {dark.sum():,} voxels")


def run_case(case, scratch):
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

    for name, method, shifts_hu in (("cbct2ct", body_mask, SHIFTS_HU), ("SimpleITK", threshold_mask, (0,))):
        for shift_hu in shifts_hu:
            body = sitk.GetArrayFromImage(method(image + shift_hu)) > 0
            dice, missed = 2 * (body & truth).sum() / (body.sum() + truth.sum()), 1 - body[truth].mean()
            print(f"  {name:10}{shift_hu:+6} HU  Dice {dice:.4f}, {missed:.2%} of the reference missed")


if __name__ == "__main__":
    for case in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as folder:
            run_case(case, Path(folder))
