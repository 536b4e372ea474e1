"""Counting a course. Day 1 is a Monday, and days are counted in weekdays."""

import datetime
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import rt_files as rt
from cbct2ct.checks import course as rules
from cbct2ct.core.radiotherapy import Delivery, Source
from cbct2ct.courses.fractions import timeline
from cbct2ct.errors import InputError
from cbct2ct.io.dicom.plan import FractionGroup
from cbct2ct.io.dicom.records import read_record
from cbct2ct.io.files import File
from cbct2ct.store.courses import DailyScan
from course_export import Course
from dicom_files import item
from treated_course import record, weekday


def scans(*days, plan="A", **more):
    return [DailyScan(case=f"{day}{more.get('time', '')}", date=weekday(day), plan_uid=plan, **more) for day in days]


def given(day, number, units=(60, 40), plan="A", time="1200"):
    about = {
        "record_uid": f"{plan}{day}{time}",
        "plan_uid": plan,
        "date": weekday(day),
        "time": time,
        "fraction": number,
    }
    return [Delivery(**about, beam=beam, monitor_units=mu) for beam, mu in enumerate(units, start=1)]


def counted(every, deliveries=(), *, every_weekday=False, before=frozenset(), **fractions):
    plans = {
        uid: SimpleNamespace(
            source=Source(uid),
            fractions=count,
            groups={1: FractionGroup(count, {1: 60, 2: 40})},
            predecessor_uids=before,
        )
        for uid, count in (fractions or {"A": 25}).items()
    }
    return timeline(every, deliveries, plans, every_weekday=every_weekday)


def sources(found):
    return [one.dose_from for one in found.fractions]


def test_without_records_each_day_with_a_cbct_counts_and_a_weekend_is_no_gap():
    found = counted(scans(6, 4, 5))
    assert sources(found) == ["4", "5", "6"] and found.checks == [rules.NO_RECORDS()] and found.phases[0].to_come == 22


def test_a_weekday_without_a_cbct_counts_only_on_request_and_then_takes_the_nearest_day():
    assert rules.UNCOUNTED_WEEKDAYS(3) in counted(scans(1, 5)).checks and len(counted(scans(1, 5)).fractions) == 2
    found = counted(scans(1, 5), every_weekday=True)
    assert sources(found) == ["1", "1", "1", "5", "5"] and {rules.ASSUMED_WEEKDAYS(3), rules.NO_SCAN(3)} < {
        *found.checks
    }
    assert (found.fractions[1].known_from, found.fractions[1].image_verdict) == ("assumed", "none")


def test_the_records_say_which_days_were_treated():
    """A scan before the course, a day without one, a scan without treatment, a holiday, and today's record to come."""
    found = counted(scans(1, 2, 4, 6, 7), [*given(2, 1), *given(3, 2), *given(6, 3)])
    assert [one.date for one in found.fractions] == [*map(weekday, (2, 3, 6, 7))] and sources(found) == [
        "2",
        "2",
        "6",
        "7",
    ]
    assert {*found.checks} == {rules.UNTREATED_DAYS(2), rules.UNRECORDED_DAYS(1), rules.NO_SCAN(1)}


def test_fractions_that_the_numbers_skip_are_counted_on_assumed_days():
    found = counted(scans(1, 6), given(7, 7))
    assert [one.date for one in found.fractions] == [*map(weekday, range(1, 8))] and rules.MISSING_RECORDS(
        4
    ) in found.checks


def test_an_interrupted_fraction_counts_by_its_share_and_its_continuation_or_a_copy_is_no_new_one():
    copy = [replace(one, record_uid="again") for one in given(1, 1)]
    deliveries = [
        *given(1, 1),
        *copy,
        *given(2, 2, (60, 10)),
        *given(3, 2, (0, 30), time="1100"),
        *given(3, 3, (30, 0, 5)),
    ]
    found = counted(scans(1, 2, 3), deliveries)
    assert [one.share for one in found.fractions] == [1, 1, 0.3] and found.checks == [rules.PARTIAL_FRACTIONS(1)]


@pytest.mark.parametrize("numbers", [(1, 2), (None, None)])
def test_two_fractions_of_a_day_each_take_the_scan_before_them(numbers):
    every = [scan for time in ("0800", "0810", "0850", "1500") for scan in scans(1, time=time)]
    found = counted(every, [*given(1, numbers[0], time="0820"), *given(1, numbers[1], time="1510")])
    assert sources(found) == ["10810", "11500"]


@pytest.mark.parametrize(("time", "check"), [("0820", rules.SEVERAL_SCANS(1)), ("1600", rules.SCANS_APART(1))])
def test_two_cbcts_of_a_day_are_one_fraction(time, check):
    found = counted([*scans(1, time=time), *scans(1, time="0800")])
    assert sources(found) == [f"1{time}"] and check in found.checks


def test_a_failed_image_counts_with_its_neighbours_dose():
    failed = {"has_dose": False, "image_verdict": "fail", "plan_verdict": "none"}
    found = counted([*scans(1, 3), *scans(2, plan="", **failed), *scans(3, time="2300", **failed)])
    assert sources(found) == ["1", "1", "3"] and [one.image_verdict for one in found.fractions] == [
        "pass",
        "fail",
        "pass",
    ]
    assert rules.UNUSABLE_SCANS(1) in found.checks and rules.AS_PLANNED(1) in counted(scans(1, **failed)).checks


def test_the_records_plan_wins_and_a_record_of_an_unknown_plan_is_a_finding():
    found = counted([*scans(1, 2), *scans(3, plan="B")], [*given(2, 1, plan="B"), *given(2, 1, plan="QA")], A=25, B=24)
    assert sources(found) == ["1", "3", "3"] and found.fractions[1].plan_verdict == "none"
    assert {rules.OTHER_PLANS_RECORDS(1), rules.UNUSABLE_SCANS(1)} < {*found.checks}


@pytest.mark.parametrize(
    ("first_days", "counts", "total", "to_come", "check"),
    [
        (range(1, 16), (25, 10), 25, [0, 9], rules.REPLANNED(2, 15, 25)),
        (range(1, 16), (25, 25), 25, [0, 9], rules.REPLANNED(2, 15, 25)),
        ((1, 6, 11), (25, 10), 25, [12, 9], rules.REPLANNED(2, 15, 25)),
        (range(1, 16), (15, 7), 22, [0, 6], rules.ADDED_PLAN(2, 7)),
        ((1, 6, 11), (15, 7), 22, [12, 6], rules.ADDED_PLAN(2, 7)),
        (range(1, 16), (25, 12), 25, [0, 9], rules.UNCLEAR_REPLAN(2, 12, 25)),
        (range(1, 16), (25, 5), 20, [0, 4], rules.UNCLEAR_REPLAN(2, 5, 20)),
        (range(1, 17), (25, 5), 30, [9, 4], rules.CONCURRENT_PLAN(2, 5)),
    ],
)
def test_a_second_plan_takes_over_or_is_added(first_days, counts, total, to_come, check):
    found = counted([*scans(*first_days), *scans(16, plan="B", time="23")], A=counts[0], B=counts[1])
    assert (found.fractions_planned, [one.to_come for one in found.phases]) == (
        total,
        to_come,
    ) and check in found.checks


@pytest.mark.parametrize(("numbers", "first_day", "count"), [((11, 12), 12, 12), ((3, 4), 13, 14), ((1, 2), 11, 12)])
def test_a_replans_records_go_on_counting_or_start_anew(numbers, first_day, count):
    records = [one for day in range(1, 11) for one in given(day, day)]
    records += [one for day, number in enumerate(numbers, first_day) for one in given(day, number, plan="B")]
    every = [*scans(1), *scans(11) * (numbers[0] == 11), *scans(first_day, plan="B")]
    assert len(counted(every, records, A=25, B=25).fractions) == count


def test_a_scan_for_a_continuation_or_without_a_date_is_no_further_fraction():
    assert len(counted(scans(1, 2), [*given(1, 1, (60, 10)), *given(2, 1, (0, 30))]).fractions) == 1
    undated = [DailyScan(case=name, date=None, plan_uid="A") for name in "ab"]
    assert sources(counted(undated, [*given(1, 1), *given(2, 2)])) == ["a", "b"]


@pytest.mark.parametrize(("count", "total"), [(5, 25), (20, 20)])
def test_a_plan_that_takes_turns_is_added_unless_it_is_for_the_whole_course(count, total):
    assert counted([*scans(1, 2, 3, 4, 6), *scans(5, plan="B")], A=20, B=count).fractions_planned == total


def test_a_replan_is_known_to_follow_another_plan(tmp_path):
    course = Course(tmp_path).planning().planning("replan", "20240320")
    for name, ct in {"fx1": "ct", "fx2": "replan"}.items():
        course.scan(name, "20240325")
        course.reg(f"{name} reg", name, ct, 1)
    assert {name: case.has_earlier_plan for name, case in course.cases(dose=True).items()} == {
        "fx1": False,
        "fx2": True,
    }


def test_what_cannot_be_right_is_a_finding():
    undated = [DailyScan(case=name, date=None, plan_uid="A") for name in ("fx10", "fx2")]
    found = counted(undated, A=1, before={"earlier"})
    assert sources(found) == ["fx2", "fx10"]
    assert {rules.UNDATED_SCANS(2), rules.TOO_MANY_FRACTIONS(2, 1), rules.LACKING_PLAN()} < {*found.checks}


@pytest.mark.parametrize("seed", range(30))
def test_any_mix_of_scans_and_true_records_gives_the_true_count_in_any_order(seed):
    rng = np.random.default_rng(seed)
    treated = sorted(rng.choice(np.arange(1, 30), 14, replace=False).tolist())
    records = [
        one for number, day in enumerate(treated, 1) if number == 14 or rng.random() < 0.6 for one in given(day, number)
    ]
    every = scans(*(day for day in range(1, treated[-1] + 1) if day == treated[0] or rng.random() < 0.5))
    found, shuffled = counted(every, records), counted(every[::-1], records[::-1])
    assert len(found.fractions) == 14 and found.phases[0].to_come == 11 and found.fractions == shuffled.fractions


def test_a_record_is_read_with_what_the_standard_leaves_optional(tmp_path):
    dataset = record(3, units=(50, 50, 1))
    _, continued, port = dataset.TreatmentSessionBeamSequence
    del continued.DeliveredPrimaryMeterset
    dataset.TreatmentDate, port.TreatmentDeliveryType = None, "TRMT_PORTFILM"
    continued.ControlPointDeliverySequence = [
        item(DeliveredMeterset=mu, TreatmentControlPointDate="20240102") for mu in (20, 50)
    ]
    found = read_record(File.at(path := rt.saved(dataset, tmp_path / "record"))).deliveries
    assert [(one.fraction, one.monitor_units, one.date) for one in found] == [
        (3, 50, None),
        (3, 30, datetime.date(2024, 1, 2)),
    ]
    dataset.TreatmentRecordContentOrigin = "SIMULATION"
    assert read_record(File.at(rt.saved(dataset, tmp_path / "dry run"))).deliveries == ()
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(InputError, match=r"treatment record .* truncated"):
        read_record(File.at(path))


def test_the_days_record_chooses_among_plans(tmp_path):
    course = Course(tmp_path).planning()
    course.plan("other", "ct rs", "ct")
    course.dose("other dose", "other", "ct")
    course.scan("fx1", f"{weekday(1):%Y%m%d}")
    assert "2 plans could be meant" in course.case().refusal
    course.put("record", record(1, "other"))
    assert course.used(course.case())["plan"] == "other"
