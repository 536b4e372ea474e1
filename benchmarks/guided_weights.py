"""Prepare the CTs that the shipped `ct_guided` weights were trained and validated on.

CBCT2CT_DATA=FOLDER python benchmarks/guided_weights.py OUT

The patients of pelvis_a, abdomen_a, thorax_a, head_a and the real abdomen are left out, since they are scored.
"""

import sys
from pathlib import Path

from cbct2ct.io.manifest import write_csv
from common import data_folder, run_module, training_cts, unpack_dicom

VALIDATION = ("abdomen_07_contrast", "thorax_09", "pt_105")


def main(out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    cts = training_cts(out) | {
        path.name.split(".")[0]: path for path in sorted(data_folder().glob("head_neck_ct/*.gz"))
    }
    cts["pelvis_b"] = unpack_dicom("pelvis_b_planning", out)
    rows = [
        {"case": name, "ct": str(ct), "split": "val" if name in VALIDATION else "train"} for name, ct in cts.items()
    ]
    write_csv(out / "cts.csv", rows)
    run_module("cbct2ct", "prepare", out / "cts.csv", "--bundle", "ct_guided", "--out", out / "prepared")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]).resolve())
