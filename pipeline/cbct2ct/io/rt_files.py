"""The doses and structures at a path that a user gives: a file, a folder or a zip."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from cbct2ct.checks.dose import NOT_THE_PLANS_SET, PARTIAL_DOSE, SUMMED_BEAMS
from cbct2ct.checks.inputs import UNREAD_FILES
from cbct2ct.core.findings import Check
from cbct2ct.core.radiotherapy import Person, Structure
from cbct2ct.errors import AmbiguityError, InputError
from cbct2ct.io.dicom.dose import Dose, DoseLabel, read_dose_label
from cbct2ct.io.dicom.dose_sums import (
    SUMMABLE,
    groups_implied_by,
    meaning,
    read_dose_sum,
    several_doses,
    usable,
    whole_dose_terms,
)
from cbct2ct.io.dicom.header import read_header
from cbct2ct.io.dicom.plan import RTPlan, read_plan_label
from cbct2ct.io.dicom.records import TreatmentRecord
from cbct2ct.io.dicom.registration import Registration
from cbct2ct.io.dicom.series import RT_KINDS, text_table
from cbct2ct.io.dicom.structures import StructureSet, read_structure_set
from cbct2ct.io.files import READ_ERRORS, File, Opener, image_suffix, is_zip, list_files
from cbct2ct.io.images import read_image

_MOST_LABELS = 200

type RTObject = StructureSet | RTPlan | DoseLabel | Registration | TreatmentRecord


def files_of(modality: str, files: Iterable[File], *, person: Person | None = None) -> list[File]:
    """The DICOM files of this modality among `files`; with a `person`, only those that could be theirs."""
    found = []
    with Opener() as opener:
        for file in files:
            with contextlib.suppress(*READ_ERRORS), opener.open(file) as stream:
                header = read_header(stream, file)
                if header and header.labels.Modality == modality:
                    found += [] if person and person.conflict(header.labels.person) else [file]
    return found


def files_at(path: Path, modality: str) -> list[File]:
    """The files of this modality at `path`. A lone file is taken at its word, so that reading it says what is wrong."""
    files = list_files(path)[0]
    if not (files := files_of(modality, files) if path.is_dir() or is_zip(path.name) else files):
        raise InputError(f"{path} holds no DICOM {RT_KINDS[modality]}. Give the {modality} file.")
    return files


def objects_table(objects: Iterable[RTPlan | StructureSet | Registration]) -> str:
    """List objects as plain text, for an error."""
    rows = [
        (one.source.label, getattr(one, "approval", ""), getattr(one, "made", one.source.date), one.file)
        for one in objects
    ]
    return text_table(("label", "status", "date", "file"), rows)


def read_dicom_dose(path: Path) -> Dose:
    """Read an RTDOSE file as it is. A folder or zip gives one plan's whole dose, added up from its parts if need be."""
    labels, checks = readable(read_dose_label, files_at(path, "RTDOSE"))
    labels = usable(labels)
    if len({label.plan_uids for label in labels}) > 1:
        raise several_doses(labels)
    plan = None
    if any(label.summation in SUMMABLE for label in labels) and (path.is_dir() or is_zip(path.name)):
        plan = next((one for one in _plans_among(list_files(path)[0]) if one.source.uid in labels[0].plan_uids), None)
    if len(labels) == 1 and not plan:
        part = "" if labels[0].summation == "PLAN" else labels[0].summation
        dose = replace(read_dose_sum([(labels[0], 1)]), part=part)
        checks += [PARTIAL_DOSE(meaning(part))] * bool(part)
    else:
        dose = read_dose_sum(whole_dose_terms(labels, plan.groups if plan else groups_implied_by(labels)))
        checks += [SUMMED_BEAMS(len(dose.labels))] * (not plan and dose.labels[0].summation != "PLAN")
    return replace(dose, checks=(*dose.checks, *checks))


def readable[Kind: RTObject](read: Callable[[File], Kind], files: Sequence[File]) -> tuple[list[Kind], list[Check]]:
    """The objects that can be read, without copies, and a check for each other one. If none can, that is an error."""
    objects, errors = [], []
    for file in files:
        try:
            objects.append(read(file))
        except InputError as error:
            errors.append(error)
    if errors and not objects:
        raise errors[0]
    return distinct(objects), [UNREAD_FILES(f"{error} It is not used.") for error in errors]


def _plans_among(files: Iterable[File]) -> list[RTPlan]:
    with contextlib.suppress(InputError):
        return readable(read_plan_label, files_of("RTPLAN", files))[0]
    return []


@dataclass(frozen=True)
class Structures:
    """Contours, or masks by name."""

    contours: tuple[Structure, ...] = ()
    masks: tuple[tuple[str, Path, int | None], ...] = ()  # With the label, if the file has several.
    person: Person = field(default_factory=Person)
    skipped: tuple[str, ...] = ()
    checks: tuple[Check, ...] = ()


def read_structures(path: Path, dose: Dose) -> Structures:
    """An RTSTRUCT or mask file, or a folder of masks or of DICOM. Of several sets, the one that `dose` belongs to."""
    files = list_files(path)[0]
    images = [Path(file.path) for file in files if image_suffix(file.path)]
    if images and not (path.is_dir() and files_of("RTSTRUCT", (f for f in files if not image_suffix(f.path)))):
        return _masks(path, [image for image in images if not image.samefile(dose.file.path)])
    sets, checks = readable(read_structure_set, files_at(path, "RTSTRUCT"))
    plan_uids = {uid for label in dose.labels for uid in label.plan_uids}
    wanted = {plan.structure_set_uid for plan in _plans_among(files) if plan.source.uid in plan_uids} - {""}
    in_frame = [one for one in sets if any(each.frame_uid == dose.frame_uid for each in one.structures)]
    if len(sets := [one for one in sets if one.source.uid in wanted] or in_frame or sets) > 1:
        raise AmbiguityError(f"{path} holds {len(sets)} structure sets:\n{objects_table(sets)}\nGive one file.")
    (found,) = sets
    if not found.structures:
        remedy = " ".join(check.message for check in found.checks) or "Give the plan's structure set, not the CBCT's."
        raise InputError(f"{found.file} holds no closed contours that can be used. {remedy}")
    checks += [*found.checks, *[NOT_THE_PLANS_SET()] * bool(wanted and found.source.uid not in wanted)]
    return Structures(found.structures, person=found.person, skipped=found.skipped, checks=tuple(checks))


def distinct[Kind: RTObject](objects: Iterable[Kind]) -> list[Kind]:
    """Of the copies that an export can hold, keep one that says it was rejected, or else the newest."""
    copies = defaultdict(list)
    for one in objects:
        copies[one.source.uid or one.file].append(one)
    return [
        max(own, key=lambda one: (getattr(one, "approval", "") == "REJECTED", one.file.age_order()))
        if own[1:]
        else own[0]
        for own in copies.values()
    ]


def _masks(path: Path, images: list[Path]) -> Structures:
    masks: list[tuple[str, Path, int | None]] = []
    skipped = []
    for image_path in images:
        image, name = read_image(image_path), image_path.name[: -len(image_suffix(image_path.name) or "")]
        values = sitk.GetArrayViewFromImage(image)
        labels = np.unique(values[values != 0])
        if not 0 < len(labels) <= _MOST_LABELS or labels.min() < 0 or (labels % 1).any():
            skipped.append(name)  # Empty, or a scan or dose.
        elif len(labels) == 1:
            masks.append((name, image_path, None))
        else:
            masks += [(f"{name} {label:g}", image_path, int(label)) for label in labels]
    if not masks:
        raise InputError(f"{path} holds no mask. A mask is 0 outside its structure, and a whole number inside.")
    return Structures(masks=tuple(masks), skipped=tuple(skipped))
