"""Doses and structures in one frame, for the jobs that compare them."""

import logging
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import SimpleITK as sitk

from cbct2ct.dose.dvh import DVH
from cbct2ct.dose.geometry import matrix_of, transform_of
from cbct2ct.dose.regions import contour_region, mask_region, slice_spacing_mm
from cbct2ct.errors import InputError
from cbct2ct.io.contents import read_contents
from cbct2ct.io.dicom.dose import Dose
from cbct2ct.io.images import read_image
from cbct2ct.io.rt_files import read_dose, read_structures
from cbct2ct.io.transforms import is_transform_file, read_transform
from cbct2ct.radiotherapy import is_target

SAME_FRAME = "same"

logger = logging.getLogger(__name__)


class Region(NamedTuple):
    name: str
    is_target: bool
    mask: sitk.Image
    to_dose: sitk.Transform


def link_frames(
    first_uid: str | None, second_uid: str | None, transform: Path | str | None, *, names: str
) -> sitk.Transform:
    """From the first frame's points to the second's. An ITK file goes the other way, as `register` writes it."""
    if transform is None and first_uid and second_uid and first_uid != second_uid:
        raise InputError(
            f"{names} are in different frames of reference. Give their registration with --transform, or "
            f"`--transform {SAME_FRAME}` if their coordinates agree all the same."
        )
    if transform is None and bool(first_uid) != bool(second_uid):
        logger.warning("%s are taken to share a frame of reference, though only one of them names its own.", names)
    if transform is None or str(transform).lower() == SAME_FRAME:
        return sitk.Transform()
    if is_transform_file(path := Path(transform)):
        found = read_transform(path)
        rotation = matrix_of(found)[:3, :3]
        if not (
            found.IsLinear()
            and np.allclose(rotation.T @ rotation, np.eye(3), atol=1e-3)
            and np.linalg.det(rotation) > 0
        ):
            raise InputError(f"{path} is not rigid. Make it with `cbct2ct register --rigid`.")
        return found.GetInverse()
    matrices = []
    for registration in read_contents(path).registrations:
        others = registration.to_registered.keys() - {first_uid, second_uid}
        unnamed = others.pop() if len(others) == 1 else None  # A file that names no frame is in the remaining one.
        if registration.links(first_uid or unnamed, second_uid or unnamed) and (first_uid or second_uid):
            matrices.append(registration.matrix(from_uid=first_uid or unnamed, to_uid=second_uid or unnamed))
    if len(matrices) != 1:
        raise InputError(f"{path} holds {len(matrices)} registrations that link the two frames. Give one that does.")
    return transform_of(np.array(matrices[0]))


def read_pair(reference: Path, evaluated: Path, transform: Path | str | None) -> tuple[Dose, Dose, sitk.Transform]:
    """Two doses, and the transform from the first one's points to the second's."""
    first, second = read_dose(reference), read_dose(evaluated)
    if first.plan_uid and second.plan_uid and first.beams != second.beams and None in (first.beams, second.beams):
        if len(first.beams or second.beams or ()) < 2:
            raise InputError("One dose is a single beam's and the other a whole plan's. Give two of the same kind.")
        logger.warning(
            "One dose is the sum of %d beams. Check that they are all.", len(first.beams or second.beams or ())
        )
    _compare_patients(first.patient_id, second.patient_id, "The two doses")
    return first, second, link_frames(first.frame_uid, second.frame_uid, transform, names="The two doses")


def _compare_patients(first_id: str, second_id: str, names: str) -> None:
    if first_id and second_id and first_id != second_id:
        logger.warning("%s have different patient IDs.", names)


def regions_for(dose: Dose, structures: Path, transform: Path | str | None = None) -> Iterator[Region]:
    """One at a time, since each is large."""
    if dose.image.GetDepth() < 2:
        raise InputError(f"The dose {dose.file} is one plane, and a DVH needs a volume. Export the 3D dose.")
    found, coarsest_mm = read_structures(structures, dose), min(dose.image.GetSpacing()) / 2
    _compare_patients(found.patient_id, dose.patient_id, "The dose and the structures")
    if found.skipped:
        logger.info("%d structure(s) without a volume are skipped: points, lines or empty ones.", len(found.skipped))
    names = "The structures and the dose"
    read_mask = lru_cache(maxsize=1)(read_image)  # A file's labels come one after another.
    for name, path, label in found.masks:
        image = read_mask(path)
        mask = mask_region(image != 0 if label is None else image == label, coarsest_mm=coarsest_mm)
        yield Region(name, is_target(name), mask, link_frames(None, None, transform, names=names))
    links = {
        uid: link_frames(uid, dose.frame_uid, transform, names=names)
        for uid in {one.frame_uid for one in found.contours}
    }
    slice_mm = found.contours and slice_spacing_mm([one.contours_mm for one in found.contours])
    for one in found.contours:
        mask = contour_region(one.contours_mm, slice_mm=slice_mm or dose.image.GetSpacing()[2], coarsest_mm=coarsest_mm)
        yield Region(one.name, one.is_target, mask, links[one.frame_uid])


def require_overlap(curves: Sequence[DVH]) -> None:
    if not any(curve.in_grid_share for curve in curves):
        raise InputError("No structure lies in the dose grid. Check that they belong together, or give --transform.")
    if partly := sum(curve.in_grid_share < 0.999 for curve in curves):
        logger.warning("%d structure(s) reach beyond the dose grid. Their doses are those of the part inside.", partly)
