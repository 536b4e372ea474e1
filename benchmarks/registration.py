"""`cbct2ct register`: its accuracy, its time beside elastix's, random starts on a real pair, and wrong pairs.

CBCT2CT_DATA=FOLDER python benchmarks/registration.py [accuracy] [starts] [wrong] [elastix[=PYTHON]]

`elastix` takes many minutes. PYTHON is an interpreter that has itk-elastix; by default this one.
"""

import json
import subprocess
import sys
import tempfile
from functools import partial
from itertools import combinations
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from cbct2ct.cases.find import find_cases
from cbct2ct.io.images import read_image
from cbct2ct.registration.alignment import align
from cbct2ct.registration.rigid import register_rigid
from common import data_folder, median_seconds, planning_ct, run_module, unpack_dicom

CASES = ("pelvis_a", "pelvis_b", "head_a")


def cbct_of(case: str) -> Path:
    return data_folder() / "cases" / case / "cbct.nii.gz"


def register(case: str, ct: Path, out: Path, *options: str) -> dict:
    return json.loads(
        run_module("cbct2ct", "register", cbct_of(case), ct, "--out", out, "--overwrite", "--json", *options)
    )


def mapped(transform: sitk.Transform, points: np.ndarray) -> np.ndarray:
    return np.array([transform.TransformPoint(point) for point in np.asarray(points).tolist()])


def accuracy(scratch: Path) -> None:
    print("| Simulated case | Kind | Bone | Soft tissue | Least Jacobian | Command |\n" + "|---" * 6 + "|")
    for case in CASES:
        landmarks = json.loads((data_folder() / "cases" / case / "landmarks.json").read_text())
        for options in (("--rigid",), ()):
            job = partial(register, case, planning_ct(case, scratch), scratch / "out", *options)
            result, seconds = job(), median_seconds(job, 1)
            transform = sitk.ReadTransform(result["transform"])
            errors = (
                np.linalg.norm(mapped(transform, at["cbct"]) - at["ct"], axis=1).mean() for at in landmarks.values()
            )
            cells = " | ".join(f"{error_mm:.2f} mm" for error_mm in errors)
            print(f"| {case} | {result['kind']} | {cells} | {result.get('least_jacobian', 1)} | {seconds:.1f} s |")


def elastix(scratch: Path, python: str = sys.executable) -> None:
    ct = planning_ct("pelvis_a", scratch)
    sitk.WriteImage(read_image(ct), scratch / "ct.mha")
    ours_s = median_seconds(partial(register, "pelvis_a", ct, scratch / "out"))
    command = [
        python,
        Path(__file__).with_name("elastix_peer.py"),
        cbct_of("pelvis_a"),
        scratch / "ct.mha",
        scratch / "peer",
    ]
    peer_s = median_seconds(partial(subprocess.run, command, check=True), 1)
    print(f"pelvis_a: cbct2ct {ours_s:.1f} s, elastix {peer_s:.0f} s, {peer_s / ours_s:.0f} times as fast")


def abdomen(scratch: Path) -> tuple[sitk.Image, sitk.Image]:
    (case,) = find_cases(unpack_dicom("abdomen", scratch), need_ct=True)
    return read_image(case.cbct), read_image(case.ct)


def starts(scratch: Path) -> None:
    """The real CBCT's header is moved by up to 400 mm and turned by up to 8 degrees, and the search has no hint."""
    (cbct, ct), rng, ends = abdomen(scratch), np.random.default_rng(0), []
    voxels = np.argwhere(sitk.GetArrayViewFromImage(cbct) > -400)[::5000, ::-1].tolist()

    def points_mm(image: sitk.Image) -> np.ndarray:
        return np.array([image.TransformIndexToPhysicalPoint(voxel) for voxel in voxels])

    for _ in range(20):
        axis, heading = (vector / np.linalg.norm(vector) for vector in rng.standard_normal((2, 3)))
        turn = np.reshape(sitk.VersorTransform(axis.tolist(), np.radians(rng.uniform(4, 8))).GetMatrix(), (3, 3))
        moved = sitk.Image(cbct)
        moved.SetDirection((turn @ np.reshape(cbct.GetDirection(), (3, 3))).ravel().tolist())
        moved.SetOrigin((cbct.GetOrigin() + heading * rng.uniform(0, 400)).tolist())
        ends.append(mapped(register_rigid(moved, ct).cbct_to_ct, points_mm(moved)))
    apart_mm = max(np.linalg.norm(one - other, axis=1).max() for one, other in combinations(ends, 2))
    shift_mm = (np.mean(ends, axis=0) - points_mm(cbct)).mean(axis=0).round(1)
    print(f"abdomen (real), 20 starts: no point ends more than {apart_mm:.2f} mm from its place in another run.")
    print(f"They end {shift_mm} mm (left, back, head) from the delivered alignment.")


def wrong(scratch: Path) -> None:
    pairs = {case: (read_image(cbct_of(case)), read_image(planning_ct(case, scratch))) for case in CASES}
    pairs["abdomen"] = abdomen(scratch)
    others = [read_image(path) for path in sorted((data_folder() / "head_neck_ct").glob("*.nii.gz"))]
    for case, (cbct, ct) in pairs.items():
        mirrored = ct[::-1]
        mirrored.CopyInformation(ct)
        strangers = others if case == "head_a" else [pairs[name][1] for name in pairs if name not in (case, "head_a")]
        for title, cts in {"its own CT": [ct], "mirrored": [mirrored], "other patients": strangers}.items():
            found = [align(cbct, each, deformable=False) for each in cts]
            best = max(each.facts["similarity"] for each in found)
            print(f"{case}, {title} ({len(cts)}): {', '.join({each.verdict for each in found})}; best fit {best:.2f}")


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (accuracy, starts, wrong, elastix)}
    with tempfile.TemporaryDirectory() as temporary:
        for word in sys.argv[1:] or ("accuracy", "starts", "wrong"):
            name, *arguments = word.split("=")
            jobs[name](Path(temporary), *arguments)
