"""`index.html`: every patient, with those who need attention first."""

import datetime
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from cbct2ct.errors import explained
from cbct2ct.io.atomic import write_text
from cbct2ct.node.notices import Notices
from cbct2ct.node.outbox import Outbox
from cbct2ct.node.scheduler import Scheduler
from cbct2ct.report.pages import render
from cbct2ct.store.node import ACTIVE_S, WORKLIST, NodeCase, NodePatient

GROUPS = URGENT, ATTENTION, UNDER_WAY, IN_ORDER, EARLIER = range(5)
_TICK_S, _HEARTBEAT_S = 0.5, 60.0
_LEVELS = {"fail": URGENT, "replan": URGENT, "warn": ATTENTION, "review": ATTENTION}
_STATES = {"queued": "Complete, and in the queue.", "converting": "Being converted."}
_STATES["interrupted"] = "Not finished, and will be tried again."


class Remark(NamedTuple):
    """Something to know of a patient, the group that it puts them in, and the day that it is about."""

    group: int
    text: str
    case: NodeCase | None = None


@dataclass(frozen=True)
class Entry:
    """A patient's row. `sent` has the destinations that have each case's result."""

    group: int
    folder: str
    record: NodePatient
    remarks: list[Remark]
    sent: dict[str, list[str]]


def entry_of(folder: str, record: NodePatient, outboxes: Sequence[Outbox], *, has_news: bool) -> Entry:
    """The latest day counts, and any other that was finished lately. What is unsent counts however old it is."""
    remarks = [remark for outbox in outboxes for case in record.cases for remark in _of_sending(case, outbox)]
    if not (has_news or remarks or time.time() - record.arrived_at < ACTIVE_S):
        return Entry(EARLIER, folder, record, [], {})
    remarks += [Remark(URGENT, f"{record.problem} This will be tried again.")] if record.problem else []
    remarks += [Remark(ATTENTION, finding) for finding in record.findings]
    latest = next((case for case in reversed(record.present) if case.finished_at), None)
    for case in reversed(record.cases):
        remarks += _of_case(case, counts=case is latest or case.is_recent, can_start=record.next_after_s is not None)
    remarks += [Remark(UNDER_WAY, "Waits for the scan of a REG that has come.")] * bool(record.lone_regs)
    remarks += [Remark(UNDER_WAY, "Objects are arriving.")] * has_news
    remarks += [Remark(UNDER_WAY, "Waits for a CBCT.")] * (not (record.present or record.problem or has_news))
    verdicts = [word for course in record.courses[-1:] for word in (course.action, course.verdict == "fail" and "fail")]
    group = min([*(one.group for one in remarks), *(_LEVELS.get(str(word), IN_ORDER) for word in verdicts), IN_ORDER])
    sent = {case.case: [one.destination.name for one in outboxes if one.has(case.case)] for case in record.cases}
    return Entry(group, folder, record, sorted(remarks, key=lambda one: one.group), sent)


def _of_case(case: NodeCase, *, counts: bool, can_start: bool) -> Iterator[Remark]:
    if case.state == "waiting":
        yield Remark(UNDER_WAY if can_start else ATTENTION, f"Waits for {case.waits_for or 'its turn'}.", case)
    elif case.state in _STATES:
        yield Remark(URGENT if case.state == "interrupted" else UNDER_WAY, _STATES[case.state], case)
    elif case.waits_for and counts:
        yield Remark(ATTENTION, f"Still waits for {case.waits_for}.", case)
    if counts and not case.is_open:
        yield from (
            Remark(ATTENTION, f"The result stands as it was, but by later files: {one}", case) for one in case.doubts
        )
    group = min(_LEVELS.get(verdict, IN_ORDER) for verdict in (case.image_verdict, case.plan_verdict))
    if counts and group < IN_ORDER and case.reasons:
        first, *more = case.reasons
        yield Remark(group, first + f" (and {len(more)} more)" * bool(more), case)


def _of_sending(case: NodeCase, outbox: Outbox) -> Iterator[Remark]:
    name = outbox.destination.name
    if (cause := outbox.unsent(case.case)) is not None:
        yield (
            Remark(ATTENTION, f"Not yet sent to {name}. {cause}", case)
            if cause
            else Remark(UNDER_WAY, f"Being sent to {name}.", case)
        )
    if outbox.has_outdated(case.case):
        yield Remark(
            URGENT, f"{name} has an earlier result of this CBCT, which no longer holds. Delete it there.", case
        )


class Worklist:
    """Rewrites the page when it changes, and each minute, so that its time shows that the node is alive."""

    def __init__(
        self, out: Path, scheduler: Scheduler, notices: Notices, *, about: Callable[[], str], show_names: bool
    ) -> None:
        self.path, self.scheduler, self.notices = out / WORKLIST, scheduler, notices
        self.about, self.show_names = about, show_names
        self._shown, self._written_at = dict[str, object](), 0.0

    def run(self, stopped: threading.Event) -> None:
        """Keep the page up to date until stopped."""
        while not stopped.wait(_TICK_S):
            self.write()

    def write(self, *, is_running: bool = True) -> None:
        """Write the page, unless it is as it was. A failure is a notice."""
        try:
            shown = {"entries": self._entries(), "notices": self.notices.recent(), "about": self.about()}
            shown |= {"is_running": is_running, "show_names": self.show_names}  # type: ignore[dict-item]
            if shown != self._shown or abs(time.time() - self._written_at) > _HEARTBEAT_S:
                write_text(self.path, render("worklist.html", title="Worklist", now=time.time(), when=_when, **shown))
                self._shown, self._written_at = dict(shown), time.time()
                self.notices.clear("worklist")
        except Exception as error:
            self.notices.add(f"The worklist cannot be written. {explained(error)}", about="worklist")

    def _entries(self) -> list[Entry]:
        scheduler, entries = self.scheduler, []
        for name in scheduler.inbox.patients():
            record, has_news = (
                one.record if (one := scheduler.patients.get(name)) else NodePatient(),
                scheduler.has_news(name),
            )
            if has_news or record.cases or record.arrived_at:
                entries.append(entry_of(name, record, scheduler.outboxes, has_news=has_news))
        return sorted(entries, key=lambda one: (one.group, -one.record.arrived_at, one.folder))


def _when(seconds: float) -> str:
    return f"{datetime.datetime.fromtimestamp(seconds):%Y-%m-%d %H:%M}"
