"""Commissioning: from a clinic's own scans and planning-system doses to a report that can be signed."""

import datetime
import logging
import platform
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import SimpleITK as sitk

from cbct2ct.cases.case import UNKNOWN_SCANNER, Case
from cbct2ct.checks.commissioning import LOOSER, NOT_TESTED, OLD_LIBRARIES, SIMULATED, TOO_FEW_PATIENTS, Tested
from cbct2ct.core.findings import Check
from cbct2ct.core.process import job
from cbct2ct.errors import InputError
from cbct2ct.io.atomic import folder_lock, write_text
from cbct2ct.io.files import require_exists
from cbct2ct.io.images import read_image
from cbct2ct.io.manifest import SAVE_AS_CSV, is_manifest, read_manifest
from cbct2ct.io.site import read_site
from cbct2ct.io.tolerances import DEFAULTS, Tolerance, read_tolerances
from cbct2ct.report.commissioning import commissioning_page
from cbct2ct.store import bundles
from cbct2ct.store.commissioning import (
    COMMISSIONING_PAGE,
    ESTIMATES_FOLDER,
    SYNTHETIC_FOLDER,
    CommissionedCase,
    CommissioningResult,
    Trial,
)
from cbct2ct.store.results import ConversionResult, Outcome
from cbct2ct.workflows.commission import doses, images
from cbct2ct.workflows.commission.subject import Subject
from cbct2ct.workflows.convert import Bundles, Conversions
from cbct2ct.workflows.gamma import parse_criteria

_LIBRARIES = ("monai", "torch", "SimpleITK", "pydicom", "numpy", "scipy", "numba")
_AT_LEAST = ("patients", "gamma_pass_percent")

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Commissioning(Tested):
    """A commissioning. `record` is its `commissioning.json`, and `report` the page to sign."""

    record: CommissioningResult
    report: Path

    @property
    def checks(self) -> Sequence[Check]:  # type: ignore[override]
        """Those of its record."""
        return self.record.checks


@job("commission")
def commission(
    manifest: Path | str,
    *,
    out: Path | str,
    site: Path | str | None = None,
    tolerances: Mapping[str, float | str] | None = None,
    earlier: Path | str | None = None,
    bundle: Bundles = bundles.DEFAULT_BUNDLE,
    mask: str | None = None,
) -> Commissioning:
    """Test the conversion and the dose estimate on a clinic's own patients. What is missing makes it `incomplete`.

    Args:
        manifest: a CSV file with each patient's `cbct`, `ct` and `reference_ct`, and any planning-system doses.
        out: the folder for the synthetic CTs and the report. A rerun keeps the synthetic CTs.
        site: the site file, which may set tolerances under `commissioning`.
        tolerances: others in place of those, by name.
        earlier: an earlier commissioning's folder, to test constancy against.
        bundle, mask: as for `convert`.

    Example:
        >>> with open("patients.csv", "w") as file:
        ...     print("case,cbct,ct,reference_ct", "first,cbct/,planning_ct/,", sep="\\n", file=file)
        >>> cbct2ct.commission("patients.csv", out="commissioning").verdict
        'incomplete'
    """
    manifest, out, limits = Path(manifest), Path(out), _tolerances(site, tolerances)
    require_exists(manifest)
    if not (manifest.is_file() and is_manifest(manifest)):
        raise InputError(f"{manifest} is no manifest. Give a CSV file with a row for each patient. {SAVE_AS_CSV}")
    rows, identity = read_manifest(manifest, needs="reference_ct"), read_site(site)
    before = _earlier(Path(earlier), out) if earlier else None
    if out.is_file() or ((out / COMMISSIONING_PAGE).exists() and not CommissioningResult.find(out)):
        raise InputError(f"{out} is or holds something that no commissioning wrote. Choose another output folder.")

    def conversions(folder: str, **settings: Any) -> Conversions:
        overrides = {"find_ct": True}  # Whatever the bundle, a dose needs the planning CT round the CBCT.
        return Conversions(
            out / folder, bundle, None, mask, overrides, series=(), site=site, overwrite=False, **settings
        )

    # Two conversions, so that nothing about the plan can change or withdraw a series that has been imported.
    plain, with_dose = conversions(SYNTHETIC_FOLDER), conversions(ESTIMATES_FOLDER, dose=True)
    cases = plain.cases(manifest)
    with folder_lock(out):
        known = {path.parent.name for path in out.glob(f"{SYNTHETIC_FOLDER}/*/{ConversionResult.FILE}")}
        converted = zip(rows, *plain.run(manifest, cases), strict=True)
        subjects = [Subject(row, case, outcome, out, limits) for row, case, outcome in converted]
        _join_copies(subjects)
        trials = [
            images.image_trial(one, is_remade=one.outcome.status == "done" and one.case.name in known)
            for one in subjects
        ]
        for number, (subject, estimate) in enumerate(
            zip(subjects, _estimates(with_dose, manifest, subjects), strict=True)
        ):
            logger.info("Testing %s (%d of %d)", subject.case.name, number + 1, len(subjects))
            trials += [subject.tried("ct_numbers", images.ct_numbers_trial), subject.tried("dose", doses.dose_trial)]
            trials.append(
                subject.tried("estimate", partial(doses.estimate_trial, case=estimate[0], outcome=estimate[1]))
            )
        trials += [*_too_few(subjects, float(limits["patients"].value)), *_guards(subjects, bundle, mask)]
        settings = {"mask": mask or "the bundle's", "density_table": str(identity.density_table()["note"])}
        settings |= {"cgy_per_mu": f"{identity.cgy_per_mu:g}"}
        if earlier and before:
            trials += _constancy(subjects, before, Path(earlier))
            settings["earlier"] = f"{before.date}, cbct2ct {before.software_version}, weights {before.weights_sha256}"
        record = _record(subjects, trials, settings, limits, CommissioningResult.find(out))
        write_text(
            out / COMMISSIONING_PAGE, commissioning_page(record, {one.case.name: one.exhibits for one in subjects})
        )
        record.write(out)
    return Commissioning(record, out / COMMISSIONING_PAGE)


def _tolerances(site: Path | str | None, given: Mapping[str, float | str] | None) -> dict[str, Tolerance]:
    tolerances = read_tolerances(site, given)
    for name in (name for name, one in tolerances.items() if not one.unit):
        criterion, *others = parse_criteria(str(tolerances[name].value))
        if others or min(criterion) <= 0:
            raise InputError(f"The tolerance {name} takes one criterion above 0, as in 3/2.")
        tolerances[name] = replace(tolerances[name], value=str(criterion))
    return tolerances


def _is_looser(name: str, value: float | str) -> bool:
    default = DEFAULTS[name].value
    if isinstance(value, str) or isinstance(default, str):
        ours, usual = (parse_criteria(str(one))[0] for one in (value, default))
        return any(one > other for one, other in zip(ours, usual, strict=True))
    return value < default if name in _AT_LEAST else value > default


def _earlier(folder: Path, out: Path) -> CommissioningResult:
    if folder.resolve() == out.resolve() or not (found := CommissioningResult.find(folder)):
        raise InputError(f"{folder} holds no earlier commissioning. Give its folder, and a new one for the output.")
    return found


def _estimates(
    conversions: Conversions, manifest: Path, subjects: Sequence[Subject]
) -> list[tuple[Case, Outcome | None]]:
    """Each row's case with its plan. One whose plan is missing, or cannot be modelled, has no outcome."""
    cases = list(conversions.cases(manifest) or ())
    ready = [row for row, case in enumerate(cases) if "fail" not in (case.verdict, subjects[row].outcome.verdict)]
    outcomes = conversions.run(manifest, [cases[row] for row in ready])[1] if ready else []
    by_row = dict(zip(ready, outcomes, strict=True))
    return [(case, by_row.get(row)) for row, case in enumerate(cases)]


def _join_copies(subjects: Sequence[Subject]) -> None:
    """Rows with the same planning CT are one patient, whatever a manifest or an anonymiser has called them."""
    patients: dict[str, str] = {}
    for one in subjects:
        if one.case.ct and one.outcome.verdict != "fail":
            patient = patients.setdefault(sitk.Hash(read_image(one.case.ct)), one.case.patient)
            one.case = replace(one.case, patient=patient)


def _too_few(subjects: Sequence[Subject], least: float) -> Iterator[Trial]:
    """Several rows of one patient count once. Every row gets every test, so the others say what they lack."""
    if (count := len({one.case.patient for one in subjects})) < least:
        yield from (Trial(test, "", [TOO_FEW_PATIENTS(count, least)]) for test in ("ct_numbers", "dose", "estimate"))


def _guards(subjects: Sequence[Subject], bundle: Bundles, mask: str | None) -> list[Trial]:
    """Once for each CBCT scanner. A case that fails as it is would prove nothing."""
    sound = [one for one in subjects if one.outcome.verdict != "fail"]
    firsts = {one.case.scanner: one for one in reversed(sound)}
    in_memory = None if str(mask).lower() in ("external", "file") else mask  # An image alone has no such mask.
    run = partial(images.guards_trial, others=sound, bundle=bundle, mask=in_memory)
    logger.info("Trying the guards")
    trials = [one.tried("guards", run) for one in reversed(firsts.values())]
    return trials or [Trial("guards", "", [NOT_TESTED("No synthetic CT is sound.")])]


def _constancy(subjects: Sequence[Subject], before: CommissioningResult, folder: Path) -> list[Trial]:
    pairs = [(one, images.earlier_image(one, before, folder)) for one in subjects]
    trials = [one.tried("constancy", partial(images.constancy_trial, earlier=path)) for one, path in pairs if path]
    return trials or [Trial("constancy", "", [NOT_TESTED("The earlier commissioning had none of these scans.")])]


def _record(
    subjects: Sequence[Subject],
    trials: list[Trial],
    settings: dict[str, str],
    tolerances: dict[str, Tolerance],
    last: CommissioningResult | None,
) -> CommissioningResult:
    """`last` is the run before in this folder. Synthetic CTs that were kept from it were made with its libraries."""
    results = [one.outcome.record for one in subjects]
    made = next((one for one in results if isinstance(one, ConversionResult) and one.weights_sha256), None)
    simulated = sum(one.case.simulated for one in subjects)
    installed = {"Python": platform.python_version()} | {name: version(name) for name in _LIBRARIES}
    libraries = last.libraries if last and any(one.outcome.status == "skipped" for one in subjects) else installed
    changed = [name for name in installed if libraries.get(name) != installed[name]]
    looser = [f"{name} ({one.text})" for name, one in tolerances.items() if _is_looser(name, one.value)]
    checks = [SIMULATED(simulated, len(subjects))] * bool(simulated) + [LOOSER(", ".join(looser))] * bool(looser)
    return CommissioningResult(
        date=str(datetime.date.today()),
        weights_sha256=made.weights_sha256 if made else "",
        settings={"bundle": made.bundle if made else ""} | settings,
        libraries=libraries,
        tolerances=tolerances,
        cases=[*map(_described, subjects)],
        trials=trials,
        own_checks=checks + [OLD_LIBRARIES(", ".join(changed))] * bool(changed),
    )


def _described(subject: Subject) -> CommissionedCase:
    case, scans = subject.case, {"ct": subject.case.ct, "reference_ct": subject.reference and subject.reference.ct}
    scanners = {role: scan.series.scanner if scan.series else UNKNOWN_SCANNER for role, scan in scans.items() if scan}
    hashes = subject.outcome.record.sha256
    return CommissionedCase(
        case=case.name, simulated=case.simulated, scanners={"cbct": case.scanner} | scanners, sha256=hashes
    )
