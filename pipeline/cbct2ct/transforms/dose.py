"""The planning system's part of a case: its contours on the synthetic CT, and the day's dose."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
import SimpleITK as sitk
from monai.config import KeysCollection

from cbct2ct.cases.treatment import read_planning_structures, read_treatment
from cbct2ct.checks.dose import (
    BOLUS_AS_WATER,
    DOUBT_IN_TARGET,
    LOST_STRUCTURE,
    NO_ESTIMATE,
    PLAN_FITS,
    TARGET_NOT_FOUND,
    of_targets,
)
from cbct2ct.core.findings import worst
from cbct2ct.core.grids import axial_view, matrix_of, moved
from cbct2ct.core.memory import PlanMemory
from cbct2ct.core.radiotherapy import Structure
from cbct2ct.core.units import FROM_CBCT
from cbct2ct.dose.carry import carry_structures, marks, outline
from cbct2ct.dose.engine.kernel import beam_quality
from cbct2ct.dose.estimate.densities import overrides_in_use
from cbct2ct.dose.motion import Motion, follow_targets
from cbct2ct.dose.resampling import axial_dose
from cbct2ct.errors import InputError
from cbct2ct.io.site import read_site
from cbct2ct.metrics.doubt import patches
from cbct2ct.store.results import CarriedContours
from cbct2ct.transforms.keys import CaseTransform, Data, to_image, to_meta_tensor, view_of


class LoadTreatmentd(CaseTransform):
    """Adds the `structures` that were chosen for the case and, with `dose`, its `treatment`.

    An `isocentre`, as X, Y, Z in the CBCT or as `fit`, places the plan in place of the case's own files.
    """

    def __init__(self, keys: KeysCollection, *, dose: bool, isocentre: Any, allow_missing_keys: bool = False) -> None:
        super().__init__(keys, allow_missing_keys)
        is_point = isinstance(isocentre, list | tuple) and [isinstance(mm, Real) for mm in isocentre] == [True] * 3
        if not (isocentre in (None, "fit") or (is_point and np.isfinite(isocentre).all())):
            raise InputError(f"The isocentre must be X,Y,Z in mm, or fit; not {isocentre!r}.")
        self.dose, self.isocentre, self._files_read = dose, isocentre, PlanMemory()

    def _changes(self, data: Mapping, key: str) -> Data:
        case = data[key]
        if not case.structure_set:
            return {}
        planned = read_planning_structures(case, self._files_read)
        found: Data = {"structures": planned, "checks": list(planned.checks)}
        if not (self.dose and case.plan):
            return found
        treatment = read_treatment(case, self._files_read)
        for one in planned.unusable:  # All this is refused now, before the work.
            if one.is_target or one.relative_electron_density is not None:
                raise InputError(" ".join(check.message for check in (LOST_STRUCTURE(one.number), *planned.checks)))
        boluses = {one.number for one in overrides_in_use(planned.structures, treatment.beams)}
        bare = [one for one in planned.structures if one.number in boluses and one.relative_electron_density is None]
        found["checks"] += [BOLUS_AS_WATER(one.number) for one in bare]
        for beam in treatment.beams:
            beam_quality(beam.energy_mv, unflattened=beam.unflattened)
        if self.isocentre == "fit":
            treatment = replace(treatment, placed_by="fit", place=None)
        elif self.isocentre:
            treatment = replace(treatment, placed_by="given", place=np.array(self.isocentre, float))
        return found | {"treatment": treatment}


class CarryContoursd(CaseTransform):
    """Adds each structure's `motion`, and `contours`: those structures, the outline, and what is today's or unknown.

    It also checks the targets for doubt.
    """

    def __init__(self, keys: KeysCollection, *, deform_targets: bool, allow_missing_keys: bool = False) -> None:
        super().__init__(keys, allow_missing_keys)
        self.deform_targets = deform_targets

    def _changes(self, data: Mapping, key: str) -> Data:
        planning, found = data.get("planning"), data.get("structures")
        if not (((planning or "no_data" in data) and data["case"].cbct.is_dicom) or (planning and found)):
            return {}
        to_cbct = planning.rigid.GetInverse() if planning and data["facts"].get("frame") == "ct" else sitk.Transform()
        sct, seen = view_of(data[key]), _seen(data) if planning else None
        slices, planned = axial_view(sct), found.structures if found else ()
        made = _followed(data, seen, deform_targets=self.deform_targets) if found and seen is not None else Data()
        with ThreadPoolExecutor(1) as beside:
            external, carried = beside.submit(outline, sct, slices, planned), list[Structure]()
            if planning and found and seen is not None:
                options: Data = {"to_cbct": to_cbct, "seen": seen, "ct_slice_mm": planning.ct.GetSpacing()[2]}
                options["known"] = planning.memory.of("contours", planned)
                carried, records = carry_structures(planned, slices, made["motion"], **options)
                kept = {one.number for one in (external.result(), *carried)}
                left_out = [one.name for one in (*planned, *found.unusable) if one.number not in kept]
                made["facts"] = {"contours": CarriedContours(carried=records, left_out=[*left_out, *found.skipped])}
        contours = [external.result(), *carried]
        contours += marks(slices, to_cbct, [*planned, *contours], seen=seen, no_data=_no_data(data))
        return made | {"contours": contours}


def _followed(data: Mapping, seen: sitk.Image, *, deform_targets: bool) -> Data:
    """The `motion`, and the `checks` of the targets in their places."""
    planning, structures = data["planning"], data["structures"].structures
    motion = Motion(planning.rigid, planning.cbct_to_ct, deform_targets=deform_targets)
    scans: Data = {"scan": view_of(data["cbct"]), "hu": view_of(data["cbct_frame_pred"]), "seen": seen}
    motion, doubt = follow_targets(structures, planning.ct, motion, **scans), _doubt(data)
    shares = [1 - one.share_in(doubt, motion) for one in motion.targets.values()]
    checks = [of_targets(DOUBT_IN_TARGET, shares)] * bool(shares)
    lost = motion.lost_targets(seen)
    return {"motion": motion, "checks": checks + [TARGET_NOT_FOUND(lost, value=lost)] * bool(lost)}


def _seen(data: Mapping) -> sitk.Image:
    source = view_of(data["cbct_frame_source"])
    return source.grid.image((source.voxels == FROM_CBCT).view(np.uint8))


def _doubt(data: Mapping) -> sitk.Image:
    return patches(view_of(data["cbct_frame_doubt"]))


def _no_data(data: Mapping) -> sitk.Image | None:
    return to_image(data["no_data"]) if "no_data" in data else None


class EstimateDosed(CaseTransform):
    """Adds a `treatment`'s `dose_estimate` on a synthetic CT in the CBCT's frame, and what the `day` comes to.

    It is judged by the limits and goals of the `site` file, or by a file of `goals`.
    """

    def __init__(
        self,
        keys: KeysCollection,
        *,
        deform_targets: bool,
        site: str | None,
        goals: str | None = None,
        allow_missing_keys: bool = False,
    ) -> None:
        super().__init__(keys, allow_missing_keys)
        self.deform_targets, self.site = deform_targets, read_site(site, goals)

    def _changes(self, data: Mapping, key: str) -> Data:
        if "treatment" not in data:
            return {}
        if worst(data["checks"]) == "fail":
            return {"checks": [NO_ESTIMATE()]}
        from cbct2ct.dose.estimate.changes import assess_day  # Loads numba.

        planning, seen = data["planning"], _seen(data)
        found = (
            {"motion": data["motion"]}
            if "motion" in data
            else _followed(data, seen, deform_targets=self.deform_targets)
        )
        given: Data = {"seen": seen, "no_data": _no_data(data), "doubt": _doubt(data)}
        given |= {"cgy_per_mu": self.site.cgy_per_mu, "criteria": self.site}
        structures, treatment, sct = data["structures"].structures, data["treatment"], view_of(data[key])
        given["known"] = planning.memory.of("dose", treatment.planned_gy, treatment.beams, structures)
        day = assess_day(treatment, structures, planning.ct, sct, found["motion"], **given)
        if worst(checks := [*found.get("checks", ()), *day.checks]) == "fail":
            # No figure must stand, nor a word that the plan still fits.
            return {"checks": [*(check for check in checks if check.name != PLAN_FITS.name), NO_ESTIMATE()]}
        dose_gy = moved(day.dose_gy, matrix_of(planning.rigid)) if data["facts"].get("frame") == "ct" else day.dose_gy
        return found | {
            "checks": checks,
            "facts": {"dose": day.facts},
            "dose_estimate": to_meta_tensor(axial_dose(dose_gy)),
            "day": day,
        }
