"""What one fraction has worked out, kept for the next."""

import hashlib
import pickle
from collections.abc import Callable
from typing import Any


class PlanMemory:
    """What depends only on a planning CT and its plan. Each topic keeps its last inputs' results alone."""

    def __init__(self) -> None:
        self._topics: dict[str, tuple[bytes, dict[Any, Any]]] = {}

    def of(self, topic: str, *inputs: Any) -> dict[Any, Any]:
        """The results for exactly these inputs, to read and to add to."""
        digest, last = hashlib.sha256(pickle.dumps(inputs)).digest(), self._topics.get(topic)
        if not last or last[0] != digest:
            self._topics[topic] = last = digest, {}
        return last[1]

    def __reduce__(self) -> tuple[type, tuple]:
        return PlanMemory, ()  # A worker starts afresh.


def recalled[Result](known: dict[Any, Any], key: Any, work: Callable[[], Result]) -> Result:
    """What is `known` under a key. The first time, `work` gives it."""
    if key not in known:
        known[key] = work()
    return known[key]
