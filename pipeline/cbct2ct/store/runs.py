"""A run's folder, which is itself a complete bundle."""

import copy
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypedDict

from cbct2ct import __version__
from cbct2ct.checks.images import UNFINISHED_RUN, UNVALIDATED_RUN, USELESS_RUN
from cbct2ct.core.findings import Check
from cbct2ct.errors import InputError
from cbct2ct.io.atomic import atomic_folder, write_json
from cbct2ct.store import bundles
from cbct2ct.store.records import Record, nullable

_OWN_CONFIGS = ("train", "inference")


class Validation(TypedDict):
    """The errors on the validation cases after a step."""

    step: int
    mae_hu: float
    cbct_mae_hu: float


@dataclass(frozen=True, kw_only=True)
class TrainingRecord(Record):
    """How far a run has come. `cohort` holds counts and digests, and `seen_scans` the hashes of all that it saw."""

    FORMAT_VERSION = 1
    FILE = "training.json"
    cohort: dict[str, Any]
    finished: bool = False
    validations: list[Validation] = field(default_factory=list)
    best: Validation | None = nullable()
    validated_cases: int | None = nullable()  # In a timed run.
    seen_scans: list[str]
    steps: int | None = None
    seconds: float | None = None
    network_time_share: float | None = None

    def checks(self) -> list[Check]:
        """What a user of these weights should know."""
        checks = [] if self.finished else [UNFINISHED_RUN()]
        if not self.best:
            return [*checks, UNVALIDATED_RUN()]
        return checks + [USELESS_RUN()] * (self.best["mae_hu"] >= self.best["cbct_mae_hu"])


def write_bundle_files(folder: Path, *, source: Path, config: Mapping[str, Any]) -> None:
    """Fill `folder` with the bundle at `source`, as set up by the training `config`, all but the weights."""
    travelling = {name: config[name] for name in config["travels_with_weights"]}
    write_json(folder / "configs" / "train.json", config)
    write_json(folder / "configs" / "inference.json", bundles.read_config(source, "inference") | travelling)
    for name, path in bundles.config_files(source).items():
        if name not in _OWN_CONFIGS:
            write_json(folder / "configs" / f"{name}.json", bundles.read_config_file(path))
    for name in ("LICENSE", "configs/logging.conf", "docs/README.md"):
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(source / name, folder / name)
    metadata = copy.deepcopy(bundles.read_metadata(source))
    image = metadata["network_data_format"]["inputs"]["image"]
    offsets = range(-config["context_slices"], config["context_slices"] + 1)
    scans = ("CBCT", "Planning CT") if config["network_def"].get("guided") else ("CBCT",)
    channels = [f"{scan} slice {offset:+d}" for scan in scans for offset in offsets]
    image["num_channels"], image["channel_def"] = len(channels), {str(n): name for n, name in enumerate(channels)}
    packages = {"monai_version": "monai", "pytorch_version": "torch", "numpy_version": "numpy"}
    metadata |= {name: version(package).split("+")[0] for name, package in packages.items()}
    metadata["required_packages_version"] = {name: version(name) for name in metadata["required_packages_version"]}
    metadata["cbct2ct"] |= {"format_version": bundles.FORMAT_VERSION, "software_version": __version__}
    write_json(folder / bundles.METADATA, metadata)


def create_run(
    folder: Path, *, source: Path, config: Mapping[str, Any], dataset_dir: Path, record: TrainingRecord
) -> None:
    """Start a run's folder: the bundle at `source` as `config` sets it up, and its first record."""
    stock = bundles.read_config(source, "train")
    # The run must work wherever it is copied to, and a later training from its config must not write into it unasked.
    portable = dict(config) | {name: stock[name] for name in bundles.LOCAL_IDS if name in stock}
    with atomic_folder(folder) as partial:
        write_bundle_files(partial, source=source, config=portable | {"dataset_dir": str(dataset_dir), "ddp": False})
        record.write(partial)


def check_resumable(folder: Path, *, config: Mapping[str, Any]) -> None:
    """Refuse a folder that holds anything but a run with these settings."""
    if not (folder / TrainingRecord.FILE).is_file():
        raise InputError(f"{folder} holds something that is not a training run. Choose an empty or new folder.")
    stored = bundles.read_config(folder, "train")
    ignored = {*bundles.LOCAL_IDS, "ddp", "checkpoint_seconds", "compile_on_cuda"}
    ids = [name for name in stored if name not in ignored]
    remedy = "Repeat its settings to resume it, or choose a new folder."
    bundles.check_same_settings(stored, config, ids=ids, owner=f"The run in {folder}", remedy=remedy)
