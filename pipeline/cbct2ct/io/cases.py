"""Cases, from whatever the user points at: an image, DICOM, a manifest, or a folder of any of these."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path

from cbct2ct.errors import InputError
from cbct2ct.io import layout
from cbct2ct.io.case import UNKNOWN_SCANNER, Case
from cbct2ct.io.catalog import Catalog
from cbct2ct.io.contents import read_contents
from cbct2ct.io.dicom.series import Kind, series_table
from cbct2ct.io.files import image_suffix, require_exists
from cbct2ct.io.folder_cases import FolderCases, series_name
from cbct2ct.io.manifest import SAVE_AS_CSV
from cbct2ct.io.manifest_cases import manifest_cases
from cbct2ct.io.names import require_unique
from cbct2ct.io.pairs import checked_pair
from cbct2ct.io.patients import group_by_patient
from cbct2ct.io.scan import Scan

__all__ = ["Case", "cases_kept", "find_cases", "find_images", "manifest_of", "search"]

logger = logging.getLogger(__name__)
_kept: ContextVar[tuple[tuple, list[Case]] | None] = ContextVar("kept", default=None)


def find_cases(source: Path, *, need_ct: bool, ct: Path | None = None, series: Sequence[str] = ()) -> list[Case]:
    """A case for each CBCT in `source`. A fault of one case is its `problem`; a fault of them all is raised."""
    if (kept := _kept.get()) and kept[0] == _question(source, need_ct, ct, series):
        return kept[1]
    catalog = Catalog(need_ct=need_ct, series=series)
    cases = search(source, catalog, ct=ct)
    if need_ct and not any(case.ct or case.problem for case in cases):
        table = f":\n{series_table(catalog.volumes())}\n" if catalog.volumes() else ". "
        raise InputError(f"No CBCT in {source} has a planning CT{table}{_ct_remedy(cases[0])}")
    for note in dict.fromkeys(catalog.notes):
        logger.warning("%s", note)
    return [
        replace(case, problem=f"It has no planning CT. {_ct_remedy(case)}")
        if need_ct and not (case.ct or case.problem)
        else case
        for case in cases
    ]


@contextmanager
def cases_kept(
    source: Path, *, need_ct: bool, ct: Path | None = None, series: Sequence[str] = ()
) -> Iterator[list[Case]]:
    """`find_cases`, which within the block gives the same answer without searching or warning again."""
    cases = find_cases(source, need_ct=need_ct, ct=ct, series=series)
    token = _kept.set((_question(source, need_ct, ct, series), cases))
    try:
        yield cases
    finally:
        _kept.reset(token)


def _question(source: Path, need_ct: bool, ct: Path | None, series: Sequence[str]) -> tuple:
    return Path(source).absolute(), need_ct, ct and Path(ct).absolute(), tuple(series)


def search(source: Path, catalog: Catalog, *, ct: Path | None = None) -> list[Case]:
    """`find_cases` without its demand for a CT, leaving what was seen in `catalog`."""
    require_exists(source)
    source = Path(source).absolute()
    ct = Path(ct).absolute() if ct else None
    ct_volumes = catalog.contents(ct).volumes() if ct and not image_suffix(ct.name) else []
    try:
        if manifest := manifest_of(source):
            cases = manifest_cases(manifest, catalog)
        elif source.is_file() and image_suffix(source.name):
            name = layout.case_name(layout.parse(source), source.parent)
            cases = [Case(name, Scan(source), scanner=layout.synthrad_centre(name) or UNKNOWN_SCANNER)]
        else:
            the_ct = {ct_volumes[0].id} if len(ct_volumes) == 1 and ct != source else set()
            cases = FolderCases(source, catalog, ct_given=bool(ct), excluded=the_ct).cases()
    except InputError:
        if catalog.volumes():  # A mistyped --series is the likelier cause.
            catalog.choices.require_matched(catalog.volumes())
        raise
    catalog.choices.require_matched(catalog.volumes())
    if ct:
        cases = _with_given_ct(cases, ct, catalog)
    if not (cases or catalog.listing):
        raise InputError(f"{source} holds no CBCT besides the given CT or series. Check --ct and --series.")
    require_unique((case.name, case.cbct) for case in cases)
    return group_by_patient([checked_pair(case, catalog) for case in cases], catalog.notes, compare_cts=catalog.need_ct)


def manifest_of(source: Path) -> Path | None:
    """`source` if it is a manifest, or the manifest.csv of a folder that has one."""
    if source.is_dir():
        if not (source / "manifest.csv").is_file():
            return None
        logger.info("Taking the cases from %s.", source / "manifest.csv")
        return source / "manifest.csv"
    if source.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise InputError(f"{source} is a workbook, and a manifest is a CSV file. {SAVE_AS_CSV}")
    return source if source.suffix.lower() in (".csv", ".tsv", ".txt") else None


def find_images(source: Path) -> dict[str, Scan]:
    """The planning CTs in `source`, by safe and unique names."""
    require_exists(source)
    source = Path(source).absolute()
    if source.is_file() and image_suffix(source.name):
        return {layout.case_name(layout.parse(source), source.parent): Scan(source)}
    contents = read_contents(source)
    images, left_out = layout.Layout(source, contents.images, ()).scans(layout.CT)
    found = [(layout.case_name(image, source), Scan(image.path)) for image in images]
    found += [
        (series_name(series, layout.CT), Scan.of_series(series))
        for series in contents.volumes()
        if series.kind == Kind.CT or (series.kind == Kind.UNKNOWN and layout.parse(series.folder).role != layout.CBCT)
    ]
    if not found:
        raise contents.nothing_found("planning CT")
    contents.log_notes()
    if left_out:
        logger.warning(
            "%d image file(s) without ct in their name are left out, such as %s.", len(left_out), left_out[0].path
        )
    require_unique(found)
    return dict(found)


def _ct_remedy(case: Case) -> str:
    if case.cbct.series:
        return "Add a planning CT with the same patient ID to the export, or name it with --ct or in a manifest."
    return "Name it with --ct or in a manifest, or give a folder that holds it beside the CBCT as ct.nii.gz."


def _with_given_ct(cases: list[Case], ct: Path, catalog: Catalog) -> list[Case]:
    cases = [
        case for case in cases if case.cbct.series or os.path.realpath(case.cbct.path) != os.path.realpath(ct)
    ] or cases
    paired = [replace(case, ct=catalog.scan(ct, Kind.CT, cbct=case.cbct.series)) for case in cases]
    # Patient IDs are checked pair by pair. Without them, only the other signs of a cohort can stop a mix-up.
    unchecked = [
        case for case, new in zip(cases, paired, strict=True) if not (case.cbct.series and new.ct and new.ct.series)
    ]
    patients = {case.patient.casefold() or (case.cbct.series and case.cbct.series.patient) for case in unchecked}
    own_cts = {os.path.realpath(case.ct.path) for case in unchecked if case.ct}
    if len(patients - {"", None}) > 1 or len(own_cts) > 1:
        raise InputError(
            "--ct gives one planning CT, but the input has several patients or CTs of its own. "
            "Leave --ct out, or give one patient's scans."
        )
    return paired
