"""Small DICOM files with known geometry, made with pydicom alone so that they check the product independently."""

import io
import random
import zipfile

import numpy as np
import pydicom
import SimpleITK as sitk
from pydicom import uid
from pydicom.dataset import Dataset, FileMetaDataset

# The directions of the rows and the columns for each patient position.
ORIENTATIONS = {
    "HFS": (1, 0, 0, 0, 1, 0),
    "FFS": (-1, 0, 0, 0, 1, 0),
    "HFP": (-1, 0, 0, 0, -1, 0),
    "FFP": (1, 0, 0, 0, -1, 0),
}
SCANNERS = {
    "cbct": {"Manufacturer": "Varian Medical Systems", "ManufacturerModelName": "OBI Cone-beam CT"},
    "ct": {"Manufacturer": "Philips", "ManufacturerModelName": "Brilliance Big Bore"},
    "unknown": {"Manufacturer": ""},
}
MARKER_HU = 1500


def uid_of(*words):
    return uid.generate_uid(entropy_srcs=[str(word) for word in words])


def marker_image(position="HFS", size=(12, 10, 6), spacing=(1.5, 2.0, 3.0), origin=(-31.25, 17.5, -100.0), seed=0):
    """Whole-number noise with one bright voxel off every axis of symmetry, as a scanner in `position` lays it out."""
    hu = np.random.default_rng(seed).integers(-1000, 500, size[::-1]).astype(np.float32)
    hu[1, 2, size[0] - 4] = MARKER_HU
    image = sitk.GetImageFromArray(hu)
    row, column = np.reshape(ORIENTATIONS[position], (2, 3))
    image.SetDirection(np.column_stack([row, column, np.cross(row, column)]).ravel().astype(float).tolist())
    image.SetSpacing(spacing)
    image.SetOrigin(origin)
    return image


def marker_mm(image):
    """The patient coordinates of the brightest voxel."""
    hu = sitk.GetArrayViewFromImage(image)
    return np.array(
        image.TransformIndexToPhysicalPoint([int(i) for i in np.unravel_index(hu.argmax(), hu.shape)[::-1]])
    )


def as_position(image, position):
    """The same anatomy at the same coordinates, with the rows and columns of a patient position."""
    return sitk.DICOMOrient(image, {"HFS": "LPS", "FFS": "RPI", "HFP": "RAS", "FFP": "LAI"}[position])


def item(**attributes):
    dataset = Dataset()
    for keyword, value in attributes.items():
        setattr(dataset, keyword, value)
    return dataset


def dicom_object(sop_class, modality, *, name="object", patient="ID-4711", **attributes):
    """Any object of a patient's study. `name` seeds its UIDs."""
    dataset = item(
        SOPClassUID=sop_class,
        SOPInstanceUID=uid_of(patient, name, "instance"),
        Modality=modality,
        PatientID=patient,
        PatientName="Doe^Jane",
        StudyInstanceUID=uid_of(patient, "study"),
        StudyDate="20240301",
        SeriesInstanceUID=uid_of(patient, name, "series"),
    )
    dataset.update(item(**attributes))
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    return dataset


def decimals(numbers):
    return [f"{number:.9g}" for number in numbers]


def ct_slices(image=None, *, kind="cbct", name=None, patient="ID-4711", frame=None, date="20240311", **attributes):
    """One dataset a slice. `name` (by default the kind) seeds the series UID, and `frame` (the name) the frame's."""
    image = marker_image() if image is None else image
    name = name or kind
    orientation = np.reshape(image.GetDirection(), (3, 3)).T[:2].ravel()
    position = next((key for key, cosines in ORIENTATIONS.items() if np.allclose(cosines, orientation, atol=0.3)), "")
    slices = []
    for number, hu in enumerate(sitk.GetArrayFromImage(image)):
        standard = {
            "SOPInstanceUID": uid_of(patient, name, number),
            "FrameOfReferenceUID": uid_of(patient, frame or name, "frame"),
            "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"],
            "SeriesDate": date,
            "PatientPosition": position,
            "InstanceNumber": number + 1,
            "ImagePositionPatient": decimals(image.TransformIndexToPhysicalPoint((0, 0, number))),
            "ImageOrientationPatient": decimals(orientation),
            "PixelSpacing": decimals(image.GetSpacing()[1::-1]),
            "SliceThickness": decimals(image.GetSpacing()[2:]),
            "RescaleSlope": 1,
            "RescaleIntercept": -1024,
        }
        every = standard | SCANNERS[kind] | attributes
        dataset = dicom_object(uid.CTImageStorage, "CT", name=name, patient=patient, **every)
        set_pixels(dataset, np.rint(hu + 1024).astype(np.int16))
        slices.append(dataset)
    return slices


def set_pixels(dataset, stored):
    dataset.set_pixel_data(stored, "MONOCHROME2", 16, generate_instance_uid=False)


def save(datasets, folder, *, prefix="", suffix=".dcm", shuffle=None, bare=False):
    """Write the files and return their paths. `shuffle` seeds their names' order; `bare` omits preamble and meta."""
    folder.mkdir(parents=True, exist_ok=True)
    numbers = list(range(len(datasets)))
    if shuffle is not None:
        random.Random(shuffle).shuffle(numbers)
    paths = [folder / f"{prefix}{number:04d}{suffix}" for number in numbers]
    for dataset, path in zip(datasets, paths, strict=True):
        if bare:
            pydicom.dcmwrite(path, Dataset(dataset), implicit_vr=True, little_endian=True)
        else:
            pydicom.dcmwrite(path, dataset, enforce_file_format=True)
    return paths


def write_series(folder, image=None, *, shuffle=None, **options):
    """Write `image` as a series into `folder`, which may hold others, and return the folder. See `ct_slices`."""
    slices = ct_slices(image, **options)
    save(slices, folder, prefix=f"{slices[0].SeriesInstanceUID[-8:]}-", shuffle=shuffle)
    return folder


def enhanced(slices):
    """The slices as one Enhanced CT object, with the orientation and spacing shared and the rest per frame."""
    buffer = io.BytesIO()
    pydicom.dcmwrite(buffer, slices[0], enforce_file_format=True)
    dataset = pydicom.dcmread(io.BytesIO(buffer.getvalue()))
    dataset.SOPClassUID = dataset.file_meta.MediaStorageSOPClassUID = uid.EnhancedCTImageStorage
    dataset.SharedFunctionalGroupsSequence = [
        item(
            PlaneOrientationSequence=[item(ImageOrientationPatient=dataset.ImageOrientationPatient)],
            PixelMeasuresSequence=[item(PixelSpacing=dataset.PixelSpacing)],
        )
    ]
    dataset.PerFrameFunctionalGroupsSequence = [
        item(
            PlanePositionSequence=[item(ImagePositionPatient=one.ImagePositionPatient)],
            PixelValueTransformationSequence=[
                item(RescaleSlope=one.RescaleSlope, RescaleIntercept=one.RescaleIntercept)
            ],
        )
        for one in slices
    ]
    for keyword in (
        "ImagePositionPatient",
        "ImageOrientationPatient",
        "PixelSpacing",
        "RescaleSlope",
        "RescaleIntercept",
    ):
        delattr(dataset, keyword)
    set_pixels(dataset, np.stack([one.pixel_array for one in slices]))
    return dataset


def registration(matrices, *, registered, patient="ID-4711", name="reg", **attributes):
    """A Spatial Registration. `matrices` has, by frame name, a 4x4 (or several) into the `registered` frame."""
    items = [
        item(
            FrameOfReferenceUID=uid_of(patient, frame, "frame"),
            MatrixRegistrationSequence=[
                item(
                    MatrixSequence=[
                        item(
                            FrameOfReferenceTransformationMatrixType="RIGID",
                            FrameOfReferenceTransformationMatrix=decimals(step),
                        )
                        for step in np.reshape(matrix, (-1, 16))
                    ]
                )
            ],
        )
        for frame, matrix in matrices.items()
    ]
    attributes |= {"FrameOfReferenceUID": uid_of(patient, registered, "frame"), "RegistrationSequence": items}
    return dicom_object(uid.SpatialRegistrationStorage, "REG", name=name, patient=patient, **attributes)


def write_export(folder, patient="ID-4711"):
    """As a clinic exports: a planning CT, two CBCTs, RT objects, a localiser and junk, all in one folder."""
    write_series(folder, marker_image(seed=1), kind="ct", patient=patient, date="20240301")
    write_series(folder, marker_image(seed=2), name="day 1", patient=patient, date="20240311")
    write_series(folder, marker_image(seed=3), name="day 2", patient=patient, date="20240312")
    localiser = ct_slices(kind="ct", patient=patient, ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])[0]
    localiser.ImageOrientationPatient = [1, 0, 0, 0, 0, -1]
    others = [
        localiser,
        dicom_object(uid.RTStructureSetStorage, "RTSTRUCT", name="rs", patient=patient, StructureSetLabel="RS"),
        dicom_object(uid.RTPlanStorage, "RTPLAN", name="rp", patient=patient, RTPlanLabel="RP"),
        dicom_object(uid.RTDoseStorage, "RTDOSE", name="rd", patient=patient),
    ]
    save(others, folder, prefix=f"other-{uid_of(patient)[-8:]}-")
    (folder / "notes.txt").write_text("exported on Monday")
    (folder / "Thumbs.db").write_bytes(random.Random(0).randbytes(5000))
    return folder


def zip_folder(folder, path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for file in sorted(folder.rglob("*")):
            archive.write(file, file.relative_to(folder))
    return path


def assert_same_image(actual, expected, *, hu=0.0, mm=1e-4):
    """The same values at the same patient coordinates, however the axes are ordered."""
    actual, expected = (sitk.DICOMOrient(image, "LPS") for image in (actual, expected))
    assert actual.GetSize() == expected.GetSize()
    for corner in np.ndindex(2, 2, 2):
        index = (np.multiply(corner, actual.GetSize()) - corner).tolist()
        points = (image.TransformIndexToPhysicalPoint(index) for image in (actual, expected))
        np.testing.assert_allclose(*points, atol=mm, rtol=0)
    np.testing.assert_allclose(sitk.GetArrayFromImage(actual), sitk.GetArrayFromImage(expected), atol=hu, rtol=0)
