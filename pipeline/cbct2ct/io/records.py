"""The JSON records that describe stored data."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cbct2ct.errors import InputError


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is damaged: {error}. Restore it, or make it again.") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} was not written by cbct2ct. Check the path.")
    return content


def check_format_version(record: Mapping[str, Any], newest: int, path: Path) -> None:
    version = record.get("format_version")
    if not isinstance(version, int):
        raise InputError(f"{path} was not written by cbct2ct. Check the path.")
    if version > newest:
        raise InputError(
            f"{path} has format version {version}, and this release reads up to {newest}. Upgrade cbct2ct."
        )


def digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True, default=str).encode()).hexdigest()
