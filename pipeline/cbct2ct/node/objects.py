"""Whether an object that arrives can be kept, and whether it is the same as an earlier one."""

import hashlib
import io
import re
from contextlib import suppress
from typing import Any, NamedTuple

from pydicom.tag import Tag

from cbct2ct.errors import InputError
from cbct2ct.io.dicom.header import PIXEL_DATA, Header, read_header
from cbct2ct.io.dicom.objects import read_whole
from cbct2ct.io.dicom.pixels import stored_values
from cbct2ct.io.files import File

# DICOM PS3.4 B.2.3 and PS3.7 C.5.12.
OUT_OF_RESOURCES, MISMATCH, NOT_UNDERSTOOD, INVALID_UID = 0xA700, 0xA900, 0xC000, 0x0117
TOO_LARGE = "It is past the limit on an object's size."
_UID = re.compile(r"(?!.*\.\.)[\w.+=-]*", re.ASCII)  # Anonymisers leave hashes, which are let through.
_APPROVAL_GROUP = 0x300E
# What a system stamps on each export, or changes with the transfer syntax.
_STAMPS = "InstanceCreationDate InstanceCreationTime InstanceCreatorUID InstanceCoercionDateTime SpecificCharacterSet"
_STAMPS += " DerivationDescription DerivationCodeSequence LossyImageCompression DataSetTrailingPadding"
_STAMP_TAGS = frozenset(map(Tag, _STAMPS.split()))


class RefusedError(InputError):
    """An object is not kept. The message says why, and quotes nothing of it."""

    def __init__(self, message: str, status: int = NOT_UNDERSTOOD) -> None:
        super().__init__(message)
        self.status = status


def header_of(content: bytes) -> Header | None:
    """As much of a file's header as can be read. None if it is not DICOM."""
    return read_header(io.BytesIO(content), File("It", len(content)))


def require_sound(content: bytes, header: Header) -> None:
    """Refuse an object that is broken, or whose UIDs are none."""
    labels = header.labels
    if header.fault or header.cut_short or not header.uid:
        raise RefusedError(f"It {header.fault or 'is truncated or damaged'}.")
    uids = header.uid, labels.SeriesInstanceUID, labels.StudyInstanceUID, labels.FrameOfReferenceUID
    if not all(map(_UID.fullmatch, uids)):
        raise RefusedError("One of its UIDs is invalid.", INVALID_UID)
    if header.slices and header.slices[0].storage.offset is not None:  # The header has shown that all is there.
        return
    try:
        dataset = read_whole(content)
        has_pixels = header.slices or (
            labels.Modality == "RTDOSE" and "Rows" in dataset and "DVHSequence" not in dataset
        )
        if not dataset or (has_pixels and PIXEL_DATA not in dataset):
            raise EOFError
    except Exception as error:  # pydicom raises a dozen unrelated types on damaged bytes.
        raise RefusedError("It is truncated or damaged.") from error


class Meaning(NamedTuple):
    """Digests of what an object says, whatever its encoding: of its approval, and of all else."""

    approval: str
    content: str


def meaning_of(content: bytes) -> Meaning:
    """Private elements do not count, since their encoding cannot be known."""
    approval, rest = hashlib.sha256(), hashlib.sha256()
    try:
        dataset = read_whole(content)
        for element in dataset.iterall():
            if not (element.tag.is_private or element.tag.element == 0 or element.tag in _STAMP_TAGS):
                value = _value_of(element, dataset)
                (approval if element.tag.group == _APPROVAL_GROUP else rest).update(b"%x %b\0" % (element.tag, value))
    except Exception:  # What cannot be interpreted is the same only byte for byte.
        rest.update(content)
    return Meaning(approval.hexdigest(), rest.hexdigest())


def _value_of(element: Any, dataset: Any) -> bytes:
    if element is dataset.get(PIXEL_DATA):
        with suppress(Exception):
            return stored_values(dataset).astype("<u4").tobytes()
    return (
        element.value
        if isinstance(element.value, bytes)
        else b""
        if element.VR == "SQ"
        else str(element.value).encode()
    )
