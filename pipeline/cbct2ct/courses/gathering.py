"""From a batch's cases to each patient's course, with the days and records that earlier runs have seen."""

import datetime
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from cbct2ct.cases.case import Case
from cbct2ct.checks.course import KEPT_DAYS
from cbct2ct.checks.inputs import UNREAD_FILES
from cbct2ct.core.findings import Check
from cbct2ct.core.radiotherapy import Delivery, Person, without_folders
from cbct2ct.courses.accumulation import PlanFiles
from cbct2ct.courses.fractions import scan_order
from cbct2ct.errors import InputError
from cbct2ct.io.dicom.header import read_header
from cbct2ct.io.dicom.records import read_record
from cbct2ct.io.dicom.series import Series
from cbct2ct.io.files import File, Opener, short_digest
from cbct2ct.store.batch import source_id
from cbct2ct.store.courses import COURSE_PREFIX, DELIVERED_FILE, CourseResult, DailyScan
from cbct2ct.store.results import REFUSED_FOLDER, ConversionResult, Outcome

# After so long without a CBCT, another course begins.
BREAK = datetime.timedelta(90)


@dataclass
class Gathered:
    """All that is known of one course. `earlier` are the stored courses that it goes on from."""

    cases: list[Case] = field(default_factory=list)
    scans: list[DailyScan] = field(default_factory=list)
    results: dict[str, ConversionResult] = field(default_factory=dict)  # By case.
    plans: dict[str, PlanFiles] = field(default_factory=dict)  # By UID.
    deliveries: list[Delivery] = field(default_factory=list)
    record_uids: set[str] = field(default_factory=set)
    earlier: list[CourseResult] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)

    @property
    def series(self) -> Series | None:
        """A scan that names the patient."""
        scans = (scan for case in self.cases for scan in (case.cbct, case.ct))
        return next((scan.series for scan in scans if scan and scan.series), None)

    @property
    def name(self) -> str:
        """Its folder's name, from its first plan and CT. That stays as days are added, and names no patient."""
        first = next((scan.plan_uid for scan in self.scans if scan.plan_uid), self.scans[0].source_id)
        ct = self.plans[first].case.ct if first in self.plans else None  # Anonymisers can give two plans one UID.
        return COURSE_PREFIX + short_digest(first, ct.series.id if ct and ct.series else "")

    @property
    def offered_plan_uids(self) -> set[str]:
        """The plans that its cases could have chosen."""
        return {plan.source.uid for case in self.cases for plan in case.plans}

    def lacks_plans(self) -> bool:
        """Whether some day's plan has left the export."""
        return any(scan.has_dose and scan.plan_uid not in self.plans for scan in self.scans)

    def is_near(self, date: datetime.date | None) -> bool:
        """Whether a day could belong to this course."""
        dates = [scan.date for scan in self.scans if scan.date]
        return not (date and dates) or min(dates) - BREAK <= date <= max(dates) + BREAK


def gather(cases: Sequence[Case], outcomes: Sequence[Outcome], out: Path) -> Iterator[Gathered]:
    """Each course that the cases belong to."""
    by_patient, outcome_of = defaultdict(list), {outcome.case: outcome for outcome in outcomes}
    for case in cases:
        by_patient[case.patient].append((case, _scan(case, outcome_of[case.name])))
    folders = sorted(path.parent for path in out.glob(f"{COURSE_PREFIX}*/{CourseResult.FILE}"))
    for own in by_patient.values():
        courses: list[Gathered] = []
        for case, scan in sorted(own, key=lambda pair: scan_order(pair[1])):
            last = courses[-1].scans[-1].date if courses else None
            if not courses or (
                last and scan.date and scan.date - last > BREAK and scan.plan_uid not in courses[-1].plans
            ):
                courses.append(Gathered())
            _add(courses[-1], case, scan, outcome_of[case.name])
        for course in courses:
            earlier = [one for folder in folders if (one := _earlier_part(course, folder))]
            _add_earlier(course, earlier, set(outcome_of), out)
            _add_records(course)
            yield course


def _scan(case: Case, outcome: Outcome) -> DailyScan:
    series, plans = case.cbct.series, outcome.record.used.get("plan", ())
    return DailyScan(
        case=case.name,
        source_id=source_id(case),
        date=series.date if series else None,
        time=series.time.replace(":", "") if series else "",
        plan_uid=plans[0].uid if plans else "",
        image_verdict=outcome.image_verdict,
        plan_verdict=outcome.plan_verdict,
        has_dose=bool(outcome.record.get("dose")),
        refused=bool(outcome.error),
    )


def _add(course: Gathered, case: Case, scan: DailyScan, outcome: Outcome) -> None:
    result = outcome.record
    assert isinstance(result, ConversionResult)
    course.cases.append(case)
    course.scans.append(scan)
    course.results[case.name] = result
    if scan.plan_uid and (scan.plan_uid not in course.plans or scan.has_dose):
        case = case.as_used(result.used)
        if case.plan and case.doses and case.structure_set:
            course.plans[scan.plan_uid] = PlanFiles(case, result.sha256 or case.content_hashes())


def _earlier_part(course: Gathered, folder: Path) -> CourseResult | None:
    """The course stored in `folder`, if this one goes on from it. Another patient's is not even read."""
    person = course.series and _person_in(folder / DELIVERED_FILE)  # The record itself names nobody.
    if person and course.series and person.conflict(course.series.person):
        return None
    if (stored := CourseResult.read(folder)).course != folder.name:  # A user's copy.
        return None
    own, has_ids = (
        {scan.source_id for scan in course.scans},
        person and person.id and course.series and course.series.person.id,
    )
    is_linked = any(scan.source_id in own or scan.plan_uid in course.plans for scan in stored.scans)
    is_near = any(scan.date and course.is_near(scan.date) for scan in stored.scans)
    return stored if is_linked or (is_near and has_ids) else None


def _person_in(path: Path) -> Person | None:
    if not path.is_file():
        return None
    with path.open("rb") as stream:
        header = read_header(stream, File.at(path))
    return header.labels.person if header else None


def _add_earlier(course: Gathered, earlier: list[CourseResult], in_export: set[str], out: Path) -> None:
    """A clinic may clear its export each day. The days that were counted must not be forgotten."""
    gone = {scan.case: scan for one in earlier for scan in one.scans if scan.case not in in_export}
    for case, scan in gone.items():
        result = ConversionResult.find(out / REFUSED_FOLDER / case if scan.refused else out / case)
        if result and result.source_id in ("", scan.source_id):
            # Another job may have written the folder anew, without a dose.
            course.scans.append(scan if result.dose else replace(scan, has_dose=False, plan_verdict="none"))
            course.results[case] = result
    course.scans.sort(key=scan_order)
    if kept := len(course.scans) - len(course.cases):
        course.checks.append(KEPT_DAYS(kept))
    course.earlier, course.record_uids = earlier, {uid for one in earlier for uid in one.record_uids}
    course.deliveries = list(dict.fromkeys(delivery for one in earlier for delivery in one.deliveries))


def _add_records(course: Gathered) -> None:
    """Read those that no earlier run has: with all their control points, each takes a while."""
    with Opener() as opener:
        for file in dict.fromkeys(file for case in course.cases for file in case.records):
            with opener.open(file) as stream:
                header = read_header(stream, file)
            if header and header.uid in course.record_uids:
                continue
            try:
                record = read_record(file)
            except InputError as error:
                course.checks.append(UNREAD_FILES(without_folders(course.cases[0].masked(f"{error} It is not used."))))
                continue
            if all(course.is_near(one.date) or one.plan_uid in course.plans for one in record.deliveries):
                course.deliveries += [one for one in record.deliveries if one not in course.deliveries]
                course.record_uids |= {record.source.uid} - {""}
