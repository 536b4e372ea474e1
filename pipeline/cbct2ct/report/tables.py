"""An evaluation's tables as text, for the terminal and the page alike."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from cbct2ct.metrics.conventions import METRICS, TISSUE_METRICS
from cbct2ct.metrics.results import CBCT, Evaluation, Summary

LABELS = dict(zip(METRICS, ("MAE (HU)", "RMSE (HU)", "Bias (HU)", "PSNR (dB)", "SSIM", "MS-SSIM"), strict=True))
_DECIMALS = dict(zip(METRICS, (1, 1, 1, 2, 4, 4), strict=True))
_BETTER_SIGN = {"mae_hu": -1, "rmse_hu": -1, "psnr_db": 1, "ssim": 1, "ms_ssim": 1}


class Table(NamedTuple):
    """In the order of `print_table`'s arguments."""

    header: list[str]
    rows: list[list[str]]
    title: str


def number(value: float, metric: str) -> str:
    return _text(value, f"z.{_DECIMALS[metric]}f")


def summary_tables(evaluation: Evaluation) -> list[Table]:
    """Those of the tables below that have something to say."""
    if not evaluation.cases:
        return []
    tables = [overall(evaluation), improvement(evaluation), by_scanner(evaluation), by_tissue(evaluation)]
    return [table for table in (*tables, paired_tests(evaluation)) if table.rows]


def overall(evaluation: Evaluation) -> Table:
    rows = [[image, *_cells(evaluation.summary(image))] for image in evaluation.images]
    count = len(evaluation.cases)
    cases = "One case" if count == 1 else f"Mean ± SD of {count} cases"
    return Table(["Image", *LABELS.values()], rows, _titled(cases, evaluation))


def improvement(evaluation: Evaluation) -> Table:
    rows = []
    for run in evaluation.runs if evaluation.has_cbct else ():
        before, after = evaluation.summary(CBCT), evaluation.summary(run)
        rows.append([run, *(_gain(before[name].mean, after[name].mean, sign) for name, sign in _BETTER_SIGN.items())])
    header = ["On the raw CBCT", *(LABELS[metric].split(" ")[0] for metric in _BETTER_SIGN)]
    return Table(header, rows, _titled("Improvement", evaluation))


def by_scanner(evaluation: Evaluation) -> Table:
    rows = []
    for scanner in evaluation.scanners if len(evaluation.scanners) > 1 else ():
        for image in evaluation.images:
            summary = evaluation.summary(image, scanner=scanner)
            rows.append([scanner, str(summary["mae_hu"].count), image, *_cells(summary)])
    return Table(["Scanner", "Cases", "Image", *LABELS.values()], rows, _titled("By scanner", evaluation))


def by_tissue(evaluation: Evaluation) -> Table:
    summaries = {image: evaluation.tissue_summary(image) for image in evaluation.images}
    rows = [
        [tissue.replace("_", " ").capitalize(), image, *_cells(summary[tissue])]
        for tissue in evaluation.tissue_summary()
        for image, summary in summaries.items()
    ]
    title = "By tissue, in the mask" + (" (simulated)" if evaluation.simulated else "")
    return Table(["Tissue", "Image", *(LABELS[metric] for metric in TISSUE_METRICS)], rows, title)


def paired_tests(evaluation: Evaluation) -> Table:
    rows = [
        [
            f"{image} - {baseline}",
            LABELS[metric],
            str(test.patients),
            number(test.difference, metric),
            f"{number(test.low, metric)} to {number(test.high, metric)}",
            _text(test.t_test_p, ".2g"),
            _text(test.wilcoxon_p, ".2g"),
        ]
        for (image, baseline), tests in evaluation.paired_tests.items()
        for metric, test in tests.items()
        if test.patients > 1
    ]
    header = ["Comparison", "Metric", "Patients", "Difference", "95% interval", "p, t-test", "p, Wilcoxon"]
    return Table(header, rows, _titled("Paired by patient; p is two-sided and unadjusted", evaluation))


def by_case(evaluation: Evaluation) -> Table:
    rows = [
        [
            case.case + (" (simulated)" if case.simulated else ""),
            case.split or "",
            case.scanner,
            image,
            *(number(getattr(case.scores[image], metric), metric) for metric in METRICS),
        ]
        for case in evaluation.cases
        for image in evaluation.images
    ]
    header = ["Case", "Split", "Scanner", "Image", *LABELS.values()]
    return Table(header, rows, _titled("Every case, worst first", evaluation))


def _titled(title: str, evaluation: Evaluation) -> str:
    return f"{title} ({evaluation.convention.name}{', simulated' if evaluation.simulated else ''})"


def _cells(summaries: Mapping[str, Summary]) -> list[str]:
    cases = summaries["mae_hu"].count
    return [
        number(summary.mean, metric)
        + ("" if math.isnan(summary.sd) else f" ± {number(summary.sd, metric)}")
        + (f" ({summary.count} of {cases} cases)" if 0 < summary.count < cases else "")
        for metric, summary in summaries.items()
    ]


def _gain(before: float, after: float, better_sign: int) -> str:
    return _text(better_sign * (after - before) / abs(before) if before else math.nan, "z.1%")


def _text(value: float, form: str) -> str:
    return "n/a" if math.isnan(value) else format(value, form)
