"""Settings of the whole process, which only the command may make."""

import atexit
import ctypes
import gc
import io
import os
import platform
import sys
from types import SimpleNamespace

# From glibc's malloc.h.
_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8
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
    # The collector would walk through all of torch's modules again and again, and once more at the end.
    gc.set_threshold(200_000)
    # Not beside Triton, which would report its objects as leaked.
    atexit.register(lambda: None if "triton" in sys.modules else gc.freeze())
    # Fresh memory costs a page fault every 4 kB. So pages are large, and a freed volume's go to the next one.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if platform.libc_ver()[0] == "glibc":
        for option, value in {_MMAP_MAX: 0, _ARENA_MAX: 1, _TRIM_THRESHOLD: 2**31 - 1}.items():
            ctypes.CDLL(None).mallopt(option, value)
