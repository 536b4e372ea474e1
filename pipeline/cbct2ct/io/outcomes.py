"""How each case of a batch ended."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cbct2ct.errors import Cbct2ctError
from cbct2ct.io.ranks import rank_and_world_size

SUMMARY = "summary.csv"
SUMMARY_COLUMNS = ("case", "status", "verdict", "seconds", "message")


@dataclass(frozen=True)
class Outcome:
    case: str
    status: str
    """`done`, `skipped` (finished earlier) or `failed`."""
    folder: Path
    seconds: float = 0.0
    error: Cbct2ctError | None = None
    record: Mapping[str, Any] = field(default_factory=dict)

    @property
    def verdict(self) -> str:
        """`pass`, `warn` or `fail`."""
        return "fail" if self.error else self.record["verdict"]

    @property
    def message(self) -> str:
        return str(self.error) if self.error else " ".join([*self.record["reasons"], *self.record["notes"]])

    def row(self) -> dict[str, Any]:
        cells = self.case, self.status, self.verdict, round(self.seconds, 1), self.message
        return dict(zip(SUMMARY_COLUMNS, cells, strict=True))


def raise_failures(outcomes: Sequence[Outcome]) -> None:
    """A lone case gives its own error and exit status; a batch gives a count."""
    if rank_and_world_size()[0]:  # If another rank failed, torchrun would kill the first before it has written.
        return
    failed = [outcome for outcome in outcomes if outcome.verdict == "fail"]
    if len(outcomes) == 1 and (error := outcomes[0].error):
        raise type(error)(f"{outcomes[0].case}: {error}")
    if len(outcomes) == 1 and failed:
        raise Cbct2ctError(f"{failed[0].case}: the verdict is fail. {failed[0].record['reasons'][0]}")
    if failed:
        raise Cbct2ctError(f"{len(failed)} of {len(outcomes)} cases failed. {SUMMARY} gives each cause.")
