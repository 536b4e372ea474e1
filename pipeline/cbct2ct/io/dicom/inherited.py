"""What a derived series takes over from its source: a short list, so nothing private or stale comes along."""

import re
from typing import Any

import pydicom
from pydicom.config import IGNORE, RAISE
from pydicom.datadict import dictionary_VR
from pydicom.dataelem import DataElement
from pydicom.dataset import Dataset
from pydicom.uid import generate_uid
from pydicom.valuerep import format_number_as_ds, validate_value

from cbct2ct.checks.inputs import EMPTIED_ATTRIBUTE, NO_POSITION, SUBSTITUTE_UID
from cbct2ct.core.findings import Check
from cbct2ct.errors import InputError
from cbct2ct.io.dicom.series import Series
from cbct2ct.io.files import READ_ERRORS, Opener

_UNCHANGED = ("PatientName", "PatientID")
REQUIRED_ATTRIBUTES = ["PatientBirthDate", "PatientSex", "PatientPosition", "PositionReferenceIndicator"]
REQUIRED_ATTRIBUTES += ["StudyDate", "StudyTime", "StudyID", "AccessionNumber", "ReferringPhysicianName"]
_OPTIONAL = ["IssuerOfPatientID", "PatientAge", "PatientSize", "PatientWeight"]
_OPTIONAL += ["StudyDescription", "AcquisitionDate", "AcquisitionTime"]


def inherited_attributes(series: Series) -> tuple[Dataset, list[Check]]:
    """The source's patient, study and frame of reference, and a check for each flaw in them."""
    try:
        with Opener() as opener, opener.open(series.files[0]) as stream:
            source = pydicom.dcmread(stream, force=True, stop_before_pixels=True)  # type: ignore[arg-type]
    except (*READ_ERRORS, KeyError) as error:
        raise InputError(f"{series.files[0]} can no longer be read. Run again.") from error
    if str(source.get("SeriesInstanceUID") or "").strip() != series.uid:
        raise InputError(f"{series.files[0]} changed after it was listed. Run again.")

    dataset, checks = Dataset(), []
    dataset.SpecificCharacterSet = source.get("SpecificCharacterSet") or "ISO_IR 100"
    for keyword in _UNCHANGED:
        _add_unchecked(dataset, keyword, source.get(keyword))
    for keyword in (*REQUIRED_ATTRIBUTES, *_OPTIONAL):
        try:
            value = _valid_value(source, keyword)
        except (ValueError, OverflowError):
            value = None
            checks.append(EMPTIED_ATTRIBUTE(keyword))
        if value or keyword in REQUIRED_ATTRIBUTES:
            setattr(dataset, keyword, value)
    if not dataset.PatientPosition:
        checks.append(NO_POSITION(series.id))
    for keyword, value in (("StudyInstanceUID", series.study_uid), ("FrameOfReferenceUID", series.frame_uid or "")):
        usable = usable_uid(value, series)
        if usable != value:
            checks.append(SUBSTITUTE_UID(series.id, keyword))
        _add_unchecked(dataset, keyword, usable if value else usable_uid(f"{keyword} {series.id}", series))
    return dataset, checks


def usable_uid(value: str, series: Series) -> str:
    """`value`, if it has the form of a UID. An anonymiser's hash gets a stand-in that is the same every time."""
    if len(value) <= 64 and re.fullmatch(r"[0-9]+(\.[0-9]+)+", value):
        return value
    return generate_uid(entropy_srcs=[value or series.id, series.patient])


def _add_unchecked(dataset: Dataset, keyword: str, value: Any) -> None:
    dataset.add(DataElement(keyword, dictionary_VR(keyword), value, validation_mode=IGNORE))


def _valid_value(source: Dataset, keyword: str) -> str | None:
    """A value that an importer would reject is mended where that is safe, and is otherwise a ValueError."""
    vr, text = dictionary_VR(keyword), str(source.get(keyword) or "").strip()
    if text and vr == "DS":
        text = format_number_as_ds(float(text))
    elif vr in ("DA", "TM"):
        text = re.sub("[-./]" if vr == "DA" else ":", "", text)
    elif keyword == "PatientSex":
        text = {"M": "M", "MALE": "M", "F": "F", "FEMALE": "F", "O": "O"}.get(text.upper(), "")
    validate_value(vr, text, RAISE)
    return text or None
