"""Rigid Spatial Registration objects (DICOM PS3.3 C.20.2), read by frame UID."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from cbct2ct.core.grids import is_rigid
from cbct2ct.core.radiotherapy import Person
from cbct2ct.errors import InputError
from cbct2ct.io.dicom.objects import person_of, read_object, text
from cbct2ct.io.files import File

Matrix = tuple[tuple[float, ...], ...]
IDENTITY: Matrix = tuple(map(tuple, np.eye(4).tolist()))


@dataclass(frozen=True)
class Registration:
    """The rigid matrices between some frames of reference."""

    file: File
    person: Person
    made: str  # Date and time, as text that sorts.
    to_registered: dict[str, np.ndarray]  # By frame UID: from that frame's points to the registered frame's.

    def links(self, first_uid: str | None, second_uid: str | None) -> bool:
        """Whether it has both frames."""
        return first_uid in self.to_registered and second_uid in self.to_registered

    def matrix(self, *, from_uid: str | None, to_uid: str | None) -> Matrix:
        """Maps points of one frame to points of the other, in LPS mm."""
        if not (from_uid and to_uid and self.links(from_uid, to_uid)):
            raise InputError(
                f"The registration {self.file} does not link the frames of reference of both scans. "
                "Export the one that belongs to this pair."
            )
        return tuple(map(tuple, np.linalg.solve(self.to_registered[to_uid], self.to_registered[from_uid]).tolist()))


def read_registration(file: File) -> Registration:
    """Read a registration, which must be rigid."""
    return read_object(file, "REG", _registration)


def _registration(dataset: Any, file: File) -> Registration:
    to_registered: dict[str, np.ndarray] = {}
    for item in (item for item in dataset.RegistrationSequence if text(item, "FrameOfReferenceUID")):
        if not is_rigid(matrix := _item_matrix(item)):
            raise InputError(f"The registration {file} is not rigid: it scales, shears or mirrors.")
        if not np.allclose(to_registered.setdefault(text(item, "FrameOfReferenceUID"), matrix), matrix):
            raise InputError(f"The registration {file} gives one frame of reference two matrices.")
    if registered_uid := text(dataset, "FrameOfReferenceUID"):  # The registered frame need not have an item.
        to_registered.setdefault(registered_uid, np.eye(4))
    made = f"{text(dataset, 'ContentDate')} {text(dataset, 'ContentTime')}"
    return Registration(file, person_of(dataset), made, to_registered)


def _item_matrix(item: Any) -> np.ndarray:
    (registration,) = item.MatrixRegistrationSequence
    first, *later = (
        np.array(step.FrameOfReferenceTransformationMatrix, float).reshape(4, 4) for step in registration.MatrixSequence
    )
    for matrix in later:  # The first in the sequence is applied first.
        first = matrix @ first
    return first
