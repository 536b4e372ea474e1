"""What is known of a DICOM series without its pixels, and what kind of series it is."""

import datetime
import io
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from pathlib import Path

from pydicom import uid
from rich.console import Console
from rich.table import Table

from cbct2ct.core.grids import Grid
from cbct2ct.core.radiotherapy import Person
from cbct2ct.io.dicom.header import Labels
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
    has_gaps: bool = False
    resample: bool = False
    instance_uids: frozenset[str] = field(default=frozenset(), repr=False)
    sop_class: str = ""
    is_ours: bool = False  # cbct2ct wrote it.
    simulated: bool = False  # Its files say that no scanner took it, and it is no synthetic CT of ours.
    lossy: bool = False
    units: str = ""  # Its Rescale Type, unless that is HU.

    @cached_property
    def patient(self) -> str:
        """What one patient's series share; empty if the files name nobody. It gives the ID away: never show it."""
        return self.person.key and f"p-{short_digest(self.person.key, length=12)}"

    @property
    def is_volume(self) -> bool:
        """Whether it is a CT, a CBCT or the like."""
        return isinstance(self.kind, Kind)

    @property
    def folder(self) -> Path:
        """The folder of its first file; for a zip, as if the zip were a folder."""
        return Path(self.files[0].folder)

    def first_copy(self) -> Sequence[File]:
        """Its files without later exports of the same images, whose headers can differ."""
        counts = Counter(file.folder for file in self.files)
        if len(counts) < 2 or set(counts.values()) != {len(self.instance_uids)}:
            return self.files
        first = min(self.files, key=File.age_order).folder
        return [file for file in self.files if file.folder == first]

    @property
    def problem(self) -> str | None:
        """Why the series cannot be read."""
        if self.units and not self.fault:
            remedy = f" If it is an uncalibrated CBCT, say so with --series cbct={self.id}." * (self.units == "US")
            return f"Series {self.id} has the Rescale Type {self.units[:16]}, not HU. Export it in HU.{remedy}"
        if self.fault or self.resample or not self.unevenness:
            return self.fault
        return (
            f"{self.unevenness} Export the whole series again, or have prepare or convert interpolate it with "
            f"--series resample={self.id}."
        )


def patient_labels(series: Iterable[Series]) -> dict[str, str]:
    """A label to show for each `Series.patient`. It comes from their first series' UID, so no ID can be guessed."""
    latest_first = sorted(series, key=lambda one: (one.kind != Kind.CT, one.date or datetime.date.max, one.id))[::-1]
    return {one.patient: f"p-{short_digest(one.id, length=12)}" for one in latest_first if one.patient}


def series_table(series: Sequence[Series]) -> str:
    """List series as plain text, for an error. Descriptions are left out, as people type names into them."""
    labels, rows = patient_labels(series), []
    for one in series:
        size = "x".join(map(str, one.grid.size)) if one.grid else ""
        rows.append((one.id, labels.get(one.patient), one.kind, one.date, one.scanner, size, len(one.files)))
    return text_table(("series", "patient", "kind", "date", "scanner", "grid", "files"), rows)


def text_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A table as plain text, for an error."""
    table, text = Table(*header, box=None), io.StringIO()
    for row in rows:
        table.add_row(*(str(cell or "") for cell in row))
    Console(file=text, width=1000, markup=False, emoji=False, color_system=None, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


REGISTRATION, TREATMENT_RECORD = "registration", "RTRECORD"
RT_KINDS = {"RTSTRUCT": "structure set", "RTPLAN": "plan", "RTDOSE": "dose"}


def _words(pattern: str) -> re.Pattern[str]:
    """Whole words, where digits and underscores end a word too."""
    return re.compile(rf"(?<![a-z])(?:{pattern})(?![a-z])", re.IGNORECASE)


_CONE_BEAM = re.compile(r"cbct|cone[ _-]?beam", re.IGNORECASE)
_LINAC = _words(
    "obi|obiws|on-?board imager|patient verification|truebeam|vitalbeam|trilogy|clinac|halcyon|ethos|hypersight|rds"
    "|probeam|xvi|synergy|versa ?hd|axesse|artiste|oncor|imagingring"
)
_FAN_BEAM = _words(
    "brilliance|big ?bore|ingenuity|incisive|acqsim|gemini|somatom|sensation|definition|emotion|biograph|lightspeed"
    "|brightspeed|hispeed|discovery|optima|revolution|aquilion|asteion"
)
_PLANNING = _words("plan|planning|planct|planningct|pct|sim|simct|ctsim|simulation|helical|helix|spiral")
_PLANNING_SYSTEM = _words("aria|eclipse|monaco|xio|oncentra")
_LINAC_MAKER = _words("varian|elekta")
_CT_MAKER = _words("philips|siemens|ge|general electric|toshiba|canon|hitachi|picker|marconi")
_SYNTHETIC = _words("synthetic[ _]?ct|sct|pseudo[ _-]?ct")
_OTHER_KINDS = {
    uid.SpatialRegistrationStorage: REGISTRATION,
    uid.DeformableSpatialRegistrationStorage: "deformable registration",
    uid.RTStructureSetStorage: RT_KINDS["RTSTRUCT"],
    uid.RTPlanStorage: RT_KINDS["RTPLAN"],
    uid.RTIonPlanStorage: RT_KINDS["RTPLAN"],
    uid.RTDoseStorage: RT_KINDS["RTDOSE"],
    uid.RTImageStorage: "RT image",
    uid.MediaStorageDirectoryStorage: "DICOMDIR",
}


def volume_kind(labels: Labels) -> Kind:
    """Tell a CBCT from a CT, which no attribute does. The machine counts most, then typed text, then the maker."""
    machine = f"{labels.ManufacturerModelName} {labels.StationName} {labels.SoftwareVersions}"
    text = f"{labels.SeriesDescription} {labels.ProtocolName} {labels.ImageComments} {labels.ImageType}"
    fan_beam = _FAN_BEAM.search(labels.ManufacturerModelName)
    planning = _PLANNING.search(f"{text} {labels.ScanOptions}")
    derived = labels.ImageType.startswith("DERIVED")
    rules = (
        (labels.is_ours, Kind.SYNTHETIC),
        (derived and _SYNTHETIC.search(labels.SeriesDescription), Kind.SYNTHETIC),
        (not fan_beam and (_CONE_BEAM.search(machine) or _LINAC.search(machine)), Kind.CBCT),
        (_CONE_BEAM.search(text) and (fan_beam or planning), Kind.CT if fan_beam and planning else Kind.UNKNOWN),
        (_CONE_BEAM.search(text), Kind.CBCT),
        (fan_beam or planning or _PLANNING_SYSTEM.search(labels.ManufacturerModelName), Kind.CT),
        (_LINAC_MAKER.search(labels.Manufacturer) or _LINAC.search(text), Kind.CBCT),
        (_CT_MAKER.search(labels.Manufacturer), Kind.CT),
    )
    return next((kind for fits, kind in rules if fits), Kind.UNKNOWN)


def other_kind(labels: Labels) -> str:
    """Name a series that is no volume by its SOP class. The modality misleads: XVI labels its raw data REG."""
    if labels.SOPClassUID in _OTHER_KINDS:
        return _OTHER_KINDS[uid.UID(labels.SOPClassUID)]
    if labels.Modality in RT_KINDS and not labels.SOPClassUID.startswith("1.2.840.10008."):
        return RT_KINDS[labels.Modality]  # Halcyon's and Ethos's plans have a private class.
    if labels.Modality == "REG":
        from_xvi = re.search("elekta|xvi", f"{labels.Manufacturer} {labels.ManufacturerModelName}", re.IGNORECASE)
        return XVI_RAW if from_xvi else "private raw data"
    if "LOCALIZER" in labels.ImageType.upper():
        return "localiser"
    return "screen capture or report" if labels.Modality == "CT" else labels.Modality or "other"
