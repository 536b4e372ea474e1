"""What a derived series takes over from its source: a short list, so nothing private or stale comes along."""

import logging
import re
from typing import Any

import pydicom
from pydicom.config import IGNORE, RAISE
from pydicom.datadict import dictionary_VR
from pydicom.dataelem import DataElement
from pydicom.dataset import Dataset
from pydicom.uid import generate_uid
from pydicom.valuerep import format_number_as_ds, validate_value

from cbct2ct.errors import InputError
from cbct2ct.io.dicom.series import Series
from cbct2ct.io.files import READ_ERRORS, Opener

logger = logging.getLogger(__name__)

_UNCHANGED = ("PatientName", "PatientID")
REQUIRED_ATTRIBUTES = [
    "PatientBirthDate",
    "PatientSex",
    "StudyDate",
    "StudyTime",
    "StudyID",
    "AccessionNumber",
    "ReferringPhysicianName",
    "PatientPosition",
    "PositionReferenceIndicator",
]
_OPTIONAL = [
    "IssuerOfPatientID",
    "PatientAge",
    "PatientSize",
    "PatientWeight",
    "StudyDescription",
    "AcquisitionDate",
    "AcquisitionTime",
]


def inherited_attributes(series: Series) -> Dataset:
    """The source's patient, study and frame of reference."""
    try:
        with Opener() as opener, opener.open(series.files[0]) as stream:
            source = pydicom.dcmread(stream, force=True, stop_before_pixels=True)  # type: ignore[arg-type]
    except (*READ_ERRORS, KeyError) as error:
        raise InputError(f"{series.files[0]} can no longer be read. Run again.") from error
    if str(source.get("SeriesInstanceUID") or "").strip() != series.uid:
        raise InputError(f"{series.files[0]} changed after it was listed. Run again.")

    dataset = Dataset()
    dataset.SpecificCharacterSet = source.get("SpecificCharacterSet") or "ISO_IR 100"
    for keyword in _UNCHANGED:
        _add_unchecked(dataset, keyword, source.get(keyword))
    for keyword in (*REQUIRED_ATTRIBUTES, *_OPTIONAL):
        value = _valid_value(source, keyword)
        if value or keyword in REQUIRED_ATTRIBUTES:
            setattr(dataset, keyword, value)
    if not dataset.PatientPosition:
        logger.warning("Series %s gives no patient position. A planning system may ask for it.", series.id)
    for keyword, value in (("StudyInstanceUID", series.study_uid), ("FrameOfReferenceUID", series.frame_uid or "")):
        usable = usable_uid(value, series)
        if usable != value:
            logger.warning("Series %s has no valid %s, so its synthetic CT gets a substitute.", series.id, keyword)
        _add_unchecked(dataset, keyword, usable if value else usable_uid(f"{keyword} {series.id}", series))
    return dataset


def usable_uid(value: str, series: Series) -> str:
    """`value`, if it has the form of a UID. An anonymiser's hash gets a stand-in that is the same every time."""
    if len(value) <= 64 and re.fullmatch(r"[0-9]+(\.[0-9]+)+", value):
        return value
    return generate_uid(entropy_srcs=[value or series.id, series.patient])


def _add_unchecked(dataset: Dataset, keyword: str, value: Any) -> None:
    dataset.add(DataElement(keyword, dictionary_VR(keyword), value, validation_mode=IGNORE))


def _valid_value(source: Dataset, keyword: str) -> str | None:
    """A value that an importer would reject is mended where that is safe, and otherwise left empty."""
    vr = dictionary_VR(keyword)
    try:
        text = str(source.get(keyword) or "").strip()
        if text and vr == "DS":
            text = format_number_as_ds(float(text))
        elif vr in ("DA", "TM"):
            text = re.sub("[-./]" if vr == "DA" else ":", "", text)
        elif keyword == "PatientSex":
            text = {"M": "M", "MALE": "M", "F": "F", "FEMALE": "F", "O": "O"}.get(text.upper(), "")
        validate_value(vr, text, RAISE)
    except (ValueError, OverflowError):
        logger.warning("The source's %s is not valid DICOM, and is left empty in the synthetic CT.", keyword)
        return None
    return text or None
