"""What an evaluation found, with its statistics. Scores are kept by image: a run's name, or `CBCT` for the raw scan."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cbct2ct.core.findings import Check, Checked
from cbct2ct.metrics.conventions import METRICS, TISSUE_METRICS, TISSUES_HU, Convention, Scores, TissueErrors


@dataclass(frozen=True)
class Summary:
    """The mean and sample standard deviation of the `count` cases that have the score."""

    mean: float
    sd: float
    count: int


@dataclass(frozen=True)
class PairedTest:
    """The mean difference, its 95% interval and two-sided p-values. What too few patients cannot give is NaN."""

    patients: int
    difference: float
    low: float = math.nan
    high: float = math.nan
    t_test_p: float = math.nan
    wilcoxon_p: float = math.nan


def summarise(values: Sequence[float]) -> Summary:
    """Summarise the values that are not NaN."""
    known = [value for value in values if not math.isnan(value)]
    mean = sum(known) / len(known) if known else math.nan
    sd = float(np.std(known, ddof=1)) if len(known) > 1 and math.isfinite(mean) else math.nan
    return Summary(mean, sd, len(known))


def paired_test(differences: Sequence[float], patients: Sequence[str]) -> PairedTest:
    """Test whether the cases' differences centre on zero. A patient's scans, not being independent, are averaged."""
    by_patient: dict[str, list[float]] = {}
    for difference, patient in zip(differences, patients, strict=True):
        if math.isfinite(difference):
            by_patient.setdefault(patient, []).append(difference)
    means = [summarise(values).mean for values in by_patient.values()]
    overall = summarise(means)
    if overall.count < 2:
        return PairedTest(overall.count, overall.mean)
    if not any(means):
        return PairedTest(overall.count, 0.0, 0.0, 0.0, 1.0, 1.0)

    from scipy import stats  # Slow to import, and one case never needs it.

    with warnings.catch_warnings(action="ignore"):  # Of equal differences, which have no t.
        student = stats.ttest_1samp(means, 0)
        low, high = map(float, student.confidence_interval()) if overall.sd else [overall.mean] * 2
    p = float(student.pvalue) if overall.sd else math.nan
    return PairedTest(overall.count, overall.mean, low, high, p, float(stats.wilcoxon(means).pvalue))


CBCT = "CBCT"


@dataclass(frozen=True)
class CaseResult:
    """One case's scores, by image. `mask` says in words where it was scored."""

    case: str
    patient: str
    scanner: str
    split: str | None
    simulated: bool
    mask: str
    scores: Mapping[str, Scores]
    tissues: Mapping[str, Mapping[str, TissueErrors]]


@dataclass(frozen=True)
class Evaluation(Checked):
    """The scores of a cohort. Every image is scored on the same `cases`, the worst by the first run's MAE first.

    `failed` gives the reason for each case that should be among them and is not, and `skipped` for each converted
    case that was not asked for.
    """

    convention: Convention
    runs: Sequence[str]
    split: str
    cases: Sequence[CaseResult]
    failed: Mapping[str, str]
    skipped: Mapping[str, str]
    checks: Sequence[Check]

    @property
    def notes(self) -> list[str]:
        """What a reader must know before quoting a figure: every check's message."""
        return [check.message for check in self.checks]

    @property
    def has_cbct(self) -> bool:
        """Whether the raw CBCT was scored in every case."""
        return bool(self.cases) and all(CBCT in case.scores for case in self.cases)

    @property
    def images(self) -> list[str]:
        """The names of all that was scored, the raw CBCT first."""
        return [CBCT, *self.runs] if self.has_cbct else list(self.runs)

    @property
    def scanners(self) -> list[str]:
        """The names of the cases' scanners."""
        return sorted({case.scanner for case in self.cases})

    @property
    def simulated(self) -> bool:
        """Whether any of the cases is."""
        return any(case.simulated for case in self.cases)

    @property
    def scope(self) -> str:
        """In words, what was scored and where."""
        masks = "; ".join(dict.fromkeys(case.mask for case in self.cases))
        split = f" Split: {self.split}." if any(case.split for case in self.cases) else ""
        return f"Cases: {len(self.cases)}.{split} Mask: {masks or 'none'}."

    def values(self, image: str, metric: str, *, scanner: str | None = None) -> list[float]:
        """Each case's score, for all cases or one scanner's."""
        return [getattr(case.scores[image], metric) for case in self.cases if scanner in (None, case.scanner)]

    def summary(self, image: str | None = None, *, scanner: str | None = None) -> dict[str, Summary]:
        """Summarise each metric, for `image` or else the first run, over all cases or one scanner's."""
        return {metric: summarise(self.values(image or self.runs[0], metric, scanner=scanner)) for metric in METRICS}

    def tissue_summary(self, image: str | None = None) -> dict[str, dict[str, Summary]]:
        """Summarise each tissue's errors, over the cases that have the tissue."""
        cases = [case.tissues[image or self.runs[0]] for case in self.cases]
        return {
            tissue: {metric: summarise([getattr(errors, metric) for errors in found]) for metric in TISSUE_METRICS}
            for tissue in TISSUES_HU
            if (found := [tissues[tissue] for tissues in cases if tissue in tissues])
        }

    def compare(self, image: str, baseline: str, metric: str) -> PairedTest:
        """Test `image` less `baseline`, paired by patient."""
        pairs = zip(self.values(image, metric), self.values(baseline, metric), strict=True)
        return paired_test([first - second for first, second in pairs], [case.patient for case in self.cases])

    @cached_property
    def paired_tests(self) -> dict[tuple[str, str], dict[str, PairedTest]]:
        """Test each run against the raw CBCT, and the first against the others: by (image, baseline) and metric."""
        pairs = [(run, CBCT) for run in self.runs if self.has_cbct] + [(self.runs[0], run) for run in self.runs[1:]]
        return {pair: {metric: self.compare(*pair, metric) for metric in METRICS} for pair in pairs}
