"""Checks, and the verdict that they add up to."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

Verdict = Literal["pass", "warn", "fail"]
VERDICTS: tuple[Verdict, ...] = ("pass", "warn", "fail")


@dataclass(frozen=True)
class Check:
    """`name` is a key for programs. `message` gives the finding and, unless it is a pass, what to do."""

    name: str
    verdict: Verdict
    message: str
    value: float | None = None


def graded(name: str, value: float, *, warn: float, fail: float | None, finding: str, advice: str) -> Check:
    """A check that gets worse from `warn` towards `fail`, or upwards if it cannot fail. NaN is the worst."""
    sign = -1 if fail is not None and fail < warn else 1
    limits = [warn] if fail is None else [warn, fail]
    verdict = VERDICTS[sum(not sign * value <= sign * limit for limit in limits)]
    message = finding if verdict == "pass" else f"{finding} {advice}"
    return Check(name, verdict, message, round(float(value), 4) if value == value else None)


def worst(checks: Iterable[Check]) -> Verdict:
    return max((check.verdict for check in checks), key=VERDICTS.index, default="pass")


def findings(checks: Sequence[Check]) -> dict[str, Any]:
    """What a record says of its checks: the verdict, its reasons with the worst first, and every check."""
    ordered = sorted(checks, key=lambda check: -VERDICTS.index(check.verdict))
    reasons = [check.message for check in ordered if check.verdict != "pass"]
    return {"verdict": worst(checks), "reasons": reasons, "checks": [asdict(check) for check in ordered]}
