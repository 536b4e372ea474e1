"""The code that an export carries in `scripts/`, so that it runs where cbct2ct is not installed."""

import ast
import json
import re
import sys
from collections.abc import Iterator, Mapping
from importlib.metadata import distribution, packages_distributions
from importlib.util import resolve_name
from pathlib import Path
from typing import Any

import cbct2ct
from cbct2ct.errors import InputError
from cbct2ct.io.atomic import write_text
from cbct2ct.store.bundles import SCRIPTS
from cbct2ct.store.migration import EXPORTED, INSTALLED, SCRIPTS_PATH, naming

_PACKAGE = Path(cbct2ct.__file__).parent
# What modules open or start, and no import shows.
_DATA_FILES = ("report/templates/*.html", "report/templates/*.js", "io/totalsegmentator_job.py")
# What MONAI and torch import only when it is needed.
_INDIRECT_PACKAGES = ("einops", "fire", "tensorboard", "yaml")
_OUR_IMPORT = re.compile(rf"^(\s*(?:from|import)) {INSTALLED}\b", re.MULTILINE)
# MONAI puts a bundle's folder on the import path only in `run`, and never tells a config where it lies. So this is
# `cbct2ct.training.bundle_root`, which cannot be imported yet, in one expression.
_FIND_ROOT = (
    "$next((str(frame.f_locals['self'].config_root_path.resolve().parent) for frame, _ in traceback.walk_stack(None) "
    "if isinstance(frame.f_locals.get('self'), monai.bundle.ConfigWorkflow)), '.')"
)


def standalone(config: Mapping[str, Any]) -> dict[str, Any]:
    """A config that names the export's own code and, unless it is an overlay, finds that from any working folder."""
    config, path = naming(EXPORTED, dict(config)), f"@{SCRIPTS_PATH}"
    if "bundle_root" not in config:
        return dict(config)

    def after_path(item: Any) -> Any:
        return {"_requires_": path} | item if isinstance(item, dict) and "_target_" in item else item

    config = {name: after_path(item) for name, item in config.items()}
    config["initialize"] = list(map(after_path, config.get("initialize", ())))
    config["run"] = [path, *config["run"]] if isinstance(config["run"], list) else config["run"]
    return config | {
        "bundle_root": _FIND_ROOT,
        SCRIPTS_PATH: "$str(@bundle_root) in sys.path or sys.path.insert(1, str(@bundle_root))",
        f"{SCRIPTS_PATH}_imports": ["$import sys", "$import traceback"],
    }


def write_scripts(folder: Path, *, run: Path, configs: Any) -> dict[str, str]:
    """Copy the modules that `configs` need, ours and the `run`'s own. Returns their packages on PyPI, with versions."""
    wanted, seen, outside = set(_named_modules(configs)), set[str](), set(_INDIRECT_PACKAGES)
    while wanted:
        seen.add(name := wanted.pop())
        top, *parts = name.split(".")
        if top not in (INSTALLED, SCRIPTS):
            outside.add(top)
            continue
        path = Path(_PACKAGE if top == INSTALLED else run / SCRIPTS, *parts)
        if top == INSTALLED and parts == ["bundles"]:  # An export holds no stock bundle.
            write_text(folder / SCRIPTS / INSTALLED / "bundles" / "__init__.py", "")
        elif file := next(filter(Path.is_file, (path / "__init__.py", path.with_suffix(".py"))), None):
            _copy(file, folder, run)
            package = name if file.name == "__init__.py" else name.rpartition(".")[0]
            wanted |= set(_imports(ast.parse(file.read_bytes()), package)) - seen
        wanted |= {name.rpartition(".")[0] or top} - seen
    for file in (file for pattern in _DATA_FILES for file in _PACKAGE.glob(pattern)):
        _copy(file, folder, run)
    return _versions(outside - sys.stdlib_module_names)


def _copy(file: Path, folder: Path, run: Path) -> None:
    place = Path(SCRIPTS, INSTALLED, file.relative_to(_PACKAGE)) if file.is_relative_to(_PACKAGE) else None
    write_text(folder / (place or file.relative_to(run)), _OUR_IMPORT.sub(rf"\1 {EXPORTED}", file.read_text("utf-8")))


def _named_modules(configs: Any) -> Iterator[str]:
    """The dotted names in targets, in imports, and of our own code in expressions."""
    text = json.dumps(configs)
    yield from re.findall(r'"_target_": "(\w+\.[\w.]+)"', text)
    for statement in re.findall(r'"\$((?:import|from) [^"]+)"', text):
        yield from _imports(ast.parse(statement), "")
    for expression in re.findall(r'"\$[^"]+"', text):
        yield from re.findall(rf"(?<![\w.@])(?:{INSTALLED}|{SCRIPTS})\.[\w.]*\w", expression)


def _imports(node: ast.AST, package: str) -> Iterator[str]:
    """What a module imports as it runs. A name after `from` may be a module too."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        module = resolve_name("." * node.level + (node.module or ""), package)
        yield from (f"{module}.{alias.name}" for alias in node.names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            if not isinstance(child, ast.expr):  # No expression holds an import.
                yield from _imports(child, package)


def _versions(modules: set[str]) -> dict[str, str]:
    makers, versions = packages_distributions(), {}
    for module in sorted(modules):
        package = distribution(makers[module][0]) if module in makers else None
        if not package or '"dir_info"' in (package.read_text("direct_url.json") or ""):
            raise InputError(
                f"The run needs the module {module}, which is not from PyPI, so the export could not run elsewhere. "
                f"Put it in the run's {SCRIPTS}/ folder, and name it there as {SCRIPTS}.{module}."
            )
        versions[package.name] = package.version.split("+")[0]
    return versions
