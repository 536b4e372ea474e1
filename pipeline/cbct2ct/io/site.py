"""The site file: the scanner identity under which a planning system files the synthetic CT."""

from dataclasses import dataclass
from pathlib import Path

import yaml


@dataclass(frozen=True, kw_only=True)
class Site:
    manufacturer: str = "cbct2ct"
    model: str = "Synthetic CT"
    station: str = "cbct2ct"
    kvp: float | None = None

    def density_table(self) -> dict[str, str | float | None]:
        """The identity that is written, and a sentence on whose density table applies, for result.json."""
        return {
            "manufacturer": self.manufacturer,
            "model": self.model,
            "station": self.station,
            "kvp": self.kvp,
            "note": "",
        }


def read_site(path: Path | None) -> Site:
    return Site() if path is None else Site(**yaml.safe_load(path.read_bytes()))
