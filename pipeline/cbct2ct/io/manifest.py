"""CSV files: manifests as people type and save them, and tables that a spreadsheet opens without running anything."""

import csv
import difflib
import io
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

from cbct2ct.errors import InputError
from cbct2ct.io.atomic import write_text
from cbct2ct.io.files import read_text

COLUMNS = (
    *("case", "cbct", "ct", "patient", "split", "scanner", "mask", "aligned", "simulated"),
    *("cbct_series", "ct_series", "reg", "resample", "transform", "accept"),
    *("rtstruct", "rtplan", "rtdose", "ct_dose", "sct_dose", "sct_rtstruct"),
    *("reference_ct", "reference_ct_series", "reference_reg", "recalculated_dose"),
)
SAVE_AS_CSV = 'Save it from the spreadsheet as "CSV UTF-8".'
_HEADINGS = {column.replace("_", ""): column for column in COLUMNS}
_HEADINGS |= {"planningct": "ct", "pct": "ct", "casename": "case", "registration": "reg", "structures": "rtstruct"}
_HEADINGS |= {"samedayct": "reference_ct"}
_EXAMPLE_HEADERS = {"ct_dose": "case,ct_dose,sct_dose,rtstruct", "reference_ct": "case,cbct,ct,reference_ct"}
DELIMITERS = ",;\t|"
_MAX_TITLE_LINES = 50
_SPLITS = {"": None, "train": "train", "training": "train", "test": "test", "testing": "test"}
_SPLITS |= dict.fromkeys(("val", "valid", "validation"), "val")
_FLAGS = dict.fromkeys(("yes", "y", "true", "1"), True) | dict.fromkeys(("", "no", "n", "false", "0"), False)
# A name that is not UTF-8, as an old Windows zip leaves it, has its odd bytes written as in a URL.
_SPELT_BYTE = re.compile("%([89A-F][0-9A-F])")
_BLANKS = {"n/a", "#n/a", "na", "none", "null", "nan", "-"}


@dataclass(frozen=True)
class Row:
    """A row's cells by column, and where it stands."""

    manifest: Path
    line: int
    cells: Mapping[str, str]

    def __str__(self) -> str:
        return f"{self.manifest}, line {self.line}"

    def text(self, column: str) -> str:
        """A cell's text. It is empty for an absent column, and for the ways in which tables say "nothing"."""
        text = self.cells.get(column, "")
        if column in ("case", "patient", "scanner"):  # A no-break space must not make a second patient.
            text = text.replace("\xa0", " ")
        return "" if column != "case" and text.casefold() in _BLANKS else text

    def split(self) -> str | None:
        """The row's split: `train`, `val`, `test` or None."""
        if self.text("split").lower() not in _SPLITS:
            raise InputError(f"{self}: the split is {self.text('split')!r}. Use train, val or test, or leave it empty.")
        return _SPLITS[self.text("split").lower()]

    def flag(self, column: str) -> bool:
        """A cell that says yes or no."""
        if self.text(column).lower() not in _FLAGS:
            raise InputError(f"{self}: {column} is {self.text(column)!r}. Use yes or no.")
        return _FLAGS[self.text(column).lower()]

    def path(self, column: str) -> Path | None:
        """A cell's path, which may be relative to the manifest."""
        text = self.text(column).strip('"')  # Windows' "Copy as path" adds the quotes.
        if not text:
            return None
        if PureWindowsPath(text).drive and not Path(text).is_absolute():
            raise InputError(
                f"{self}: {text} is on a Windows drive or share, which this computer does not have. "
                "Give the path relative to the manifest."
            )
        text = text.replace("\\", "/")
        path = self.manifest.parent / (Path(text).expanduser() if text.startswith("~/") else text)
        raw = Path(_SPELT_BYTE.sub(lambda byte: chr(0xDC00 + int(byte[1], 16)), str(path)))
        return raw if raw != path and not os.path.lexists(path) else path


def is_manifest(path: Path) -> bool:
    """Whether `path` has the name of one."""
    return path.suffix.lower() in (".csv", ".tsv", ".txt")


def read_manifest(path: Path, *, needs: str = "cbct") -> list[Row]:
    """Read the rows under the header, which must have the column that the job `needs`."""
    lines = io.StringIO(read_text(path, remedy=SAVE_AS_CSV)).readlines()
    start, delimiter, header = _find_header(path, lines, needs)
    reader = csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=True)
    rows = []
    try:
        for record in reader:
            cells = [unescape(cell.strip()) for cell in record]
            row = Row(path, start + 1 + reader.line_num, dict(zip(header, cells, strict=False)))
            if not any(cells) or _is_remark(row, record[0].strip()) or list(map(_column, cells)) == header:
                continue
            if any(cells[len(header) :]):
                raise InputError(f"{row} has more cells than the header. Put quotes round a cell with {delimiter!r}.")
            if any("\n" in row.text(column) or "\0" in row.text(column) for column in COLUMNS):
                raise InputError(f"{row}: a cell has a line break or a stray character. Check for an unclosed quote.")
            rows.append(row)
    except csv.Error as error:
        raise InputError(f"{path}, line {start + 1 + reader.line_num}, is not valid CSV. {SAVE_AS_CSV}") from error
    if not rows:
        raise InputError(f"{path} lists no cases. Add a row for each CBCT under the header.")
    return rows


def _is_remark(row: Row, first_cell: str) -> bool:
    """A comment, a total or a row of units. A case may well be called #1, so a row with a scan needs "# "."""
    if row.text("cbct") or row.text("ct") or row.text("ct_dose"):
        return first_cell.startswith("# ")
    return first_cell.startswith("#") or row.text("case").casefold() in ("", "total", "sum")


def _column(heading: str) -> str:
    """`CBCT path`, `Patient ID` and `ctSeries` are `cbct`, `patient` and `ct_series`."""
    name = re.sub(r"[\W_]+", "", heading).casefold()
    bare = re.sub(r"(id|uid|path|file|folder)$", "", name)
    return _HEADINGS.get(name) or _HEADINGS.get(bare) or name


def _find_header(path: Path, lines: list[str], needs: str) -> tuple[int, str, list[str]]:
    """The line and delimiter that give the most known columns. Whatever is above it is a title."""
    candidates = [
        (number, delimiter, list(map(_column, next(csv.reader([line[:10_000]], delimiter=delimiter)))))
        for number, line in enumerate(lines[:_MAX_TITLE_LINES])
        for delimiter in DELIMITERS
    ]
    candidates = [candidate for candidate in candidates if needs in candidate[2]]
    if not candidates:
        example = _EXAMPLE_HEADERS.get(needs, "case,cbct,ct")
        raise InputError(f"{path} has no {needs} column. Start it with a header such as {example}. {SAVE_AS_CSV}")
    number, delimiter, header = max(candidates, key=lambda candidate: len(set(candidate[2]) & set(COLUMNS)))
    # Not all: `dose`, `plan` and `reference` are common notes, and a missing file is reported by itself.
    absent = [column for column in COLUMNS if column not in header and not re.search("dose|plan|reference", column)]
    for column in header:
        if column in COLUMNS and header.count(column) > 1:
            raise InputError(f"{path} has two {column} columns. Remove or rename one.")
        # A misspelt patient or split column, if ignored, would let a patient into both training and testing.
        meant = difflib.get_close_matches(column, [name for name in absent if len(name) > 3], n=1, cutoff=0.8)
        if meant and column not in COLUMNS:
            raise InputError(f"{path} has a column {column}. Rename it to {meant[0]}, or to something less like it.")
    return number, delimiter, header


# A cell that already has apostrophes before such a character gains one more, so that `unescape` is exact.
_FORMULA = re.compile(r"'*\s*([=+\-@]|# )|'*[\t\r]")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?([eE][+-]?\d+)?")


def escape(cell: object) -> str:
    """Put an apostrophe before text that a spreadsheet would take for a formula, or a manifest for a remark."""
    if cell is None:
        return ""
    text = str(cell)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def unescape(text: str) -> str:
    """Undo `escape`."""
    return text[1:] if text.startswith("'") and escape(text[1:]) == text else text


def write_csv(path: Path, rows: Sequence[Mapping[str, object]]) -> None:
    """Write rows under every key that they use, in order of first use. A missing value or None is an empty cell."""
    columns = list(dict.fromkeys(key for row in rows for key in row))
    text = io.StringIO()
    writer = csv.writer(text)
    if columns:
        writer.writerow(map(escape, columns))
        writer.writerows([escape(row.get(column)) for column in columns] for row in rows)
    write_text(path, re.sub("[\udc80-\udcff]", lambda byte: f"%{ord(byte[0]) - 0xDC00:X}", text.getvalue()))
