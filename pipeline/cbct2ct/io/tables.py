"""CSV files that a spreadsheet opens without running anything in them."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from cbct2ct.io.atomic import write_text

# A cell that already has apostrophes before such a character gains one more, so that `unescape` is exact.
_FORMULA = re.compile(r"'*\s*[=+\-@]|'*[\t\r]")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?([eE][+-]?\d+)?")


def escape(cell: object) -> str:
    """Put an apostrophe before text that a spreadsheet would take for a formula. Numbers stay numbers."""
    if cell is None:
        return ""
    text = str(cell)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def unescape(text: str) -> str:
    return text[1:] if text.startswith("'") and escape(text[1:]) == text else text


def write_csv(path: Path, rows: Sequence[Mapping[str, object]]) -> None:
    """Write rows under every key that they use, in order of first use. A missing value or None is an empty cell."""
    columns = list(dict.fromkeys(key for row in rows for key in row))
    text = io.StringIO()
    writer = csv.writer(text)
    if columns:
        writer.writerow(map(escape, columns))
        writer.writerows([escape(row.get(column)) for column in columns] for row in rows)
    write_text(path, text.getvalue())
