"""The cases in a source, as the dictionaries that the transform chains start from."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from cbct2ct.errors import InputError
from cbct2ct.io import layout
from cbct2ct.io.cases import Case, find_cases
from cbct2ct.io.planning_cts import planning_ct_cases

Items = list[dict[str, Any]]


def pair_items(*, source: Path | str | None, series: Sequence[str] | str = ()) -> Items:
    """Pairs to prepare: the CBCT as `image`, and the CT as `label`."""
    return [
        _item(replace(case, rt_found=(), rt_given=()), label=case.ct) for case in _cases(source, series, need_ct=True)
    ]


def ct_items(*, source: Path | str | None) -> Items:
    """Planning CTs to prepare, as `image`."""
    return [] if source is None else [_item(case) for case in planning_ct_cases(Path(str(source)))]


def conversion_items(
    *,
    source: Path | str | None,
    ct: Path | str | None,
    find_ct: bool,
    series: Sequence[str] | str = (),
    dose: bool = False,
    rtstruct: Path | str | None = None,
    rtplan: Path | str | None = None,
    rtdose: Path | str | None = None,
) -> Items:
    """CBCTs to convert, with the `planning_ct` that is given or, with `find_ct` or `dose`, that each must have."""
    named = {"RTSTRUCT": rtstruct, "RTPLAN": rtplan, "RTDOSE": rtdose}
    given = {modality: Path(str(path)).absolute() for modality, path in named.items() if path}
    cases, items = _cases(source, series, need_ct=find_ct or dose, ct=None if ct is None else Path(str(ct))), []
    if given and len({case.ct for case in cases}) > 1:
        raise InputError("The input has several planning CTs. Name each one's RT files in a manifest, not as options.")
    for case in cases:
        uses_ct = bool(ct or find_ct or dose)
        if case.problem == case.mismatch and uses_ct:  # Another patient's CT gets a verdict and a report.
            case = replace(case, problem=None)
        if uses_ct and not case.problem and _named_the_other_way(case):
            case = replace(case, problem="By their names, the CBCT and the CT are swapped. Swap them, or rename them.")
        needed = [found for found in case.rt_found if dose or (uses_ct and case.cbct.is_dicom and found[0] != "RTDOSE")]
        case = replace(case, rt_found=tuple(needed), rt_given=tuple((dict(case.rt_given) | given).items()))
        items.append(_item(case, planning_ct=case.ct if uses_ct else None))
    return items


def _named_the_other_way(case: Case) -> bool:
    roles = [layout.parse(scan.path).role for scan in (case.cbct, case.ct) if scan and not scan.is_dicom]
    return roles == [layout.CT, layout.CBCT]


def _cases(source: Path | str | None, series: Sequence[str] | str, **options: Any) -> list[Case]:
    chosen = [str(item) for item in (series if isinstance(series, list | tuple) else [series])]
    return [] if source is None else find_cases(Path(str(source)), series=chosen, **options)


def _item(case: Case, **scans: Any) -> dict[str, Any]:
    return {"case": case} | {
        key: scan for key, scan in {"image": case.cbct, "mask": case.mask, **scans}.items() if scan
    }
