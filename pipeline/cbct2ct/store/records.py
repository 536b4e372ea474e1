"""The base of every stored JSON file."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

import msgspec

from cbct2ct.errors import InputError
from cbct2ct.io.atomic import write_json


@dataclass(frozen=True, kw_only=True)
class Record(Mapping[str, Any]):
    """A typed file with a format version, which this class alone writes and reads. It is also its JSON, as a mapping.

    An optional field that is None is left out of the file, and a number that is not finite becomes null.
    """

    FORMAT_VERSION: ClassVar[int]
    FILE: ClassVar[str]

    @classmethod
    def of(cls, content: Mapping[str, Any], path: Path) -> Self:
        """The record that `content` holds, in this or any earlier version. `path` is where it came from."""
        check_format_version(content, cls.FORMAT_VERSION, path)
        try:
            return msgspec.convert(cls._migrated(dict(content)), cls)
        except (msgspec.ValidationError, TypeError, KeyError) as error:
            raise InputError(f"{path} is damaged: {error}. Restore it, or make it again.") from error

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Read the record in `folder`."""
        return cls.of(read_json(folder / cls.FILE), folder / cls.FILE)

    @classmethod
    def find(cls, folder: Path) -> Self | None:
        """Read the record in `folder`, if there is one."""
        return cls.read(folder) if (folder / cls.FILE).is_file() else None

    def write(self, folder: Path) -> None:
        """Write the record into `folder`, whole or not at all."""
        write_json(folder / self.FILE, self.content())

    def content(self) -> dict[str, Any]:
        """What the file holds."""
        return plain({"format_version": self.FORMAT_VERSION} | self._values())

    def _values(self) -> dict[str, Any]:
        values = {one: getattr(self, one.name) for one in fields(self)}
        return {one.name: value for one, value in values.items() if not (value is None and one.default is None)}

    @classmethod
    def _migrated(cls, content: dict[str, Any]) -> dict[str, Any]:
        return content

    def __getitem__(self, key: str) -> Any:
        return self.FORMAT_VERSION if key == "format_version" else plain(self._values()[key])

    def __iter__(self) -> Iterator[str]:
        return iter(["format_version", *self._values()])

    def __len__(self) -> int:
        return len(self._values()) + 1


def nullable() -> Any:
    """A field that is None by default, and is written all the same."""
    return field(default_factory=lambda: None)


def plain(value: Any) -> Any:
    """`value` as JSON would give it back."""
    text = json.dumps(value, default=lambda one: vars(one) if is_dataclass(one) else str(one))
    return json.loads(text, parse_constant=lambda _: None)


def read_json(path: Path) -> dict[str, Any]:
    """Read a stored JSON object."""
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is damaged: {error}. Restore it, or make it again.") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} was not written by cbct2ct. Check the path.")
    return content


def check_format_version(record: Mapping[str, Any], newest: int, path: Path) -> None:
    """Refuse a record without a version, or of a later one than `newest`."""
    version = record.get("format_version")
    if not isinstance(version, int):
        raise InputError(f"{path} was not written by cbct2ct. Check the path.")
    if version > newest:
        raise InputError(
            f"{path} has format version {version}, and this release reads up to {newest}. Upgrade cbct2ct."
        )


def digest(content: Any) -> str:
    """A SHA-256 of plain data, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(content, sort_keys=True, default=str).encode()).hexdigest()
