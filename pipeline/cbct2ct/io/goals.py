"""A table of clinical goals, as people type and save it."""

import csv
import re
from pathlib import Path

from cbct2ct.checks import limits
from cbct2ct.core.goals import EXAMPLES, Goal, parse_goal
from cbct2ct.errors import InputError
from cbct2ct.io.files import read_text
from cbct2ct.io.manifest import DELIMITERS, SAVE_AS_CSV, unescape

# In the order in which their cells make up a goal.
_PARTS = (
    "structure|structurename|structureid|roi|roiname|organ|name",
    "metric|figure|parameter|dvh",
    "(clinical)?goals?|constraints?|objectives?",
    "operator|comparison|sign",
    "limit|value|threshold",
    "units?",
)
_ALIASES = "alias|aliases|synonyms|othernames"
_LIKE_A_GOAL = re.compile(r"[<>≤≥]|\b([dv]\d|d?(mean|max|min)\b)", re.IGNORECASE)
_SEPARATOR = re.compile(r'[;\t|"]|(?<!\d),|,(?!\d)')  # A comma between digits is a decimal one.


def goal_at(text: str, where: str) -> Goal:
    """Parse a goal. An error says `where` it stands."""
    try:
        return parse_goal(text)
    except InputError as error:
        raise InputError(f"{where}: {error}") from None


def alias_names(text: str) -> list[str]:
    """The names in a cell or a line."""
    return [name.strip() for name in re.split("[,;|]", text) if name.strip()]


def read_goals(path: Path) -> tuple[list[Goal], list[tuple[str, ...]]]:
    """Read the goals, one a row and with or without a header, and the groups of names that its aliases make."""
    lines, goals, aliases = read_text(path, remedy=SAVE_AS_CSV).splitlines(), list[Goal](), list[tuple[str, ...]]()
    if sum(bool(line.strip(f" {DELIMITERS}")) for line in lines) > limits.MAX_GOALS:
        raise InputError(f"{path} is past the limit of {limits.MAX_GOALS} rows. Keep one site's goals in a file.")
    start, delimiter, header = _header(lines)
    for number, line in enumerate(lines[start:], start=start + 1):
        where, text, others = f"{path}, line {number}", _SEPARATOR.sub(" ", line), ""
        if not text.strip() or text.lstrip().startswith("#") or not (header or goals or _LIKE_A_GOAL.search(text)):
            continue
        if header:
            cells = _cells(line, delimiter)
            if any(cells[len(header) :]):
                raise InputError(f"{where} has more cells than the header. Put quotes round a cell with {delimiter!r}.")
            text, others = (" ".join(_under(parts, header, cells)) for parts in (_PARTS, [_ALIASES]))
        goals.append(goal_at(text, where))
        aliases += [(goals[-1].structure, *alias_names(others))] * bool(others)
    if not goals:
        raise InputError(f"{path} holds no goal. {EXAMPLES}")
    return goals, aliases


def _cells(line: str, delimiter: str) -> list[str]:
    return [unescape(cell.strip()) for cell in next(csv.reader([line[:10_000]], delimiter=delimiter), [])]


def _under(headings: tuple[str, ...] | list[str], header: list[str], cells: list[str]) -> list[str]:
    columns = list(zip(header, cells, strict=False))
    return [cell for wanted in headings for heading, cell in columns if cell and re.fullmatch(wanted, heading)]


def _header(lines: list[str]) -> tuple[int, str, list[str]]:
    """The number of the header's line, its delimiter, and its headings. Whatever is above it is a title."""
    best: tuple[int, str, list[str]] = 0, ",", []
    for number, line in enumerate(lines, start=1):
        if re.search("[<>≤≥]", line):
            break
        for delimiter in DELIMITERS:
            header = [re.sub(r"[\W_]", "", cell.casefold()) for cell in _cells(line, delimiter)]
            if len(_under(_PARTS, header, header)) >= max(len(_under(_PARTS, best[2], best[2])), 2):
                best = number, delimiter, header
    return best
