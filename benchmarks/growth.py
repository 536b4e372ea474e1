"""Time and memory of the commands at ten times the usual slices, fractions and files. All patients are generated.

python benchmarks/growth.py [slices] [fractions] [files]
"""

import shutil
import sys
import tempfile
from pathlib import Path

from common import cost_of
from course import FRACTIONS, Anatomy, TreatedPatient
from speed_inputs import SIZES, write_archive, write_generated


def report(what: str, command: str, sources: dict[int, Path], *, has_out: bool = True) -> None:
    costs = []
    for source in sources.values():
        out = source.with_name("out")
        costs.append(cost_of("-m", "cbct2ct", command, source, *["--out", out] * has_out))
        shutil.rmtree(out, ignore_errors=True)
    parts = (
        f"{count} {what}, {cost.seconds:.1f} s, {cost.peak_mb / 1000:.2f} GB"
        for count, cost in zip(sources, costs, strict=True)
    )
    print(f"{command}: {'; '.join(parts)}: {costs[1].seconds / costs[0].seconds:.1f} times as long", flush=True)


def slices(work: Path) -> None:
    """The same anatomy and pixels, with both scans' slices a tenth as thick."""
    usual = SIZES["usual"]._replace(files=0)
    thin = usual._replace(
        **{scan: (*size[:2], 10 * size[2]) for scan, size in (("cbct", usual.cbct), ("ct", usual.ct))},
        **{scan: (*mm[:2], mm[2] / 10) for scan, mm in (("cbct_mm", usual.cbct_mm), ("ct_mm", usual.ct_mm))},
    )
    exports = {}
    for size in usual, thin:
        (folder := work / str(size.cbct[2])).mkdir()
        exports[size.cbct[2]] = write_generated(size, folder)[0].parent
    for command in "convert", "dose":
        report("slices", command, exports)


def fractions(work: Path) -> None:
    patient, few = TreatedPatient(work / "whole", seed=7), 2
    assert 10 * few <= FRACTIONS
    for number in range(1, 10 * few + 1):
        patient.treat(number, Anatomy(patient))
        if number == few:
            shutil.copytree(patient.folder, work / "begun")
    report("fractions", "course", {few: work / "begun", 10 * few: patient.folder})


def files(work: Path) -> None:
    counts = SIZES["usual"].files, 10 * SIZES["usual"].files
    report("files", "inspect", {count: write_archive(work / str(count), count) for count in counts}, has_out=False)


if __name__ == "__main__":
    for word in sys.argv[1:] or ("slices", "fractions", "files"):
        with tempfile.TemporaryDirectory() as temporary:
            {"slices": slices, "fractions": fractions, "files": files}[word](Path(temporary))
