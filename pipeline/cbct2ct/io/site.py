"""The site file: the scanner identity by which a planning system picks a density table, and how a plan is judged."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import yaml

from cbct2ct.checks import limits
from cbct2ct.core.goals import Criteria, Goal
from cbct2ct.errors import InputError
from cbct2ct.io.files import read_text
from cbct2ct.io.goals import alias_names, goal_at, read_goals
from cbct2ct.io.manifest import is_manifest

SITE_VERSION = "1"
_MAX_CHARACTERS = {"manufacturer": 64, "model": 64, "station": 16}
_LIMITS = ("target_limit_percent", "organ_limit_percent")
_IDENTITY, _NESTED, _MOST_DEPTH = (*_MAX_CHARACTERS, "kvp"), ("goals", "aliases", "node", "commissioning"), 3
_KEYS = (*_IDENTITY, "cgy_per_mu", *_LIMITS, *_NESTED, "show_names", "format_version")
_YES_OR_NO = dict.fromkeys(("yes", "true", "on"), True) | dict.fromkeys(("no", "false", "off"), False)
_NUMBERS = {"kvp": ("kvp?", "a number of kV, such as 120")} | dict.fromkeys(_LIMITS, ("%", "a percentage, such as 2.5"))
_NUMBERS["cgy_per_mu"] = "cgy", "a number of cGy, such as 1.27"
_ALIASES = {
    "clinicalgoals": "goals",
    "maker": "manufacturer",
    "manufacturermodelname": "model",
    "stationname": "station",
}
_EXAMPLE = "Write lines such as 'station: CT1', and save the file as UTF-8."
_RIGHT_SCANNER = "the planning CT (for ct_guided) or of the training CTs (for other bundles), never the CBCT's."


@dataclass(frozen=True, kw_only=True)
class Site(Criteria):
    """A site's scanner identity and criteria. The default names no real scanner, so no table is applied unnoticed."""

    manufacturer: str = "cbct2ct"
    model: str = "Synthetic CT"
    station: str = "cbct2ct"
    kvp: float | None = None
    cgy_per_mu: float = 1.0  # At the dose maximum, at the isocentre of a 10 cm square field.
    show_names: bool = True  # On the pages.

    def __post_init__(self) -> None:
        for key, limit in _MAX_CHARACTERS.items():
            value = getattr(self, key)
            if not (0 < len(value) <= limit and value.isascii() and value.isprintable() and "\\" not in value):
                raise InputError(
                    f"The site's {key} {value!r} cannot be written in DICOM. "
                    f"Use 1 to {limit} plain ASCII characters, without a backslash."
                )
        if self.kvp is not None and not 20 <= self.kvp <= 300:
            raise InputError(f"The site's kvp is {self.kvp:g}. Give the tube voltage in kV, from 20 to 300.")
        if not 0.5 <= self.cgy_per_mu <= 2:
            raise InputError(f"The site's cgy_per_mu is {self.cgy_per_mu:g}. Give a number from 0.5 to 2.")

    def density_table(self) -> dict[str, str | float | None]:
        """The identity that the DICOM series carries, with a `note` on whose density table applies."""
        identity = f"{self.manufacturer} {self.model}, station {self.station}"
        identity += f", {self.kvp:g} kVp" if self.kvp else ""
        if all(getattr(self, key) == getattr(Site, key) for key in _IDENTITY):
            note = f"The series names no real scanner ({identity}), so choose its density table in the planning system:"
            note += f" that of {_RIGHT_SCANNER}"
        else:
            note = f"The series is labelled {identity}, so the planning system applies that scanner's density table."
            note += f" It must be the table of {_RIGHT_SCANNER}"
        return {key: getattr(self, key) for key in _IDENTITY} | {"note": note}


def read_site(path: Path | str | None, goals: Path | str | None = None) -> Site:
    """Read a site file; with none, give the default. A file of `goals` takes the place of the site's own."""
    site = Site() if path is None else _site(Path(str(path)))
    if goals is None:
        return site
    own, aliases = read_goals(Path(str(goals)))
    return replace(site, goals=tuple(own), aliases=(*site.aliases, *aliases))


def _site(path: Path) -> Site:
    settings = site_document(path)
    if (version := settings.pop("format_version", SITE_VERSION)) != SITE_VERSION:
        raise InputError(f"{path} has format_version {version}, and only {SITE_VERSION} is known. Update cbct2ct.")
    if not settings:
        raise InputError(f"{path} sets nothing. {_EXAMPLE}")
    for key in _NUMBERS.keys() & settings.keys():
        settings[key] = number_of(key, settings[key], *_NUMBERS[key], where=path)
    show_names = yes_or_no("show_names", settings.get("show_names", "yes"), where=path)
    for key in ("node", "commissioning"):  # They change no result.
        settings.pop(key, None)
    goals, aliases = _goals(settings.get("goals"), path)
    aliases += _aliases(settings.get("aliases"), path)
    settings |= {"goals": tuple(goals), "aliases": tuple(aliases), "show_names": show_names}
    return Site(**settings)


def _goals(node: yaml.Node | None, path: Path) -> tuple[list[Goal], list[tuple[str, ...]]]:
    """A list, lines of text, each structure's own list, or the name of a CSV file."""
    if isinstance(node, yaml.ScalarNode) and is_manifest(file := path.parent / node.value.strip()):
        return read_goals(file)
    lines = list(islice(_lines(node, path), limits.MAX_GOALS + 1)) if node else []
    if len(lines) > limits.MAX_GOALS:
        raise InputError(f"{path} is past the limit of {limits.MAX_GOALS} goals. Keep one site's goals in a file.")
    return [goal_at(" ".join(words), where) for where, words in lines], []


def _aliases(node: yaml.Node | None, path: Path) -> list[tuple[str, ...]]:
    lines = list(islice(_lines(node, path), limits.MAX_GOALS + 1)) if node else []
    if len(lines) > limits.MAX_GOALS or any(len(words) != 2 for _, words in lines):
        raise InputError(
            f"{path}: under aliases, write up to {limits.MAX_GOALS} names as in 'Cord: [SpinalCord, Myelon]'."
        )
    groups: dict[str, list[str]] = defaultdict(list)
    for _, (name, others) in lines:
        groups[name] += alias_names(others)
    return [(name, *others) for name, others in groups.items()]


def _lines(
    node: yaml.Node, path: Path, keys: tuple[str, ...] = (), depth: int = 0
) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Each line of text under a setting, after the keys that lead to it, and where it stands."""
    where = place_of(node, path)
    if depth > _MOST_DEPTH or not node.value:
        raise InputError(f"{where}: a list is empty, or nested too deeply. Give one entry on each line.")
    if isinstance(node, yaml.ScalarNode):
        yield from ((where, (*keys, line)) for line in node.value.strip().splitlines() or [""] if line or keys)
        return
    for entry in node.value:
        key, child = ((str(entry[0].value),), entry[1]) if isinstance(node, yaml.MappingNode) else ((), entry)
        yield from _lines(child, path, keys + key, depth + 1)


def site_document(path: Path) -> dict[str, Any]:
    """A site file's settings. Those with parts of their own are YAML nodes."""
    # Nodes rather than values: a station called 0123 or NO stays text, and a repeated key can be seen.
    try:
        document = yaml.compose(read_text(path, remedy=_EXAMPLE).expandtabs(), yaml.SafeLoader)
    except yaml.YAMLError as error:
        where = f" at line {mark.line + 1}" if (mark := getattr(error, "problem_mark", None)) else ""
        raise InputError(f"{path} is not valid YAML{where}. {_EXAMPLE}") from error
    if not isinstance(document, yaml.MappingNode):
        raise InputError(f"{path} is not a site file. {_EXAMPLE}")
    return settings_of(document, path, _KEYS, nested=_NESTED, aliases=_ALIASES)


def settings_of(
    node: yaml.MappingNode, path: Path, keys: Sequence[str], *, nested: Sequence[str], aliases: Mapping[str, str]
) -> dict[str, Any]:
    """The `keys` that a mapping sets, however they are spelt. Each is text, unless it is `nested`."""
    settings, spellings = dict[str, Any](), {key.replace("_", ""): key for key in keys} | dict(aliases)
    for key_node, value_node in node.value:
        where, key = place_of(key_node, path), spellings.get(re.sub(r"[\s_-]", "", str(key_node.value)).lower())
        if not (isinstance(key_node, yaml.ScalarNode) and (key in nested or isinstance(value_node, yaml.ScalarNode))):
            raise InputError(f"{where}: a setting takes one value. The settings are {', '.join(keys)}.")
        if not key or key not in keys:
            raise InputError(f"{where}: {key_node.value!r} is not a setting. The settings are {', '.join(keys)}.")
        if key in settings:
            raise InputError(f"{where}: {key} is set twice. Keep one.")
        if value_node.tag.endswith(":null"):
            raise InputError(f"{where}: {key} has no value. Give one, or remove the line.")
        settings[key] = value_node if key in nested else value_node.value.strip()
    return settings


def place_of(node: yaml.Node, path: Path) -> str:
    """Where a node stands, for an error."""
    return f"{path}, line {node.start_mark.line + 1}"


def number_of(key: str, text: str, unit: str, wanted: str, *, where: object) -> float:
    """A setting's number, which may have a decimal comma and the `unit`, a pattern."""
    if not (number := re.fullmatch(rf"(\d{{1,9}}(?:[.,]\d+)?) *(?:{unit})?", text, re.IGNORECASE)):
        raise InputError(f"{where} has the {key} {text!r}. Give {wanted}.")
    return float(number[1].replace(",", "."))


def yes_or_no(key: str, text: str, *, where: object) -> bool:
    """A setting that is on or off."""
    if (answer := _YES_OR_NO.get(text.lower())) is None:
        raise InputError(f"{where} has {key} {text!r}. Give yes or no.")
    return answer
