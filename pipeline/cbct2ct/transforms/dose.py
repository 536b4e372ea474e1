"""The planning system's part of a case: its contours on the synthetic CT, and the day's dose."""

from collections.abc import Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
import SimpleITK as sitk
from monai.config import KeysCollection

from cbct2ct.cases.treatment import read_planning_structures, read_treatment
from cbct2ct.checks.dose import NO_ESTIMATE
from cbct2ct.core.findings import worst
from cbct2ct.core.grids import matrix_of, moved
from cbct2ct.core.units import FROM_CBCT
from cbct2ct.dose.carry import carry_structures
from cbct2ct.dose.engine.kernel import beam_quality
from cbct2ct.errors import InputError
from cbct2ct.io.site import read_site
from cbct2ct.store.results import CarriedContours
from cbct2ct.transforms.keys import CaseTransform, Data, to_image, to_meta_tensor


class LoadTreatmentd(CaseTransform):
    """Adds the `structures` that were chosen for the case and, with `dose`, its `treatment`.

    An `isocentre`, as X, Y, Z in the CBCT or as `fit`, places the plan in place of the case's own files.
    """

    def __init__(self, keys: KeysCollection, *, dose: bool, isocentre: Any, allow_missing_keys: bool = False) -> None:
        super().__init__(keys, allow_missing_keys)
        is_point = isinstance(isocentre, list | tuple) and [isinstance(mm, Real) for mm in isocentre] == [True] * 3
        if not (isocentre in (None, "fit") or (is_point and np.isfinite(isocentre).all())):
            raise InputError(f"The isocentre must be X,Y,Z in mm, or fit; not {isocentre!r}.")
        self.dose, self.isocentre = dose, isocentre

    def _changes(self, data: Mapping, key: str) -> Data:
        case = data[key]
        found: Data = {"structures": read_planning_structures(case)} if case.structure_set else {}
        if not (self.dose and case.plan):
            return found
        from cbct2ct.dose.estimate.day import overrides_in_use  # Loads numba.

        treatment = read_treatment(case)
        overrides_in_use(found["structures"].structures, treatment.beams)  # Refused now, before the work.
        for beam in treatment.beams:
            beam_quality(beam.energy_mv, unflattened=beam.unflattened)
        if self.isocentre == "fit":
            treatment = replace(treatment, placed_by="fit", place=None)
        elif self.isocentre:
            treatment = replace(treatment, placed_by="given", place=np.array(self.isocentre, float))
        return found | {"treatment": treatment}


class CarryContoursd(CaseTransform):
    """Adds `contours`: the planning structures on the synthetic CT's slices, and the day's outline. For DICOM only."""

    def __init__(self, keys: KeysCollection, *, deform_targets: bool, allow_missing_keys: bool = False) -> None:
        super().__init__(keys, allow_missing_keys)
        self.deform_targets = deform_targets

    def _changes(self, data: Mapping, key: str) -> Data:
        if not ("structures" in data and "planning" in data and data["case"].cbct.is_dicom):
            return {}
        planning, found = data["planning"], data["structures"]
        to_cbct = planning.rigid.GetInverse() if data["facts"].get("frame") == "ct" else sitk.Transform()
        seen, sct = to_image(data["cbct_frame_source"]) == FROM_CBCT, to_image(data[key])
        contours, records, checks = carry_structures(
            found.structures, sct, planning, to_cbct=to_cbct, seen=seen, deform_targets=self.deform_targets
        )
        kept = {one.number for one in contours}
        left_out = [*(one.name for one in found.structures if one.number not in kept), *found.skipped]
        facts = {"contours": CarriedContours(carried=records, left_out=left_out)}
        return {"contours": contours, "checks": checks, "facts": facts}


class EstimateDosed(CaseTransform):
    """Adds a `treatment`'s `dose_estimate` on a synthetic CT in the CBCT's frame, and its `dvh_changes`."""

    def __init__(
        self, keys: KeysCollection, *, deform_targets: bool, site: str | None, allow_missing_keys: bool = False
    ) -> None:
        super().__init__(keys, allow_missing_keys)
        self.deform_targets, self.limits = deform_targets, read_site(site).limits()

    def _changes(self, data: Mapping, key: str) -> Data:
        if "treatment" not in data:
            return {}
        if worst(data["checks"]) == "fail":
            return {"checks": [NO_ESTIMATE()]}
        from cbct2ct.dose.estimate.changes import assess_day  # Loads numba.

        treatment, planning = data["treatment"], data["planning"]
        seen, targets = to_image(data["cbct_frame_source"]) == FROM_CBCT, self.deform_targets
        structures, sct = data["structures"].structures, to_image(data[key])
        day = assess_day(treatment, structures, planning, sct, seen=seen, deform_targets=targets, **self.limits)
        dose_gy = moved(day.dose_gy, matrix_of(planning.rigid)) if data["facts"].get("frame") == "ct" else day.dose_gy
        record = {"estimate": True, "placed_by": treatment.placed_by, **self.limits}
        facts = {"dose": record | {"structures": [change.record() for change in day.changes]}}
        found = {"checks": day.checks, "facts": facts}
        return found | {"dose_estimate": to_meta_tensor(dose_gy), "dvh_changes": day.changes}
