"""What is known of a DICOM series without its pixels."""

import datetime
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

from cbct2ct.images import Grid
from cbct2ct.io.files import File

XVI_RAW = "Elekta XVI raw data"


class Kind(StrEnum):
    """The kinds of CT-like volume. Any other series has a plain description as its kind."""

    CBCT = "CBCT"
    CT = "planning CT"
    UNKNOWN = "CT or CBCT"
    SYNTHETIC = "synthetic CT"


@dataclass(frozen=True, kw_only=True)
class Series:
    id: str  # A short digest, which --series takes.
    uid: str
    kind: str
    path: Path  # The folder or zip that holds it.
    files: tuple[File, ...] = field(repr=False)
    patient: str  # A digest; empty if the files name nobody.
    patient_id: str = field(repr=False)
    patient_name: str = field(repr=False)
    birth_date: str = field(repr=False)
    study_uid: str
    frame_uid: str | None
    scanner: str
    description: str = field(repr=False)
    date: datetime.date | None
    time: str
    position: str
    single_slice: bool
    grid: Grid | None = None
    fault: str | None = None
    oversized: bool = False  # That is its fault.
    unevenness: str | None = None  # Gaps or tilt, which `resample` mends.
    resample: bool = False

    @property
    def is_volume(self) -> bool:
        return isinstance(self.kind, Kind)

    @property
    def folder(self) -> Path:
        """The folder of its first file; for a zip, as if the zip were a folder."""
        return Path(self.files[0].folder)

    @property
    def problem(self) -> str | None:
        """Why the series cannot be read."""
        if self.fault or self.resample or not self.unevenness:
            return self.fault
        return (
            f"{self.unevenness} Export the whole series again, or have prepare or convert interpolate it with "
            f"--series resample={self.id}."
        )

    @property
    def size_text(self) -> str:
        return "x".join(map(str, self.grid.size)) if self.grid else ""


def series_table(series: Iterable[Series]) -> str:
    """Plain text for an error message. Descriptions are left out, as people type names into them."""
    rows = [("series", "patient", "kind", "date", "scanner", "grid", "files")]
    rows += [(s.id, s.patient, s.kind, str(s.date or ""), s.scanner, s.size_text, str(len(s.files))) for s in series]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
