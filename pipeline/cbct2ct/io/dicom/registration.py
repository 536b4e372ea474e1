"""Rigid Spatial Registration objects (DICOM PS3.3 C.20.2), read by frame UID."""

from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from cbct2ct.errors import InputError
from cbct2ct.io.files import File

Matrix = tuple[tuple[float, ...], ...]
IDENTITY: Matrix = tuple(map(tuple, np.eye(4).tolist()))


@dataclass(frozen=True)
class Registration:
    file: File
    patient: str
    made: str  # Date and time, as text that sorts.
    to_registered: dict[str, np.ndarray]  # By frame UID: from that frame's points to the registered frame's.

    def links(self, first_uid: str | None, second_uid: str | None) -> bool:
        return first_uid in self.to_registered and second_uid in self.to_registered

    def matrix(self, *, from_uid: str | None, to_uid: str | None) -> Matrix:
        """Maps points of one frame to points of the other, in LPS mm."""
        if not (from_uid and to_uid and self.links(from_uid, to_uid)):
            raise InputError(
                f"The registration {self.file} does not link the frames of reference of both scans. "
                "Export the one that belongs to this pair."
            )
        return tuple(map(tuple, np.linalg.solve(self.to_registered[to_uid], self.to_registered[from_uid]).tolist()))


def read_registration(stream: IO[bytes], file: File, *, patient: str) -> Registration:
    import pydicom  # Here, so that cases of NIfTI files can name these types without the cost.

    try:
        dataset = pydicom.dcmread(stream, force=True)  # type: ignore[arg-type]
        items = [
            (str(item.FrameOfReferenceUID), _item_matrix(item))
            for item in dataset.RegistrationSequence
            if item.get("FrameOfReferenceUID")
        ]
    except Exception as error:  # pydicom raises a dozen unrelated types on damaged bytes.
        raise InputError(f"The registration {file} is truncated or damaged.") from error
    to_registered: dict[str, np.ndarray] = {}
    for frame_uid, matrix in items:
        rotation = matrix[:3, :3]
        rigid = np.allclose(rotation.T @ rotation, np.eye(3), atol=1e-3) and np.linalg.det(rotation) > 0
        if not (rigid and np.isfinite(matrix).all() and np.allclose(matrix[3], [0, 0, 0, 1])):
            raise InputError(f"The registration {file} is not rigid: it scales, shears or mirrors.")
        if not np.allclose(to_registered.setdefault(frame_uid, matrix), matrix):
            raise InputError(f"The registration {file} gives one frame of reference two matrices.")
    if dataset.get("FrameOfReferenceUID"):  # The registered frame need not have an item.
        to_registered.setdefault(str(dataset.FrameOfReferenceUID), np.eye(4))
    made = f"{dataset.get('ContentDate') or ''} {dataset.get('ContentTime') or ''}"
    return Registration(file, patient, made, to_registered)


def _item_matrix(item: Any) -> np.ndarray:
    (registration,) = item.MatrixRegistrationSequence
    first, *later = (
        np.array(step.FrameOfReferenceTransformationMatrix, float).reshape(4, 4) for step in registration.MatrixSequence
    )
    for matrix in later:  # The first in the sequence is applied first.
        first = matrix @ first
    return first
