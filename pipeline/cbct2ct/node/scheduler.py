"""Whose turn it is, what follows from a turn, and when received files are deleted."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from cbct2ct.errors import InputError, explained
from cbct2ct.io.node_settings import NodeSettings
from cbct2ct.node.arrivals import files_id
from cbct2ct.node.inbox import Inbox
from cbct2ct.node.notices import Notices
from cbct2ct.node.outbox import Outbox
from cbct2ct.node.turn import Request
from cbct2ct.node.worker import Worker, WorkerEndedError
from cbct2ct.store.node import ACTIVE_S, DAY_S, NODE_FOLDER, NodePatient

SETTLE_S = 1.0  # A sender's next object comes sooner than this, so headers are not read again for each.
_TICK_S, _RESCAN_S = 0.1, 15.0
_LEAST_RETRY_S, _MOST_RETRY_S = 10.0, 1800.0

logger = logging.getLogger(__name__)


@dataclass
class Tracked:
    """A patient's record, and what is only remembered of them."""

    record: NodePatient = field(default_factory=NodePatient)
    is_stale: bool = False  # Their files are not those of the record.
    served_at: float = 0.0
    served_files_id: str = ""  # A turn that fails leaves the record's own behind.
    failures: int = 0
    retry_at: float | None = None
    crashes: Counter[str] = field(default_factory=Counter)  # By the case that was being converted; else by "".


class Scheduler:
    """Gives the worker one patient at a time."""

    def __init__(
        self,
        settings: NodeSettings,
        out: Path,
        inbox: Inbox,
        outboxes: Sequence[Outbox],
        notices: Notices,
        worker: Worker,
        stopped: threading.Event,
    ) -> None:
        self.settings, self.inbox, self.outboxes, self.notices = settings, inbox, outboxes, notices
        self.worker, self.stopped = worker, stopped
        self._rescanned_at: float | None = None
        self.out, self.folder, self.patients = out, out / NODE_FOLDER / "patients", dict[str, Tracked]()
        for path in sorted(self.folder.glob(f"*/{NodePatient.FILE}")):
            with suppress(InputError):  # A turn makes it anew.
                self.patients[path.parent.name] = Tracked(record := NodePatient.read(path.parent))
                self._hold(record)

    def has_news(self, name: str) -> bool:
        """Whether objects of a patient have arrived that no turn has seen."""
        one = self.patients.get(name, Tracked())
        return one.is_stale or self.inbox.traffic_of(name).arrived > one.served_at

    def run(self) -> None:
        """Serve until stopped."""
        with suppress(WorkerEndedError):  # The first turn starts it again.
            self.worker.start()
        while not self.stopped.is_set():
            if not self.step():
                self.stopped.wait(_TICK_S)

    def step(self) -> bool:
        """Give a turn to the patient who is due and has waited longest, if there is one."""
        if self._rescanned_at is None:
            self._resume()
        if self._rescanned_at is None or abs(time.time() - self._rescanned_at) > _RESCAN_S:
            self._rescan(since=time.time() - ACTIVE_S if self._rescanned_at else -1)
            self._rescanned_at = time.time()
        due = [name for name in self.inbox.patients() if self._is_due(name)]
        if name := min(due, key=lambda name: self.patients[name].served_at, default=None):
            self._serve(name)
        return bool(name)

    def _resume(self) -> None:
        for name, one in self.patients.items():
            self.inbox.traffic_of(name)
            one.retry_at = 0.0 if one.record.needs_retry else None
            try:
                self._offer(one.record)  # The site file may name a new destination.
            except Exception:
                one.is_stale = True

    def _rescan(self, *, since: float) -> None:
        """Find what a restart has left undone, or a user has deleted; and delete what has had its time."""
        for name in self.inbox.patients():
            one = self.patients.setdefault(name, Tracked())
            try:
                if one.record.arrived_at > since:
                    self._look_for_changes(name, one)
                self._retire(name, one)
            except OSError as error:
                self.notices.add(f"Received files could not be listed or deleted. {explained(error)}", about="inbox")

    def _look_for_changes(self, name: str, one: Tracked) -> None:
        folder = self.inbox.folder / name
        one.is_stale |= files_id(folder) != (one.served_files_id or one.record.files_id)
        pages = [each.page for each in one.record.courses] + [
            case.page for case in one.record.cases if not case.is_open
        ]
        can_redo = folder.is_dir() and one.retry_at is None and one.record.next_after_s is None
        if can_redo and not all((self.out / page).exists() for page in pages):
            one.record, one.is_stale = replace(one.record, files_id=""), True

    def _retire(self, name: str, one: Tracked) -> None:
        if not self.settings.keep_days or self.has_news(name) or one.record.next_after_s is not None:
            return
        folder, oldest = self.inbox.folder / name, time.time() - self.settings.keep_days * DAY_S
        if one.record.arrived_at < oldest and folder.is_dir() and self.inbox.delete(name, unless_after=oldest):
            # With no files, nothing is left to wait for or to try again.
            cases = [replace(case, waits_for="") for case in one.record.cases if case.state in ("done", "refused")]
            one.retry_at, one.served_files_id = None, ""
            self._keep(name, replace(one.record, cases=cases, findings=[], problem="", files_id=files_id(folder)))
            logger.info("%s: the received files were deleted, after %g days.", name, self.settings.keep_days)

    def _is_due(self, name: str) -> bool:
        one, traffic, now = self.patients.setdefault(name, Tracked()), self.inbox.traffic_of(name), time.time()
        if abs(now - traffic.arrived) < SETTLE_S:
            return False
        has_waited = (after_s := one.record.next_after_s) is not None and now - traffic.heard >= after_s
        # The floor keeps a clock that was set back from making this a busy loop.
        has_waited = has_waited and abs(now - one.served_at) > SETTLE_S
        return self.has_news(name) or has_waited or (one.retry_at is not None and now >= one.retry_at)

    def _serve(self, name: str) -> None:
        one, settings = self.patients[name], self.settings
        if one.retry_at is not None and time.time() >= one.retry_at:
            one.crashes, one.retry_at = Counter(dict.fromkeys(one.crashes, 1)), None  # One more try for each.
        earlier, one.is_stale, one.served_at = one.record, False, time.time()
        request = Request(
            folder=self.inbox.folder / name,
            earlier=earlier,
            heard=self.inbox.traffic_of(name).heard,
            quiet_s=settings.quiet_seconds,
            wait_s=settings.wait_s,
            fatal=frozenset(case for case, count in one.crashes.items() if count > 1),
        )
        try:
            one.served_files_id = files_id(request.folder)
            one.record = self.worker.ask(request, lambda record: self._keep(name, record))
            self._offer(one.record, earlier)
        except Exception as error:
            if self.stopped.is_set():
                return
            if isinstance(error, WorkerEndedError) and self._may_try_at_once(one):
                one.is_stale = True
                return
            one.record = replace(one.record, problem=str(explained(error)), next_after_s=None)
        self._keep(name, one.record)
        _log_changes(name, earlier, one.record)
        if not one.record.needs_retry:
            one.failures, one.retry_at, one.crashes = 0, None, Counter()
        elif one.retry_at is None:
            one.retry_at = time.time() + min(_LEAST_RETRY_S * 2 ** min(one.failures, 20), _MOST_RETRY_S)
            one.failures += 1

    def _may_try_at_once(self, one: Tracked) -> bool:
        """A case gets a second try, and is then refused, so that the patient's other cases go on."""
        unfinished = [case.case for case in one.record.cases if case.state in ("converting", "interrupted")]
        one.crashes.update(blamed := unfinished or [""])
        self.notices.add("The process that converts has ended abruptly, and is started again. Check the free memory.")
        return any(one.crashes[case] <= (2 if case else 1) for case in blamed)

    def _offer(self, record: NodePatient, earlier: NodePatient | None = None) -> None:
        names = {case.case for case in record.cases}
        gone = [case for case in (earlier.cases if earlier else ()) if case.case not in names]
        for outbox in self.outboxes:
            for case in (case for case in gone if outbox.unsent(case.case) is not None):
                outbox.offer(replace(case, result_id=""))  # Someone has deleted the patient's files.
            for case in record.cases:
                outbox.offer(case)

    def _hold(self, record: NodePatient) -> None:
        for outbox in self.outboxes:
            for case in record.cases:
                outbox.hold(case)

    def _keep(self, name: str, record: NodePatient) -> None:
        """If the disk fails this, the next start finds the record stale."""
        self.patients[name].record = record
        self._hold(record)
        try:
            record.write(self.folder / name)
            self.notices.clear("records")
        except OSError as error:
            self.notices.add(f"The node cannot write its records. {explained(error)}", about="records")


def _log_changes(name: str, earlier: NodePatient, record: NodePatient) -> None:
    """Only our own words are logged. The reasons can quote what a planner has typed."""
    before = {one.case: (one.state, one.waits_for, one.finished_at) for one in earlier.cases}
    for one in (one for one in record.cases if before.get(one.case) != (one.state, one.waits_for, one.finished_at)):
        if one.state == "waiting":
            logger.info("%s: waits for %s.", one.case, one.waits_for)
        elif one.state != "queued":
            logger.info("%s: %s, image %s, plan %s.", one.case, one.state, one.image_verdict, one.plan_verdict)
    if (record.problem and record.problem != earlier.problem) or {*record.findings} - {*earlier.findings}:
        logger.info("%s: the worklist has a problem or a finding of this patient.", name)
