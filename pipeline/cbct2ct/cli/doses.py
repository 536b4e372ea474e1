"""The commands that compare doses."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import cbct2ct
from cbct2ct.cli import options
from cbct2ct.cli.console import end_with, print_checks, print_json, print_table


def gamma(
    reference: Annotated[Path, Argument(help="The dose whose points are judged: RTDOSE, NIfTI or MHA.")],
    evaluated: Annotated[Path, Argument(help="The dose that is searched, on any grid.")],
    criteria: options.Criteria = None,
    local: options.Local = False,
    cutoff: options.Cutoff = 10.0,
    normalise_gy: Annotated[float | None, Option(help="The dose of 100%. Default: the reference's maximum.")] = None,
    transform: options.FrameLink = None,
    map_file: Annotated[Path | None, Option("--map", help="Write the gamma map to this NIfTI or MHA file.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an earlier map.")] = False,
    as_json: options.Json = False,
) -> None:
    """Compare two doses by the gamma index, in 2D or 3D."""
    given: dict[str, Any] = {"local": local, "cutoff_percent": cutoff, "normalisation_gy": normalise_gy}
    given |= {"transform": transform, "map_file": map_file, "overwrite": overwrite}
    results = cbct2ct.gamma(reference, evaluated, criteria=criteria or (), **given)
    records, normalisation_gy = [result.record() for result in results], round(results[0].normalisation_gy, 6)
    print_checks(results)
    if as_json:
        about = {"reference": str(reference), "local": local, "cutoff_percent": cutoff}
        print_json(records[0] | about | {"normalisation_gy": normalisation_gy, "results": records} | results.findings())
        return
    kind = "Local" if local else "Global"
    typer.echo(f"Reference: {reference}")
    typer.echo(f"{kind} gamma, at its points with {cutoff:g}% of {normalisation_gy:.4g} Gy or more.")
    rows = [(g.criterion, f"{g.pass_percent:.2f}", g.points, g.outside_points, f"{g.mean_gamma:.3f}") for g in results]
    print_table(("Criterion", "Pass %", "Points", "Outside the other grid", "Mean gamma"), rows)


def dvh(
    dose: Annotated[Path, Argument(help="An RTDOSE, or a NIfTI or MHA file in Gy.")],
    structures: Annotated[Path, Argument(help="An RTSTRUCT, a mask, or a folder of either.")],
    metric: Annotated[list[str] | None, Option(help="A further figure, as D90, D2cc or V20Gy. Repeatable.")] = None,
    curves: Annotated[Path | None, Option(help="Write the cumulative curves to this CSV file.")] = None,
    transform: options.FrameLink = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace earlier curves.")] = False,
    as_json: options.Json = False,
) -> None:
    """Give each structure's volume and dose figures."""
    from cbct2ct.dose.analysis.dvh import USUAL_METRICS, metric_key, metric_label

    further = [one for word in metric or () for one in word.split(",")]
    keys = list(dict.fromkeys(map(metric_key, [*USUAL_METRICS, *further])))
    found = cbct2ct.dvh(dose, structures, transform=transform, curves_file=curves, overwrite=overwrite)
    print_checks(found)
    if as_json:
        print_json([{"name": name, **curve.figures(keys), **found.findings()} for name, curve in found])
    else:
        figures = [(name, curve.figures(keys).values()) for name, curve in found]
        cells = [[name, *("-" if value is None else f"{value:.2f}" for value in values)] for name, values in figures]
        print_table(("Structure", "cc", "In grid %", *map(metric_label, keys)), cells)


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

    given: dict[str, Any] = {"sct_rtstruct": sct_rtstruct, "transform": transform, "out": out, "local": local}
    given["criteria"] = criteria or ()
    result = cbct2ct.compare_dose(ct_dose, sct_dose, structures, cutoff_percent=cutoff, **given)
    if as_json:
        print_json(result.record())
    else:
        kind = "local" if local else "global"
        typer.echo(f"Gamma pass %: {kind}, cut-off {cutoff:g}%, against the planning CT's dose")
        print_table(*gamma_table(result.cases))
        typer.echo("\nDifference %: synthetic CT less planning CT")
        print_table(*difference_table(result.cases))
        for compared in (one for one in result.cases if one.unmatched):
            typer.echo(f"{compared.case}: in one structure set only: {', '.join(compared.unmatched)}")
    for compared in result.cases:
        print_checks(compared)
    end_with(result.failed, out)
