"""Our estimates for a planning system: a dose as an RT Dose, and the fit of the bones as a Spatial Registration."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from pydicom import uid
from pydicom.dataset import Dataset
from pydicom.tag import Tag

from cbct2ct.core.radiotherapy import Source
from cbct2ct.io.dicom.header import OWN_ESTIMATE
from cbct2ct.io.dicom.series import Series
from cbct2ct.io.dicom.writer import (
    WrittenSeries,
    code,
    decimals,
    derived_object,
    image_references,
    inherited_attributes,
    item,
    plain,
    plane_attributes,
    usable_uid,
    write_object,
)

# In 16 bits, whose steps are about a milligray. Some checkers and readers fail on 32.
_HIGHEST_STORED = 65_000
_IDENTITY, _BY_IMAGES = ("125021", "Frame of Reference Identity"), ("125024", "Image Content-based Alignment")


def write_dose(dose: sitk.Image, path: Path, *, like: Dataset, plans: Sequence[Source], meaning: str) -> None:
    """Write a dose in Gy, on an axial grid, for the patient and in the frame of `like`. `meaning` says what it is."""
    write_object(dose_object(dose, like=like, plans=plans, meaning=meaning), path)


def dose_object(dose: sitk.Image, *, like: Dataset, plans: Sequence[Source], meaning: str) -> Dataset:
    """Build what `write_dose` writes."""
    gy, label = sitk.GetArrayViewFromImage(dose), plain(OWN_ESTIMATE + meaning)[:64]
    scaling = f"{max(float(gy.max()), 1e-3) / _HIGHEST_STORED:.6e}"
    dataset = derived_object(like, uid.RTDoseStorage, "RTDOSE", number=9003, description=label)
    dataset.update(item(**plane_attributes(dose), ImagePositionPatient=decimals(dose.GetOrigin()), OperatorsName=None))
    dataset.update(item(SamplesPerPixel=1, PhotometricInterpretation="MONOCHROME2", PixelRepresentation=0))
    dataset.update(item(BitsAllocated=16, BitsStored=16, HighBit=15, NumberOfFrames=len(gy)))
    dataset.FrameIncrementPointer = Tag("GridFrameOffsetVector")
    dataset.GridFrameOffsetVector = decimals(np.arange(len(gy)) * dose.GetSpacing()[2])
    dataset.update(item(DoseUnits="GY", DoseType="PHYSICAL", DoseComment=label, DoseGridScaling=scaling))
    dataset.DoseSummationType = "MULTI_PLAN" if len(plans) > 1 else "PLAN"
    dataset.ReferencedRTPlanSequence = [
        item(ReferencedSOPClassUID=plan.sop_class or uid.RTPlanStorage, ReferencedSOPInstanceUID=plan.uid)
        for plan in plans
    ]
    dataset.add_new("PixelData", "OW", np.rint(np.divide(gy, float(scaling), dtype=float)).astype("<u2").tobytes())
    return dataset


def write_registration(sct_to_ct: np.ndarray, path: Path, *, sct: WrittenSeries, ct: Series) -> None:
    """Write the rigid matrix from the points of a series that was just written to those of the planning CT."""
    of_ct, ct_uids = inherited_attributes(ct)[0], [usable_uid(one, ct) for one in sorted(ct.instance_uids)]
    fixed = of_ct, usable_uid(ct.uid, ct), image_references(ct_uids, ct.sop_class)
    label = f"{OWN_ESTIMATE}fit of the bones. Not the treated position"
    write_object(registration_object(sct_to_ct, moving=sct, fixed=fixed, label=label), path)


def registration_object(
    matrix: np.ndarray, *, moving: WrittenSeries, fixed: tuple[Dataset, str, list[Dataset]], label: str
) -> Dataset:
    """Build a rigid registration. The `fixed` scan is given by its attributes, its series UID and its images."""
    dataset = derived_object(fixed[0], uid.SpatialRegistrationStorage, "REG", number=9004, description=label)
    dataset.update(item(ContentLabel="ESTIMATE", ContentDescription=label, ContentCreatorName=None, Laterality=None))
    moved = moving.attributes, moving.attributes.SeriesInstanceUID, image_references(moving.slice_uids)
    dataset.RegistrationSequence, own, others = [], [], []
    for (scan, series_uid, images), to_fixed, kind in ((fixed, np.eye(4), _IDENTITY), (moved, matrix, _BY_IMAGES)):
        step = item(FrameOfReferenceTransformationMatrixType="RIGID")
        step.FrameOfReferenceTransformationMatrix = decimals(to_fixed.ravel())
        side = item(
            MatrixRegistrationSequence=[item(MatrixSequence=[step], RegistrationTypeCodeSequence=[code(*kind)])]
        )
        side["FrameOfReferenceUID"] = scan["FrameOfReferenceUID"]
        dataset.RegistrationSequence.append(side)
        if images:
            side.ReferencedImageSequence = images
            listed = [item(SeriesInstanceUID=series_uid, ReferencedInstanceSequence=images)]
            if scan.StudyInstanceUID == dataset.StudyInstanceUID:
                own += listed
            else:
                others.append(item(StudyInstanceUID=scan.StudyInstanceUID, ReferencedSeriesSequence=listed))
    if own:
        dataset.ReferencedSeriesSequence = own
    if others:
        dataset.StudiesContainingOtherReferencedInstancesSequence = others
    return dataset
