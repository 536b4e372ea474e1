"""Fine-tune `ct_guided` on pairs from a generated scanner that is unlike those it knows, and score other patients.

CBCT2CT_DATA=FOLDER python benchmarks/guided_finetune.py OUT [STEPS]

As in a clinic, training gets no truth: only each day's CBCT, and a planning CT whose anatomy differs from the day's.
"""

import sys
from pathlib import Path

import numpy as np
import SimpleITK as sitk

import cbct2ct
from cbct2ct.core.units import FROM_CBCT
from cbct2ct.io.images import read_image, write_image
from cbct2ct.io.manifest import write_csv
from cbct2ct.simulation.pairs import simulate_pair
from cbct2ct.simulation.scanner import Scanner
from common import planning_ct, training_cts
from guided import Day, before_the_scan, with_balls

# Its rings, lag, blur and bone contrast all lie well outside what `Scanner.draw` gives.
UNLIKE = Scanner(
    field_radius_mm=215,
    orbit="half fan",
    rings=0.012,
    lag=0.04,
    blur_mm=1.8,
    bone_contrast=0.6,
    scatter=0.05,
    noise_hu=25,
)
TRAINING = ("pelvis_female_01", "pelvis_female_02", "abdomen_04", "thorax_04", "thorax_15", "breast_01")
VALIDATION, TESTS = "thorax_09", ("pelvis_a", "abdomen_a", "thorax_a")


def write_pairs(out: Path) -> Path:
    """Each day has moved tissue, new gas, and three new masses, which a network that copies would learn to erase."""
    cts, rows = training_cts(out), []
    for seed, name in enumerate((*TRAINING, VALIDATION)):
        ct, rng = read_image(cts[name]), np.random.default_rng(seed)
        soft = rng.permutation(np.argwhere(np.abs(sitk.GetArrayViewFromImage(ct)[:, ::4, ::4]) < 100))[:3] * (1, 4, 4)
        today = with_balls(ct, [ct.TransformIndexToPhysicalPoint(at[::-1]) for at in soft.tolist()], 80)
        write_image(simulate_pair(today, seed, motion_mm=3, scanner=UNLIKE).cbct, out / f"{name}_cbct.nii")
        row = {"case": name, "cbct": f"{name}_cbct.nii", "ct": str(cts[name]), "simulated": "yes"}
        rows.append(row | {"split": "val" if name == VALIDATION else "train"})
    write_csv(out / "pairs.csv", rows)
    return out / "pairs.csv"


def main(out: Path, steps: int = 400) -> None:
    out.mkdir(parents=True, exist_ok=True)
    cbct2ct.prepare(write_pairs(out), bundle="ct_guided", out=out / "prepared", overlays=["pairs"]).raise_failures()
    settings = {"initial_run": "ct_guided", "stage_epochs": [1], "epoch_steps": steps}
    cbct2ct.train(
        "ct_guided", data=out / "prepared", out=out / "run", overlays=["pairs", "finetune"], overrides=settings
    )
    for seed, name in enumerate(TESTS, start=100):
        ct = read_image(planning_ct(name, out))
        pair = simulate_pair(ct, seed, length_mm=120, motion_mm=3, scanner=UNLIKE)
        before, after = (Day(pair.cbct, ct, bundle) for bundle in ("ct_guided", out / "run"))
        truth = sitk.GetArrayFromImage(pair.ct)
        body = (before.on_cbct(before.result.source) == FROM_CBCT) & (before.plain > -950) & (truth > -950)
        errors = " to ".join(f"{np.abs(day.plain - truth)[body].mean():.1f}" for day in (before, after))
        print(f"{name}'s patient (simulated): MAE from {errors} HU", flush=True)
        print(f"  with the shipped weights, {before_the_scan(ct, 'ct_guided', seed, UNLIKE)}")
        print(f"  {before_the_scan(ct, out / 'run', seed, UNLIKE)}\n  {after.in_ct_alone()}", flush=True)


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    main(Path(sys.argv[1]).resolve(), *map(int, sys.argv[2:]))
