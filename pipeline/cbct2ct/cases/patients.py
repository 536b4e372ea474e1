"""Which cases are one patient, so that no patient is both trained and tested on."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from cbct2ct.cases.case import Case
from cbct2ct.cases.layout import patient_key
from cbct2ct.checks.inputs import TWO_PATIENT_LABELS
from cbct2ct.errors import InputError
from cbct2ct.io.dicom.series import Series, patient_labels
from cbct2ct.io.images import Scan

_OWN_LABEL = re.compile("p-[0-9a-f]{12}")  # As `inspect` writes it into a manifest.


def group_by_patient(cases: Sequence[Case], root: Path, *, compare_cts: bool) -> list[Case]:
    """Give every case its patient, and the split that any case of that patient has. A patient given is kept.

    Scans that name nobody are joined by their paths below `root`. With `compare_cts`, copies of one CT file join too.
    """
    cases, patients = list(cases), [""] * len(cases)
    spellings: dict[str, str] = {}
    copies = _copied_cts(cases) if compare_cts else {}
    for members in _connected(cases, [copies, _patients_by_path(cases, root)]):
        group = [cases[index] for index in members]
        named = [case for case in group if case.patient and not _OWN_LABEL.fullmatch(case.patient)]
        given = {spellings.setdefault(case.patient.casefold(), case.patient): case for case in named}
        doubts = [TWO_PATIENT_LABELS(*(case.name for case in given.values()))] if len(given) > 1 else []
        labels = patient_labels(series for case in group for series in _series_of(case)).values()
        default = min(
            given or [case.patient for case in group if case.patient] or labels or [case.name for case in group]
        )
        for index in members:
            patients[index] = spellings.get(cases[index].patient.casefold(), default)
            cases[index] = cases[index].with_checks(*doubts)

    with_split: dict[str, Case] = {}
    for case, patient in zip(cases, patients, strict=True):
        if case.split and (first := with_split.setdefault(patient, case)).split != case.split:
            raise InputError(
                f"Cases {first.name} ({first.split}) and {case.name} ({case.split}) are one patient in two splits, "
                "which would flatter every score. Put all of a patient's cases in one split."
            )
    return [
        replace(case, patient=patient, split=with_split.get(patient, case).split)
        for case, patient in zip(cases, patients, strict=True)
    ]


def _scans_of(case: Case) -> list[Scan]:
    """The CT of a pair that fails may be someone else's, and must not join two patients."""
    return [case.cbct] if not case.ct or (case.verdict == "fail" and case.cbct.series) else [case.cbct, case.ct]


def _series_of(case: Case) -> list[Series]:
    return [scan.series for scan in _scans_of(case) if scan.series]


def _keys(case: Case) -> Iterator[tuple[str, str]]:
    if case.patient:
        yield "given", case.patient.casefold()
    for scan in _scans_of(case):
        if scan.series is None:
            yield "file", os.path.realpath(scan.path)
        else:
            yield ("dicom", scan.series.patient) if scan.series.patient else ("series", scan.series.id)


def _patients_by_path(cases: Sequence[Case], root: Path) -> dict[str, str]:
    nameless = [case for case in cases if not (case.patient or any(series.patient for series in _series_of(case)))]
    paths = {case.name: case.cbct.path for case in nameless if case.cbct.path.is_relative_to(root)}
    keys = {name: patient_key(path.relative_to(root)) for name, path in paths.items()}
    return keys | {case.name: patient_key(case.cbct.path) for case in nameless if case.name not in keys}


def _copied_cts(cases: Sequence[Case]) -> dict[str, str]:
    """By case, the hash of each CT file that may be a copy of another, as its size is the same."""
    by_size = defaultdict(list)
    for case in cases:
        if case.ct and not (case.patient or case.refusal) and case.ct.path.is_file() and not case.ct.series:
            by_size[case.ct.path.stat().st_size].append((case.name, case.ct))
    hashes = {}
    for name, ct in (pair for alike in by_size.values() if len(alike) > 1 for pair in alike):
        with suppress(InputError):  # The case fails when it is loaded.
            hashes[name] = ct.content_hash()
    return hashes


def _connected(cases: Sequence[Case], further: Sequence[Mapping[str, str]]) -> list[list[int]]:
    """The indices of each set of cases that are joined by what they share, or by `further` keys by case name."""
    if len(cases) < 2:
        return [[0]] * len(cases)
    from scipy.sparse import coo_array, csgraph  # Slow to import, and one case never needs it.

    first_holder: dict[tuple[str, str], int] = {}
    links = [
        (index, first_holder.setdefault(key, index))
        for index, case in enumerate(cases)
        for key in (*_keys(case), *((str(n), keys[case.name]) for n, keys in enumerate(further) if case.name in keys))
    ]
    graph = coo_array((np.ones(len(links)), tuple(np.transpose(links))), shape=(len(cases),) * 2)
    groups = csgraph.connected_components(graph, directed=False)[1]
    return [part.tolist() for part in np.split(np.argsort(groups, kind="stable"), np.bincount(groups).cumsum()[:-1])]
