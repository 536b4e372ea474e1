"""`cbct2ct fetch-weights`."""

from typing import Annotated

import typer
from typer import Option


def fetch_weights(task: Annotated[str, Option(help="TotalSegmentator's task: body or body_mr.")] = "body") -> None:
    """Download TotalSegmentator's weights for body masks. No other command uses the network."""
    from cbct2ct.workflows import fetch_weights as workflow

    typer.echo(workflow.fetch_weights(task))
