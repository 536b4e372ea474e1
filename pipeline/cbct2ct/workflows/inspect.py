"""List what a folder, zip or manifest holds, the cases that it would give, and their problems."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import SimpleITK as sitk

from cbct2ct.cases import layout
from cbct2ct.cases.case import Case
from cbct2ct.cases.catalog import Catalog
from cbct2ct.cases.find import search
from cbct2ct.cases.pairs import linking_registrations
from cbct2ct.cases.treatment import TreatmentChooser
from cbct2ct.checks.dose import NO_CONTOURS, NO_TREATMENT
from cbct2ct.core.findings import Check, Checked
from cbct2ct.core.process import job
from cbct2ct.errors import InputError
from cbct2ct.io.contents import series_survey, usable_length_mm
from cbct2ct.io.dicom.series import RT_KINDS, Kind, patient_labels
from cbct2ct.io.files import File
from cbct2ct.io.images import Scan, read_image
from cbct2ct.io.manifest import write_csv
from cbct2ct.store.records import Record

_IMAGE_KINDS = {layout.CBCT: Kind.CBCT, layout.CT: Kind.CT, layout.MASK: "mask"}


@dataclass(frozen=True, kw_only=True)
class Listed:
    """A DICOM series or an image file."""

    id: str | None = None
    kind: str
    path: str
    files: int = 1
    patient: str | None = None
    scanner: str | None = None
    date: str | None = None
    position: str | None = None
    size: tuple[int, ...] | None = None
    spacing_mm: tuple[float, ...] | None = None
    usable_length_mm: float | None = None
    series_uid: str | None = None
    frame_uid: str | None = None
    patient_id: str | None = None  # This and the description only on request.
    description: str | None = None
    problem: str | None = None


@dataclass(frozen=True)
class ListedCase(Checked):
    """A case as `dose` would take it. Each of its `inputs` has a `role`, the `files` or series, and `why`."""

    case: str
    patient: str
    cbct: str  # A series' id, or a file's path.
    ct: str | None
    days_between: int | None
    link: str | None
    split: str | None
    problem: str | None
    inputs: list[dict[str, Any]]
    checks: Sequence[Check]
    dose_problem: str | None = None  # Why `dose` would refuse a case that has a plan.


@dataclass(frozen=True, kw_only=True)
class Inspection(Record):
    """The scans and cases at a path. `notes` are the messages of all checks that do not stop a case."""

    FORMAT_VERSION = 1
    FILE = "inspection.json"
    series: list[Listed]
    cases: list[ListedCase]
    notes: list[str]
    other_files: int


@job("inspect")
def inspect(
    source: Path | str, *, series: Sequence[str] = (), manifest: Path | str | None = None, identify: bool = False
) -> Inspection:
    """List the scans at a path, the cases that they give, the inputs chosen for each, and their problems.

    Args:
        source: a folder, zip, manifest or image.
        series: choices among DICOM series, such as `ct=ID`.
        manifest: a new CSV file for the cases, to edit.
        identify: also give patient IDs and series descriptions.

    Example:
        >>> [one["role"] for one in cbct2ct.inspect("export/").cases[0].inputs]
        ['cbct', 'ct', 'registration', 'structure_set', 'plan', 'doses']
    """
    if manifest and Path(manifest).exists():
        raise InputError(f"{manifest} exists, and may hold your edits. Give another name, or remove it.")
    catalog = Catalog(need_ct=False, series=series, listing=True)
    chooser = TreatmentChooser(catalog)
    cases = [_with_rt_files(case, chooser) for case in search(Path(source), catalog)]
    listed = {**_list_series(catalog, identify=identify), **_list_images(catalog, cases)}
    if not (listed or cases):
        raise next(iter(catalog.read.values())).nothing_found("scans")
    pairs = [_pair(case, listed) for case in cases]
    if manifest:
        if not cases:
            raise InputError(f"{source} gives no cases for a manifest. Name its CBCT with --series cbct=ID.")
        folder = Path(manifest).absolute().parent
        rows = [_manifest_row(*both, chooser, folder) for both in zip(cases, pairs, strict=True)]
        write_csv(Path(manifest), rows)
    checks = [one.check for one in catalog.noticed] + [check for case in cases for check in case.checks]
    return Inspection(
        series=list(listed.values()),
        cases=pairs,
        notes=list(dict.fromkeys(check.message for check in checks if check.verdict != "fail")),
        other_files=sum(contents.other_files for contents in catalog.read.values()),
    )


def _with_rt_files(case: Case, chooser: TreatmentChooser) -> Case:
    """A case can be converted without them, so what would stop `dose` is a warning here."""
    if not case.ct or case.refusal:
        return case
    with suppress(InputError):  # The chooser says what is wrong with a path.
        if not chooser.files(case, "RTPLAN"):
            return chooser.with_structure_set(case, NO_CONTOURS)
    case = chooser.with_treatment(case, partial(NO_TREATMENT, case.name))
    return case if case.structure_set else chooser.with_structure_set(case, NO_CONTOURS)


def _key(source: Scan | File) -> str:
    return source.series.id if isinstance(source, Scan) and source.series else str(source)


def _list_series(catalog: Catalog, *, identify: bool) -> dict[str, Listed]:
    listed, labels = {}, patient_labels(series for contents in catalog.read.values() for series in contents.series)
    for contents in catalog.read.values():
        surveys = series_survey(contents)
        for series in contents.series:
            length_mm, problem = surveys.get(series.id, (None, None))
            listed[series.id] = Listed(
                id=series.id,
                kind=series.kind,
                path=str(series.path),
                files=len(series.files),
                patient=labels.get(series.patient),
                scanner=series.scanner,
                date=series.date.isoformat() if series.date else None,
                position=series.position or None,
                size=series.grid.size if series.grid else None,
                spacing_mm=series.grid.spacing_mm if series.grid else None,
                usable_length_mm=length_mm,
                series_uid=series.uid,
                frame_uid=series.frame_uid,
                patient_id=series.person.id if identify else None,
                description=series.description if identify else None,
                problem=series.problem or problem,
            )
    return listed


def _list_images(catalog: Catalog, cases: list[Case]) -> dict[str, Listed]:
    paths = [path for contents in catalog.read.values() for path in contents.images]
    kinds = {path: _IMAGE_KINDS.get(layout.parse(path).role or "", "image") for path in paths}
    for case in cases:
        for scan, kind in zip((case.cbct, case.ct, case.mask), _IMAGE_KINDS.values(), strict=True):
            if scan and not scan.series and scan.path.is_file():
                kinds[scan.path] = kind
    with ThreadPoolExecutor(max_workers=4) as pool:  # Unzipping releases the interpreter.
        return {found.path: found for found in pool.map(_list_image, kinds, kinds.values())}


def _list_image(path: Path, kind: str) -> Listed:
    listed = Listed(kind=kind, path=str(path))
    try:
        image = read_image(path)
    except InputError as error:
        return replace(listed, problem=str(error))
    voxels = sitk.GetArrayViewFromImage(image)
    length_mm = usable_length_mm(voxels.__getitem__, len(voxels), image.GetSpacing()[2])
    return replace(listed, size=image.GetSize(), spacing_mm=image.GetSpacing(), usable_length_mm=length_mm)


def _pair(case: Case, listed: dict[str, Listed]) -> ListedCase:
    days, link = None, "aligned" if case.aligned else None
    if (cbct := case.cbct.series) and case.ct and (ct := case.ct.series):
        days = (cbct.date - ct.date).days if cbct.date and ct.date else None
        if case.cbct_to_ct and not link:
            link = "registration" if case.registration else "shared frame"
    keys = [_key(scan) for scan in (case.cbct, case.ct, case.mask) if scan]
    unreadable = (listed[key].problem for key in keys if key in listed)
    inputs = [{"role": role, "files": [*map(_key, its)], "why": case.why[role]} for role, its in case.inputs().items()]
    problem = case.refusal or next(filter(None, unreadable), None)
    scans = _key(case.cbct), _key(case.ct) if case.ct else None
    for_dose = next((check.message for check in case.checks if check.name == NO_TREATMENT.name), None)
    return ListedCase(case.name, case.patient, *scans, days, link, case.split, problem, inputs, case.checks, for_dose)


def _manifest_row(case: Case, pair: ListedCase, chooser: TreatmentChooser, folder: Path) -> dict[str, str]:
    def cell(path: Path) -> str:
        return (path.relative_to(folder) if path.is_relative_to(folder) else path).as_posix()

    scans = {"cbct": case.cbct, "ct": case.ct}
    row = {"case": case.name} | {column: cell(scan.path) if scan else "" for column, scan in scans.items()}
    row |= {"patient": case.patient, "split": case.split or "", "scanner": case.scanner}
    row |= {f"{column}_series": scan.series.id for column, scan in scans.items() if scan and scan.series}
    if case.mask:
        row["mask"] = cell(case.mask.path)
    if case.rival_registrations:  # Writing down the latest would pass for the user's choice.
        rivals = [one.file.path for one in linking_registrations(case, chooser.catalog).left]
        row["reg"] = cell(Path(os.path.commonpath(rivals)))
        row["note"] = f"{len(rivals)} registrations link the scans. For a dose, name the treatment's own under reg."
    elif case.registration:
        row["reg"] = cell(Path(case.registration.path))
    for modality in RT_KINDS:  # Those that lie apart from the scans would be lost.
        given = dict(case.rt_given).get(modality)
        paths = [given] if given else [Path(file.path) for file in chooser.files(case, modality)]
        is_apart = any(not any(path.is_relative_to(scan.path) for scan in scans.values() if scan) for path in paths)
        if given or (is_apart and (modality != "RTSTRUCT" or case.structure_set)):
            row[modality.lower()] = cell(Path(os.path.commonpath(paths)))
    resample = any(scan.series.resample for scan in scans.values() if scan and scan.series)
    flags = {"aligned": case.aligned, "simulated": case.marked_simulated, "resample": resample}
    row |= {column: "yes" for column, value in flags.items() if value}
    return row | ({"note": pair.problem} if pair.problem else {})
