"""One patient's turn: which of their cases are complete, `course` on those, and how they then stand."""

import datetime
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from cbct2ct.cases.case import Case
from cbct2ct.cases.catalog import Catalog
from cbct2ct.cases.find import search
from cbct2ct.checks.node import ENDED_THE_WORKER
from cbct2ct.checks.verdicts import Verdicts
from cbct2ct.core.radiotherapy import without_folders
from cbct2ct.errors import InputError, explained
from cbct2ct.io.contents import read_contents
from cbct2ct.io.dicom.registration import read_registration
from cbct2ct.io.dicom.series import Kind, Series
from cbct2ct.io.files import File
from cbct2ct.io.images import Scan
from cbct2ct.node.arrivals import REG_FOLDER, Mark, files_id, last_arrival, marks_in
from cbct2ct.report.pages import Patient
from cbct2ct.store.courses import COURSE_PAGE
from cbct2ct.store.node import RECENT_S, NodeCase, NodeCourse, NodePatient
from cbct2ct.store.records import digest
from cbct2ct.store.results import REFUSED_FOLDER, REPORT_FILE, CaseRecord, ConversionResult, Outcome

if TYPE_CHECKING:
    from cbct2ct.workflows.course import Course, Courses

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Request:
    """What the worker is asked to do. The `fatal` cases have ended it before, and are refused for now."""

    folder: Path
    earlier: NodePatient
    heard: float
    quiet_s: float
    wait_s: float
    fatal: frozenset[str] = frozenset()


class Wait(NamedTuple):
    """What a case waits for, and the silence after which it starts all the same."""

    what: str
    silence_s: float


def wait_of(case: Case, *, quiet_s: float, wait_s: float) -> Wait:
    """A case is complete if it has its REG, and its objects list just the images that are there."""
    if case.lacks:
        return Wait(", and ".join(case.lacks), wait_s)
    if case.refusal or not (case.ct and case.ct.series):
        return Wait("any further objects", quiet_s)
    is_ct_settled = Kind.CT in case.listed_whole or time.time() - case.ct.series.folder.stat().st_mtime >= quiet_s
    doubts = {
        "a REG": not case.registration,
        "any further images of the CBCT": Kind.CBCT not in case.listed_whole,
        "any further images of the planning CT": not is_ct_settled,
    }
    what = ", and ".join(words for words, holds in doubts.items() if holds)
    return Wait(what, quiet_s if what else 0.0)


class Turn:
    """Redoes what has changed, and takes one new case at most, so that no patient's backlog holds up the others."""

    def __init__(self, request: Request, courses: Courses) -> None:
        self.request, self.courses, earlier = request, courses, request.earlier
        seen_id, marks = files_id(request.folder), list(marks_in(request.folder))
        cases, named, problem = _survey(request.folder, courses, marks)
        self.cases = {
            case.name: _marked(case, marks) for case in sorted(cases, key=lambda case: _order(_new_row(case)))
        }
        self.ids = {name: _inputs_id(case) for name, case in self.cases.items()}
        self.patient = Patient.of(named, show_names=courses.read_site().show_names)
        rows = {one.case: one for one in earlier.cases}
        self.rows = {name: rows.get(name) or _new_row(case) for name, case in self.cases.items()}
        # As in `course`, a day whose files are gone counts for as long as its result is there.
        gone = [one for one in earlier.cases if one.case not in self.cases and one.finished_at and named]
        self.gone = [one for one in (_left(one, courses.out) for one in gone) if one.page or one.is_recent]
        self.found = replace(
            earlier,
            lone_regs=_lone_regs(request.folder, cases),
            line=self.patient.line,
            courses=earlier.courses if cases else [],
            findings=[mark.check.message for mark in marks if time.time() - mark.folder.stat().st_mtime < RECENT_S],
            problem=problem,
            arrived_at=last_arrival(request.folder),  # Only now, since objects arrive while the headers are read.
            files_id=seen_id,
        )

    def take(self, tell: Callable[[NodePatient], None]) -> NodePatient:
        """Give how the patient stands afterwards. `tell` hears it before any work begins."""
        given, earlier = self._choose(), self.request.earlier
        has_news = self.found.files_id != earlier.files_id or earlier.needs_retry
        if given and (has_news or any(self.rows[name].state == "converting" for name in given)):
            tell(replace(self._standing(), files_id=""))
            self._run(given)
        return self._standing()

    def _standing(self) -> NodePatient:
        return replace(self.found, cases=sorted([*self.gone, *self.rows.values()], key=_order))

    def _choose(self) -> list[str]:
        """The cases to give to `course`: those taken before, and those whose turn it is."""
        request, now = self.request, time.time()
        silence_s = now - max((at for at in (request.heard, self.found.arrived_at) if at <= now), default=now)
        changed = [name for name, row in self.rows.items() if row.inputs_id != self.ids[name]]
        waits = {name: wait_of(self.cases[name], quiet_s=request.quiet_s, wait_s=request.wait_s) for name in changed}
        can_run = not self.found.problem and any(case.ct or case.refusal for case in self.cases.values())
        due = [name for name in changed if can_run and waits[name].silence_s <= silence_s]
        # A result must neither be redone from half its new inputs, nor drop out of its course meanwhile.
        redone = [name for name in changed if self.rows[name].result_id]
        is_held = not (can_run and {*redone} <= {*due})
        taken = [] if is_held else redone + [name for name in due if name not in redone][:1]
        for name in changed:
            state: Any = "converting" if name in taken else "queued" if name in due else "waiting"
            self.rows[name] = replace(self.rows[name], state=state, waits_for=waits[name].what * (name not in due))
        later_s = [waits[name].silence_s for name in changed if can_run and name not in (due if is_held else taken)]
        self.found = replace(self.found, next_after_s=min(later_s, default=None))
        return [] if is_held else [name for name in self.cases if name in taken or name not in changed]

    def _run(self, names: Sequence[str]) -> None:
        fatal = self.request.fatal
        cases = [self.cases[name].with_checks(*[ENDED_THE_WORKER()] * (name in fatal)) for name in names]
        try:
            courses = self.courses.run(self.request.folder, cases)
        except Exception as error:
            logger.debug("The turn failed:", exc_info=True)
            self.found = replace(self.found, problem=self.patient.masked(cases[0].masked(str(explained(error)))))
            for name in (name for name in names if self.rows[name].state == "converting"):
                self.rows[name] = self._interrupted(self.rows[name])
            return
        self.found = replace(self.found, courses=[*map(self._course_row, courses)])
        outcomes = {outcome.case: outcome for course in courses for outcome in course.outcomes}
        for name in names:
            self.rows[name] = self._finished(self.rows[name], outcomes[name])

    def _interrupted(self, row: NodeCase) -> NodeCase:
        """Its earlier result may still be sent only if it is still in its place."""
        row = replace(row, state="interrupted", inputs_id=self.ids[row.case])
        with suppress(InputError):
            if (record := ConversionResult.find(self.courses.out / row.case)) and _result_id(record) == row.result_id:
                return row
        return replace(row, result_id="", image_verdict="none", plan_verdict="none", reasons=[], page="")

    def _finished(self, row: NodeCase, outcome: Outcome) -> NodeCase:
        case, known = self.cases[row.case], {*map(without_folders, outcome.reasons)}
        is_refused = isinstance(outcome.error, InputError)
        may_pass = row.case in self.request.fatal or (outcome.error and not is_refused)
        state: Any = "interrupted" if may_pass else "refused" if is_refused else "done"
        may_be_sent = not outcome.error and outcome.image_verdict != "fail" and outcome.record.get("density_table")
        result_id = _result_id(outcome.record) if may_be_sent else ""
        # `course` tries a refused case anew each time, and new goals redo every day. Neither is news.
        is_news = result_id != row.result_id if result_id else state != row.state
        page = [*[REFUSED_FOLDER] * is_refused, row.case, REPORT_FILE] if is_refused or not outcome.error else []
        return replace(
            row,
            state=state,
            waits_for=", and ".join(case.lacks),
            inputs_id=self.ids[row.case],
            result_id=result_id,
            finished_at=time.time() if is_news else row.finished_at,
            image_verdict=outcome.image_verdict,
            plan_verdict=outcome.plan_verdict,
            reasons=[*map(self.patient.masked, outcome.reasons)],
            doubts=[self.patient.masked(one) for one in case.reasons if without_folders(one) not in known],
            page="/".join(page),
        )

    def _course_row(self, course: Course) -> NodeCourse:
        return NodeCourse(
            action=course.record.action,
            advice=self.patient.masked(course.record.advice),
            verdict=course.verdict,
            fractions_delivered=len(course.record.fractions),
            fractions_planned=course.record.fractions_planned,
            page=f"{course.folder.name}/{COURSE_PAGE}" if course.folder else "",
        )


def _survey(folder: Path, courses: Courses, marks: list[Mark]) -> tuple[Sequence[Case], Series | None, str]:
    """A patient's cases, a series that names them, and what stops them all, unless that is only a lack."""
    try:
        cases = courses.conversions.cases(folder)
        assert cases
    except InputError as error:
        catalog, cases = Catalog(need_ct=True, guided=True, listing=True), []
        with suppress(InputError):
            cases = search(folder, catalog)
        series = [one for contents in catalog.read.values() for one in contents.series]
        series = series or [one for mark in marks for one in read_contents(mark.folder).series]
        is_unclear = not cases and any(one.kind == Kind.UNKNOWN and not one.single_slice for one in series)
        return cases, next(iter(series), None), str(error) * (is_unclear or any(case.ct for case in cases))
    return cases, cases[-1].cbct.series, ""


def _files_of(case: Case) -> list[Path]:

    chosen = [one for own in case.inputs().values() for one in own]
    return [Path(file.path) for one in chosen for file in (one.files() if isinstance(one, Scan) else [one])]


def _marked(case: Case, marks: list[Mark]) -> Case:
    """The case with what was seen of its files as they arrived."""
    files = _files_of(case) if marks else []
    for mark in (mark for mark in marks if any(map(mark.concerns, files))):
        case = case.with_checks(mark.check)
        case = case.lacking("the objects that were refused") if mark.is_lack else case
    return case


def _inputs_id(case: Case) -> str:
    return digest([case.file_states(), case.choices(), case.lacks])


def _result_id(record: CaseRecord) -> str:
    return digest([record.sha256, Verdicts.of(record.checks).image.verdict])  # The series shows that verdict.


def _new_row(case: Case) -> NodeCase:
    series = case.cbct.series
    return NodeCase(case=case.name, date=series.date if series else None, time=series.time if series else "")


def _order(row: NodeCase) -> tuple[datetime.date, str, str]:
    return row.date or datetime.date.max, row.time, row.case


def _left(row: NodeCase, out: Path) -> NodeCase:
    """The row of a case whose received files have been deleted."""
    if row.page and (out / row.page).exists():
        return replace(row, state="refused" if row.page.startswith(REFUSED_FOLDER) else "done", waits_for="")
    removed_at = row.finished_at if row.state == "removed" else time.time()
    return NodeCase(case=row.case, date=row.date, time=row.time, state="removed", finished_at=removed_at)


def _lone_regs(folder: Path, cases: Sequence[Case]) -> int:
    used, scans, count = {case.registration for case in cases}, [case.cbct.series for case in cases], 0
    for path in folder.glob(f"{REG_FOLDER}-*/*.dcm") if cases else ():
        with suppress(InputError):
            if time.time() - path.stat().st_mtime < RECENT_S and File.at(path) not in used:
                reg = read_registration(File.at(path))
                count += not any(one and (reg.refers_to(one) or one.frame_uid in reg.frames()) for one in scans)
    return count
