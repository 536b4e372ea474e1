"""Clinical goals in the field's own notation, such as `Rectum V60Gy < 35%`, and the structures that they mean."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from cbct2ct.core.radiotherapy import Structure
from cbct2ct.errors import InputError

EXAMPLES = "Write as in `Rectum V60Gy < 35%`, `CTV D98 > 95%` or `Cord D0.03cc < 45Gy`."
MOST_CHARACTERS = 200
_NUMBER, _UNIT = r"\d+(?:[.,]\d+)?|\.\d+", r"c?gy|%|cc|cm3|cm³|ml"
_FIGURE = r"(?:d\s?)?(?P<named>min|mean|max)(?:imum)?(?:\sdose)?"
_FIGURE += rf"|(?P<letter>[dv])\s?(?P<at>{_NUMBER})\s?(?P<at_unit>{_UNIT})?"
_GOAL = re.compile(
    rf"(?P<structure>.*?)[\s:]+(?:{_FIGURE})\s?(?:[\[(](?P<bracketed>{_UNIT})[\])])?\s?(?P<sign>[<>]=?|[≤≥])\s?"
    rf"(?P<limit>{_NUMBER})\s?(?P<unit>{_UNIT})?(?:\sof\s(?P<of>{_NUMBER})\s?(?P<of_unit>c?gy))?",
    re.IGNORECASE,
)
_THOUSANDS = re.compile(r"(?<![\d.,])[1-9]\d{0,2}(,\d{3}(?!\d)|\.\d{3}\s?cgy)", re.IGNORECASE)
_UNITS = {"gy": ("Gy", 1.0), "cgy": ("Gy", 0.01), "%": ("%", 1.0)} | dict.fromkeys(
    ("cc", "cm3", "cm³", "ml"), ("cc", 1.0)
)
# Above this, as in V95 or V107, a bare number is as often a percentage as a dose.
_MOST_BARE_GY, _MOST_GY = 80.0, 500.0


@dataclass(frozen=True)
class Goal:
    """A limit on one figure of a DVH. A dose in percent is of `of_gy`, or else of the prescription."""

    structure: str
    text: str  # Without the structure.
    figure: str  # dmin, dmean, dmax, d (the dose to a volume) or v (the volume at a dose).
    at: float
    at_unit: str  # Gy, % or cc, as is `unit`.
    at_most: bool
    limit: float
    unit: str
    of_gy: float | None = None

    def __str__(self) -> str:
        return f"{self.structure} {self.text}"

    @property
    def is_relative(self) -> bool:
        """Whether its dose is a percentage."""
        return (self.at_unit if self.figure == "v" else self.unit) == "%"

    @property
    def is_of_prescription(self) -> bool:
        """Whether it scales with the plan."""
        return self.is_relative and not self.of_gy


def parse_goal(line: str) -> Goal:
    """Read a goal. What could be meant in two ways is refused."""
    line = " ".join(line.split())
    if len(line) > MOST_CHARACTERS or not (found := _GOAL.fullmatch(line)) or not _letters(found["structure"]):
        raise InputError(f"{line[:MOST_CHARACTERS]!r} is not a goal. {EXAMPLES}")
    if _THOUSANDS.search(line, found.end("structure")):
        raise InputError(f"{line!r} has a number whose separator could mark thousands. Write it without.")
    figure, at_most = f"d{found['named']}" if found["named"] else found["letter"], found["sign"][0] in "<≤"
    figure, (limit, unit) = figure.lower(), _quantity(found["limit"], found["unit"] or found["bracketed"])
    at, at_unit = _quantity(found["at"] or "0", found["at_unit"])
    if figure == "v" and not at_unit and not (at_most and at <= _MOST_BARE_GY):
        raise InputError(f"{line!r} could mean V{at:g}Gy or V{at:g}%. Write which.")
    at_unit, doses, volumes = at_unit or ("Gy" if figure == "v" else "%"), ("Gy", "%"), ("cc", "%")
    (dose, dose_unit), (volume, volume_unit) = [(limit, unit), (at, at_unit)][:: -1 if figure == "v" else 1]
    if dose_unit not in doses or volume_unit not in volumes:
        raise InputError(f"{line!r} needs its dose in Gy, cGy or %, and its volume in cc or %. {EXAMPLES}")
    of_gy = _quantity(found["of"], found["of_unit"])[0] if found["of"] else None
    if dose > _MOST_GY or (volume_unit == "%" and volume > 100) or of_gy == 0:
        raise InputError(f"{line!r} has a number that cannot be meant. Check it, and its unit.")
    text = line[found.end("structure") :].lstrip(" :")
    return Goal(found["structure"], text, figure, at, at_unit, at_most, limit, unit, of_gy)


def _quantity(number: str, unit: str | None) -> tuple[float, str]:
    name, factor = _UNITS[unit.lower()] if unit else ("", 1.0)
    return float(number.replace(",", ".")) * factor, name


def _letters(name: str) -> str:
    """A name without its case, spaces and punctuation. A plus stays, as in `Cord+3`, and so does a star."""
    return re.sub(r"[^\w+*]|_", "", name.casefold())


@dataclass(frozen=True)
class Criteria:
    """What a plan is judged by. Each group of `aliases` holds the names of one structure."""

    target_limit_percent: float = 3.0
    organ_limit_percent: float = 5.0
    goals: tuple[Goal, ...] = ()
    aliases: tuple[tuple[str, ...], ...] = ()

    def meant_by(self, goal: Goal, structures: Iterable[tuple[str, str]]) -> list[int]:
        """The indices of the (name, kind) that have the goal's name; else an alias; else, as for `CTV`, its kind."""
        own, known = _letters(goal.structure), [(_letters(name), kind.casefold()) for name, kind in structures]
        groups = ([*map(_letters, group)] for group in self.aliases)
        for names in [own], [name for group in groups if own in group for name in group]:
            if found := [n for n, (name, _) in enumerate(known) if any(fnmatchcase(name, one) for one in names)]:
                return found
        return [n for n, (_, kind) in enumerate(known) if kind == own]

    def with_goals(self, structures: Sequence[Structure]) -> list[Structure]:
        """Those of the structures that a goal means."""
        named = [(one.name, one.target_kind) for one in structures]
        return [structures[n] for goal in self.goals for n in self.meant_by(goal, named)]
