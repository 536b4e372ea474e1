"""The files of a bundle, stock or trained."""

import hashlib
import json
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from importlib import resources
from pathlib import Path
from typing import Any

import yaml

import cbct2ct.bundles as installed
from cbct2ct.errors import InputError
from cbct2ct.io.atomic import atomic_folder, is_taken, write_json
from cbct2ct.store.migration import IS_EXPORTED_COPY, migrated
from cbct2ct.store.records import check_format_version, plain, read_json

FORMAT_VERSION = 2
DEFAULT_BUNDLE = "ct_guided"
WEIGHTS = Path("models", "model.pt")
CHECKPOINT = Path("models", "last.pt")
METADATA = Path("configs", "metadata.json")
SCRIPTS, _SUFFIXES = "scripts", (".json", ".yaml", ".yml")
# The settings that shape what a network sees. Data, weights and averaged runs must agree on them.
PREPARED_NUMBERS = ["pixel_mm", "crop_size", "window_hu", "mask_opening_mm", "mask_closing_mm"]
PREPARATION_IDS = [*PREPARED_NUMBERS, "scan_transforms", "grid_transforms", "mask_method"]
# The settings that describe a machine or a place on it. They change no result, and are never published.
LOCAL_IDS = ("bundle_root", "config", "device", "workers", "source", "series", "dataset_dir", "output_dir", "overwrite")


def stock_bundles() -> dict[str, Path]:
    """The installed bundles' folders, by name."""
    folder = Path(str(resources.files(installed)))
    return {path.name: path for path in sorted(folder.iterdir()) if (path / METADATA).is_file()}


def find_bundle(name_or_folder: str | Path) -> Path:
    """A folder that holds a bundle, or else the stock bundle of that name."""
    stock = stock_bundles()
    root = Path(name_or_folder)
    if not (root / METADATA).is_file():
        if str(name_or_folder) not in stock:
            raise InputError(
                f"{name_or_folder} is not a bundle. Give the folder that `cbct2ct train` wrote, or one of: "
                f"{', '.join(stock)}."
            )
        root = stock[str(name_or_folder)]
    read_metadata(root)
    return root.resolve()


def copy_bundle(name_or_folder: str | Path, folder: Path) -> Path:
    """Copy a bundle to a new `folder`, whose name becomes its own, for a user to edit."""
    root, folder = find_bundle(name_or_folder), folder.resolve()
    if is_taken(folder) or folder.is_relative_to(root):
        raise InputError(f"{folder} is not empty, or lies in the bundle. Choose a new folder for the copy.")
    metadata = read_metadata(root)
    metadata["cbct2ct"] |= {"bundle": folder.name, "based_on": stock_name(metadata)}
    with atomic_folder(folder) as partial:
        for path in filter(Path.is_file, root.rglob("*")):
            if not any(part.startswith((".", "__pycache__")) for part in path.relative_to(root).parts):
                (target := partial / path.relative_to(root)).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, target)  # Without an installed file's permissions.
        (partial / SCRIPTS).mkdir(exist_ok=True)
        write_json(partial / METADATA, metadata)
    return folder


def stock_name(metadata: Mapping[str, Any]) -> str | None:
    """The stock bundle that this one is, or was copied from."""
    name = metadata["cbct2ct"].get("based_on") or metadata["cbct2ct"]["bundle"]
    return name if name in stock_bundles() else None


@contextmanager
def own_scripts(root: Path) -> Iterator[None]:
    """Let a config import the bundle's `scripts`, as MONAI does, and not those of a bundle that was used before."""

    def forget() -> dict[str, Any]:
        names = [name for name in list(sys.modules) if name.partition(".")[0] == SCRIPTS]
        return {name: sys.modules.pop(name) for name in names if (root / SCRIPTS).is_dir() and not IS_EXPORTED_COPY}

    others = forget()
    sys.path.insert(0, str(root))
    try:
        yield
    finally:
        sys.path.remove(str(root))
        forget()
        sys.modules.update(others)


def read_metadata(root: Path) -> dict[str, Any]:
    """Read a bundle's metadata, which must be of a format that this release knows."""
    metadata = read_json(root / METADATA)
    check_format_version(metadata.get("cbct2ct", {}), FORMAT_VERSION, root / METADATA)
    return metadata


def config_files(root: Path) -> dict[str, Path]:
    """The bundle's configs and overlays, by name. YAML wins over JSON of the same name."""
    paths = sorted((root / "configs").iterdir())
    return {path.stem: path for path in paths if path.suffix in _SUFFIXES and path.name != METADATA.name}


def config_file(root: Path, name: str) -> Path:
    """The file of the config or overlay of this name."""
    files = config_files(root)
    if name not in files:
        raise InputError(f"The bundle {root.name} has no config or overlay named {name!r}. It has: {', '.join(files)}.")
    return files[name]


def read_config_file(path: Path) -> dict[str, Any]:
    """Read a JSON or YAML config, in today's format."""
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # Ten times as fast, where PyYAML has it.
    try:
        content = path.read_bytes()
        config = json.loads(content) if path.suffix == ".json" else yaml.load(content, loader)
    except (ValueError, yaml.YAMLError) as error:
        raise InputError(f"{path} cannot be read: {error}. Correct it.") from error
    if not isinstance(config, dict):
        raise InputError(f"{path} must hold settings as `name: value` pairs.")
    return migrated(config)


def read_config(root: Path, name: str) -> dict[str, Any]:
    """Read a bundle's config or overlay by its name, in today's format."""
    return read_config_file(config_file(root, name))


def weights_file(root: Path) -> Path:
    """The file of a bundle's weights, which must exist."""
    if not (root / WEIGHTS).is_file():
        name = read_metadata(root)["cbct2ct"]["bundle"] if (root / METADATA).is_file() else "BUNDLE"
        raise InputError(
            f"The bundle {root.name} has no trained weights. Train it, then convert with `--bundle RUN`:\n"
            f"  cbct2ct prepare PAIRS --bundle {name} --out PREPARED\n"
            f"  cbct2ct train {name} --data PREPARED --out RUN --preset compact --minutes 15"
        )
    return root / WEIGHTS


def weights_sha256(root: Path) -> str:
    """The hash of a bundle's weights."""
    with weights_file(root).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check_same_settings(
    stored: Mapping[str, Any], wanted: Mapping[str, Any], *, ids: Iterable[str], owner: str, remedy: str
) -> None:
    """Refuse to use what was `stored` under other settings than the `wanted` ones."""
    for name in ids:
        was, now = (plain(settings.get(name)) for settings in (stored, wanted))
        if was != now:
            values = f"{name} = {was}, but this job has {now}"
            differs = values if len(values) < 200 else f"another {name} than this job"
            raise InputError(f"{owner} has {differs}. {remedy}")
