"""The choice of a CBCT's planning CT."""

from collections.abc import Collection, Iterator, Sequence
from functools import partial
from pathlib import Path

from cbct2ct.cases.case import Case
from cbct2ct.cases.catalog import Catalog, several_series
from cbct2ct.cases.references import Given, Rule, narrowed
from cbct2ct.checks.inputs import CHOSEN_BY_DATE, REFUSED, UNUSED_CT
from cbct2ct.errors import AmbiguityError
from cbct2ct.io.dicom.plan import RTPlan
from cbct2ct.io.dicom.registration import Registration
from cbct2ct.io.dicom.series import Kind, Series
from cbct2ct.io.files import image_suffix, require_exists
from cbct2ct.io.images import Scan

_LATEST = "It is the latest with a plan approved before the CBCT"


def with_ct(catalog: Catalog, case: Case, candidates: Sequence[Series], *, beside: Collection[Series] = ()) -> Case:
    """Choose the case's planning CT. Those `beside` it are the ones that its folder's name points to."""
    given = dict(case.rt_given) | catalog.given
    # Among CTs with plans, a name would choose the plan: `ct/` beside `ct_replan/` is the old one.
    by_name = Rule("Its folder's name says so", lambda ct: ct in beside and not catalog.rt.plans_on(ct, given), True)
    left, why, is_open = narrowed(
        candidates, *_ct_rules(catalog, case.cbct.series, given, len(candidates) > 1), by_name
    )
    case = case.leaving_open("ct") if is_open else case
    if len(left) > 1:
        of_cbct = f" of CBCT {case.cbct.series.id}" if case.cbct.series else ""
        question = f"{len(left)} series could be the planning CT{of_cbct}"
        remedy = "Export the treatment's REG, or choose with --series ct=ID."
        return without_ct(catalog, case, several_series(question, left, remedy))
    return case.using(why, ct=Scan.of_series(left[0])).with_checks(*[CHOSEN_BY_DATE("planning CT")] * (why == _LATEST))


def with_ct_at(catalog: Catalog, case: Case, path: Path, why: str, *, series_id: str = "") -> Case:
    """The case with the planning CT at a path that the user gave."""
    require_exists(path)
    volumes = [] if series_id or (image_suffix(path.name) and path.is_file()) else catalog.contents(path).volumes()
    if len(volumes) > 1 and (cts := [series for series in volumes if series.kind == Kind.CT]):
        case = with_ct(catalog, case, cts)
        return case.using(why, ct=case.ct) if len(cts) == 1 else case
    try:
        return case.using(why, ct=catalog.scan(path, Kind.CT, series_id=series_id))
    except AmbiguityError as ambiguity:
        return without_ct(catalog, case, ambiguity)


def without_ct(catalog: Catalog, case: Case, ambiguity: AmbiguityError) -> Case:
    """The case whose CT is unclear. It is refused if the job needs one, and the other cases go on."""
    return case.leaving_open("ct").with_checks((REFUSED if catalog.need_ct or catalog.guided else UNUSED_CT)(ambiguity))


def _ct_rules(catalog: Catalog, cbct: Series | None, given: Given, several: bool) -> Iterator[Rule]:
    def plans(ct: Series) -> list[RTPlan]:
        return catalog.rt.plans_on(ct, given)

    def has_set(ct: Series) -> bool:
        return any(one.drawn_on(ct) for one in catalog.rt.known("RTSTRUCT", ct, given))

    if cbct and several:
        yield Rule("It is the patient's own", lambda ct: not cbct.person.conflict(ct.person))
    yield Rule("--series names it", lambda ct: ct.id in catalog.choices.named)
    if "RTPLAN" in given:
        yield Rule("The named plan was made on it", plans)
    if "RTSTRUCT" in given:
        yield Rule("The named structure set was drawn on it", has_set)
    if cbct:
        named = catalog.named_registrations(given) if "REG" in given else []
        yield Rule("The named REG links it to the CBCT", lambda ct: any(one.between_scans(cbct, ct) for one in named))
        wanted = catalog.rt.plans_named_by(cbct) if several else ()
        yield Rule(
            "The CBCT refers to a plan on it", lambda ct: wanted and any(one.source.uid in wanted for one in plans(ct))
        )
        linking = partial(_linking, catalog.registrations_of(cbct), cbct)
        yield Rule("A REG links it to the CBCT", linking)
        yield Rule("A REG refers to its images", lambda ct: any(one.refers_to(ct) for one in linking(ct)))
        yield Rule("It shares the CBCT's frame", lambda ct: ct.frame_uid and ct.frame_uid == cbct.frame_uid)
    if not several:
        return
    if day := cbct and cbct.date:
        yield Rule("The others are later than the CBCT", lambda ct: not ct.date or ct.date <= day)
    yield Rule("A plan was made on it", plans, weak=True)
    yield Rule("A structure set was drawn on it", has_set, weak=True)
    if cbct and day:
        # A new CT alone proves nothing: the old plan goes on until the new one is ready.
        def is_in_use(ct: Series) -> bool:
            dates = [one.date for one in catalog.volumes_of(cbct) if one.kind == Kind.CT and one.id != ct.id]
            is_latest = ct.date and all(date and (date < ct.date or date > day) for date in dates)
            return bool(is_latest) and any(plan.approved and plan.approved < day for plan in plans(ct))

        yield Rule(_LATEST, is_in_use)


def _linking(registrations: list[Registration], cbct: Series, ct: Series) -> list[Registration]:
    return [one for one in registrations if one.between_scans(cbct, ct)]
