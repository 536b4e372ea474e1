"""Summaries of a cohort's scores, and paired tests."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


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

    error, student = overall.sd / math.sqrt(overall.count), stats.t(overall.count - 1)
    margin = float(student.ppf(0.975)) * error
    return PairedTest(
        overall.count,
        overall.mean,
        low=overall.mean - margin,
        high=overall.mean + margin,
        t_test_p=float(2 * student.sf(abs(overall.mean) / error)) if error else math.nan,
        wilcoxon_p=float(stats.wilcoxon(means).pvalue),
    )
