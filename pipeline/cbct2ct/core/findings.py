"""The one kind of finding, the two kinds of rule that give it, and the verdict that findings add up to."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

Verdict = Literal["pass", "warn", "fail"]
VERDICTS: tuple[Verdict, ...] = ("pass", "warn", "fail")


@dataclass(frozen=True)
class Check:
    """Something that a user should know. `name` is a key for programs, and `message` says it, with what to do."""

    name: str
    verdict: Verdict
    message: str
    value: float | None = None
    note: bool = False  # It passes, but is shown with the reasons.


@dataclass(frozen=True)
class Finding:
    """A rule for something that is either seen or not. Calling it fills in its `message`, and gives the check."""

    name: str
    verdict: Verdict | Literal["note"]
    message: str

    def __call__(self, *details: object, value: float | None = None) -> Check:
        verdict: Verdict = "pass" if self.verdict == "note" else self.verdict
        return Check(self.name, verdict, self.message.format(*details), value, self.verdict == "note")


@dataclass(frozen=True)
class Limit:
    """A rule for a value that gets worse from `warn` towards `fail`. NaN is the worst."""

    name: str
    warn: float
    fail: float
    finding: str = ""
    advice: str = ""

    def saying(self, finding: str, advice: str) -> Limit:
        """Give the rule its words. The value is `{0}` in them, and any details follow. A pass needs no `advice`."""
        return replace(self, finding=finding, advice=advice)

    def __call__(self, value: float, *details: object) -> Check:
        sign = -1 if self.fail < self.warn else 1
        verdict = VERDICTS[sum(not sign * value <= sign * limit for limit in (self.warn, self.fail))]
        message = (self.finding if verdict == "pass" else f"{self.finding} {self.advice}").format(value, *details)
        return Check(self.name, verdict, message, round(float(value), 4) if value == value else None)


def worst(checks: Iterable[Check]) -> Verdict:
    """The verdict that the checks add up to."""
    return max((check.verdict for check in checks), key=VERDICTS.index, default="pass")


def at_most_warning(check: Check) -> Check:
    """The check, with a warning in place of a failure."""
    return replace(check, verdict="warn") if check.verdict == "fail" else check


class Checked:
    """What a result with `checks` says of them."""

    checks: Sequence[Check]

    @property
    def verdict(self) -> Verdict:
        """The worst of its checks' verdicts."""
        return worst(self.checks)

    @property
    def reasons(self) -> list[str]:
        """The messages of the checks that did not pass, the worst first."""
        return [check.message for check in self._worst_first() if check.verdict != "pass"]

    @property
    def notes(self) -> list[str]:
        """The messages of the checks that passed, but are worth knowing."""
        return [check.message for check in self.checks if check.note]

    def findings(self) -> dict[str, Any]:
        """The verdict, reasons, notes and checks, as JSON gives them."""
        checks = [asdict(check) for check in self._worst_first()]
        return {"verdict": self.verdict, "reasons": self.reasons, "notes": self.notes, "checks": checks}

    def _worst_first(self) -> list[Check]:
        return sorted(self.checks, key=lambda check: -VERDICTS.index(check.verdict))


class CheckedList[Item](list[Item], Checked):
    """A list of results, with the checks that apply to them all."""

    def __init__(self, items: Iterable[Item], checks: Iterable[Check]) -> None:
        super().__init__(items)
        self.checks = list(dict.fromkeys(checks))
