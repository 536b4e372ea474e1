"""Manifests."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from cbct2ct.io.tables import write_csv


def write_manifest(path: Path, rows: Sequence[Mapping[str, str]]) -> None:
    write_csv(path, rows)
