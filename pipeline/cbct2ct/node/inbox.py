"""The received objects, in a folder for each patient and series. Every name in it is a digest."""

import os
import secrets
import shutil
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from pydicom.uid import SpatialRegistrationStorage

from cbct2ct.io.atomic import PARTIAL_PREFIX, sync_folder, write_synced
from cbct2ct.io.dicom.header import Header
from cbct2ct.io.files import short_digest
from cbct2ct.node.arrivals import (
    AGAIN,
    ASIDE,
    CONTESTED,
    INDEX,
    KEY_DIGITS,
    OTHER,
    OWN,
    REFUSED,
    REG_FOLDER,
    UNPLACED,
    last_arrival,
)
from cbct2ct.node.objects import OUT_OF_RESOURCES, RefusedError, meaning_of, require_sound
from cbct2ct.store.node import NODE_FOLDER, RECEIVED, NodeRecord

UNWRITTEN = bytes(4096)  # Windows gives a copy its full size first, and fills it in later.
_MOST_RESERVE_BYTES = 10**9


@dataclass
class Traffic:
    """When a patient's last new object `arrived`, and when anything of theirs was last `heard` of."""

    heard: float
    arrived: float = 0.0
    lock: threading.Lock = field(default_factory=threading.Lock)


class Inbox:
    """Keeps objects for any number of threads."""

    def __init__(self, out: Path) -> None:
        self.folder, own = out / RECEIVED, out / NODE_FOLDER
        if not (record := NodeRecord.find(own)):
            (record := NodeRecord(salt=secrets.token_hex(16))).write(own)
        self._salt, self._index, self._lock = record.salt, out / INDEX, threading.Lock()
        for folder in (self.folder, self._index):
            folder.mkdir(exist_ok=True)
        for folder in (own, out):
            sync_folder(folder)
        self._traffic = {one.name: Traffic(time.time()) for one in self.folder.glob("p-*")}

    def patients(self) -> list[str]:
        """The folder's name of each patient who has been heard of."""
        return list(self._traffic.copy())

    def traffic_of(self, patient: str) -> Traffic:
        """A patient's times. After a restart, a sender gets the whole quiet time to go on."""
        return self._traffic.get(patient) or self._traffic.setdefault(patient, Traffic(time.time()))

    def keep(self, content: bytes, header: Header, *, role: str | None = None, is_copied: bool = False) -> None:
        """Put an object safely on disk, or raise `RefusedError`. `role` says what a scan of unclear kind is.

        One that `is_copied` from a folder takes the place of an earlier copy that was only its start.
        """
        with (traffic := self.traffic_of(self.patient_of(header))).lock:
            traffic.heard = time.time()
            try:
                require_sound(content, header)
                is_new = self._store(content, header, role, is_copied)
            except (RefusedError, OSError) as error:
                if self._mark_refused(header, role):
                    traffic.arrived = time.time()
                if isinstance(error, RefusedError):
                    raise
                raise RefusedError(f"It could not be stored: {error.strerror}.", OUT_OF_RESOURCES) from error
            if is_new:
                traffic.arrived = traffic.heard = time.time()

    def patient_of(self, header: Header) -> str:
        """The name of the folder of an object's patient."""
        return f"p-{self._key('patient', header.labels.person.key)[:16]}"

    def mark_own(self, header: Header) -> None:
        """Remember a series that we send, in case it comes back without our labels."""
        (self._index / self._series_key(header)).write_text(OWN)

    def delete(self, patient: str, *, unless_after: float) -> bool:
        """Delete all that a patient was sent, unless something came after that time."""
        with self.traffic_of(patient).lock:
            if last_arrival(self.folder / patient) > unless_after:
                return False
            doomed = (self.folder / patient).rename(self.folder / f"{PARTIAL_PREFIX}{patient}")
            for name in {path.name[:KEY_DIGITS] for path in doomed.glob("*/*.dcm")}:
                with suppress(OSError):
                    if (self._index / name).read_text().startswith(patient):
                        (self._index / name).unlink()
            shutil.rmtree(doomed)
        return True

    def _key(self, *parts: str) -> str:
        return short_digest(self._salt, *parts, length=KEY_DIGITS)

    def _series_key(self, header: Header) -> str:
        return self._key("series", header.labels.SeriesInstanceUID, header.labels.StudyInstanceUID)

    def _place(self, key: str) -> str:
        """The folder that first got this series or object, if it is still there."""
        with suppress(FileNotFoundError):
            place = (self._index / key).read_text()
            return place if place == OWN or (self.folder / place).is_dir() else ""
        return ""

    def _folder_for(self, header: Header, role: str | None) -> Path:
        """A scan's results go by its series, so one series must not be two patients'."""
        patient, key, labels = self.patient_of(header), self._series_key(header), header.labels
        is_scan = labels.Modality == "CT" and labels.SeriesInstanceUID
        kind = role if is_scan else REG_FOLDER if labels.SOPClassUID == SpatialRegistrationStorage else None
        with self._lock:
            first, own = self._place(key), f"{patient}/{kind or 's'}-{key[:16]}"
            if first == OWN:
                place = own if labels.is_ours else f"{patient}/{OWN}"
            elif is_scan and first and not first.startswith(patient):
                (self.folder / first / f"{CONTESTED}{patient}").touch()
                self.traffic_of(first.partition("/")[0]).arrived = time.time()
                place = f"{patient}/{ASIDE}"
            else:
                place = (is_scan and first) or own
            if not (folder := self.folder / place).is_dir():
                folder.mkdir(parents=True)
                sync_folder(folder.parent)
                sync_folder(self.folder)
            if is_scan and not first:
                (self._index / key).write_text(place)
        return folder

    def _store(self, content: bytes, header: Header, role: str | None, is_copied: bool) -> bool:
        """Whether that changed anything."""
        folder, key = self._folder_for(header, role), self._key("object", header.uid)
        path, is_used = folder / f"{key}.dcm", not folder.name.startswith(".")
        copies = sorted(folder.glob(f"{key}*")) if path.exists() or (self._index / key).exists() else []
        elsewhere = [self.folder / self._place(key) / path.name] if is_used and not copies else []
        if first := path if path in copies else next(filter(Path.exists, (*copies, *elsewhere)), None):
            is_new = self._store_beside(first, content, header, folder, is_copied)
        else:
            self._write(path, content)
            is_new = True
            if is_used:
                (self._index / key).write_text(folder.relative_to(self.folder).as_posix())
        settled = [one / f"{REFUSED}{key}" for one in (folder, folder.with_name(UNPLACED))]
        aside = folder.with_name(ASIDE) / path.name
        if is_used and aside.exists() and meaning_of(aside.read_bytes()) == meaning_of(content):
            settled.append(aside)
        for mark in (settled := [*filter(Path.exists, settled)]):
            mark.unlink()
        return is_new or bool(settled)

    def _store_beside(self, first: Path, content: bytes, header: Header, folder: Path, is_copied: bool) -> bool:
        """Keep an object whose UID the `first` already has, unless the folder has it too."""
        earlier, path, copies = first.read_bytes(), first, [*folder.glob(f"{first.name[:KEY_DIGITS]}*")]
        if earlier != content or first not in copies:
            meaning, earlier_meaning = meaning_of(content), meaning_of(earlier)
            kind = AGAIN if meaning.content == earlier_meaning.content else OTHER
            was_unfinished = len(earlier) < len(content) or earlier.endswith(UNWRITTEN)
            if (
                is_copied
                and first in copies
                and kind == OTHER
                and was_unfinished
                and content.startswith(earlier.rstrip(b"\0"))
            ):
                self._write(first, content)
                return True
            if meaning != earlier_meaning or first not in copies:
                path = folder / f"{first.name[:KEY_DIGITS]}{kind}{short_digest(*meaning, length=16)}.dcm"
        if path not in copies:
            self._write(path, content)
            return True
        # Of an RT object's versions the latest serves, and so a return to an earlier one must count.
        if copies[1:] and not header.slices and path != max(copies, key=lambda one: one.stat().st_mtime_ns):
            path.touch()
            os.utime(folder)
            return True
        return False

    def _write(self, path: Path, content: bytes) -> None:
        disk = shutil.disk_usage(self.folder)
        # The results and the worklist need some room too.
        if disk.free - len(content) < min(_MOST_RESERVE_BYTES, disk.total // 20):
            raise RefusedError("The disk is full.", OUT_OF_RESOURCES)
        partial = self.folder / f"{PARTIAL_PREFIX}{secrets.token_hex(8)}"
        try:
            write_synced(partial, content)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        sync_folder(path.parent)

    def _mark_refused(self, header: Header, role: str | None) -> bool:
        """A scan without its first or last slice shows no gap, so it must be known that one did not get in."""
        labels, key = header.labels, self._key("object", header.uid)
        # A header may end within any value, so each counts only if a later one follows.
        with suppress(OSError):
            if not (header.uid and labels.StudyInstanceUID) or (self.folder / self._place(key) / f"{key}.dcm").exists():
                return False
            is_scan = labels.Modality == "CT" and labels.FrameOfReferenceUID
            folder = self._folder_for(header, role) if is_scan else self.folder / self.patient_of(header) / UNPLACED
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"{REFUSED}{key}").touch()
            return True
        return False
