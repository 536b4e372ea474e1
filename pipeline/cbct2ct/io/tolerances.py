"""A clinic's tolerances for commissioning: the defaults, then the site file's, then those that are given."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import yaml

from cbct2ct.errors import InputError
from cbct2ct.io.site import number_of, place_of, settings_of, site_document

DEFAULT = "default"


@dataclass(frozen=True)
class Tolerance:
    """A value, what it applies to, and who chose it. A gamma criterion is text, and has no `unit`."""

    value: float | str
    unit: str
    meaning: str
    set_by: str = DEFAULT

    @property
    def text(self) -> str:
        """The value with its unit."""
        return f"{self.value:g} {self.unit}" if self.unit else str(self.value)


# Our own choice, and from no guideline.
DEFAULTS = {
    "patients": Tolerance(5, "patients", "Least size of the cohort"),
    "days_apart": Tolerance(1, "d", "Time between CBCT and reference CT"),
    "soft_tissue_hu": Tolerance(20, "HU", "Bias in soft tissue"),
    "bone_hu": Tolerance(100, "HU", "Bias in spongy and in dense bone"),
    "lung_hu": Tolerance(50, "HU", "Bias in lung"),
    "mae_hu": Tolerance(60, "HU", "Mean absolute error (MAE) in the body"),
    "gamma": Tolerance("2%/2 mm", "", "Gamma criterion, synthetic against reference CT"),
    "gamma_pass_percent": Tolerance(95, "%", "Least pass rate of both gamma tests"),
    "target_percent": Tolerance(2, "%", "A target's D95 and D2, synthetic against reference CT"),
    "organ_percent": Tolerance(5, "%", "An organ's D50 and Dmax, as a share of the highest dose"),
    "estimate_gamma": Tolerance("3%/3 mm", "", "Gamma criterion, estimate against recalculation"),
    "estimate_target_percent": Tolerance(3, "%", "A target's D95 and D2, estimate against recalculation"),
    "constancy_hu": Tolerance(5, "HU", "Mean absolute change since an earlier commissioning"),
}


def read_tolerances(site: Path | str | None, given: Mapping[str, float | str] | None = None) -> dict[str, Tolerance]:
    """Every tolerance by its name."""
    tolerances = dict(DEFAULTS)
    if site and (node := site_document(path := Path(site)).get("commissioning")):
        if not isinstance(node, yaml.MappingNode):
            raise InputError(f"{place_of(node, path)}: under commissioning, write lines such as 'bone_hu: 100'.")
        own = settings_of(node, path, list(DEFAULTS), nested=(), aliases={})
        tolerances |= {name: _tolerance(name, text, "site file", path) for name, text in own.items()}
    for word, value in (given or {}).items():
        if (name := word.strip().lower().replace("-", "_")) not in DEFAULTS:
            raise InputError(f"{word!r} is not a tolerance. The tolerances are {', '.join(DEFAULTS)}.")
        tolerances[name] = _tolerance(name, str(value).strip(), "option", "The call")
    return tolerances


def _tolerance(name: str, text: str, set_by: str, where: object) -> Tolerance:
    unit, meaning = DEFAULTS[name].unit, DEFAULTS[name].meaning
    if not unit:
        return Tolerance(text, unit, meaning, set_by)
    value = number_of(name, text, f"{unit}|days?", f"a number ({unit})", where=where)
    if (value <= 0 and name != "days_apart") or (unit == "%" and value > 100):
        raise InputError(f"{where} has the {name} {text!r}. Give more than 0, and at most 100 for a percentage.")
    return Tolerance(value, unit, meaning, set_by)
