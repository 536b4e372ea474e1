"""The command that commissions cbct2ct for a clinic."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import cbct2ct
from cbct2ct.cli import options
from cbct2ct.cli.console import messages, print_checks, print_json, print_table
from cbct2ct.errors import InputError


def commission(
    manifest: Annotated[Path, Argument(help="A CSV file with each patient's scans and planning-system doses.")],
    out: options.Out,
    site: Annotated[Path | None, Option(help="The site file, which may also set the tolerances.")] = None,
    tolerance: Annotated[list[str] | None, Option(help="As soft_tissue_hu=15 or gamma=3/2. Repeatable.")] = None,
    earlier: Annotated[Path | None, Option(help="An earlier commissioning's folder, to test constancy.")] = None,
    bundle: options.Bundles = None,
    mask: options.Mask = None,
    as_json: options.Json = False,
) -> None:
    """Test the conversion on your own scans and planning-system doses, and write a report to sign.

    The first run makes the synthetic CTs, and says which doses are missing. Calculate those, and run it again.
    """
    pairs = [word.split("=", 1) for word in tolerance or ()]
    if any(len(pair) != 2 for pair in pairs) or len(tolerances := dict(pairs)) != len(pairs):
        raise InputError("Give each --tolerance once, with its name and value, as in soft_tissue_hu=15.")
    given: dict[str, Any] = {"site": site, "earlier": earlier, "bundle": bundle, "mask": mask, "tolerances": tolerances}
    found = cbct2ct.commission(manifest, out=out, **{name: one for name, one in given.items() if one})
    print_checks(found)
    if as_json:
        print_json(found.record)
    else:
        print_table(("Test", "Verdict"), found.record.verdicts().items())
        typer.echo(f"Commissioning: {found.verdict}")
    messages.print(f"Report: {found.report}")
    raise typer.Exit(1 if found.verdict == "fail" else 0)
