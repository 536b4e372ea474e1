"""Checks of a commissioning. What was not tested, or cannot be traced to its scan, never passes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from cbct2ct.core.findings import Check, Checked, Finding, Limit, Verdict, worst

type TestVerdict = Verdict | Literal["incomplete"]

NOT_TESTED = Finding("not_tested", "warn", "Not tested. {}")
TOO_FEW_PATIENTS = Finding(NOT_TESTED.name, "warn", "The manifest has {} patient(s), and {:g} are needed.")
PAST_TOLERANCE = Finding("tolerance", "fail", "{} is {:.1f} {}, and the tolerance is {}.")
LOOSER = Finding("tolerance", "note", "These tolerances are looser than the defaults: {}.")
OLD_LIBRARIES = Finding(
    "libraries",
    "warn",
    "The synthetic CTs were made before a change of {}. To test this installation, choose a new output folder.",
)
SIMULATED = Finding("simulated", "note", "{} of {} cases are simulated. Their figures commission no real scanner.")
NEW_SERIES = Finding(
    "new_series", "note", "An input or a setting has changed, so the synthetic CT was made anew, with new UIDs."
)

_OWN_CT = "Give a CT that was scanned on the CBCT's day."
NO_OWN_SCAN = Finding("reference_ct", "fail", f"The reference CT is {{}}, which would flatter the result. {_OWN_CT}")
# Neighbouring slices of a real CT give 0.1. A copy that was resampled gives 1, and one that was deformed 0.7 to 0.9.
SHARED_NOISE = Limit("reference_ct", warn=0.5, fail=0.65).saying(
    "The reference CT's noise matches that of the {1} by {0:.2f}.",
    f"It seems to be a copy, which would flatter the result. {_OWN_CT}",
)
UNDATED = Finding(
    "reference_day", "warn", "The files do not show that the reference CT is of the CBCT's day. Check that it is."
)
FRESH_PLANNING_CT = Finding(
    "reference_day",
    "warn",
    "By their dates, the planning CT is no older than the reference CT, which would flatter the result. Give the one "
    "that the course began with.",
)

WRONG_DOSE = Finding("dose_origin", "fail", "The {} {}.")
UNTRACED_DOSE = Finding(
    NOT_TESTED.name,
    "warn",
    "The files do not show {}. Put each dose in a DICOM folder with its own RTPLAN and RTSTRUCT.",
)
DOSE_BY_FRAME = Finding(
    "dose_origin",
    "warn",
    "The {} is in the frame of the {}, but its plan was made on another scan, so the files cannot show which "
    "series it was calculated on. Check that in the planning system.",
)
UNEQUAL_COVER = Finding(
    "structures", "note", "{} organ(s) are left out, as the two dose grids hold unlike parts of them."
)
SAME_COVER_SHARE = 0.01
OTHER_PLAN = Finding("same_plan", "fail", "The {}'s plan is not the {}: their {} differ. {}")

GUARD_HELD = Finding("guard", "pass", "{} got the verdict fail, as it must: {}")
GUARD_MISSED = Finding("guard", "fail", "{} got the verdict {}, and not fail. Such a mix-up would not be stopped here.")
GUARD_UNCLEAR = Finding(
    NOT_TESTED.name,
    "warn",
    "{} failed only because its level is unclear, which a REG would settle. List a patient with a longer CBCT first.",
)
# In a pelvis, gas is little and moves between two scans. Only a share of the body this large is judged, as lung.
LEAST_LUNG_SHARE = 0.1


@dataclass(frozen=True)
class Figure:
    """A measured value. Its size must be at most its `tolerance`, or `at_least` that; None is only shown."""

    name: str
    label: str
    value: float
    unit: str
    tolerance: float | None = None
    at_least: bool = False

    @property
    def is_within(self) -> bool:
        """Whether it meets its tolerance. NaN does not."""
        if self.tolerance is None:
            return True
        return self.value >= self.tolerance if self.at_least else abs(self.value) <= self.tolerance

    @property
    def limit(self) -> str:
        """Its tolerance in words."""
        return f"at {'least' if self.at_least else 'most'} {self.tolerance:g} {self.unit}"


def past_tolerance(figures: Sequence[Figure]) -> list[Check]:
    """A failure for each figure that misses its tolerance."""
    missed = [one for one in figures if not one.is_within]
    return [PAST_TOLERANCE(one.label, one.value, one.unit, one.limit, value=one.value) for one in missed]


def verdict_of(checks: Sequence[Check]) -> TestVerdict:
    """`incomplete` if anything was not tested, unless something has already failed."""
    is_open = any(check.name == NOT_TESTED.name for check in checks)
    return "incomplete" if is_open and worst(checks) != "fail" else worst(checks)


class Tested(Checked):
    """A result whose verdict can also be `incomplete`."""

    @property
    def verdict(self) -> TestVerdict:  # type: ignore[override]
        """What its checks add up to."""
        return verdict_of(self.checks)
