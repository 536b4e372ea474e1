"""What a job knows of its process, and what it changes there for as long as it runs."""

import ctypes
import logging
import os
import platform
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

logger = logging.getLogger(__name__)

LARGE_VOXELS = 15e6


def rank_and_world_size() -> tuple[int, int]:
    """This process's place among those that `torchrun` started, and their number."""
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def is_first_rank() -> bool:
    """Whether this is the process that writes what all share."""
    return rank_and_world_size()[0] == 0


def silent_logger() -> logging.Logger:
    """A logger to hand to a library that would repeat our errors. It is no part of the caller's logging."""
    return logging.Logger("silent", logging.CRITICAL + 1)


@contextmanager
def timed(step: str) -> Iterator[None]:
    """Log how long a block or a function takes, at the level that `--verbose` shows."""
    started = time.perf_counter()
    yield
    logger.debug("%7.2f s  %s", time.perf_counter() - started, step)


@contextmanager
def job(name: str) -> Iterator[None]:
    """Time an entry point. Until it ends, pydicom's complaints are muted: they can quote a patient's name."""
    pydicom_log, mute = logging.getLogger("pydicom"), logging.Filter("none of its records")
    pydicom_log.addFilter(mute)
    try:
        with warnings.catch_warnings(), timed(name):
            warnings.filterwarnings("ignore", module=r"pydicom\.")
            yield
    finally:
        pydicom_log.removeFilter(mute)


def give_back_memory(voxels: int) -> None:
    """For a large scan, have glibc return the gaps in its heap: none of its volumes would fit into one."""
    if voxels > LARGE_VOXELS and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def several(given: Any) -> list[Any]:
    """An argument as a list. One word or path is a list of one, and not of its letters."""
    return list(given) if isinstance(given, list | tuple) else [given]
