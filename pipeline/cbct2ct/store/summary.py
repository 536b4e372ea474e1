"""`summary.csv`, which keeps the rows of earlier batches and whatever a user has added in a spreadsheet."""

import csv
import io
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from cbct2ct.errors import InputError
from cbct2ct.io.atomic import atomic_file
from cbct2ct.io.manifest import DELIMITERS, escape, unescape
from cbct2ct.store.results import SUMMARY, SUMMARY_COLUMNS, VERDICT_COLUMNS, Outcome


class Summary(NamedTuple):
    """The file's cells, its delimiter, and which of its rows is the header."""

    rows: list[list[str]]
    delimiter: str = ","
    header: int = 0


def read_summary(out: Path) -> Summary:
    """Read the summary in an output folder. Bytes that are not UTF-8 survive until it is written again."""
    if not (out / SUMMARY).is_file():
        return Summary([list(SUMMARY_COLUMNS)])
    content = (out / SUMMARY).read_bytes().decode("utf-8-sig", "surrogateescape")
    for delimiter in DELIMITERS:
        with suppress(csv.Error):
            rows = list(csv.reader(io.StringIO(content, newline=""), delimiter=delimiter))
            for number, row in enumerate(rows):
                if {"case", "status", "verdict"} <= {*map(_heading, row)}:
                    return Summary(rows, delimiter, number)
    raise InputError(f"{out / SUMMARY} was not written by cbct2ct. Move it, or choose another output folder.")


def update_summary(out: Path, outcomes: Sequence[Outcome]) -> None:
    """Give each outcome's row its own cells anew, or add the row."""
    rows, delimiter, header = read_summary(out)
    headings = [*map(_heading, rows[header])]
    if added := [name for name in VERDICT_COLUMNS if name not in headings and outcomes and name in outcomes[0].row()]:
        rows[header] += [""] * (max(map(len, rows[header:])) - len(headings)) + added  # Clear of a user's own cells.
        headings = [*map(_heading, rows[header])]
    columns = {name: headings.index(name) for name in (*SUMMARY_COLUMNS, *VERDICT_COLUMNS) if name in headings}
    at = columns["case"]
    by_case = {unescape(row[at].strip()): row for row in reversed(rows[header + 1 :]) if len(row) > at}
    for outcome in outcomes:
        if (row := by_case.get(outcome.case)) is None:
            rows.append(row := [])
        row += [""] * (len(headings) - len(row))
        for name, column in columns.items():
            row[column] = escape(outcome.row().get(name))
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(rows)
    with atomic_file(out / SUMMARY) as partial:
        partial.write_bytes(text.getvalue().encode("utf-8", "surrogateescape"))


def _heading(cell: str) -> str:
    return cell.strip().casefold()
