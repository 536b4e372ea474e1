"""A synthetic CT as a plain CT series, in the narrow form that every planning system imports."""

import copy
import datetime
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pydicom
import SimpleITK as sitk
from pydicom import uid
from pydicom.config import IGNORE, RAISE
from pydicom.datadict import dictionary_VR
from pydicom.dataelem import DataElement
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.uid import generate_uid
from pydicom.valuerep import format_number_as_ds, validate_value

from cbct2ct import __version__
from cbct2ct.checks.inputs import EMPTIED_ATTRIBUTE, MADE_AXIAL, NO_POSITION, SUBSTITUTE_UID
from cbct2ct.core.findings import Check, worst
from cbct2ct.core.grids import is_tilted, to_axial
from cbct2ct.core.process import timed
from cbct2ct.core.radiotherapy import Source
from cbct2ct.errors import Cbct2ctError, InputError
from cbct2ct.io.atomic import atomic_file, atomic_folder
from cbct2ct.io.dicom.header import OWN_COMMENT
from cbct2ct.io.dicom.series import Series
from cbct2ct.io.files import READ_ERRORS, Opener
from cbct2ct.io.images import Scan
from cbct2ct.io.site import Site

_STORED = np.iinfo(np.int16)
_PIXEL_FORMAT = {"SamplesPerPixel": 1, "PhotometricInterpretation": "MONOCHROME2", "PixelRepresentation": 1}
_PIXEL_FORMAT |= {"BitsAllocated": 16, "BitsStored": 16, "HighBit": 15, "WindowCenter": "40", "WindowWidth": "400"}
_PIXEL_FORMAT |= {"RescaleIntercept": "0", "RescaleSlope": "1", "RescaleType": "HU"}


class WrittenSeries(NamedTuple):
    """What a structure set needs to refer to a series that was just written."""

    inherited: Dataset  # The patient, the study, and the frame that it lies in.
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
    checks: Sequence[Check] = (),
    ct: Series | None = None,
    used: Mapping[str, Sequence[Source]] | None = None,
) -> WrittenSeries:
    """Write `image`, in HU, into `folder`, which is absent or empty, for the patient of the DICOM scan `source`.

    It lies in the frame of `source`, or else in that of `frame_of`. It shows the verdict of its `checks`, and
    refers to the planning `ct` and to the other inputs that were `used`.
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
    if frame_of and frame_of.series:
        inherited["FrameOfReferenceUID"] = inherited_attributes(frame_of.series)[0]["FrameOfReferenceUID"]
    dataset = Dataset(dict(inherited))
    provenance = _provenance(source.series, ct, used or {}, weights_sha256) | _verdict(source.series, checks)
    dataset.update(item(**_series_attributes(site), **provenance, **_PIXEL_FORMAT, **plane_attributes(axial)))
    return WrittenSeries(inherited, dataset, axial, _write_slices(dataset, axial, folder))


def series_checks(image: sitk.Image, source: Series, frame_of: Series | None) -> list[Check]:
    """What `write_ct_series` will have to mend or resample, for the verdict that it is then given."""
    flaws = [check for series in (source, frame_of) if series for check in inherited_attributes(series)[1]]
    return flaws + [MADE_AXIAL()] * is_tilted(image)


def write_simulated_series(image: sitk.Image, folder: Path, *, study: Dataset, model: str, day: str) -> WrittenSeries:
    """Write the scan that a simulated scanner, the `model`, took on a `day` of the `study`, in a frame of its own."""
    axial, inherited = to_axial(image), Dataset(dict(study))
    inherited.FrameOfReferenceUID = uid.generate_uid(prefix=None)
    labels = {"SeriesDescription": f"Simulated {model}", "SyntheticData": "YES", "SeriesDate": day, "ContentDate": day}
    labels |= dict.fromkeys(("SeriesTime", "ContentTime"), "085000")
    own = _series_attributes(Site(manufacturer="Simulated", model=model, station="demo")) | labels
    dataset = Dataset(dict(inherited))
    dataset.update(item(**own, **_PIXEL_FORMAT, **plane_attributes(axial)))
    return WrittenSeries(inherited, dataset, axial, _write_slices(dataset, axial, folder))


@timed("Writing a DICOM series")
def _write_slices(shared: Dataset, axial: sitk.Image, folder: Path) -> list[uid.UID]:
    slice_uids = [uid.generate_uid(prefix=None) for _ in range(axial.GetDepth())]
    # pydicom passes on what it has read and not looked at, so the shared attributes are encoded once.
    dataset = copy.deepcopy(shared)
    dataset.SOPInstanceUID = slice_uids[0]
    dataset = pydicom.dcmread(io.BytesIO(_encoded(dataset, implicit_vr=False)))
    try:
        with atomic_folder(folder) as partial:
            for number, hu in enumerate(sitk.GetArrayViewFromImage(axial)):
                dataset.SOPInstanceUID, dataset.InstanceNumber = slice_uids[number], number + 1
                dataset.ImagePositionPatient = decimals(axial.TransformIndexToPhysicalPoint((0, 0, number)))
                dataset.SliceLocation = dataset.ImagePositionPatient[2]
                stored = hu if hu.dtype == np.int16 else np.rint(hu, dtype=np.float32).clip(_STORED.min, _STORED.max)
                dataset.add_new("PixelData", "OW", np.asarray(stored, "<i2").tobytes())
                (partial / f"CT{number + 1:04d}.dcm").write_bytes(_encoded(dataset, implicit_vr=False))
    except OSError as error:
        raise Cbct2ctError(
            f"The DICOM series could not be written ({error.strerror}). Check the free disk space and permissions."
        ) from error
    return slice_uids


def _encoded(dataset: Dataset, *, implicit_vr: bool) -> bytes:
    """The object as a little-endian DICOM file. Through memory, so that a full disk stays an ordinary OSError."""
    content, dataset.file_meta = io.BytesIO(), FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if implicit_vr else uid.ExplicitVRLittleEndian
    pydicom.dcmwrite(content, dataset, enforce_file_format=True)
    return content.getvalue()


def write_object(dataset: Dataset, path: Path) -> None:
    """Write an object that is no image. Its VRs are implicit, since an explicit length ends at 64 kB a contour."""
    with atomic_file(path) as partial:
        partial.write_bytes(_encoded(dataset, implicit_vr=True))


def image_references(uids: Iterable[str], sop_class: str = "") -> list[Dataset]:
    """The items that refer to images, which are plain CT unless another class is given."""
    return [item(ReferencedSOPClassUID=sop_class or uid.CTImageStorage, ReferencedSOPInstanceUID=one) for one in uids]


def decimals(numbers: Iterable[float]) -> list[str]:
    """Spell numbers in nine digits: a micrometre at any position, and at most 16 characters with sign and exponent."""
    return [f"{round(number, 9) + 0.0:.9g}" for number in numbers]


def item(**attributes: Any) -> Dataset:
    """A dataset with these attributes."""
    item = Dataset()
    for keyword, value in attributes.items():
        setattr(item, keyword, value)
    return item


def derived_object(like: Dataset, sop_class: str, modality: str, *, number: int, description: str) -> Dataset:
    """The start of an object in a series of its own, for the patient and study of `like`, and in its frame."""
    dataset = Dataset(dict(like))
    for keyword in ("PatientPosition", "AcquisitionDate", "AcquisitionTime"):
        dataset.pop(keyword, None)
    dataset.update(item(**_made_now(), SOPClassUID=sop_class, Modality=modality, InstanceNumber=1))
    dataset.SOPInstanceUID, dataset.SeriesInstanceUID = uid.generate_uid(prefix=None), uid.generate_uid(prefix=None)
    dataset.SeriesNumber, dataset.SeriesDescription = number, description
    dataset.Manufacturer, dataset.SoftwareVersions = "cbct2ct", f"cbct2ct {__version__}"
    return dataset


def _made_now() -> dict[str, Any]:
    now, events = datetime.datetime.now(), ("InstanceCreation", "Series", "Content")
    return {f"{event}Date": f"{now:%Y%m%d}" for event in events} | {f"{event}Time": f"{now:%H%M%S}" for event in events}


def _series_attributes(site: Site) -> dict[str, Any]:
    made = _made_now()
    made |= {"SOPClassUID": uid.CTImageStorage, "Modality": "CT", "ImageType": ["DERIVED", "SECONDARY", "AXIAL"]}
    made |= {"SeriesInstanceUID": uid.generate_uid(prefix=None), "SeriesNumber": 9001, "AcquisitionNumber": 1}
    scanner = {"Manufacturer": site.manufacturer, "ManufacturerModelName": site.model, "StationName": site.station}
    return made | scanner | {"KVP": decimals([site.kvp]) if site.kvp else None, "Laterality": None}


def _provenance(
    cbct: Series, ct: Series | None, used: Mapping[str, Sequence[Source]], weights_sha256: str
) -> dict[str, Any]:
    software, scans = f"cbct2ct {__version__}", [cbct, ct] if ct else [cbct]
    origin = f"Synthetic CT from CBCT series {plain(cbct.uid or usable_uid('', cbct))[:128]}"
    origin += f" and planning CT series {plain(ct.uid)[:128]}" if ct else ""
    # A plan's dose can come in dozens of files, which the sequence lists and the description cannot.
    others = [
        f" {role.replace('_', ' ').capitalize()}: {plain(str(own[0]))[:110]}."
        for role, own in used.items()
        if own[0].sop_class
    ]
    objects = [one for own in used.values() for one in own if one.sop_class and usable_uid(one.uid, cbct) == one.uid]
    equipment = item(Manufacturer="cbct2ct", SoftwareVersions=__version__)
    equipment.PurposeOfReferenceCodeSequence = [code("109102", "Processing Equipment")]
    found = {
        "SoftwareVersions": software,
        "SyntheticData": "YES",
        "DerivationDescription": f"{origin}, by {software}, with weights of SHA-256 {weights_sha256}.{''.join(others)}"[
            :1024
        ],
        "RelatedSeriesSequence": [*map(_related, scans)],
        "ContributingEquipmentSequence": [equipment],
    }
    if objects:
        found["SourceInstanceSequence"] = [
            item(ReferencedSOPClassUID=one.sop_class, ReferencedSOPInstanceUID=one.uid) for one in objects
        ]
    return found | ({"LossyImageCompression": "01"} if any(series.lossy for series in scans) else {})


def _related(series: Series) -> Dataset:
    study_uid = usable_uid(series.study_uid or f"StudyInstanceUID {series.id}", series)
    purposes = [code("121323", "Source series for image processing operation")]
    return item(
        StudyInstanceUID=study_uid,
        SeriesInstanceUID=usable_uid(series.uid, series),
        PurposeOfReferenceCodeSequence=purposes,
    )


def code(value: str, meaning: str) -> Dataset:
    """One of the standard's own coded concepts."""
    return item(CodeValue=value, CodingSchemeDesignator="DCM", CodeMeaning=meaning)


def _verdict(cbct: Series, checks: Sequence[Check]) -> dict[str, str]:
    """In the description, which is what a planning system's list of series shows; and the reasons in the comments."""
    flag = {"pass": "", "warn": "WARNINGS ", "fail": "FAILED CHECKS "}[verdict := worst(checks)]
    reasons = " ".join(check.message for check in checks if check.verdict != "pass")
    comments = f"{OWN_COMMENT}, not a medical device. Verdict: {verdict}. {plain(reasons)}"
    description = f"{flag}Synthetic CT {cbct.date or ''}".strip() + ", research only"
    return {"SeriesDescription": description, "ImageComments": comments.strip()[:4000]}


def plain(text: str) -> str:
    """Printable ASCII, which every character set has."""
    return re.sub(r"[^ -~]|\\", "?", " ".join(text.split()))


def plane_attributes(axial: sitk.Image) -> dict[str, Any]:
    """The size, spacing and orientation of an image's slices."""
    columns, rows, _ = axial.GetSize()
    column_mm, row_mm, slice_mm = axial.GetSpacing()
    cosines = decimals(np.reshape(axial.GetDirection(), (3, 3)).T[:2].ravel())
    spacing = {"PixelSpacing": decimals([row_mm, column_mm]), "SliceThickness": decimals([slice_mm])}
    return spacing | {"ImageOrientationPatient": cosines, "Rows": rows, "Columns": columns}


# What a derived series takes over from its source: a short list, so nothing private or stale comes along.
_UNCHANGED = ("PatientName", "PatientID")
REQUIRED_ATTRIBUTES = ["PatientBirthDate", "PatientSex", "PatientPosition", "PositionReferenceIndicator"]
REQUIRED_ATTRIBUTES += ["StudyDate", "StudyTime", "StudyID", "AccessionNumber", "ReferringPhysicianName"]
_OPTIONAL = ["IssuerOfPatientID", "PatientAge", "PatientSize", "PatientWeight"]
_OPTIONAL += ["StudyDescription", "AcquisitionDate", "AcquisitionTime", "LongitudinalTemporalInformationModified"]
_OPTIONAL += ["PatientIdentityRemoved"]


def inherited_attributes(series: Series) -> tuple[Dataset, list[Check]]:
    """The source's patient, study and frame of reference, and a check for each flaw in them."""
    try:
        with Opener() as opener, opener.open(series.files[0]) as stream:
            source = pydicom.dcmread(stream, force=True, stop_before_pixels=True)  # type: ignore[arg-type]
    except (*READ_ERRORS, KeyError) as error:
        raise InputError(f"{series.files[0]} can no longer be read. Run again.") from error
    if str(source.get("SeriesInstanceUID") or "").strip() != series.uid:
        raise InputError(f"{series.files[0]} changed after it was listed. Run again.")

    dataset, checks = Dataset(), []
    dataset.SpecificCharacterSet = source.get("SpecificCharacterSet") or "ISO_IR 100"
    for keyword in _UNCHANGED:
        _add_unchecked(dataset, keyword, source.get(keyword))
    for keyword in (*REQUIRED_ATTRIBUTES, *_OPTIONAL):
        try:
            value = _valid_value(source, keyword)
        except ValueError, OverflowError:
            value = None
            checks.append(EMPTIED_ATTRIBUTE(keyword))
        if value or keyword in REQUIRED_ATTRIBUTES:
            setattr(dataset, keyword, value)
    for keyword in ("DeidentificationMethod", "DeidentificationMethodCodeSequence"):
        if source.get(keyword):
            dataset[keyword] = source[keyword]
    dataset.remove_private_tags()
    if not dataset.PatientPosition:
        checks.append(NO_POSITION(series.id))
    for keyword, value in (("StudyInstanceUID", series.study_uid), ("FrameOfReferenceUID", series.frame_uid or "")):
        usable = usable_uid(value, series)
        if usable != value:
            checks.append(SUBSTITUTE_UID(series.id, keyword))
        _add_unchecked(dataset, keyword, usable if value else usable_uid(f"{keyword} {series.id}", series))
    return dataset, checks


def usable_uid(value: str, series: Series) -> str:
    """`value`, if it has the form of a UID. An anonymiser's hash gets a stand-in that is the same every time."""
    if len(value) <= 64 and re.fullmatch(r"[0-9]+(\.[0-9]+)+", value):
        return value
    return generate_uid(entropy_srcs=[value or series.id, series.patient])


def _add_unchecked(dataset: Dataset, keyword: str, value: Any) -> None:
    dataset.add(DataElement(keyword, dictionary_VR(keyword), value, validation_mode=IGNORE))


def _valid_value(source: Dataset, keyword: str) -> str | None:
    """A value that an importer would reject is mended where that is safe, and is otherwise a ValueError."""
    vr, text = dictionary_VR(keyword), str(source.get(keyword) or "").strip()
    if text and vr == "DS":
        text = format_number_as_ds(float(text))
    elif vr in ("DA", "TM"):
        text = re.sub("[-./]" if vr == "DA" else ":", "", text)
    elif keyword == "PatientSex":
        text = {"M": "M", "MALE": "M", "F": "F", "FEMALE": "F", "O": "O"}.get(text.upper(), "")
    validate_value(vr, text, RAISE)
    return text or None
