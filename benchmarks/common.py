"""What the benchmarks share. CBCT2CT_DATA names the folder of public scans; docs/results.md describes it."""

import os
import statistics
import subprocess
import sys
import tarfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple


def data_folder() -> Path:
    if "CBCT2CT_DATA" not in os.environ:
        sys.exit("Set CBCT2CT_DATA to the folder of public scans.")
    return Path(os.environ["CBCT2CT_DATA"]).resolve()


def unpack_dicom(name: str, scratch: Path) -> Path:
    with tarfile.open(data_folder() / "dicom" / f"{name}.tar.xz") as archive:
        archive.extractall(scratch, filter="data")
    return scratch / name


def training_cts(scratch: Path) -> dict[str, Path]:
    with tarfile.open(data_folder() / "training_ct.tar.bz2") as archive:
        archive.extractall(scratch / "cts", filter="data")
    return {path.stem: path for path in sorted((scratch / "cts").rglob("*.nii"))}


def planning_ct(case: str, scratch: Path) -> Path:
    own = data_folder() / "cases" / case / "ct.nii.gz"
    return own if own.exists() else unpack_dicom(f"{case}_planning", scratch)


def median_seconds(job: Callable[[], object], repeats: int = 3) -> float:
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        job()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def run_module(*arguments: object) -> str:
    """Run `python -m ...`, and give its standard output."""
    result = subprocess.run([sys.executable, "-m", *map(str, arguments)], capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    return result.stdout


class Cost(NamedTuple):
    seconds: float
    peak_mb: float
    output: str


def cost_of(*arguments: object, folder: Path | None = None) -> Cost:
    """Of `python ...`, on Linux. A small process starts it, since a child inherits its parent's peak memory."""
    starter = (
        "import resource, subprocess, sys, time; start = time.perf_counter(); "
        "status = subprocess.run(sys.argv[1:]).returncode; "
        "print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss); sys.exit(status)"
    )
    command = [sys.executable, "-c", starter, sys.executable, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, cwd=folder)
    if result.returncode:
        sys.exit(f"{arguments}\n{result.stderr}")
    output, _, figures = result.stdout.rstrip().rpartition("\n")
    seconds, peak_kb = map(float, figures.split())
    return Cost(seconds, peak_kb * 1024 / 1e6, output)


def peak_mb(*arguments: object) -> float:
    return cost_of("-m", "cbct2ct", *arguments).peak_mb


def body_mae_hu(case: Path, image: Path) -> float:
    """Against the case's known answer."""
    import numpy as np  # Here, since speed.py starts its peers through this module.
    import SimpleITK as sitk

    found, truth, labels = (
        sitk.GetArrayFromImage(sitk.ReadImage(path, sitk.sitkFloat32))
        for path in (image, case / "truth.nii.gz", case / "labels.nii.gz")
    )
    return float(np.abs(found - truth)[labels > 0].mean())
