"""The tests of the image: its own checks, its CT numbers, the guards, and its constancy."""

import datetime
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import SimpleITK as sitk

from cbct2ct.cases.case import Case
from cbct2ct.cases.commissioning import reference_pair
from cbct2ct.checks import commissioning as rules
from cbct2ct.checks.commissioning import Figure
from cbct2ct.checks.images import SEEN_BY_WEIGHTS
from cbct2ct.checks.registration import SIMILARITY, UNCLEAR_LEVEL
from cbct2ct.checks.verdicts import PATIENTS_CHANGES
from cbct2ct.core.findings import Check, worst
from cbct2ct.core.grids import Grid, cropped_to, oriented
from cbct2ct.io.images import Scan, read_image
from cbct2ct.metrics.conventions import CONVENTIONS, DEFAULT_CONVENTION, TissueErrors
from cbct2ct.metrics.results import CBCT
from cbct2ct.metrics.shared_noise import shared_noise
from cbct2ct.registration.alignment import align
from cbct2ct.report.commissioning import SCT, image_exhibit
from cbct2ct.report.gallery import Gallery
from cbct2ct.store.commissioning import REFERENCE_FOLDER, SYNTHETIC_FOLDER, CommissioningResult, Trial
from cbct2ct.store.evaluations import CaseToScore, plan_comparisons
from cbct2ct.store.results import SCT_FILE
from cbct2ct.workflows.commission.subject import Subject, UntestedError
from cbct2ct.workflows.convert import convert_image
from cbct2ct.workflows.evaluate import score_case
from cbct2ct.workflows.register import IMAGE_FILE, register_case

_TISSUES = {
    "soft_tissue": ("soft tissue", "soft_tissue_hu"),
    "spongy_bone": ("spongy bone", "bone_hu"),
    "dense_bone": ("dense bone", "bone_hu"),
    "gas_and_lung": ("gas and lung", "lung_hu"),
}


def image_trial(subject: Subject, *, is_remade: bool) -> Trial:
    """The conversion's own findings. A patient who had a new CT has often changed, so that is only a note."""
    checks = [
        replace(one, verdict="pass", note=True) if one.name in PATIENTS_CHANGES and one.verdict == "warn" else one
        for one in subject.outcome.checks
        if one.verdict != "pass"
    ]
    return subject.trial("image", checks + [rules.NEW_SERIES()] * is_remade, used=subject.outcome.record.used)


def ct_numbers_trial(subject: Subject) -> Trial:
    """Register the reference CT to the CBCT, and score the synthetic CT against it."""
    (path,) = subject.paths("reference_ct", remedy="Give a CT of the CBCT's day.")
    pair = reference_pair(subject.case, path, subject.row.text("reference_ct_series"))
    assert pair.ct and subject.case.ct
    used, sct = {"reference_ct": pair.sources()["ct"]}, subject.outcome.folder / SCT_FILE
    checks, figures = _reworded(pair.checks), _days_apart(pair, subject.tolerance("days_apart"))
    if worst(checks) != "fail":
        fit = register_case(pair, folder := subject.out / REFERENCE_FOLDER / pair.name)
        checks = _reworded([one for one in fit.checks if one not in pair.checks]) + checks
    if worst(checks) != "fail":
        checks += _copy_checks(read_image(pair.ct), subject.case, sct, fit.rigid)
    if worst(checks) == "fail":  # No figure must stand that a wrong reference gave.
        return subject.trial("ct_numbers", checks, used=used)
    subject.reference, gallery = pair, Gallery()
    plan = plan_comparisons({SCT: sct}, folder / IMAGE_FILE, mask=None, cbct=None, split=None)
    checks += [one for one in plan.checks if one.name == SEEN_BY_WEIGHTS.name]
    checks += _date_checks(subject.case, pair)
    scored = score_case(replace(plan.comparisons[0], cbct=pair.cbct), CONVENTIONS[DEFAULT_CONVENTION], gallery)
    subject.exhibits["ct_numbers"] = image_exhibit(gallery)
    figures += [
        Figure("cbct_mae_hu", "MAE of the raw CBCT", scored.scores[CBCT].mae_hu, "HU"),
        Figure("mae_hu", "MAE in the body", scored.scores[SCT].mae_hu, "HU", subject.tolerance("mae_hu")),
        *_tissue_figures(dict(scored.tissues[SCT]), subject),
    ]
    return subject.trial("ct_numbers", checks, figures, used=used)


def _reworded(checks: Sequence[Check]) -> list[Check]:
    """The rules for a pair take its CT for a planning CT."""
    return [replace(one, message=one.message.replace("planning CT", "reference CT")) for one in checks]


def _dates(*scans: Scan | None) -> list[datetime.date | None]:
    return [scan.series.date if scan and scan.series else None for scan in scans]


def _date_checks(case: Case, pair: Case) -> list[Check]:
    """An anonymiser that gives every scan one date ends up here too."""
    scanned, planned, reference = _dates(case.cbct, case.ct, pair.ct)
    if not (scanned and reference):
        return [rules.UNDATED()]
    return [rules.FRESH_PLANNING_CT()] if planned and planned >= reference else []


def _days_apart(pair: Case, most: float) -> list[Figure]:
    first, second = _dates(pair.cbct, pair.ct)
    if not (first and second):
        return []
    return [Figure("days_apart", "Time from CBCT to reference CT", (second - first).days, "d", most)]


def _copy_checks(reference: sitk.Image, case: Case, sct: Path, cbct_to_reference: sitk.Transform) -> Iterator[Check]:
    """A copy may have new UIDs, another format or grid, or be deformed, so only its voxels can show it."""
    assert case.ct
    planning_ct, to_cbct = read_image(case.ct), cbct_to_reference.GetInverse()
    to_planning_ct = align(reference, planning_ct, deformable=True).cbct_to_ct
    yield rules.SHARED_NOISE(shared_noise(reference, planning_ct, to_planning_ct), "planning CT")
    for name, scan in {"CBCT": case.cbct, "synthetic CT": Scan(sct)}.items():
        yield rules.SHARED_NOISE(shared_noise(reference, read_image(scan), to_cbct), name)


def _tissue_figures(tissues: dict[str, TissueErrors], subject: Subject) -> Iterator[Figure]:
    body_voxels = sum(one.voxels for one in tissues.values())
    for tissue, (words, tolerance) in _TISSUES.items():
        if errors := tissues.get(tissue):
            is_judged = tissue != "gas_and_lung" or errors.voxels >= rules.LEAST_LUNG_SHARE * body_voxels
            most_hu = subject.tolerance(tolerance) if is_judged else None
            yield Figure(f"{tissue}_bias_hu", f"Bias in {words}", errors.bias_hu, "HU", most_hu)
            yield Figure(f"{tissue}_mae_hu", f"MAE in {words}", errors.mae_hu, "HU")


def guards_trial(subject: Subject, others: Sequence[Subject], **chosen: Any) -> Trial:
    """Convert the CBCT mirrored, and with another patient's CT. Neither has an ID, so the anatomy must give it away."""
    assert subject.case.ct
    cbct = oriented(read_image(subject.case.cbct), "LPS")
    checks = [_guard("The mirrored CBCT", Grid.of(cbct).place(cbct[::-1]), subject.case.ct, chosen)]
    if other := next((one.case for one in others if one.case.patient != subject.case.patient), None):
        assert other.ct
        checks.append(_guard(f"The CBCT with the planning CT of {other.name}", cbct, other.ct, chosen))
    else:
        checks.append(rules.NOT_TESTED("Another patient's planning CT can be tried only with two patients."))
    return subject.trial("guards", checks)


def _guard(what: str, cbct: sitk.Image, ct: Scan, chosen: dict[str, Any]) -> Check:
    result = convert_image(cbct, read_image(ct), **chosen)
    failed = {one.name for one in result.checks if one.verdict == "fail"}
    if UNCLEAR_LEVEL.name in failed and failed.isdisjoint({SIMILARITY.name, "mirroring"}):
        return rules.GUARD_UNCLEAR(what)
    if result.verdict == "fail":
        return rules.GUARD_HELD(what, result.reasons[0].partition(". ")[0].rstrip(".") + ".")
    return rules.GUARD_MISSED(what, result.verdict)


def earlier_image(subject: Subject, earlier: CommissioningResult, folder: Path) -> Path | None:
    """The synthetic CT that the commissioning in `folder` made from the very same scans, if it made one."""
    now = subject.outcome.record.sha256
    same = (one for one in earlier.cases if now and all(one.sha256.get(role) == now[role] for role in ("cbct", "ct")))
    return next((folder / SYNTHETIC_FOLDER / one.case / SCT_FILE for one in same), None)


def constancy_trial(subject: Subject, earlier: Path) -> Trial:
    """Compare the synthetic CT with an `earlier` one, in the CBCT's field of view."""
    if not earlier.is_file():
        raise UntestedError("The earlier commissioning's synthetic CT is no longer there. Restore it.")
    before = Scan(earlier, image=cropped_to(read_image(subject.case.cbct), read_image(earlier)))
    comparison = CaseToScore(
        subject.case.name, {SCT: subject.outcome.folder / SCT_FILE}, before, subject.case.cbct, None
    )
    scores = score_case(comparison, CONVENTIONS[DEFAULT_CONVENTION], None).scores[SCT]
    figures = [
        Figure("change_hu", "Mean absolute change", scores.mae_hu, "HU", subject.tolerance("constancy_hu")),
        Figure("mean_change_hu", "Mean change", scores.bias_hu, "HU"),
    ]
    return subject.trial("constancy", [], figures)
