"""Doses and structures in one frame, for the jobs that compare them."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import SimpleITK as sitk

from cbct2ct.checks import limits
from cbct2ct.checks.dose import ASSUMED_FRAME, BEYOND_GRID, OTHER_PATIENTS_DOSE, SKIPPED_STRUCTURES
from cbct2ct.core.findings import Check
from cbct2ct.core.grids import is_rigid, matrix_of, transform_of
from cbct2ct.core.process import timed
from cbct2ct.core.radiotherapy import Person, is_target
from cbct2ct.dose.analysis.dvh import DVH
from cbct2ct.dose.regions import contour_region, mask_region, slice_spacing_mm
from cbct2ct.errors import InputError, LimitError
from cbct2ct.io.contents import read_contents
from cbct2ct.io.dicom.dose import Dose
from cbct2ct.io.dicom.dose_sums import meaning
from cbct2ct.io.files import File, image_suffix, require_exists
from cbct2ct.io.images import read_image, scan_checks
from cbct2ct.io.itk_formats import is_transform_file, read_transform
from cbct2ct.io.rt_files import Structures, read_dicom_dose, read_structures
from cbct2ct.store.results import ESTIMATE_FILE, ConversionResult

SAME_FRAME = "same"


class Region(NamedTuple):
    """A structure as a mask, and the transform from its points to the dose's."""

    name: str
    is_target: bool
    mask: sitk.Image
    to_dose: sitk.Transform


@timed("Reading a dose")
def read_dose(path: Path) -> Dose:
    """Read an image in Gy, an RTDOSE file, or a folder with one plan's dose or its parts."""
    require_exists(path)
    if image_suffix(path.name) and path.is_file():
        result = ConversionResult.beside(path, ESTIMATE_FILE)  # Our own estimate's frame is known.
        dose = Dose(read_image(path), File.at(path), result.frame_uid if result else None)
    else:
        dose = read_dicom_dose(path)
    if dose.image.GetDepth() > 1 and (voxel_mm := min(dose.image.GetSpacing())) < limits.MIN_DOSE_VOXEL_MM:
        raise LimitError(
            f"The dose {dose.file} has voxels of {voxel_mm:.2g} mm, past the limit of {limits.MIN_DOSE_VOXEL_MM} mm. "
            "Check the units of its voxel size."
        )
    return dose


def link_frames(
    first_uid: str | None, second_uid: str | None, transform: Path | str | None, *, names: str
) -> sitk.Transform:
    """The transform from the first frame to the second. An ITK file goes the other way, as `register` writes it."""
    if transform is None and first_uid and second_uid and first_uid != second_uid:
        raise InputError(
            f"{names} are in different frames of reference. Give their registration with --transform, or "
            f"`--transform {SAME_FRAME}` if their coordinates agree all the same."
        )
    if transform is None or str(transform).lower() == SAME_FRAME:
        return sitk.Transform()
    if is_transform_file(path := Path(transform)):
        found = read_transform(path)
        if not (found.IsLinear() and is_rigid(matrix_of(found))):
            raise InputError(f"{path} is not rigid. Make it with `cbct2ct register --rigid`.")
        return found.GetInverse()
    matrices = []
    for registration in read_contents(path).registrations:
        others = registration.frames() - {first_uid, second_uid}
        unnamed = others.pop() if len(others) == 1 else None  # A file that names no frame is in the remaining one.
        matrix = registration.between_frames(first_uid or unnamed, second_uid or unnamed)
        if matrix and (first_uid or second_uid) and matrix not in matrices:
            matrices.append(matrix)
    if len(matrices) != 1:
        raise InputError(f"{path} holds {len(matrices)} registrations that link the two frames. Give one that does.")
    return transform_of(np.array(matrices[0]))


def _doubts(names: str, people: tuple[Person, Person], frames: set[str | None], transform: object) -> list[Check]:
    checks = [OTHER_PATIENTS_DOSE(names, what)] if (what := people[0].conflict(people[1])) else []
    return checks + [ASSUMED_FRAME(names)] * (transform is None and len(frames) > 1 and None in frames)


def read_pair(
    reference: Path, evaluated: Path, transform: Path | str | None
) -> tuple[Dose, Dose, sitk.Transform, list[Check]]:
    """Read two doses. With them come the transform from the first one's points to the second's, and any checks."""
    first, second, names = read_dose(reference), read_dose(evaluated), "The two doses"
    checks = _doubts(names, (first.person, second.person), {first.frame_uid, second.frame_uid}, transform)
    if first.labels and second.labels and len(kinds := {_extent(first), _extent(second)}) > 1:
        raise InputError("One dose is {} and the other {}. Give two of the same kind.".format(*sorted(kinds)))
    checks += [check for one in (first, second) for check in (*one.checks, *scan_checks(Path(one.file.path)))]
    return first, second, link_frames(first.frame_uid, second.frame_uid, transform, names=names), checks


def _extent(dose: Dose) -> str:
    """What plainly cannot be compared with anything else. Other parts of a plan have a check."""
    if dose.part.endswith("SESSION") or dose.part == "CONTROL_POINT":
        return meaning(dose.part)
    return "a single beam's" if dose.part == "BEAM" and len(dose.labels[0].beams) < 2 else "a whole plan's"


def regions_for(
    dose: Dose, structures: Path, transform: Path | str | None = None
) -> tuple[Iterator[Region], list[Check]]:
    """The structures at a path, drawn one at a time since each is large, and any checks."""
    if dose.image.GetDepth() < 2:
        raise InputError(f"The dose {dose.file} is one plane, and a DVH needs a volume. Export the 3D dose.")
    found, names = read_structures(structures, dose), "The structures and the dose"
    frames = {dose.frame_uid, *(one.frame_uid for one in found.contours)} if found.contours else set()
    checks = _doubts(names, (found.person, dose.person), frames, transform)
    checks += [SKIPPED_STRUCTURES(len(found.skipped))] * bool(found.skipped) + [*found.checks, *dose.checks]
    paths = dict.fromkeys([Path(dose.file.path), *(path for _, path, _ in found.masks)])
    return _regions(found, dose, transform, names), checks + [check for path in paths for check in scan_checks(path)]


def _regions(found: Structures, dose: Dose, transform: Path | str | None, names: str) -> Iterator[Region]:
    coarsest_mm = min(dose.image.GetSpacing()) / 2
    read_mask = lru_cache(maxsize=1)(read_image)  # A file's labels come one after another.
    for name, path, label in found.masks:
        image = read_mask(path)
        mask = mask_region(image != 0 if label is None else image == label, coarsest_mm=coarsest_mm)
        yield Region(name, is_target(name), mask, link_frames(None, None, transform, names=names))
    frame_uids = {one.frame_uid for one in found.contours}
    links = {uid: link_frames(uid, dose.frame_uid, transform, names=names) for uid in frame_uids}
    slice_mm = found.contours and slice_spacing_mm([one.contours_mm for one in found.contours])
    for one in found.contours:
        mask = contour_region(
            one.contours_mm, slice_mm=one.slab_mm or slice_mm or dose.image.GetSpacing()[2], coarsest_mm=coarsest_mm
        )
        yield Region(one.name, one.is_target, mask, links[one.frame_uid])


def check_overlap(curves: Sequence[DVH]) -> list[Check]:
    """Count the structures that reach beyond the dose grid. It is an error if all lie outside it."""
    if not any(curve.in_grid_share for curve in curves):
        raise InputError("No structure lies in the dose grid. Check that they belong together, or give --transform.")
    return [BEYOND_GRID(partly)] if (partly := sum(curve.in_grid_share < 0.999 for curve in curves)) else []
