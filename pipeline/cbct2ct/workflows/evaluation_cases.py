"""Which images `evaluate` compares: the converted cases, their references, and the split that is asked for."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cbct2ct.errors import InputError
from cbct2ct.io.cases import Case, find_cases, manifest_of
from cbct2ct.io.datalist import DATALIST, SECTIONS, read_datalist
from cbct2ct.io.files import image_suffix, require_exists
from cbct2ct.io.images import Scan
from cbct2ct.io.records import read_json

SCT_FILE = "sct.nii.gz"
ALL = "all"

_NO_CBCT = "The raw CBCT is not known, so it is not scored beside the synthetic CT. Give it with --cbct."
_SIMULATED = "are simulated. These figures are not clinical results, and cannot be set beside any."
_TRAINED_ON = "are of patients in the training split, so these figures flatter the model."
_VALIDATED_ON = "are validation cases, which chose the model's weights."
_NO_SPLIT = (
    "have no split, so the model may have been trained on them. Give the folder that `cbct2ct prepare` wrote as the "
    "reference, or add a split column to the manifest."
)
_GUIDED = "were converted with a planning CT. If the reference is that same CT, the figures flatter the model."
_NOT_ALIGNED = "are not marked as aligned. They are compared as they lie, so any misregistration counts as error."


@dataclass(frozen=True)
class Comparison:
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
class Plan:
    """`unusable` and `skipped` give the reason for each case that cannot be scored, or was not asked for."""

    comparisons: list[Comparison]
    is_cohort: bool
    split: str = ALL
    unusable: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def plan_comparisons(
    runs: Mapping[str, Path], reference: Path, *, mask: Path | None, cbct: Path | None, split: str | None
) -> Plan:
    for path in (*runs.values(), reference):
        require_exists(path)
    lists_cases = (reference / DATALIST).is_file() or (reference.is_file() and manifest_of(reference))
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


def _record_of(sct: Path) -> dict[str, Any]:
    record = sct.with_name("result.json")
    return read_json(record) if sct.name == SCT_FILE and record.is_file() else {}


def _guidance_notes(comparisons: list[Comparison]) -> list[str]:
    guided = sum(any(_record_of(sct).get("planning_ct_used") for sct in one.scts.values()) for one in comparisons)
    return [f"{guided} of {len(comparisons)} cases {_GUIDED}"] if guided else []


def _source_cbct(sct: Path) -> Path | None:
    """The file that `convert` made this synthetic CT from, if that was recorded and is still there."""
    source = Path(str(_record_of(sct).get("input") or ""))
    return source if _is_image_file(source) else None


def _one_case(runs: Mapping[str, Path], ct: Path, mask: Path | None, cbct: Path | None) -> Plan:
    scts = {run: _only_image(path) for run, path in runs.items()}
    first = next(iter(scts.values()))
    cbct = cbct or _source_cbct(first)
    name = first.absolute().parent.name if first.name == SCT_FILE else first.name
    comparisons = [Comparison(name, scts, ct, cbct, mask)]
    return Plan(comparisons, is_cohort=False, notes=[_NO_CBCT] * (not cbct) + _guidance_notes(comparisons))


def _cohort(runs: Mapping[str, Path], reference: Path, split: str | None) -> Plan:
    """The test cases, unless `split` says otherwise or the reference has no splits."""
    cases = _reference_cases(reference)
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
    comparisons, unusable = [], {}
    for case in chosen:
        try:
            comparisons.append(_comparison(case, runs))
        except InputError as error:
            unusable[case.name] = str(error)
    return Plan(comparisons, True, split, unusable, skipped, _cautions(chosen, cases) + _guidance_notes(comparisons))


def _comparison(case: Case, runs: Mapping[str, Path]) -> Comparison:
    if case.problem or case.ct is None:
        raise InputError(case.problem or "It has no CT. Add one to the reference.")
    scts = {run: folder / case.name / SCT_FILE for run, folder in runs.items()}
    if missing := [str(path) for path in scts.values() if not path.is_file()]:
        raise InputError(f"There is no {' or '.join(missing)}. Convert this case, then evaluate again.")
    sources = {source.resolve() for source in map(_source_cbct, scts.values()) if source} - {case.cbct.path.resolve()}
    return Comparison(
        case.name, scts, case.ct, case.cbct, case.mask, sources, case.patient, case.scanner, case.split, case.simulated
    )


def _reference_cases(reference: Path) -> list[Case]:
    if not (reference / DATALIST).is_file():
        return find_cases(reference, need_ct=True)
    datalist = read_datalist(reference)
    return [_prepared_case(entry, split) for split, section in SECTIONS.items() for entry in datalist[section]]


def _prepared_case(entry: Mapping[str, Any], split: str) -> Case:
    cbct, ct, mask = (Scan(entry[f"reference_{image}"]) for image in ("cbct", "ct", "mask"))
    described = {key: entry[key] for key in ("patient", "scanner", "simulated")}
    return Case(name=entry["case"], cbct=cbct, ct=ct, mask=mask, split=split, aligned=True, **described)


def _cautions(chosen: list[Case], everyone: list[Case]) -> list[str]:
    trained_on = {case.patient for case in everyone if case.split == "train"}
    cautions = {
        _SIMULATED: [case.simulated for case in chosen],
        _TRAINED_ON: [case.patient in trained_on for case in chosen],
        _VALIDATED_ON: [case.split == "val" for case in chosen],
        _NO_SPLIT: [not case.split for case in chosen],
        _NOT_ALIGNED: [not case.aligned for case in chosen],
    }
    return [f"{sum(applies)} of {len(chosen)} cases {text}" for text, applies in cautions.items() if any(applies)]
