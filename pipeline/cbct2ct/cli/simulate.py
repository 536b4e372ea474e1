from pathlib import Path
from typing import Annotated

import typer

from cbct2ct.cli import options
from cbct2ct.cli.console import print_json


def simulate(
    out: options.Out,
    source: Annotated[Path | None, typer.Argument(metavar="[CT]", help="A CT, or a folder of CTs.")] = None,
    phantom: Annotated[str | None, typer.Option(help="Generate patients instead: pelvis or head.")] = None,
    patients: Annotated[int, typer.Option(help="How many patients to generate.")] = 10,
    pairs: Annotated[int, typer.Option(help="Pairs from each CT.")] = 2,
    scanner: Annotated[list[str] | None, typer.Option(help="any, mild or harsh. Repeat it for a mixed cohort.")] = None,
    length_mm: Annotated[float, typer.Option(help="The length of each scan.")] = 150.0,
    seed: int = 0,
    as_json: options.Json = False,
) -> None:
    """Make training pairs from CTs alone, with a randomised model of a CBCT scanner."""
    from cbct2ct.workflows.simulate import simulate

    result = simulate(
        source,
        out=out,
        phantom=phantom,
        patients=patients,
        pairs=pairs,
        scanners=scanner or ["any"],
        length_mm=length_mm,
        seed=seed,
    )
    if as_json:
        print_json({"manifest": str(result.manifest), "cases": result.cases, "failed": result.failed})
    else:
        typer.echo(result.manifest)
    result.raise_failures()
