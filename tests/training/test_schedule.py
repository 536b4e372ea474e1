from collections import Counter

import pytest

from cbct2ct.errors import InputError
from cbct2ct.training import Schedule

PAPER = {
    "dataset": range(20),
    "stage_epochs": [50, 30, 20],
    "stage_shrink": [4, 2, 1],
    "batch_size": 8,
    "learning_rate": 1e-3,
}


def steps_by_shrink(schedule, step_seconds):
    seen = Counter()
    while not schedule.finished:
        seen[schedule.shrink] += 1
        schedule.advance(seconds=(schedule.step + 1) * step_seconds, step_seconds=step_seconds)
    return seen


def test_the_papers_stages_take_their_epochs():
    assert steps_by_shrink(Schedule(**PAPER), 1) == {4: 150, 2: 90, 1: 60}


def test_minutes_keep_the_proportions_and_the_reserve():
    schedule = Schedule(**PAPER, minutes=2)
    schedule.reserve_seconds = 20
    assert steps_by_shrink(schedule, 0.5) == {4: 100, 2: 60, 1: 40}


@pytest.mark.parametrize(("step_seconds", "expected"), [(14, {4: 2, 2: 1, 1: 1}), (500, {4: 1, 2: 1, 1: 1})])
def test_slow_steps_skip_no_stage(step_seconds, expected):
    assert steps_by_shrink(Schedule(**PAPER, minutes=1), step_seconds) == expected


def test_cosine_decay_and_frozen_norms_follow_progress():
    schedule = Schedule(**PAPER, cosine_decay=True, freeze_norms_from=0.5)
    assert schedule.learning_rate == pytest.approx(1e-4) and not schedule.norms_frozen
    schedule.step = 150
    assert schedule.learning_rate == pytest.approx(5e-4) and schedule.norms_frozen


@pytest.mark.parametrize(
    ("change", "message"),
    [({"stage_epochs": [1]}, "each stage"), ({"batch_size": 0}, "whole numbers"), ({"minutes": 0}, "above 0")],
)
def test_impossible_schedules_are_refused(change, message):
    with pytest.raises(InputError, match=message):
        Schedule(**PAPER | change)


def test_a_batch_must_divide_among_ranks(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "3")
    with pytest.raises(InputError, match="cannot be shared by 3"):
        Schedule(**PAPER)
