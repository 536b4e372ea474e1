"""Results go to standard output; progress and messages to standard error. Users' text is never read as markup."""

import json
import logging
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table

from cbct2ct.core.findings import Checked
from cbct2ct.core.process import is_first_rank

messages = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def print_json(content: Any) -> None:
    """Print a result for programs. A path becomes its text."""
    content = dict(content) if isinstance(content, Mapping) else content
    typer.echo(json.dumps(content, indent=2, allow_nan=False, default=os.fspath))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], title: str | None = None) -> None:
    """Print a table to standard output."""
    table = Table(title=title, title_justify="left", box=None, pad_edge=False)
    for name in header:
        table.add_column(name, overflow="fold")
    for row in rows:
        table.add_row(*map(str, row))
    results = Console(markup=False, emoji=False, highlight=False)
    if not results.is_terminal:
        results.width = 1000  # A pipe gets one line a row.
    results.print(table)


def print_checks(result: Checked) -> None:
    """Say what a result's checks found."""
    for line in [f"Warning: {reason}" for reason in result.reasons] + [f"Note: {note}" for note in result.notes]:
        messages.print(line)


def print_outcomes(rows: Sequence[Mapping[str, object]], as_json: bool) -> None:
    """Print a row for each case of a batch, from the first rank alone."""
    if not is_first_rank():
        return
    if as_json:
        print_json(rows)
    else:
        header = sorted(rows[0], key=lambda name: name == "message")
        if messages.is_terminal and sys.stdout.isatty():  # The log has just shown them there.
            header.remove("message")
        print_table(header, [[row[name] for name in header] for row in rows])


def print_goals(goals: list[dict[str, Any]], *columns: str) -> None:
    """Print the clinical goals, with their values in these columns."""
    rows = [
        [
            one["goal"],
            one["structure"] or "",
            *("-" if one[key] is None else f"{one[key]:.1f} {one['unit']}" for key in columns),
            one["status"],
        ]
        for one in goals
    ]
    if rows:
        print_table(("Goal", "Structure", *map(str.capitalize, columns), ""), rows)


def change_rows(structures: list[dict[str, Any]], *columns: str) -> Iterator[list[str]]:
    """A row for each judged figure of each structure."""
    for one in structures:
        for key, percent in one["change_percent"].items():
            figure, doses = key.removesuffix("_gy").capitalize(), (f"{one[column][key]:.2f}" for column in columns)
            yield [one["name"], figure, *doses, f"{percent:+.1f}", "past its limit" * (key in one["over_limit"])]


class MessageHandler(logging.Handler):
    """Shows the log. A record with `progress`, as (done, total), also moves a progress bar on a terminal."""

    bar: Progress | None = None
    least_level = logging.INFO

    def emit(self, record: logging.LogRecord) -> None:
        """Show a record, and move the bar."""
        if record.levelno >= self.least_level:
            messages.print(("Warning: " if record.levelno == logging.WARNING else "") + self.format(record))
        if hasattr(record, "progress") and messages.is_terminal:
            done, total = record.progress
            if self.bar is None:
                columns = *Progress.get_default_columns(), MofNCompleteColumn()
                self.bar = Progress(*columns, console=messages, transient=True)
                self.bar.add_task("Cases")
                self.bar.start()
            self.bar.update(self.bar.task_ids[0], completed=done, total=total)
            if done == total:
                self.end_bar()

    def end_bar(self) -> None:
        """Take the bar off the terminal."""
        if self.bar is not None:
            self.bar.stop()
            self.bar = None


def end_with(failed: Mapping[str, str], out: Path | None) -> None:
    """Name the cases that `failed` and the report in `out`, and end the command with its exit status."""
    for case, problem in failed.items():
        messages.print(f"Failed, and in none of the figures: {case}. {problem}")
    if out:
        messages.print(f"Report: {out / 'report.html'}")
    raise typer.Exit(1 if failed else 0)
