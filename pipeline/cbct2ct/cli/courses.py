"""The commands that follow a course of treatment: from an export, and as a node."""

import signal
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import cbct2ct
from cbct2ct.cli import options
from cbct2ct.cli.console import change_rows, messages, print_checks, print_goals, print_json, print_table
from cbct2ct.core.process import is_first_rank


def course(
    context: typer.Context,
    source: Annotated[Path, Argument(metavar="EXPORT", help="A DICOM export: a folder, a zip or a manifest.")],
    out: options.Out,
    site: options.SiteFile = None,
    goals: options.Goals = None,
    every_weekday: options.EveryWeekday = False,
    bundle: options.Bundles = None,
    mask: options.Mask = None,
    deform_targets: options.DeformTargets = False,
    series: options.Series = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Add up each patient's fractions, project the dose to the end, and advise whether to replan."""
    found = cbct2ct.course(**options.job_arguments(context))
    if as_json and is_first_rank():
        print_json([one.record.content() | {"folder": str(one.folder or "")} for one in found])
    for one in found:
        if not as_json:
            _print_course(one.record)
        print_checks(one)
        if one.folder:
            messages.print(f"Report: {one.folder / 'course.html'}")
    raise typer.Exit(1 if any(one.verdict == "fail" for one in found) else 0)


def _print_course(record: Any) -> None:
    count = f", {len(record.fractions)} of {record.fractions_planned} fractions" * bool(record.fractions)
    typer.echo(f"\n{record.course}{count}: {record.advice}")
    if record.fractions:
        days = [(one.number, one.date or "", one.image_verdict, one.plan_verdict) for one in record.fractions]
        print_table(("Fraction", "Date", "Image", "Plan"), days)
        print_table(
            ("Structure", "Figure", "Planned Gy", "Delivered Gy", "Projected Gy", "Change %", ""),
            change_rows(record.structures, "planned", "delivered", "projected"),
        )
        print_goals(record.goals, "planned", "today", "projected")


def serve(
    context: typer.Context,
    out: options.Out,
    port: Annotated[int | None, Option(help="The port to listen on. Default: the site file's, or 11112.")] = None,
    site: Annotated[Path | None, Option(help="The site file, which also names callers and destinations.")] = None,
    watch: Annotated[Path | None, Option(help="Also take the DICOM files that appear in this folder.")] = None,
    goals: options.Goals = None,
    every_weekday: options.EveryWeekday = False,
    bundle: options.Bundles = None,
    mask: options.Mask = None,
    deform_targets: options.DeformTargets = False,
) -> None:
    """Be a DICOM node: receive scans and plans, run `course` on them, send the results back, and keep a worklist.

    It listens on 127.0.0.1 as CBCT2CT, and sends nowhere, unless the site file says otherwise. Ctrl-C ends it.
    """
    given: dict[str, Any] = options.job_arguments(context) | {"port": port}  # It may be 0.
    earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with suppress(KeyboardInterrupt), cbct2ct.serve(**given) as node:
            node.wait()
    finally:
        signal.signal(signal.SIGTERM, earlier)
