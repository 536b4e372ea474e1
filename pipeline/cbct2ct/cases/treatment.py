"""A case's structure set, plan and planned dose: chosen among the files that came with it, and read in its turn."""

import re
from collections.abc import Callable, Sequence, Set
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from cbct2ct.cases.case import Case
from cbct2ct.cases.catalog import Catalog
from cbct2ct.cases.external import externals
from cbct2ct.cases.pairs import linking_registrations, with_images_counted
from cbct2ct.cases.references import NAMED, Narrowed, Rule, is_live, narrowed
from cbct2ct.checks import dose as rules
from cbct2ct.checks.inputs import CHOSEN_BY_DATE, OTHER_NAME, OTHER_POSITION
from cbct2ct.core.findings import Check
from cbct2ct.core.memory import PlanMemory, recalled
from cbct2ct.core.radiotherapy import Treatment
from cbct2ct.errors import AmbiguityError, InputError
from cbct2ct.io.dicom.dose import Dose, read_dose_label
from cbct2ct.io.dicom.dose_sums import read_dose_sum, whole_dose_terms
from cbct2ct.io.dicom.plan import RTPlan, read_plan
from cbct2ct.io.dicom.series import RT_KINDS, Kind, Series
from cbct2ct.io.dicom.structures import StructureSet, read_structure_set
from cbct2ct.io.files import File, file_states
from cbct2ct.io.images import Scan
from cbct2ct.io.rt_files import objects_table

# By type or name, the best first. A Varian linac may centre the couch for the scan, so its own isocentre comes last.
_ISOCENTRES = ("InitMatchIso", "SetupIsocenter", "InitLaserIso", "AcqIsocenter", "Isocenter")
_SAME_POINT_MM = 1.0
_SUPERSEDES, _HAS_DOSE = "It had replaced the others by the day of the CBCT", "It is the only one with a dose"


class _UnclearError(AmbiguityError):
    """Several objects could fill a role."""

    def __init__(self, message: str, role: str) -> None:
        super().__init__(message)
        self.role = role


class _AbsentError(InputError):
    """An object that the case needs is not there."""

    def __init__(self, message: str, what: str) -> None:
        super().__init__(message)
        self.what = what


def _unclear(role: str, kinds: str, found: Sequence[Any], remedy: str) -> _UnclearError:
    return _UnclearError(f"{len(found)} {kinds} could be meant:\n{objects_table(found)}\n{remedy}", role)


class TreatmentChooser:
    """Chooses RT files for the cases of one search."""

    def __init__(self, catalog: Catalog) -> None:
        self.catalog, self.rt, self._beams_of = catalog, catalog.rt, cache(_positions_or_fault)

    def _given(self, case: Case) -> dict[str, Any]:
        return dict(case.rt_given) | self.catalog.given

    def files(self, case: Case, modality: str) -> list[File]:
        """The candidates: those that the user named, or else those that the search met for the CT's patient."""
        return self.rt.files_for(modality, _ct_of(case), self._given(case))

    def with_structure_set(self, case: Case, say: Callable[[InputError], Check]) -> Case:
        """Choose the contours to carry. Failing that, the case gets the check that `say` makes of the cause."""
        try:
            return self._with_set(case, None)
        except InputError as error:
            return _stopped(case, error, say)

    def with_treatment(self, case: Case, say: Callable[[InputError], Check], *, placed: bool = False) -> Case:
        """Likewise choose the plan, its dose and structure set; and the isocentre, unless the user has `placed` it."""
        case = replace(case, records=self.rt.files_for("RTRECORD", _ct_of(case), {}))
        try:
            case, plan = self._with_plan(case)
            case = self._with_plans_own(case, plan)
            return case if placed else self._with_isocentre(case)
        except InputError as error:
            return _stopped(case, error, say)

    def with_candidates(self, case: Case) -> Case:
        """Give a case the copies of its objects, and all that could fill any open roles."""
        if not (case.objects or case.open_roles) or not (scan := case.cbct.series or _ct_of(case)):
            return case
        copies = self.rt.copies(scan, self._given(case)) if case.objects.keys() - {case.registration} else {}
        uids = {file: source.uid for file, source in case.objects.items() if source.uid}
        case = replace(
            case, copies={file: copies.get(uid) or self.catalog.copies_of(uid, scan) for file, uid in uids.items()}
        )
        if not case.open_roles:
            return case
        objects = [one for kind in RT_KINDS for one in self.rt.known(kind, scan, self._given(case))]
        files: dict[str, Any] = {one.source.uid: one.file for one in (*objects, *self.catalog.registrations_of(scan))}
        scans = {series.uid: Scan.of_series(series) for series in self.catalog.volumes_of(scan)}
        return replace(case, candidates=files | scans)

    def _with_set(self, case: Case, plan: RTPlan | None) -> Case:
        """Choose the set that the plan refers to, or else the one drawn on the planning CT. A CBCT has its own."""
        ct, given = _ct_of(case), self._given(case)
        sets, unread = self.rt.read("RTSTRUCT", ct, given)
        if "RTSTRUCT" in given and len(sets) == 1:
            left, why, is_open = sets, NAMED, False
        elif plan and plan.structure_set_uid:
            left, why, is_open = (
                [one for one in sets if one.source.uid == plan.structure_set_uid],
                "The plan refers to it",
                False,
            )
        else:
            left, why, is_open = self._sets_on_ct(case, sets)
        if len(left) > 1:
            raise _unclear("structure_set", "structure sets", left, "Choose with --rtstruct.")
        if "RTSTRUCT" in given and not (left and (left[0].structures or left[0].unusable)):
            raise InputError(
                f"{given['RTSTRUCT']} holds no contours of this planning CT and plan. Give the plan's own."
            )
        case = (case.leaving_open("structure_set") if is_open else case).with_checks(*unread)
        if not left:
            return case.with_checks(*[rules.SET_OF_ANOTHER_SCAN()] * (not plan and self._has_stray_set(case, sets)))
        (found,) = left
        case = _checked_own(case, "RTSTRUCT", found, found.frames())
        checks = [rules.NOT_THE_PLANS_SET()] if plan and plan.structure_set_uid not in ("", found.source.uid) else []
        if ct:
            checks += [rules.DRAWN_ON_ANOTHER_SERIES()] * bool(found.images_by_series and not found.drawn_on(ct))
            case = with_images_counted(case, ct, Kind.CT, [found])
        return case.using_objects(why, "structure_set", found).with_checks(*checks)

    def _sets_on_ct(self, case: Case, sets: list[StructureSet]) -> Narrowed[StructureSet]:
        ct, plans = _ct_of(case), self._plans(case, self.rt.known("RTPLAN", _ct_of(case), self._given(case)))
        wanted = {plan.structure_set_uid for plan in plans.left}

        def fits(one: StructureSet) -> bool:
            is_unbound = not one.images_by_series or one.source.uid in wanted
            return not ct or one.drawn_on(ct) or (is_unbound and ct.frame_uid in one.frames())

        found = narrowed(
            [one for one in sets if (one.structures or one.unusable) and fits(one)],
            Rule("The plan refers to it", lambda one: one.source.uid in wanted),
            Rule("It was drawn on the planning CT", lambda one: ct and one.drawn_on(ct)),
            Rule("It is the only one that was not rejected", lambda one: one.approval != "REJECTED", weak=True),
            Rule("It is the only approved one", lambda one: one.approval == "APPROVED", weak=True),
        )
        return found._replace(is_open=found.is_open or plans.is_open)

    def _has_stray_set(self, case: Case, sets: list[StructureSet]) -> bool:
        """Whether there are contours in the CT's frame that are of neither the CT nor a daily scan."""
        ct = _ct_of(case)
        daily = [one for one in self.catalog.volumes_of(ct) if one.kind in (Kind.CBCT, Kind.SYNTHETIC)] if ct else []
        return any(
            ct and ct.frame_uid in one.frames() and one.structures and not any(map(one.drawn_on, daily)) for one in sets
        )

    def _plans(self, case: Case, plans: list[RTPlan]) -> Narrowed[RTPlan]:
        """The plans that the CBCT may have been taken for. A rejected one counts only if the user names it."""
        ct, cbct, given = _ct_of(case), case.cbct.series, self._given(case)
        if "RTPLAN" in given and len(plans) == 1:
            return Narrowed(plans, NAMED, False)

        def is_elsewhere(plan: RTPlan) -> bool:
            own = self.rt.set_of(plan, ct, given)
            frames = {plan.frame_uid, *(own.frames() if own else ())} - {None}
            return bool(ct and ct.frame_uid and frames and ct.frame_uid not in frames)

        def is_of_another_series(plan: RTPlan) -> bool:
            own = self.rt.set_of(plan, ct, given)
            return bool(ct and own and own.images_by_series and not own.drawn_on(ct))

        plans = [plan for plan in plans if is_live(plan) and not is_elsewhere(plan)]
        wanted, day = self.rt.plans_named_by(cbct) if cbct and plans else (), cbct and cbct.date
        in_force = [plan for plan in plans if day and plan.approved and plan.approved < day]
        replaced = {uid for plan in in_force for uid in plan.predecessor_uids}

        def has_dose(plan: RTPlan) -> bool:
            doses = self.rt.known("RTDOSE", ct, given)
            return any(one.plan_uids == (plan.source.uid,) and not one.fault for one in doses)

        def is_later(plan: RTPlan) -> bool:
            """A later approval can be a second one, so it counts only against a plan that was in force."""
            return bool(day and ((plan.made or day) > day or (in_force and (plan.approved or day) > day)))

        def was_approved(plan: RTPlan) -> bool:
            return plan.approval == "APPROVED" and not (day and (plan.approved or day) > day)

        return narrowed(
            plans,
            *[Rule("The named dose refers to it", has_dose)] * ("RTDOSE" in given),
            Rule("The CBCT refers to it", lambda plan: plan.source.uid in wanted),
            Rule("It was made on the planning CT", lambda plan: not is_of_another_series(plan)),
            *[Rule("That day's treatment record has it", lambda plan: self.rt.was_treated(plan, cbct))]
            * bool(plans[1:]),
            Rule("The others are later than the CBCT", lambda plan: not is_later(plan)),
            Rule(_SUPERSEDES, lambda plan: plan.source.uid not in replaced),
            Rule("It is the only approved one", was_approved, weak=True),
            Rule(_HAS_DOSE, has_dose, weak=True),
        )

    def _with_plan(self, case: Case) -> tuple[Case, RTPlan]:
        """Choose the plan."""
        every, unread = self.rt.read("RTPLAN", _ct_of(case), self._given(case))
        left, why, is_open = self._plans(case, every)
        if len(left) > 1:
            raise _unclear("plan", "plans", left, "Choose with --rtplan.")
        if not every:
            remedy = "Export the RTPLAN with the CT, give --rtplan, or use `cbct2ct convert`."
            raise _AbsentError(f"It has no plan. {remedy}", "the plan")
        if not left:
            raise _AbsentError(
                "It has no plan but these, which are rejected, for QA, or not in the planning CT's frame:\n"
                f"{objects_table(every)}\nExport the plan that is treated, or name one with --rtplan.",
                "the plan that is treated",
            )
        (plan,), cbct = left, case.cbct.series
        checks = [*unread, *[rules.PLAN_NOT_LIVE()] * (not is_live(plan))]
        checks += [CHOSEN_BY_DATE("plan")] * (why == _SUPERSEDES) + [rules.PLAN_BY_DOSE()] * (why == _HAS_DOSE)
        if cbct and (wanted := self.rt.plans_named_by(cbct)) and plan.source.uid not in wanted:
            checks.append(rules.NOT_THE_CBCTS_PLAN())
            if wanted.isdisjoint(one.source.uid for one in every):
                case = case.lacking("the plan that the CBCT refers to")
        case = _checked_own(case.leaving_open("plan") if is_open else case, "RTPLAN", plan, {plan.frame_uid})
        live = [one for one in self.rt.known("RTPLAN", _ct_of(case)) if is_live(one)]
        has_earlier = plan.predecessor_uids or any(self._is_earlier(one, plan, _ct_of(case)) for one in live)
        case = replace(case, plans=live, has_earlier_plan=bool(has_earlier))
        return case.using_objects(why, "plan", plan).with_checks(*checks), plan

    def _is_earlier(self, other: RTPlan, plan: RTPlan, ct: Series | None) -> bool:
        """By their own dates, or by those of their CTs."""
        if (first := other.approved or other.made) and (second := plan.approved or plan.made) and first != second:
            return first < second
        scans = self.catalog.volumes_of(ct) if ct else []
        older = (one for one in scans if one.kind == Kind.CT and ct and one.date and ct.date and one.date < ct.date)
        return any(self.rt.is_on(other, one, {}) for one in older)

    def _with_plans_own(self, case: Case, plan: RTPlan) -> Case:
        """Choose the plan's dose and structure set."""
        positions, fault = self._beams_of(plan.file, _position_of(case))
        if fault:
            raise InputError(
                f"The dose of the plan {plan.file} cannot be estimated: {fault}. Run `cbct2ct convert`, and "
                "recalculate the plan on the synthetic CT in the planning system."
            )
        for name, series in ("planning CT", _ct_of(case)), ("CBCT", case.cbct.series):
            if series and series.position and series.position not in positions:
                case = case.with_checks(OTHER_POSITION("plan", "/".join(sorted(positions)), name, series.position))
        case = self._with_doses(case, plan)
        if not (case := self._with_set(case, plan)).structure_set:
            remedy = "Export it, or give --rtstruct."
            raise _AbsentError(
                f"The structure set of the plan {plan.file} is missing. {remedy}", "the plan's structure set"
            )
        return case

    def _with_doses(self, case: Case, plan: RTPlan) -> Case:
        every, unread = self.rt.read("RTDOSE", _ct_of(case), self._given(case))
        labels = [one for one in every if plan.source.uid in one.plan_uids] or [
            one for one in every if not one.plan_uids
        ]
        if not labels:
            remedy = "Export its RTDOSE, or give it with --rtdose."
            raise _AbsentError(f"No dose belongs to the plan {plan.file}. {remedy}", "the plan's dose")
        try:
            labels = [label for label, _ in whole_dose_terms(labels, plan.groups)]
        except AmbiguityError as ambiguity:
            raise _UnclearError(str(ambiguity), "doses") from None
        except InputError as error:
            raise _AbsentError(str(error), "the whole plan's dose") from None
        why = "It refers to the plan" if labels[0].plan_uids else "It refers to no other plan"
        is_guessed = not labels[0].plan_uids and "RTDOSE" not in self._given(case)
        return case.using_objects(why, "doses", *labels).with_checks(*unread, *[rules.DOSE_OF_NO_PLAN()] * is_guessed)

    def _with_isocentre(self, case: Case) -> Case:
        """Make sure that the files place the CBCT under the beams in one way. Without a REG, its isocentre does."""
        if case.rival_registrations:
            rivals = linking_registrations(case, self.catalog).left
            raise _unclear("registration", "different registrations", rivals, "Choose the treatment's own with --reg.")
        if case.registration or not (cbct := case.cbct.series):
            return case
        marks = [
            (_ISOCENTRES.index(kind), found, one.contours_mm[0][0])
            for found in self.rt.known("RTSTRUCT", cbct)
            if found.drawn_on(cbct)
            or (not found.images_by_series and found.frames() == {cbct.frame_uid} != {case.ct and case.ct.frame_uid})
            for one in found.points
            for kind in _ISOCENTRES
            if kind.casefold() in (re.sub(r"[\W_]", "", text).casefold() for text in (one.interpreted_type, one.name))
        ]
        if not marks:
            return case
        rank, found, point_mm = min(marks, key=lambda mark: mark[0])
        if (apart_mm := max(float(np.linalg.norm(mark[2] - point_mm)) for mark in marks)) > _SAME_POINT_MM:
            case = case.with_checks(rules.ISOCENTRES_DIFFER(apart_mm, _ISOCENTRES[rank], value=round(apart_mm, 1)))
        case = case.using_objects("It marks the isocentre in the CBCT", "isocentre_set", found)
        return replace(case, cbct_isocentre_mm=tuple(point_mm.tolist()))


def _stopped(case: Case, error: InputError, say: Callable[[InputError], Check]) -> Case:
    if isinstance(error, _UnclearError):
        case = case.leaving_open(error.role)
    elif isinstance(error, _AbsentError):
        case = case.lacking(error.what)
    return case.with_checks(say(error))


def _ct_of(case: Case) -> Series | None:
    return case.ct.series if case.ct else None


def _position_of(case: Case) -> str:
    """How the patient lies, for a plan that has no Patient Setup module."""
    return next((series.position for series in (case.cbct.series, _ct_of(case)) if series and series.position), "")


def _positions_or_fault(file: File, position: str) -> tuple[set[str], str | None]:
    plan = read_plan(file, position=position)
    return {beam.position for beam in plan.beams}, plan.unmodelled


def _checked_own(case: Case, modality: str, found: StructureSet | RTPlan | Dose, frame_uids: Set[str | None]) -> Case:
    ct, name = _ct_of(case), f"The {RT_KINDS[modality]} {found.file}"
    for series in filter(None, (ct, case.cbct.series)):
        if what := series.person.conflict(found.person):
            raise InputError(f"{name} and the scans have different {what}. Give this patient's own.")
    if ct and ct.frame_uid and frame_uids - {None} and ct.frame_uid not in frame_uids:
        raise InputError(f"{name} is not in the planning CT's frame of reference. Give the one made on this CT.")
    what = ct.person.doubt(found.person) if ct else None
    return case.with_checks(OTHER_NAME(f"The planning CT and the {RT_KINDS[modality]}", what)) if what else case


def _read_once[Read](memory: PlanMemory | None, topic: str, files: Sequence[File], read: Callable[[], Read]) -> Read:
    return recalled(memory.of(topic, files, file_states(files)), topic, read) if memory else read()


def read_planning_structures(case: Case, memory: PlanMemory | None = None) -> StructureSet:
    """Read the chosen set's structures that are in the planning CT's frame, with its outline marked as the External."""
    file = case.structure_set
    assert file and case.ct
    found, frame_uid = _read_once(memory, "structures", [file], lambda: read_structure_set(file)), case.ct.frame_uid
    own = [one for one in found.structures if not frame_uid or one.frame_uid in (frame_uid, None)]
    outlines = externals(own)[:1]  # Some sets mark it by its name alone.
    elsewhere = [one for one in found.structures if one not in own]
    checks = [rules.UNUSABLE_STRUCTURE(one.number, "it lies in another frame of reference") for one in elsewhere]
    own = [replace(one, interpreted_type="EXTERNAL") if one in outlines else one for one in own]
    return replace(found, structures=(*own,), unusable=(*found.unusable, *elsewhere), checks=(*found.checks, *checks))


def read_treatment(case: Case, memory: PlanMemory | None = None) -> Treatment:
    """Read the chosen plan and dose, with the way in which the files place the CBCT under the beams."""
    file, position = case.plan, _position_of(case)
    assert file

    def read() -> tuple[RTPlan, Dose]:
        plan = read_plan(file, position=position)
        return plan, read_dose_sum(whole_dose_terms([*map(read_dose_label, case.doses)], plan.groups))

    plan, dose = _read_once(memory, f"plan {position}", [file, *case.doses], read)
    _checked_own(case, "RTDOSE", dose, {dose.frame_uid})
    if dose.image.GetDepth() < 2 or dose.labels[0].effective:
        raise InputError(
            f"The dose {dose.file} is one plane, or is of the Dose Type EFFECTIVE. Export the physical 3D dose."
        )
    treatment = Treatment(
        plan.beams,
        dose.image,
        fractions=plan.fractions,
        prescriptions_gy=plan.prescriptions_gy,
        may_be_part=case.has_earlier_plan,
    )
    if case.cbct_isocentre_mm:
        return replace(treatment, placed_by="cbct_isocentre", place=np.array(case.cbct_isocentre_mm))
    if case.cbct_to_ct:
        placed_by = "registration" if case.registration else "shared_frame"
        return replace(treatment, placed_by=placed_by, place=np.array(case.cbct_to_ct))
    return treatment
