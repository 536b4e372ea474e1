"""`cbct2ct convert`, and `cbct2ct dose`, which is the same job with one more step."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from cbct2ct.cli import options
from cbct2ct.cli.console import messages, print_outcomes, print_table, prints_results
from cbct2ct.cli.process import import_monai_lightly
from cbct2ct.errors import InputError

Source = Annotated[Path, Argument(metavar="INPUT", help="A CBCT, a folder, a zip or a manifest.")]
Bundles = Annotated[
    list[str] | None, Option(help="A trained bundle. Repeat it to average several. Default: ct_guided.")
]
CT = Annotated[Path | None, Option(help="The planning CT, if it does not lie with the CBCT.")]
Structures = Annotated[Path | None, Option(help="The planning structure set, if it does not lie with the CT.")]
DeformTargets = Annotated[bool, Option("--deform-targets", help="Deform the targets too, as the organs are.")]
Frame = Annotated[str | None, Option(help="Write in the frame of the cbct (default) or of the ct.")]
Insist = Annotated[bool, Option("--insist", help="Write DICOM even if the verdict is fail.")]
SiteFile = Annotated[Path | None, Option(help="A file with the scanner identity for DICOM, and the limits on dose.")]


def convert(
    context: typer.Context,
    source: Source,
    out: options.Out,
    bundle: Bundles = None,
    ct: CT = None,
    rtstruct: Structures = None,
    deform_targets: DeformTargets = False,
    frame: Frame = None,
    mask: options.Mask = None,
    insist: Insist = False,
    site: SiteFile = None,
    series: options.Series = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Turn CBCTs into synthetic CTs, each with a report and a verdict. A rerun skips the cases that are finished.

    Any setting of the bundle can follow as `--name value`, such as `--device cpu`.
    """
    _run(context, **context.params)


def dose(
    context: typer.Context,
    source: Source,
    out: options.Out,
    bundle: Bundles = None,
    ct: CT = None,
    rtplan: Annotated[
        Path | None, Option(help="The plan, if it does not lie with the CT or is one of several.")
    ] = None,
    rtdose: Annotated[Path | None, Option(help="The planned dose, if it does not lie with the CT.")] = None,
    rtstruct: Structures = None,
    isocentre: Annotated[str | None, Option(help="X,Y,Z in the CBCT's mm, or fit. Default: from the DICOM.")] = None,
    deform_targets: DeformTargets = False,
    frame: Frame = None,
    mask: options.Mask = None,
    insist: Insist = False,
    site: SiteFile = None,
    series: options.Series = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Convert CBCTs, and estimate whether each day's dose still fits its photon plan."""
    place: Any = isocentre and isocentre.lower()
    if place and place != "fit":
        try:
            place = [float(mm) for mm in place.strip("[]()").split(",")]
        except ValueError:
            raise InputError(f"The isocentre must be X,Y,Z in mm, or fit; not {isocentre!r}.") from None
    _run(context, **context.params | {"isocentre": place, "dose": True})


def _run(context: typer.Context, *, as_json: bool, **given: Any) -> None:
    from cbct2ct.io.outcomes import raise_failures
    from cbct2ct.workflows.head_start import before_converting

    given = {name: one for name, one in given.items() if one} | {"overrides": options.parse_overrides(context)}
    with before_converting(**given):
        import_monai_lightly(trains=False)
        from cbct2ct.workflows.convert import convert

        outcomes = convert(**given)
    rows = [outcome.row() | {"folder": "" if outcome.error else str(outcome.folder)} for outcome in outcomes]
    estimates = [outcome.record.get("dose") for outcome in outcomes]
    if as_json:
        rows = [row | ({"dose": estimate} if estimate else {}) for row, estimate in zip(rows, estimates, strict=True)]
    print_outcomes(rows, as_json)
    for outcome, estimate in zip(outcomes, estimates, strict=True):
        if estimate and not as_json and prints_results():
            line = next(check["message"] for check in outcome.record["checks"] if check["name"] == "replanning")
            typer.echo(f"\n{outcome.case}: {line}")
            print_table(("Structure", "Figure", "Planned Gy", "Estimated Gy", "Change %", ""), _changes(estimate))
            typer.echo("A target's change is a share of its planned dose; an organ's, of the plan's highest dose.")
    if (reports := [outcome.folder / "report.html" for outcome in outcomes if not outcome.error]) and prints_results():
        messages.print(f"Report: {reports[0]}" + (", and one in each other case's folder" if reports[1:] else ""))
    raise_failures(outcomes)


def _changes(estimate: dict[str, Any]) -> list[list[str]]:
    return [
        [
            one["name"],
            key.removesuffix("_gy").capitalize(),
            *(f"{one[day][key]:.2f}" for day in ("planned", "today")),
            f"{percent:+.1f}",
            "past its limit" * (key in one["over_limit"]),
        ]
        for one in estimate["structures"]
        for key, percent in one["change_percent"].items()
    ]
