"""Cumulative dose-volume histograms, and the figures read from them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import SimpleITK as sitk

from cbct2ct.core.process import timed
from cbct2ct.errors import InputError

USUAL_METRICS = ("Dmin", "Dmean", "Dmax", "D98", "D95", "D50", "D5", "D2")
_BINS = 4000
_METRIC = re.compile(r"d(min|mean|max)|d(\d+(?:\.\d+)?)(%|cc)?|v(\d+(?:\.\d+)?)(?:gy)?(%|cc)?")


@dataclass(frozen=True, eq=False)
class DVH:
    """Of the part of a structure that the dose grid covers: `share_above[i]` of it gets `doses_gy[i]` or more."""

    volume_cc: float
    in_grid_share: float
    mean_gy: float
    doses_gy: np.ndarray
    share_above: np.ndarray

    def dose_gy(self, share: float) -> float | None:
        """The least dose in the hottest `share`. None if there is not that much."""
        if share > 1:
            return None
        last = int(np.flatnonzero(self.share_above >= share)[-1])
        return float(np.interp(-share, -self.share_above[last : last + 2], self.doses_gy[last : last + 2]))

    def share(self, dose_gy: np.ndarray | float) -> np.ndarray:
        return np.interp(dose_gy, self.doses_gy, self.share_above, left=1, right=0)

    def figure(self, key: str) -> float | None:
        """By a key from `metric_key`."""
        (name, unit), covered_cc = key.split("_"), self.volume_cc * self.in_grid_share
        if not covered_cc:
            return None
        if name in ("dmin", "dmean", "dmax"):
            return float({"dmin": self.doses_gy[0], "dmean": self.mean_gy, "dmax": self.doses_gy[-1]}[name])
        number = float(name[1:].removesuffix("cc").removesuffix("gy"))
        if name.startswith("d"):
            return self.dose_gy(number / (covered_cc if name.endswith("cc") else 100))
        return float(self.share(number)) * (covered_cc if unit == "cc" else 100)

    def figures(self, keys: Iterable[str]) -> dict[str, float | None]:
        known = {"volume_cc": self.volume_cc, "in_grid_percent": 100 * self.in_grid_share}
        found = known | {key: self.figure(key) for key in keys}
        return {key: None if value is None else round(value, 4) for key, value in found.items()}


def metric_key(metric: str) -> str:
    """`D95`, `D2cc`, `V20Gy` and `V20Gy_cc` are `d95_gy`, `d2cc_gy`, `v20gy_percent` and `v20gy_cc`."""
    match = _METRIC.fullmatch(re.sub(r"[\s_\[\]()]", "", metric.lower()))
    named, share, share_unit, dose, volume_unit = match.groups() if match else [None] * 5
    is_relative = volume_unit == "%" and "gy" not in metric.lower()  # V95% is of a prescription, which is not known.
    if not match or is_relative or (share and share_unit != "cc" and float(share) > 100):
        raise InputError(f"{metric!r} is not a known figure. Write Dmean, Dmin, Dmax, D95, D2cc, V20Gy or V20Gy_cc.")
    if dose:
        return f"v{float(dose):g}gy_{'cc' if volume_unit == 'cc' else 'percent'}"
    return f"d{named}_gy" if named else f"d{float(share or 0):g}{'cc' * (share_unit == 'cc')}_gy"


def metric_label(key: str) -> str:
    name, unit = key.split("_")
    return f"{name.capitalize().replace('gy', 'Gy')} {'%' if unit == 'percent' else unit.replace('gy', 'Gy')}"


@timed("A dose-volume histogram")
def dvh_of(dose: sitk.Image, region: sitk.Image, to_dose: sitk.Transform | None = None) -> DVH:
    """The dose is interpolated at each sample of `region`. `to_dose` takes the region's points to the dose's."""
    sampled = sitk.Resample(dose, region, to_dose or sitk.Transform(), sitk.sitkLinear, np.nan, sitk.sitkFloat32)
    gy = sitk.GetArrayViewFromImage(sampled)[sitk.GetArrayViewFromImage(region).view(bool)]
    samples, gy = gy.size, gy[~np.isnan(gy)]
    volume_cc = samples * float(np.prod(region.GetSpacing())) / 1000
    if not gy.size:
        return DVH(volume_cc, 0.0, 0.0, np.zeros(1), np.zeros(1))
    low_gy, high_gy = float(gy.min()), float(gy.max())
    bins = ((gy - np.float32(low_gy)) * np.float32(_BINS / max(high_gy - low_gy, 1e-9))).astype(np.intp)
    counts = np.bincount(bins.clip(max=_BINS - 1, out=bins), minlength=_BINS)
    share_above = 1 - np.r_[0, counts.cumsum()] / gy.size
    doses_gy = np.linspace(low_gy, max(high_gy, low_gy + 1e-9), _BINS + 1)
    return DVH(volume_cc, gy.size / samples, float(gy.mean(dtype=float)), doses_gy, share_above)
