"""Train the `ct_guided` weights: first without pelvis_a's patient, and then on with it.

CBCT2CT_DATA=FOLDER python benchmarks/guided_weights.py OUT

OUT/left_out gives the published pelvis figure. OUT/shipped/models/model.pt is the file that the bundle ships.
"""

import sys
from pathlib import Path

from cbct2ct.io.images import write_image
from cbct2ct.io.manifest import write_csv
from cbct2ct.simulation.phantoms import SITES, generate_patient
from common import data_folder, run_module, unpack_dicom

LEFT_OUT = "pelvis_a_planning"
PHANTOMS, VALIDATION_HEADS = 2, 2
FIRST_EPOCHS, SECOND_EPOCHS = 22, 25


def prepare(out: Path) -> None:
    heads = sorted((data_folder() / "head_neck_ct").glob("*.nii.gz"))
    cts = {path.name.split(".")[0]: path for path in heads}
    cts |= {name: unpack_dicom(name, out) for name in (LEFT_OUT, "pelvis_b_planning")}
    for site in SITES:
        for seed in range(1000, 1000 + PHANTOMS):
            cts[f"{site}_{seed}"] = out / f"{site}_{seed}.nii.gz"
            write_image(generate_patient(site, seed, length_mm=150), cts[f"{site}_{seed}"])
    rows = [
        {"case": name, "ct": str(path), "split": "val" if path in heads[:VALIDATION_HEADS] else "train"}
        for name, path in cts.items()
    ]
    for name, chosen in ("left_out", [row for row in rows if row["case"] != LEFT_OUT]), ("shipped", rows):
        write_csv(out / f"{name}.csv", chosen)
        run_module("cbct2ct", "prepare", out / f"{name}.csv", "--bundle", "ct_guided", "--out", out / f"{name}_data")


def train(out: Path, name: str, epochs: int, *options: object) -> None:
    places = "--data", out / f"{name}_data", "--out", out / name
    run_module("cbct2ct", "train", "ct_guided", *places, "--stage_epochs", [epochs], "--workers", 1, *options)


def main(out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    prepare(out)
    train(out, "left_out", FIRST_EPOCHS)
    further = "--overlay", "finetune", "--initial_run", out / "left_out", "--seed", 1, "--val_interval", SECOND_EPOCHS
    train(out, "shipped", SECOND_EPOCHS, *further)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]).resolve())
