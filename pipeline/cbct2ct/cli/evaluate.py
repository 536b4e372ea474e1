"""`cbct2ct evaluate`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from cbct2ct.cli.console import messages, print_json, print_table


def evaluate(
    sct: Annotated[Path, Argument(help="A synthetic CT, or an output folder of `convert`.")],
    ct: Annotated[
        Path, Argument(help="The CT on the same grid; for a cohort a `prepare` folder, a manifest or case folders.")
    ],
    mask: Annotated[Path | None, Option(help="Score one case where this is above 0. Default: the CT's body.")] = None,
    convention: Annotated[str, Option(help="synthrad2025, synthrad2023 or cervical_paper.")] = "synthrad2025",
    cbct: Annotated[Path | None, Option(help="One case's raw CBCT. Default: the file that was converted.")] = None,
    against: Annotated[list[Path] | None, Option(help="Another run to compare with. Repeat it for more.")] = None,
    split: Annotated[str | None, Option(help="test, val, train or all. Default: test, if there are splits.")] = None,
    out: Annotated[Path | None, Option(help="A folder for the HTML report, CSV and JSON.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON in place of tables.")] = False,
) -> None:
    """Score synthetic CTs against CTs, for one case or a cohort."""
    from cbct2ct.report.records import json_content
    from cbct2ct.report.tables import summary_tables
    from cbct2ct.workflows import evaluate as workflow

    runs = [sct, *(against or [])]
    evaluation = workflow.evaluate(runs, ct, mask=mask, cbct=cbct, convention=convention, split=split, out=out)
    if as_json:
        print_json(json_content(evaluation))
    else:
        typer.echo(evaluation.scope + "\n")
        for table in summary_tables(evaluation):
            print_table(*table)
            typer.echo()
    for note in evaluation.notes:
        messages.print(f"Note: {note}")
    for reason in dict.fromkeys(evaluation.skipped.values()):
        cases = [case for case, why in evaluation.skipped.items() if why == reason]
        messages.print(f"Not scored, as {reason}: {', '.join(cases)}")
    for case, problem in evaluation.failed.items():
        messages.print(f"Failed, and in none of the figures: {case}. {problem}")
    if out:
        messages.print(f"Report: {out / workflow.REPORT_FILE}")
    raise typer.Exit(1 if evaluation.failed else 0)
