"""The cases that a manifest lists. A row whose files are at fault becomes a case that is refused."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from cbct2ct.cases import layout
from cbct2ct.cases.case import UNKNOWN_SCANNER, Case, safe_name
from cbct2ct.cases.catalog import AmbiguityError, Catalog
from cbct2ct.cases.external import is_structure_set
from cbct2ct.cases.folders import series_name
from cbct2ct.checks.inputs import REFUSED
from cbct2ct.core.findings import Check
from cbct2ct.errors import InputError
from cbct2ct.io.dicom.objects import NAMES
from cbct2ct.io.dicom.series import Kind, Series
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
    resample = row.flag("resample")

    def scan(column: str, kind: Kind, cbct: Series | None = None) -> Scan | None:
        path = None
        try:
            if not (path := row.path(column)):
                return None
            if column == "mask" and is_structure_set(path):
                return Scan(path)
            found = catalog.scan(path, kind, series_id=row.text(f"{column}_series"), cbct=cbct)
        except AmbiguityError as ambiguity:
            checks.append(catalog.tolerate(ambiguity, about_ct=kind == Kind.CT))
            if kind != Kind.CT:
                checks.append(REFUSED(f"{row}: it is not clear which series is the {column}."))
            return None
        except InputError as error:
            checks.append(REFUSED(f"{row}: {error}" if path else error))
            return Scan(path) if path else None
        return replace(found, series=replace(found.series, resample=True)) if resample and found.series else found

    cbct = scan("cbct", Kind.CBCT)
    if cbct is None:
        checks.append(REFUSED(f"{row} gives no CBCT. Fill in its cbct cell, or remove the row."))
    name = safe_name(row.text("case")) if row.text("case") else _default_name(cbct, row)
    about: dict[str, Any] = {"patient": row.text("patient"), "scanner": row.text("scanner") or UNKNOWN_SCANNER}
    about |= {"split": row.split()} | {column: row.flag(column) for column in ("aligned", "simulated", "accept")}
    case = Case(name, cbct or Scan(row.manifest.with_name(f"{row.manifest.name} line {row.line}")), **about)
    ct, mask = scan("ct", Kind.CT, case.cbct.series), scan("mask", Kind.UNKNOWN)
    case = case.using(IN_MANIFEST, cbct=case.cbct, ct=ct, mask=mask).with_checks(*checks)
    try:
        case = replace(case, rt_given=tuple((kind, path) for kind in NAMES if (path := row.path(kind.lower()))))
        return case if case.refusal else _with_registration(case, row, catalog)
    except InputError as error:
        return case.with_checks(REFUSED(f"{row}: {error}"))


def _default_name(cbct: Scan | None, row: Row) -> str:
    if cbct is None:
        return f"line-{row.line}"
    if cbct.series:
        return series_name(cbct.series, layout.CBCT)
    return layout.case_name(layout.parse(cbct.path), row.manifest.parent)


def _with_registration(case: Case, row: Row, catalog: Catalog) -> Case:
    if transform := row.path("transform"):
        require_exists(transform)
        if case.aligned or row.path("reg"):
            raise InputError("It has a transform, and also `aligned` or a reg. Keep one of them.")
        return case.using(IN_MANIFEST, transform=transform)
    if not (path := row.path("reg")) or case.ct is None:
        return case
    require_exists(path)
    contents = catalog.contents(path)
    if not contents.registrations:
        raise InputError(f"{path} holds no usable DICOM registration. {contents.explanation() or 'Check the path.'}")
    from_uid, to_uid = case.cbct.frame_uid, case.ct.frame_uid
    best = max(contents.registrations, key=lambda found: (found.links(from_uid, to_uid), found.made))
    case = replace(case, cbct_to_ct=best.matrix(from_uid=from_uid, to_uid=to_uid))
    return case.using(IN_MANIFEST, registration=best.file)
