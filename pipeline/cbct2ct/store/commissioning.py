"""`commissioning.json`: what was tested, on what, against which tolerances, and how it came out."""

from dataclasses import dataclass, field, replace
from typing import Any

from cbct2ct import __version__
from cbct2ct.checks.commissioning import Figure, Tested, TestVerdict, verdict_of
from cbct2ct.core.findings import Check
from cbct2ct.core.radiotherapy import Source
from cbct2ct.io.tolerances import Tolerance
from cbct2ct.store.records import Record

COMMISSIONING_PAGE = "commissioning.html"
SYNTHETIC_FOLDER, REFERENCE_FOLDER, ESTIMATES_FOLDER = "synthetic", "reference", "estimates"
TESTS = {
    "image": "Synthetic CT",
    "ct_numbers": "CT numbers",
    "dose": "Dose",
    "estimate": "Dose estimate",
    "guards": "Guards",
    "constancy": "Constancy",
}


@dataclass(frozen=True)
class Trial(Tested):
    """One of the `TESTS` on one case, or on the cohort if `case` is empty."""

    test: str
    case: str
    checks: list[Check]
    figures: list[Figure] = field(default_factory=list)
    used: dict[str, list[Source]] = field(default_factory=dict)  # By role, or by the manifest's columns.
    structures: list[dict[str, Any]] = field(default_factory=list)  # As `compare-dose` gives them.


@dataclass(frozen=True, kw_only=True)
class CommissionedCase:
    """A row of the manifest."""

    case: str
    simulated: bool
    scanners: dict[str, str]  # Of the cbct, the ct and the reference_ct.
    sha256: dict[str, str]  # Of the conversion's inputs, by which a later commissioning knows the case.


@dataclass(frozen=True, kw_only=True)
class CommissioningResult(Record, Tested):
    """A commissioning. Its `checks` are those of all its `trials`, and its `own_checks`."""

    FORMAT_VERSION = 1
    FILE = "commissioning.json"
    software_version: str = __version__
    date: str
    weights_sha256: str
    settings: dict[str, str]
    libraries: dict[str, str]
    tolerances: dict[str, Tolerance]
    cases: list[CommissionedCase]
    trials: list[Trial]
    own_checks: list[Check]

    @property
    def checks(self) -> list[Check]:  # type: ignore[override]
        """Each says which test and case it is about."""
        found = [
            replace(check, message=f"{', '.join(filter(None, (TESTS[one.test], one.case)))}: {check.message}")
            for one in self.trials
            for check in one.checks
        ]
        return self.own_checks + found

    def of_test(self, test: str) -> list[Trial]:
        """The trials of one test."""
        return [one for one in self.trials if one.test == test]

    def verdicts(self) -> dict[str, TestVerdict]:
        """Each test's verdict. Constancy is among them only if there was an earlier commissioning to compare with."""
        tried = {test: self.of_test(test) for test in TESTS}
        return {test: verdict_of([check for one in own for check in one.checks]) for test, own in tried.items() if own}

    def _values(self) -> dict[str, Any]:
        trials = [vars(one) | {"verdict": one.verdict} for one in self.trials]
        return super()._values() | {"trials": trials, "tests": self.verdicts()} | self.findings()
