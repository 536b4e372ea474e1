from typing import Annotated

import typer

from cbct2ct.cli import options
from cbct2ct.cli.process import import_monai_lightly


def compare(
    context: typer.Context,
    data: options.Data,
    out: options.Out,
    preset: options.Preset = "paper",
    minutes: Annotated[float | None, typer.Option(help="The time for each run.")] = None,
    convention: Annotated[str, typer.Option(help="The metrics' convention.")] = "cervical_paper",
) -> None:
    """Train and score every variant that the cervical paper compares, and print its four tables.

    Any setting of the bundle can follow as `--name value`, and applies to all runs.
    """
    import_monai_lightly()
    from cbct2ct.workflows.compare import compare

    overrides = options.parse_overrides(context)
    typer.echo(
        compare(data=data, out=out, preset=preset, minutes=minutes, convention=convention, overrides=overrides).tables
    )
