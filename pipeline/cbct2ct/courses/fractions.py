"""Which fractions were given, by the treatment records or else the CBCTs; whose image each takes; what is to come."""

import datetime
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

from cbct2ct.checks import course as rules
from cbct2ct.core.findings import Check, Finding
from cbct2ct.core.radiotherapy import Delivery
from cbct2ct.io.dicom.plan import RTPlan
from cbct2ct.store.courses import DailyScan, Fraction, Phase

_WHOLE_WITHIN, _ONE_SESSION_HOURS = 0.01, 4
Plans = Mapping[str, RTPlan]


@dataclass
class _Session:
    date: datetime.date | None
    plan_uid: str
    known_from: Any = "record"
    time: str = ""
    number: int | None = None  # As its record has it.
    share: float = 1.0
    scans: Sequence[DailyScan] = ()


@dataclass
class Timeline:
    """A course's fractions and plans, and what was assumed for them."""

    fractions: list[Fraction] = field(default_factory=list)
    phases: list[Phase] = field(default_factory=list)
    fractions_planned: int = 0
    checks: list[Check] = field(default_factory=list)


def timeline(
    scans: Sequence[DailyScan], deliveries: Sequence[Delivery], plans: Plans, *, every_weekday: bool = False
) -> Timeline:
    """Count a course. Some scan must have one of the `plans`, and each plan its number of fractions."""
    scans, counts = sorted(scans, key=scan_order), Counter[Finding]()
    planned = [scan for scan in scans if scan.plan_uid]
    days: dict[Any, _Session] = {}
    for scan in scans:
        plan_uid = scan.plan_uid or _nearest(planned, scan.date).plan_uid
        day = days.setdefault((scan.date or scan.case, plan_uid), _Session(scan.date, plan_uid, "cbct"))
        day.scans = [*day.scans, scan]
    counts[rules.UNDATED_SCANS] = sum(not scan.date for scan in scans)
    deliveries = [replace(one, plan_uid=one.plan_uid or _nearest(planned, one.date).plan_uid) for one in deliveries]
    usable = [one for one in deliveries if one.date and one.plan_uid in plans]
    counts[rules.OTHER_PLANS_RECORDS] = len({one.record_uid for one in deliveries} - {one.record_uid for one in usable})
    given = [one for one in usable if _gives_dose(one, plans)]
    recorded, treated = _recorded(given, plans), {one.date for one in given}
    sessions = _with_unrecorded(recorded, _unrecorded([*days.values()], recorded, treated), plans, counts)
    uncounted = [
        _Session(date, before.plan_uid, "assumed")
        for before, after in pairwise(sessions)
        if after.known_from == "cbct" or after.plan_uid != before.plan_uid
        if not before.known_from == after.known_from == "record"
        for date in _weekdays_between(before.date, after.date)
    ]
    counts[rules.ASSUMED_WEEKDAYS if every_weekday else rules.UNCOUNTED_WEEKDAYS] = len(uncounted)
    if every_weekday:
        sessions, uncounted = sorted([*sessions, *uncounted], key=_session_order), []
    counts[rules.UNRECORDED_DAYS] = sum(one.known_from == "cbct" for one in sessions) * bool(recorded)
    found = Timeline([_fraction(number, one, scans, counts) for number, one in enumerate(sessions, start=1)])
    found.checks = [rules.NO_RECORDS()] * (not recorded) + [rule(count) for rule, count in counts.items() if count]
    _add_phases(found, plans, Counter(one.plan_uid for one in uncounted))
    return found


def scan_order(scan: DailyScan) -> tuple[Any, ...]:
    """What sorts scans by time. In a name, `fx2` comes before `fx10`."""
    return scan.date or datetime.date.max, scan.time, len(scan.case), scan.case


def _session_order(session: _Session) -> tuple[datetime.date, str]:
    return session.date or datetime.date.max, session.time


def _nearest(scans: Sequence[DailyScan], date: datetime.date | None) -> DailyScan:
    """Of two days that are as near, the earlier; and of its scans, the last."""
    if not date or not (dated := {scan.date: scan for scan in scans if scan.date}):
        return scans[-1]
    return dated[min(dated, key=lambda day: (abs(day - date), day))]


def _weekdays_between(first: datetime.date | None, last: datetime.date | None) -> list[datetime.date]:
    days = (first + datetime.timedelta(n) for n in range(1, (last - first).days)) if first and last else ()
    return [day for day in days if day.weekday() < 5]


def _planned_units(delivery: Delivery, plans: Plans) -> Mapping[int, float]:
    groups = plans[delivery.plan_uid].groups
    return groups.get(delivery.group or 0, next(iter(groups.values()))).monitor_units


def _gives_dose(delivery: Delivery, plans: Plans) -> bool:
    """Whether it is neither a set-up field nor a beam that never ran."""
    return delivery.monitor_units != 0 and (delivery.beam is None or delivery.beam in _planned_units(delivery, plans))


def _recorded(deliveries: Iterable[Delivery], plans: Plans) -> list[_Session]:
    """The beams of one fraction number add up, also if the rest was given on another day."""
    distinct = dict.fromkeys(replace(one, record_uid="") for one in deliveries)  # An export can give copies new UIDs.
    sessions, latest = [], dict[Any, _Session]()
    for one in sorted(distinct, key=lambda one: (one.date, one.time)):
        units = _planned_units(one, plans)
        given = units.get(one.beam or 0) if one.monitor_units is None else one.monitor_units
        session = latest.get(key := (one.plan_uid, one.group, one.fraction or one.date))
        is_done = session and session.share > 1 - _WHOLE_WITHIN
        if not session or (is_done and (session.date != one.date or (given and not one.fraction))):
            sessions.append(session := _Session(one.date, one.plan_uid, time=one.time, number=one.fraction, share=0))
            latest[key] = session
        session.share = 1.0 if given is None else session.share + given / sum(units.values())
    return sessions


def _unrecorded(days: list[_Session], recorded: Sequence[_Session], treated: set[Any]) -> list[_Session]:
    """Give the `recorded` sessions their scans, and leave the days that were not `treated` by any record."""
    undated = [day for day in days if not day.date]
    for session in recorded:
        session.scans = [scan for day in days if day.date == session.date for scan in day.scans]
        if undated and not session.scans:  # Their order is all that is known.
            session.scans = undated.pop(0).scans
    return [day for day in days if day.date and day.date not in treated] + undated


def _with_unrecorded(
    recorded: list[_Session], days: list[_Session], plans: Plans, counts: Counter[Finding]
) -> list[_Session]:
    """Add those of the `days` for which the records' numbers leave room, and the other fractions that they skip."""
    sessions, latest = list(recorded), dict[str, _Session]()
    for previous, session in pairwise([None, *recorded]):
        assert session and session.date
        before, latest[session.plan_uid] = latest.get(session.plan_uid), session
        # A replan's numbers start anew, or go on from the earlier plan's.
        goes_on = not before and previous and previous.number and (session.number or 0) > previous.number
        before = previous if goes_on else before
        earlier = [day for day in days if day.date and day.date < session.date]
        own = [
            day
            for day in earlier
            if (goes_on or day.plan_uid == session.plan_uid)
            and not (before and _session_order(day) < _session_order(before))
        ]
        room = 0 if before else len(own)
        if session.number and (not before or before.number):
            skipped = session.number - 1 - ((before.number or 0) if before else 0)
            room = min(max(skipped, 0), plans[session.plan_uid].fractions or 0)
        untreated = own[: max(len(own) - room, 0)]
        days = [day for day in days if not any(day is one for one in untreated)]
        counts[rules.UNTREATED_DAYS] += len(untreated)
        # After a plan without any records, the numbers could do either.
        if (missing := room - len(own)) > 0 and (previous or len(own) == len(earlier)):
            start = before or previous or next(iter(own), None)
            first = start.date if start else session.date - datetime.timedelta(missing * 7 // 5 + 2)
            free = [date for date in _weekdays_between(first, session.date) if all(date != day.date for day in own)]
            dates = (free[n * len(free) // missing] if free else session.date for n in range(missing))
            sessions += [_Session(date, session.plan_uid, "assumed") for date in dates]
            counts[rules.MISSING_RECORDS] += missing
    return sorted([*sessions, *days], key=_session_order)


def _fraction(number: int, session: _Session, scans: Sequence[DailyScan], counts: Counter[Finding]) -> Fraction:
    """With the last sound scan before its treatment, or else the first after it, or else that of the nearest day."""
    earlier = [scan for scan in session.scans if not (scan.time and session.time) or scan.time <= session.time]
    likeliest = [*earlier[::-1], *(scan for scan in session.scans if scan not in earlier)]
    sound = [scan for scan in scans if scan.has_dose and scan.plan_uid == session.plan_uid]
    own = next((scan for scan in likeliest if scan in sound), likeliest[0] if likeliest else None)
    used = own if own in sound else _nearest(sound, session.date) if sound else None
    if used is not own or not used:
        counts[rules.AS_PLANNED if not used else rules.UNUSABLE_SCANS if own else rules.NO_SCAN] += 1
    if len(session.scans) > 1:
        hours = [int(scan.time[:2]) for scan in session.scans if scan.time[:2].isdecimal()]
        is_unclear = len(hours) < len(session.scans) or max(hours) - min(hours) > _ONE_SESSION_HOURS
        counts[rules.SCANS_APART if is_unclear and session.known_from == "cbct" else rules.SEVERAL_SCANS] += 1
    share = 1.0 if abs(session.share - 1) <= _WHOLE_WITHIN else round(session.share, 4)
    counts[rules.PARTIAL_FRACTIONS] += share != 1
    fraction = Fraction(
        number=number, date=session.date, plan_uid=session.plan_uid, known_from=session.known_from, share=share
    )
    if own:
        plan_verdict = own.plan_verdict if own.plan_uid == session.plan_uid else "none"
        fraction = replace(fraction, case=own.case, image_verdict=own.image_verdict, plan_verdict=plan_verdict)
    return replace(fraction, dose_from=used.case if used else None)


def _add_phases(found: Timeline, plans: Plans, uncounted: Counter[str]) -> None:
    """Tell a replan, for the remaining fractions or for all, from a boost. DICOM does not say which a plan is."""
    dates, total, order = defaultdict(list), 0, [one.plan_uid for one in found.fractions]
    for fraction in found.fractions:
        dates[fraction.plan_uid].append(fraction.date)
    for place, (uid, own) in enumerate(dates.items(), start=1):
        count, earlier = plans[uid].fractions or 0, found.phases
        phase, before = Phase(plan=plans[uid].source, fractions_planned=count, given=len(own)), _assigned(earlier)
        left = total - before
        unseen = uncounted[earlier[-1].plan.uid] if earlier else 0
        is_concurrent = any(date and date in dates[one.plan.uid] for one in earlier for date in own)
        # Plans for the whole course may take turns, as a library of them does.
        is_concurrent |= count != total and any(
            last > order.index(uid) for one in earlier for last, each in enumerate(order) if each == one.plan.uid
        )
        if not earlier:
            found.checks += [rules.LACKING_PLAN()] * bool(plans[uid].predecessor_uids - plans.keys())
        elif is_concurrent or left <= 0 or (left <= unseen and count not in (left, total)):
            earlier[-1].to_come += max(left, 0)
            found.checks.append((rules.CONCURRENT_PLAN if is_concurrent else rules.ADDED_PLAN)(place, count))
        elif count == total or left - unseen <= count <= left:
            earlier[-1].to_come += max(left - count, 0)  # They were given, it seems, on days that did not count.
            phase.added = False
            found.checks.append(rules.REPLANNED(place, _assigned(earlier), total))
        else:
            phase.added, total = False, before + count if count < left else max(count, total)
            found.checks.append(rules.UNCLEAR_REPLAN(place, count, total))
        total += count * phase.added
        earlier.append(phase)
    current = next(one for one in found.phases if one.plan.uid == found.fractions[-1].plan_uid)
    current.to_come += max(total - _assigned(found.phases), 0)
    found.fractions_planned = total
    found.checks += [rules.TOO_MANY_FRACTIONS(len(found.fractions), total)] * (len(found.fractions) > total)


def _assigned(phases: Sequence[Phase]) -> int:
    return sum(one.given + one.to_come for one in phases)
