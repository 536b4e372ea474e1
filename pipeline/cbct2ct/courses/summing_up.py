"""One course, from its days to its record."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import SimpleITK as sitk

from cbct2ct.checks.course import DAYS_IN_DOUBT, NEW_TARGETS, UNUSABLE_PLAN, UNUSED_PLANS
from cbct2ct.core.findings import Check
from cbct2ct.core.goals import Criteria
from cbct2ct.core.radiotherapy import Structure
from cbct2ct.courses.accumulation import Doses, accumulate
from cbct2ct.courses.advice import Day, advise
from cbct2ct.courses.fractions import Timeline, timeline
from cbct2ct.courses.gathering import Gathered
from cbct2ct.dose.analysis.dvh import DVH, dvh_of, highest_of
from cbct2ct.dose.analysis.judging import FIGURES, Change, GoalResult, Judgement, goal_value, judge
from cbct2ct.dose.regions import judged_regions
from cbct2ct.errors import InputError
from cbct2ct.io.dicom.plan import RTPlan, read_plan_label
from cbct2ct.io.dicom.series import Series
from cbct2ct.store.courses import CourseResult, DailyScan, Fraction


@dataclass(frozen=True)
class SummedUp:
    """A course's record, and what its page and its DICOM need besides. All lies on the first planning CT."""

    record: CourseResult
    doses: Doses
    changes: Sequence[Change]  # From the planned dose to the projected.
    structures: Sequence[Structure]
    ct: sitk.Image
    ct_series: Series | None


def sum_up(known: Gathered, criteria: Criteria, *, out: Path, folder: Path, every_weekday: bool) -> SummedUp:
    """Count the fractions, add up their doses, and judge where the course will end."""
    plans = _plans(known)
    scans = [scan for scan in known.scans if not scan.plan_uid or scan.plan_uid in plans]
    found = timeline(scans, known.deliveries, plans, every_weekday=every_weekday)
    doses, first = accumulate(found, known.plans, out=out, folder=folder), known.plans[found.phases[0].plan.uid]
    added = [plans[one.plan.uid].prescriptions_gy for one in found.phases if one.added]
    # A boost raises the highest prescription; the others stay those of the targets that it leaves out.
    prescriptions_gy = [*added[0], *[sum(max(own) for own in added)] * all(added)] if added[0] else []
    days = _days(known, found, criteria, out, prescriptions_gy)

    with_ctv = {
        one.name
        for day in days.values()
        if day.result.used["plan"][0] == found.phases[0].plan
        for one in day.judgement.changes
        if one.has_ctv
    }
    structures, changes, delivered = [], [], []
    for structure, region in judged_regions(first.structures, doses.planned, criteria, {}):
        planned, so_far, projected = (
            dvh_of(dose, region) for dose in (doses.planned, doses.delivered, doses.projected)
        )
        changes.append(Change(structure.name, structure.target_kind, planned, projected, structure.name in with_ctv))
        structures.append(structure)
        delivered.append(so_far)
    judgement = judge(changes, criteria, highest_gy=highest_of(doses.planned), prescriptions_gy=prescriptions_gy)
    checks = [*known.checks, *found.checks, *doses.checks, *judgement.checks[1:]]
    checks += _left_out(known, scans, days, changes)
    if in_doubt := sum(day.is_in_doubt() for day in days.values()):
        checks.append(DAYS_IN_DOUBT(in_doubt))

    advice = advise(found, judgement, days, checks)
    latest = [one for one in found.fractions if one.dose_from == one.case and one.case]
    today = days[latest[-1].case or ""].judgement if latest else None
    record = CourseResult(
        course=known.name,
        advice=advice.sentence,
        action=advice.action,
        fractions_planned=found.fractions_planned,
        fractions=[_with_courses_verdict(one, days) for one in found.fractions],
        plans=found.phases,
        structures=[
            change.record("projected") | {"delivered": curve.figures(FIGURES)}
            for change, curve in zip(judgement.changes, delivered, strict=True)
        ],
        goals=[_goal_record(one, delivered, today) for one in judgement.goals],
        trends=[days[one.case or ""].trend(one) for one in latest],
        checks=checks,
    )
    return SummedUp(
        record, doses, judgement.changes, structures, first.read_ct(), first.case.ct.series if first.case.ct else None
    )


def _plans(known: Gathered) -> dict[str, RTPlan]:
    if not known.plans:
        raise InputError(f"No CBCT has a plan that can be used. {known.results[known.scans[-1].case].reasons[0]}")
    if known.lacks_plans():
        raise InputError(
            "Earlier days of this patient in the output folder used a plan that is not in the export. Export it "
            "again, with its CT, structure set, dose and one of its CBCTs. The course stays as it was until then."
        )
    plans = {uid: read_plan_label(own.case.plan) for uid, own in known.plans.items() if own.case.plan}
    if not all(plan.fractions for plan in plans.values()):
        raise InputError(
            "A plan gives no Number of Fractions Planned, so a fraction's dose is not known. Export it with that."
        )
    return plans


def _left_out(
    known: Gathered, counted: Sequence[DailyScan], days: Mapping[str, Day], changes: Sequence[Change]
) -> list[Check]:
    """Checks of the scans, plans and targets that are not in the sum."""
    others = [scan for scan in known.scans if scan not in counted]
    checks = [UNUSABLE_PLAN(len(others), known.results[others[-1].case].reasons[0])] if others else []
    unused = known.offered_plan_uids - {scan.plan_uid for scan in known.scans}
    new = {one.name for day in days.values() for one in day.judgement.changes if one.is_target}
    new -= {one.name for one in changes}
    return checks + [UNUSED_PLANS(len(unused))] * bool(unused) + [NEW_TARGETS(len(new))] * bool(new)


def _with_courses_verdict(fraction: Fraction, days: Mapping[str, Day]) -> Fraction:
    """A day may pass by its own plan, and yet miss a goal that is for the whole course."""
    day = days.get(fraction.case or "")
    is_missed = fraction.plan_verdict == "pass" and day and day.judgement.breaches()
    return replace(fraction, plan_verdict="warn") if is_missed else fraction


def _days(
    known: Gathered, found: Timeline, criteria: Criteria, out: Path, prescriptions_gy: Sequence[float]
) -> dict[str, Day]:
    """Each day whose dose is used, with that scaled from its plan's fractions to the course's."""
    factors = {one.plan.uid: found.fractions_planned / one.fractions_planned for one in found.phases}
    used = {one.dose_from: factors[one.plan_uid] for one in found.fractions if one.dose_from}
    return {
        case: Day.read(out / case, known.results[case], criteria, factor=factor, prescriptions_gy=prescriptions_gy)
        for case, factor in used.items()
    }


def _goal_record(result: GoalResult, delivered: Sequence[DVH], today: Judgement | None) -> dict[str, Any]:
    so_far = None if result.index is None else goal_value(result.goal, delivered[result.index], result.of_gy)
    same = [one for one in (today.goals if today else ()) if one.goal == result.goal]
    same = [one for one in same if one.name == result.name or len(same) == 1]  # A replan may spell its name anew.
    return result.record("projected") | {"today": same[0].today if same else None, "delivered": so_far}
