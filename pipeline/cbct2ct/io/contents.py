"""What a folder, zip or DICOM file holds: image files, DICOM series, and notes on the rest."""

import logging
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from cbct2ct.errors import InputError
from cbct2ct.io.dicom.registration import Registration
from cbct2ct.io.dicom.series import XVI_RAW, Kind, Series
from cbct2ct.io.files import READ_ERRORS, File, Opener, image_suffix, is_zip, list_files, may_be_dicom

if TYPE_CHECKING:
    from cbct2ct.io.dicom.stack import Stack

logger = logging.getLogger(__name__)

_RECORDS = ("case.json", "result.json")
_XVI_SUFFIXES = (".scan", ".his", ".ini.xvi")
_XVI_REMEDY = "In XVI, export the reconstruction as DICOM CT, or send it to the record system and export it there."


@dataclass
class Contents:
    path: Path
    images: list[Path] = field(default_factory=list)
    series: list[Series] = field(default_factory=list)
    stacks: dict[str, "Stack"] = field(default_factory=dict)  # By series id.
    registrations: list[Registration] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    other_files: int = 0

    def volumes(self) -> list[Series]:
        """The CT-like series. A stray single slice counts only if it is a CBCT's, or if there is nothing else."""
        volumes = [series for series in self.series if series.is_volume]
        return [series for series in volumes if not series.single_slice or series.kind == Kind.CBCT] or volumes

    def log_notes(self) -> None:
        for note in self.notes:
            logger.warning("%s", note)

    def nothing_found(self, wanted: str) -> InputError:
        counts = Counter(f"{series.kind} series" for series in self.series)
        counts.update({"image file(s)": len(self.images), "other file(s)": self.other_files})
        held = ", ".join(f"{count} {kind}" for kind, count in counts.items() if count) or "nothing"
        remedy = "Give a NIfTI, MHA or NRRD file, or a folder or zip of DICOM slices."
        if self.path.is_file() and not is_zip(self.path.name) and not self.series and not self.notes:
            return InputError(f"{self.path} is not an image in a known format. {remedy}")
        return InputError(f"{self.path} holds no {wanted}; it holds {held}. {' '.join(self.notes) or remedy}")


def read_contents(path: Path) -> Contents:
    files, notes = list_files(path)
    contents = Contents(path, notes=notes)
    rest = []
    outputs = {
        Path(file.path).parent for file in files if file.path.endswith(_RECORDS) and _is_own_record(Path(file.path))
    }
    for file in files:
        if image_suffix(file.path):
            if Path(file.path).parent not in outputs:  # An output folder inside the input holds no new patients.
                contents.images.append(Path(file.path))
        else:
            rest.append(file)
    contents.other_files = len(rest)
    if _any_dicom(rest):
        from cbct2ct.io.dicom.index import index_files  # pydicom is slow to import.

        index = index_files(rest)
        contents.series, contents.stacks, contents.registrations = index.series, index.stacks, index.registrations
        contents.other_files = index.other_files
        notes += index.notes
    if any(str(file).lower().endswith(_XVI_SUFFIXES) for file in rest):
        notes.append(f"{path} has files of an Elekta XVI database (.SCAN, .his), which are not read. {_XVI_REMEDY}")
    if any(series.kind == XVI_RAW for series in contents.series):
        notes.append(f"{path} has {XVI_RAW}: labelled REG, but neither a registration nor an image. {_XVI_REMEDY}")
    if packed := next((file for file in rest if image_suffix(file.member) or is_zip(file.member)), None):
        notes.append(f"Only DICOM is read from within a zip. Unzip it to use {packed}.")
    return contents


def _is_own_record(path: Path) -> bool:
    with path.open("rb") as file:
        return b'"software_version"' in file.read(1000)


def _any_dicom(files: list[File]) -> bool:
    with Opener() as opener:
        for file in files:
            if str(file).lower().endswith(".dcm"):
                return True
            try:
                with opener.open(file) as stream:
                    if may_be_dicom(stream.read(132)):
                        return True
            except READ_ERRORS:
                continue
    return False
