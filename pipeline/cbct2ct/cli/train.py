from typing import Annotated

import typer

from cbct2ct.cli import options
from cbct2ct.cli.console import messages, print_json, prints_results
from cbct2ct.cli.process import import_monai_lightly


def train(
    context: typer.Context,
    bundle: options.BundleName,
    data: options.Data,
    out: options.Out,
    preset: options.Preset = "paper",
    minutes: Annotated[float | None, typer.Option(help="Fit the whole schedule into this time.")] = None,
    overlays: options.Overlays = None,
    as_json: options.Json = False,
) -> None:
    """Train a bundle on prepared data. The same command resumes a run that was stopped.

    Any setting of the bundle can follow as `--name value`, such as `--learning_rate 0.0005`.
    """
    import_monai_lightly()
    from cbct2ct.workflows.train import train

    overrides = options.parse_overrides(context)
    record = train(
        bundle, data=data, out=out, preset=preset, minutes=minutes, overlays=overlays or (), overrides=overrides
    )
    if not prints_results():
        return
    messages.print(f"To use the run: cbct2ct convert SCANS --bundle {out} --out DIR")
    if as_json:
        print_json(record)
    else:
        typer.echo(out)
