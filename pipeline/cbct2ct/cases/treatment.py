"""A case's structure set, plan and planned dose: chosen among the files that came with it, and read in its turn."""

from dataclasses import replace
from functools import cache

import numpy as np

from cbct2ct.cases.case import Case
from cbct2ct.cases.catalog import Catalog
from cbct2ct.cases.external import externals
from cbct2ct.core.radiotherapy import Treatment
from cbct2ct.errors import InputError
from cbct2ct.io.dicom.dose import Dose, read_dose_label
from cbct2ct.io.dicom.objects import NAMES
from cbct2ct.io.dicom.plan import RTPlan, read_plan
from cbct2ct.io.dicom.structures import StructureSet, read_structure_set
from cbct2ct.io.files import File
from cbct2ct.io.rt_files import distinct, doses_of_one_plan, files_at, listed, read_dose_sum

_ISOCENTRE_TYPES = ("ACQ_ISOCENTER", "ISOCENTER")
_GIVEN = "It was named"


class TreatmentChooser:
    """Chooses RT files for the cases of one search. Each file is read once, and only its references are kept."""

    def __init__(self, catalog: Catalog) -> None:
        self._rt_files, self._files_at, self._dose = catalog.rt_files, cache(files_at), cache(read_dose_label)
        self._plan = cache(lambda file: replace(read_plan(file), beams=()))
        self._set = cache(_without_contours)

    def _found(self, case: Case, modality: str) -> list[File]:
        return self._rt_files[case.ct.series.patient, modality] if case.ct and case.ct.series else []

    def files(self, case: Case, modality: str) -> list[File]:
        """The candidates: those that the user named, or else those that the search met for the CT's patient."""
        path = dict(case.rt_given).get(modality)
        return self._files_at(path, modality) if path else self._found(case, modality)

    def with_structure_set(self, case: Case, plan: RTPlan | None = None) -> Case:
        """Choose the set that the plan refers to, or else the one drawn on the planning CT. A CBCT has its own."""
        ct, given = case.ct.series if case.ct else None, dict(case.rt_given).get("RTSTRUCT")
        sets, why = distinct(map(self._set, self.files(case, "RTSTRUCT"))), _GIVEN
        if not (given and len(sets) == 1):
            on_ct = [one for one in sets if one.structures and (not ct or ct.uid in one.series_uids)]
            plans = [plan] if plan else map(self._plan, self.files(case, "RTPLAN") if len(on_ct) > 1 else [])
            wanted = {each.structure_set_uid for each in plans} - {""}
            referred = [one for one in (sets if plan else on_ct) if one.uid in wanted]
            sets = referred or ([] if plan and wanted else on_ct)
            why = "The plan refers to it" if referred else "It was drawn on the planning CT"
        if len(sets) > 1:
            raise InputError(f"{len(sets)} structure sets could be meant: {listed(sets)}. Choose with --rtstruct.")
        if given and not (sets and sets[0].structures):
            raise InputError(f"{given} holds no contours of this planning CT and plan. Give the plan's structure set.")
        for found in sets:
            _require_own(case, "RTSTRUCT", found, {one.frame_uid for one in found.structures})
        return case.using(why, structure_set=sets[0].file if sets else None)

    def with_treatment(self, case: Case, *, placed: bool = False) -> Case:
        """Choose the plan, its dose and its structure set; and the isocentre, unless the user has `placed` it."""
        frame_uid, labels = case.ct.frame_uid if case.ct else None, [*map(self._dose, self.files(case, "RTDOSE"))]
        every = distinct(map(self._plan, self.files(case, "RTPLAN")))
        plans = [plan for plan in every if plan.frame_uid in (frame_uid, None)] or every
        plans = [plan for plan in plans if any(label.plan_uid == plan.uid for label in labels)] or plans
        if not plans:
            raise InputError("It has no plan. Export the RTPLAN with the CT, give --rtplan, or use `cbct2ct convert`.")
        if len(plans) > 1:
            raise InputError(f"It has {len(plans)} plans: {listed(plans)}. Choose with --rtplan.")
        (plan,) = plans
        _require_own(case, "RTPLAN", plan, {plan.frame_uid})
        if plan.unmodelled:
            raise InputError(
                f"The dose of the plan {plan.file} cannot be estimated: {plan.unmodelled}. Run `cbct2ct convert`, and "
                "recalculate the plan on the synthetic CT in the planning system."
            )
        if not (labels := [label for label in labels if label.plan_uid in (plan.uid, "")]):
            raise InputError(f"No dose belongs to the plan {plan.file}. Export its RTDOSE, or give it with --rtdose.")
        if not (case := self.with_structure_set(case, plan)).structure_set:
            raise InputError(f"The structure set of the plan {plan.file} is missing. Export it, or give --rtstruct.")
        why = "It is the only one" if len(every) == 1 else "It fits the planning CT's frame and the doses best"
        case = case.using(_GIVEN if "RTPLAN" in dict(case.rt_given) else why, plan=plan.file)
        why = "It refers to the plan" if labels[0].plan_uid else "It refers to no other plan"
        case = case.using(why, doses=doses_of_one_plan(labels))
        return case if placed else self._with_isocentre(case)

    def _with_isocentre(self, case: Case) -> Case:
        """Make sure that the files place the CBCT under the beams in one way. Without a REG, its isocentre does."""
        if case.rival_registrations:
            raise InputError(
                f"{case.rival_registrations + 1} different registrations link the two scans. Keep the treatment's own "
                "in the export, or name it in a manifest's reg column."
            )
        cbct = None if case.registration else case.cbct.series
        for found in map(self._set, self._found(case, "RTSTRUCT") if cbct else []):
            points = [one for kind in _ISOCENTRE_TYPES for one in found.points if one.interpreted_type == kind]
            if cbct and cbct.uid in found.series_uids and points:
                return replace(case, cbct_isocentre_mm=tuple(points[0].contours_mm[0][0].tolist()))
        return case


def _without_contours(file: File) -> StructureSet:
    found = read_structure_set(file)
    return replace(found, structures=tuple(replace(one, contours_mm=()) for one in found.structures))


def _require_own(case: Case, modality: str, found: StructureSet | RTPlan | Dose, frame_uids: set[str | None]) -> None:
    ct, name = case.ct.series if case.ct else None, f"The {NAMES[modality]} {found.file}"
    for series in filter(None, (ct, case.cbct.series)):
        if what := series.person.conflict(found.person):
            raise InputError(f"{name} and the scans have different {what}. Give this patient's own.")
    if ct and ct.frame_uid and frame_uids - {None} and ct.frame_uid not in frame_uids:
        raise InputError(f"{name} is not in the planning CT's frame of reference. Give the one made on this CT.")


def read_planning_structures(case: Case) -> StructureSet:
    """Read the chosen set's structures that are in the planning CT's frame, with its outline marked as the External."""
    assert case.structure_set and case.ct
    found, frame_uid = read_structure_set(case.structure_set), case.ct.frame_uid
    own = [one for one in found.structures if not frame_uid or one.frame_uid in (frame_uid, None)]
    outlines = externals(own)[:1]  # Some sets mark it by its name alone.
    own = [replace(one, interpreted_type="EXTERNAL") if one in outlines else one for one in own]
    return replace(found, structures=tuple(own))


def read_treatment(case: Case) -> Treatment:
    """Read the chosen plan and dose, with the way in which the files place the CBCT under the beams."""
    assert case.plan
    beams, dose = read_plan(case.plan).beams, read_dose_sum(case.doses)
    _require_own(case, "RTDOSE", dose, {dose.frame_uid})
    if dose.image.GetDepth() < 2 or (dose.beams is not None and {beam.number for beam in beams} - {*dose.beams}):
        raise InputError(f"The dose {dose.file} is one plane, or lacks some beams. Export the whole plan's 3D dose.")
    if case.cbct_isocentre_mm:
        return Treatment(beams, dose.image, "cbct_isocentre", np.array(case.cbct_isocentre_mm))
    if case.cbct_to_ct:
        placed_by = "registration" if case.registration else "shared_frame"
        return Treatment(beams, dose.image, placed_by, np.array(case.cbct_to_ct))
    return Treatment(beams, dose.image)
