"""Settings of the whole process, which only a command may make. The Python API never changes its caller's."""

import atexit
import ctypes
import gc
import io
import os
import platform
import sys
from types import TracebackType

from cbct2ct.errors import user_error

# From glibc's malloc.h.
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8


def tune_process() -> None:
    """Set how this process prints, and how it gets and frees its memory."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A pipe on Windows cannot encode every case's name.
        sys.stdout.reconfigure(errors="backslashreplace")
    # The collector would walk through all of torch's modules again and again, and once more at the end.
    gc.set_threshold(1_000_000)
    # Not beside Triton, which would report its objects as leaked.
    atexit.register(lambda: None if "triton" in sys.modules else gc.freeze())
    # Fresh memory costs a page fault every 4 kB. So pages are large, and freed ones are used again.
    # Only large volumes go back to the system at once: kept, their gaps would add up to gigabytes.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # A core that waits for torch's next operation would spin, and keep it from the case that is being made ready.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    if platform.libc_ver()[0] == "glibc":
        for option, value in (
            (_ARENA_MAX, 1),
            (_TRIM_THRESHOLD, 2**30),
            (_MMAP_THRESHOLD, 32 * 2**20),  # The most before glibc 2.35, which refuses the next.
            (_MMAP_THRESHOLD, 48 * 2**20),
        ):
            ctypes.CDLL(None).mallopt(option, value)


def run_as_command() -> None:
    """Give `python -m monai.bundle` the messages, exit status and memory of `cbct2ct`; elsewhere, do nothing."""
    if getattr(sys.modules["__main__"], "__package__", None) == "monai.bundle":
        sys.excepthook = _explain
        tune_process()
        from cbct2ct.training import explain_errors

        explain_errors()  # For an overlay of an earlier format.


def _explain(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    if (known := user_error(error)) is None:
        return sys.__excepthook__(kind, error, trace)
    sys.stderr.write(f"Error: {known}\n")
    raise SystemExit(known.exit_status)
