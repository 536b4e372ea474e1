"""How a process that is ours alone gets and frees its memory. The Python API never changes its caller's."""

import atexit
import ctypes
import gc
import os
import platform
import sys

# From glibc's malloc.h.
_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8


def tune_memory() -> None:
    # The collector would walk through all of torch's modules again and again, and once more at the end.
    gc.set_threshold(200_000)
    # Not beside Triton, which would report its objects as leaked.
    atexit.register(lambda: None if "triton" in sys.modules else gc.freeze())
    # Fresh memory costs a page fault every 4 kB. So pages are large, and a freed volume's go to the next one.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if platform.libc_ver()[0] == "glibc":
        for option, value in {_MMAP_MAX: 0, _ARENA_MAX: 1, _TRIM_THRESHOLD: 2**31 - 1}.items():
            ctypes.CDLL(None).mallopt(option, value)
