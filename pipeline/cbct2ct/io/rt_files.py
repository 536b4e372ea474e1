"""The doses and structures at a path that a user gives: a file, a folder or a zip."""

import contextlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from cbct2ct.core.grids import Grid, grid_difference
from cbct2ct.core.radiotherapy import Person, Structure
from cbct2ct.errors import InputError
from cbct2ct.io.dicom.dose import Dose, DoseLabel, read_dose_file
from cbct2ct.io.dicom.header import read_header
from cbct2ct.io.dicom.objects import NAMES
from cbct2ct.io.dicom.plan import RTPlan, read_plan
from cbct2ct.io.dicom.structures import StructureSet, read_structure_set
from cbct2ct.io.files import READ_ERRORS, File, Opener, image_suffix, is_zip, list_files
from cbct2ct.io.images import read_image

_MOST_LABELS = 200

type RTObject = StructureSet | RTPlan | DoseLabel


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
        raise InputError(f"{path} holds no DICOM {NAMES[modality]}. Give the {modality} file.")
    return files


def listed(objects: Iterable[RTObject]) -> str:
    """The objects' files, for a message."""
    return "; ".join(str(one.file) for one in objects)


def doses_of_one_plan(labels: Sequence[DoseLabel]) -> tuple[File, ...]:
    """Choose the plan's dose if there is one, and otherwise its beams'. The two kinds are never added."""
    labels = distinct(labels)
    labels = [label for label in labels if label.beams is None] or labels
    numbers = [number for label in labels for number in label.beams or ()]
    are_beams = all(label.beams for label in labels) and len(set(numbers)) == len(numbers)
    if len(labels) > 1 and not (are_beams and len({label.plan_uid for label in labels}) == 1):
        raise InputError(f"There are {len(labels)} doses: {listed(labels)}. Give one file.")
    return tuple(label.file for label in labels)


def read_dose_sum(files: Sequence[File]) -> Dose:
    """Read a plan's dose, or add up its beams'."""
    total = read_dose_file(files[0])
    for part in map(read_dose_file, files[1:]):
        if grid_difference(Grid.of(total.image), Grid.of(part.image)):
            raise InputError(f"The beam dose {part.file} has a grid of its own. Export the plan's total dose.")
        part.image.CopyInformation(total.image)
        beams = tuple(sorted((total.beams or ()) + (part.beams or ())))
        total = replace(total, image=total.image + part.image, beams=beams)
    return total


@dataclass(frozen=True)
class Structures:
    """Contours, or masks by name."""

    contours: tuple[Structure, ...] = ()
    masks: tuple[tuple[str, Path, int | None], ...] = ()  # With the label, if the file has several.
    person: Person = field(default_factory=Person)
    skipped: tuple[str, ...] = ()


def read_structures(path: Path, dose: Dose) -> Structures:
    """An RTSTRUCT or mask file, or a folder of masks or of DICOM. Of several sets, the one that `dose` belongs to."""
    files = list_files(path)[0]
    images = [Path(file.path) for file in files if image_suffix(file.path)]
    if images and not (path.is_dir() and files_of("RTSTRUCT", (f for f in files if not image_suffix(f.path)))):
        return _masks(path, [image for image in images if not image.samefile(dose.file.path)])
    sets = distinct([read_structure_set(file) for file in files_at(path, "RTSTRUCT")])
    if len(sets) > 1:
        plans = map(read_plan, files_of("RTPLAN", files))
        wanted = {plan.structure_set_uid for plan in plans if plan.uid == dose.plan_uid}
        in_frame = [one for one in sets if any(each.frame_uid == dose.frame_uid for each in one.structures)]
        sets = [one for one in sets if one.uid in wanted] or in_frame or sets
    if len(sets) > 1:
        raise InputError(f"{path} holds {len(sets)} structure sets: {listed(sets)}. Give one file.")
    if not sets[0].structures:
        raise InputError(f"{sets[0].file} holds no closed contours. Give the plan's structure set, not the CBCT's.")
    return Structures(sets[0].structures, person=sets[0].person, skipped=sets[0].skipped)


def distinct[Kind: RTObject](objects: Iterable[Kind]) -> list[Kind]:
    """Leave out the copies that an export can hold."""
    return list({one.uid or one.file: one for one in objects}.values())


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
