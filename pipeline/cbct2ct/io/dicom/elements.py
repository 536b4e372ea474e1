"""The elements of a DICOM header, undecoded. Building a pydicom Dataset for each file takes three times as long."""

import io
import zlib
from collections.abc import Set
from typing import Any, NamedTuple

from pydicom import uid
from pydicom.filereader import data_element_generator

from cbct2ct.io.files import has_dicom_marker

PIXEL_DATA = 0x7FE00010
_STORED_CLASS, _TRANSFER_SYNTAX = 0x00020002, 0x00020010
_PLAIN_SYNTAXES = ("", uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian)
_UNDEFINED_LENGTH = 0xFFFFFFFF
_MAX_DEFLATED_HEADER_BYTES = 1 << 24


class Elements(NamedTuple):
    by_tag: dict[int, Any]  # pydicom's raw elements.
    stored_class: str  # The SOP class that the file meta gives.
    little_endian: bool
    stopped_at: int  # The tag at which reading stopped, or 0 at the end of the file.
    plain_pixels: range | None  # Where the file holds uncompressed little-endian pixels.


def read_elements(stream: Any, *, wanted: list[Any], stop_at: Set[int]) -> Elements:
    """Read up to the pixels, or up to any tag in `stop_at`."""
    stream.seek(0)
    if not has_dicom_marker(stream.read(132)):
        stream.seek(0)
    meta = {
        int(element.tag): element.value
        for element in data_element_generator(stream, _is_implicit(stream), True, lambda tag, *_: tag >> 16 != 2)
    }
    stored_class, syntax = ((meta.get(tag) or b"").strip(b"\0 ").decode() for tag in (_STORED_CLASS, _TRANSFER_SYNTAX))
    if syntax == uid.DeflatedExplicitVRLittleEndian:
        inflater = zlib.decompressobj(-zlib.MAX_WBITS)
        stream = io.BytesIO(inflater.decompress(stream.read(_MAX_DEFLATED_HEADER_BYTES), _MAX_DEFLATED_HEADER_BYTES))
    little_endian = syntax != uid.ExplicitVRBigEndian and not _peek(stream).startswith(b"\x00\x08")
    stops = {PIXEL_DATA, *stop_at}
    stopped_at, value = 0, range(0)

    def stop(tag: int, _vr: str | None, length: int) -> bool:
        nonlocal stopped_at, value
        if int(tag) not in stops:
            return False
        stopped_at, value = int(tag), range(stream.tell(), stream.tell() + length)
        return True

    elements = data_element_generator(stream, _is_implicit(stream), little_endian, stop, specific_tags=wanted)
    by_tag = {int(element.tag): element for element in elements}
    plain = syntax in _PLAIN_SYNTAXES and little_endian and value.stop - value.start != _UNDEFINED_LENGTH
    return Elements(by_tag, stored_class, little_endian, stopped_at, value if plain else None)


def _peek(stream: Any) -> bytes:
    start = stream.read(6)
    stream.seek(-len(start), io.SEEK_CUR)
    return start


def _is_implicit(stream: Any) -> bool:
    """Judged from the next element, as pydicom does: a file may have no transfer syntax, or the wrong one."""
    vr = _peek(stream)[4:]
    return not (vr.isalpha() and vr.isupper())
