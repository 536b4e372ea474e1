"""Reading a whole RT object, with one kind of error for any damage."""

from collections.abc import Callable
from typing import Any

import pydicom

from cbct2ct.checks import limits
from cbct2ct.core.radiotherapy import Person
from cbct2ct.errors import InputError
from cbct2ct.io.dicom.header import UNDEFINED_LENGTH
from cbct2ct.io.files import File, Opener

NAMES = {"RTSTRUCT": "structure set", "RTPLAN": "plan", "RTDOSE": "dose"}


def read_object[Parsed](file: File, modality: str, parse: Callable[[Any, File], Parsed]) -> Parsed:
    """Read a file of this modality, and give what `parse` makes of it."""
    if file.size > limits.MAX_DICOM_FILE_BYTES:
        raise InputError(f"{file} is past the limit of {limits.MAX_DICOM_FILE_BYTES / 1e9:g} GB a file. Check it.")
    try:
        with Opener() as opener, opener.open(file) as stream:
            dataset = pydicom.dcmread(stream, force=True)  # type: ignore[arg-type]
        if modality in (dataset.get("Modality"), "REG"):  # A registration is known by its SOP class.
            _require_whole(dataset)
            return parse(dataset, file)
    except InputError:
        raise
    except Exception as error:  # pydicom raises a dozen unrelated types on damaged bytes.
        name = NAMES.get(modality, "registration")
        raise InputError(f"The {name} {file} is truncated or damaged. Export it again.") from error
    raise InputError(f"{file} is not a DICOM {NAMES[modality]}. Give the {modality} file.")


def _require_whole(dataset: Any) -> None:
    """pydicom reads a sequence that is cut short as a shorter one, which would lose its end in silence."""
    for element in dataset.elements():
        if element.is_raw and len(element.value or b"") < element.length < UNDEFINED_LENGTH:
            raise EOFError


def text(dataset: Any, keyword: str) -> str:
    """An attribute as text; empty if it is absent."""
    return str(dataset.get(keyword) or "").strip()


def items(dataset: Any, keyword: str) -> list[Any]:
    """A sequence's items; none if it is absent."""
    return list(dataset.get(keyword) or [])


def referenced_uid(dataset: Any, keyword: str) -> str:
    """The SOP instance UID that a sequence first refers to."""
    return next((text(item, "ReferencedSOPInstanceUID") for item in items(dataset, keyword)), "")


def person_of(dataset: Any) -> Person:
    """Whom the object names."""
    return Person.of(*(text(dataset, keyword) for keyword in ("PatientID", "PatientName", "PatientBirthDate")))
