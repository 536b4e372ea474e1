from pathlib import Path
from typing import Annotated

import typer

from cbct2ct.cli import options
from cbct2ct.cli.console import messages, print_json
from cbct2ct.cli.process import import_monai_lightly


def demo(
    out: Annotated[Path | None, typer.Option(help="A new folder; by default cbct2ct-demo.")] = None,
    patients: Annotated[int, typer.Option(help="How many patients to generate.")] = 10,
    minutes: Annotated[float, typer.Option(help="How long to train.")] = 2.0,
    as_json: options.Json = False,
) -> None:
    """Run the whole job on generated patients, and print where the reports are."""
    import_monai_lightly()
    from cbct2ct.workflows.demo import demo

    result = demo(out=out, patients=patients, minutes=minutes)
    messages.print(
        f"MAE of the unseen simulated patients: {result.cbct_mae_hu:.1f} HU before, {result.mae_hu:.1f} HU after."
    )
    if as_json:
        print_json(
            {
                "guided_report": str(result.guided_report),
                "report": str(result.report),
                "cbct_mae_hu": result.cbct_mae_hu,
                "mae_hu": result.mae_hu,
            }
        )
    else:
        typer.echo(result.report)
