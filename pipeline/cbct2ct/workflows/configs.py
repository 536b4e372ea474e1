"""Running a bundle's config from Python, with overlays and overrides that have been checked."""

import difflib
import json
import logging
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Real
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser, ConfigWorkflow

from cbct2ct.errors import InputError, user_error
from cbct2ct.io import bundle

_SEPARATOR = re.compile("::|#")
_CONFIG_SIGNS = ("$", "@", "%")
_KINDS: dict[str, Any] = {"true or false": bool, "a number": Real, "a list, such as [1,2]": (list, tuple)}
# Settings whose default is null: numbers, and paths, which must never be read as config expressions.
_OPTIONAL_NUMBERS = ("minutes", "epoch_steps", "patch_size", "freeze_norms_from", "workers", "extend_mm")
_COUNTS = ("seed", "workers", "patch_size", "context_slices", "val_interval", "inference_batch_size")
_PATHS = ("source", "dataset_dir", "output_dir", "initial_run", "site", "ct", "rtstruct", "rtplan", "rtdose")


def as_text(words: Sequence[str]) -> list[str]:
    """Users' words, spelt so that MONAI yields them unchanged. It would run one that starts with `$`, `@` or `%`."""
    return [
        f"$bytes.fromhex('{word.encode().hex()}').decode()" if word.startswith(_CONFIG_SIGNS) else word
        for word in words
    ]


@contextmanager
def bundle_workflow(
    root: Path,
    config: str,
    *,
    run_id: str,
    overlays: Sequence[str | Path] = (),
    overrides: Mapping[str, Any] | None = None,
    **settings: Any,
) -> Iterator[ConfigWorkflow]:
    """The initialised workflow, as `monai.bundle run` would make it. Users' errors come out unwrapped.

    An overlay is the name of one of the bundle's, or a file. `settings` that are None are left at their default.
    """
    files = [bundle.config_file(root, config)]
    own = bundle.config_files(root)
    for overlay in overlays:
        if str(overlay) in own or not Path(overlay).is_file():
            files.append(bundle.config_file(root, str(overlay)))
        else:
            _check_overlay(files, Path(overlay))
            files.append(Path(overlay))
    for file in files:
        bundle.read_config_file(file)
    parser = ConfigParser(ConfigParser.load_config_files(files))
    chosen = dict(overrides or {})
    for name, value in chosen.items():
        _check_setting(parser, name, value)
    chosen |= {name: value for name, value in settings.items() if value is not None}
    paths = {name: Path(str(chosen[name])) for name in _PATHS if chosen.get(name)}
    if str(paths.get("initial_run")) in bundle.stock_bundles():
        del paths["initial_run"]  # A name, which `find_bundle` looks up.
    chosen |= {name: path.absolute() for name, path in paths.items()}
    logging.getLogger("monai.bundle.workflows").setLevel(logging.ERROR)  # It remarks on each file's folder.
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            workflow = ConfigWorkflow(
                [str(file) for file in files],
                logging_file=False,
                run_id=run_id,
                workflow_type="train" if config == "train" else "infer",
                **chosen,
            )
        workflow.initialize()
        yield workflow
    except RuntimeError as error:
        if (known := user_error(error)) is None:
            raise
        raise known from None


def _check_overlay(earlier: Sequence[Path], overlay: Path) -> None:
    if overlay.suffix.lower() not in (".json", ".yaml", ".yml"):
        raise InputError(f"The overlay {overlay} must be a .json or .yaml file.")
    parser, content = ConfigParser(ConfigParser.load_config_files(earlier)), bundle.read_config_file(overlay)
    for name, value in content.items():
        if f"@{name}" not in json.dumps(content, default=str):  # An overlay may define things for its own use.
            _check_setting(parser, str(name).removeprefix("+"), value)


def _check_setting(parser: ConfigParser, name: str, value: Any) -> None:
    """MONAI accepts any name and any value in silence."""
    if name not in parser:
        *parents, last = _SEPARATOR.split(name)
        siblings = parser.get("::".join(parents), {})
        known = [str(key) for key in siblings] if isinstance(siblings, dict) else []
        guesses = difflib.get_close_matches(last.replace("-", "_"), known, n=1)
        hint = f"Did you mean {'::'.join([*parents, guesses[0]])}?" if guesses else "See docs/training.md for the list."
        raise InputError(f"The bundle has no setting named {name}. {hint}")
    if isinstance(value, str) and value.startswith(_CONFIG_SIGNS):
        return
    default = 0 if name in _OPTIONAL_NUMBERS and value is not None else parser[name]
    if value is None and name in _OPTIONAL_NUMBERS:
        return
    wanted, given = (
        next((words for words, kind in _KINDS.items() if isinstance(v, kind)), None) for v in (default, value)
    )
    if wanted and wanted != given:
        raise InputError(f"The setting {name} takes {wanted}, not {value!r}.")
    if name in _COUNTS and not (isinstance(value, int) and 0 <= value < 2**32):
        raise InputError(f"The setting {name} takes a whole number of 0 or more, not {value!r}.")
