"""Scoring trained runs on the test cases of a prepared cohort."""

from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from cbct2ct.errors import InputError
from cbct2ct.io.bundle import TRAINING_RECORD, read_config
from cbct2ct.io.datalist import read_datalist, scan_hashes
from cbct2ct.io.manifest import write_manifest
from cbct2ct.io.outcomes import raise_failures
from cbct2ct.io.records import read_json
from cbct2ct.workflows.convert import convert


def read_test_cases(data: Path) -> list[Mapping[str, Any]]:
    cases = read_datalist(data)["testing"]
    if not cases:
        raise InputError(
            f"{data} has no test case. Prepare four patients or more, or mark some `test` in the manifest."
        )
    return cases


def convert_test_cases(run: Path, *, data: Path, out: Path) -> Path:
    """Convert the test CBCTs of `data` into `out`, as a user would, ready for `evaluate`."""
    cases = read_test_cases(data)
    if (run / TRAINING_RECORD).is_file():
        seen = set(read_json(run / TRAINING_RECORD)["seen_scans"])
        if any(scan_hashes(case) & seen for case in cases):
            raise InputError(
                f"The run {run.name} has trained or validated on test cases of {data}. "
                "Use the split that it was trained with."
            )
    rows = [
        {"case": case["case"], "cbct": str(case["reference_cbct"]), "simulated": "yes" if case["simulated"] else "no"}
        for case in cases
    ]
    if read_config(run, "inference")["mask_method"] in ("file", "external"):  # These cannot be found from the image.
        rows = [row | {"mask": str(case["reference_mask"])} for row, case in zip(rows, cases, strict=True)]
    with TemporaryDirectory() as scratch:
        write_manifest(Path(scratch, "test.csv"), rows)
        outcomes = convert(Path(scratch, "test.csv"), bundle=run, out=out)
    if any(outcome.error for outcome in outcomes):  # A poor verdict is no reason not to score a case.
        raise_failures(outcomes)
    return out
