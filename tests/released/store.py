"""Stores what the installed release writes, from generated patients: `python tests/released/store.py SCRATCH`.

Run it once for a release whose formats differ from the last one's. A stored zip is never written again.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import SimpleITK as sitk

sys.path.insert(0, str(Path(__file__).parents[1]))

import rt_files
from cbct2ct import __version__
from cbct2ct.simulation.pairs import simulate_pair
from cbct2ct.simulation.phantoms import generate_patient
from clinic_export import Export
from small_jobs import COARSE, TINY, as_options, lopsided

STEPS = TINY | {"epoch_steps": 12}
GUIDED = {"pixel_mm": 6.0, "patch_size": 16, "network_def::widths": [4, 8], "stage_epochs": [1], "epoch_steps": 4}


def command(line, **settings):
    return [sys.executable, "-m", "cbct2ct", *line.split(), *as_options(settings)]


def run(line, **settings):
    return subprocess.run(command(line, **settings), check=True, stdout=subprocess.PIPE, text=True).stdout


def write(image, name):
    Path(name).parent.mkdir(exist_ok=True)
    sitk.WriteImage(sitk.Cast(sitk.Round(image), sitk.sitkInt16), name)


def store_training():
    rows = ["case,cbct,ct,split,aligned,simulated"]
    for seed, split in enumerate(("train", "val", "test")):
        ct = generate_patient("pelvis", seed, spacing_mm=(6, 6, 4), length_mm=60)
        pair = simulate_pair(ct, seed, pixel_mm=6.0, length_mm=14, severity=0.8, field_radius_mm=220)
        write(pair.cbct + 1000 * (split == "val"), f"pairs/{split}_cbct.nii.gz")  # The offset gives a note.
        write(pair.ct, f"pairs/{split}_ct.nii.gz")
        rows.append(f"{split},{split}_cbct.nii.gz,{split}_ct.nii.gz,{split},yes,yes")
    Path("pairs/manifest.csv").write_text("\n".join(rows))
    run("prepare pairs --bundle cervical_pelvis --out prepared", **COARSE)
    run("train cervical_pelvis --data prepared --preset compact --out run", **STEPS)
    stopped = subprocess.Popen(command("train cervical_pelvis --data prepared --preset compact --out stopped", **STEPS))
    while not Path("stopped/models/model.pt").exists():
        time.sleep(0.001)
    stopped.kill()
    assert not json.loads(Path("stopped/training.json").read_text())["finished"]
    run("export run --out zoo")
    run("convert pairs --bundle run --out converted")
    run("evaluate converted prepared --out evaluation")
    run("prepare pairs --bundle ct_guided --out guided_prepared", pixel_mm=6.0)
    run("train ct_guided --data guided_prepared --out guided_run", **GUIDED)
    run("export guided_run --out zoo")


def store_conversions():
    ct = lopsided(generate_patient("pelvis", 5, spacing_mm=(4, 4, 4), length_mm=80))
    write(ct, "phantom/ct.nii.gz")
    day = simulate_pair(ct, 12, pixel_mm=3.0, length_mm=30, severity=0.6, field_radius_mm=150, motion_mm=3)
    write(day.cbct, "phantom/cbct.nii.gz")
    run("convert phantom --out shipped")
    run("convert phantom --bundle zoo/ct_guided --out guided")
    rt_files.saved(Export(Path("export")).registration(), Path("export/rt/reg"))
    run("dose export --out dose --extend_mm 0")
    run("compare-dose export/rt/rd export/rt/rd export/rt/rs --out dose_comparison")


if __name__ == "__main__":
    target = Path(__file__).resolve().with_name(__version__)
    os.chdir(sys.argv[1])
    store_training()
    store_conversions()
    for name in ("cervical_pelvis", "ct_guided", "head_neck"):
        shutil.copytree(Path(run(f"bundles {name}").strip(), "configs"), f"stock/{name}/configs")
    # No release reads these again, and they are large.
    for path in [Path("export"), *Path().glob("*/tensorboard"), *Path().glob("dose/*/dicom")]:
        shutil.rmtree(path)
    for pattern in ("*.html", ".partial-*", "dose/*/s*.nii.gz", "dose/*/*.dcm"):
        for path in list(Path().rglob(pattern)):
            path.write_bytes(b"")
    shutil.make_archive(str(target), "zip")
