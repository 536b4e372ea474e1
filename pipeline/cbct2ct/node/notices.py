"""What concerns the node and no case, for the log and the worklist."""

import logging
import threading
import time
from typing import NamedTuple

from cbct2ct.store.node import RECENT_S

_MOST = 20

logger = logging.getLogger(__name__)


class Notice(NamedTuple):
    """Something that happened, how often, and when it last did."""

    message: str
    times: int
    at: float


class Notices:
    """The latest notices. One that repeats is counted, and logged once."""

    def __init__(self) -> None:
        self._notices: dict[str, Notice] = {}
        self._lock = threading.Lock()

    def add(self, message: str, *, about: str = "") -> None:
        """Tell of something. What is `about` a lasting state replaces the last word on it."""
        with self._lock:
            earlier = self._notices.pop(about or message, None)
            times = 1 if about or not earlier else earlier.times + 1
            self._notices[about or message] = Notice(message, times, time.time())
            if len(self._notices) > _MOST:
                del self._notices[next(iter(self._notices))]
        if not earlier or earlier.message != message:
            logger.warning("%s", message)

    def clear(self, about: str) -> None:
        """A lasting state has ended."""
        with self._lock:
            self._notices.pop(about, None)

    def recent(self) -> list[Notice]:
        """Those of the last three days, the latest first."""
        with self._lock:
            return [one for one in reversed(self._notices.values()) if time.time() - one.at < RECENT_S]
