"""RT Dose (DICOM PS3.3 C.8.8.3), in Gy on an even grid."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import SimpleITK as sitk
from pydicom import uid

from cbct2ct.core.findings import Check
from cbct2ct.core.radiotherapy import Person, Source
from cbct2ct.errors import InputError
from cbct2ct.io.dicom.objects import items, person_of, read_object, source_of, text
from cbct2ct.io.files import File
from cbct2ct.io.grid import checked_grid

_EVEN_MM = 0.02


@dataclass(frozen=True)
class DoseLabel:
    """What a dose file holds and belongs to. Its `source.label` is its Dose Summation Type."""

    file: File
    source: Source
    plan_uids: tuple[str, ...]
    group: int | None  # The number of its fraction group.
    beams: tuple[int, ...]
    effective: bool  # It is weighted for biological effect.
    fault: str | None  # Why it cannot be used, though it may be a legal object.

    @property
    def summation(self) -> str:
        """Its Dose Summation Type."""
        return self.source.label


@dataclass(frozen=True, eq=False)
class Dose:
    """A dose in Gy. A plane is an image of one slice. One that is not DICOM has only its `image` and `file`."""

    image: sitk.Image
    file: File
    frame_uid: str | None = None
    person: Person = field(default_factory=Person)
    labels: tuple[DoseLabel, ...] = ()  # Of the files that it is the sum of.
    part: str = ""  # The Dose Summation Type of a lone file that is not a whole plan's.
    checks: tuple[Check, ...] = ()


def read_dose_label(file: File) -> DoseLabel:
    """Read which plan and beams an RTDOSE belongs to."""
    return read_object(file, "RTDOSE", _label)


def read_dose_file(file: File) -> Dose:
    """Read an RTDOSE in Gy."""
    return read_object(file, "RTDOSE", _dose)


def _label(dataset: Any, file: File) -> DoseLabel:
    plans = items(dataset, "ReferencedRTPlanSequence")
    groups = [group for plan in plans for group in items(plan, "ReferencedFractionGroupSequence")]
    beams = [one.get("ReferencedBeamNumber") for group in groups for one in items(group, "ReferencedBeamSequence")]
    numbers = [int(number) for group in groups if (number := group.get("ReferencedFractionGroupNumber")) is not None]
    plan_uids = tuple(dict.fromkeys(filter(None, (text(plan, "ReferencedSOPInstanceUID") for plan in plans))))
    summation = "MULTI_PLAN" if len(plan_uids) > 1 else text(dataset, "DoseSummationType").upper() or "PLAN"
    fault, kind = None, text(dataset, "DoseType").upper()
    if not dataset.get("Rows"):
        fault = f"{file} holds no dose grid, only DVHs or points. Export it with the dose volume."
    elif text(dataset, "DoseUnits").upper() != "GY" or kind not in ("", "PHYSICAL", "EFFECTIVE"):
        units = f"{text(dataset, 'DoseUnits')[:16]} and the Dose Type {kind[:16]}"
        fault = f"{file} has the Dose Units {units}. Export the physical dose in Gy."
    source = replace(source_of(dataset, "", text(dataset, "ContentDate")), label=summation[:16])
    own = tuple(int(number) for number in beams if number is not None)
    return DoseLabel(file, source, plan_uids, numbers[0] if numbers else None, own, kind == "EFFECTIVE", fault)


def _dose(dataset: Any, file: File) -> Dose:
    if (label := _label(dataset, file)).fault:
        raise InputError(label.fault)
    row, column = np.reshape(np.array(dataset.ImageOrientationPatient, float), (2, 3))
    origin_mm, normal = np.array(dataset.ImagePositionPatient, float), np.cross(row, column)
    offsets_mm = _frame_offsets_mm(dataset, origin_mm, normal, file)
    order, gaps_mm = np.argsort(offsets_mm), np.diff(np.sort(offsets_mm))
    if (gaps_mm < _EVEN_MM).any():
        raise InputError(f"The dose {file} has two frames at one position. Export it again.")
    length_mm = np.ptp(offsets_mm)
    is_even = not gaps_mm.size or np.ptp(gaps_mm) <= _EVEN_MM
    count = len(order) if is_even else round(length_mm / gaps_mm.min()) + 1
    row_mm, column_mm = map(float, dataset.PixelSpacing)
    steps_mm = np.column_stack([row * column_mm, column * row_mm, normal * (length_mm / max(count - 1, 1) or row_mm)])
    size = dataset.Columns, dataset.Rows, max(count, 2)  # A plane is allowed here.
    grid = checked_grid(size, steps_mm, origin_mm + normal * offsets_mm.min(), name=f"The dose {file}")

    dataset.file_meta.setdefault("TransferSyntaxUID", uid.ImplicitVRLittleEndian)
    stored = dataset.pixel_array.reshape(len(order), dataset.Rows, dataset.Columns)[order]
    gy = np.multiply(stored, float(dataset.DoseGridScaling), dtype=np.float32)
    if not np.isfinite(gy).all():
        raise ValueError
    if not is_even:
        places = np.interp(np.linspace(0, length_mm, count), np.r_[0, gaps_mm.cumsum()], range(len(gy)))
        below = np.minimum(places.astype(int), len(gy) - 2)
        gy = gy[below] + (gy[below + 1] - gy[below]) * (places - below).astype(np.float32)[:, None, None]
    frame_uid = text(dataset, "FrameOfReferenceUID") or None
    return Dose(grid.image(gy), file, frame_uid, person_of(dataset), (label,))


def _frame_offsets_mm(dataset: Any, origin_mm: np.ndarray, normal: np.ndarray, file: File) -> np.ndarray:
    """Along the normal, from the first frame. The file gives these, or else each frame's z (C.8.8.3.2)."""
    if int(dataset.get("NumberOfFrames") or 1) == 1:
        return np.zeros(1)
    given_mm = np.array(dataset.GridFrameOffsetVector, float)
    if abs(given_mm[0]) < _EVEN_MM:
        return given_mm - given_mm[0]
    if abs(given_mm[0] - origin_mm[2]) < 5 * _EVEN_MM and abs(normal[2]) > 0.999:
        return (given_mm - given_mm[0]) * np.sign(normal[2])
    raise InputError(f"The frames of the dose {file} start neither at 0 nor at its position. Export it again.")
