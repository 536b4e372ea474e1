"""The names of the mask methods, and whether each can run on this machine."""

from cbct2ct.errors import InputError
from cbct2ct.io import totalsegmentator

AUTO, THRESHOLD, NETWORK, EXTERNAL, FILE = "auto", "threshold", "totalsegmentator", "external", "file"
TASK_OF_METHOD = {NETWORK: totalsegmentator.DEFAULT_TASK} | {f"{NETWORK}:{t}": t for t in totalsegmentator.TASKS}
_METHODS = (AUTO, THRESHOLD, *TASK_OF_METHOD, EXTERNAL, FILE)


def is_method(text: str) -> bool:
    return text.strip().lower() in _METHODS


def resolve_method(method: str) -> str:
    """The canonical name of a method that can run here. Call it before the first case, and keep the answer."""
    name = str(method).strip().lower()
    if name not in _METHODS:
        raise InputError(f"{method} is not a mask method. Choose from {', '.join(_METHODS)}.")
    if name == AUTO:
        return THRESHOLD if totalsegmentator.what_is_missing(totalsegmentator.DEFAULT_TASK) else NETWORK
    if task := TASK_OF_METHOD.get(name):
        totalsegmentator.require(task)
        return NETWORK if task == totalsegmentator.DEFAULT_TASK else name
    return name
