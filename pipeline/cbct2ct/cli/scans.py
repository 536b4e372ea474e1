"""The commands that work on scans."""

from operator import itemgetter
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import cbct2ct
from cbct2ct.cli import options
from cbct2ct.cli.console import (
    change_rows,
    messages,
    print_checks,
    print_goals,
    print_json,
    print_outcomes,
    print_table,
)
from cbct2ct.core.process import is_first_rank
from cbct2ct.errors import InputError

Source = Annotated[Path, Argument(metavar="INPUT", help="A CBCT, a folder, a zip or a manifest.")]
CT = Annotated[Path | None, Option(help="The planning CT, if it does not lie with the CBCT.")]
Structures = Annotated[Path | None, Option(help="The planning structure set, if it does not lie with the CT.")]
Reg = Annotated[Path | None, Option(help="The treatment's DICOM registration, if it lies apart or is one of several.")]
Frame = Annotated[str | None, Option(help="Write in the frame of the cbct (default) or of the ct.")]
Insist = Annotated[bool, Option("--insist", help="Write DICOM even if the image fails.")]
_MASK_METHODS = "threshold, totalsegmentator, totalsegmentator:body_mr, external, auto, or a mask or RTSTRUCT file."


def convert(
    context: typer.Context,
    source: Source,
    out: options.Out,
    bundle: options.Bundles = None,
    ct: CT = None,
    rtstruct: Structures = None,
    reg: Reg = None,
    deform_targets: options.DeformTargets = False,
    frame: Frame = None,
    mask: options.Mask = None,
    insist: Insist = False,
    site: options.SiteFile = None,
    series: options.Series = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Turn CBCTs into synthetic CTs, each with a report and a verdict. A rerun skips the cases that are finished.

    Any setting of the bundle can follow as `--name value`, such as `--device cpu`.
    """
    _run(context)


def dose(
    context: typer.Context,
    source: Source,
    out: options.Out,
    bundle: options.Bundles = None,
    ct: CT = None,
    rtplan: Annotated[Path | None, Option(help="The plan, if it lies apart from the CT or is one of several.")] = None,
    rtdose: Annotated[Path | None, Option(help="The planned dose, if it does not lie with the CT.")] = None,
    rtstruct: Structures = None,
    reg: Reg = None,
    isocentre: Annotated[str | None, Option(help="X,Y,Z in the CBCT's mm, or fit. Default: from the DICOM.")] = None,
    deform_targets: options.DeformTargets = False,
    frame: Frame = None,
    mask: options.Mask = None,
    insist: Insist = False,
    site: options.SiteFile = None,
    goals: options.Goals = None,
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
    _run(context, isocentre=place, dose=True)


def _run(context: typer.Context, **instead: Any) -> None:
    from cbct2ct.report.pages import shift_text
    from cbct2ct.store.results import VERDICT_COLUMNS, fitted_targets, raise_failures

    given, as_json = options.job_arguments(context, **instead), context.params["as_json"]
    outcomes = cbct2ct.convert(**given)
    rows = [outcome.row() | {"folder": "" if outcome.error else str(outcome.folder)} for outcome in outcomes]
    estimates = [outcome.record.get("dose") for outcome in outcomes]
    if as_json:
        rows = [row | ({"dose": estimate} if estimate else {}) for row, estimate in zip(rows, estimates, strict=True)]
    else:  # For people, the two verdicts stand in the place of their worse one.
        hidden = ("verdict",) if given.get("dose") else VERDICT_COLUMNS
        rows = [{key: cell for key, cell in row.items() if key not in hidden} for row in rows]
    print_outcomes(rows, as_json)
    for outcome, estimate in zip(outcomes, estimates, strict=True):
        if estimate and not as_json and is_first_rank():
            line = next(check.message for check in outcome.checks if check.name == "replanning")
            plans = "; ".join(map(str, outcome.record.used.get("plan", ())))
            typer.echo(f"\n{outcome.case}: {line}" + f"\nPlan: {plans}" * bool(plans))
            print_table(
                ("Structure", "Figure", "Planned Gy", "Estimated Gy", "Change %", ""),
                change_rows(estimate["structures"], "planned", "today"),
            )
            typer.echo("A target's change is a share of its planned dose; an organ's, of the plan's highest dose.")
            print_goals(estimate["goals"], "planned", "today")
            for one in fitted_targets(estimate):
                bones, treated = (shift_text(one[key]) for key in ("from_bones_mm", "from_treated_mm"))
                typer.echo(f"{one['name']} lies {bones} from the bones, and {treated} from the treated position.")
    if (reports := [outcome.folder / "report.html" for outcome in outcomes if not outcome.error]) and is_first_rank():
        messages.print(f"Report: {reports[0]}" + (", and one in each other case's folder" if reports[1:] else ""))
    raise_failures(outcomes)


def inspect(
    path: Annotated[Path, Argument(help="A folder, zip, manifest or image.")],
    json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    series: options.Series = None,
    manifest: Annotated[Path | None, Option(help="Write the cases to this CSV file, to edit.")] = None,
    identify: Annotated[bool, Option("--identify", help="Show patient IDs and series descriptions.")] = False,
) -> None:
    """List what a folder, zip or manifest holds, the cases that it gives, and their problems."""
    found = cbct2ct.inspect(path, series=series or (), manifest=manifest, identify=identify)
    if json:
        print_json(found)
    else:
        _print(found, path.absolute())
    if manifest:
        messages.print(f"Wrote {manifest}")


def _state(pair: Any) -> str:
    states = {"problem": pair.problem, "CBCT alone": not pair.ct, "convert only": pair.dose_problem, "ready": True}
    return next(state for state, applies in states.items() if applies)


def _print(found: Any, source: Path) -> None:
    root = source if source.is_dir() else source.parent

    def short(text: str | None) -> str | None:
        return str(Path(text).relative_to(root)) if text and Path(text).is_relative_to(root) else text

    scans = [
        {
            "Series": one.id,
            "Patient": one.patient_id or one.patient,
            "Kind": one.kind,
            "Scanner": one.scanner,
            "Date": one.date,
            "Position": one.position,
            "Grid": one.size and "x".join(map(str, one.size)),
            "Voxel mm": one.spacing_mm and "x".join(f"{side:.3g}" for side in one.spacing_mm),
            "Usable mm": None if one.usable_length_mm is None else f"{one.usable_length_mm:.0f}",
            "Files": one.files,
            "Description": one.description,
            "Path": short(one.path),
        }
        for one in found.series
    ]
    cases = [
        {
            "Case": pair.case,
            "CBCT": short(pair.cbct),
            "Planning CT": short(pair.ct) or "none",
            "Days after CT": pair.days_between,
            "Link": pair.link,
            "Split": pair.split,
            "State": _state(pair),
        }
        for pair in found.cases
    ]
    inputs = [
        {"Case": pair.case, "Input": role, "Chosen": ", ".join(str(short(file)) for file in files), "Why": why}
        for pair in found.cases
        for role, files, why in map(itemgetter("role", "files", "why"), pair.inputs)
    ]
    for title, rows in (("Scans", scans), ("Cases", cases), ("Inputs", inputs)):
        if columns := [name for name in (rows[0] if rows else ()) if any(row[name] is not None for row in rows)]:
            print_table(columns, (["" if row[name] is None else row[name] for name in columns] for row in rows), title)
            typer.echo()
    unreadable = [one.problem for one in found.series if one.problem]
    refused = [pair for pair in found.cases if pair.problem and not pair.problem.endswith(tuple(unreadable))]
    problems = unreadable + [f"{pair.case}: {pair.problem}" for pair in refused]
    for label, lines in (("Problem", problems), ("Note", found.notes)):
        for line in lines:
            typer.echo(f"{label}: {line}")
    counts = f"{len(found.series)} series or image(s), {len(found.cases)} case(s), {len(problems)} problem(s)"
    typer.echo(counts + (f"; {found.other_files} other file(s) ignored." if found.other_files else "."))


def register(
    cbct: Annotated[Path, Argument(help="The CBCT: a NIfTI, MHA or NRRD file, or a DICOM folder.")],
    ct: Annotated[Path, Argument(help="The same patient's planning CT.")],
    out: Annotated[Path, Option(help="A folder for transform.h5 and ct_on_cbct.nii.gz.")],
    rigid: Annotated[bool, Option("--rigid", help="Only turn and shift the CT.")] = False,
    series: options.Series = None,
    device: Annotated[str | None, Option(help="cpu or cuda. Default: a GPU if there is one.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace earlier results in the folder.")] = False,
    as_json: options.Json = False,
) -> None:
    """Align a planning CT to a CBCT: rigidly on the bones, and then deformably."""
    from cbct2ct.workflows.register import IMAGE_FILE, TRANSFORM_FILE

    alignment = cbct2ct.register(cbct, ct, out, rigid=rigid, series=series or (), device=device, overwrite=overwrite)
    result = {"verdict": alignment.verdict, **alignment.facts}
    result |= {"transform": str(out / TRANSFORM_FILE), "ct_on_cbct": str(out / IMAGE_FILE)}
    if as_json:
        print_json(result | alignment.findings())
    else:
        print_table(("Registration", ""), result.items())
    print_checks(alignment)
    if alignment.verdict == "fail":
        messages.print("Error: The verdict is fail. The files are for inspection only.")
        raise typer.Exit(1)


def mask(
    image: Annotated[Path, Argument(help="A CT or CBCT: a NIfTI, MHA or NRRD file, or a DICOM folder.")],
    out: Annotated[Path, Option(help="The mask's file: .nii.gz, .nii, .mha or .nrrd.")],
    method: Annotated[str, Option("--mask", metavar="METHOD_OR_FILE", help=_MASK_METHODS)] = "threshold",
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the file if it exists.")] = False,
) -> None:
    """Outline the body, without the couch, on the image's own grid."""
    outline = cbct2ct.mask(image, out, method=method, overwrite=overwrite)
    messages.print(f"Body mask: {outline.source}.")
    print_checks(outline)
    typer.echo(out)
