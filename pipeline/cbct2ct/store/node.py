"""What a node keeps beside its results, so that it goes on after a restart."""

import datetime
import time
from dataclasses import dataclass, field
from typing import Literal

from cbct2ct.checks.verdicts import PlanVerdict
from cbct2ct.store.records import Record

RECEIVED, NODE_FOLDER, WORKLIST = "received", ".node", "index.html"
DAY_S = 86_400
RECENT_S, ACTIVE_S = 3 * DAY_S, 14 * DAY_S  # Past a weekend; past a break in treatment.


@dataclass(frozen=True, kw_only=True)
class NodeRecord(Record):
    """The node's secret, which keeps the patients' IDs from being guessed from its folders' names."""

    FORMAT_VERSION = 1
    FILE = "node.json"
    salt: str


@dataclass(frozen=True, kw_only=True)
class NodeCase:
    """A CBCT that has arrived. It has a `finished_at` once `course` has taken it."""

    case: str
    date: datetime.date | None
    time: str = ""
    state: Literal["waiting", "queued", "converting", "done", "refused", "interrupted", "removed"] = "waiting"
    waits_for: str = ""
    inputs_id: str = ""  # Of its files, when it was last taken.
    result_id: str = ""  # Of the inputs of a result that may be sent.
    finished_at: float = 0.0
    image_verdict: PlanVerdict = "none"
    plan_verdict: PlanVerdict = "none"
    reasons: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)  # From later files, which have left its result as it was.
    page: str = ""  # Below the output folder.

    @property
    def is_open(self) -> bool:
        """Whether it has files that `course` has yet to finish with."""
        return self.state in ("waiting", "queued", "converting")

    @property
    def is_recent(self) -> bool:
        """Whether it was taken in the last three days."""
        return time.time() - self.finished_at < RECENT_S


@dataclass(frozen=True, kw_only=True)
class NodeCourse:
    """A course's advice, and its page below the output folder."""

    action: str
    advice: str
    verdict: PlanVerdict
    fractions_delivered: int
    fractions_planned: int | None
    page: str


@dataclass(frozen=True, kw_only=True)
class NodePatient(Record):
    """How a patient's cases stand. The worklist is made from these."""

    FORMAT_VERSION = 1
    FILE = "patient.json"
    line: str = ""  # Name, ID and date of birth, unless the site leaves them off.
    cases: list[NodeCase] = field(default_factory=list)  # The oldest first.
    courses: list[NodeCourse] = field(default_factory=list)
    findings: list[str] = field(default_factory=list)  # Of the objects as they arrived.
    lone_regs: int = 0  # Those that came lately, and are of no scan that is there.
    problem: str = ""  # What stopped the last turn.
    arrived_at: float = 0.0
    files_id: str = ""  # Of the received files that all this accounts for.
    next_after_s: float | None = None  # The silence after which a further case starts.

    @property
    def present(self) -> list[NodeCase]:
        """The cases that nobody has deleted."""
        return [one for one in self.cases if one.state != "removed"]

    @property
    def needs_retry(self) -> bool:
        """Whether something failed for a cause that may pass."""
        return bool(self.problem) or any(one.state == "interrupted" for one in self.cases)


@dataclass(frozen=True, kw_only=True)
class Parcel(Record):
    """A case's result for one destination. Its objects lie beside this record until each has been acknowledged."""

    FORMAT_VERSION = 1
    FILE = "parcel.json"
    result_id: str = ""  # Empty while there is nothing to send.
    begun: bool = False
    outdated_at: float = 0.0  # When a result was replaced that the destination already had.


@dataclass(frozen=True, kw_only=True)
class Watched(Record):
    """The files of the watched folder that have been dealt with, by a digest of place, size and time."""

    FORMAT_VERSION = 1
    FILE = "watched.json"
    files: list[str] = field(default_factory=list)
