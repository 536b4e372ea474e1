"""RT Structure Sets (DICOM PS3.3 C.8.8.5 to C.8.8.8), as closed contours in patient coordinates."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cbct2ct.checks import limits
from cbct2ct.checks.dose import FLATTENED_STRUCTURE, OPEN_CONTOURS, UNUSABLE_STRUCTURE
from cbct2ct.core.findings import Check
from cbct2ct.core.radiotherapy import PLANE_TOLERANCE_MM, Person, Source, Structure, area_vectors
from cbct2ct.io.dicom.objects import items, person_of, read_object, referenced_uids, source_of, text
from cbct2ct.io.dicom.series import Series
from cbct2ct.io.files import File

_CLOSED = ("CLOSED_PLANAR", "CLOSEDPLANAR_XOR")
_CONTOUR_DATA = 0x30060050
_MOST_BEND_MM, _THINNEST_SLAB_MM = 2.5, 0.1


@dataclass(frozen=True, eq=False)
class StructureSet:
    """The structures of an RTSTRUCT, and the scans that they were drawn on."""

    file: File
    source: Source
    person: Person
    approval: str
    images_by_series: Mapping[str, frozenset[str]]  # What it was drawn on, by series UID; that may be empty.
    structures: tuple[Structure, ...]
    skipped: tuple[str, ...]  # The names of points, lines and empty structures.
    points: tuple[Structure, ...] = ()  # Those of them that are one point, such as an isocentre.
    unusable: tuple[Structure, ...] = ()  # Those whose contours cannot be drawn. `checks` says why.
    checks: tuple[Check, ...] = ()

    def images_of(self, series: Series) -> frozenset[str]:
        """The images of this series that it lists."""
        own = [images for images in self.images_by_series.values() if images & series.instance_uids]
        return self.images_by_series.get(series.uid) or (own[0] if own else frozenset())

    def drawn_on(self, series: Series) -> bool:
        """Whether it refers to this very series."""
        return series.uid in self.images_by_series or bool(self.images_of(series))

    def frames(self) -> set[str]:
        """The frames of reference of its structures."""
        return {one.frame_uid for one in (*self.structures, *self.points) if one.frame_uid}


class _UnusableError(Exception):
    """A structure's contours cannot be drawn."""


def read_structure_set(file: File) -> StructureSet:
    """Read an RTSTRUCT. A structure that cannot be drawn is left out, and never stops the others."""
    return read_object(file, "RTSTRUCT", _structure_set)


def _structure_set(dataset: Any, file: File) -> StructureSet:
    frames = items(dataset, "ReferencedFrameOfReferenceSequence")
    only_frame_uid = (
        text(frames[0], "FrameOfReferenceUID") if len(frames) == 1 else text(dataset, "FrameOfReferenceUID")
    )
    observations = {item.get("ReferencedROINumber"): item for item in items(dataset, "RTROIObservationsSequence")}
    drawings: dict[int, list[Any]] = {}
    for item in dataset.ROIContourSequence:
        drawings.setdefault(int(item.ReferencedROINumber), []).append(item)
    structures, skipped, points, unusable, checks = [], [], [], [], []
    for roi in dataset.StructureSetROISequence:
        drawn = drawings.get(int(roi.ROINumber), [])
        structure = _described(roi, drawn, observations.get(roi.ROINumber, {}), only_frame_uid)
        contours = [one for item in drawn for one in items(item, "ContourSequence")]
        try:
            closed, bend_mm = _in_planes([one for one in _contours(contours, _CLOSED) if len(one) >= 3])
            lines = _contours(contours, ("OPEN_PLANAR", "OPEN_NONPLANAR")) if closed else ()
            point = () if closed else _contours(contours, ("POINT",))
        except _UnusableError as error:
            unusable.append(structure)
            checks.append(UNUSABLE_STRUCTURE(structure.number, error))
            continue
        if closed:
            slab_mm = float(contours[0].get("ContourSlabThickness") or 0)
            structures.append(
                replace(structure, contours_mm=closed, slab_mm=slab_mm if slab_mm >= _THINNEST_SLAB_MM else None)
            )
            opened = sum(len(one) >= 3 for one in lines)
            checks += [OPEN_CONTOURS(structure.number, opened)] * bool(opened)
            checks += [FLATTENED_STRUCTURE(structure.number, bend_mm)] * bool(bend_mm)
        else:
            skipped.append(structure.name)
            points += [replace(structure, contours_mm=point)] * (len(point) == 1)
    source = source_of(dataset, text(dataset, "StructureSetLabel"), text(dataset, "StructureSetDate"))
    about = file, source, person_of(dataset), text(dataset, "ApprovalStatus").upper(), _drawn_on(dataset, frames)
    return StructureSet(*about, tuple(structures), tuple(skipped), tuple(points), tuple(unusable), tuple(checks))


def _drawn_on(dataset: Any, frames: list[Any]) -> dict[str, frozenset[str]]:
    """The series reference is optional. Without it, the contours may still name their images."""
    studies = [study for frame in frames for study in items(frame, "RTReferencedStudySequence")]
    scans = [one for study in studies for one in items(study, "RTReferencedSeriesSequence")]
    if found := {text(one, "SeriesInstanceUID"): referenced_uids(one, "ContourImageSequence") for one in scans}:
        return found
    contours = [one for item in dataset.ROIContourSequence for one in items(item, "ContourSequence")]
    images = frozenset[str]().union(*(referenced_uids(one, "ContourImageSequence") for one in contours))
    return {"": images} if images else {}


def _described(roi: Any, drawn: list[Any], observed: Any, only_frame_uid: str) -> Structure:
    colour = np.ravel(drawn[0].get("ROIDisplayColor") or []) if drawn else ()
    return Structure(
        name=text(roi, "ROIName"),
        number=int(roi.ROINumber),
        interpreted_type=text(observed, "RTROIInterpretedType").upper(),
        colour_rgb=tuple(map(int, colour)) if len(colour) == 3 else None,
        frame_uid=text(roi, "ReferencedFrameOfReferenceUID") or only_frame_uid or None,
        contours_mm=(),
        physical_properties={
            text(item, "ROIPhysicalProperty"): float(item.ROIPhysicalPropertyValue)
            for item in items(observed, "ROIPhysicalPropertiesSequence")
            if item.get("ROIPhysicalPropertyValue") is not None
        },
    )


def _contours(drawn: list[Any], kinds: tuple[str, ...]) -> tuple[np.ndarray, ...]:
    # Parsed from the raw text, which spares pydicom an object a number. A repeated contour would cancel itself.
    by_text = {
        (item.get_item(_CONTOUR_DATA).value or b"").strip(b"\0 "): item.get("ContourOffsetVector") or 0
        for item in drawn
        if item.get("ContourGeometricType") in kinds and _CONTOUR_DATA in item
    }
    try:
        contours = tuple(
            np.array(numbers.split(b"\\"), float).reshape(-1, 3) + np.array(offset_mm, float)
            for numbers, offset_mm in by_text.items()
            if numbers
        )
    except ValueError:
        raise _UnusableError("its Contour Data are not triplets of numbers") from None
    points_mm = np.concatenate(contours or [np.zeros((1, 3))])
    if not np.abs(points_mm).max() <= limits.MAX_COORDINATE_MM:
        raise _UnusableError(f"it has a point past the limit of {limits.MAX_COORDINATE_MM:,.0f} mm from the origin")
    if np.ptp(points_mm, axis=0).max() > limits.MAX_STRUCTURE_SIDE_MM:
        raise _UnusableError(f"it is past the limit of {limits.MAX_STRUCTURE_SIDE_MM:,.0f} mm across")
    return contours


def _in_planes(contours: list[np.ndarray]) -> tuple[tuple[np.ndarray, ...], float]:
    """The contours in parallel planes, and the largest bend in mm that had to be flattened for that."""
    if all(np.ptp(contour[:, 2]) <= 1e-3 for contour in contours):
        return tuple(contours), 0.0
    areas = area_vectors(contours)
    if not (sizes := np.linalg.norm(areas, axis=1)).any():
        return (), 0.0
    normals = areas[sizes > 0] / sizes[sizes > 0, None]
    # The normal that leaves most contours flat: the slices' usual one, or that of one of the largest contours.
    trials = [np.array([0.0, 0, 1]), *normals[np.argsort(-sizes[sizes > 0])[:5]]]
    bends = [np.array([np.ptp(contour @ normal) for contour in contours]) for normal in trials]
    best = min(range(len(trials)), key=lambda n: (np.count_nonzero(bends[n] > PLANE_TOLERANCE_MM), bends[n].sum()))
    normal, is_bent = trials[best], bends[best] > 2 * PLANE_TOLERANCE_MM
    if bends[best].max() > _MOST_BEND_MM:
        raise _UnusableError("its contours do not lie in parallel planes")
    heights_mm = np.array([np.median(contour @ normal) for contour in contours])
    levels_mm = np.unique(heights_mm[~is_bent].round(2))
    if len(levels_mm) > 1:  # A bent contour belongs on the slice that it touches.
        gap_mm = np.quantile(np.diff(levels_mm), 0.25, method="lower")
        on_slice_mm = levels_mm[0] + np.round((heights_mm - levels_mm[0]) / gap_mm) * gap_mm
        heights_mm = np.where(np.abs(on_slice_mm - heights_mm) <= bends[best], on_slice_mm, heights_mm)
    flat = (one + np.outer(mm - one @ normal, normal) for one, mm in zip(contours, heights_mm, strict=True))
    return tuple(flat), float(bends[best].max()) * bool(is_bent.any())
