"""The advice, for each way in which the latest days and the projection can stand."""

from dataclasses import replace

import numpy as np
import pytest

from cbct2ct.checks.course import UNCLEAR_REPLAN
from cbct2ct.checks.dose import TARGET_NOT_FOUND, UNMATCHED_GOAL
from cbct2ct.core.goals import Criteria, parse_goal
from cbct2ct.core.radiotherapy import Source
from cbct2ct.courses.advice import Day, advise
from cbct2ct.courses.fractions import Timeline
from cbct2ct.dose.analysis.dvh import DVH
from cbct2ct.dose.analysis.judging import Change, judge
from cbct2ct.store.courses import Fraction, Phase
from cbct2ct.store.results import ConversionResult

PLANNED = DVH(50, 1, 50, np.array([49.0, 51]), np.array([1.0, 0]))


def advice(
    shares, projected, *, to_come=10, off_mm=0, of_days=(), checks=(), kind="CTV", unseen=0, name="CTV", goals=()
):
    """Each day gives its share of the planned dose; None is a failed image."""

    def judged(share, name=name):
        return judge(
            [Change(name, kind, PLANNED, PLANNED.scaled(share))],
            Criteria(goals=(*map(parse_goal, goals),)),
            highest_gy=51,
        )

    dose = {"targets": [{"name": "CTV", "moves_with": "CTV", "from_treated_mm": [0, 0, off_mm]}]}
    days = {
        str(n): Day(ConversionResult(case="", checks=[*of_days], dose=dose), judged(share))
        for n, share in enumerate(shares)
        if share
    }
    first = Fraction(date=None, plan_uid="A", known_from="cbct")
    fractions = [replace(first, case=str(n), dose_from=str(n) if share else "0") for n, share in enumerate(shares)]
    fractions += [replace(first, dose_from="0")] * unseen
    phase = Phase(plan=Source("A"), fractions_planned=25, given=len(shares), to_come=to_come)
    return advise(Timeline(fractions, [phase]), judged(projected, "CTV"), days, checks)


@pytest.mark.parametrize(
    ("shares", "projected", "more", "action", "words"),
    [
        ([1, 1, 1], 1, {}, "continue", "ends within its goals"),
        ([1, 1, 0.9], 0.99, {}, "continue", "ends within its goals"),
        (
            [1, 0.9, 0.9],
            0.95,
            {},
            "replan",
            "Replan: if the patient stays as of late, CTV gets a D95 of 46.6 Gy, against 49.1",
        ),
        ([0.9], 0.9, {"off_mm": 8}, "replan", "Correct the set-up, which leaves a target 8 mm off, or replan"),
        ([0.5, 1, 1, 1], 0.95, {}, "review", "the latest days mostly fit"),
        ([1, 0.9, 0.9], 0.99, {}, "review", "Watch the next days"),
        ([1, 1, None], 1, {}, "review", "the latest CBCT gave no dose"),
        ([1], 1, {"unseen": 5}, "continue", "ends within its goals"),
        ([1], 1, {"unseen": 6}, "review", "the last 6 fractions have no CBCT"),
        ([0.9], 1, {"name": "CTV boost"}, "replan", "CTV boost gets a D95"),
        ([1], 1, {"goals": ["CTV Dmean < 40Gy"]}, "continue", "but for 1 goal(s) that the plan itself misses"),
        ([1, 1], 1, {"of_days": [TARGET_NOT_FOUND(1)]}, "review", "a target was not found"),
        ([1, 1], 1, {"checks": [UNMATCHED_GOAL("", "")]}, "review", "a goal could not be judged"),
        ([1, 1], 1, {"checks": [UNCLEAR_REPLAN(2, 3, 4)]}, "review", "how the plans add up"),
        ([1, 1], 1, {"kind": ""}, "review", "no target could be judged"),
        ([0.9, 0.9], 0.9, {"to_come": 0}, "finished", "complete after 2 fractions, and CTV gets a D95"),
    ],
)
def test_the_advice_is_one_sentence_with_its_reason(shares, projected, more, action, words):
    found = advice(shares, projected, **more)
    assert found.action == action and words in found.sentence and ". " not in found.sentence
