"""The site file: the scanner identity by which a planning system picks a density table, and the limits on dose."""

import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import yaml

from cbct2ct.errors import InputError
from cbct2ct.io.files import read_text

SITE_VERSION = "1"
_MAX_CHARACTERS = {"manufacturer": 64, "model": 64, "station": 16}
_LIMITS = ("target_limit_percent", "organ_limit_percent")
_KEYS = (*_MAX_CHARACTERS, "kvp", "cgy_per_mu", *_LIMITS, "format_version")
_NUMBERS = {"kvp": ("kvp?", "a number of kV, such as 120")} | dict.fromkeys(_LIMITS, ("%", "a percentage, such as 2.5"))
_NUMBERS["cgy_per_mu"] = "cgy", "a number of cGy, such as 1.27"
_ALIASES = {"maker": "manufacturer", "manufacturermodelname": "model", "stationname": "station"}
_ALIASES |= {key.replace("_", ""): key for key in _KEYS}
_EXAMPLE = "Write lines such as 'station: CT1', and save the file as UTF-8."
_RIGHT_SCANNER = "the planning CT (for ct_guided) or of the training CTs (for other bundles), never the CBCT's."


@dataclass(frozen=True, kw_only=True)
class Site:
    """A site's scanner identity and limits. The default names no real scanner, so no table is applied unnoticed."""

    manufacturer: str = "cbct2ct"
    model: str = "Synthetic CT"
    station: str = "cbct2ct"
    kvp: float | None = None
    target_limit_percent: float = 3.0
    organ_limit_percent: float = 5.0
    cgy_per_mu: float = 1.0  # At the dose maximum, at the isocentre of a 10 cm square field.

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

    def limits(self) -> dict[str, float]:
        """The limits on a change of dose, by name."""
        return {key: getattr(self, key) for key in _LIMITS}

    def density_table(self) -> dict[str, str | float | None]:
        """The identity that the DICOM series carries, with a `note` on whose density table applies."""
        identity = f"{self.manufacturer} {self.model}, station {self.station}"
        identity += f", {self.kvp:g} kVp" if self.kvp else ""
        if self == Site(**self.limits(), cgy_per_mu=self.cgy_per_mu):  # type: ignore[arg-type]
            note = f"The series names no real scanner ({identity}), so choose its density table in the planning system:"
            note += f" that of {_RIGHT_SCANNER}"
        else:
            note = f"The series is labelled {identity}, so the planning system applies that scanner's density table."
            note += f" It must be the table of {_RIGHT_SCANNER}"
        return {key: value for key, value in asdict(self).items() if key in (*_MAX_CHARACTERS, "kvp")} | {"note": note}


def read_site(path: Path | str | None) -> Site:
    """Read a site file; with none, give the default."""
    if path is None:
        return Site()
    settings: dict[str, Any] = _read_settings(Path(str(path)))
    if (version := settings.pop("format_version", SITE_VERSION)) != SITE_VERSION:
        raise InputError(f"{path} has format_version {version}, and only {SITE_VERSION} is known. Update cbct2ct.")
    if not settings:
        raise InputError(f"{path} sets nothing. {_EXAMPLE}")
    for key in _NUMBERS.keys() & settings.keys():
        unit, wanted = _NUMBERS[key]
        if not (number := re.fullmatch(rf"(\d+(?:[.,]\d+)?) *(?:{unit})?", settings[key], re.IGNORECASE)):
            raise InputError(f"{path} has the {key} {settings[key]!r}. Give {wanted}.")
        settings[key] = float(number[1].replace(",", "."))
    return Site(**settings)


def _read_settings(path: Path) -> dict[str, str]:
    # Nodes rather than values: a station called 0123 or NO stays text, and a repeated key can be seen.
    try:
        document = yaml.compose(read_text(path, remedy=_EXAMPLE).expandtabs(), yaml.SafeLoader)
    except yaml.YAMLError as error:
        where = f" at line {mark.line + 1}" if (mark := getattr(error, "problem_mark", None)) else ""
        raise InputError(f"{path} is not valid YAML{where}. {_EXAMPLE}") from error
    if not isinstance(document, yaml.MappingNode):
        raise InputError(f"{path} is not a site file. {_EXAMPLE}")
    settings: dict[str, str] = {}
    for key_node, value_node in document.value:
        where = f"{path}, line {key_node.start_mark.line + 1}"
        if not (isinstance(key_node, yaml.ScalarNode) and isinstance(value_node, yaml.ScalarNode)):
            raise InputError(f"{where}: a setting takes one value. {_EXAMPLE}")
        key = key_node.value.strip().lower()
        key = _ALIASES.get(re.sub(r"[ _-]", "", key), key)
        if key not in _KEYS:
            raise InputError(f"{where}: {key_node.value!r} is not a setting. The settings are {', '.join(_KEYS)}.")
        if key in settings:
            raise InputError(f"{where}: {key} is set twice. Keep one.")
        if value_node.tag.endswith(":null"):
            raise InputError(f"{where}: {key} has no value. Give one, or remove the line.")
        settings[key] = value_node.value.strip()
    return settings
