"""What a folder, zip or DICOM file holds: image files, DICOM series, and what was noticed of the rest."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from cbct2ct.checks.inputs import UNREAD_FILES
from cbct2ct.core.units import AIR_HU
from cbct2ct.errors import InputError
from cbct2ct.io.dicom.index import Index, index_files
from cbct2ct.io.dicom.pixels import PixelReader
from cbct2ct.io.dicom.series import XVI_RAW, Kind, Series
from cbct2ct.io.files import Noticed, image_suffix, is_zip, list_files

_RECORDS = ("case.json", "result.json", "course.json")
_XVI_SUFFIXES = (".scan", ".his", ".ini.xvi")
_ZIP_FAULT = "is left out. Only DICOM is read from within a zip. Unzip it to use this."
_XVI_REMEDY = "In XVI, export the reconstruction as DICOM CT, or send it to the record system and export it there."


@dataclass
class Contents(Index):
    """The image files at `path`, beside the index of its DICOM."""

    path: Path = Path()
    images: list[Path] = field(default_factory=list)

    def volumes(self) -> list[Series]:
        """The CT-like series. A stray single slice counts only if it is a CBCT's, or if there is nothing else."""
        volumes = [series for series in self.series if series.is_volume]
        return [series for series in volumes if not series.single_slice or series.kind == Kind.CBCT] or volumes

    def nothing_found(self, wanted: str) -> InputError:
        """The error that says what was `wanted`, and what is there instead."""
        counts = Counter(f"{series.kind} series" for series in self.series)
        counts.update({"image file(s)": len(self.images), "other file(s)": self.other_files})
        held = ", ".join(f"{count} {kind}" for kind, count in counts.items() if count) or "nothing"
        remedy = "Give a NIfTI, MHA or NRRD file, or a folder or zip of DICOM slices."
        if self.path.is_file() and not is_zip(self.path.name) and not self.series and not self.noticed:
            return InputError(f"{self.path} is not an image in a known format. {remedy}")
        return InputError(f"{self.path} holds no {wanted}; it holds {held}. {self.explanation() or remedy}")

    def explanation(self) -> str:
        """All that was noticed, for an error's message."""
        return " ".join(one.check.message for one in self.noticed)


def read_contents(path: Path) -> Contents:
    """List `path`, from names and headers alone."""
    files, unread = list_files(path)
    # An output folder inside the input holds no new patients. By itself, it is listed for what it is.
    outputs = {file.folder for file in files if file.path.endswith(_RECORDS) and _is_own_record(Path(file.path))}
    outputs |= {str(Path(folder, "dicom")) for folder in outputs}
    inputs = [file for file in files if file.folder not in outputs]
    images = [Path(file.path) for file in inputs if image_suffix(file.path)]
    index = index_files(rest := [file for file in inputs if not image_suffix(file.path)])
    if outputs and not (index.series or images):
        index = index_files(file for file in files if not image_suffix(file.path))
    contents = Contents(**vars(index), path=path, images=images)
    database = [file for file in rest if str(file).lower().endswith(_XVI_SUFFIXES)]
    raw = [series.files[0] for series in contents.series if series.kind == XVI_RAW]
    for found, fault in [
        (database, f"is of an Elekta XVI database (.SCAN, .his), which is not read. {_XVI_REMEDY}"),
        (raw, f"is {XVI_RAW}: labelled REG, but neither a registration nor an image. {_XVI_REMEDY}"),
        ([file for file in rest if image_suffix(file.member) or is_zip(file.member)], _ZIP_FAULT),
    ]:
        unread += [Noticed(UNREAD_FILES(f"{file} {fault}"), file.folder) for file in found[:1]]
    contents.noticed += unread
    return contents


def _is_own_record(path: Path) -> bool:
    with path.open("rb") as file:
        return b'"software_version"' in file.read(1000)


_PROBES = (0.5, 0.25, 0.75, 0.125, 0.375, 0.625, 0.875, 0, 1)
# A listing compares this many repeated slices in all. Reading a series compares every one.
_MAX_REPEATS_COMPARED = 1000


def usable_length_mm(read_slice: Callable[[int], np.ndarray], count: int, spacing_mm: float) -> float:
    """Measure from the first slice that is not blank to the last, on the premise that blank ones are at the ends."""

    def filled(number: int) -> bool:
        hu = read_slice(number)
        return bool(hu.max() > max(hu.min(), AIR_HU))

    inside = next(filter(filled, (round(share * (count - 1)) for share in _PROBES)), None)
    if inside is None:
        return 0.0
    first = 0 if filled(0) else bisect_left(range(inside), True, key=filled)
    last = count if filled(count - 1) else bisect_left(range(count), True, lo=inside, key=lambda n: not filled(n))
    return round((last - first) * spacing_mm, 2)


def series_survey(contents: Contents) -> dict[str, tuple[float | None, str | None]]:
    """Look at each series' pixels. By series id, give the usable length or the problem that they show."""

    surveys: dict[str, tuple[float | None, str | None]] = {}
    budget = _MAX_REPEATS_COMPARED
    with PixelReader() as reader:
        for identifier, stack in contents.stacks.items():
            try:
                for plane in stack.planes:
                    if 1 < len(plane) <= budget:
                        budget -= len(plane) - 1
                        reader.read_plane(plane, name=f"Series {identifier}")
                read = partial(lambda planes, number: reader.read_hu(planes[number][0]), stack.planes)
                length_mm = usable_length_mm(read, len(stack.planes), stack.grid.spacing_mm[2])
                surveys[identifier] = None if stack.unevenness else length_mm, None
            except InputError as error:
                surveys[identifier] = None, str(error)
    return surveys
