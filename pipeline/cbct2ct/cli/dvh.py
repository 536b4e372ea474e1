"""`cbct2ct dvh`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from cbct2ct.cli import options
from cbct2ct.cli.console import print_json, print_table


def dvh(
    dose: Annotated[Path, Argument(help="An RTDOSE, or a NIfTI or MHA file in Gy.")],
    structures: Annotated[Path, Argument(help="An RTSTRUCT, a mask, or a folder of either.")],
    metric: Annotated[
        list[str] | None, Option(help="A further figure, such as D90, D2cc or V20Gy. Repeatable.")
    ] = None,
    curves: Annotated[Path | None, Option(help="Write the cumulative curves to this CSV file.")] = None,
    transform: options.FrameLink = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace earlier curves.")] = False,
    as_json: options.Json = False,
) -> None:
    """Give each structure's volume and dose figures."""
    from cbct2ct.dose.dvh import USUAL_METRICS, metric_key, metric_label
    from cbct2ct.workflows.doses import dvh

    keys = list(
        dict.fromkeys(map(metric_key, [*USUAL_METRICS, *(one for word in metric or () for one in word.split(","))]))
    )
    found = dvh(dose, structures, transform=transform, curves_file=curves, overwrite=overwrite)
    if as_json:
        print_json([{"name": name, **curve.figures(keys)} for name, curve in found])
    else:
        cells = [
            [name, *("-" if value is None else f"{value:.2f}" for value in curve.figures(keys).values())]
            for name, curve in found
        ]
        print_table(("Structure", "cc", "In grid %", *map(metric_label, keys)), cells)
