"""The process that converts. It keeps the network loaded, and a case that ends it leaves the node running."""

import pickle
import queue
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import IO, Any, Literal

from cbct2ct.errors import Cbct2ctError

# `log` and `progress` may come at any time. `done` or `error` ends each request, and the start.
type Message = tuple[Literal["log", "progress", "done", "error"], Any]
MOST_SILENCE_S = 1800.0  # Each step of a conversion is heard of.


class WorkerEndedError(Cbct2ctError):
    """The process ended, or fell silent and was ended."""


def send(stream: IO[bytes], content: object) -> None:
    """Pass something to the process at the pipe's other end, which is always our own."""
    stream.write(pickle.dumps(content))
    stream.flush()


def received(stream: IO[bytes]) -> Iterator[Any]:
    """All that comes through a pipe until it closes."""
    with suppress(EOFError, OSError, pickle.UnpicklingError), stream:
        while True:
            yield pickle.load(stream)


class Worker:
    """Starts the process when it is needed. `options` are those of `Courses`."""

    def __init__(self, options: Mapping[str, Any], log: Callable[[str], None]) -> None:
        self.options, self.log = dict(options), log
        self._process: subprocess.Popen | None = None
        self._messages: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self._lock, self._is_stopped = threading.Lock(), False

    def start(self) -> None:
        """Wait until the network is loaded, unless it is."""
        with self._lock:
            if self._is_stopped:
                raise WorkerEndedError("The node was stopped.")
            if self._process and self._process.poll() is None:
                return
            self._end()
            command = [sys.executable, "-P", "-m", "cbct2ct.cli.worker"]
            process = self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            self._messages = queue.SimpleQueue()
        threading.Thread(target=_pass_on, args=(process.stdout, self._messages), daemon=True).start()
        self._answer_to(self.options, lambda _: None)

    def ask(self, request: object, on_progress: Callable[[Any], None]) -> Any:
        """Have a request done, and give its result."""
        self.start()
        return self._answer_to(request, on_progress)

    def stop(self) -> None:
        """End the process for good. What it was writing never appears, and is redone at the next start."""
        with self._lock:
            self._is_stopped = True
            self._end()

    def _answer_to(self, request: object, on_progress: Callable[[Any], None]) -> Any:
        with suppress(OSError, ValueError, queue.Empty):
            if (process := self._process) and process.stdin:
                send(process.stdin, request)
            while message := self._messages.get(timeout=MOST_SILENCE_S):
                kind, content = message
                if kind == "done":
                    return content
                if kind == "error":
                    raise content
                (self.log if kind == "log" else on_progress)(content)
        with self._lock:
            self._end()
        raise WorkerEndedError("The conversion ended abruptly, as when the memory runs out.")

    def _end(self) -> None:
        if process := self._process:
            process.kill()
            process.wait()
            with suppress(OSError):
                process.stdin.close()  # type: ignore[union-attr]


def _pass_on(stream: IO[bytes], messages: queue.SimpleQueue) -> None:
    for message in received(stream):
        messages.put(message)
    messages.put(None)
