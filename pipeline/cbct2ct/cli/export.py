from pathlib import Path
from typing import Annotated

import typer

from cbct2ct.cli import options
from cbct2ct.cli.console import print_json
from cbct2ct.cli.process import import_monai_lightly


def export(
    run: Annotated[Path, typer.Argument(help="The folder that `train` wrote.")],
    out: options.Out,
    name: Annotated[str | None, typer.Option(help="The published name; by default the bundle's.")] = None,
    data: Annotated[Path | None, typer.Option(help="Prepared data, whose test cases are scored for the card.")] = None,
    authors: Annotated[str | None, typer.Option(help="Who trained it, for the metadata and the card.")] = None,
    url: Annotated[str | None, typer.Option(help="Where files over 25 MB will be hosted.")] = None,
    as_json: options.Json = False,
) -> None:
    """Write a run as a folder and a zip for the MONAI zoo or Hugging Face, without any patient data."""
    import_monai_lightly()
    from cbct2ct.workflows.export import export

    result = export(run, out=out, name=name, data=data, authors=authors, url=url)
    if as_json:
        print_json({"folder": str(result.folder), "zip": str(result.archive), "metrics": result.metrics})
    else:
        typer.echo(f"{result.folder}\n{result.archive}")
