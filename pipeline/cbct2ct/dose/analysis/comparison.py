"""One patient's doses on the planning CT and on the synthetic CT, in the head-and-neck paper's figures."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cbct2ct.core.findings import Check, Checked
from cbct2ct.dose.analysis.dvh import DVH

TARGET_FIGURES, ORGAN_FIGURES = ("d95_gy", "d2_gy"), ("d50_gy", "dmax_gy")
# A percentage of less than this share of the highest dose would be noise.
_LEAST_SHARE = 0.02


@dataclass(frozen=True)
class StructureDoses:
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

    def rows(self) -> list[dict[str, Any]]:
        """One for each structure and figure, with the synthetic CT's dose less the planning CT's, in its percent."""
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
        return {"case": self.case, "gamma": self.gammas, "structures": self.rows(), **self.findings()}
