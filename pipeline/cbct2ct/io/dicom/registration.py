"""Rigid Spatial Registration objects (DICOM PS3.3 C.20.2). An item is that of the images that it refers to."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cbct2ct.core.grids import is_rigid
from cbct2ct.core.radiotherapy import Person, Source
from cbct2ct.errors import InputError
from cbct2ct.io.dicom.objects import items, person_of, read_object, referenced_uids, source_of, text
from cbct2ct.io.dicom.series import Series
from cbct2ct.io.files import File

Matrix = tuple[tuple[float, ...], ...]
IDENTITY: Matrix = tuple(map(tuple, np.eye(4).tolist()))


class Item(NamedTuple):
    """The matrix from the points of a frame, or of some images, to those of the registered frame."""

    frame_uid: str
    image_uids: frozenset[str]
    matrix: np.ndarray


@dataclass(frozen=True, eq=False)
class Registration:
    """The rigid matrices between some frames of reference or images."""

    file: File
    source: Source
    person: Person
    made: str  # Date and time, as text that sorts.
    registered_uid: str
    items: tuple[Item, ...]
    images_by_series: Mapping[str, frozenset[str]]  # What it lists apart from its items, by series UID.

    def images_of(self, series: Series) -> frozenset[str]:
        """The images of this series that it lists."""
        own = [item.image_uids for item in self.items if item.image_uids & series.instance_uids]
        return self.images_by_series.get(series.uid) or (own[0] if own else frozenset())

    def refers_to(self, series: Series) -> bool:
        """Whether it names this very series, and not only its frame."""
        return series.uid in self.images_by_series or bool(self.images_of(series))

    def frames(self) -> set[str]:
        """The frames of reference that it names."""
        return {self.registered_uid, *(item.frame_uid for item in self.items)} - {""}

    def between_scans(self, cbct: Series, ct: Series) -> Matrix | None:
        """The matrix from CBCT points to CT points; None if this is not their registration.

        CBCTs of several days can share a frame, so a CBCT never takes other images' matrix. The series of one planning
        session do lie alike in theirs.
        """
        others = self.images_by_series.keys() - {ct.uid}
        if cbct.person.conflict(self.person) or (others and not self.refers_to(cbct)):
            return None
        from_cbct, from_ct = self._items_of(cbct), self._items_of(ct)
        from_cbct = [item for item in from_cbct if not item.image_uids or self.refers_to(cbct)]
        if cbct.frame_uid == ct.frame_uid:  # Each has an item of its own, which only its images can show.
            from_cbct = [item for item in from_cbct if not item.image_uids & ct.instance_uids]
            from_ct = [item for item in from_ct if not item.image_uids & cbct.instance_uids]
            from_ct = from_ct or self._registered(ct.frame_uid)
            if not (self.refers_to(cbct) or self.refers_to(ct)):
                return None
        return _from_to(from_cbct, from_ct)

    def between_frames(self, from_uid: str | None, to_uid: str | None) -> Matrix | None:
        """The matrix from one frame's points to the other's; None if it has no single one."""
        return _from_to(self._in_frame(from_uid), self._in_frame(to_uid))

    def _items_of(self, series: Series) -> list[Item]:
        own = [item for item in self.items if item.image_uids & series.instance_uids]
        return own or self._in_frame(series.frame_uid)

    def _in_frame(self, frame_uid: str | None) -> list[Item]:
        return [item for item in self.items if frame_uid and item.frame_uid == frame_uid] or self._registered(frame_uid)

    def _registered(self, frame_uid: str | None) -> list[Item]:
        """The registered frame need not have an item."""
        return [Item(frame_uid, frozenset(), np.eye(4))] if frame_uid and frame_uid == self.registered_uid else []


def _from_to(first: list[Item], second: list[Item]) -> Matrix | None:
    if not all(own and all(np.allclose(item.matrix, own[0].matrix) for item in own) for own in (first, second)):
        return None
    return tuple(map(tuple, np.linalg.solve(second[0].matrix, first[0].matrix).tolist()))


def read_registration(file: File) -> Registration:
    """Read a registration, which must be rigid."""
    return read_object(file, "REG", _registration)


def _registration(dataset: Any, file: File) -> Registration:
    found = tuple(
        Item(text(item, "FrameOfReferenceUID"), referenced_uids(item, "ReferencedImageSequence"), _item_matrix(item))
        for item in dataset.RegistrationSequence
    )
    if not all(is_rigid(item.matrix) for item in found):
        raise InputError(f"The registration {file} is not rigid: it scales, shears or mirrors.")
    for item in found:
        if _from_to([one for one in found if one[:2] == item[:2]], [item]) is None:
            raise InputError(f"The registration {file} gives one frame of reference two matrices.")
    studies = dataset, *items(dataset, "StudiesContainingOtherReferencedInstancesSequence")
    images_by_series = {
        text(series, "SeriesInstanceUID"): referenced_uids(series, "ReferencedInstanceSequence")
        for study in studies
        for series in items(study, "ReferencedSeriesSequence")
        if not any(".481." in text(one, "ReferencedSOPClassUID") for one in items(series, "ReferencedInstanceSequence"))
    }  # RT objects, whose classes have 481 in them, are no scans.
    label = text(dataset, "ContentDescription") or text(dataset, "ContentLabel")
    made = f"{text(dataset, 'ContentDate')} {text(dataset, 'ContentTime')[:6]}".strip()
    about = file, source_of(dataset, label, text(dataset, "ContentDate")), person_of(dataset), made
    return Registration(*about, text(dataset, "FrameOfReferenceUID"), found, images_by_series)


def _item_matrix(item: Any) -> np.ndarray:
    (registration,) = item.MatrixRegistrationSequence
    first, *later = (
        np.array(step.FrameOfReferenceTransformationMatrix, float).reshape(4, 4) for step in registration.MatrixSequence
    )
    for matrix in later:  # The first in the sequence is applied first.
        first = matrix @ first
    return first
