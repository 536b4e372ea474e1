"""The cervical paper's comparisons: train each variant, score all on the test cases, and fill in its tables."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cbct2ct.core.process import job, rank_and_world_size
from cbct2ct.errors import InputError
from cbct2ct.io.atomic import write_text
from cbct2ct.launch import as_text
from cbct2ct.metrics.conventions import convention_named
from cbct2ct.metrics.results import Evaluation
from cbct2ct.report.tables import FULL_MODEL, VARIANTS, one_scanner_label, paper_tables
from cbct2ct.store.datalist import read_datalist, read_test_cases
from cbct2ct.workflows.convert import convert_test_cases
from cbct2ct.workflows.evaluate import evaluate
from cbct2ct.workflows.train import train

TABLES_FILE = "tables.md"
# The compact preset shortens the coarse stages and mixes in other scanners, but here both are being compared.
_AS_IN_THE_PAPER = {"stage_epochs": [50, 30, 20], "simulated_share": 0.0}

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class VariantComparison:
    """The paper's tables in Markdown, and the evaluation behind them."""

    tables: str
    evaluation: Evaluation


@job("compare")
def compare(
    *,
    data: Path | str,
    out: Path | str,
    bundle: str | Path = "cervical_pelvis",
    preset: str = "paper",
    minutes: float | None = None,
    convention: str = "cervical_paper",
    overrides: Mapping[str, Any] | None = None,
) -> VariantComparison:
    """Train and score each variant, with one seed, the same settings and `minutes`. Finished runs are reused."""
    data, out = Path(data), Path(out)
    if rank_and_world_size()[1] > 1:
        raise InputError(
            "`compare` runs in one process. Under torchrun, train each variant into OUT/runs/<overlay> first."
        )
    convention_named(convention)
    read_test_cases(data)
    shared = _AS_IN_THE_PAPER | dict(overrides or {})
    if clash := shared.keys() & {"loss_weights", "stage_shrink", "scanners"}:
        raise InputError(f"{', '.join(sorted(clash))} is what the runs differ in, so it cannot be overridden.")
    plans: dict[str, tuple[str, list[str], dict[str, Any]]] = {FULL_MODEL: ("full", [], {})}
    plans |= {label: (overlay, [overlay], {}) for overlay, label in VARIANTS.items()}
    scanners = sorted({case["scanner"] for case in read_datalist(data).training})
    for number, scanner in enumerate(scanners if len(scanners) > 1 else [], start=1):
        plans[one_scanner_label(scanner)] = f"one_scanner_{number}", ["one_scanner"], {"scanners": as_text([scanner])}
    converted = {}
    for number, (label, (name, overlays, own)) in enumerate(plans.items(), start=1):
        logger.info("Run %d of %d: %s", number, len(plans), label)
        run = out / "runs" / name
        train(bundle, data=data, out=run, preset=preset, minutes=minutes, overlays=overlays, overrides=shared | own)
        converted[label] = convert_test_cases(run, data=data, out=out / "converted" / name)
    evaluation = evaluate(converted, data, convention=convention, out=out, title="The cervical paper's comparisons")
    if evaluation.failed:
        raise InputError(f"These test cases could not be scored: {evaluation.failed}. Prepare them again.")
    tables = paper_tables(evaluation)
    write_text(out / TABLES_FILE, tables)
    return VariantComparison(tables, evaluation)
