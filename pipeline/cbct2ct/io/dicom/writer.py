"""A synthetic CT as a plain CT series, in the narrow form that every planning system imports."""

import copy
import datetime
import io
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pydicom
import SimpleITK as sitk
from pydicom import uid
from pydicom.dataset import Dataset, FileMetaDataset

from cbct2ct import __version__
from cbct2ct.checks.inputs import MADE_AXIAL
from cbct2ct.core.findings import Check
from cbct2ct.core.geometry import is_tilted, to_axial
from cbct2ct.core.process import timed
from cbct2ct.errors import Cbct2ctError, InputError
from cbct2ct.io.atomic import atomic_folder
from cbct2ct.io.dicom.inherited import REQUIRED_ATTRIBUTES, inherited_attributes, usable_uid
from cbct2ct.io.dicom.series import Series
from cbct2ct.io.images import Scan
from cbct2ct.io.site import Site

_STORED = np.iinfo(np.int16)


class WrittenSeries(NamedTuple):
    inherited: Dataset  # The patient and the study.
    attributes: Dataset
    grid: sitk.Image
    slice_uids: list[uid.UID]


def write_ct_series(
    image: sitk.Image,
    folder: Path,
    *,
    source: Scan,
    weights_sha256: str,
    site: Site,
    frame_of: Scan | None = None,
    failed: bool = False,
) -> WrittenSeries:
    """Write `image`, in HU, into `folder`, which is absent or empty, for the patient of the DICOM scan `source`.

    It lies in the frame of `source`, or else in that of `frame_of`. A series that `failed` its checks says so.
    """
    if frame_of and not frame_of.frame_uid:
        raise InputError(f"{frame_of} has no DICOM frame of reference to write in. Use the CBCT's frame.")
    if source.series is None:
        raise InputError(f"{source} is not DICOM, so there is no patient or study to write a DICOM series for.")
    if folder.exists() and any(folder.iterdir()):
        raise InputError(f"{folder} is not empty, and two series must not be mixed. Give another folder.")
    if (hu := sitk.GetArrayViewFromImage(image)).dtype.kind == "f" and not np.isfinite(hu).all():
        raise Cbct2ctError("The synthetic CT has NaN or infinite voxels, so it is not exported. Check the weights.")
    axial = to_axial(image)
    inherited = inherited_attributes(source.series)[0]
    dataset = Dataset(dict(inherited))
    provenance = _provenance(source.series, dataset.StudyInstanceUID, weights_sha256)
    dataset.update(item(**_series_attributes(site), **provenance, **_pixel_attributes(axial)))
    if frame_of and frame_of.series:
        dataset["FrameOfReferenceUID"] = inherited_attributes(frame_of.series)[0]["FrameOfReferenceUID"]
    if failed:
        dataset.SeriesDescription = f"FAILED CHECKS {dataset.SeriesDescription}"
    return WrittenSeries(inherited, dataset, axial, _write_slices(dataset, axial, folder))


def series_checks(image: sitk.Image, source: Series, frame_of: Series | None) -> list[Check]:
    """What `write_ct_series` will have to mend or resample, for the verdict that it is then given."""
    flaws = [check for series in (source, frame_of) if series for check in inherited_attributes(series)[1]]
    return flaws + [MADE_AXIAL()] * is_tilted(image)


def write_generated_series(image: sitk.Image, folder: Path, *, patient: str, description: str) -> None:
    """A scan of a generated `patient`, lying head first and supine, in a frame of its own."""
    axial, site = to_axial(image), Site(model=description, station="demo")
    empty = dict.fromkeys(REQUIRED_ATTRIBUTES)
    person = {"PatientName": patient, "PatientID": patient, "PatientPosition": "HFS", "SeriesDescription": description}
    uids = {"StudyInstanceUID": uid.generate_uid(entropy_srcs=[patient]), "FrameOfReferenceUID": uid.generate_uid(None)}
    _write_slices(item(**empty | person | uids | _series_attributes(site) | _pixel_attributes(axial)), axial, folder)


@timed("Writing a DICOM series")
def _write_slices(shared: Dataset, axial: sitk.Image, folder: Path) -> list[uid.UID]:
    slice_uids, dataset = [uid.generate_uid(prefix=None) for _ in range(axial.GetDepth())], copy.deepcopy(shared)
    try:
        with atomic_folder(folder) as partial:
            for number, hu in enumerate(sitk.GetArrayViewFromImage(axial)):
                dataset.SOPInstanceUID, dataset.InstanceNumber = slice_uids[number], number + 1
                dataset.ImagePositionPatient = decimals(axial.TransformIndexToPhysicalPoint((0, 0, number)))
                dataset.SliceLocation = dataset.ImagePositionPatient[2]
                stored = hu if hu.dtype == np.int16 else np.rint(hu, dtype=np.float32).clip(_STORED.min, _STORED.max)
                dataset.add_new("PixelData", "OW", np.asarray(stored, "<i2").tobytes())
                (partial / f"CT{number + 1:04d}.dcm").write_bytes(encoded(dataset, implicit_vr=False))
    except OSError as error:
        raise Cbct2ctError(
            f"The DICOM series could not be written ({error.strerror}). Check the free disk space and permissions."
        ) from error
    return slice_uids


def encoded(dataset: Dataset, *, implicit_vr: bool) -> bytes:
    """The object as a little-endian DICOM file. Through memory, so that a full disk stays an ordinary OSError."""
    content, dataset.file_meta = io.BytesIO(), FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if implicit_vr else uid.ExplicitVRLittleEndian
    pydicom.dcmwrite(content, dataset, enforce_file_format=True)
    return content.getvalue()


def decimals(numbers: Iterable[float]) -> list[str]:
    """Nine significant digits: a micrometre at any position, and at most 16 characters with sign and exponent."""
    return [f"{round(number, 9) + 0.0:.9g}" for number in numbers]


def item(**attributes: Any) -> Dataset:
    item = Dataset()
    for keyword, value in attributes.items():
        setattr(item, keyword, value)
    return item


def _code(value: str, meaning: str) -> list[Dataset]:
    return [item(CodeValue=value, CodingSchemeDesignator="DCM", CodeMeaning=meaning)]


def _series_attributes(site: Site) -> dict[str, Any]:
    now = datetime.datetime.now()
    made = {f"{event}Date": f"{now:%Y%m%d}" for event in ("InstanceCreation", "Series", "Content")}
    made |= {f"{event}Time": f"{now:%H%M%S}" for event in ("InstanceCreation", "Series", "Content")}
    return made | {
        "SOPClassUID": uid.CTImageStorage,
        "Modality": "CT",
        "ImageType": ["DERIVED", "SECONDARY", "AXIAL"],
        "SeriesInstanceUID": uid.generate_uid(prefix=None),
        "SeriesNumber": 9001,
        "AcquisitionNumber": 1,
        "Laterality": None,
        "Manufacturer": site.manufacturer,
        "ManufacturerModelName": site.model,
        "StationName": site.station,
        "KVP": decimals([site.kvp]) if site.kvp else None,
    }


def _provenance(source: Series, study_uid: str, weights_sha256: str) -> dict[str, Any]:
    source_uid = usable_uid(source.uid, source)
    software = f"cbct2ct {__version__}"
    return {
        "SeriesDescription": f"Synthetic CT {source.date or ''}".strip() + ", research only",
        "ImageComments": "Synthetic CT. Made by research software, not a medical device.",
        "SoftwareVersions": software,
        "DerivationDescription": (
            f"Synthetic CT from CBCT series {ascii(source.uid or source_uid)[1:-1][:128]}, by {software}, "
            f"with weights of SHA-256 {weights_sha256}"
        ),
        "RelatedSeriesSequence": [
            item(StudyInstanceUID=study_uid, SeriesInstanceUID=source_uid, PurposeOfReferenceCodeSequence=[])
        ],
        "ContributingEquipmentSequence": [
            item(
                Manufacturer="cbct2ct",
                SoftwareVersions=__version__,
                PurposeOfReferenceCodeSequence=_code("109102", "Processing Equipment"),
            )
        ],
    }


def _pixel_attributes(axial: sitk.Image) -> dict[str, Any]:
    columns, rows, _ = axial.GetSize()
    column_mm, row_mm, slice_mm = axial.GetSpacing()
    return {
        "ImageOrientationPatient": decimals(np.reshape(axial.GetDirection(), (3, 3)).T[:2].ravel()),
        "PixelSpacing": decimals([row_mm, column_mm]),
        "SliceThickness": decimals([slice_mm]),
        "Rows": rows,
        "Columns": columns,
        "SamplesPerPixel": 1,
        "PhotometricInterpretation": "MONOCHROME2",
        "BitsAllocated": 16,
        "BitsStored": 16,
        "HighBit": 15,
        "PixelRepresentation": 1,
        "RescaleIntercept": "0",
        "RescaleSlope": "1",
        "RescaleType": "HU",
        "WindowCenter": "40",
        "WindowWidth": "400",
    }
