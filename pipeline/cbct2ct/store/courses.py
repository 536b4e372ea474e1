"""`course.json`: a patient's fractions, and the dose so far."""

import datetime
from dataclasses import dataclass, field
from typing import Any, Literal

from cbct2ct import __version__
from cbct2ct.checks.verdicts import PlanVerdict
from cbct2ct.core.findings import Check, Checked
from cbct2ct.core.radiotherapy import Delivery, Source
from cbct2ct.store.records import Record, nullable

COURSE_PREFIX, COURSE_PAGE, DELIVERED_FILE = "course-", "course.html", "rtdose_delivered.dcm"


@dataclass(frozen=True, kw_only=True)
class DailyScan:
    """A CBCT of the course, and how its case ended."""

    case: str
    source_id: str = ""
    date: datetime.date | None
    time: str = ""  # HHMMSS, or less of it.
    plan_uid: str = ""  # Empty if none was chosen.
    image_verdict: PlanVerdict = "pass"
    plan_verdict: PlanVerdict = "pass"
    has_dose: bool = True
    refused: bool = False


@dataclass(frozen=True, kw_only=True)
class Fraction:
    """A fraction that was given. `case` is its own CBCT, and `dose_from` the one that stands for it, if any does."""

    number: int = 0  # In the whole course.
    date: datetime.date | None
    plan_uid: str
    known_from: Literal["record", "cbct", "assumed"]
    share: float = 1.0  # Of the plan's monitor units.
    case: str | None = None
    dose_from: str | None = None
    image_verdict: PlanVerdict = "none"
    plan_verdict: PlanVerdict = "none"


@dataclass(kw_only=True)
class Phase:
    """One plan's part in a course. A plan is `added` to what is planned, or else takes over from another."""

    plan: Source
    fractions_planned: int
    given: int
    to_come: int = 0
    added: bool = True


@dataclass(frozen=True)
class Advice:
    """What to do, as a word for programs and as one sentence with its reason."""

    action: Literal["continue", "review", "replan", "finished"]
    sentence: str


@dataclass(frozen=True, kw_only=True)
class CourseResult(Record, Checked):
    """A course so far. Its `checks` say how far the sum can be trusted, and its `advice` what follows from it."""

    FORMAT_VERSION = 1
    FILE = "course.json"
    course: str
    software_version: str = __version__
    advice: str
    action: str
    fractions_planned: int | None = nullable()
    fractions: list[Fraction] = field(default_factory=list)
    plans: list[Phase] = field(default_factory=list)
    structures: list[dict[str, Any]] = field(default_factory=list)
    goals: list[dict[str, Any]] = field(default_factory=list)
    trends: list[dict[str, Any]] = field(default_factory=list)
    checks: list[Check]
    # By these, later runs know the days and records that have left the export, and whether anything is new.
    scans: list[DailyScan] = field(default_factory=list)
    deliveries: list[Delivery] = field(default_factory=list)
    record_uids: list[str] = field(default_factory=list)
    fingerprint: str = ""

    def _values(self) -> dict[str, Any]:
        return super()._values() | {"fractions_delivered": len(self.fractions)} | self.findings()
