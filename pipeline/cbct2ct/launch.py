"""Running a bundle's config from Python, with checked overlays and overrides. MONAI is imported as late as can be."""

import copy
import difflib
import inspect
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Real
from pathlib import Path
from pydoc import locate
from types import MappingProxyType
from typing import Any

from cbct2ct.cases.case import Case
from cbct2ct.core.process import several, timed
from cbct2ct.errors import InputError, blaming, user_error
from cbct2ct.store import bundles
from cbct2ct.store.records import plain

_SEPARATOR = re.compile("::|#")
_CONFIG_SIGNS = ("$", "@", "%")
_KINDS: dict[str, Any] = {"true or false": bool, "a number": Real, "a list, such as [1,2]": (list, tuple)}
# Settings whose default is null: numbers, and paths, which must never be read as config expressions.
_OPTIONAL_NUMBERS = ("minutes", "epoch_steps", "patch_size", "freeze_norms_from", "workers", "extend_mm")
_COUNTS = ("seed", "workers", "patch_size", "patch_slices", "context_slices", "val_interval", "inference_batch_size")
_PATHS = ("source", "dataset_dir", "output_dir", "initial_run", "site", "ct", "rtstruct", "rtplan", "rtdose", "reg")
_PATHS += ("goals",)  # type: ignore[assignment]


def as_text(words: Sequence[str] | str) -> list[str]:
    """Users' words, spelt so that MONAI yields them unchanged. It would run one that starts with `$`, `@` or `%`."""
    return [
        f"$bytes.fromhex('{word.encode().hex()}').decode()" if word.startswith(_CONFIG_SIGNS) else word
        for word in several(words)
    ]


class BundleConfig:
    """One of a bundle's configs, as a job has set it up.

    An overlay is the name of one of the bundle's, or a file. `overrides` are config text, as `monai.bundle run` takes
    them. `settings` are the job's own arguments, and those that are None keep their default.
    """

    def __init__(
        self,
        root: Path,
        name: str,
        *,
        overlays: Sequence[str | Path] = (),
        overrides: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> None:
        own, self.root, self.overrides = bundles.config_files(root), root, dict(overrides or {})
        self.files = [bundles.config_file(root, name)]
        for overlay in map(str, several(overlays)):
            is_file = overlay not in own and Path(overlay).is_file()
            if is_file and Path(overlay).suffix.lower() not in (".json", ".yaml", ".yml"):
                raise InputError(f"The overlay {overlay} must be a .json or .yaml file.")
            self.files.append(Path(overlay) if is_file else bundles.config_file(root, overlay))
        self.contents = [bundles.read_config_file(file) for file in self.files]
        self.chosen = self.overrides | {name: value for name, value in settings.items() if value is not None}
        # As text, to which a config may add: `$@output_dir + '/logs'`.
        self.chosen |= {name: str(Path(str(self.chosen[name])).absolute()) for name in _PATHS if self._is_path(name)}

    def _is_path(self, name: str) -> bool:
        is_stock = name == "initial_run" and str(self.chosen.get(name)) in bundles.stock_bundles()
        return bool(self.chosen.get(name)) and not is_stock

    def settings(self) -> dict[str, Any]:
        """The config's top level, with the overlays and overrides in."""
        return {name: value for content in (*self.contents, self.chosen) for name, value in content.items()}

    def cases(self) -> tuple[Case, ...] | None:
        """Build the config's `cases` now, to be handed over later. None if only MONAI can work out its arguments."""
        config = self.settings()
        is_patched = any(str(name).startswith(("cases#", "cases::", "+")) for name in config)
        if is_patched or not isinstance(config["cases"], dict):
            return None
        target = locate(config["cases"]["_target_"])
        arguments = {
            name: config.get(value[1:], value) if str(value).startswith("@") else value
            for name, value in config["cases"].items()
            if name != "_target_"
        }
        is_plain = not re.search(r'"[$@%]|_target_', json.dumps(arguments, default=lambda _: None))
        return tuple(target(**arguments)) if is_plain and callable(target) else None

    @contextmanager
    def parsed(self, **built: Any) -> Iterator[Any]:
        """The initialised `ConfigParser`, with the components that are `built` already in their places.

        Users' errors come out unwrapped, and the caller's random state and import path are put back.
        """
        with timed("Importing MONAI"):
            import torch
            from monai.bundle import ConfigParser
            from monai.bundle.utils import merge_kv

        parser, everything = ConfigParser({}), json.dumps([self.contents[1:], self.overrides], default=str)
        for number, content in enumerate(self.contents):
            for name, value in content.items():
                # An overlay may define things for its own use, or for another's.
                is_own = name == "imports" or re.search(rf"[@%]{re.escape(str(name))}\b", everything)
                if self.files[number].parent != self.files[0].parent and (name in parser or not is_own):
                    _check_setting(parser, str(name).removeprefix("+"), value)
                with blaming(f"The setting {name} of {self.files[number].name}", "Check the part that it adds to."):
                    merge_kv(parser, str(name), copy.deepcopy(value))
        for name, value in self.overrides.items():
            _check_setting(parser, name, value)
        parser.update(self.chosen)
        parser.resolve_macro_and_relative_ids()
        told: dict[str, Any] = {"config": MappingProxyType(plain(parser.get()))}
        told["bundle_root"] = str(self.chosen.get("bundle_root", self.root))
        parser.update({name: value for name, value in (told | built).items() if name in parser and value is not None})
        parser.set(bundles.read_metadata(self.root), parser.meta_key)
        gpus = range(torch.cuda.device_count() * torch.cuda.is_available())
        try:
            with bundles.own_scripts(self.root), torch.random.fork_rng(gpus):
                parser.get_parsed_content("initialize", default=None)
                yield parser
        except (RuntimeError, ValueError, ImportError) as error:
            if (known := user_error(error)) is None:
                raise
            raise known from known.__cause__


def _arguments_of(component: dict[str, Any]) -> list[str]:
    """All that a component's class and its parents take, whether or not the config gives it."""
    from monai.bundle import ConfigComponent

    target = locate(str(ConfigComponent(component).resolve_module_name())) if "_target_" in component else None
    makers = [one.__init__ for one in target.__mro__[:-1]] if isinstance(target, type) else [target]  # type: ignore[misc]
    names = [name for maker in makers if callable(maker) for name in inspect.signature(maker).parameters]
    return [*names, *ConfigComponent.non_arg_keys] if names else []


def _check_setting(parser: Any, name: str, value: Any) -> None:
    """MONAI accepts any name and any value in silence."""
    if name not in parser:
        *parents, last = _SEPARATOR.split(name)
        siblings = parser.get("::".join(parents), {})
        known = [*map(str, siblings), *_arguments_of(siblings)] if isinstance(siblings, dict) else []
        if last in known:
            return
        guesses = difflib.get_close_matches(last.replace("-", "_"), known, n=1)
        hint = f"Did you mean {'::'.join([*parents, guesses[0]])}?" if guesses else "See docs/training.md for the list."
        raise InputError(f"The bundle has no setting named {name}. {hint}")
    if isinstance(value, str) and value.startswith(_CONFIG_SIGNS):
        return
    default = 0 if name in _OPTIONAL_NUMBERS and value is not None else parser[name]
    if value is None and name in _OPTIONAL_NUMBERS:
        return
    kinds = [[words for words, kind in _KINDS.items() if isinstance(one, kind)][:1] for one in (default, value)]
    if kinds[0] and kinds[0] != kinds[1]:
        raise InputError(f"The setting {name} takes {kinds[0][0]}, not {value!r}.")
    if name in _COUNTS and not (isinstance(value, int) and 0 <= value < 2**32):
        raise InputError(f"The setting {name} takes a whole number of 0 or more, not {value!r}.")
