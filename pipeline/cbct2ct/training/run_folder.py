"""A run's folder, which is itself a complete bundle."""

import copy
import shutil
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from cbct2ct import __version__
from cbct2ct.errors import InputError
from cbct2ct.io import bundle
from cbct2ct.io.atomic import atomic_folder, write_json

_OWN_CONFIGS = ("train", "inference")


def write_bundle_files(folder: Path, *, source: Path, config: Mapping[str, Any]) -> None:
    """Fill `folder` with the bundle at `source`, as set up by the training `config`, all but the weights."""
    travelling = {name: config[name] for name in config["travels_with_weights"]}
    write_json(folder / "configs" / "train.json", config)
    write_json(folder / "configs" / "inference.json", bundle.read_config(source, "inference") | travelling)
    for name, path in bundle.config_files(source).items():
        if name not in _OWN_CONFIGS:
            write_json(folder / "configs" / f"{name}.json", bundle.read_config_file(path))
    for name in ("LICENSE", "configs/logging.conf", "docs/README.md"):
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(source / name, folder / name)
    metadata = copy.deepcopy(bundle.read_metadata(source))
    image = metadata["network_data_format"]["inputs"]["image"]
    offsets = range(-config["context_slices"], config["context_slices"] + 1)
    scans = ("CBCT", "Planning CT") if config["network_def"].get("guided") else ("CBCT",)
    channels = [f"{scan} slice {offset:+d}" for scan in scans for offset in offsets]
    image["num_channels"], image["channel_def"] = len(channels), {str(n): name for n, name in enumerate(channels)}
    metadata |= {
        f"{name}_version": version(package).split("+")[0]
        for name, package in (("monai", "monai"), ("pytorch", "torch"), ("numpy", "numpy"))
    }
    metadata["required_packages_version"] = {name: version(name) for name in metadata["required_packages_version"]}
    metadata["cbct2ct"]["software_version"] = __version__
    write_json(folder / bundle.METADATA, metadata)


def create_run(
    folder: Path, *, source: Path, config: Mapping[str, Any], dataset_dir: Path, record: Mapping[str, Any]
) -> None:
    stock = bundle.read_config(source, "train")
    # The run must work wherever it is copied to, and a later training from its config must not write into it unasked.
    portable = dict(config) | {name: stock[name] for name in bundle.LOCAL_IDS if name in stock}
    with atomic_folder(folder) as partial:
        write_bundle_files(partial, source=source, config=portable | {"dataset_dir": str(dataset_dir), "ddp": False})
        write_json(partial / bundle.TRAINING_RECORD, record)


def check_resumable(folder: Path, *, config: Mapping[str, Any]) -> None:
    """Refuse a folder that holds anything but a run with these settings."""
    if not (folder / bundle.TRAINING_RECORD).is_file():
        raise InputError(f"{folder} holds something that is not a training run. Choose an empty or new folder.")
    stored = bundle.read_config(folder, "train")
    ignored = {*bundle.LOCAL_IDS, "ddp", "checkpoint_seconds", "compile_on_cuda"}
    bundle.check_same_settings(
        stored,
        config,
        ids=tuple(name for name in stored if name not in ignored),
        owner=f"The run in {folder}",
        remedy="Repeat its settings to resume it, or choose a new folder.",
    )
