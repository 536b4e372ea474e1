"""List what a folder, zip or manifest holds, the cases that it would give, and their problems."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import SimpleITK as sitk

from cbct2ct.errors import InputError
from cbct2ct.io import layout
from cbct2ct.io.cases import Case, search
from cbct2ct.io.catalog import Catalog
from cbct2ct.io.dicom.series import Kind, Series
from cbct2ct.io.images import Scan, read_image
from cbct2ct.io.manifest import write_manifest
from cbct2ct.io.treatment import rt_paths
from cbct2ct.io.usable import series_survey, usable_length_mm

FORMAT_VERSION = 1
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


@dataclass(frozen=True, kw_only=True)
class Pair:
    case: str
    patient: str
    cbct: str  # A series' id, or a file's path.
    ct: str | None
    days_between: int | None
    link: str | None
    split: str | None
    problem: str | None


@dataclass(frozen=True, kw_only=True)
class Inspection:
    format_version: int = FORMAT_VERSION
    series: list[Listed]
    cases: list[Pair]
    notes: list[str]
    other_files: int


def inspect(
    source: Path, *, series: Sequence[str] = (), manifest: Path | None = None, identify: bool = False
) -> Inspection:
    """`manifest` is a file to write the cases to. Patient IDs and descriptions are given only with `identify`."""
    if manifest and manifest.exists():
        raise InputError(f"{manifest} exists, and may hold your edits. Give another name, or remove it.")
    catalog = Catalog(need_ct=False, series=series, listing=True)
    cases = search(source, catalog)
    listed = {**_list_series(catalog, identify=identify), **_list_images(catalog, cases)}
    if not (listed or cases):
        raise next(iter(catalog.read.values())).nothing_found("scans")
    pairs = [_pair(case, listed) for case in cases]
    if manifest:
        if not cases:
            raise InputError(f"{source} gives no cases for a manifest. Name its CBCT with --series cbct=ID.")
        rows = [_manifest_row(case, pair, catalog, manifest) for case, pair in zip(cases, pairs, strict=True)]
        write_manifest(manifest, rows)
    return Inspection(
        series=list(listed.values()),
        cases=pairs,
        notes=list(dict.fromkeys(catalog.notes)),
        other_files=sum(contents.other_files for contents in catalog.read.values()),
    )


def _key(scan: Scan) -> str:
    return scan.series.id if scan.series else str(scan.path)


def _list_series(catalog: Catalog, *, identify: bool) -> dict[str, Listed]:
    listed = {}
    for contents in catalog.read.values():
        surveys = series_survey(contents)
        for series in contents.series:
            length_mm, problem = surveys.get(series.id, (None, None))
            listed[series.id] = Listed(
                id=series.id,
                kind=series.kind,
                path=str(series.path),
                files=len(series.files),
                patient=series.patient or None,
                scanner=series.scanner,
                date=series.date.isoformat() if series.date else None,
                position=series.position or None,
                size=series.grid.size if series.grid else None,
                spacing_mm=series.grid.spacing_mm if series.grid else None,
                usable_length_mm=length_mm,
                series_uid=series.uid,
                frame_uid=series.frame_uid,
                patient_id=series.patient_id if identify else None,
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


def _dicom_pair(case: Case) -> tuple[Series, Series] | None:
    return (case.cbct.series, case.ct.series) if case.cbct.series and case.ct and case.ct.series else None


def _pair(case: Case, listed: dict[str, Listed]) -> Pair:
    days, link = None, "aligned" if case.aligned else None
    if dicom := _dicom_pair(case):
        cbct, ct = dicom
        days = (cbct.date - ct.date).days if cbct.date and ct.date else None
        if case.cbct_to_ct and not link:
            link = "shared frame" if cbct.frame_uid == ct.frame_uid else "registration"
    unreadable = (
        listed[_key(scan)].problem for scan in (case.cbct, case.ct, case.mask) if scan and _key(scan) in listed
    )
    return Pair(
        case=case.name,
        patient=case.patient,
        cbct=_key(case.cbct),
        ct=_key(case.ct) if case.ct else None,
        days_between=days,
        link=link,
        split=case.split,
        problem=case.problem or next(filter(None, unreadable), None),
    )


def _manifest_row(case: Case, pair: Pair, catalog: Catalog, manifest: Path) -> dict[str, str]:
    folder = manifest.absolute().parent

    def cell(path: Path) -> str:
        return (path.relative_to(folder) if path.is_relative_to(folder) else path).as_posix()

    scans = {"cbct": case.cbct, "ct": case.ct}
    row = {"case": case.name} | {column: cell(scan.path) if scan else "" for column, scan in scans.items()}
    row |= {"patient": case.patient, "split": case.split or "", "scanner": case.scanner}
    row |= {f"{column}_series": scan.series.id for column, scan in scans.items() if scan and scan.series}
    if case.mask:
        row["mask"] = cell(case.mask.path)
    if pair.link == "registration" and (dicom := _dicom_pair(case)) and (linking := catalog.registrations(*dicom)):
        row["reg"] = cell(Path(linking[0].file.path))
        if len(set(case.registrations)) > 1:
            row["note"] = f"This is the latest of {len(linking)} registrations. For a dose, name the treatment's own."
    row |= {modality.lower(): cell(path) for modality, path in rt_paths(case).items()}
    resample = any(scan.series.resample for scan in scans.values() if scan and scan.series)
    flags = {"aligned": case.aligned, "simulated": case.simulated, "resample": resample}
    row |= {column: "yes" for column, value in flags.items() if value}
    return row | ({"note": pair.problem} if pair.problem else {})
