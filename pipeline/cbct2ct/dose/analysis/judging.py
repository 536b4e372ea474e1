"""Whether a dose still meets the plan's goals, or where there are none, the limits on its change."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from cbct2ct.checks.dose import (
    ASSUMED_PRESCRIPTION,
    GOALS_OF_COURSE,
    MISSED_GOALS,
    NO_TARGET,
    PLAN_FITS,
    REPLAN,
    UNMATCHED_GOAL,
)
from cbct2ct.core.findings import Check
from cbct2ct.core.goals import Criteria, Goal
from cbct2ct.dose.analysis.dvh import DVH

# Which figures are judged, and whether a rise (1) or a fall (-1) is the harm.
TARGET_FIGURES, ORGAN_FIGURES = {"d95_gy": -1, "d2_gy": 1}, {"dmean_gy": 1, "d2_gy": 1}
FIGURES = ("dmean_gy", "d98_gy", "d95_gy", "d50_gy", "d2_gy", "dmax_gy")
# A target that the plan does not treat is not judged by a share of its own dose.
_LEAST_TARGET_SHARE = 0.3
# A target's median dose over its prescription. Stereotactic plans prescribe to a low isodose.
_MEDIAN_RATIOS = (0.93, 1.5)

GoalStatus = Literal[
    "met", "missed", "missed as planned", "judged on the CTV", "left to the course", "no structure", "no value"
]


@dataclass(frozen=True)
class Change:
    """A structure's two DVHs. `percents` are of a target's planned value, or for an organ of the highest dose."""

    name: str
    target_kind: str  # Such as CTV; empty for an organ.
    planned: DVH
    today: DVH
    has_ctv: bool = False
    percents: Mapping[str, float] = field(default_factory=dict)
    over_limit: Sequence[str] = ()

    @property
    def is_target(self) -> bool:
        """Whether it is a target."""
        return bool(self.target_kind)

    def record(self, now: str = "today") -> dict[str, Any]:
        """The change as JSON gives it, with its second DVH under the key `now`."""
        target = {"target_kind": self.target_kind, "has_ctv": self.has_ctv}
        return {
            "name": self.name,
            "kind": "target" if self.is_target else "organ",
            **(target if self.is_target else {}),
            "planned": self.planned.figures(FIGURES),
            now: self.today.figures(FIGURES),
            "change_percent": {key: round(percent, 2) for key, percent in self.percents.items()},
            "over_limit": list(self.over_limit),
        }


@dataclass(frozen=True)
class GoalResult:
    """A goal for the structure at `index` among the changes. Its values are in the unit of its limit."""

    goal: Goal
    status: GoalStatus
    index: int | None = None
    name: str | None = None
    of_gy: float | None = None
    planned: float | None = None
    today: float | None = None

    def record(self, now: str = "today") -> dict[str, Any]:
        """The result as JSON gives it."""
        about = {"goal": str(self.goal), "structure": self.name, "limit": self.goal.limit, "unit": self.goal.unit}
        return about | {"of_gy": self.of_gy, "planned": self.planned, now: self.today, "status": self.status}


@dataclass(frozen=True)
class Judgement:
    """Each structure's change, each goal's result, and what they come to. The first check says if the plan fits."""

    changes: list[Change]
    goals: list[GoalResult]
    checks: list[Check]

    def breaches(self, *, but_of: Collection[str] = ()) -> list[str]:
        """In words, each goal that is missed and each figure that is past its limit. The targets' come first."""
        found = []
        for index, change in sorted(enumerate(self.changes), key=lambda pair: not pair[1].is_target):
            if change.name in but_of:
                continue
            for one in (one for one in self.goals if one.index == index and one.status == "missed"):
                found.append(f"{change.name} misses its goal {one.goal.text}, with {one.today:.1f} {one.goal.unit}")
            for key in change.over_limit:
                figure, planned_gy, now_gy = key[:-3].capitalize(), change.planned.figure(key), change.today.figure(key)
                found.append(f"{change.name} gets a {figure} of {now_gy:.1f} Gy, against {planned_gy:.1f} Gy planned")
        return found


def goal_value(goal: Goal, curve: DVH, of_gy: float | None) -> float | None:
    """A goal's figure, in the unit of its limit."""
    gy_per_unit = (of_gy or 0) / 100 if goal.is_relative else 1.0
    if goal.figure == "v":
        value = curve.figure(f"v{goal.at * gy_per_unit:f}gy_{'cc' if goal.unit == 'cc' else 'percent'}")
    else:
        value = curve.figure(
            f"d{goal.at:f}{'cc' * (goal.at_unit == 'cc')}_gy" if goal.figure == "d" else f"{goal.figure}_gy"
        )
    if value is None or not gy_per_unit:
        return None
    return round(value if goal.figure == "v" else value / gy_per_unit, 3)


def judge(
    changes: Sequence[Change],
    criteria: Criteria,
    *,
    highest_gy: float,
    prescriptions_gy: Sequence[float] = (),
    may_be_part: bool = False,
) -> Judgement:
    """Judge by the goals. A fall or a rise that no goal of a structure guards against is held to the limits.

    A goal in Gy is for the whole course, so it guards nothing in a plan that `may_be_part` of one.
    """
    goals, checks = list[GoalResult](), list[Check]()
    for result, assumed in _goal_results(changes, criteria, prescriptions_gy):
        if may_be_part and not result.goal.is_of_prescription and result.status in ("met", "missed as planned"):
            result = replace(result, status="left to the course")
            checks.append(GOALS_OF_COURSE())
        goals.append(result)
        checks += [ASSUMED_PRESCRIPTION(result.of_gy)] if assumed else []
    judged = []
    for index, change in enumerate(changes):
        guarded = {
            1 if one.goal.at_most else -1
            for one in goals
            if one.index == index and one.status not in ("no value", "left to the course")
        }
        judged.append(_limited(change, criteria, highest_gy, guarded | ({-1} if change.has_ctv else set())))
    for result in (one for one in goals if one.status in ("no structure", "no value")):
        checks.append(
            UNMATCHED_GOAL(result.goal, "has no value in the dose grid" if result.name else "matches no structure")
        )
    return Judgement(judged, goals, [*_replanning_checks(judged, goals), *dict.fromkeys(checks)])


def _limited(change: Change, criteria: Criteria, highest_gy: float, guarded: set[int]) -> Change:
    harms, percents = TARGET_FIGURES if change.is_target else ORGAN_FIGURES, {}
    for key in harms:
        if (was_gy := change.planned.figure(key)) is not None and (is_gy := change.today.figure(key)) is not None:
            base_gy = max(was_gy, _LEAST_TARGET_SHARE * highest_gy) if change.is_target else highest_gy
            percents[key] = 100 * (is_gy - was_gy) / base_gy
    over = [
        key for key in percents if harms[key] not in guarded and harms[key] * percents[key] > _limit(change, criteria)
    ]
    return replace(change, percents=percents, over_limit=over)


def _limit(change: Change, criteria: Criteria) -> float:
    return criteria.target_limit_percent if change.is_target else criteria.organ_limit_percent


def _goal_results(
    changes: Sequence[Change], criteria: Criteria, prescriptions_gy: Sequence[float]
) -> Iterator[tuple[GoalResult, bool]]:
    """Each with whether its prescription had to be assumed."""
    of_targets = {n: _prescription(one, prescriptions_gy) for n, one in enumerate(changes) if one.is_target}
    highest = max(of_targets.values(), default=(max(prescriptions_gy, default=0.0), False))
    for goal in criteria.goals:
        if not (meant := criteria.meant_by(goal, [(one.name, one.target_kind) for one in changes])):
            yield GoalResult(goal, "no structure"), False
        for index in meant:
            change, (of_gy, assumed) = changes[index], of_targets.get(index, highest)
            own_gy = (goal.of_gy or of_gy) if goal.is_relative else None
            planned, today = (goal_value(goal, curve, own_gy) for curve in (change.planned, change.today))
            status = _status(goal, change, planned, today, _limit(change, criteria))
            result = GoalResult(goal, status, index, change.name, own_gy, planned, today)
            yield result, bool(assumed and own_gy and not goal.of_gy)


def _prescription(target: Change, prescriptions_gy: Sequence[float]) -> tuple[float, bool]:
    """Of the plan's prescriptions, the one that the target gets. Without one, its median dose is assumed (ICRU 83)."""
    # The median of a low-dose target is raised by any boost inside it, so the choice goes by a colder part.
    median_gy, colder_gy = (target.planned.figure(key) or 0.0 for key in ("d50_gy", "d80_gy"))
    fitting = [gy for gy in prescriptions_gy if _MEDIAN_RATIOS[0] * gy <= median_gy <= _MEDIAN_RATIOS[1] * gy]
    return (min(fitting, key=lambda gy: abs(colder_gy - gy)), False) if fitting else (round(median_gy, 2), True)


def _status(goal: Goal, change: Change, planned: float | None, today: float | None, limit_percent: float) -> GoalStatus:
    if planned is None or today is None:
        return "no value"
    harm = 1 if goal.at_most else -1
    if harm * (today - goal.limit) <= 0:
        return "met"
    if change.has_ctv and not goal.at_most:
        return "judged on the CTV"
    # The plan was approved with that miss, so only a worse one is news.
    is_as_planned = harm * (planned - goal.limit) > 0 and harm * (today - planned) <= limit_percent / 100 * planned
    return "missed as planned" if is_as_planned else "missed"


def _replanning_checks(changes: Sequence[Change], goals: Sequence[GoalResult]) -> list[Check]:
    missed = {one.index for one in goals if one.status == "missed"}
    past = [one.is_target for index, one in enumerate(changes) if one.over_limit or index in missed]
    accepted = [MISSED_GOALS(count)] if (count := sum(one.status == "missed as planned" for one in goals)) else []
    if past:
        return [REPLAN(sum(past), len(past) - sum(past), value=len(past)), *accepted]
    return [PLAN_FITS(value=0) if any(one.is_target and one.percents for one in changes) else NO_TARGET(), *accepted]
