"""Cases, from whatever the user points at."""

import csv
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from cbct2ct.io.images import Scan


@dataclass(frozen=True)
class Case:
    name: str
    cbct: Scan
    ct: Scan | None
    patient: str
    split: str | None = None
    scanner: str = "unknown"
    mask: Scan | None = None
    aligned: bool = False
    simulated: bool = False
    cbct_to_ct: tuple[tuple[float, ...], ...] | None = None
    problem: str | None = None


def find_cases(source: Path, *, need_ct: bool, ct: Path | None = None, series: Sequence[str] = ()) -> list[Case]:
    if source.suffix == ".csv":
        rows = csv.DictReader(source.read_text(encoding="utf-8-sig").splitlines())
        return [
            Case(
                r["case"],
                Scan(source.parent / r["cbct"]),
                Scan(source.parent / r["ct"]) if r.get("ct") else None,
                r.get("patient") or r["case"],
                r.get("split") or None,
                r.get("scanner") or "unknown",
                Scan(source.parent / r["mask"]) if r.get("mask") else None,
                r.get("aligned") == "yes",
                r.get("simulated") == "yes",
            )
            for r in rows
        ]
    cases = []
    for path in sorted(source.rglob("cbct.*")) or [source]:
        name = path.resolve().parent.name if path.name.startswith("cbct.") else path.name.split(".")[0]
        found = ct or (next(path.parent.glob("ct.*"), None) if source.is_dir() else None)
        cases.append(Case(name, Scan(path), Scan(found) if found else None, name))
    return cases


def find_images(source: Path) -> dict[str, Scan]:
    paths = sorted(source.glob("*.nii*")) or [source]
    return {path.name.split(".")[0]: Scan(path) for path in paths}
