"""A case's structure set, plan and planned dose, chosen among the files that came with it."""

import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from cbct2ct.errors import InputError
from cbct2ct.io.case import Case
from cbct2ct.io.dicom.dose import Dose, read_dose_label
from cbct2ct.io.dicom.objects import NAMES
from cbct2ct.io.dicom.plan import Plan, read_plan
from cbct2ct.io.dicom.registration import IDENTITY
from cbct2ct.io.dicom.structures import StructureSet, read_structure_set
from cbct2ct.io.external import externals
from cbct2ct.io.files import File
from cbct2ct.io.rt_files import distinct, dose_of_one_plan, files_at, listed

_ISOCENTRE_TYPES = ("ACQ_ISOCENTER", "ISOCENTER")


@dataclass(frozen=True)
class Treatment:
    plan: Plan
    dose: Dose
    structures: StructureSet


def _given(case: Case, modality: str) -> Path | None:
    return dict(case.rt_given).get(modality)


def _files(case: Case, modality: str) -> list[File]:
    path = _given(case, modality)
    return files_at(path, modality) if path else [file for kind, file in case.rt_found if kind == modality]


def _require_own(case: Case, modality: str, file: File, patient_id: str, frame_uids: set[str | None]) -> None:
    ct, name = case.ct.series if case.ct else None, f"The {NAMES[modality]} {file}"
    if len({patient_id, *(one.patient_id for one in (ct, case.cbct.series) if one)} - {""}) > 1:
        raise InputError(f"{name} and the scans have different patient IDs. Give this patient's own.")
    if ct and ct.frame_uid and frame_uids - {None} and ct.frame_uid not in frame_uids:
        raise InputError(f"{name} is not in the planning CT's frame of reference. Give the one made on this CT.")


def planning_structures(case: Case, plan: Plan | None = None) -> StructureSet | None:
    """The set that the plan refers to, or else the one that was drawn on the planning CT. A CBCT has its own."""
    ct, given = case.ct.series if case.ct else None, _given(case, "RTSTRUCT")
    sets = distinct(map(read_structure_set, _files(case, "RTSTRUCT")))
    if not (given and len(sets) == 1):
        on_ct = [one for one in sets if one.structures and (not ct or ct.uid in one.series_uids)]
        plans = [plan] if plan else map(read_plan, _files(case, "RTPLAN") if len(on_ct) > 1 else [])
        wanted = {each.structure_set_uid for each in plans} - {""}
        sets = [one for one in (sets if plan else on_ct) if one.uid in wanted] or ([] if plan and wanted else on_ct)
    if len(sets) > 1:
        raise InputError(
            f"{len(sets)} structure sets could be meant: {listed(one.file for one in sets)}. Choose with --rtstruct."
        )
    if given and not (sets and sets[0].structures):
        raise InputError(f"{given} holds no contours of this planning CT and plan. Give the plan's structure set.")
    if not sets:
        return None
    (found,) = sets
    _require_own(case, "RTSTRUCT", found.file, found.patient_id, {one.frame_uid for one in found.structures})
    own = [one for one in found.structures if not (ct and ct.frame_uid) or one.frame_uid in (ct.frame_uid, None)]
    outlines = externals(own)[:1]  # Some sets mark it by its name alone.
    own = [replace(one, interpreted_type="EXTERNAL") if one in outlines else one for one in own]
    return replace(found, structures=tuple(own))


def rt_paths(case: Case) -> dict[str, Path]:
    """What a manifest must name, by modality, so that it loses none of the RT files that lie apart from the scans."""
    paths, homes = {}, [scan.path for scan in (case.cbct, case.ct) if scan]
    for modality in NAMES:
        files = [file for kind, file in case.rt_found if kind == modality]
        if not all(any(Path(file.path).is_relative_to(home) for home in homes) for file in files):
            with suppress(InputError):  # The job itself will say what is wrong with them.
                if modality != "RTSTRUCT" or planning_structures(case):
                    paths[modality] = Path(os.path.commonpath([file.path for file in files]))
    return paths | dict(case.rt_given)


def read_treatment(case: Case) -> Treatment:
    frame_uid, labels = case.ct.frame_uid if case.ct else None, [read_dose_label(one) for one in _files(case, "RTDOSE")]
    plans = distinct(map(read_plan, _files(case, "RTPLAN")))
    plans = [plan for plan in plans if plan.frame_uid in (frame_uid, None)] or plans
    plans = [plan for plan in plans if any(label.plan_uid == plan.uid for label in labels)] or plans
    if not plans:
        raise InputError(
            "It has no plan. Export the RTPLAN with the planning CT, give it with --rtplan, or use `cbct2ct convert`."
        )
    if len(plans) > 1:
        raise InputError(f"It has {len(plans)} plans: {listed(plan.file for plan in plans)}. Choose with --rtplan.")
    (plan,) = plans
    _require_own(case, "RTPLAN", plan.file, plan.patient_id, {plan.frame_uid})
    if plan.unmodelled:
        raise InputError(
            f"The dose of the plan {plan.file} cannot be estimated: {plan.unmodelled}. Run `cbct2ct convert`, and "
            "recalculate the plan on the synthetic CT in the planning system."
        )
    if not (labels := [label for label in labels if label.plan_uid in (plan.uid, "")]):
        raise InputError(f"No dose belongs to the plan {plan.file}. Export its RTDOSE, or give it with --rtdose.")
    dose = dose_of_one_plan(labels)
    _require_own(case, "RTDOSE", dose.file, dose.patient_id, {dose.frame_uid})
    if dose.image.GetDepth() < 2 or (dose.beams is not None and {beam.number for beam in plan.beams} - {*dose.beams}):
        raise InputError(f"The dose {dose.file} is one plane, or lacks some beams. Export the whole plan's 3D dose.")
    if (structures := planning_structures(case, plan)) is None:
        raise InputError(
            f"The structure set of the plan {plan.file} is missing. Export it, or give it with --rtstruct."
        )
    return Treatment(plan, dose, structures)


def treated_place(case: Case) -> tuple[str, np.ndarray | None]:
    """How the files place the CBCT under the beams: by a matrix to the plan's frame, by its isocentre, or not."""
    if len(matrices := np.unique(np.round(np.reshape(case.registrations, (-1, 16)), 3), axis=0)) > 1:
        raise InputError(
            f"{len(matrices)} different registrations link the two scans. Keep the treatment's own in the export, or "
            "name it in a manifest's reg column."
        )
    if case.registrations:
        return "registration", np.array(case.registrations[0])
    cbct = case.cbct.series
    for found in map(read_structure_set, (file for kind, file in case.rt_found if kind == "RTSTRUCT" and cbct)):
        points = [one for kind in _ISOCENTRE_TYPES for one in found.points if one.interpreted_type == kind]
        if cbct and cbct.uid in found.series_uids and points:
            return "cbct_isocentre", points[0].contours_mm[0][0]
    return ("shared_frame", np.eye(4)) if case.cbct_to_ct == IDENTITY else ("fit", None)
