"""The entry of a node's worker: see `node/worker.py`. It ends as soon as the node does, even if that is killed."""

import gc
import logging
import os
import queue
import signal
import threading
import traceback
from collections.abc import Callable
from functools import partial
from typing import IO, Any

from cbct2ct.cli.process import tune_process
from cbct2ct.core.process import job
from cbct2ct.errors import explained
from cbct2ct.node.turn import Turn
from cbct2ct.node.worker import received, send
from cbct2ct.workflows.course import Courses


class _Steps(logging.Handler):
    """Passes on the steps' times, and where a bug arose. Other records can hold what a planner has typed."""

    def __init__(self, tell: Callable[[str, Any], None]) -> None:
        super().__init__()
        self.tell = tell

    def emit(self, record: logging.LogRecord) -> None:
        if record.exc_info:
            self.tell("log", "".join([f"{record.getMessage()}\n", *traceback.format_tb(record.exc_info[2])]))
        elif record.name == job.__module__:
            self.tell("log", record.getMessage())


def _listen(stream: IO[bytes], requests: queue.SimpleQueue) -> None:
    for request in received(stream):
        requests.put(request)
    os._exit(0)


def main() -> None:
    """Answer the node's requests."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches both, and the node ends this one.
    tune_process()
    # The pipes move aside, so that no library prints into them or reads from them.
    incoming, outgoing = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    requests, lock = queue.SimpleQueue[Any](), threading.Lock()

    def tell(kind: str, content: Any) -> None:
        with lock:
            send(outgoing, (kind, content))

    def fail(error: Exception) -> None:
        logger.debug("The worker failed:", exc_info=error)
        tell("error", explained(error))

    logger = logging.getLogger("cbct2ct")
    logger.handlers, logger.propagate = [_Steps(tell)], False
    logger.setLevel(logging.DEBUG)
    threading.Thread(target=_listen, args=(incoming, requests), daemon=True).start()
    try:
        with job("Starting the worker"):
            courses = Courses(**requests.get())
            courses.conversions.load()
    except Exception as error:
        return fail(error)
    tell("done", None)
    for request in iter(requests.get, None):
        try:
            with job("A patient's turn"):
                tell("done", Turn(request, courses).take(partial(tell, "progress")))
        except Exception as error:
            fail(error)
        gc.collect()  # A case's volumes hang in MONAI's cycles.


if __name__ == "__main__":
    main()
