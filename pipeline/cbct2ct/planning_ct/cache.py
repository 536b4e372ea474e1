"""Planning CTs, read and made ready in threads."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import SimpleITK as sitk

from cbct2ct.core.findings import Check
from cbct2ct.core.interpolation import linear_at
from cbct2ct.core.memory import PlanMemory
from cbct2ct.io.images import Scan, read_image
from cbct2ct.masks.field_of_view import field_of_view
from cbct2ct.planning_ct.patient import patient_alone
from cbct2ct.planning_ct.values import check_ct_values
from cbct2ct.registration.volumes import MovingCT


class StartedCT(NamedTuple):
    """A CT on its way. Registration can begin with `moving`, while the couch is still being taken off for `patient`."""

    moving: Future[MovingCT]
    patient: Future[sitk.Image]
    checks: Future[list[Check]]
    memory: PlanMemory


class PlanningCTCache:
    """Keeps the last planning CT, since a patient's fractions share it. A `lasting` one outlives a batch."""

    def __init__(self) -> None:
        self.lasting = False
        self._last: tuple[object, StartedCT] | None = None

    def start(self, scan: Scan) -> StartedCT:
        """Begin on `scan`, unless that has been done since its files last changed."""
        key, last = (scan, id(scan.image), scan.state()), self._last
        # The cause of a failure may have passed.
        if last and last[0] == key and not any(step.done() and step.exception() for step in last[1][:3]):
            return last[1]
        self._last = last = None  # Frees its volumes first.
        # numba imports on its first call. In a thread, that would break MONAI's walk through the imported modules.
        linear_at(np.zeros((2, 2, 2)), np.zeros((3, 1)))
        beside = ThreadPoolExecutor(2)
        loaded = beside.submit(lambda: (ct := read_image(scan), field_of_view(ct)))
        moving = beside.submit(lambda: MovingCT.of(*loaded.result()))
        checks = beside.submit(lambda: check_ct_values(*loaded.result()))
        patient = beside.submit(lambda: patient_alone(*loaded.result(), compact=True))
        started = StartedCT(moving, patient, checks, PlanMemory())
        beside.shutdown(wait=False)
        self._last = key, started
        return started

    def __reduce__(self) -> tuple[type, tuple]:
        return PlanningCTCache, ()  # A worker gets an empty one, since threads cannot travel.

    def release(self) -> None:
        """At the end of a batch, let the last CT go."""
        if not self.lasting:
            self._last = None
