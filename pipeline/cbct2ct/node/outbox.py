"""A destination's queue on disk, and the storage user that empties it."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pydicom
from pydicom import uid
from pynetdicom import build_context, evt
from pynetdicom.status import code_to_category

from cbct2ct.errors import Cbct2ctError, explained
from cbct2ct.io.atomic import sync_folder, write_synced
from cbct2ct.io.dicom.header import Header
from cbct2ct.io.files import short_digest
from cbct2ct.io.node_settings import RESULT_KINDS, Destination, NodeSettings
from cbct2ct.node.links import PROMPTLY, Links, application_entity
from cbct2ct.node.objects import header_of
from cbct2ct.store.node import NODE_FOLDER, RECENT_S, NodeCase, Parcel
from cbct2ct.store.results import DOSE_DICOM_FILE, REG_FILE, SERIES_FOLDER, STRUCTURES_FILE

OUTBOX = Path(NODE_FOLDER, "outbox")
# In this order, so that an object follows what it refers to.
_FILES = STRUCTURES_FILE, REG_FILE, DOSE_DICOM_FILE
_CLASSES = uid.CTImageStorage, uid.RTStructureSetStorage, uid.SpatialRegistrationStorage, uid.RTDoseStorage
_LEAST_PAUSE_S, _MOST_PAUSE_S = 1.0, 60.0

logger = logging.getLogger(__name__)


class _UnreachableError(Cbct2ctError):
    """No object gets through, so the other parcels need not be tried."""


class Outbox:
    """Holds a copy of each result until the destination has acknowledged it. `on_queued` sees each series' header."""

    def __init__(
        self, destination: Destination, settings: NodeSettings, out: Path, on_queued: Callable[[Header], None]
    ) -> None:
        self.destination, self.out, self.on_queued = destination, out, on_queued
        self.folder = out / OUTBOX / short_digest(destination.name.casefold(), length=16)
        self._entity, self._links = application_entity(settings.ae_title), Links()
        self._tls = settings.tls.context(listens=False) if settings.tls and destination.tls else None
        records = sorted(self.folder.glob(f"*/{Parcel.FILE}"))
        self._parcels = {path.parent.name: Parcel.read(path.parent) for path in records}
        # For each case with objects to send, why the last try failed.
        self._unsent = {case: "" for case, one in self._parcels.items() if one.result_id and self._files(case)}
        self._held: set[str] = set()
        self._left_out = [_CLASSES[1 + RESULT_KINDS.index(kind)] for kind in destination.leave_out]
        self._lock, self._wake, self._is_stopped = threading.Lock(), threading.Event(), False

    def hold(self, case: NodeCase) -> None:
        """Keep a case's result back while its inputs have changed, as it may be about to be withdrawn."""
        if case.is_open:
            self._held.add(case.case)
        elif case.case in self._held:
            self._held.remove(case.case)
            self._wake.set()

    def offer(self, case: NodeCase) -> None:
        """Queue a case's new result, or withdraw one that no longer holds. The same inputs' result goes only once."""
        name, parcel = case.case, self._parcels.get(case.case, Parcel())
        if parcel.result_id == case.result_id or not (name in self._parcels or case.is_recent):
            return
        with self._lock:
            parcel = self._parcels.get(name, parcel)
            self._save(name, Parcel(outdated_at=time.time() if parcel.begun else parcel.outdated_at))
            self._unsent.pop(name, None)
            for path in self._files(name):
                path.unlink()
        if not case.result_id:
            return
        slices = sorted((self.out / name / SERIES_FOLDER).glob("*.dcm"))
        if not slices:
            raise Cbct2ctError(f"The series of {name} has gone from its folder, so it cannot be sent yet.")
        others = [path for file in _FILES if (path := self.out / name / file).exists()]
        for number, path in enumerate([*slices, *others]):
            write_synced(self.folder / name / f"{number:05d}.dcm", content := path.read_bytes())
            if path in (slices[0], *others) and (header := header_of(content)):
                self.on_queued(header)
        sync_folder(self.folder / name)
        with self._lock:
            self._save(name, replace(self._parcels[name], result_id=case.result_id))
            self._unsent[name] = ""
        self._wake.set()

    def unsent(self, case: str) -> str | None:
        """None if nothing of a case is in the queue; else why the last try failed, if one has."""
        return self._unsent.get(case)

    def has(self, case: str) -> bool:
        """Whether the destination has all of a case's result."""
        return case not in self._unsent and bool(self._parcels.get(case, Parcel()).result_id)

    def has_outdated(self, case: str) -> bool:
        """Whether a result that the destination has was lately replaced or withdrawn."""
        return time.time() - self._parcels.get(case, Parcel()).outdated_at < RECENT_S

    def run(self) -> None:
        """Send until stopped. The pause after a failure doubles, up to a minute."""
        pause_s = 0.0
        while not self._is_stopped:
            self._wake.clear()
            pause_s = 0.0 if self._send_all() else min(max(2 * pause_s, _LEAST_PAUSE_S), _MOST_PAUSE_S)
            if not self._is_stopped:
                self._wake.wait(pause_s or None)

    def stop(self) -> None:
        """Send no further object."""
        self._is_stopped = True
        self._wake.set()

    def cut(self) -> None:
        """Stop waiting for the destination's answer."""
        self._links.cut()

    def _files(self, case: str) -> list[Path]:
        return sorted((self.folder / case).glob("*.dcm"))

    def _save(self, case: str, parcel: Parcel) -> None:
        parcel.write(self.folder / case)
        sync_folder(self.folder / case)
        self._parcels[case] = parcel

    def _send_all(self) -> bool:
        with self._lock:
            cases = list(self._unsent)
        for case in cases:
            try:
                self._send(case)
            except Exception as error:
                is_down, cause = isinstance(error, _UnreachableError), str(explained(error))
                with self._lock:
                    if self._unsent.get(case) != cause:
                        logger.info(
                            "%s: not sent to %s, and will be tried again. %s", case, self.destination.name, cause
                        )
                    self._unsent |= {one: cause for one in self._unsent if is_down or one == case}
                if is_down:
                    break
        return not self._unsent

    def _send(self, case: str) -> None:
        with self._lock:
            result_id, files = self._parcels[case].result_id, self._files(case)
        if self._is_stopped or case in self._held or not result_id:
            return
        association, refusals = self._associate(), []
        try:
            for path in files:
                with self._lock:
                    if self._is_stopped or case in self._held or self._parcels[case].result_id != result_id:
                        return
                    dataset = pydicom.dcmread(path)
                    if not self._parcels[case].begun:
                        self._save(case, replace(self._parcels[case], begun=True))
                if dataset.SOPClassUID not in self._left_out and (refusal := _store(association, dataset)):
                    refusals.append(refusal)
                    if dataset.SOPClassUID == uid.CTImageStorage:  # The rest refers to the images.
                        break
                    continue
                with self._lock:
                    if self._parcels[case].result_id == result_id:
                        path.unlink()
        finally:
            association.release()
        if refusals:
            raise Cbct2ctError(" ".join(refusals))
        with self._lock:
            if self._parcels[case].result_id == result_id:
                del self._unsent[case]
                logger.info("%s: sent to %s.", case, self.destination.name)

    def _associate(self) -> Any:
        to, syntaxes = self.destination, list[str]((uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian))
        # An explicit length ends at 64 kB a contour.
        contexts = [build_context(one, syntaxes[: 2 if one == uid.CTImageStorage else 1]) for one in _CLASSES]
        opened = (evt.EVT_CONN_OPEN, lambda event: self._links.add(event.assoc.dul.socket.socket))
        tls = (self._tls, to.address) if self._tls else None
        try:
            association = self._entity.associate(
                to.address, to.port, contexts, to.ae_title, tls_args=tls, evt_handlers=[opened, PROMPTLY]
            )
        except OSError as error:
            raise _UnreachableError(f"{to.address} cannot be found: {error.strerror}.") from error
        if association.is_rejected:
            raise _UnreachableError(f"It turned the node away: {association.acceptor.primitive.reason_str}.")  # type: ignore[union-attr]
        if association.rejected_contexts and not association.accepted_contexts:
            raise _UnreachableError("It takes no CT images. Check that it is a storage provider.")
        if not association.is_established:
            raise _UnreachableError(f"There is no answer at {to.address}, port {to.port}{', or TLS failed' * to.tls}.")
        return association


def stray_queues(out: Path, outboxes: Sequence[Outbox]) -> int:
    """How many results are queued for destinations other than these."""
    parcels = {path.parent for path in (out / OUTBOX).glob("*/*/*.dcm")}
    return sum(all(parcel.parent != one.folder for one in outboxes) for parcel in parcels)


def _store(association: Any, dataset: pydicom.Dataset) -> str | None:
    """Send an object, and say why if it is refused."""
    kind = dataset.SOPClassUID.name.removesuffix(" Storage")
    if dataset.SOPClassUID not in [one.abstract_syntax for one in association.accepted_contexts]:
        return f"It takes no {kind}; see leave_out in the site file."
    if not association.is_established or (status := association.send_c_store(dataset).get("Status")) is None:
        raise Cbct2ctError("The connection broke off.")
    is_stored = code_to_category(status) in ("Success", "Warning")
    return None if is_stored else f"It refused the {kind} with the status {status:04X}."
