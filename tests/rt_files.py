"""Small RT Dose and RT Plan files, made with pydicom alone."""

import numpy as np
import SimpleITK as sitk
from pydicom import uid

from dicom_files import decimals, dicom_object, item, uid_of

LEAF_BOUNDARIES_MM = np.arange(-100, 101, 5)


def dose_image(function, size=(31, 29, 17), spacing=(2.0, 2.0, 3.0), centre=(0, 0, 0)):
    """`function` takes x, y and z in mm."""
    origin = np.subtract(centre, (np.array(size) - 1) / 2 * spacing)
    z, y, x = np.meshgrid(*(origin[n] + np.arange(size[n]) * spacing[n] for n in (2, 1, 0)), indexing="ij")
    image = sitk.GetImageFromArray(np.broadcast_to(function(x, y, z), x.shape).astype(np.float32))
    image.SetSpacing(spacing)
    image.SetOrigin(origin.tolist())
    return image


def reference(name, patient="ID-4711", **attributes):
    return [item(ReferencedSOPInstanceUID=uid_of(patient, name, "instance"), **attributes)]


def dose(image, *, name="rd", plan="rp", frame="ct", patient="ID-4711", beam=None, frames=None, absolute=False, **more):
    """`frames` chooses and orders the slices."""
    frames = list(range(image.GetDepth()) if frames is None else frames)
    gy, position = sitk.GetArrayFromImage(image)[frames], image.TransformIndexToPhysicalPoint((0, 0, frames[0]))
    scaling = float(f"{max(gy.max(), 1e-3) / 1e9:.6g}")
    offsets = (np.array(frames) - frames[0]) * image.GetSpacing()[2]
    group = {"ReferencedFractionGroupSequence": [item(ReferencedBeamSequence=[item(ReferencedBeamNumber=beam)])]}
    standard = {
        "FrameOfReferenceUID": uid_of(patient, frame, "frame"),
        "ImagePositionPatient": decimals(position),
        "ImageOrientationPatient": decimals(np.reshape(image.GetDirection(), (3, 3)).T[:2].ravel()),
        "PixelSpacing": decimals(image.GetSpacing()[1::-1]),
        "GridFrameOffsetVector": decimals(position[2] + offsets * image.GetDirection()[8] if absolute else offsets),
        "NumberOfFrames": len(gy),
        "Rows": gy.shape[1],
        "Columns": gy.shape[2],
        "SamplesPerPixel": 1,
        "PhotometricInterpretation": "MONOCHROME2",
        "BitsAllocated": 32,
        "BitsStored": 32,
        "HighBit": 31,
        "PixelRepresentation": 0,
        "DoseUnits": "GY",
        "DoseType": "PHYSICAL",
        "DoseSummationType": "BEAM" if beam else "PLAN",
        "DoseGridScaling": scaling,
        "ReferencedRTPlanSequence": reference(plan, patient, **group if beam else {}),
    }
    dataset = dicom_object(uid.RTDoseStorage, "RTDOSE", name=name, patient=patient, **standard | more)
    dataset.add_new("PixelData", "OW", np.rint(gy.astype(float) / scaling).astype("<u4").tobytes())
    return dataset


def positions(kind, values):
    return item(RTBeamLimitingDeviceType=kind, LeafJawPositions=decimals(np.ravel(values)))


def beam(gantry=0, *, isocentre=(0, 0, 0), x=(-40, 40), y=(-40, 40), leaves=None, direction="NONE", first=None, **more):
    """`gantry` is an angle or one for each control point, and `leaves` a (left, right) opening for each."""
    count = max(np.size(gantry), len(leaves or ()), 2)
    points = [item(ControlPointIndex=n, CumulativeMetersetWeight=f"{n / (count - 1):.6f}") for n in range(count)]
    devices = [item(RTBeamLimitingDeviceType=kind, NumberOfLeafJawPairs=1) for kind in ("ASYMX", "ASYMY")]
    for point, angle in zip(points, np.atleast_1d(gantry), strict=False):
        point.GantryAngle = f"{angle % 360:g}"
    start = {"NominalBeamEnergy": 6, "BeamLimitingDeviceAngle": 0, "PatientSupportAngle": 0}
    start |= {"GantryRotationDirection": direction, "IsocenterPosition": decimals(isocentre)}
    points[0].update(item(**start | (first or {})))
    points[0].BeamLimitingDevicePositionSequence = [positions("ASYMX", x), positions("ASYMY", y)]
    if leaves:
        pairs, boundaries = len(LEAF_BOUNDARIES_MM) - 1, decimals(LEAF_BOUNDARIES_MM)
        devices.append(
            item(RTBeamLimitingDeviceType="MLCX", NumberOfLeafJawPairs=pairs, LeafPositionBoundaries=boundaries)
        )
        for point, opening in zip(points, leaves, strict=True):
            banks = positions("MLCX", [np.broadcast_to(side, pairs) for side in opening])
            point.BeamLimitingDevicePositionSequence = [*point.get("BeamLimitingDevicePositionSequence", []), banks]
    standard = {"RadiationType": "PHOTON", "TreatmentDeliveryType": "TREATMENT", "SourceAxisDistance": 1000}
    standard |= {"NumberOfControlPoints": count, "ControlPointSequence": points, "BeamLimitingDeviceSequence": devices}
    return item(**standard | more)


def plan(beams, *, name="rp", structures="rs", frame="ct", patient="ID-4711", position="HFS", units=100, **more):
    for number, one in enumerate(beams, start=1):
        one.BeamNumber = number
    shares = [item(ReferencedBeamNumber=one.BeamNumber, BeamMeterset=units) for one in beams]
    return dicom_object(
        uid.RTPlanStorage,
        "RTPLAN",
        name=name,
        patient=patient,
        RTPlanLabel="plan",
        FrameOfReferenceUID=uid_of(patient, frame, "frame"),
        ReferencedStructureSetSequence=reference(structures, patient),
        PatientSetupSequence=[item(PatientSetupNumber=1, PatientPosition=position)],
        FractionGroupSequence=[item(NumberOfFractionsPlanned=1, ReferencedBeamSequence=shares)],
        BeamSequence=beams,
        **more,
    )


def saved(dataset, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path
