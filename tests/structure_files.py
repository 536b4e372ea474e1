"""Small RTSTRUCT files, made with pydicom alone."""

import numpy as np
from pydicom import uid

from dicom_files import decimals, dicom_object, item, uid_of


def ellipse(z, half_width, half_depth=None, *, centre=(0, 0), points=90):
    angles = np.linspace(0, 2 * np.pi, points, endpoint=False)
    x, y = centre[0] + half_width * np.cos(angles), centre[1] + (half_depth or half_width) * np.sin(angles)
    return np.column_stack([x, y, np.full(points, z)])


def structure_set(structures, *, frame="cbct", drawn_on="cbct", patient="ID-4711", name="rs"):
    """`structures` are (name, interpreted type, contours). `frame` and `drawn_on` are names as in `ct_slices`."""
    frame_uid = uid_of(patient, frame, "frame")
    study = item(RTReferencedSeriesSequence=[item(SeriesInstanceUID=uid_of(patient, drawn_on, "series"))])
    numbered = list(enumerate(structures, start=5))
    return dicom_object(
        uid.RTStructureSetStorage,
        "RTSTRUCT",
        name=name,
        patient=patient,
        StructureSetLabel="plan",
        ReferencedFrameOfReferenceSequence=[item(FrameOfReferenceUID=frame_uid, RTReferencedStudySequence=[study])],
        StructureSetROISequence=[
            item(ROINumber=number, ROIName=title, ReferencedFrameOfReferenceUID=frame_uid)
            for number, (title, _, _) in numbered
        ],
        # In another order, as only the numbers tie the three sequences together.
        ROIContourSequence=[
            item(ReferencedROINumber=number, ROIDisplayColor=[0, 128, number], ContourSequence=list(map(_item, drawn)))
            for number, (_, _, drawn) in reversed(numbered)
        ],
        RTROIObservationsSequence=[
            item(ReferencedROINumber=number, RTROIInterpretedType=kind) for number, (_, kind, _) in reversed(numbered)
        ],
    )


def _item(contour):
    kind = "POINT" if len(contour) == 1 else "CLOSED_PLANAR"
    return item(ContourGeometricType=kind, NumberOfContourPoints=len(contour), ContourData=decimals(np.ravel(contour)))
