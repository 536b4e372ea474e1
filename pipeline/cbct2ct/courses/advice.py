"""What the days and their sum say: each day's place in the trends, and one sentence of advice."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cbct2ct.checks.dose import PLAN_FITS, TARGET_NOT_FOUND
from cbct2ct.checks.verdicts import PATIENTS_CHANGES
from cbct2ct.core.findings import Check
from cbct2ct.core.goals import Criteria
from cbct2ct.courses.accumulation import late_cases
from cbct2ct.courses.fractions import Timeline
from cbct2ct.dose.analysis.dvh import DVH
from cbct2ct.dose.analysis.judging import Change, Judgement, judge
from cbct2ct.store.courses import Advice, Fraction
from cbct2ct.store.results import CURVES_FILE, ConversionResult, fitted_targets

_SET_UP_MM = 3.0
_MOST_FRACTIONS_UNSEEN = 5  # Weekly imaging will do.


@dataclass(frozen=True)
class Day:
    """A day's result, and its judgement as if the whole course were like it."""

    result: ConversionResult
    judgement: Judgement

    @classmethod
    def read(
        cls,
        folder: Path,
        result: ConversionResult,
        criteria: Criteria,
        *,
        factor: float,
        prescriptions_gy: Sequence[float],
    ) -> Day:
        """Judge its stored DVHs anew. `factor` takes its plan's dose to the course's, which is what goals are for."""
        assert result.dose
        changes = []
        for one, packed in zip(result.dose["structures"], np.load(folder / CURVES_FILE), strict=True):
            planned, today = (DVH.unpacked(numbers).scaled(factor) for numbers in packed)
            changes.append(Change(one["name"], one.get("target_kind", ""), planned, today, one.get("has_ctv", False)))
        highest_gy = factor * result.dose["highest_gy"]
        return cls(result, judge(changes, criteria, highest_gy=highest_gy, prescriptions_gy=prescriptions_gy))

    @property
    def targets(self) -> list[dict[str, Any]]:
        """Its `fitted_targets`."""
        assert self.result.dose
        return fitted_targets(self.result.dose)

    def is_in_doubt(self) -> bool:
        """Whether it has a warning that is about the estimate, and not about the patient."""
        changes = (PLAN_FITS.name, "goals", "margin", *PATIENTS_CHANGES)
        return any(check.verdict != "pass" and check.name not in changes for check in self.result.checks)

    def trend(self, fraction: Fraction) -> dict[str, Any]:
        """Its figures, each against the plan and the CT that were in use."""
        depth: Mapping[str, Any] = self.result.depth_change or {}
        means = {
            key: round(float(np.mean(depth[key])), 2) if depth else None
            for key in ("outline_mm", "water_equivalent_mm")
        }
        structures = [
            {
                "name": one.name,
                "is_target": one.is_target,
                "has_ctv": one.has_ctv,
                "volume_cc": round(one.today.volume_cc, 2),
                "volume_percent": round(100 * (one.today.volume_cc / max(one.planned.volume_cc, 1e-6) - 1), 2),
                "change_percent": {key: round(percent, 2) for key, percent in one.percents.items()},
            }
            for one in self.judgement.changes
        ]
        return {
            "fraction": fraction.number,
            "body_volume_percent": depth.get("body_volume_percent"),
            **means,
            "targets": [
                {key: one[key] for key in ("name", "from_bones_mm", "from_treated_mm")} for one in self.targets
            ],
            "structures": structures,
            "goals": [one.record() for one in self.judgement.goals if one.today is not None],
        }


def advise(found: Timeline, projected: Judgement, days: Mapping[str, Day], checks: Sequence[Check]) -> Advice:
    """A replan is advised only if the course would end past a goal or limit, and the latest days are past one too."""
    late = [days[case] for case in late_cases(found.fractions, found.fractions[-1].plan_uid)]
    misfits = [day for day in late if day.judgement.breaches()]
    do_not_fit = 2 * len(misfits) >= len(late) > 0
    # What only a later plan has drawn is not in the sum, so its days alone speak for it.
    summed = [one.name for one in projected.changes]
    of_days = [own for day in misfits[::-1] if (own := day.judgement.breaches(but_of=summed))]
    breaches = projected.breaches() + (of_days[0] if of_days and 2 * len(of_days) >= len(late) else [])
    reason = "".join(breaches[:1]) + f" (and {len(breaches) - 1} more)" * bool(breaches[1:])
    accepted = sum(one.status == "missed as planned" for one in projected.goals)
    within = "within its goals and limits" + f", but for {accepted} goal(s) that the plan itself misses" * bool(
        accepted
    )
    doubt = _doubt(found, projected, late, checks)
    if not any(phase.to_come for phase in found.phases):
        ending = reason or doubt or f"every structure is {within}"
        return Advice(
            "finished", f"The plans in use are complete after {len(found.fractions)} fractions, and {ending}."
        )
    if breaches and do_not_fit:
        offsets_mm = [
            max((np.linalg.norm(one["from_treated_mm"]) for one in day.targets), default=0) for day in misfits
        ]
        start = "Replan"
        if min(offsets_mm) > _SET_UP_MM:
            start = f"Correct the set-up, which leaves a target {np.mean(offsets_mm):.0f} mm off, or replan"
        return Advice("replan", f"{start}: if the patient stays as of late, {reason}.")
    if breaches:
        return Advice("review", f"Review the dose: the latest days mostly fit their plan, but in the end {reason}.")
    if doubt:
        return Advice("review", f"Review the days before you rely on the projection, since {doubt}.")
    if do_not_fit:
        return Advice("review", "Watch the next days: the latest are past a goal or limit, though their sum is not.")
    return Advice("continue", f"Continue: if the patient stays as of late, every structure ends {within}.")


def _doubt(found: Timeline, projected: Judgement, late: Sequence[Day], checks: Sequence[Check]) -> str | None:
    """What keeps a projection that looks well from being good news."""
    imaged = [one for one in found.fractions[-_MOST_FRACTIONS_UNSEEN - 1 :] if one.case]
    names = {check.name for check in checks if check.verdict != "pass"}
    doubts = {
        f"the last {_MOST_FRACTIONS_UNSEEN + 1} fractions have no CBCT": not imaged,
        "the latest CBCT gave no dose": not late or any(one.dose_from != one.case for one in imaged[-1:]),
        "no target could be judged": projected.checks[0].verdict != "pass",
        "a target was not found on the latest days": 2 * sum(_has_lost_target(day) for day in late) > len(late),
        "a goal could not be judged": "goals" in names,
        "it is not clear how the plans add up": bool(names & {"plans", "new_ct", "dose_grid"}),
    }
    return next((words for words, applies in doubts.items() if applies), None)


def _has_lost_target(day: Day) -> bool:
    return any(check.name == TARGET_NOT_FOUND.name for check in day.result.checks)
