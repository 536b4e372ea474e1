"""Whether a pair is one patient, and which cases are, so that no patient is both trained and tested on."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from cbct2ct.cases.case import UNKNOWN_SCANNER, Case
from cbct2ct.cases.catalog import Catalog
from cbct2ct.checks.inputs import ONE_PATIENT_ID, OTHER_NAME, OTHER_PATIENT, REFUSED, SERIES_KIND, TWO_PATIENT_LABELS
from cbct2ct.core.findings import Check
from cbct2ct.errors import InputError
from cbct2ct.io.dicom.registration import IDENTITY
from cbct2ct.io.dicom.series import Kind, Series


def checked_pair(case: Case, catalog: Catalog) -> Case:
    """The case with what the headers add: the scanner, the link between the frames, and the checks of its scans."""
    cbct, ct = case.cbct.series, case.ct.series if case.ct else None
    if cbct and case.scanner == UNKNOWN_SCANNER:
        case = replace(case, scanner=cbct.scanner)
    if cbct and ct:
        case = _linked(case, cbct, ct, catalog).with_checks(*_pair_checks(cbct, ct, catalog))
    for scan in (case.cbct, case.ct):
        if scan and scan.series and scan.series.problem:
            case = case.with_checks(REFUSED(f"{scan.path}: {scan.series.problem}"))
    for series, role in (cbct, Kind.CBCT), (ct if catalog.uses_ct else None, Kind.CT):
        if series and series.kind not in (role, Kind.UNKNOWN):
            case = case.with_checks(SERIES_KIND(series.id, role, series.kind))
    used = [scan for scan in (case.cbct, case.ct if catalog.uses_ct else None, case.mask) if scan]
    return case.with_checks(*catalog.checks_about(used))


def _linked(case: Case, cbct: Series, ct: Series, catalog: Catalog) -> Case:
    if case.cbct_to_ct is None and cbct.frame_uid and cbct.frame_uid == ct.frame_uid:
        return replace(case, cbct_to_ct=IDENTITY)
    if case.cbct_to_ct is not None or not (linking := catalog.registrations(cbct, ct)):
        return case
    matrices = [one.matrix(from_uid=cbct.frame_uid, to_uid=ct.frame_uid) for one in linking]
    rivals = len(np.unique(np.round(matrices, 3), axis=0)) - 1
    why = f"It is the latest of {rivals + 1} that link the scans" if rivals else "It links the scans' frames"
    return replace(case, cbct_to_ct=matrices[0], rival_registrations=rivals).using(why, registration=linking[0].file)


def _pair_checks(cbct: Series, ct: Series, catalog: Catalog) -> list[Check]:
    pair = f"The CBCT ({cbct.id}) and the CT ({ct.id})"
    if what := cbct.person.conflict(ct.person):
        rule = OTHER_PATIENT if catalog.guided else REFUSED
        return [rule(f"{pair} have different {what}. Give the same patient's planning CT.")]
    if cbct.id == ct.id:
        return [REFUSED(f"{pair} are the same series. Give the planning CT as the CT.")]
    if (cbct.kind, ct.kind) == (Kind.CT, Kind.CBCT):
        remedy = f"Swap them back, or say otherwise with --series cbct={cbct.id}."
        return [REFUSED(f"{pair} are swapped, by their headers. {remedy}")]
    if bool(cbct.person.id) != bool(ct.person.id):
        return [ONE_PATIENT_ID()] * catalog.uses_ct
    return [OTHER_NAME()] * (catalog.uses_ct and cbct.person.name.split()[:1] != ct.person.name.split()[:1])


def group_by_patient(cases: Sequence[Case], *, compare_cts: bool) -> list[Case]:
    """Give every case its patient, and the split that any case of that patient has. A patient given is kept.

    With `compare_cts`, copies of one CT file join their cases too.
    """
    cases, patients = list(cases), [""] * len(cases)
    spellings: dict[str, str] = {}
    for members in _connected(cases, _copied_cts(cases) if compare_cts else {}):
        group = [cases[index] for index in members]
        given = {spellings.setdefault(case.patient.casefold(), case.patient): case for case in group if case.patient}
        doubts = [TWO_PATIENT_LABELS(*(case.name for case in given.values()))] if len(given) > 1 else []
        from_dicom = [key for case in group for kind, key in _keys(case) if kind == "dicom"]
        default = min(given or from_dicom or [case.name for case in group])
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


def _keys(case: Case) -> Iterator[tuple[str, str]]:
    if case.patient:
        yield "given", case.patient.casefold()
    for scan in filter(None, (case.cbct, case.ct)):
        if scan.series is None:
            yield "file", os.path.realpath(scan.path)
        else:
            yield ("dicom", scan.series.patient) if scan.series.patient else ("series", scan.series.id)
        if case.verdict == "fail" and scan.series:  # Its CT may be someone else's, and must not join two patients.
            return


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


def _connected(cases: Sequence[Case], ct_hashes: Mapping[str, str]) -> list[list[int]]:
    """The indices of each set of cases that are joined by what they share."""
    if len(cases) < 2:
        return [[0]] * len(cases)
    from scipy.sparse import coo_array, csgraph  # Slow to import, and one case never needs it.

    first_holder: dict[tuple[str, str], int] = {}
    links = [
        (index, first_holder.setdefault(key, index))
        for index, case in enumerate(cases)
        for key in (*_keys(case), ("content", ct_hashes.get(case.name, case.name)))
    ]
    graph = coo_array((np.ones(len(links)), tuple(np.transpose(links))), shape=(len(cases),) * 2)
    groups = csgraph.connected_components(graph, directed=False)[1]
    return [part.tolist() for part in np.split(np.argsort(groups, kind="stable"), np.bincount(groups).cumsum()[:-1])]
