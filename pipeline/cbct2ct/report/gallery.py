"""What the evaluation page keeps of the volumes: a few slices of the worst cases, so memory stays flat."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import SimpleITK as sitk

from cbct2ct.report.pictures import Slice, cut, views_through

CASES_SHOWN = 8
HISTOGRAM_RANGE_HU = (-1100, 1500)
HISTOGRAM_BIN_HU = 10
CT = "CT"


@dataclass(frozen=True)
class Exhibit:
    """One case. `views` (axial, then coronal) and `histograms` are by image, the reference being `CT`."""

    case: str
    mae_hu: float
    views: list[dict[str, Slice]]
    masks: list[Slice]
    histograms: dict[str, np.ndarray]


class Gallery:
    """The worst cases so far, as `exhibits`."""

    def __init__(self) -> None:
        self.exhibits: list[Exhibit] = []

    def offer(self, case: str, mae_hu: float, images: Mapping[str, sitk.Image], mask: sitk.Image) -> None:
        """Keep the case if it is among the worst so far. All images are on the mask's grid."""
        if len(self.exhibits) == CASES_SHOWN and mae_hu <= self.exhibits[-1].mae_hu:
            return
        views = views_through(mask, ["axial", "coronal"], above=0)
        inside = sitk.GetArrayViewFromImage(mask) > 0
        slices = [{name: cut(image, view) for name, image in images.items()} for view in views]
        histograms = {name: _histogram(sitk.GetArrayViewFromImage(image)[inside]) for name, image in images.items()}
        exhibit = Exhibit(case, mae_hu, slices, [cut(mask, view) for view in views], histograms)
        self.exhibits = sorted([*self.exhibits, exhibit], key=lambda kept: -kept.mae_hu)[:CASES_SHOWN]


def _histogram(values_hu: np.ndarray) -> np.ndarray:
    low, high = HISTOGRAM_RANGE_HU
    return np.histogram(values_hu, (high - low) // HISTOGRAM_BIN_HU, (low, high))[0] / values_hu.size
