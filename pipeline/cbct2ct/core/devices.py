"""The processor that torch computes on."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import torch

from cbct2ct.errors import InputError

logger = logging.getLogger(__name__)

_MOST_THREADS = 8  # Each holds its own item's memory.


def choose_device(name: str | None = None) -> torch.device:
    """The named device, where `cuda` is this rank's GPU. By default that GPU if it works, and otherwise the CPU."""
    own_gpu = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    if name is None:
        if not torch.cuda.is_available():
            return torch.device("cpu")
        if "LOCAL_RANK" not in os.environ and not _computes(own_gpu):  # Ranks cannot mix GPUs and CPUs.
            logger.info("This build of torch cannot compute on the GPU, so the CPU is used.")
            return torch.device("cpu")
    name = own_gpu if name in (None, "cuda") else str(name)
    if not _computes(name):
        raise InputError(f"The device {name} is not available here. Use `--device cpu`, or one process a GPU.")
    return torch.device(name)


def on_each_core[Item, Result](work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Like `map`, with torch's cores shared out among the items. That is faster than sharing each operation out."""
    cores = torch.get_num_threads()
    threads = min(cores, _MOST_THREADS)
    try:
        with ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(cores // threads,)) as pool:
            yield from pool.map(work, items, buffersize=2 * threads)
    finally:
        torch.set_num_threads(cores)  # It is also the default of threads yet to come.


def _computes(name: str) -> bool:
    """A GPU that is older than torch's build still hands out memory, but runs no kernel."""
    try:
        return (torch.ones(1, device=name) + 1).item() == 2
    except AssertionError, RuntimeError:
        return False
