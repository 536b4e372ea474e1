"""What a config cannot ask MONAI for: where it lies, and what it says once overlays and overrides are in."""

import inspect
import json
import sys
from types import TracebackType
from typing import Any

from monai.bundle import ConfigWorkflow

from cbct2ct.errors import InputError, user_error
from cbct2ct.memory import tune_memory


def _running_workflow() -> ConfigWorkflow:
    """MONAI hands components no reference to their workflow, but it is always among their callers."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",) and isinstance(frame.f_locals.get("self"), ConfigWorkflow):
            return frame.f_locals["self"]
        frame = frame.f_back
    raise InputError(
        "This part of the config needs a workflow. Use `monai.bundle run` or `monai.bundle.create_workflow`."
    )


def bundle_root() -> str:
    """The folder of the running bundle, whatever the working directory is."""
    return str(_running_workflow().config_root_path.resolve().parent)


def running_config() -> dict[str, Any]:
    """The running config as plain JSON data, with its overlays and overrides."""
    config = {name: value for name, value in _running_workflow().parser.get().items() if name != "_meta_"}
    return json.loads(json.dumps(config, default=str))


def _explain(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    known = user_error(error)
    if known is None:
        return sys.__excepthook__(kind, error, trace)
    sys.stderr.write(f"Error: {known}\n")
    raise SystemExit(known.exit_status)


def explain_errors() -> None:
    """Under `python -m monai.bundle`, take over the process as `cbct2ct` does: its messages, exit status and memory."""
    if getattr(sys.modules["__main__"], "__package__", None) == "monai.bundle":
        sys.excepthook = _explain
        tune_memory()
