"""`cbct2ct inspect`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cbct2ct.cli.console import messages, print_json, print_table

if TYPE_CHECKING:
    from cbct2ct.workflows.inspect import Inspection


def inspect(
    path: Annotated[Path, typer.Argument(help="A folder, zip, manifest or image.")],
    json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    series: Annotated[
        list[str] | None, typer.Option(help="ID, cbct=ID, ct=ID or resample=ID, from the table. Repeatable.")
    ] = None,
    manifest: Annotated[Path | None, typer.Option(help="Write the cases to this CSV file, to edit.")] = None,
    identify: Annotated[bool, typer.Option("--identify", help="Show patient IDs and series descriptions.")] = False,
) -> None:
    """List what a folder, zip or manifest holds, the cases that it gives, and their problems."""
    from cbct2ct.workflows import inspect as workflow

    found = workflow.inspect(path, series=series or (), manifest=manifest, identify=identify)
    if json:
        print_json(asdict(found))
    else:
        _print(found, path.absolute())
    if manifest:
        messages.print(f"Wrote {manifest}")


def _print(found: "Inspection", source: Path) -> None:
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
            "State": "problem" if pair.problem else "ready" if pair.ct else "CBCT alone",
        }
        for pair in found.cases
    ]
    for title, rows in (("Scans", scans), ("Cases", cases)):
        if columns := [name for name in (rows[0] if rows else ()) if any(row[name] is not None for row in rows)]:
            print_table(columns, (["" if row[name] is None else row[name] for name in columns] for row in rows), title)
            typer.echo()
    unreadable = [one.problem for one in found.series if one.problem]
    known = tuple(unreadable)
    problems = unreadable + [
        f"{pair.case}: {pair.problem}" for pair in found.cases if pair.problem and not pair.problem.endswith(known)
    ]
    for label, lines in (("Problem", problems), ("Note", found.notes)):
        for line in lines:
            typer.echo(f"{label}: {line}")
    counts = f"{len(found.series)} series or image(s), {len(found.cases)} case(s), {len(problems)} problem(s)"
    typer.echo(counts + (f"; {found.other_files} other file(s) ignored." if found.other_files else "."))
