"""Goals and limits on known DVHs, and the two verdicts."""

from dataclasses import replace

import numpy as np
import pytest

from cbct2ct.checks import dose as rules
from cbct2ct.checks.images import DEPTH_CHANGE, METAL
from cbct2ct.checks.registration import STORED_ALIGNMENT
from cbct2ct.checks.verdicts import Verdicts, without_explained_alignment
from cbct2ct.core.goals import Criteria, parse_goal
from cbct2ct.dose.analysis.dvh import DVH
from cbct2ct.dose.analysis.judging import Change, goal_value, judge
from cbct2ct.store.results import ConversionResult, Outcome
from cbct2ct.store.summary import update_summary


def even(low_gy, high_gy):
    """100 cc, with every dose between the two as common."""
    return DVH(100, 1, (low_gy + high_gy) / 2, np.linspace(low_gy, high_gy, 101), np.linspace(1, 0, 101))


CTV, RECTUM = Change("CTV", "CTV", even(59, 63), even(59, 63)), Change("Rectum", "", even(0, 50), even(0, 50))


def judged(changes, *goals, prescriptions_gy=(60,)):
    criteria = Criteria(goals=tuple(map(parse_goal, goals)))
    return judge(changes, criteria, highest_gy=63, prescriptions_gy=prescriptions_gy)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("D98 > 1%", 2),
        ("D10cc < 1Gy", 45),
        ("V40Gy < 1%", 20),
        ("V50% < 1cc", 50),
        ("Dmean < 1%", 50),
        ("Dmax < 1Gy", 50),
        ("D200cc < 1Gy", None),
    ],
)
def test_a_goals_value_also_from_a_stored_histogram(text, value):
    for curve in even(0, 50), DVH.unpacked(even(0, 25).packed()).scaled(2):
        assert goal_value(parse_goal(f"A {text}"), curve, 50) == pytest.approx(value, abs=0.01)


def test_a_goal_takes_the_place_of_the_limit_in_its_own_direction_only():
    hotter = [replace(CTV, today=even(59, 67)), replace(RECTUM, today=even(0, 58))]
    assert [one.over_limit for one in judged(hotter).changes] == [["d2_gy"], ["dmean_gy", "d2_gy"]]
    found = judged(hotter, "CTV D98 > 95%", "Rectum V40Gy < 35%")
    assert [one.status for one in found.goals] == ["met", "met"] and found.checks[0].verdict == "warn"
    assert found.breaches() == ["CTV gets a D2 of 66.8 Gy, against 62.9 Gy planned"]
    assert judged(hotter, "CTV D2 < 115%", "Rectum V40Gy < 35%").checks == [rules.PLAN_FITS(value=0)]
    assert judged(hotter, "CTV D2 < 115%", "Rectum V40Gy < 30%").breaches() == [
        "Rectum misses its goal V40Gy < 30%, with 31.0 %"
    ]


def test_a_goal_in_gy_guards_nothing_in_a_plan_that_may_be_part_of_the_course():
    criteria = Criteria(goals=(parse_goal("Rectum Dmean < 60Gy"), parse_goal("CTV D98 > 95%")))
    found = judge([CTV, replace(RECTUM, today=even(0, 60))], criteria, highest_gy=63, may_be_part=True)
    assert [one.status for one in found.goals] == ["left to the course", "met"] and found.changes[1].over_limit
    assert rules.GOALS_OF_COURSE() in found.checks


def test_coverage_is_judged_on_the_ctv_where_there_is_one():
    ptv = Change("PTV", "PTV", even(58, 63), even(40, 63))
    assert judged([ptv]).checks[0].verdict == "warn" and judged([ptv], "PTV D95 > 95%").goals[0].status == "missed"
    found = judged([CTV, replace(ptv, has_ctv=True)], "PTV D95 > 95%")
    assert found.checks[0].verdict == "pass" and found.goals[0].status == "judged on the CTV"


@pytest.mark.parametrize(("high_gy", "status", "verdict"), [(51, "missed as planned", "pass"), (54, "missed", "warn")])
def test_a_goal_that_the_plan_misses_counts_only_if_it_gets_worse(high_gy, status, verdict):
    found = judged([CTV, replace(RECTUM, today=even(0, high_gy))], "Rectum Dmean < 20Gy")
    assert (found.goals[0].status, found.checks[0].verdict) == (status, verdict)
    assert (rules.MISSED_GOALS(1) in found.checks) == (verdict == "pass")


def test_a_goal_without_a_structure_or_a_value_says_so_and_leaves_the_limits_in_force():
    found = judged([CTV, replace(RECTUM, today=even(0, 60))], "Cord Dmax < 45Gy", "Rectum D200cc < 9Gy")
    assert [one.status for one in found.goals] == ["no structure", "no value"] and found.changes[1].over_limit
    assert [(one.name, one.verdict) for one in found.checks[1:]] == [("goals", "warn")] * 2
    assert "`Cord Dmax < 45Gy` matches no structure" in found.checks[1].message


@pytest.mark.parametrize(
    ("prescriptions_gy", "of_gy"), [((48, 60), [60, 48, 60]), ((60,), [60, 49, 60]), ((), [61, 49, 61])]
)
def test_each_target_has_its_own_prescription_and_an_assumed_one_is_said(prescriptions_gy, of_gy):
    low = Change("CTV low", "CTV", even(47, 51), even(47, 51))
    goals = "CTV* D98 > 95%", "Rectum V90% < 9%", "Rectum Dmax < 100% of 70Gy"
    found = judged([CTV, low, RECTUM], *goals, prescriptions_gy=prescriptions_gy)
    assert [one.of_gy for one in found.goals] == [*of_gy, 70]
    assert {check.message for check in found.checks if check.note} == {
        rules.ASSUMED_PRESCRIPTION(gy).message for gy in of_gy if gy not in prescriptions_gy
    }


@pytest.mark.parametrize(
    ("checks", "image", "plan"),
    [
        ([METAL(0), rules.REPLAN(1, 0), rules.TARGET_NOT_FOUND(1), DEPTH_CHANGE(20, 1, 1)], "pass", "warn"),
        ([METAL(5), rules.PLAN_FITS()], "warn", "pass"),
        ([METAL(0), rules.TARGETS_SEEN(0), rules.NO_ESTIMATE()], "pass", "fail"),
        ([DEPTH_CHANGE(99, 1, 1), rules.NO_ESTIMATE()], "fail", "none"),
        ([DEPTH_CHANGE(20, 1, 1)], "warn", "none"),
    ],
)
def test_the_two_verdicts_are_never_mixed(checks, image, plan):
    assert Verdicts.of(checks).record() == {"image_verdict": image, "plan_verdict": plan}


@pytest.mark.parametrize(("stored_mm", "off_mm", "stays"), [(8, 1, False), (8, 8, True), (200, 1, True)])
def test_a_registration_that_leaves_the_bones_warns_unless_it_meets_a_target(stored_mm, off_mm, stays):
    checks = [STORED_ALIGNMENT(stored_mm), rules.ISOCENTRE(off_mm, "", "")]
    assert (checks[0] in without_explained_alignment(checks)) == stays


def test_an_earlier_summary_gains_both_verdicts_beside_a_users_own_cells(tmp_path):
    (path := tmp_path / "summary.csv").write_text("case,status,verdict\na,done,pass,seen on Monday\n")
    update_summary(tmp_path, [Outcome("a", "done", tmp_path, ConversionResult(case="a", checks=[rules.REPLAN(1, 0)]))])
    assert path.read_text().splitlines() == [
        "case,status,verdict,,image_verdict,plan_verdict",
        "a,done,warn,seen on Monday,pass,warn",
    ]
