"""RT Structure Sets (DICOM PS3.3 C.8.8.5), as closed contours in patient coordinates."""

from dataclasses import dataclass, field
from typing import IO, Any

import numpy as np

from cbct2ct.errors import InputError
from cbct2ct.io.files import File

_CLOSED = ("CLOSED_PLANAR", "CLOSEDPLANAR_XOR")
_CONTOUR_DATA = 0x30060050
_UNDEFINED_LENGTH = 0xFFFFFFFF


@dataclass(frozen=True, eq=False)
class Structure:
    name: str
    number: int
    interpreted_type: str  # Such as EXTERNAL, PTV or ORGAN; empty if the file gives none.
    colour_rgb: tuple[int, ...] | None
    frame_uid: str | None
    # Each is (points, 3) in LPS. A contour inside another is a hole, as `masks.contours.rasterise` draws it.
    contours_mm: tuple[np.ndarray, ...] = field(repr=False)


@dataclass(frozen=True, eq=False)
class StructureSet:
    file: File
    uid: str  # The SOP instance UID, by which a plan refers to it.
    patient_id: str = field(repr=False)
    series_uids: frozenset[str]  # Of the scans that it was drawn on.
    structures: tuple[Structure, ...]
    skipped: tuple[str, ...]  # The names of points, lines and empty structures.


def read_structure_set(stream: IO[bytes], file: File) -> StructureSet:
    import pydicom  # Here, so that cases of NIfTI files can name these types without the cost.

    import cbct2ct.io.dicom.header  # noqa: F401 (it silences pydicom's warnings, which can quote a patient's name)

    try:
        dataset = pydicom.dcmread(stream, force=True)  # type: ignore[arg-type]
        if dataset.get("Modality") == "RTSTRUCT":
            _require_whole(dataset)
            return _structure_set(dataset, file)
    except Exception as error:  # pydicom raises a dozen unrelated types on damaged bytes.
        raise InputError(f"The structure set {file} is truncated or damaged. Export it again.") from error
    raise InputError(f"{file} is not a DICOM structure set. Give the RTSTRUCT file.")


def _require_whole(dataset: Any) -> None:
    """pydicom reads a sequence that is cut short as a shorter one, which would lose contours in silence."""
    for element in dataset.elements():
        if element.is_raw and len(element.value or b"") < element.length < _UNDEFINED_LENGTH:
            raise EOFError


def _structure_set(dataset: Any, file: File) -> StructureSet:
    frames = dataset.get("ReferencedFrameOfReferenceSequence") or []
    only_frame_uid = frames[0].get("FrameOfReferenceUID") if len(frames) == 1 else None
    observations = dataset.get("RTROIObservationsSequence") or []
    types = {item.get("ReferencedROINumber"): item.get("RTROIInterpretedType") for item in observations}
    drawings: dict[int, list[Any]] = {}
    for item in dataset.ROIContourSequence:
        drawings.setdefault(int(item.ReferencedROINumber), []).append(item)

    structures = []
    for roi in dataset.StructureSetROISequence:
        items = drawings.get(int(roi.ROINumber), [])
        colour = np.ravel(items[0].get("ROIDisplayColor") or []) if items else ()
        structures.append(
            Structure(
                name=str(roi.get("ROIName") or "").strip(),
                number=int(roi.ROINumber),
                interpreted_type=str(types.get(roi.ROINumber) or "").strip().upper(),
                colour_rgb=tuple(map(int, colour)) if len(colour) == 3 else None,
                frame_uid=str(roi.get("ReferencedFrameOfReferenceUID") or only_frame_uid or "") or None,
                contours_mm=_closed_contours([one for item in items for one in item.get("ContourSequence") or []]),
            )
        )
    return StructureSet(
        file=file,
        uid=str(dataset.get("SOPInstanceUID") or ""),
        patient_id=str(dataset.get("PatientID") or "").strip(),
        series_uids=frozenset(
            str(series.SeriesInstanceUID)
            for frame in frames
            for study in frame.get("RTReferencedStudySequence") or []
            for series in study.get("RTReferencedSeriesSequence") or []
            if series.get("SeriesInstanceUID")
        ),
        structures=tuple(structure for structure in structures if structure.contours_mm),
        skipped=tuple(structure.name for structure in structures if not structure.contours_mm),
    )


def _closed_contours(items: list[Any]) -> tuple[np.ndarray, ...]:
    # Parsed from the raw text, which spares pydicom an object a number. A repeated contour would cancel itself.
    texts = dict.fromkeys(
        (item.get_item(_CONTOUR_DATA).value or b"").strip(b"\0 ")
        for item in items
        if item.get("ContourGeometricType") in _CLOSED and _CONTOUR_DATA in item
    )
    contours = [np.array(text.split(b"\\"), float).reshape(-1, 3) for text in texts if text]
    if not all(np.isfinite(contour).all() for contour in contours):
        raise ValueError
    return tuple(contour for contour in contours if len(contour) >= 3)
