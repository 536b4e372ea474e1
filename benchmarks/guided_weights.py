"""Train the `ct_guided` weights: first without pelvis_a's patient, and then on with it.

CBCT2CT_DATA=FOLDER python benchmarks/guided_weights.py OUT [FIRST_MINUTES SECOND_MINUTES]

OUT/left_out gives the published pelvis figure. OUT/shipped/models/model.pt is the file that the bundle ships.
"""

import sys
from pathlib import Path

from cbct2ct.io.images import write_image
from cbct2ct.io.manifest import write_manifest
from cbct2ct.simulation.phantoms import SITES, generate_patient
from common import data_folder, run_module, unpack_dicom

LEFT_OUT = "pelvis_a_planning"
PHANTOMS, VALIDATION_HEADS = 2, 2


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
        write_manifest(out / f"{name}.csv", chosen)
        run_module("cbct2ct", "prepare", out / f"{name}.csv", "--bundle", "ct_guided", "--out", out / f"{name}_data")


def train(out: Path, name: str, minutes: str, *options: object) -> None:
    data = out / f"{name}_data"
    run_module("cbct2ct", "train", "ct_guided", "--data", data, "--out", out / name, "--minutes", minutes, *options)


def main(out: Path, first_minutes: str = "30", second_minutes: str = "30") -> None:
    prepare(out)
    train(out, "left_out", first_minutes)
    train(out, "shipped", second_minutes, "--overlay", "finetune", "--initial_run", out / "left_out", "--seed", 1)


if __name__ == "__main__":
    if len(sys.argv) not in (2, 4):
        sys.exit(__doc__)
    main(Path(sys.argv[1]).resolve(), *sys.argv[2:])
