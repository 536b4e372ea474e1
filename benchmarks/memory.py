"""Peak memory of training on 20 and 200 cases, and of converting and preparing 10 and 100. Linux only.

python benchmarks/memory.py
"""

import json
import shutil
import tempfile
from pathlib import Path

from cbct2ct.io.manifest import write_csv
from common import peak_mb, run_module


def report(job: str, peaks: dict[int, float]) -> None:
    (few, few_mb), (many, many_mb) = peaks.items()
    print(
        f"{job}: {few_mb:.0f} MB for {few} cases, {many_mb:.0f} MB for {many}: {many_mb / few_mb:.2f} times", flush=True
    )


def main(scratch: Path) -> None:
    run_module(
        "cbct2ct", "simulate", "--phantom", "pelvis", "--patients", 5, "--length-mm", 24, "--out", scratch / "in"
    )
    pairs = sorted((scratch / "in").glob("*/"))

    def manifest(count: int) -> Path:
        scans = [{role: str(pairs[n % len(pairs)] / f"{role}.nii.gz") for role in ("cbct", "ct")} for n in range(count)]
        rows = [
            {"case": f"c{n}", **scan, "aligned": "yes", "simulated": "yes", "split": "train"}
            for n, scan in enumerate(scans)
        ]
        write_csv(scratch / f"{count}.csv", rows)
        return scratch / f"{count}.csv"

    name, data = "cervical_pelvis", scratch / "prepared100"
    report(
        "prepare",
        {n: peak_mb("prepare", manifest(n), "--bundle", name, "--out", scratch / f"prepared{n}") for n in (10, 100)},
    )

    datalist, peaks = json.loads((data / "datalist.json").read_text()), {}
    for entry in list(datalist["training"]):
        shutil.copytree(data / entry["case"], data / f"again_{entry['case']}")
        datalist["training"].append(entry | {key: f"again_{entry[key]}" for key in ("image", "label", "body", "valid")})
    for count in (20, 200):
        cases = datalist["training"][:count]
        split = {"training": cases[count // 10 :], "validation": cases[: count // 10]}
        (data / "datalist.json").write_text(json.dumps(datalist | split))
        # 400 samples, from as many different cases as chance gives, and then every validation volume.
        schedule = ["--stage_epochs", "[1]", "--stage_shrink", "[1]", "--epoch_steps", 100]
        peaks[count] = peak_mb(
            "train", name, "--data", data, "--out", scratch / f"run{count}", "--preset", "compact", *schedule
        )
    report("train", peaks)
    report(
        "convert",
        {
            n: peak_mb("convert", manifest(n), "--bundle", scratch / "run20", "--out", scratch / f"out{n}")
            for n in (10, 100)
        },
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
