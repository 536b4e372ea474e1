"""A course of treatment: what is new is converted, and all of it is added up."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from cbct2ct import __version__
from cbct2ct.cases.case import Case
from cbct2ct.checks.course import NOT_ADDED_UP
from cbct2ct.core.findings import Check, Checked
from cbct2ct.core.process import is_first_rank, job
from cbct2ct.core.radiotherapy import without_folders
from cbct2ct.courses.gathering import Gathered, gather
from cbct2ct.courses.summing_up import SummedUp, sum_up
from cbct2ct.dose.resampling import axial_dose
from cbct2ct.errors import InputError
from cbct2ct.io.atomic import atomic_file, folder_lock
from cbct2ct.io.dicom.estimate_writer import write_dose
from cbct2ct.io.dicom.writer import inherited_attributes
from cbct2ct.io.site import Site, read_site
from cbct2ct.report.course import course_page
from cbct2ct.report.pages import Patient
from cbct2ct.store import bundles
from cbct2ct.store.batch import retire
from cbct2ct.store.courses import COURSE_PAGE, DELIVERED_FILE, CourseResult
from cbct2ct.store.records import digest
from cbct2ct.store.results import Outcome
from cbct2ct.workflows.convert import Bundles, Conversions


@dataclass(frozen=True)
class Course(Checked):
    """A patient's course. `record` is its `course.json`, which is in `folder` unless that is None."""

    folder: Path | None
    record: CourseResult
    outcomes: Sequence[Outcome]  # Of its CBCTs in the export.

    @property
    def checks(self) -> Sequence[Check]:  # type: ignore[override]
        """Those of its record."""
        return self.record.checks


@job("course")
def course(
    source: Path | str,
    *,
    out: Path | str,
    site: Path | str | None = None,
    goals: Path | str | None = None,
    every_weekday: bool = False,
    bundle: Bundles = bundles.DEFAULT_BUNDLE,
    mask: str | None = None,
    deform_targets: bool = False,
    series: Sequence[str] = (),
    overwrite: bool = False,
    overrides: Mapping[str, Any] | None = None,
) -> list[Course]:
    """Estimate each new day's dose, add up each patient's fractions, and advise whether to replan.

    Args:
        source: a DICOM export, as a folder, a zip or a manifest.
        out: the folder that gets a folder for each CBCT, and one for each course.
        site, goals: the site file, and a CSV file of clinical goals in place of its own.
        every_weekday: count a weekday that has neither a CBCT nor a treatment record as a fraction.
        bundle, mask, deform_targets, series, overwrite, overrides: as for `convert`.

    Example:
        >>> (found,) = cbct2ct.course("export/", out="course")
        >>> len(found.record.fractions), found.record.structures[0]["name"]
        (1, 'PTV')
    """
    options: dict[str, Any] = {"site": site, "goals": goals, "every_weekday": every_weekday, "overwrite": overwrite}
    options |= {"bundle": bundle, "mask": mask, "deform_targets": deform_targets, "overrides": overrides}
    return Courses(out, series=series, **options).run(source)


class Courses:
    """Keeps the courses in `out` up to date, from one source after another. The arguments are those of `course`."""

    def __init__(
        self,
        out: Path | str,
        *,
        every_weekday: bool,
        bundle: Bundles,
        mask: str | None,
        deform_targets: bool,
        overrides: Mapping[str, Any] | None,
        **settings: Any,
    ) -> None:
        self.out, self.every_weekday, overrides = Path(out).resolve(), every_weekday, overrides or {}
        self.read_site = partial(read_site, *(settings[name] or overrides.get(name) for name in ("site", "goals")))
        settings |= {"dose": True, "deform_targets": deform_targets or None}
        self.conversions = Conversions(out, bundle, None, mask, overrides, **settings)

    def run(self, source: Path | str, cases: Sequence[Case] | None = None) -> list[Course]:
        """Convert what is new among these `cases` of the source, or else among all, and add up their courses."""
        site = self.read_site()
        cases, outcomes = self.conversions.run(source, cases)
        if not is_first_rank():
            return []
        with folder_lock(self.out):
            return [
                Course(
                    *_update(one, site, self.out, self.every_weekday),
                    [each for each in outcomes if each.case in one.results],
                )
                for one in gather(cases, outcomes, self.out)
            ]


def _update(known: Gathered, site: Site, out: Path, every_weekday: bool) -> tuple[Path | None, CourseResult]:
    """Write a course, unless nothing is new. One whose plans are not all at hand stays as it was."""
    folder = out / known.name
    seals = [known.results[scan.case].seal for scan in known.scans]
    plans = sorted(known.offered_plan_uids)
    fingerprint = digest([__version__, known.scans, seals, known.deliveries, known.checks, site, every_weekday, plans])
    files = COURSE_PAGE, *[DELIVERED_FILE] * any(one.structures and known.series for one in known.earlier)
    if [one.fingerprint for one in known.earlier] == [fingerprint] and all((folder / name).is_file() for name in files):
        return folder, known.earlier[0]
    summed: SummedUp | None = None
    try:
        summed = sum_up(known, site, out=out, folder=folder, every_weekday=every_weekday)
        record = replace(summed.record, fingerprint=fingerprint)
    except InputError as error:
        check = NOT_ADDED_UP(without_folders(known.cases[0].masked(str(error))))
        record = CourseResult(course=known.name, action="review", advice=check.message, checks=[check, *known.checks])
        if known.lacks_plans():
            return None, record
        if (folder / DELIVERED_FILE).is_file():  # The last sum must neither stand nor be lost.
            retire(folder)
    record = replace(record, scans=known.scans, deliveries=known.deliveries, record_uids=sorted(known.record_uids))
    _write(
        record, summed, course_page(record, Patient.of(known.series, show_names=site.show_names), summed, site), folder
    )
    for earlier in (one for one in known.earlier if one.course != known.name):
        retire(out / earlier.course)
    return folder, record


def _write(record: CourseResult, summed: SummedUp | None, page: str, folder: Path) -> None:
    """All is made before anything is replaced, and the record, which vouches for the rest, comes last."""
    with ExitStack() as pending:
        pending.enter_context(atomic_file(folder / COURSE_PAGE)).write_text(page, "utf-8", "backslashreplace")
        if summed and summed.ct_series:
            meaning = f"delivered in {len(record.fractions)} of {record.fractions_planned} fractions"
            about = {"like": inherited_attributes(summed.ct_series)[0], "plans": [one.plan for one in record.plans]}
            write_dose(axial_dose(summed.doses.delivered), folder / DELIVERED_FILE, meaning=meaning, **about)  # type: ignore[arg-type]
    record.write(folder)
