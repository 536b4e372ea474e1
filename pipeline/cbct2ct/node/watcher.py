"""The watched folder. It is polled, since a network share tells of no changes, and it is never written to."""

import re
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydicom.uid import MediaStorageDirectoryStorage

from cbct2ct.cases import layout
from cbct2ct.checks import limits
from cbct2ct.errors import explained
from cbct2ct.io.files import READ_ERRORS, File, Opener, file_states, list_files, may_be_dicom
from cbct2ct.io.node_settings import NodeSettings
from cbct2ct.node.inbox import UNWRITTEN, Inbox
from cbct2ct.node.notices import Notices
from cbct2ct.node.objects import OUT_OF_RESOURCES, TOO_LARGE, RefusedError, header_of, require_sound
from cbct2ct.node.receiver import STORAGE_CLASSES
from cbct2ct.store.node import NODE_FOLDER, Watched

_LEAST_PAUSE_S, _MARKER_BYTES = 1.0, 132


@dataclass
class _Pending:
    file: File
    since: float
    next_try: float = 0.0


class Watcher:
    """Copies each DICOM file into the inbox, once it has stopped changing and is whole."""

    def __init__(self, folder: Path, settings: NodeSettings, out: Path, inbox: Inbox, notices: Notices) -> None:
        self.folder, self.settings, self.inbox, self.notices = folder, settings, inbox, notices
        self._own = out / NODE_FOLDER
        # Files go by their state, so one that changes is a new one.
        self._done, self._junk = set((Watched.find(self._own) or Watched()).files), set[str]()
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
            except Exception as error:  # The folders below it can be named after patients.
                cause = re.sub(rf"(?<={re.escape(str(self.folder))})[/\\].*", "", str(explained(error)))
                self.notices.add(f"The watched folder cannot be read. {cause}", about="watch")
            stopped.wait(max(_LEAST_PAUSE_S, 0 if self._pending else 10 * (time.monotonic() - started)))

    def poll(self, stopped: threading.Event) -> None:
        """Take the files that were the same at the last poll."""
        files, unread = list_files(self.folder)
        states, earlier, taken = {file_states([file]): file for file in files}, self._pending, set()
        with Opener() as opener:
            new = {state: file for state, file in states.items() if state not in self._done and state not in earlier}
            self._junk = {state for state, file in new.items() if state in self._junk or _is_junk(file, opener)}
            self._pending = {state: one for state, one in earlier.items() if state in states}
            for state, pending in self._pending.items():
                if pending.next_try <= time.time() and not stopped.is_set() and self._take(pending, state, opener):
                    taken.add(state)
        self._pending = {state: one for state, one in self._pending.items() if state not in taken}
        self._pending |= {state: _Pending(file, time.time()) for state, file in new.items() if state not in self._junk}
        unfinished = {one.file.folder for one in self._pending.values() if not self._is_overdue(one)}
        for folder in unfinished & self._patients.keys():
            self.inbox.traffic_of(self._patients[folder]).heard = time.time()  # So their quiet time has not begun.
        if unread:
            such = (
                f"{len(unread)} zip(s) or folder(s) in the watched folder cannot be read, or are still being written."
            )
            self.notices.add(such, about="unread")
        else:
            self.notices.clear("unread")
        if taken:
            self._done = taken | (self._done if unread else self._done & states.keys())
            Watched(files=sorted(self._done)).write(self._own)

    def _is_overdue(self, pending: _Pending) -> bool:
        return time.time() - pending.since > self.settings.wait_s

    def _take(self, pending: _Pending, state: str, opener: Opener) -> bool:
        """Whether the file is dealt with. One that stays broken is refused after the time for what is missing."""
        file, still_s, is_overdue = pending.file, time.time() - pending.since, self._is_overdue(pending)
        pending.next_try = time.time() + min(still_s, self.settings.quiet_seconds) / 4
        try:
            if file.size > limits.MAX_RECEIVED_BYTES:
                raise RefusedError(TOO_LARGE)
            with opener.open(file) as stream:
                header = header_of(content := stream.read(file.size))
            if not header:
                return is_overdue
            if not header.cut_short and header.labels.SOPClassUID not in STORAGE_CLASSES:
                return bool(header.uid) or header.labels.SOPClassUID == MediaStorageDirectoryStorage or is_overdue
            if header.labels.SeriesInstanceUID:
                self._patients[file.folder] = self.inbox.patient_of(header)
            is_young = not file.member and still_s < self.settings.quiet_seconds
            if (is_young and content.endswith(UNWRITTEN)) or file_states([file]) != state:
                return False
            try:
                require_sound(content, header)
            except RefusedError:
                if not is_overdue:
                    return False
            role = layout.parse(Path(file.folder)).role
            self.inbox.keep(content, header, role=role if role in (layout.CBCT, layout.CT) else None, is_copied=True)
        except RefusedError as refusal:
            self.notices.add(f"A file in the watched folder was refused. {refusal}")
            return refusal.status != OUT_OF_RESOURCES
        except (*READ_ERRORS, KeyError):
            if is_overdue:
                self.notices.add("A file in the watched folder cannot be read. Check its permissions.", about="file")
            return False
        return True


def _is_junk(file: File, opener: Opener) -> bool:
    """Whether a file can never become DICOM. A log that keeps growing must hold up no case."""
    with suppress(*READ_ERRORS, KeyError), opener.open(file) as stream:
        start = stream.read(_MARKER_BYTES)
        return not may_be_dicom(start) and (any(start[:128]) or bool(file.member))
    return False
