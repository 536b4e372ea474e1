"""`gamma` and `dvh` against known answers, pymedphys and dicompyler-core; and a carried RTSTRUCT in another reader.

CBCT2CT_DATA=FOLDER python benchmarks/dose_analysis.py [gamma] [dvh] [contours]

Needs the `benchmarks` extra, and Debian's plastimatch and dicom3tools.
"""

import csv
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pydicom
import SimpleITK as sitk

from cbct2ct.dose.inputs import read_dose
from cbct2ct.io.dicom.structures import read_structure_set
from cbct2ct.io.rt_files import files_at
from cbct2ct.masks.contours import rasterise
from cbct2ct.workflows import doses
from cbct2ct.workflows.gamma import gamma as gamma_of_files
from common import run_module, unpack_dicom
from speed_peers import dicompyler

FIGURES = ("volume_cc", "dmean_gy", "d95_gy", "d5_gy")


def peer_pass_percent(reference: sitk.Image, evaluated: sitk.Image, percent: float, mm: float, **options) -> float:
    import pymedphys

    arguments = []
    for image in (reference, evaluated):
        axes = zip(image.GetOrigin(), image.GetSpacing(), image.GetSize(), strict=True)
        arguments += [tuple(at + step * np.arange(n) for at, step, n in axes if n > 1)[::-1]]
        arguments += [sitk.GetArrayFromImage(image).squeeze().astype(float)]
    values = pymedphys.gamma(*arguments, percent, mm, **options)
    return 100 * float(np.mean(values[~np.isnan(values)] <= 1))


def gamma(scratch: Path) -> None:
    folder, options = unpack_dicom("rt", scratch) / "gamma", {"lower_percent_dose_cutoff": 20, "max_gamma": 1.1}
    for name in ("H&N_VMAT", "ProstateIMRT"):
        paths = [folder / f"{name}_{role}_1mmPx.dcm" for role in ("Reference", "Evaluated")]
        (ours,) = gamma_of_files(*paths, criteria="1/1", local=True, cutoff_percent=20)
        peer = partial(peer_pass_percent, *(read_dose(path).image for path in paths), 1, 1, local_gamma=True, **options)
        rates = ", ".join(f"{peer(interp_fraction=steps):.2f}% at {steps} steps" for steps in (10, 40, 160))
        print(f"{name}, local 1%/1 mm: {ours.pass_percent:.2f}% of {ours.points} points; pymedphys {rates}")


def dvh(scratch: Path) -> None:
    folder, errors = unpack_dicom("rt", scratch), {"cbct2ct": [], "dicompyler-core": []}
    rows = list(csv.DictReader((folder / "dvh" / "expected.csv").read_text().splitlines()))
    for row in rows:
        structures, dose = folder / "dvh" / row["structure"], folder / "dvh" / row["dose"]
        ((_, ours),) = doses.dvh(dose, structures)
        number = read_structure_set(*files_at(structures, "RTSTRUCT")).structures[0].number
        peer = dicompyler().get_dvh(str(structures), str(dose), number)
        expected = np.array([row[key] for key in FIGURES], float)
        errors["cbct2ct"].append([ours.figures(FIGURES[1:])[key] for key in FIGURES] / expected - 1)
        errors["dicompyler-core"].append([peer.volume, peer.mean, peer.D95.value, peer.D5.value] / expected - 1)
    thin = ["_10_" in row["structure"] for row in rows]
    for name, found in errors.items():
        found = np.abs(found)
        print(f"{name}: {(found <= 0.03).mean():.1%} within 3%; for 1 mm slices at most {found[thin].max():.1%}")

    breast = folder / "breast"
    names = {one.ROINumber: one.ROIName for one in pydicom.dcmread(breast / "rtss.dcm").StructureSetROISequence}
    ours = dict(doses.dvh(breast, breast))
    for stored in pydicom.dcmread(breast / "rtdose.dcm").DVHSequence:
        widths_gy, above_cc = np.array(stored.DVHData, float).reshape(-1, 2).T
        name, in_bin_cc = names[stored.DVHReferencedROISequence[0].ReferencedROINumber], -np.diff(above_cc, append=0)
        mean_gy = np.average(widths_gy.cumsum() - widths_gy / 2, weights=in_bin_cc)
        if above_cc[0] > 10:
            print(f"{name}: Dmean {ours[name].mean_gy:.3f} Gy, the planning system's {mean_gy:.3f}")


def contours(scratch: Path) -> None:
    run_module("cbct2ct", "convert", unpack_dicom("abdomen", scratch), "--out", scratch / "out")
    (path,) = scratch.glob("out/*/rtstruct.dcm")
    sct = path.with_name("sct.nii.gz")
    reader = ["plastimatch", "convert", "--input", path, "--fixed", sct, "--xor-contours", "--prefix-format", "mha"]
    subprocess.run([*reader, "--output-prefix", scratch / "masks"], check=True, capture_output=True)
    for structure in read_structure_set(*files_at(path, "RTSTRUCT")).structures:
        theirs = sitk.ReadImage(scratch / "masks" / f"{structure.name}.mha")
        ours, theirs = (sitk.GetArrayFromImage(one) > 0 for one in (rasterise(structure.contours_mm, theirs), theirs))
        print(f"{structure.name}: Dice {2 * (ours & theirs).sum() / (ours.sum() + theirs.sum()):.4f} with plastimatch")
    print("dciodvfy errors:", subprocess.run(["dciodvfy", path], capture_output=True).stderr.count(b"Error"))


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (gamma, dvh, contours)}
    with tempfile.TemporaryDirectory() as temporary:
        for word in sys.argv[1:] or jobs:
            jobs[word](Path(temporary))
