"""The cases that a manifest lists. A row whose files are at fault becomes a case that is refused."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from cbct2ct.cases import layout
from cbct2ct.cases.case import UNKNOWN_SCANNER, Case, safe_name
from cbct2ct.cases.catalog import Catalog
from cbct2ct.cases.ct_choice import with_ct_at
from cbct2ct.cases.external import is_structure_set
from cbct2ct.cases.folders import series_name
from cbct2ct.checks.inputs import REFUSED
from cbct2ct.core.findings import Check
from cbct2ct.errors import AmbiguityError, InputError
from cbct2ct.io.dicom.series import RT_KINDS, Kind
from cbct2ct.io.files import require_exists
from cbct2ct.io.images import Scan
from cbct2ct.io.manifest import Row, read_manifest

IN_MANIFEST = "The manifest names it"


def manifest_cases(path: Path, catalog: Catalog) -> list[Case]:
    """A case for each row, or for those whose CBCT --series names."""
    cases = [_case(row, catalog) for row in read_manifest(path)]
    if catalog.choices.only_cbcts:
        return [case for case in cases if case.cbct.series and case.cbct.series.id in catalog.choices.named]
    return cases


def _case(row: Row, catalog: Catalog) -> Case:
    checks: list[Check] = []

    def scan(column: str, kind: Kind) -> Scan | None:
        path = None
        try:
            if not (path := row.path(column)):
                return None
            if column == "mask" and is_structure_set(path):
                return Scan(path)
            return catalog.scan(path, kind, series_id=row.text(f"{column}_series"))
        except InputError as error:
            checks.append(REFUSED(f"{row}: {error}" if path else error))
            return Scan(path) if path and not isinstance(error, AmbiguityError) else None

    if (cbct := scan("cbct", Kind.CBCT)) is None and not checks:
        checks.append(REFUSED(f"{row} gives no CBCT. Fill in its cbct cell, or remove the row."))
    name = safe_name(row.text("case")) if row.text("case") else _default_name(cbct, row)
    about: dict[str, Any] = {"patient": row.text("patient"), "scanner": row.text("scanner") or UNKNOWN_SCANNER}
    about |= {"split": row.split(), "marked_simulated": row.flag("simulated")}
    about |= {column: row.flag(column) for column in ("aligned", "accept")}
    case = Case(name, cbct or Scan(row.manifest.with_name(f"{row.manifest.name} line {row.line}")), **about)
    case, resample = case.using(IN_MANIFEST, cbct=case.cbct, mask=scan("mask", Kind.UNKNOWN)), row.flag("resample")
    try:
        case = _with_planning_data(case.with_checks(*checks), row, catalog)
    except InputError as error:
        case = case.with_checks(*checks, REFUSED(error if str(error).startswith(str(row)) else f"{row}: {error}"))
    for role in ("cbct", "ct", "mask") if resample else ():
        if (found := getattr(case, role)) and found.series:
            case = replace(case, **{role: replace(found, series=replace(found.series, resample=True))})
    return case


def _default_name(cbct: Scan | None, row: Row) -> str:
    if cbct is None:
        return f"line-{row.line}"
    if cbct.series:
        return series_name(cbct.series, layout.CBCT)
    return layout.case_name(layout.parse(cbct.path), row.manifest.parent)


def _with_planning_data(case: Case, row: Row, catalog: Catalog) -> Case:
    given = {kind: path for kind in (*RT_KINDS, "REG") if (path := row.path(kind.lower()))}
    case = replace(case, rt_given=tuple(given.items()))
    if ct := row.path("ct"):
        case = with_ct_at(catalog, case, ct, IN_MANIFEST, series_id=row.text("ct_series"))
    if not (transform := row.path("transform")):
        return case
    require_exists(transform)
    if case.aligned or "REG" in given:
        raise InputError("It has a transform, and also `aligned` or a reg. Keep one of them.")
    return case.using(IN_MANIFEST, transform=transform)
