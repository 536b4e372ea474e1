"""What is known of a DICOM series without its pixels."""

import datetime
import io
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from pathlib import Path

from rich.console import Console
from rich.table import Table

from cbct2ct.core.grids import Grid
from cbct2ct.core.radiotherapy import Person
from cbct2ct.io.files import File, short_digest

XVI_RAW = "Elekta XVI raw data"


class Kind(StrEnum):
    """The kinds of CT-like volume. Any other series has a plain description as its kind."""

    CBCT = "CBCT"
    CT = "planning CT"
    UNKNOWN = "CT or CBCT"
    SYNTHETIC = "synthetic CT"


@dataclass(frozen=True, kw_only=True)
class Series:
    """A DICOM series, as its headers describe it."""

    id: str  # A short digest, which --series takes.
    uid: str
    kind: str
    path: Path  # The folder or zip that holds it.
    files: tuple[File, ...] = field(repr=False)
    person: Person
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

    @cached_property
    def patient(self) -> str:
        """A digest of the patient's ID, or else of the name, that a log may show; empty if the files name nobody."""
        named = self.person.id or (self.person.name and f"name {self.person.name}")
        return named and f"p-{short_digest(named, length=12)}"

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


def series_table(series: Iterable[Series]) -> str:
    """Plain text for an error message. Descriptions are left out, as people type names into them."""
    table, text = Table("series", "patient", "kind", "date", "scanner", "grid", "files", box=None), io.StringIO()
    for one in series:
        size = "x".join(map(str, one.grid.size)) if one.grid else ""
        table.add_row(one.id, one.patient, one.kind, str(one.date or ""), one.scanner, size, str(len(one.files)))
    Console(file=text, width=1000, markup=False, emoji=False, color_system=None, force_jupyter=False).print(table)
    return text.getvalue().rstrip()
