"""The watched folder. It is polled, since a network share tells of no changes, and it is never written to."""

import re
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from pydicom.uid import MediaStorageDirectoryStorage

from cbct2ct.cases import layout
from cbct2ct.checks import limits
from cbct2ct.errors import explained
from cbct2ct.io.files import READ_ERRORS, File, Opener, file_states, list_files, may_be_dicom
from cbct2ct.io.node_settings import NodeSettings
from cbct2ct.node.inbox import Inbox
from cbct2ct.node.notices import Notices
from cbct2ct.node.objects import OUT_OF_RESOURCES, RefusedError, header_of, require_sound
from cbct2ct.node.receiver import STORAGE_CLASSES
from cbct2ct.store.node import NODE_FOLDER, Watched

_LEAST_PAUSE_S, _MARKER_BYTES = 1.0, 132
_UNWRITTEN = bytes(4096)  # Windows gives a copy its full size first, and fills it in later.


@dataclass
class _Pending:
    since: float
    next_try: float = 0.0


class Watcher:
    """Copies each DICOM file into the inbox, once it has stopped changing and is whole."""

    def __init__(self, folder: Path, settings: NodeSettings, out: Path, inbox: Inbox, notices: Notices) -> None:
        self.folder, self.settings, self.inbox, self.notices = folder, settings, inbox, notices
        self._own = out / NODE_FOLDER
        self._done = set((Watched.find(self._own) or Watched()).files)
        self._pending: dict[str, _Pending] = {}
        self._patients: dict[str, str] = {}  # By folder, whose object was last seen there.

    @property
    def unfinished(self) -> int:
        """How many files are waited for."""
        return len(self._pending)

    def run(self, stopped: threading.Event) -> None:
        """Poll until stopped, and for at most a tenth of the time where nothing is new."""
        while not stopped.is_set():
            started = time.monotonic()
            try:
                self.poll(stopped)
                self.notices.clear("watch")
            except Exception as error:
                self.notices.add(f"The watched folder cannot be read. {self._masked(error)}", about="watch")
            stopped.wait(max(_LEAST_PAUSE_S, 0 if self._pending else 10 * (time.monotonic() - started)))

    def poll(self, stopped: threading.Event) -> None:
        """Take the files that were the same at the last poll."""
        files, unread = list_files(self.folder)
        states, before = {file_states([file]): file for file in files}, len(self._done)
        earlier = self._pending
        self._pending = {
            state: earlier.get(state) or _Pending(time.time()) for state in states if state not in self._done
        }
        with Opener() as opener:
            for state, pending in list(self._pending.items()):
                is_due = state in earlier and pending.next_try <= time.time() and not stopped.is_set()
                if is_due and self._take(states[state], state, pending, opener):
                    self._done.add(state)
                    del self._pending[state]
        for folder in {states[state].folder for state in self._pending} & self._patients.keys():
            self.inbox.traffic_of(self._patients[folder]).heard = time.time()  # So their quiet time has not begun.
        if unread:
            such = (
                f"{len(unread)} zip(s) or folder(s) in the watched folder cannot be read, or are still being written."
            )
            self.notices.add(such, about="unread")
        else:
            self.notices.clear("unread")
        if len(self._done) > before:
            self._done &= self._done if unread else states.keys()
            Watched(files=sorted(self._done)).write(self._own)

    def _take(self, file: File, state: str, pending: _Pending, opener: Opener) -> bool:
        """Whether the file is dealt with. One that stays broken is refused after the time for what is missing."""
        still_s = time.time() - pending.since
        is_overdue = still_s > max(60 * self.settings.wait_minutes, self.settings.quiet_seconds)
        pending.next_try = time.time() + min(still_s, self.settings.quiet_seconds) / 4
        try:
            with opener.open(file) as stream:
                if not may_be_dicom(content := stream.read(_MARKER_BYTES)):
                    may_become_dicom = not any(content[:128]) and not file.member
                    return is_overdue or not may_become_dicom
                if file.size > limits.MAX_RECEIVED_BYTES:
                    raise RefusedError("It is past the limit on an object's size.")
                content += stream.read(file.size)
            if not (header := header_of(content)):
                return is_overdue
            if not header.cut_short and header.labels.SOPClassUID not in STORAGE_CLASSES:
                return bool(header.uid or header.labels.SOPClassUID == MediaStorageDirectoryStorage) or is_overdue
            if header.labels.SeriesInstanceUID:
                self._patients[file.folder] = self.inbox.patient_of(header)
            may_be_unwritten = (
                content.endswith(_UNWRITTEN) and not file.member and still_s < self.settings.quiet_seconds
            )
            if may_be_unwritten or file_states([file]) != state:
                return False
            if not is_overdue:
                try:
                    require_sound(content, header)
                except RefusedError:
                    return False
            role = layout.parse(Path(file.folder)).role
            self.inbox.keep(content, header, role=role if role in (layout.CBCT, layout.CT) else None)
        except RefusedError as refusal:
            self.notices.add(f"A file of {file.size:,} bytes in the watched folder was refused. {refusal}")
            return refusal.status != OUT_OF_RESOURCES
        except (*READ_ERRORS, KeyError):
            if is_overdue:
                self.notices.add("A file in the watched folder cannot be read. Check its permissions.", about="file")
            return False
        return True

    def _masked(self, error: Exception) -> str:
        """The folders below it can be named after patients."""
        return re.sub(rf"(?<={re.escape(str(self.folder))})[/\\].*", "", str(explained(error)))
