"""Which structure of one set is which of another, after an import has shortened or changed their names."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_LEAST_CUT_NAME = 14  # Some systems cut names to 16 characters, and may end them with a number.
_SAME_PLACE_MM, _SAME_SIZE_SHARE = 30.0, 0.25


class Landmark(NamedTuple):
    """A structure's name, its centre in a frame that both sets share, and the side of a cube of its volume."""

    name: str
    centre_mm: Sequence[float]
    size_mm: float


def matched(first: Sequence[Landmark], second: Sequence[Landmark]) -> dict[int, int]:
    """Pair two sets one to one, by index: by name, then by its letters, then by their start. The likest go first."""
    trials = []
    for one, (name, centre_mm, size_mm) in enumerate(first):
        for other, (other_name, other_mm, other_size_mm) in enumerate(second):
            apart_mm = float(np.linalg.norm(np.subtract(centre_mm, other_mm)))
            unlike_mm = abs(size_mm - other_size_mm)
            is_alike = apart_mm < _SAME_PLACE_MM and unlike_mm <= _SAME_SIZE_SHARE * size_mm
            if (rank := _likeness(name, other_name)) is not None and (rank < 2 or is_alike):
                trials.append((rank, apart_mm + unlike_mm, one, other))
    pairs: dict[int, int] = {}
    for _, _, one, other in sorted(trials):
        if one not in pairs and other not in pairs.values():
            pairs[one] = other
    return pairs


def _likeness(name: str, other: str) -> int | None:
    """0 for one name, 1 for the same letters and digits, and 2 if one was cut short or given a copy's number."""
    if name == other:
        return 0
    short, long = sorted((name.casefold(), other.casefold()), key=len)
    plain = [re.sub(r"[^\w+]|_", "", each) for each in (short, long)]
    if plain[0] == plain[1]:
        return 1
    is_cut = len(short) >= _LEAST_CUT_NAME and plain[1].startswith(plain[0])
    return 2 if is_cut or re.fullmatch(re.escape(short) + r"([ _]\d| ?\(\d\))", long) else None
