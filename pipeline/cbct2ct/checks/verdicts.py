"""The two questions that a case's checks answer: is the image sound, and does the plan still fit?"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from cbct2ct.checks.dose import ISOCENTRE, NO_ESTIMATE, PLAN_FITS
from cbct2ct.checks.registration import STORED_ALIGNMENT
from cbct2ct.core.findings import Check, CheckedList, Verdict

type PlanVerdict = Verdict | Literal["none"]

_OF_PLAN = {"replanning", "goals", "target_fit", "isocentre", "plan", "structure_set", "contours", "overrides", "dose"}
_OF_PLAN |= {"beam_model", "dose_scale", "dose_in_no_data", "targets_seen", "targets_in_grid", "doubt_in_beams"}
_OF_PLAN |= {"margin"}
# A change of this kind is the patient's, unless it is so large that it fails.
PATIENTS_CHANGES = {"outline_change", "depth_change", "stored_alignment"}


@dataclass(frozen=True)
class Verdicts:
    """Each check counts for one of the two. Where no dose was asked for, all are the image's."""

    image: CheckedList
    plan: CheckedList

    @classmethod
    def of(cls, checks: Sequence[Check]) -> Verdicts:
        """Part a case's checks."""
        is_asked = any(check.name in (PLAN_FITS.name, NO_ESTIMATE.name) for check in checks)
        own = [check for check in checks if is_asked and _is_of_plan(check)]
        return cls(CheckedList([], (check for check in checks if check not in own)), CheckedList([], own))

    @property
    def plan_verdict(self) -> PlanVerdict:
        """`none` if the plan was not judged: no dose was asked for, or the image failed."""
        return self.plan.verdict if self.plan.checks and self.image.verdict != "fail" else "none"

    def record(self) -> dict[str, str]:
        """The two verdicts, as JSON and the summary give them."""
        return {"image_verdict": self.image.verdict, "plan_verdict": self.plan_verdict}


def without_explained_alignment(checks: Sequence[Check]) -> list[Check]:
    """A REG that leaves the bones apart is no reason to warn if it is the one that brings a target into place."""
    is_explained = any(
        check.name == ISOCENTRE.name and check.value is not None and STORED_ALIGNMENT(check.value).verdict == "pass"
        for check in checks
    )
    return [one for one in checks if not (is_explained and (one.name, one.verdict) == (STORED_ALIGNMENT.name, "warn"))]


def _is_of_plan(check: Check) -> bool:
    return check.name in _OF_PLAN or (check.name in PATIENTS_CHANGES and check.verdict != "fail")
