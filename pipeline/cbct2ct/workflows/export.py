"""A trained run as a bundle for a model zoo. Only files and settings that are named here can leave."""

import hashlib
import logging
import math
import re
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import yaml

from cbct2ct.core.process import job
from cbct2ct.errors import InputError
from cbct2ct.io.atomic import atomic_file, atomic_folder, write_json, write_text
from cbct2ct.metrics.results import CBCT
from cbct2ct.networks.portable import write_portable
from cbct2ct.networks.trained import network_of, save_weights
from cbct2ct.report.pages import model_card
from cbct2ct.store import bundles
from cbct2ct.store.runs import TrainingRecord, write_bundle_files
from cbct2ct.workflows.convert import convert_test_cases
from cbct2ct.workflows.evaluate import evaluate

_LARGE_BYTES = 25 * 10**6
_PRIVATE_IDS = (*bundles.LOCAL_IDS, "scanners", "initial_run")
_CLASS_KEY = "_target_"

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Export:
    """An exported bundle, its zip, and the scores in its model card."""

    folder: Path
    archive: Path
    metrics: Mapping[str, float]


@job("export")
def export(
    run: Path | str,
    *,
    out: Path | str,
    name: str | None = None,
    data: Path | str | None = None,
    authors: str | None = None,
    url: str | None = None,
) -> Export:
    """Write a finished run as `out/<name>/` and `out/<name>.zip`, for a model zoo and without any patient data.

    Args:
        run: the folder that `train` wrote.
        out, name: where to write, and the published name, by default the bundle's.
        data: prepared data, whose test cases are scored for the model card.
        authors: who trained it.
        url: where the large files will be hosted, for the MONAI zoo's `large_files.yml`.

    Example:
        >>> cbct2ct.export("run", out="zoo").archive.name
        'cervical_pelvis.zip'
    """
    root = bundles.find_bundle(run)
    bundles.weights_file(root)
    if not ((record := TrainingRecord.find(root)) and record.finished):
        raise InputError(f"{root} is not a finished training run. Repeat its `cbct2ct train` command to finish it.")
    kind = bundles.read_metadata(root)["cbct2ct"]["bundle"]
    name = name or kind
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]{0,63}", name):
        raise InputError("--name must start with a letter, and hold only letters, digits, - and _.")
    folder, archive = Path(out) / name, Path(out) / f"{name}.zip"
    if folder.exists() or archive.exists() or Path(out).is_file():
        raise InputError(f"{folder} or its zip exists already. Choose another --out or --name.")
    stock = bundles.stock_bundles()[kind]
    trained = bundles.read_config(root, "train")
    config = _public_config(trained, stock)
    metrics = {f"validation_{key}": value for key, value in (record["best"] or {}).items() if key != "step"}
    facts: dict[str, Any] = {key: value for key, value in record.cohort.items() if isinstance(value, int)}
    facts |= {"steps": record.steps, "fine_tuned": trained["initial_run"] is not None}
    facts["validated_cases"] = facts["validation_cases"] if record.validated_cases is None else record.validated_cases
    if data is not None:
        if config["network_def"].get("guided"):
            raise InputError("A guided run has no CBCTs to score but against their guides. Leave out --data.")
        test_metrics, test_facts = _score_test_cases(root, Path(data))
        metrics, facts = metrics | test_metrics, facts | test_facts
    # A scan of a few slices has no SSIM.
    metrics = {key: round(value, 4) for key, value in metrics.items() if math.isfinite(value)}

    with atomic_file(archive) as partial_archive, atomic_folder(folder) as partial:
        write_bundle_files(partial, source=stock, config=config)
        network = network_of(root)
        save_weights(network, partial / bundles.WEIGHTS)
        channels = bundles.read_metadata(partial)["network_data_format"]["inputs"]["image"]["num_channels"]
        facts["differences_hu"] = write_portable(network, partial / "models", channels=channels)
        _describe(partial, name=name, authors=authors, config=config, metrics=metrics, facts=facts)
        _list_large_files(partial, url)
        with zipfile.ZipFile(partial_archive, "w") as zipped:  # Stored as they are: weights do not compress.
            for path in sorted(filter(Path.is_file, partial.rglob("*"))):
                zipped.write(path, Path(name, path.relative_to(partial)))
    return Export(folder, archive, metrics)


def _words(content: Any) -> Iterator[str]:
    """Every text value in a config, but for the names of classes."""
    if isinstance(content, str):
        yield content
    elif isinstance(content, dict):
        yield from (word for key, value in content.items() if key != _CLASS_KEY for word in _words(value))
    elif isinstance(content, list):
        yield from (word for value in content for word in _words(value))


def _public_config(trained: Mapping[str, Any], stock: Path) -> dict[str, Any]:
    """The stock config with the run's settings. These may hold numbers, class names and plain lower-case words."""
    config = bundles.read_config(stock, "train")
    stock_configs = [bundles.read_config_file(path) for path in bundles.config_files(stock).values()]
    own_words = set(_words(stock_configs))
    for name in [name for name in config if name in trained and name not in _PRIVATE_IDS]:
        for word in _words(trained[name]):
            is_reference = word.startswith("@") and word[1:] in config
            if word not in own_words and not is_reference and not re.fullmatch("[a-z_]+", word):
                raise InputError(
                    f"The run's setting {name} holds the text {word!r}, which could be a path or name a patient. "
                    "Take it out of the run's configs/train.json, and export again."
                )
        config[name] = trained[name]
    return config


def _score_test_cases(root: Path, data: Path) -> tuple[dict[str, float], dict[str, Any]]:
    with TemporaryDirectory() as scratch:
        evaluation = evaluate(convert_test_cases(root, data=data, out=Path(scratch)), data)
    if evaluation.failed:
        raise InputError(f"These test cases could not be scored: {evaluation.failed}. Prepare them again.")
    metrics = {
        f"{prefix}_{metric}": summary.mean
        for prefix, image in (("test", None), ("test_cbct", CBCT))
        for metric, summary in evaluation.summary(image).items()
    }
    simulated = sum(case.simulated for case in evaluation.cases)
    counts = {"test_cases": len(evaluation.cases), "simulated_test_cases": simulated}
    return metrics, counts | {"convention": evaluation.convention.name}


def _describe(folder: Path, *, name: str, authors: str | None, config: dict, metrics: dict, facts: dict) -> None:
    metadata = bundles.read_metadata(folder)
    metadata["data_source"] = (
        f"Treatment days simulated from {facts['training_cases']} planning CTs."
        if config["network_def"].get("guided") and config["simulated_share"] == 1
        else f"{facts['training_cases']} CBCT and CT pairs, of which {facts['simulated_training_cases']} are simulated."
    )
    metadata["eval_metrics"] = metrics
    metadata["authors"] = authors or metadata["authors"]
    metadata["cbct2ct"] |= facts
    write_json(folder / bundles.METADATA, metadata)
    (folder / "docs" / "README.md").rename(folder / "docs" / "method.md")
    card = model_card(name=name, metadata=metadata, config=config)
    write_text(folder / "docs" / "README.md", card)  # Where the MONAI zoo looks.
    header: dict[str, Any] = {"license": "apache-2.0", "library_name": "monai", "pipeline_tag": "image-to-image"}
    header["tags"] = ["monai", "medical", "cbct", "synthetic-ct"]
    write_text(folder / "README.md", f"---\n{yaml.safe_dump(header)}---\n\n{card}")  # Where Hugging Face looks.


def _list_large_files(folder: Path, url: str | None) -> None:
    entries = []
    for path in sorted((folder / "models").iterdir()):
        if path.stat().st_size > _LARGE_BYTES:
            with path.open("rb") as file:
                md5 = hashlib.file_digest(file, "md5").hexdigest()
            place = path.relative_to(folder).as_posix()
            address = f"{url.rstrip('/')}/{place}" if url else ""
            entries.append({"path": place, "url": address, "hash_val": md5, "hash_type": "md5"})
    if entries:
        write_text(folder / "large_files.yml", yaml.safe_dump({"large_files": entries}, sort_keys=False))
    if entries and not url:
        logger.warning("The MONAI zoo needs an address for files over 25 MB. Give --url, or fill in large_files.yml.")
