"""What the headers say of a CBCT and its planning CT: whether they are a pair, whole, and linked."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from cbct2ct.cases.case import UNKNOWN_SCANNER, Case
from cbct2ct.cases.catalog import Catalog
from cbct2ct.cases.references import NAMED, Narrowed, Rule, narrowed
from cbct2ct.checks import inputs as rules
from cbct2ct.checks.registration import accepted
from cbct2ct.core.findings import Check
from cbct2ct.errors import InputError
from cbct2ct.io.dicom.registration import IDENTITY, Registration
from cbct2ct.io.dicom.series import Kind, Series
from cbct2ct.io.dicom.structures import StructureSet

_EARLIEST_YEAR = 1980  # Anonymisers write 1900 or 1901.


def checked_pair(case: Case, catalog: Catalog) -> Case:
    """The case with what the headers add: the scanner, the link between the frames, and the checks of its scans."""
    cbct, ct = case.cbct.series, case.ct.series if case.ct else None
    if cbct and case.scanner == UNKNOWN_SCANNER:
        case = replace(case, scanner=cbct.scanner)
    if cbct and ct:
        case = case.with_checks(*_pair_checks(cbct, ct, catalog, accept=case.accept))
    if not (case.ct or "ct" in case.open_roles):
        case = case.lacking("the planning CT")
    elif ct and _has_gaps(ct):
        case = with_images_counted(case, ct, Kind.CT, ())
    try:
        case = _linked(case, catalog) if case.ct and not case.refusal else case
    except InputError as error:
        case = case.with_checks(rules.REFUSED(error))
    for scan in (case.cbct, case.ct):
        if scan and scan.series and scan.series.problem:
            case = case.with_checks(rules.REFUSED(f"{scan.path}: {scan.series.problem}"))
    for series, role in (cbct, Kind.CBCT), (ct if catalog.uses_ct else None, Kind.CT):
        if series and series.kind not in (role, Kind.UNKNOWN):
            case = case.with_checks(rules.SERIES_KIND(series.id, role, series.kind))
    if cbct:
        listing = [*catalog.registrations_of(cbct), *catalog.rt.known("RTSTRUCT", cbct)]
        case = with_images_counted(case, cbct, Kind.CBCT, listing)
    used = [scan for scan in (case.cbct, case.ct if catalog.uses_ct else None, case.mask) if scan]
    return case.with_checks(*catalog.checks_about(used))


def with_images_counted(case: Case, series: Series, role: Kind, objects: Iterable[Registration | StructureSet]) -> Case:
    """Count a series against the objects that list its images. A lost first or last slice leaves no gap."""
    listed = max((one.images_of(series) for one in objects), key=len, default=frozenset())
    count = max(len(series.instance_uids), series.grid.size[2] if series.grid else 0)  # Anonymisers can repeat UIDs.
    if is_short := listed & series.instance_uids and len(listed) > count:
        case = case.with_checks(rules.MISSING_IMAGES(role, count, len(listed)))
    if is_short or _has_gaps(series):
        absent = len(listed - series.instance_uids) if listed & series.instance_uids else 0
        more = f"more image(s) of the {role}"
        return replace(case, lacks=tuple(one for one in case.lacks if not absent or not one.endswith(more))).lacking(
            f"{absent or ''} {more}".strip()
        )
    is_whole = listed and listed == series.instance_uids
    return replace(case, listed_whole=case.listed_whole | {role}) if is_whole else case


def _has_gaps(series: Series) -> bool:
    return series.single_slice or (series.has_gaps and not series.resample)


def linking_registrations(case: Case, catalog: Catalog) -> Narrowed[Registration]:
    """The registrations that could be the case's, one for each matrix, and the latest first."""
    cbct, ct, own = case.cbct.series, case.ct and case.ct.series, dict(case.rt_given)
    named = catalog.named_registrations(given) if "REG" in (given := own | catalog.given) else []
    linking = [one for one in named if cbct and ct and one.between_scans(cbct, ct)]
    # As an option, it is that of one CBCT among the export's.
    if named and not linking and ("REG" not in catalog.given or not cbct or any(one.refers_to(cbct) for one in named)):
        raise InputError(
            f"The registration {named[0].file} does not link the frames of reference of both scans, or is that of "
            "another CBCT. Export the one that belongs to this pair."
        )
    if not (cbct and ct):
        return Narrowed([], "", False)
    first = [Rule(NAMED, bool)] if linking else []
    if not linking:
        others_days = {str(one.date) for one in _sharing_frame(cbct, catalog)} - {str(cbct.date)}
        linking = [one for one in catalog.registrations_of(cbct) if one.between_scans(cbct, ct)]
        linking = [one for one in linking if one.refers_to(cbct) or one.source.date not in others_days]
    # Of those with one matrix the earliest stands for all, so that a later copy changes nothing.
    latest_first = sorted(linking, key=lambda one: (one.made, one.source.uid), reverse=True)
    by_matrix = {(np.round(np.array(one.between_scans(cbct, ct)), 3) + 0.0).tobytes(): one for one in latest_first}
    # In a frame of its own, a REG that names only the frame is as much the CBCT's as one that names its images.
    is_shared = bool(_sharing_frame(cbct, catalog)) or len(by_matrix) == 1
    by_images = Rule("It refers to the CBCT's images", lambda one: is_shared and one.refers_to(cbct))
    found = narrowed(list(by_matrix.values()), *first, by_images, Rule("It links the scans' frames", bool))
    return found._replace(is_open=found.is_open or len(linking) > len(by_matrix))


def _sharing_frame(cbct: Series, catalog: Catalog) -> list[Series]:
    others = [one for one in catalog.volumes_of(cbct) if one.kind == Kind.CBCT and one.id != cbct.id]
    return [one for one in others if one.frame_uid and one.frame_uid == cbct.frame_uid]


def _linked(case: Case, catalog: Catalog) -> Case:
    (left, why, is_open), cbct, ct = linking_registrations(case, catalog), case.cbct.series, case.ct and case.ct.series
    if not (cbct and ct):
        return case
    if not left:
        if catalog.uses_ct and _is_matched_to_an_absent_scan(cbct, catalog):
            case = case.with_checks(rules.REG_OF_ABSENT_SCAN()).lacking("the planning CT that its REG refers to")
        return replace(case, cbct_to_ct=IDENTITY) if cbct.frame_uid and cbct.frame_uid == ct.frame_uid else case
    chosen, case = left[0], case.leaving_open("registration") if is_open else case
    if why != NAMED and not chosen.refers_to(cbct) and (others := _sharing_frame(cbct, catalog)):
        is_own = chosen.source.date == str(cbct.date) and all(one.date != cbct.date for one in others)
        case = case.with_checks(*[rules.REG_OF_A_FRAME()] * (not is_own))
    case = replace(case, cbct_to_ct=chosen.between_scans(cbct, ct), rival_registrations=len(left) - 1)
    why = f"It is the latest of {len(left)} that link the scans" if left[1:] else why
    case = case.using_objects(why, "registration", chosen)
    return with_images_counted(case, ct, Kind.CT, [chosen]) if catalog.uses_ct else case


def _is_matched_to_an_absent_scan(cbct: Series, catalog: Catalog) -> bool:
    """After a replan, the CT that is at hand may not be the one that the patient was set up to."""
    scans = catalog.volumes_of(cbct)
    has_own_frame = not any(one.frame_uid == cbct.frame_uid for one in scans if one.id != cbct.id)
    return any(
        one.frames() - {scan.frame_uid for scan in scans}
        for one in catalog.registrations_of(cbct)
        if one.refers_to(cbct) or (has_own_frame and cbct.frame_uid in one.frames())
    )


def _pair_checks(cbct: Series, ct: Series, catalog: Catalog, *, accept: bool) -> Iterator[Check]:
    pair = f"The CBCT ({cbct.id}) and the CT ({ct.id})"
    if what := cbct.person.conflict(ct.person):
        rule = rules.OTHER_PATIENT if catalog.guided else rules.REFUSED
        yield rule(f"{pair} have different {what}. Give the same patient's planning CT.")
    elif cbct.id == ct.id:
        yield rules.REFUSED(f"{pair} are the same series. Give the planning CT as the CT.")
    elif (cbct.kind, ct.kind) == (Kind.CT, Kind.CBCT):
        remedy = f"Swap them back, or say otherwise with --series cbct={cbct.id}."
        yield rules.REFUSED(f"{pair} are swapped, by their headers. {remedy}")
    elif catalog.uses_ct:
        if bool(cbct.person.id) != bool(ct.person.id):
            yield rules.ONE_PATIENT_ID()
        if what := cbct.person.doubt(ct.person):
            yield rules.OTHER_NAME("The scans", what)
        if cbct.position and ct.position and cbct.position != ct.position:
            yield rules.OTHER_POSITION("CBCT", cbct.position, "planning CT", ct.position)
        if cbct.date and ct.date and min(cbct.date, ct.date).year >= _EARLIEST_YEAR:
            days = (cbct.date - ct.date).days
            check = rules.CT_AGE(days) if days >= 0 else rules.LATER_CT(-days, value=days)
            yield accepted(check) if accept else check
