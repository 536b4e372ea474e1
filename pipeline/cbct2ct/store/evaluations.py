"""Which stored images `evaluate` compares, and the records of evaluations and of dose comparisons."""

from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from cbct2ct import __version__
from cbct2ct.cases.case import Case
from cbct2ct.cases.find import find_cases, manifest_of
from cbct2ct.checks import images as rules
from cbct2ct.core.findings import Check
from cbct2ct.errors import InputError
from cbct2ct.io.contents import read_contents
from cbct2ct.io.files import image_suffix, require_exists
from cbct2ct.io.images import Scan, scan_checks
from cbct2ct.store.datalist import SECTIONS, Datalist, read_datalist, scan_hashes
from cbct2ct.store.records import Record
from cbct2ct.store.results import SCT_FILE, SEEN_DIGITS, ConversionResult

ALL = "all"


@dataclass(frozen=True, kw_only=True)
class EvaluationRecord(Record):
    """An evaluation's figures. In the file, the first run's `means` stand at the top level."""

    FORMAT_VERSION = 1
    FILE = "evaluation.json"
    software_version: str = __version__
    convention: str
    means: dict[str, float | None]
    cbct: dict[str, float | None] | None
    runs: list[str]
    split: str
    simulated: bool
    notes: list[str]
    checks: list[Check] = field(default_factory=list)
    failed: dict[str, str]
    skipped: dict[str, str]
    summary: dict[str, Any]
    by_scanner: dict[str, Any]
    by_tissue: dict[str, Any]
    paired_tests: list[dict[str, Any]]
    cases: list[dict[str, Any]]

    def _values(self) -> dict[str, Any]:
        return {name: value for name, value in (self.means | super()._values()).items() if name != "means"}

    @classmethod
    def _migrated(cls, content: dict[str, Any]) -> dict[str, Any]:
        return content | {"means": {name: content[name] for name in content["summary"][content["runs"][0]]}}


@dataclass(frozen=True, kw_only=True)
class DoseComparisonRecord(Record):
    """The gamma results and dose figures of each case, and the cause for those that `failed`."""

    FORMAT_VERSION = 1
    FILE = "dose_comparison.json"
    software_version: str = __version__
    reference: str = "ct_dose"
    local: bool
    cutoff_percent: float
    cases: list[dict[str, Any]]
    failed: dict[str, str]


@dataclass(frozen=True)
class CaseToScore:
    """One case: its synthetic CTs by run, and its reference. `converted_from` are to be the same scan as `cbct`."""

    case: str
    scts: Mapping[str, Path]
    ct: Scan | Path
    cbct: Scan | Path | None
    mask: Scan | Path | None
    converted_from: Collection[Path] = ()
    patient: str = ""
    scanner: str = "unknown"
    split: str | None = None
    simulated: bool = False


@dataclass(frozen=True)
class EvaluationPlan:
    """What to score. `unusable` and `skipped` say why a case cannot be scored, or was not asked for."""

    comparisons: list[CaseToScore]
    is_cohort: bool
    split: str = ALL
    unusable: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    checks: list[Check] = field(default_factory=list)


def plan_comparisons(
    runs: Mapping[str, Path], reference: Path, *, mask: Path | None, cbct: Path | None, split: str | None
) -> EvaluationPlan:
    """Pair each run's synthetic CTs with their references, for one case or a cohort."""
    for path in (*runs.values(), reference):
        require_exists(path)
    lists_cases = (reference / Datalist.FILE).is_file() or (reference.is_file() and manifest_of(reference))
    folders = [bool(_converted_cases(path)) for path in runs.values()]
    if _is_image_file(reference) or not (lists_cases or any(folders)):
        if split:
            raise InputError("--split chooses among a cohort's cases. Leave it out for one case.")
        return _one_case(runs, reference, mask, cbct)
    if not all(folders):
        raise InputError(
            f"{list(runs.values())[folders.index(False)]} holds no <case>/{SCT_FILE}. For a cohort give output folders "
            "of `cbct2ct convert`; for one case give its CT as the reference."
        )
    if mask or cbct:
        raise InputError(
            f"--mask and --cbct are for one case's {SCT_FILE}. A cohort's come from its reference: leave them out."
        )
    return _cohort(runs, reference, split)


def _converted_cases(folder: Path) -> list[str]:
    """The names of the cases in an output folder of `convert`; none for any other path."""
    return sorted(path.parent.name for path in folder.glob(f"*/{SCT_FILE}") if not path.parent.name.startswith("."))


def _is_image_file(path: Path) -> bool:
    return path.is_file() and bool(image_suffix(path.name))


def _only_image(path: Path) -> Path:
    """The image that `path` means: itself, or the synthetic CT of the one case that `convert` wrote there."""
    names = _converted_cases(path)
    if len(names) > 1:
        raise InputError(
            f"{path} holds {len(names)} cases, but one CT is compared. Name one case's {SCT_FILE}, or give a manifest "
            "or an output folder of `cbct2ct prepare` as the reference."
        )
    inside = path.joinpath(*names, SCT_FILE)
    return inside if inside.is_file() else path


def _check_guidance(comparisons: list[CaseToScore]) -> list[Check]:
    results = [[ConversionResult.beside(sct, SCT_FILE) for sct in one.scts.values()] for one in comparisons]
    guided = sum(any(result and result.planning_ct_used for result in of_case) for of_case in results)
    return [rules.GUIDED_CASES(guided, len(comparisons))] if guided else []


def _source_cbct(sct: Path) -> Path | None:
    """The file that `convert` made this synthetic CT from, if that was recorded and is still there."""
    result = ConversionResult.beside(sct, SCT_FILE)
    return Path(result.input) if result and result.input and _is_image_file(Path(result.input)) else None


def _one_case(runs: Mapping[str, Path], ct: Path, mask: Path | None, cbct: Path | None) -> EvaluationPlan:
    scts = {run: _only_image(path) for run, path in runs.items()}
    first = next(iter(scts.values()))
    cbct = cbct or _source_cbct(first)
    name = first.absolute().parent.name if first.name == SCT_FILE else first.name
    comparisons = [CaseToScore(name, scts, ct, cbct, mask)]
    checks = [check for path in (*scts.values(), ct, cbct, mask) if path for check in scan_checks(path)]
    checks += [rules.NO_RAW_CBCT()] * (not cbct) + _check_guidance(comparisons)
    scans = [Scan(path) for path in (ct, cbct) if path]
    checks += [rules.SEEN_BY_WEIGHTS(1, 1)] * _was_seen(scts.values(), lambda: _hashes_of(scans))
    return EvaluationPlan(comparisons, is_cohort=False, checks=checks)


def _cohort(runs: Mapping[str, Path], reference: Path, split: str | None) -> EvaluationPlan:
    """The test cases, unless `split` says otherwise or the reference has no splits."""
    cases, is_asked = _reference_cases(reference), bool(split)
    split = split or ("test" if any(case.split for case in cases) else ALL)
    if split not in (*SECTIONS, ALL):
        raise InputError(f"There is no split '{split}'. Choose from {', '.join(SECTIONS)} or {ALL}.")
    chosen = [case for case in cases if split in (ALL, case.split)]
    if not chosen:
        present = [name for name in SECTIONS if any(case.split == name for case in cases)]
        raise InputError(f"{reference} has no {split} case. Choose with --split from: {', '.join([*present, ALL])}.")
    reasons = {case.name: f"the split is {case.split or 'not given'}" for case in cases}
    converted = {name for folder in runs.values() for name in _converted_cases(folder)}
    if converted.isdisjoint(reasons):
        raise InputError(
            f"No converted case has the name of a case in {reference}. Convert that cohort, or for one scan give its "
            f"{SCT_FILE} and its CT."
        )
    others = sorted(converted - {case.name for case in chosen})
    skipped = {name: reasons.get(name, "the reference has no such case") for name in others}
    seen = _seen_patients(cases, chosen, runs, reference)
    leaks = [case for case in chosen if case.patient in seen and case.split not in ("train", "val")]
    checks = [rules.SEEN_BY_WEIGHTS(len(leaks), len(chosen))] * bool(leaks)
    if leaks and not is_asked:
        if len(leaks) == len(chosen):
            raise InputError(
                f"The weights were trained or validated on every patient of {reference} that would be scored. Give "
                "other patients, or score them all the same with `--split all`."
            )
        skipped |= {case.name: "the weights have seen this patient" for case in leaks}
        checks, chosen = [rules.LEFT_OUT_AS_SEEN(len(leaks), len(chosen))], [one for one in chosen if one not in leaks]
    comparisons, unusable = [], {}
    for case in chosen:
        try:
            comparisons.append(_comparison(case, runs))
        except InputError as error:
            unusable[case.name] = str(error)
    checks += _cautions(chosen, cases) + _check_guidance(comparisons)
    return EvaluationPlan(comparisons, True, split, unusable, skipped, checks)


def _hashes_of(scans: Iterable[Scan]) -> set[str]:
    hashes = set()
    for scan in scans:
        with suppress(InputError):  # Scoring it will say why it cannot be read.
            is_listed = scan.series or _is_image_file(scan.path)
            listed = [scan] if is_listed else map(Scan.of_series, read_contents(scan.path).volumes())
            hashes |= {one.content_hash() for one in listed}
    return hashes


def _was_seen(scts: Iterable[Path], hashes_of_reference: Callable[[], set[str]]) -> bool:
    """Whether the weights behind any of these images were trained or validated on its scans, or on the reference's."""
    for sct in scts:
        with suppress(InputError):  # Scoring it will say that its record is damaged.
            if (result := ConversionResult.beside(sct, SCT_FILE)) and result.weights_saw:
                hashes = {*result.sha256.values(), *hashes_of_reference()}
                if any(one[:SEEN_DIGITS] in result.weights_saw for one in hashes):
                    return True
    return False


def _seen_patients(cases: list[Case], chosen: list[Case], runs: Mapping[str, Path], reference: Path) -> set[str]:
    """Whatever the reference's splits say: it may have been prepared anew since the training."""
    prepared = read_datalist(reference).entries() if (reference / Datalist.FILE).is_file() else ()
    known = {entry["case"]: scan_hashes(entry) for _, entry in prepared if "sha256" in entry}

    @cache
    def hashes(patient: str) -> set[str]:
        own = [case for case in cases if case.patient == patient]
        return set().union(*(known.get(case.name) or _hashes_of(filter(None, (case.cbct, case.ct))) for case in own))

    return {
        case.patient
        for case in chosen
        if _was_seen([folder / case.name / SCT_FILE for folder in runs.values()], partial(hashes, case.patient))
    }


def _comparison(case: Case, runs: Mapping[str, Path]) -> CaseToScore:
    if case.refusal or case.ct is None:
        raise InputError(case.refusal or "It has no CT. Add one to the reference.")
    scts = {run: folder / case.name / SCT_FILE for run, folder in runs.items()}
    if missing := [str(path) for path in scts.values() if not path.is_file()]:
        raise InputError(f"There is no {' or '.join(missing)}. Convert this case, then evaluate again.")
    sources = {source.resolve() for source in map(_source_cbct, scts.values()) if source} - {case.cbct.path.resolve()}
    about = case.patient, case.scanner, case.split, case.simulated
    return CaseToScore(case.name, scts, case.ct, case.cbct, case.mask, sources, *about)


def _reference_cases(reference: Path) -> list[Case]:
    if not (reference / Datalist.FILE).is_file():
        return find_cases(reference, need_ct=True)
    cases = []
    for split, entry in read_datalist(reference).entries():
        cbct, ct, mask = (Scan(entry[f"reference_{image}"]) for image in ("cbct", "ct", "mask"))
        described = {key: entry[key] for key in ("patient", "scanner")} | {"marked_simulated": entry["simulated"]}
        cases.append(Case(entry["case"], cbct, ct, mask, split=split, aligned=True, **described))
    return cases


def _cautions(chosen: list[Case], everyone: list[Case]) -> list[Check]:
    trained_on = {case.patient for case in everyone if case.split == "train"}
    cautions = {
        rules.SIMULATED_CASES: [case.simulated for case in chosen],
        rules.TRAINED_ON: [case.patient in trained_on for case in chosen],
        rules.VALIDATED_ON: [case.split == "val" for case in chosen],
        rules.NO_SPLIT: [not case.split for case in chosen],
        rules.NOT_ALIGNED: [not case.aligned for case in chosen],
    }
    usable = [case for case in chosen if not case.refusal]
    own = [replace(one, message=f"{case.name}: {one.message}") for case in usable for one in case.checks]
    return [rule(sum(applies), len(chosen)) for rule, applies in cautions.items() if any(applies)] + own
