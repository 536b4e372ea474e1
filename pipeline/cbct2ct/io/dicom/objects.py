"""Reading a whole RT object, with one kind of error for any damage."""

import datetime
import io
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import pydicom
from pydicom import uid

from cbct2ct.checks import limits
from cbct2ct.core.radiotherapy import Person, Source, without_identities
from cbct2ct.errors import InputError
from cbct2ct.io.dicom.header import UNDEFINED_LENGTH, ZERO_FILL
from cbct2ct.io.dicom.series import RT_KINDS, Series
from cbct2ct.io.files import File, Opener

VARIAN_PLAN_CLASS = "1.2.246.352.70.1.70"  # Of Halcyon and Ethos.
_PLAN_CLASSES = uid.RTPlanStorage, uid.RTIonPlanStorage, VARIAN_PLAN_CLASS
_PIXEL_DATA_TAGS = b"\xe0\x7f\x10\x00", b"\x7f\xe0\x00\x10"  # In either byte order.


def read_object[Parsed](file: File, modality: str, parse: Callable[[Any, File], Parsed]) -> Parsed:
    """Read a file of this modality, and give what `parse` makes of it."""
    if file.size > limits.MAX_DICOM_FILE_BYTES:
        raise InputError(f"{file} is past the limit of {limits.MAX_DICOM_FILE_BYTES / 1e9:g} GB a file. Check it.")
    try:
        with Opener() as opener, opener.open(file) as stream:
            content = stream.read()
        dataset = read_whole(content)
        if modality in (dataset.get("Modality"), "REG"):  # A registration is known by its SOP class.
            return parse(dataset, file)
    except InputError:
        raise
    except Exception as error:  # pydicom raises a dozen unrelated types on damaged bytes.
        name = RT_KINDS.get(modality, "registration" if modality == "REG" else "treatment record")
        raise InputError(f"The {name} {file} is truncated or damaged. Export it again.") from error
    raise InputError(f"{file} is not a DICOM {RT_KINDS.get(modality, modality)}. Give the {modality} file.")


def read_whole(content: bytes) -> Any:
    """The dataset in a file's bytes. One that is cut short raises, where pydicom would lose its end in silence."""
    if (zeros := content.find(ZERO_FILL)) >= 0 and not any(tag in content[:zeros] for tag in _PIXEL_DATA_TAGS):
        raise EOFError
    dataset: Any = pydicom.dcmread(io.BytesIO(content), force=True)
    for element in dataset.elements():
        if element.is_raw and len(element.value or b"") < element.length < UNDEFINED_LENGTH:
            raise EOFError
    return dataset


def text(dataset: Any, keyword: str) -> str:
    """An attribute as text; empty if it is absent."""
    return str(dataset.get(keyword) or "").strip()


def items(dataset: Any, keyword: str) -> list[Any]:
    """A sequence's items; none if it is absent."""
    return list(dataset.get(keyword) or [])


def referenced_uid(dataset: Any, keyword: str) -> str:
    """The SOP instance UID that a sequence first refers to."""
    return next((text(item, "ReferencedSOPInstanceUID") for item in items(dataset, keyword)), "")


def referenced_uids(dataset: Any, keyword: str) -> frozenset[str]:
    """The SOP instance UIDs that a sequence refers to."""
    return frozenset(text(item, "ReferencedSOPInstanceUID") for item in items(dataset, keyword)) - {""}


def person_of(dataset: Any) -> Person:
    """Whom the object names."""
    return Person.of(*(text(dataset, f"Patient{keyword}") for keyword in ("ID", "Name", "BirthDate", "Sex")))


def date_of(value: str) -> datetime.date | None:
    """The date that a DICOM value gives, if it is one."""
    try:
        return datetime.date.fromisoformat(value.replace(".", ""))
    except ValueError:
        return None


def source_of(dataset: Any, label: str, date: str) -> Source:
    """How a result names the object."""
    made, shown = date_of(date), without_identities(label, [person_of(dataset)])
    return Source(text(dataset, "SOPInstanceUID"), shown, str(made or ""), text(dataset, "SOPClassUID"))


def plans_named_by(series: Series) -> frozenset[str]:
    """The UIDs of the plans that a scan refers to, as a linac's CBCT may."""
    keywords = ["ReferencedInstanceSequence", "ReferencedRTPlanSequence"]
    with suppress(Exception), Opener() as opener, opener.open(series.files[0]) as stream:  # Reading it will say why.
        dataset = pydicom.dcmread(stream, force=True, stop_before_pixels=True, specific_tags=keywords)  # type: ignore[arg-type]
        named = [one for one in items(dataset, keywords[0]) if text(one, "ReferencedSOPClassUID") in _PLAN_CLASSES]
        return frozenset(text(one, "ReferencedSOPInstanceUID") for one in (*named, *items(dataset, keywords[1]))) - {""}
    return frozenset()
