"""What a series is. DICOM has no attribute for "cone beam", so the machine's and the series' names decide."""

import re

from pydicom import uid

from cbct2ct.io.dicom.header import Labels
from cbct2ct.io.dicom.series import XVI_RAW, Kind

REGISTRATION = "registration"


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
    uid.RTStructureSetStorage: "structure set",
    uid.RTPlanStorage: "plan",
    uid.RTIonPlanStorage: "plan",
    uid.RTDoseStorage: "dose",
    uid.RTImageStorage: "RT image",
    uid.MediaStorageDirectoryStorage: "DICOMDIR",
}


def volume_kind(labels: Labels) -> Kind:
    """The first rule that fits decides: the machine counts for more than the text that people type, its maker less."""
    machine = f"{labels.ManufacturerModelName} {labels.StationName} {labels.SoftwareVersions}"
    text = f"{labels.SeriesDescription} {labels.ProtocolName} {labels.ImageComments} {labels.ImageType}"
    fan_beam = _FAN_BEAM.search(labels.ManufacturerModelName)
    planning = _PLANNING.search(f"{text} {labels.ScanOptions}")
    derived = labels.ImageType.startswith("DERIVED")
    rules = (
        (labels.SoftwareVersions.startswith("cbct2ct"), Kind.SYNTHETIC),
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
    """By SOP class, since the modality misleads: XVI labels its private raw data REG."""
    if labels.SOPClassUID in _OTHER_KINDS:
        return _OTHER_KINDS[uid.UID(labels.SOPClassUID)]
    if labels.Modality == "REG":
        from_xvi = re.search("elekta|xvi", f"{labels.Manufacturer} {labels.ManufacturerModelName}", re.IGNORECASE)
        return XVI_RAW if from_xvi else "private raw data"
    if "LOCALIZER" in labels.ImageType.upper():
        return "localiser"
    return "screen capture or report" if labels.Modality == "CT" else labels.Modality or "other"
