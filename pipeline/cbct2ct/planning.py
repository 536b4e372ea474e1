"""A planning CT, read and made ready in a thread. The last one is kept, since a patient's fractions share it."""

from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from typing import NamedTuple

import SimpleITK as sitk

from cbct2ct.guidance.patient import patient_alone
from cbct2ct.io.images import Scan, read_image
from cbct2ct.masks.field_of_view import field_of_view
from cbct2ct.registration.moving import MovingCT


class StartedCT(NamedTuple):
    """Registration can begin with `moving`, while the couch is still being taken off for `patient`."""

    moving: Future[MovingCT]
    patient: Future[sitk.Image]


def start_planning_ct(scan: Scan) -> StartedCT:
    started = _started(scan, content_hash := scan.content_hash())
    if any(step.done() and step.exception() for step in started):  # The cause may have passed.
        forget_planning_ct()
        return _started(scan, content_hash)
    return started


def forget_planning_ct() -> None:
    _started.cache_clear()


@lru_cache(maxsize=1)
def _started(scan: Scan, content_hash: str) -> StartedCT:
    beside = ThreadPoolExecutor(1)
    loaded = beside.submit(lambda: (ct := read_image(scan), field_of_view(ct)))
    started = StartedCT(
        beside.submit(lambda: MovingCT.of(*loaded.result())), beside.submit(lambda: patient_alone(*loaded.result()))
    )
    beside.shutdown(wait=False)
    return started
