"""Which cases are one patient, so that no patient is both trained and tested on."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from cbct2ct.errors import InputError
from cbct2ct.io.case import Case


def group_by_patient(cases: Sequence[Case], notes: list[str], *, compare_cts: bool) -> list[Case]:
    """Give every case its patient, and the split that any case of that patient has. A patient given is kept.

    With `compare_cts`, copies of one CT file join their cases too.
    """
    patients = [""] * len(cases)
    spellings: dict[str, str] = {}
    for members in _connected(cases, _copied_cts(cases) if compare_cts else {}):
        group = [cases[index] for index in members]
        given = {spellings.setdefault(case.patient.casefold(), case.patient): case for case in group if case.patient}
        if len(given) > 1:
            notes.append(
                f"Cases {' and '.join(case.name for case in list(given.values())[:2])} share a scan or a DICOM patient "
                "ID, but are given different patients. If they are one patient, say so, or the split may part them."
            )
        from_dicom = [key for case in group for kind, key in _keys(case) if kind == "dicom"]
        default = min(given or from_dicom or [case.name for case in group])
        for index in members:
            patients[index] = spellings.get(cases[index].patient.casefold(), default)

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


def _keys(case: Case) -> Iterator[tuple[str, str]]:
    if case.patient:
        yield "given", case.patient.casefold()
    for scan in filter(None, (case.cbct, case.ct)):
        if scan.series is None:
            yield "file", os.path.realpath(scan.path)
        else:
            yield ("dicom", scan.series.patient) if scan.series.patient else ("series", scan.series.id)
        if case.problem and scan.series:  # Its CT may be someone else's, and must not join two patients.
            return


def _copied_cts(cases: Sequence[Case]) -> dict[str, str]:
    """By case, the hash of each CT file that may be a copy of another, as its size is the same."""
    by_size = defaultdict(list)
    for case in cases:
        if case.ct and not (case.patient or case.problem) and case.ct.path.is_file() and not case.ct.series:
            by_size[case.ct.path.stat().st_size].append((case.name, case.ct))
    hashes = {}
    for name, ct in (pair for alike in by_size.values() if len(alike) > 1 for pair in alike):
        with suppress(InputError):  # The case fails when it is loaded.
            hashes[name] = ct.content_hash()
    return hashes


def _connected(cases: Sequence[Case], ct_hashes: Mapping[str, str]) -> Iterator[list[int]]:
    """The indices of each set of cases that are joined by what they share."""
    keys = [[*_keys(case), ("content", ct_hashes.get(case.name, case.name))] for case in cases]
    holders: dict[tuple[str, str], list[int]] = defaultdict(list)
    for index, held in enumerate(keys):
        for key in held:
            holders[key].append(index)
    seen: set[int] = set()
    for start in range(len(cases)):
        members, pending = [], [start]
        while pending:
            if (index := pending.pop()) not in seen:
                seen.add(index)
                members.append(index)
                pending += [other for key in keys[index] for other in holders.pop(key, [])]
        if members:
            yield sorted(members)
