"""Cumulative dose-volume histograms, the figures read from them, and those of two doses side by side."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import SimpleITK as sitk

from cbct2ct.core.findings import Check, Checked
from cbct2ct.core.grids import AnyImage
from cbct2ct.core.process import timed
from cbct2ct.errors import InputError

USUAL_METRICS = ("Dmin", "Dmean", "Dmax", "D98", "D95", "D50", "D5", "D2")
_BINS = 4000
# Part of a stored format. They lie closer at both ends, where a goal such as D0.03cc looks.
_PACKED_SHARES = (1 + np.cos(np.linspace(0, np.pi, 601))) / 2
_METRIC = re.compile(r"d(min|mean|max)|d(\d+(?:\.\d+)?)(%|cc)?|v(\d+(?:\.\d+)?)(?:gy)?(%|cc)?")


@dataclass(frozen=True, eq=False)
class DVH:
    """A histogram of the part of a structure in the dose grid: `share_above[i]` of it gets `doses_gy[i]` or more."""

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
        """The share of the volume that gets this dose or more."""
        return np.interp(dose_gy, self.doses_gy, self.share_above, left=1, right=0)

    def scaled(self, factor: float) -> DVH:
        """The histogram of that many times the dose."""
        return replace(self, mean_gy=self.mean_gy * factor, doses_gy=self.doses_gy * factor)

    def packed(self) -> np.ndarray:
        """The histogram as a few hundred numbers, to be stored."""
        doses_gy = np.interp(-_PACKED_SHARES, -self.share_above, self.doses_gy)
        doses_gy[0] = self.doses_gy[0]
        return np.r_[self.volume_cc, self.in_grid_share, self.mean_gy, doses_gy].astype(np.float32)

    @classmethod
    def unpacked(cls, numbers: np.ndarray) -> DVH:
        """Undo `packed`."""
        volume_cc, in_grid_share, mean_gy = numbers[:3].tolist()
        return cls(volume_cc, in_grid_share, mean_gy, numbers[3:].astype(float), _PACKED_SHARES)

    def figure(self, key: str) -> float | None:
        """The figure that a key from `metric_key` names; None if it cannot be had."""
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
        """The volume, its share in the grid, and these figures, rounded."""
        known = {"volume_cc": self.volume_cc, "in_grid_percent": 100 * self.in_grid_share}
        found = known | {key: self.figure(key) for key in keys}
        return {key: None if value is None else round(value, 4) for key, value in found.items()}


def metric_key(metric: str) -> str:
    """Spell `D95`, `D2cc`, `V20Gy` and `V20Gy_cc` as the keys `d95_gy`, `d2cc_gy`, `v20gy_percent` and `v20gy_cc`."""
    match = _METRIC.fullmatch(re.sub(r"[\s_\[\]()]", "", metric.lower()))
    named, share, share_unit, dose, volume_unit = match.groups() if match else [None] * 5
    is_relative = volume_unit == "%" and "gy" not in metric.lower()  # V95% is of a prescription, which is not known.
    if not match or is_relative or (share and share_unit != "cc" and float(share) > 100):
        raise InputError(f"{metric!r} is not a known figure. Write Dmean, Dmin, Dmax, D95, D2cc, V20Gy or V20Gy_cc.")
    if dose:
        return f"v{float(dose):g}gy_{'cc' if volume_unit == 'cc' else 'percent'}"
    return f"d{named}_gy" if named else f"d{float(share or 0):g}{'cc' * (share_unit == 'cc')}_gy"


def metric_label(key: str) -> str:
    """Spell a key as a column's heading, with its unit."""
    name, unit = key.split("_")
    return f"{name.capitalize().replace('gy', 'Gy')} {'%' if unit == 'percent' else unit.replace('gy', 'Gy')}"


def highest_of(dose: AnyImage) -> float:
    """The dose in the hottest voxel."""
    return float(np.asarray(dose).max())


def beam_edge_gy(dose: sitk.Image) -> float:
    """The least dose that counts as within the beams: a tenth of the highest."""
    return 0.1 * highest_of(dose)


@timed("A dose-volume histogram")
def dvh_of(dose: sitk.Image, region: sitk.Image, to_dose: sitk.Transform | None = None) -> DVH:
    """Make the histogram of the dose at each sample of `region`. `to_dose` takes the region's points to the dose's."""
    sampled = sitk.Resample(dose, region, to_dose or sitk.Transform(), sitk.sitkLinear, np.nan, sitk.sitkFloat32)
    return dvh_of_samples(np.asarray(sampled), region)


def dvh_of_samples(sampled_gy: np.ndarray, region: sitk.Image) -> DVH:
    """Make the histogram of a dose that is already on the region's lattice, and NaN beyond its own grid."""
    gy = sampled_gy[sitk.GetArrayViewFromImage(region).view(bool)]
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


TARGET_FIGURES, ORGAN_FIGURES = ("d95_gy", "d2_gy"), ("d50_gy", "dmax_gy")
# A percentage of less than this share of the highest dose would be noise.
_LEAST_SHARE = 0.02


@dataclass(frozen=True)
class StructureDoses:
    """One structure's DVH on the planning CT and on the synthetic CT."""

    name: str
    is_target: bool
    ct: DVH
    sct: DVH


@dataclass(frozen=True)
class CaseDoses(Checked):
    """One patient's gamma results and DVHs."""

    case: str
    gammas: list[dict[str, Any]]
    structures: list[StructureDoses]
    highest_gy: float
    checks: Sequence[Check] = ()
    unmatched: Sequence[str] = ()  # The names that only one of two structure sets has.

    def rows(self) -> list[dict[str, Any]]:
        """Give a row for each structure and figure, with the synthetic CT's dose less the planning CT's, in percent."""
        rows = []
        for one in sorted(self.structures, key=lambda one: not one.is_target):
            for key in TARGET_FIGURES if one.is_target else ORGAN_FIGURES:
                before, after = (curve.figures([key])[key] for curve in (one.ct, one.sct))
                percent = None
                if before is not None and after is not None and before > _LEAST_SHARE * self.highest_gy:
                    percent = round(100 * (after - before) / before, 3)
                row = {"case": self.case, "name": one.name, "kind": "target" if one.is_target else "organ"}
                inside = round(100 * min(one.ct.in_grid_share, one.sct.in_grid_share), 1)
                figures = {"ct_gy": before, "sct_gy": after, "difference_percent": percent, "in_grid_percent": inside}
                rows.append(row | {"figure": key.removesuffix("_gy").capitalize()} | figures)
        return rows

    def record(self) -> dict[str, Any]:
        """The case as JSON gives it."""
        return {
            "case": self.case,
            "gamma": self.gammas,
            "structures": self.rows(),
            "unmatched": self.unmatched,
            **self.findings(),
        }
