"""The received objects, in a folder for each patient and series. Every name in it is a digest."""

import os
import secrets
import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from cbct2ct.checks import node as rules
from cbct2ct.core.findings import Check
from cbct2ct.io.atomic import PARTIAL_PREFIX, sync_folder, write_synced
from cbct2ct.io.dicom.header import Header
from cbct2ct.io.files import short_digest
from cbct2ct.node.objects import OUT_OF_RESOURCES, RefusedError, meaning_of, require_sound
from cbct2ct.store.node import NODE_FOLDER, RECEIVED, NodeRecord

# Beside the objects lie the marks of what was seen of them. `course` passes over names that start with a dot.
_OTHER, _AGAIN, _REFUSED, _CONTESTED = "other", "again", ".refused-", ".contested"
_ASIDE, _OWN, _UNPLACED = ".set-aside", ".own", ".refused"
_KEY_DIGITS, _MOST_RESERVE_BYTES = 24, 10**9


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
        self._salt, self._index, self._lock = record.salt, own / "uids", threading.Lock()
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

    def keep(self, content: bytes, header: Header, *, role: str | None = None) -> None:
        """Put an object safely on disk, or raise `RefusedError`. `role` says what a scan of unclear kind is."""
        with (traffic := self.traffic_of(self.patient_of(header))).lock:
            traffic.heard = time.time()
            try:
                require_sound(content, header)
                is_new = self._store(content, header, role)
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
        (self._index / self._series_key(header)).write_text(_OWN)

    def delete(self, patient: str, *, unless_after: float) -> bool:
        """Delete all that a patient was sent, unless something came after that time."""
        with self.traffic_of(patient).lock:
            if last_arrival(self.folder / patient) > unless_after:
                return False
            doomed = (self.folder / patient).rename(self.folder / f"{PARTIAL_PREFIX}{patient}")
            for name in {path.name[:_KEY_DIGITS] for path in doomed.glob("*/*.dcm")}:
                with suppress(OSError):
                    if (self._index / name).read_text().startswith(patient):
                        (self._index / name).unlink()
            shutil.rmtree(doomed)
        return True

    def _key(self, *parts: str) -> str:
        return short_digest(self._salt, *parts, length=_KEY_DIGITS)

    def _series_key(self, header: Header) -> str:
        return self._key("series", header.labels.SeriesInstanceUID, header.labels.StudyInstanceUID)

    def _place(self, key: str) -> str:
        """The folder that first got this series or object, if it is still there."""
        with suppress(FileNotFoundError):
            place = (self._index / key).read_text()
            return place if place == _OWN or (self.folder / place).is_dir() else ""
        return ""

    def _folder_for(self, header: Header, role: str | None) -> Path:
        """A scan's results go by its series, so one series must not be two patients'."""
        patient, key = self.patient_of(header), self._series_key(header)
        is_scan = header.labels.Modality == "CT" and header.labels.SeriesInstanceUID
        with self._lock:
            first, own = self._place(key) if is_scan else "", f"{patient}/{(is_scan and role) or 's'}-{key[:16]}"
            if first == _OWN:
                place = own if header.labels.is_ours else f"{patient}/{_OWN}"
            elif first and not first.startswith(patient):
                (self.folder / first / _CONTESTED).touch()
                self.traffic_of(first.partition("/")[0]).arrived = time.time()
                place = f"{patient}/{_ASIDE}"
            else:
                place = first or own
            if not (folder := self.folder / place).is_dir():
                folder.mkdir(parents=True)
                sync_folder(folder.parent)
                sync_folder(self.folder)
            if is_scan and not first:
                (self._index / key).write_text(place)
        return folder

    def _store(self, content: bytes, header: Header, role: str | None) -> bool:
        folder, key = self._folder_for(header, role), self._key("object", header.uid)
        place = self._place(key)
        paths = [one / f"{key}.dcm" for one in (folder, self.folder / place)]
        first = (
            None if folder.name.startswith(".") and not paths[0].exists() else next(filter(Path.exists, paths), None)
        )
        if path := _path_beside(first, content, folder) if first else paths[0]:
            self._write(path, content)
        if not (first or folder.name.startswith(".")):
            (self._index / key).write_text(folder.relative_to(self.folder).as_posix())
        marks = [mark for one in (folder, folder.with_name(_UNPLACED)) if (mark := one / f"{_REFUSED}{key}").exists()]
        for mark in marks:
            mark.unlink()
        return bool(path or marks)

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
            folder = self._folder_for(header, role) if is_scan else self.folder / self.patient_of(header) / _UNPLACED
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"{_REFUSED}{key}").touch()
            return True
        return False


def _path_beside(first: Path, content: bytes, folder: Path) -> Path | None:
    """Where an object goes whose UID the `first` already has. None if it adds nothing."""
    earlier, is_beside = first.read_bytes(), first.parent == folder
    if is_beside and earlier == content:
        return None
    meaning, earlier_meaning = meaning_of(content), meaning_of(earlier)
    kind = _AGAIN if meaning.content == earlier_meaning.content else _OTHER
    if is_beside and kind == _OTHER and len(content) >= len(earlier) and content.startswith(earlier.rstrip(b"\0")):
        return first  # That was copied before it was all written.
    path = folder / f"{first.stem}-{kind}-{short_digest(*meaning, length=16)}.dcm"
    return None if path.exists() or (is_beside and meaning == earlier_meaning) else path


def _entries(folder: Path) -> list[os.DirEntry]:
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as entries:
        return sorted(entries, key=lambda entry: entry.name)
    return []


def last_arrival(patient: Path) -> float:
    """When the files in a patient's folder last changed."""
    return max((series.stat().st_mtime for series in _entries(patient)), default=0.0)


def files_id(patient: Path) -> str:
    """A digest of a patient's files, which any arrival or deletion changes."""
    series = _entries(patient)
    names = (one.name for folder in series for one in _entries(Path(folder)))
    return short_digest(*(str(folder.stat().st_mtime_ns) for folder in series), *names, length=32)


@dataclass(frozen=True)
class Mark:
    """A check of the files that arrived in a series' folder. It concerns the objects with these `keys`, or all."""

    check: Check
    folder: Path
    keys: frozenset[str] | None = None

    @property
    def is_lack(self) -> bool:
        """Whether it is of objects that should come again."""
        return self.check.name == rules.REFUSED_OBJECTS.name

    def concerns(self, file: Path) -> bool:
        """Whether a case that uses this file should know."""
        return file.parent == self.folder and (self.keys is None or file.name[:_KEY_DIGITS] in self.keys)


def marks_in(patient: Path) -> Iterator[Mark]:
    """What was seen of a patient's objects as they arrived."""
    for folder in map(Path, _entries(patient)):
        names = [one.name for one in _entries(folder)]
        if folder.name == _ASIDE and names:
            yield Mark(rules.SET_ASIDE(len(names), folder), folder)
        elif others := [name for name in names if f"-{_OTHER}-" in name]:
            check = rules.OTHER_CONTENT(len(others), Path(RECEIVED, patient.name, folder.name, others[0]).as_posix())
            yield Mark(check, folder, frozenset(name[:_KEY_DIGITS] for name in others))
        if _CONTESTED in names:
            yield Mark(rules.CONTESTED_SERIES(), folder)
        if refused := sum(name.startswith(_REFUSED) for name in names):
            yield Mark(rules.REFUSED_OBJECTS(refused), folder)
