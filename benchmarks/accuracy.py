"""Train `compact` without the scored patient, and score it on a simulated case with a known answer.

CBCT2CT_DATA=FOLDER python benchmarks/accuracy.py pelvis|head OUT [MINUTES]
"""

import csv
import sys
from pathlib import Path

from cbct2ct.io.manifest import write_csv
from common import body_mae_hu, data_folder, run_module, unpack_dicom


def simulated_rows(cts: Path, out: Path, pairs: int) -> list[dict[str, str]]:
    run_module("cbct2ct", "simulate", cts, "--out", out / "simulated", "--pairs", pairs)
    rows = csv.DictReader((out / "simulated" / "manifest.csv").read_text(encoding="utf-8-sig").splitlines())
    return [row | {role: f"simulated/{row[role]}" for role in ("cbct", "ct")} for row in rows]


def main(site: str, out: Path, minutes: str = "10") -> None:
    cases = data_folder() / "cases"
    if site == "pelvis":
        bundle, case, ct = "cervical_pelvis", cases / "pelvis_a", unpack_dicom("pelvis_b_planning", out)
        rows = simulated_rows(ct, out, 12)
        own = {"case": "pelvis_b", "cbct": str(cases / "pelvis_b" / "cbct.nii.gz"), "ct": str(ct), "aligned": "no"}
        rows.append(rows[0] | own)
    else:
        bundle, case = "head_neck", cases / "head_a"
        rows = simulated_rows(data_folder() / "head_neck_ct", out, 2)
    write_csv(out / "pairs.csv", [row | {"split": "train"} for row in rows])
    run_module("cbct2ct", "prepare", out / "pairs.csv", "--bundle", bundle, "--out", out / "prepared")
    run_module(
        "cbct2ct",
        "train",
        bundle,
        "--data",
        out / "prepared",
        "--out",
        out / "run",
        "--preset",
        "compact",
        "--minutes",
        minutes,
        "--amp_on_cpu",
        "true",
    )
    run_module("cbct2ct", "convert", case / "cbct.nii.gz", "--bundle", out / "run", "--out", out / "converted")
    before, after = (
        body_mae_hu(case, path) for path in (case / "cbct.nii.gz", out / "converted" / case.name / "sct.nii.gz")
    )
    print(f"{case.name} (simulated), body MAE: {before:.1f} HU before, {after:.1f} HU after")


if __name__ == "__main__":
    if len(sys.argv) < 3 or sys.argv[1] not in ("pelvis", "head"):
        sys.exit(__doc__)
    main(sys.argv[1], Path(sys.argv[2]).resolve(), *sys.argv[3:])
