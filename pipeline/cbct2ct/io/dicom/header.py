"""One DICOM file's header. Values are taken as raw bytes, which is fast and forgives what anonymisers leave."""

import contextlib
import io
import re
from functools import lru_cache
from typing import IO, Any, NamedTuple

from pydicom import uid
from pydicom.charset import convert_encodings, decode_bytes
from pydicom.datadict import tag_for_keyword
from pydicom.dataset import Dataset
from pydicom.filereader import read_partial

from cbct2ct.checks import limits
from cbct2ct.core.radiotherapy import Person
from cbct2ct.io.files import File, has_dicom_marker, may_be_dicom

PIXEL_DATA, UNDEFINED_LENGTH = 0x7FE00010, 0xFFFFFFFF
_PLAIN_SYNTAXES = (None, uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian)
OWN_COMMENT, OWN_ESTIMATE = "Synthetic CT. Made by research software", "ESTIMATE, "
CT_CLASSES = (uid.CTImageStorage, uid.EnhancedCTImageStorage, uid.LegacyConvertedEnhancedCTImageStorage)


class Labels(NamedTuple):
    """The text attributes that the files of a series usually share, under their DICOM keywords."""

    SOPClassUID: str = ""
    Modality: str = ""
    ImageType: str = ""
    PatientID: str = ""
    PatientName: str = ""
    PatientBirthDate: str = ""
    PatientSex: str = ""
    PatientPosition: str = ""
    AnatomicalOrientationType: str = ""
    StudyInstanceUID: str = ""
    SeriesInstanceUID: str = ""
    FrameOfReferenceUID: str = ""
    AcquisitionDate: str = ""
    SeriesDate: str = ""
    ContentDate: str = ""
    StudyDate: str = ""
    SeriesTime: str = ""
    Manufacturer: str = ""
    ManufacturerModelName: str = ""
    StationName: str = ""
    SoftwareVersions: str = ""
    SeriesDescription: str = ""
    ProtocolName: str = ""
    ImageComments: str = ""
    ScanOptions: str = ""
    RescaleType: str = ""
    LossyImageCompression: str = ""
    SyntheticData: str = ""

    @property
    def is_ours(self) -> bool:
        """Whether cbct2ct wrote the file. A system that exports it again may put in its own software's name."""
        is_described = self.ImageComments.startswith(OWN_COMMENT) or self.SeriesDescription.startswith(OWN_ESTIMATE)
        return is_described or self.SoftwareVersions.startswith("cbct2ct")

    @property
    def person(self) -> Person:
        """Whom the file names."""
        return Person.of(self.PatientID, self.PatientName, self.PatientBirthDate, self.PatientSex)


class Storage(NamedTuple):
    """How a file holds its pixels."""

    rows: int
    columns: int
    bits_allocated: int
    bits_stored: int
    signed: bool
    padding: tuple[int, int] | None  # The two ends of its range, as unsigned numbers.
    offset: int | None  # Of plain little-endian pixels in the file; None if they need a decoder.


class Slice(NamedTuple):
    """One frame of an image file: where it lies, and how its values become HU."""

    file: File
    frame: int
    storage: Storage
    position_mm: tuple[float, ...]
    orientation: tuple[float, ...]
    pixel_spacing_mm: tuple[float, ...]  # Between rows, then between columns.
    slope: float
    intercept: float


class Header(NamedTuple):
    """What one file says of itself, or its `fault`."""

    file: File
    labels: Labels
    slices: tuple[Slice, ...] = ()  # Of a CT-like image only.
    fault: str | None = None
    cut_short: bool = False  # It ends within the header, so its labels may be incomplete.
    uid: str = ""  # The SOP instance UID.


def _tag(keyword: str) -> int:
    return int(tag_for_keyword(keyword) or 0)


_LABEL_TAGS = [_tag(keyword) for keyword in Labels._fields]
_PLANE = ("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing", "RescaleSlope", "RescaleIntercept")
_PLANE_GROUPS = ("PlanePosition", "PlaneOrientation", "PixelMeasures", *["PixelValueTransformation"] * 2)
_PLANE_TAGS = [_tag(keyword) for keyword in _PLANE]
_STORAGE = "SamplesPerPixel Rows Columns BitsAllocated BitsStored PixelRepresentation PixelPaddingValue"
_STORAGE += " PixelPaddingRangeLimit"
_STORAGE_TAGS = [_tag(keyword) for keyword in _STORAGE.split()]
_CHARSET, _FRAMES, _LUT = _tag("SpecificCharacterSet"), _tag("NumberOfFrames"), _tag("ModalityLUTSequence")
_UID = _tag("SOPInstanceUID")
_PER_FRAME, _SHARED = _tag("PerFrameFunctionalGroupsSequence"), _tag("SharedFunctionalGroupsSequence")
_WANTED: list[Any] = [*_LABEL_TAGS, *_PLANE_TAGS, *_STORAGE_TAGS, _FRAMES, _LUT, _PER_FRAME, _SHARED, _UID]
# Where the bulk of a DICOMDIR or an RT object begins; parsing it can take seconds. A CT can have these too.
_BULK = frozenset(map(_tag, ("DirectoryRecordSequence", "StructureSetLabel", "RTPlanLabel")))
_BULK |= {_tag("TreatmentSessionBeamSequence")}
_USUAL_HEADER_BYTES = 16384
# A copy that broke off can leave the rest of a file as zeros, which pydicom would parse as millions of elements.
ZERO_FILL = bytes(1 << 18)
LOSSY_SYNTAXES = (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit, uid.JPEGLSNearLossless)
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_DELIMITERS = set(b"\\^=")


def read_header(stream: IO[bytes], file: File) -> Header | None:
    """Read as much of a header as can be read. None for a file that is not DICOM."""
    start = stream.read(_USUAL_HEADER_BYTES)
    if not may_be_dicom(start):
        return None
    header, content = Header(file, Labels(), cut_short=True), start
    for attempt, stop_at in enumerate((_BULK, _BULK, frozenset[int]())):
        if attempt == 1:
            content += stream.read(limits.MAX_HEADER_BYTES)
            content = content[: zeros + 16] if (zeros := content.find(ZERO_FILL)) >= 0 else content
        with contextlib.suppress(Exception):  # pydicom raises a dozen unrelated types on damaged bytes.
            dataset, stopped_at, value = _read_until(io.BytesIO(content), stop_at)
            header = _interpret(dataset, file, value if stopped_at == PIXEL_DATA else None)
            if not header.cut_short and (stopped_at or attempt):
                own_uid = dataset.get_item(_UID).value if _UID in dataset else None
                header = header._replace(uid=(own_uid or b"").strip(b"\0 ").decode("latin-1"))
                break
    return header if has_dicom_marker(start) or header.labels.SOPClassUID or header.labels.Modality else None


def _read_until(stream: Any, stop_at: frozenset[int]) -> tuple[Any, int, range]:
    """The elements before the pixels or a tag of `stop_at`; that tag, or 0 at the end; and where its value lies."""
    stopped_at, value = 0, range(0)

    def stop(tag: int, _vr: str | None, length: int) -> bool:
        nonlocal stopped_at, value
        if (tag := int(tag)) == PIXEL_DATA or tag in stop_at:
            stopped_at, value = tag, range(stream.tell(), stream.tell() + length)
        return tag == stopped_at != 0

    stream.seek(0)
    return read_partial(stream, stop, force=True, specific_tags=_WANTED), stopped_at, value


def _interpret(dataset: Any, file: File, pixels: range | None) -> Header:
    raw = {int(tag): element.value for tag, element in dataset.items() if tag != _CHARSET}
    charsets = dataset.get("SpecificCharacterSet") or ""
    labels = _labels(tuple(convert_encodings(charsets)), tuple([raw.get(tag) or b"" for tag in _LABEL_TAGS]))
    if not labels.SOPClassUID:
        labels = labels._replace(SOPClassUID=str(dataset.file_meta.get("MediaStorageSOPClassUID") or ""))
    is_ct = labels.SOPClassUID in CT_CLASSES or (labels.Modality == "CT" and _PLANE_TAGS[0] in raw)
    if pixels is None:
        maybe_ct = labels.Modality in ("", "C") and uid.CTImageStorage.startswith(labels.SOPClassUID)
        return Header(file, labels, cut_short=is_ct or maybe_ct)
    byte_order: Any = "little" if dataset.original_encoding[1] else "big"
    samples, rows, columns, allocated, stored, signed, padding, padding_limit = (
        int.from_bytes(value[:2], byte_order) if (value := raw.get(tag)) else None for tag in _STORAGE_TAGS
    )
    if not is_ct or "LOCALIZER" in labels.ImageType.upper() or (samples or 1) > 1:
        return Header(file, labels)
    if not (rows and columns and allocated in (8, 16, 32)) or raw.get(_LUT):
        return Header(file, labels, fault="does not store its pixels as CT images do")

    if (syntax := dataset.file_meta.get("TransferSyntaxUID") or None) in LOSSY_SYNTAXES:
        labels = labels._replace(LossyImageCompression="01")
    is_plain = byte_order == "little" and syntax in _PLAIN_SYNTAXES
    padded = None if padding is None else (padding, padding if padding_limit is None else padding_limit)
    pixels = pixels if is_plain and len(pixels) != UNDEFINED_LENGTH else None
    offset = None if pixels is None else pixels.start
    storage = Storage(rows, columns, allocated, min(stored or allocated, allocated), bool(signed), padded, offset)
    try:
        planes = [[raw.get(tag) for tag in _PLANE_TAGS]]
        if _PER_FRAME in raw:
            planes, units = _enhanced_planes(dataset), _enhanced_units(dataset)
            labels = labels._replace(RescaleType=units or labels.RescaleType)
        slices = tuple(_slice(file, frame, storage, plane) for frame, plane in enumerate(planes))
        if not slices or len(slices) != int((raw.get(_FRAMES) or b"").strip(b"\0 ") or 1):
            raise ValueError
    except ValueError:
        return Header(file, labels, fault="lacks a valid position, orientation, pixel spacing or rescale slope")
    expected_bytes = len(slices) * rows * columns * allocated // 8
    if max(file.size, expected_bytes) > limits.MAX_DICOM_FILE_BYTES:
        return Header(file, labels, fault=f"is past the limit of {limits.MAX_DICOM_FILE_BYTES / 1e9:g} GB a file")
    if pixels is not None and min(pixels.stop, file.size) - pixels.start < expected_bytes:
        return Header(file, labels, fault="is truncated")
    if pixels is not None and len(pixels) >= expected_bytes + rows * allocated // 8:
        return Header(file, labels, fault="holds more pixels than its rows and columns say")
    return Header(file, labels, slices)


@lru_cache(maxsize=1024)
def _labels(encodings: tuple[str, ...], values: tuple[bytes, ...]) -> Labels:
    return Labels(*(_CONTROL.sub(" ", decode_bytes(value, encodings, _DELIMITERS)).strip() for value in values))


def _enhanced_planes(dataset: Dataset) -> list[list[bytes | None]]:
    """Each frame's plane attributes: from its own functional groups, else the shared ones, else the top level."""
    shared = list(dataset.get("SharedFunctionalGroupsSequence") or [])

    def find(frame: Dataset, group: str, tag: int) -> bytes | None:
        items = [item for groups in (frame, *shared) for item in groups.get(f"{group}Sequence") or []]
        return next((item.get_item(tag).value for item in (*items, dataset) if tag in item), None)

    return [
        [find(frame, group, tag) for group, tag in zip(_PLANE_GROUPS, _PLANE_TAGS, strict=True)]
        for frame in dataset.PerFrameFunctionalGroupsSequence
    ]


def _enhanced_units(dataset: Dataset) -> str:
    groups = [*dataset.PerFrameFunctionalGroupsSequence, *(dataset.get("SharedFunctionalGroupsSequence") or [])]
    units = {one.get("RescaleType") for group in groups for one in group.get("PixelValueTransformationSequence") or []}
    return min(map(str, units - {"HU", "", None}), default="")


@lru_cache(maxsize=64)
def _numbers(value: bytes | None, count: int) -> tuple[float, ...]:
    numbers = tuple(map(float, (value or b"").strip(b"\0").split(b"\\")))
    if len(numbers) != count or not all(abs(number) < 1e9 for number in numbers):
        raise ValueError
    return numbers


def _slice(file: File, frame: int, storage: Storage, plane: list[bytes | None]) -> Slice:
    position, orientation, spacing, slope, intercept = plane
    rescale = _numbers(slope or b"1", 1) + _numbers(intercept or b"0", 1)
    found = Slice(file, frame, storage, _numbers(position, 3), _numbers(orientation, 6), _numbers(spacing, 2), *rescale)
    if found.slope == 0 or min(found.pixel_spacing_mm) <= 0:
        raise ValueError
    return found
