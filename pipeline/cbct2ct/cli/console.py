"""Results go to standard output; progress and messages to standard error. Users' text is never read as markup."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

import typer
from rich.console import Console
from rich.table import Table

messages = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def print_json(content: Any) -> None:
    typer.echo(json.dumps(content, indent=2, allow_nan=False))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], title: str | None = None) -> None:
    table = Table(title=title, title_justify="left", box=None, pad_edge=False)
    for name in header:
        table.add_column(name, overflow="fold")
    for row in rows:
        table.add_row(*map(str, row))
    results = Console(markup=False, emoji=False, highlight=False)
    if not results.is_terminal:
        results.width = 1000  # A pipe gets one line a row.
    results.print(table)
