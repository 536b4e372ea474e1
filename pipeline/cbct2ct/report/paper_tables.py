"""The cervical paper's four tables, from an evaluation of its variants."""

import math
import re
from collections.abc import Sequence

from cbct2ct.metrics.results import CBCT, Evaluation
from cbct2ct.report.tables import LABELS, Table, number

FULL_MODEL = "Full model"
# By the name of the overlay that makes each.
VARIANTS = {
    "rcnn": "Residual encoder-decoder",
    "loss_mae": "Weighted MAE only",
    "loss_mae_gradient": "Weighted MAE with gradient difference",
    "loss_mae_ms_ssim": "Weighted MAE with MS-SSIM",
    "single_stage": "Single-stage training",
}
_METRICS = ("mae_hu", "ssim", "psnr_db")
_HEADER = [LABELS[metric] for metric in _METRICS]


def one_scanner_label(scanner: str) -> str:
    return f"Trained on {scanner} only"


def paper_tables(evaluation: Evaluation) -> str:
    """Markdown."""
    rcnn, *losses, single_stage = VARIANTS.values()
    tables = [
        _against_full_model(evaluation, "Table 1. Networks", [CBCT, rcnn]),
        _against_full_model(evaluation, "Table 2. Losses", losses),
        _against_full_model(evaluation, "Table 3. Training strategy", [single_stage]),
        _by_scanner(evaluation),
    ]
    kind = "simulated test cases" if evaluation.simulated else "test cases"
    introduction = (
        f"Mean ± SD of {len(evaluation.cases)} {kind}, in the `{evaluation.convention.name}` convention. "
        "p is from a paired t-test of the MAE against the full model's, by patient."
    )
    return "\n\n".join([introduction, *map(_markdown, tables)]) + "\n"


def _cells(evaluation: Evaluation, image: str, scanner: str | None = None) -> list[str]:
    summaries = evaluation.summary(image, scanner=scanner)
    return [f"{number(summaries[name].mean, name)} ± {number(summaries[name].sd, name)}" for name in _METRICS]


def _against_full_model(evaluation: Evaluation, title: str, images: Sequence[str]) -> Table:
    rows = []
    for image in images:
        p = evaluation.compare(image, FULL_MODEL, "mae_hu").t_test_p
        rows.append([image, *_cells(evaluation, image), "n/a" if math.isnan(p) else f"{p:.2g}"])
    return Table(["Image", *_HEADER, "p"], [*rows, [FULL_MODEL, *_cells(evaluation, FULL_MODEL), ""]], title)


def _by_scanner(evaluation: Evaluation) -> Table:
    one_scanner = [run for run in evaluation.runs if run != FULL_MODEL and run not in VARIANTS.values()]
    rows = [
        [scanner, image, *_cells(evaluation, image, scanner)]
        for scanner in evaluation.scanners
        for image in (CBCT, *one_scanner, FULL_MODEL)
    ]
    title = "Table 4. One scanner against all" + ("" if one_scanner else " (this cohort has only one)")
    return Table(["Tested on", "Image", *_HEADER], rows, title)


def _markdown(table: Table) -> str:
    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(re.sub(r"([\\|<>\[\]*`])", r"\\\1", cell) for cell in cells) + " |"

    return "\n".join(
        [f"**{table.title}**", "", line(table.header), "|---" * len(table.header) + "|", *map(line, table.rows)]
    )
