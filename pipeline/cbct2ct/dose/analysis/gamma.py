"""The gamma index of Low et al. (1998), as the distance to the trilinearly interpolated dose, without search steps."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import SimpleITK as sitk

from cbct2ct.core.geometry import applied, index_to_index
from cbct2ct.core.grids import like
from cbct2ct.core.process import timed
from cbct2ct.dose.analysis.nearest import nearest_squared
from cbct2ct.errors import InputError

LARGEST_GAMMA = 2.0
BELOW_CUTOFF = -1.0
_CHUNK_POINTS = 50_000
# Rounding must not fail a point that lies exactly on the limit.
_PASS_UP_TO = 1 + 1e-4
_ON_GRID_MM = 0.01


class Criterion(NamedTuple):
    percent: float
    distance_mm: float

    def __str__(self) -> str:
        return f"{self.percent:g}%/{self.distance_mm:g} mm"


PAPER_CRITERIA = (Criterion(2, 2), Criterion(3, 2), Criterion(3, 3))


@dataclass(frozen=True)
class Gamma:
    """`points` are all reference points at or above the cut-off. `outside_points` of them miss the evaluated grid.

    `image` is on the reference's grid, capped at `LARGEST_GAMMA`, and `BELOW_CUTOFF` elsewhere.
    """

    criterion: Criterion
    pass_percent: float
    points: int
    outside_points: int
    mean_gamma: float
    normalisation_gy: float
    image: sitk.Image

    def record(self) -> dict[str, Any]:
        counts = {"points": self.points, "outside_points": self.outside_points}
        rate = {"criterion": str(self.criterion), "pass_percent": round(self.pass_percent, 4)}
        return rate | counts | {"mean_gamma": round(self.mean_gamma, 4)}


@timed("The gamma index")
def gamma_index(
    reference: sitk.Image,
    evaluated: sitk.Image,
    criterion: Criterion,
    *,
    local: bool = False,
    cutoff_percent: float = 10.0,
    normalisation_gy: float | None = None,
    to_evaluated: sitk.Transform | None = None,
) -> Gamma:
    """Both percentages are of `normalisation_gy`, by default the reference's maximum. `to_evaluated` is rigid."""
    reference_gy = sitk.GetArrayViewFromImage(reference)
    normalisation_gy = float(reference_gy.max()) if normalisation_gy is None else normalisation_gy
    if not (0 < criterion.percent <= 100 and 0 < criterion.distance_mm <= 20 and 0 <= cutoff_percent <= 100):
        raise InputError("A criterion takes up to 100% and 20 mm, both above 0, and the cut-off 0 to 100%.")
    chosen = np.flatnonzero((reference_gy >= cutoff_percent / 100 * normalisation_gy) & (reference_gy > 0))
    if not (chosen.size and 0 < normalisation_gy < np.inf):
        raise InputError("No point of the reference dose reaches the cut-off. Check the dose and its normalisation.")
    evaluated_gy = np.array(sitk.GetArrayViewFromImage(evaluated), np.float32)
    matrix, spacing_mm = index_to_index(reference, evaluated, to_evaluated), np.array(evaluated.GetSpacing()[::-1])
    last, cell = np.array(evaluated_gy.shape) - 1, spacing_mm / criterion.distance_mm

    def measure(part: np.ndarray) -> tuple[np.ndarray, int]:
        places = applied(matrix, np.column_stack(np.unravel_index(part, reference_gy.shape)))
        wanted_gy = reference_gy.ravel()[part].astype(float)
        tolerance_gy = criterion.percent / 100 * (wanted_gy if local else np.full(len(part), normalisation_gy))
        squared = np.full(len(part), LARGEST_GAMMA**2)
        nearest_squared(evaluated_gy, cell, np.ascontiguousarray(places), wanted_gy, tolerance_gy, squared)
        beyond_mm = np.abs(places - places.clip(0, last)) * spacing_mm
        return np.sqrt(squared), int(np.count_nonzero(beyond_mm.max(axis=1) > _ON_GRID_MM))

    with ThreadPoolExecutor(os.cpu_count()) as threads:
        parts, outside = zip(
            *threads.map(measure, np.array_split(chosen, chosen.size // _CHUNK_POINTS + 1)), strict=True
        )
    gammas = np.concatenate(parts)
    if sum(outside) == chosen.size and gammas.min() >= LARGEST_GAMMA:
        raise InputError("The two doses do not overlap. Check that they are in one frame, or give their transform.")
    values = np.full(reference_gy.shape, BELOW_CUTOFF, np.float32)
    values.ravel()[chosen] = gammas
    passed = 100 * float(np.mean(gammas <= _PASS_UP_TO))
    return Gamma(
        criterion, passed, chosen.size, sum(outside), float(gammas.mean()), normalisation_gy, like(values, reference)
    )
