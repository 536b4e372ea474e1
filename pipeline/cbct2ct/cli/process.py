"""Settings of the whole process, which only the command may make."""

import io
import sys
from types import SimpleNamespace

from cbct2ct.memory import tune_memory

# MONAI takes these as optional, and loads them for ultrasound, signals and notebooks.
_NOT_FOR_MONAI = ("scipy.signal", "matplotlib.pyplot")


def import_monai_lightly(*, trains: bool = True) -> None:
    """Half a second sooner; and nearly a second more for a job that never `trains`."""
    stand_ins: dict[str, object] = dict.fromkeys(_NOT_FOR_MONAI)
    if not trains:  # Ignite imports this class, and with it sympy, only to recognise it when it saves a checkpoint.
        stand_ins["torch.distributed.optim"] = SimpleNamespace(ZeroRedundancyOptimizer=type("NeverUsed", (), {}))
    hidden = {name: module for name, module in stand_ins.items() if name not in sys.modules}
    sys.modules.update(hidden)  # type: ignore[arg-type]
    try:
        import monai  # noqa: F401
    finally:
        for name in hidden:
            del sys.modules[name]


def tune_process() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A pipe on Windows cannot encode every case's name.
        sys.stdout.reconfigure(errors="backslashreplace")
    tune_memory()
