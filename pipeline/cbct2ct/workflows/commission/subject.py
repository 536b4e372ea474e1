"""A case under test, and what every test of it shares: a fault of its input fails that trial alone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from cbct2ct.cases.case import Case
from cbct2ct.checks.commissioning import NOT_TESTED, Figure, past_tolerance
from cbct2ct.checks.inputs import REFUSED
from cbct2ct.core.findings import Check
from cbct2ct.core.radiotherapy import without_folders, without_identities
from cbct2ct.errors import user_error
from cbct2ct.io.manifest import Row
from cbct2ct.io.tolerances import Tolerance
from cbct2ct.report.commissioning import Exhibit
from cbct2ct.store.commissioning import Trial
from cbct2ct.store.results import Outcome


class UntestedError(Exception):
    """A test lacks something. The message says what to add."""


@dataclass
class Subject:
    """A manifest's row with its case, the `outcome` of its conversion, and the pictures that its tests leave."""

    row: Row
    case: Case
    outcome: Outcome
    out: Path
    tolerances: dict[str, Tolerance]
    reference: Case | None = None  # The CBCT with its reference CT, once that has proved to be one.
    exhibits: dict[str, Exhibit] = field(default_factory=dict)  # By test.

    def tolerance(self, name: str) -> float:
        """A tolerance that is a number."""
        return float(self.tolerances[name].value)

    def paths(self, *columns: str, remedy: str) -> list[Path]:
        """The cells' paths. Nothing need be there yet, so that a manifest can name a dose before it is calculated."""
        given = {column: path for column in columns if (path := self.row.path(column))}
        there = {column: path for column, path in given.items() if path.is_file() or any(path.glob("*"))}
        if missing := [column for column in columns if column not in there]:
            raise UntestedError(f"Missing: {', '.join(missing)}. {remedy}")
        return list(there.values())

    def anonymous(self, text: str) -> str:
        """What a planner has typed, without the patient's name and ID."""
        return without_identities(text, [self.case.cbct.series.person] if self.case.cbct.series else [])

    def trial(self, test: str, checks: Sequence[Check], figures: Sequence[Figure] = (), **more: object) -> Trial:
        """A test's result, with a failure for each figure past its tolerance."""
        checks = [replace(one, message=without_folders(self.case.masked(one.message))) for one in checks]
        found = list(dict.fromkeys([*past_tolerance(figures), *checks]))
        return Trial(test, self.case.name, found, list(figures), **more)  # type: ignore[arg-type]

    def tried(self, test: str, run: Callable[[Subject], Trial]) -> Trial:
        """Run a test that needs a sound synthetic CT."""
        try:
            if self.outcome.verdict == "fail":
                raise UntestedError("The synthetic CT failed.")
            return run(self)
        except UntestedError as lack:
            return self.trial(test, [NOT_TESTED(lack)])
        except Exception as error:
            if (known := user_error(error)) is None:
                raise
            return self.trial(test, [REFUSED(known)])
