"""The series and registrations among a set of files, from their headers."""

import datetime
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from cbct2ct.checks.inputs import REPEATED_SLICES, UNREAD_FILES
from cbct2ct.errors import InputError, LimitError
from cbct2ct.io.dicom.header import Header, Labels, read_header
from cbct2ct.io.dicom.objects import date_of
from cbct2ct.io.dicom.registration import Registration, read_registration
from cbct2ct.io.dicom.series import REGISTRATION, Series, other_kind, volume_kind
from cbct2ct.io.dicom.stack import Stack, stack_slices
from cbct2ct.io.files import READ_ERRORS, File, Noticed, Opener, short_digest

_HU = re.compile(r"|hu|hou?nd?sfield.*", re.IGNORECASE)


@dataclass
class Index:
    """The DICOM among some files. `other_files` counts the rest."""

    series: list[Series] = field(default_factory=list)
    stacks: dict[str, Stack] = field(default_factory=dict)  # By series id.
    registrations: list[Registration] = field(default_factory=list)
    noticed: list[Noticed] = field(default_factory=list)
    other_files: int = 0


def index_files(files: Iterable[File]) -> Index:
    """Group files into series, and stack those that are volumes."""
    index = Index()
    with Opener() as opener:
        headers = _read_headers(files, opener, index)
        cut_short = [header for header in headers if header.cut_short]
        for identifier, group in _group([header for header in headers if not header.cut_short]):
            series = _describe(identifier, group)
            if series.is_volume:
                series = _stack(series, group, cut_short, index)
            elif series.kind == REGISTRATION:
                _add_registrations(series, index)
            index.series.append(series)
    index.noticed += _unread(cut_short, "truncated or damaged. Copy or export again.")
    index.series.sort(key=lambda s: (s.patient, not s.is_volume, s.date or datetime.date.max, s.time, s.id))
    return index


def _unread(headers: Iterable[Header], fault: str) -> Iterator[Noticed]:
    """One for each folder, so that a case hears only of the files that lie with its own."""
    by_folder = defaultdict(list)
    for header in headers:
        by_folder[header.file.folder].append(header.file)
    for folder, (first, *more) in by_folder.items():
        yield Noticed(UNREAD_FILES(f"{first} {f'and {len(more)} more files are' if more else 'is'} {fault}"), folder)


def _read_headers(files: Iterable[File], opener: Opener, index: Index) -> list[Header]:
    headers, others = [], []
    for file in files:
        try:
            with opener.open(file) as stream:
                header = read_header(stream, file)
        except (*READ_ERRORS, KeyError):
            header = None
        if header:
            headers.append(header)
        else:
            others.append(Header(file, Labels(), cut_short=True))
    # A file that is empty, overwritten or unreadable is junk, unless it is named just like the slices beside it.
    slice_names = {_name_pattern(header.file) for header in headers if _is_slice(header)} if others else set()
    headers += [header for header in others if _name_pattern(header.file) in slice_names]
    junk = [header for header in others if _name_pattern(header.file) not in slice_names]
    index.other_files = len(junk)
    misnamed = [header for header in junk if str(header.file).lower().endswith((".dcm", ".ima"))]
    index.noticed += _unread(misnamed, "not readable as DICOM, and left out. If that is a slice, export again.")
    return headers


def _name_pattern(file: File) -> tuple[str, str]:
    return file.folder, re.sub(r"\d+", "0", str(file)[len(file.folder) :])


def _is_slice(header: Header) -> bool:
    return bool(header.slices or header.fault)


def _group(headers: Iterable[Header]) -> Iterator[tuple[str, list[Header]]]:
    """Each series' id and files. A localiser that shares its scan's series UID is set apart."""
    groups: dict[tuple[str, str], list[Header]] = defaultdict(list)
    for header in headers:
        kind = "" if _is_slice(header) else other_kind(header.labels)
        groups[header.labels.SeriesInstanceUID or header.file.folder, kind].append(header)
    for key, group in groups.items():
        # Some anonymisers give every scan one series UID. Scans that have their own folders can still be told apart.
        owners: dict[str, set[tuple[str, str, str]]] = defaultdict(set)
        scans: dict[tuple[str, str, str], list[Header]] = defaultdict(list)
        for header in group:
            owner = (header.labels.PatientID, header.labels.FrameOfReferenceUID, header.labels.StudyInstanceUID)
            owners[header.file.folder].add(owner)
            scans[owner].append(header)
        if any(len(found) > 1 for found in owners.values()):
            scans = {min(scans): group}
        shared = Counter(owner[1:] for owner in scans)
        for owner, scan in scans.items():
            tie_break = scan[0].file.folder if shared[owner[1:]] > 1 else ""
            yield f"s{short_digest(*key, *owner[1:], tie_break)}", scan  # The letter keeps it text in a spreadsheet.


def _date(labels: Labels) -> datetime.date | None:
    texts = labels.AcquisitionDate, labels.SeriesDate, labels.ContentDate, labels.StudyDate
    return next(filter(None, map(date_of, texts)), None)


def _describe(identifier: str, group: list[Header]) -> Series:
    labels = min({header.labels for header in group})  # The same, whatever the files' order.
    files = tuple(header.file for header in group)
    places = {file.path if file.member or len(files) == 1 else file.folder for file in files}
    frames = {header.labels.FrameOfReferenceUID for header in group}
    return Series(
        id=identifier,
        uid=labels.SeriesInstanceUID,
        kind=volume_kind(labels) if _is_slice(group[0]) else other_kind(labels),
        path=Path(os.path.commonpath(list(places))),
        files=files,
        person=labels.person,
        study_uid=labels.StudyInstanceUID,
        frame_uid=labels.FrameOfReferenceUID or None if len(frames) == 1 else None,
        scanner=f"{labels.Manufacturer} {labels.ManufacturerModelName}".strip() or "unknown",
        description=labels.SeriesDescription,
        date=_date(labels),
        time=labels.SeriesTime,
        position=labels.PatientPosition,
        single_slice=len(group) == 1 and len(group[0].slices) == 1,
        instance_uids=frozenset(header.uid for header in group) - {""},
        sop_class=labels.SOPClassUID,
        is_ours=labels.is_ours,
        simulated=labels.SyntheticData.upper() == "YES" and not labels.is_ours,
        lossy=any(header.labels.LossyImageCompression == "01" for header in group),
        units=min((units for header in group if not _HU.fullmatch(units := header.labels.RescaleType)), default=""),
    )


def _stack(series: Series, group: list[Header], cut_short: list[Header], index: Index) -> Series:
    name = f"Series {series.id}"
    try:
        _require_whole(series, group, cut_short, name)
        stack = stack_slices([one for header in group for one in header.slices], name=name)
    except InputError as error:
        return replace(series, fault=str(error), oversized=isinstance(error, LimitError))
    index.stacks[series.id] = stack
    if repeated := sum(len(plane) > 1 for plane in stack.planes):
        index.noticed.append(Noticed(REPEATED_SLICES(name, repeated), series.id))
    return replace(series, grid=stack.grid, unevenness=stack.unevenness, has_gaps=stack.has_gaps)


def _require_whole(series: Series, group: list[Header], cut_short: list[Header], name: str) -> None:
    for header in group:
        if header.fault:
            raise InputError(f"{name} cannot be read: {header.file} {header.fault}. Copy or export it again.")
    folders = {file.folder for file in series.files}
    for header in cut_short:
        # Were it the first or last slice, no gap would show that it is gone.
        labels = header.labels
        fits = series.uid.startswith(labels.SeriesInstanceUID) and series.person.id.startswith(labels.PatientID)
        if fits and header.file.folder in folders:
            raise InputError(
                f"{name} may lack a slice: {header.file} is truncated or damaged. Export it again, or remove that file."
            )
    if any(header.labels.AnatomicalOrientationType == "QUADRUPED" for header in group):
        raise InputError(f"{name} has the Anatomical Orientation Type QUADRUPED, whose axes are not a human's.")
    if len({header.labels.PatientID for header in group}) > 1:
        raise InputError(f"{name} has slices with different patient IDs. Export it again.")
    # A new frame UID in every file is an anonymiser's doing, and leaves the positions comparable.
    if 1 < len({header.labels.FrameOfReferenceUID for header in group}) < len(group):
        raise InputError(f"{name} has slices in different frames of reference. Export each scan by itself.")


def _add_registrations(series: Series, index: Index) -> None:
    for file in series.files:
        try:
            index.registrations.append(read_registration(file))
        except InputError as error:
            index.noticed.append(Noticed(UNREAD_FILES(f"{error} It is not used."), series.patient or file.folder))
