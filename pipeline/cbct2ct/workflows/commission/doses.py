"""The tests of dose: the planning system's on both CTs, and our estimate against its recalculation."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import SimpleITK as sitk

from cbct2ct.cases.case import Case
from cbct2ct.cases.commissioning import TracedDose, plan_difference
from cbct2ct.checks import commissioning as rules
from cbct2ct.checks.commissioning import Figure
from cbct2ct.checks.dose import BEAM_MODEL, BEYOND_GRID, TARGETS_IN_GRID, of_targets
from cbct2ct.checks.verdicts import PATIENTS_CHANGES, Verdicts
from cbct2ct.core.findings import Check, worst
from cbct2ct.dose.analysis.dvh import CaseDoses
from cbct2ct.io.contents import read_contents
from cbct2ct.io.dicom.plan import RTPlan, read_plan
from cbct2ct.io.dicom.series import Series
from cbct2ct.io.images import read_image
from cbct2ct.report.commissioning import dose_exhibit
from cbct2ct.store.batch import REPLACED
from cbct2ct.store.commissioning import SYNTHETIC_FOLDER, Trial
from cbct2ct.store.results import ESTIMATE_FILE, SCT_FILE, SERIES_FOLDER, STRUCTURES_FILE, ConversionResult, Outcome
from cbct2ct.workflows.commission.subject import Subject, UntestedError
from cbct2ct.workflows.compare_dose import DoseFiles, compare_case
from cbct2ct.workflows.gamma import parse_criteria

# These say whether the plan still fits, and not whether the estimate is right.
_OF_THE_PATIENT = {"replanning", "goals", "margin", *PATIENTS_CHANGES}
_LACKS = {
    "target_percent": "No target gets a dose to compare. Give the targets the type PTV, CTV or GTV.",
    "organ_percent": "No organ lies in both dose grids alike. Export the organs, and doses on grids that hold them.",
}


def dose_trial(subject: Subject) -> Trial:
    """Compare the planning system's doses of one plan on the reference CT and on the synthetic CT."""
    scts = _synthetic_series(subject)
    where = f"{SYNTHETIC_FOLDER}/{subject.case.name}"
    remedy = f"Import {where}, calculate one plan on it and on the reference CT, and export both doses."
    columns = "ct_dose", "sct_dose"
    on_ct, on_sct = map(TracedDose.read, columns, subject.paths(*columns, remedy=remedy), strict=True)
    if not (reference := subject.reference and subject.reference.ct):
        raise UntestedError("There is no sound reference CT.")
    checks = on_ct.checks_of_origin([reference.series] if reference.series else [], "reference CT")
    checks += on_sct.checks_of_origin(scts, "synthetic CT")
    checks += _plan_checks(on_sct, on_ct.plan, "ct_dose's", "Copy one plan onto both, with its monitor units.")
    if sitk.Hash(on_ct.dose.image) == sitk.Hash(on_sct.dose.image):
        checks.insert(0, rules.WRONG_DOSE("sct_dose", "is the ct_dose again. Calculate the plan on each CT"))
    used = {one.column: one.sources() for one in (on_ct, on_sct)}
    if worst(checks) == "fail":
        return subject.trial("dose", checks, used=used)
    if not on_ct.structure_set:
        raise UntestedError("The ct_dose has no structures. Put its RTPLAN and RTSTRUCT in the same folder.")
    files = DoseFiles(subject.case.name, on_ct.path, on_sct.path, Path(on_ct.structure_set.file.path))
    if on_ct.dose.frame_uid != on_sct.dose.frame_uid:
        (link,) = subject.paths("reference_reg", remedy="Export the registration by which the plan was copied.")
        files = replace(files, transform=link)
    return _compared(subject, "dose", files, checks, [], used=used)


def estimate_trial(subject: Subject, case: Case, outcome: Outcome | None) -> Trial:
    """Compare our estimate of the treated plan, the `outcome` of this `case`, with the planning system's."""
    if outcome is None:
        raise UntestedError(f"There is no estimate. {case.refusal}")
    if outcome.verdict == "fail":
        return subject.trial("estimate", [one for one in outcome.checks if one.verdict == "fail"])
    own = [one for one in Verdicts.of(outcome.checks).plan.checks if one.name not in _OF_THE_PATIENT]
    checks = [one for one in own if one.verdict != "pass" or one.note]
    model = [
        Figure(f"{one.name}_percent", f"Beam model's error (warns over {BEAM_MODEL.warn:g}%)", one.value or 0, "%")
        for one in own
        if one.name == BEAM_MODEL.name
    ]
    used: dict[str, Any] = {role: outcome.record.used[role] for role in ("plan", "doses")}
    try:
        scts = _synthetic_series(subject)
        remedy = "Recalculate the treated plan on the synthetic CT, placed by the treatment's registration."
        found = TracedDose.read("recalculated_dose", *subject.paths("recalculated_dose", remedy=remedy))
    except UntestedError as lack:
        return subject.trial("estimate", [rules.NOT_TESTED(lack), *checks], model, used=used)
    assert case.plan and case.ct
    treated = read_plan(case.plan, position=case.ct.series.position if case.ct.series else "")
    checks += found.checks_of_origin(scts, "synthetic CT") + _plan_checks(found, treated, "treated one", remedy)
    if {one.uid for one in used["doses"]} & {label.source.uid for label in found.dose.labels}:
        checks.insert(0, rules.WRONG_DOSE(found.column, f"is the planned dose. {remedy.rstrip('.')}"))
    used[found.column] = found.sources()
    if worst(checks) == "fail":
        return subject.trial("estimate", checks, model, used=used)
    files = DoseFiles(case.name, found.path, outcome.folder / ESTIMATE_FILE, outcome.folder / STRUCTURES_FILE)
    return _compared(subject, "estimate", files, checks, model, used=used)


def _synthetic_series(subject: Subject) -> list[Series]:
    """The synthetic CT's series, and earlier ones with the same voxels and density table: a new goal makes it anew."""
    if not (folder := subject.outcome.folder).joinpath(SERIES_FOLDER).is_dir():
        raise UntestedError("The CBCT is not DICOM, so there is no series for a planning system to import.")

    def identity(place: Path) -> object:
        record = ConversionResult.read(place)
        return record.source_id, record.density_table, sitk.Hash(read_image(place / SCT_FILE))

    retired = [path.parent for path in folder.parent.glob(f"{REPLACED}/*/{SERIES_FOLDER}")]
    same = [one for one in retired if one.name.rpartition("-")[0] == folder.name and identity(one) == identity(folder)]
    return [series for place in (folder, *same) for series in read_contents(place / SERIES_FOLDER).volumes()]


def _plan_checks(found: TracedDose, wanted: RTPlan | None, name: str, remedy: str) -> list[Check]:
    if not (found.plan and wanted):
        return [rules.UNTRACED_DOSE(f"that the {found.column}'s plan is the {name}")]
    what = plan_difference(found.plan, wanted)
    return [rules.OTHER_PLAN(found.column, name, what, remedy)] if what else []


def _compared(
    subject: Subject, test: str, files: DoseFiles, checks: Sequence[Check], figures: Sequence[Figure], **more: Any
) -> Trial:
    prefix = "estimate_" * (test == "estimate")
    doses, images = compare_case(files, parse_criteria(str(subject.tolerances[f"{prefix}gamma"].value)))
    alike = [
        one
        for one in doses.structures
        if one.is_target or abs(one.ct.in_grid_share - one.sct.in_grid_share) <= rules.SAME_COVER_SHARE
    ]
    checks = [
        *checks,
        *[rules.UNEQUAL_COVER(len(doses.structures) - len(alike))] * (len(alike) < len(doses.structures)),
    ]
    doses = replace(doses, structures=[replace(one, name=subject.anonymous(one.name)) for one in alike])
    subject.exhibits[test], (gamma,) = dose_exhibit(test, doses, images), doses.gammas
    least = subject.tolerance("gamma_pass_percent")
    rate = Figure(
        "gamma_pass_percent", f"Gamma pass rate at {gamma['criterion']}", gamma["pass_percent"], "%", least, True
    )
    # The body's outline nearly always reaches beyond the dose grid. Only a target must not.
    checks = [*checks, *(one for one in doses.checks if one.name != BEYOND_GRID.name)]
    found = list(
        _worst_differences(doses, subject.tolerance(f"{prefix}target_percent"), subject.tolerance("organ_percent"))
    )
    checks += [rules.NOT_TESTED(lack) for name, lack in _LACKS.items() if all(one.name != name for one in found)]
    shares = [row["in_grid_percent"] / 100 for row in doses.rows() if row["kind"] == "target"]
    checks.append(of_targets(TARGETS_IN_GRID, shares))
    return subject.trial(test, checks, [*figures, rate, *found], structures=doses.rows(), **more)


def _worst_differences(doses: CaseDoses, target_percent: float, organ_percent: float) -> Iterator[Figure]:
    """An organ's is of the highest dose, since a percentage of its own low dose would be large and mean little."""
    rows = [row for row in doses.rows() if None not in (row["ct_gy"], row["sct_gy"])]
    targets = [
        row["difference_percent"] for row in rows if row["kind"] == "target" and row["difference_percent"] is not None
    ]
    organs = [100 * (row["sct_gy"] - row["ct_gy"]) / doses.highest_gy for row in rows if row["kind"] == "organ"]
    for kind, differences, most in ("target", targets, target_percent), ("organ", organs, organ_percent):
        if differences:
            yield Figure(f"{kind}_percent", f"Largest {kind} difference", max(differences, key=abs), "%", most)
