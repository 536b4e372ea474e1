"""What is kept of each case of a batch: `result.json` for a conversion, and `case.json` for a prepared pair."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, NotRequired, Self, TypedDict

from cbct2ct import __version__
from cbct2ct.checks.inputs import EARLIER_NOTE
from cbct2ct.checks.verdicts import PlanVerdict, Verdicts
from cbct2ct.core.findings import Check, Checked, Verdict
from cbct2ct.core.process import is_first_rank
from cbct2ct.core.radiotherapy import Source
from cbct2ct.errors import Cbct2ctError
from cbct2ct.store.records import Record, nullable, read_json

SUMMARY = "summary.csv"
SUMMARY_COLUMNS = ("case", "status", "verdict", "seconds", "message")
VERDICT_COLUMNS = ("image_verdict", "plan_verdict")
SEEN_DIGITS = 12
REFUSED_FOLDER = ".refused"
SCT_FILE, ESTIMATE_FILE, REPORT_FILE = "sct.nii.gz", "dose_estimate.nii.gz", "report.html"
SERIES_FOLDER, STRUCTURES_FILE, REG_FILE, DOSE_DICOM_FILE = "dicom", "rtstruct.dcm", "reg.dcm", "rtdose.dcm"
ON_CT_FILE, CURVES_FILE = "dose_on_ct.nii", "dvh.npy"


@dataclass(frozen=True, kw_only=True)
class CaseRecord(Record, Checked):
    """A case's checks, and the facts that the steps found. Each fact is None unless its step ran."""

    FORMAT_VERSION = 2
    case: str
    software_version: str = __version__
    checks: list[Check]
    inputs: dict[str, str] = field(default_factory=dict)  # Why each was chosen, by role.
    used: dict[str, list[Source]] = field(default_factory=dict)  # What each is.
    cbct_offset_hu: float | None = None
    body_mask: str | None = None
    traits: dict[str, float] | None = None
    registration: dict[str, float | str] | None = None
    # The batch adds these, by which a rerun knows what is finished.
    source_id: str = ""
    sha256: dict[str, str] = field(default_factory=dict)
    file_states: dict[str, str] = field(default_factory=dict)  # While they hold, the hashes do.
    fingerprint: str = ""
    settings_id: str = ""
    files: dict[str, int] = field(default_factory=dict)  # Their sizes.
    seal: str = ""  # Of the files' bytes and the rest of this record, by which an edit shows.

    def _values(self) -> dict[str, Any]:
        return {"case": self.case, "software_version": self.software_version} | super()._values() | self.findings()

    @classmethod
    def _migrated(cls, content: dict[str, Any]) -> dict[str, Any]:
        if content["format_version"] == 1:  # Its notes were not yet checks.
            notes = [asdict(EARLIER_NOTE(note)) for note in content.get("notes", [])]
            content["checks"] = content.get("checks", []) + notes
        return content


@dataclass(frozen=True, kw_only=True)
class PreparedCase(CaseRecord):
    """A pair that was prepared for training. `slices` are those that can be trained on."""

    FILE = "case.json"
    ct_offset_hu: float | None = None
    replaced_implants_cc: float | None = None
    differing_share: float | None = None
    slices: list[int] | None = None


class CarriedContours(TypedDict):
    """Each carried structure's `name`, how it `moved` and its `in_cbct_percent`; and the names of the others."""

    carried: list[dict[str, Any]]
    left_out: list[str]


class DoseEstimate(TypedDict):
    """The day's dose: how the plan was placed, the limits, and each structure's figures."""

    estimate: bool
    placed_by: str
    target_limit_percent: float
    organ_limit_percent: float
    structures: list[dict[str, Any]]
    # Those of format 1 lack the rest.
    fractions_planned: NotRequired[int | None]
    highest_gy: NotRequired[float]
    goals: NotRequired[list[dict[str, Any]]]
    targets: NotRequired[list[dict[str, Any]]]


def fitted_targets(estimate: DoseEstimate) -> list[dict[str, Any]]:
    """The shifts of the targets that were fitted, which the others follow."""
    return [one for one in estimate["targets"] if one["moves_with"] == one["name"]]


@dataclass(frozen=True, kw_only=True)
class ConversionResult(CaseRecord):
    """A converted case. One that was refused has only its checks."""

    FILE = "result.json"
    bundle: str = ""
    runs: int = 1
    weights_sha256: str = ""
    weights_saw: list[str] | None = None  # How the hashes of the scans start that trained or validated them.
    simulated: bool = False
    planning_ct_used: bool = False
    frame: Literal["cbct", "ct"] = "cbct"
    frame_uid: str | None = nullable()
    input: str | None = None  # Of an image file only, as exports name their folders after patients.
    depth_change: dict[str, list[int | float] | float | str] | None = None
    no_data_z_mm: list[list[float]] | None = None  # The ranges in the CBCT's frame where neither scan has the body.
    contours: CarriedContours | None = None
    dose: DoseEstimate | None = None
    density_table: dict[str, str | float | None] | None = None

    @property
    def verdicts(self) -> Verdicts:
        """Its checks, parted into the image's and the plan's. Its `verdict` is the worse of the two."""
        return Verdicts.of(self.checks)

    def _values(self) -> dict[str, Any]:
        return super()._values() | self.verdicts.record()

    @classmethod
    def beside(cls, image: Path, name: str) -> Self | None:
        """The result that `image` belongs to, if it has this `name` and `convert` wrote it."""
        path = image.with_name(cls.FILE)
        return cls.read(image.parent) if image.name == name and path.is_file() and "files" in read_json(path) else None


@dataclass(frozen=True)
class Outcome(Checked):
    """How a case of a batch ended. Its `status` is `done`, `skipped` (finished earlier) or `failed`."""

    case: str
    status: str
    folder: Path
    record: CaseRecord
    seconds: float = 0.0
    error: Cbct2ctError | None = None

    @property
    def checks(self) -> Sequence[Check]:  # type: ignore[override]
        """Those of its record. An `error` is the first of them."""
        return self.record.checks

    @property
    def image_verdict(self) -> Verdict:
        """Whether the image is sound."""
        return Verdicts.of(self.checks).image.verdict

    @property
    def plan_verdict(self) -> PlanVerdict:
        """Whether the plan still fits; `none` if it was not judged."""
        return Verdicts.of(self.checks).plan_verdict

    @property
    def message(self) -> str:
        """Its reasons and notes, as one text."""
        return " ".join(self.reasons + self.notes)

    def row(self) -> dict[str, Any]:
        """Its row of the summary."""
        cells = self.case, self.status, self.verdict, round(self.seconds, 1), self.message
        verdicts = self.record.verdicts.record() if isinstance(self.record, ConversionResult) else {}
        return dict(zip(SUMMARY_COLUMNS, cells, strict=True)) | verdicts


def raise_failures(outcomes: Sequence[Outcome]) -> None:
    """Raise an error if any verdict is `fail`. A lone case gives its own error and exit status; a batch, a count."""
    if not is_first_rank():  # If another rank failed, torchrun would kill the first before it has written.
        return
    failed = [outcome for outcome in outcomes if outcome.verdict == "fail"]
    if len(outcomes) == 1 and (error := outcomes[0].error):
        raise type(error)(f"{outcomes[0].case}: {error}")
    if len(outcomes) == 1 and failed:
        raise Cbct2ctError(f"{failed[0].case}: the verdict is fail. {failed[0].reasons[0]}")
    if failed:
        raise Cbct2ctError(f"{len(failed)} of {len(outcomes)} cases failed. {SUMMARY} gives each cause.")


@dataclass(frozen=True)
class Preparation:
    """A prepared cohort: how each case ended, the `splits` of those that did not fail, and `checks` of the whole."""

    folder: Path
    outcomes: Sequence[Outcome]
    splits: Mapping[str, str]
    checks: Sequence[Check]

    def raise_failures(self) -> None:
        """Raise an error if any case's verdict is `fail`."""
        raise_failures(self.outcomes)
