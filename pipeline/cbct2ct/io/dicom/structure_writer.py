"""Structures on a written CT series, as an unapproved RT Structure Set."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from pydicom import uid
from pydicom.dataset import Dataset

from cbct2ct.core.radiotherapy import Structure
from cbct2ct.io.dicom.writer import WrittenSeries, decimals, derived_object, image_references, item, write_object

_STUDY_CLASS = "1.2.840.10008.3.1.2.3.1"  # Retired, but what planning systems expect here.


def write_structure_set(structures: Sequence[Structure], series: WrittenSeries, path: Path) -> None:
    """Write structures that were drawn on `series`. Each contour must lie in one of its slices."""
    write_object(structure_set_object(structures, series), path)


def structure_set_object(structures: Sequence[Structure], series: WrittenSeries) -> Dataset:
    """Build what `write_structure_set` writes."""
    ct, description = series.attributes, "Carried from the planning CT, to be reviewed"
    dataset = derived_object(
        series.inherited, uid.RTStructureSetStorage, "RTSTRUCT", number=9002, description=description
    )
    del dataset.ContentDate, dataset.ContentTime  # A structure set has its own.
    if not all(structure.name.isascii() for structure in structures):
        dataset.SpecificCharacterSet = "ISO_IR 192"
    images = image_references(series.slice_uids)
    drawn_on = item(SeriesInstanceUID=ct.SeriesInstanceUID, ContourImageSequence=images)
    study = item(ReferencedSOPClassUID=_STUDY_CLASS, ReferencedSOPInstanceUID=ct.StudyInstanceUID)
    study.RTReferencedSeriesSequence = [drawn_on]
    frame = item(FrameOfReferenceUID=ct.FrameOfReferenceUID, RTReferencedStudySequence=[study])
    dataset.StructureSetLabel, dataset.ApprovalStatus, dataset.OperatorsName = "sCT unapproved", "UNAPPROVED", None
    dataset.StructureSetDate, dataset.StructureSetTime = ct.SeriesDate, ct.SeriesTime
    dataset.ReferencedFrameOfReferenceSequence = [frame]
    dataset.StructureSetROISequence = [_roi(one, ct.FrameOfReferenceUID) for one in structures]
    dataset.ROIContourSequence = [_drawing(one, series, images) for one in structures]
    dataset.RTROIObservationsSequence = [_observation(one) for one in structures]
    return dataset


def _roi(structure: Structure, frame_uid: str) -> Dataset:
    named = {"ROINumber": structure.number, "ROIName": structure.name[:64]}
    return item(**named, ReferencedFrameOfReferenceUID=frame_uid, ROIGenerationAlgorithm="AUTOMATIC")


def _drawing(structure: Structure, series: WrittenSeries, images: list[Dataset]) -> Dataset:
    contours = []
    for points_mm in structure.contours_mm:
        index = series.grid.TransformPhysicalPointToIndex(points_mm[0].tolist())[2]
        (z,) = decimals(series.grid.TransformIndexToPhysicalPoint((0, 0, index))[2:])
        contour = item(ContourImageSequence=[images[index]], ContourGeometricType="CLOSED_PLANAR")
        contour.NumberOfContourPoints = len(points_mm)
        # As ready text, which spares pydicom an object a number. An implicit VR is not written, so any will do.
        numbers = "\\".join([f"%.2f\\%.2f\\{z}"] * len(points_mm)) % tuple(points_mm[:, :2].ravel().tolist())
        contour.add_new("ContourData", "OB", (numbers + " " * (len(numbers) % 2)).encode())
        contours.append(contour)
    colour = np.clip(structure.colour_rgb or (255, 255, 0), 0, 255).tolist()
    return item(ReferencedROINumber=structure.number, ROIDisplayColor=colour, ContourSequence=contours)


def _observation(structure: Structure) -> Dataset:
    properties = [
        item(ROIPhysicalProperty=name, ROIPhysicalPropertyValue=decimals([value]))
        for name, value in structure.physical_properties.items()
        if name != "ELEM_FRACTION"  # It would need its table of elements.
    ]
    observation = item(ObservationNumber=structure.number, ReferencedROINumber=structure.number, ROIInterpreter=None)
    observation.RTROIInterpretedType = structure.interpreted_type
    if properties:
        observation.ROIPhysicalPropertiesSequence = properties
    return observation
