"""How much of a scan's length holds an image, from as few slices as possible."""

import bisect
from collections.abc import Callable

import numpy as np

from cbct2ct.errors import InputError
from cbct2ct.io.contents import Contents
from cbct2ct.units import AIR_HU

_PROBES = (0.5, 0.25, 0.75, 0.125, 0.375, 0.625, 0.875, 0, 1)
# A listing compares this many repeated slices in all. Reading a series compares every one.
_MAX_REPEATS_COMPARED = 1000


def usable_length_mm(read_slice: Callable[[int], np.ndarray], count: int, spacing_mm: float) -> float:
    """From the first slice that is not blank to the last, on the premise that the blank ones are at the ends."""

    def filled(number: int) -> bool:
        hu = read_slice(number)
        return bool(hu.max() > max(hu.min(), AIR_HU))

    inside = next(filter(filled, (round(share * (count - 1)) for share in _PROBES)), None)
    if inside is None:
        return 0.0
    first = 0 if filled(0) else bisect.bisect_left(range(inside), True, key=filled)
    last = (
        count if filled(count - 1) else bisect.bisect_left(range(count), True, lo=inside, key=lambda n: not filled(n))
    )
    return round((last - first) * spacing_mm, 2)


def series_survey(contents: Contents) -> dict[str, tuple[float | None, str | None]]:
    """By series id: the usable length, or the problem that its pixels show."""
    if not contents.stacks:
        return {}
    from cbct2ct.io.dicom.pixels import PixelReader  # pydicom is slow to import.

    surveys: dict[str, tuple[float | None, str | None]] = {}
    budget = _MAX_REPEATS_COMPARED
    with PixelReader() as reader:
        for identifier, stack in contents.stacks.items():
            try:
                for plane in stack.planes:
                    if 1 < len(plane) <= budget:
                        budget -= len(plane) - 1
                        reader.read_plane(plane, name=f"Series {identifier}")
                slices = [plane[0] for plane in stack.planes]
                length_mm = usable_length_mm(
                    lambda number: reader.read_hu(slices[number]),  # noqa: B023 (called at once)
                    len(slices),
                    stack.grid.spacing_mm[2],
                )
                surveys[identifier] = None if stack.unevenness else length_mm, None
            except InputError as error:
                surveys[identifier] = None, str(error)
    return surveys
