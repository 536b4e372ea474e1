"""RT Structure Sets (DICOM PS3.3 C.8.8.5), as closed contours in patient coordinates."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from cbct2ct.core.radiotherapy import Person, Structure
from cbct2ct.io.dicom.objects import items, person_of, read_object, text
from cbct2ct.io.files import File

_CLOSED = ("CLOSED_PLANAR", "CLOSEDPLANAR_XOR")
_CONTOUR_DATA = 0x30060050


@dataclass(frozen=True, eq=False)
class StructureSet:
    """The structures of an RTSTRUCT, and the scans that they were drawn on."""

    file: File
    uid: str  # The SOP instance UID, by which a plan refers to it.
    person: Person
    series_uids: frozenset[str]  # Of the scans that it was drawn on.
    structures: tuple[Structure, ...]
    skipped: tuple[str, ...]  # The names of points, lines and empty structures.
    points: tuple[Structure, ...] = ()  # Those of them that are one point, such as an isocentre.


def read_structure_set(file: File) -> StructureSet:
    """Read an RTSTRUCT."""
    return read_object(file, "RTSTRUCT", _structure_set)


def _structure_set(dataset: Any, file: File) -> StructureSet:
    frames = items(dataset, "ReferencedFrameOfReferenceSequence")
    only_frame_uid = text(frames[0], "FrameOfReferenceUID") if len(frames) == 1 else ""
    observations = {item.get("ReferencedROINumber"): item for item in items(dataset, "RTROIObservationsSequence")}
    drawings: dict[int, list[Any]] = {}
    for item in dataset.ROIContourSequence:
        drawings.setdefault(int(item.ReferencedROINumber), []).append(item)

    structures, skipped, points = [], [], []
    for roi in dataset.StructureSetROISequence:
        drawn, observed = drawings.get(int(roi.ROINumber), []), observations.get(roi.ROINumber, {})
        colour = np.ravel(drawn[0].get("ROIDisplayColor") or []) if drawn else ()
        contours = [one for item in drawn for one in items(item, "ContourSequence")]
        closed = tuple(contour for contour in _contours(contours, _CLOSED) if len(contour) >= 3)
        structure = Structure(
            name=text(roi, "ROIName"),
            number=int(roi.ROINumber),
            interpreted_type=text(observed, "RTROIInterpretedType").upper(),
            colour_rgb=tuple(map(int, colour)) if len(colour) == 3 else None,
            frame_uid=text(roi, "ReferencedFrameOfReferenceUID") or only_frame_uid or None,
            contours_mm=closed or _contours(contours, ("POINT",)),
            physical_properties={
                text(item, "ROIPhysicalProperty"): float(item.ROIPhysicalPropertyValue)
                for item in items(observed, "ROIPhysicalPropertiesSequence")
                if item.get("ROIPhysicalPropertyValue") is not None
            },
        )
        if closed:
            structures.append(structure)
        else:
            skipped.append(structure.name)
            points += [structure] if len(structure.contours_mm) == 1 else []
    studies = [study for frame in frames for study in items(frame, "RTReferencedStudySequence")]
    scans = {text(one, "SeriesInstanceUID") for study in studies for one in items(study, "RTReferencedSeriesSequence")}
    about = file, text(dataset, "SOPInstanceUID"), person_of(dataset), frozenset(scans - {""})
    return StructureSet(*about, tuple(structures), tuple(skipped), tuple(points))


def _contours(drawn: list[Any], kinds: tuple[str, ...]) -> tuple[np.ndarray, ...]:
    # Parsed from the raw text, which spares pydicom an object a number. A repeated contour would cancel itself.
    texts = dict.fromkeys(
        (item.get_item(_CONTOUR_DATA).value or b"").strip(b"\0 ")
        for item in drawn
        if item.get("ContourGeometricType") in kinds and _CONTOUR_DATA in item
    )
    contours = tuple(np.array(numbers.split(b"\\"), float).reshape(-1, 3) for numbers in texts if numbers)
    if not all(np.isfinite(contour).all() for contour in contours):
        raise ValueError
    return contours
