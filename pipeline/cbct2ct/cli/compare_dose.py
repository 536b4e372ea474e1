"""`cbct2ct compare-dose`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from cbct2ct.cli import options
from cbct2ct.cli.console import messages, print_json, print_table
from cbct2ct.errors import InputError


def compare_dose(
    ct_dose: Annotated[Path, Argument(help="The dose on the planning CT; or, alone, a cohort's manifest.")],
    sct_dose: Annotated[Path | None, Argument(help="The same plan's dose on the synthetic CT.")] = None,
    structures: Annotated[Path | None, Argument(help="The planning RTSTRUCT, or a folder of masks.")] = None,
    sct_rtstruct: Annotated[Path | None, Option(help="The synthetic CT's own structures, if they differ.")] = None,
    transform: options.FrameLink = None,
    criteria: options.Criteria = None,
    local: options.Local = False,
    cutoff: options.Cutoff = 10.0,
    out: Annotated[Path | None, Option(help="A new folder for the HTML report, CSV and JSON.")] = None,
    as_json: options.Json = False,
) -> None:
    """Compare a planning system's doses on the planning CT and on the synthetic CT, for a patient or a cohort."""
    from cbct2ct.report.dose_comparison import difference_table, gamma_table
    from cbct2ct.workflows import compare_dose as workflow

    if sct_dose and structures:
        cases = [workflow.DoseFiles("patient", ct_dose, sct_dose, structures, sct_rtstruct, transform)]
    elif sct_dose or sct_rtstruct or transform or ct_dose.suffix.lower() not in (".csv", ".tsv", ".txt"):
        raise InputError("Give two doses and their structures, or a CSV manifest alone that names each case's files.")
    else:
        cases = workflow.manifest_files(ct_dose)
    result = workflow.compare_dose(cases, out=out, criteria=criteria or (), local=local, cutoff_percent=cutoff)
    if as_json:
        print_json(result.record())
    else:
        typer.echo(
            f"Gamma pass %: {'local' if local else 'global'}, cut-off {cutoff:g}%, against the planning CT's dose"
        )
        print_table(*gamma_table(result.cases))
        typer.echo("\nDifference %: synthetic CT less planning CT")
        print_table(*difference_table(result.cases))
    for case, problem in result.failed.items():
        messages.print(f"Failed, and in none of the figures: {case}. {problem}")
    if out:
        messages.print(f"Report: {out / workflow.REPORT_FILE}")
    raise typer.Exit(1 if result.failed else 0)
