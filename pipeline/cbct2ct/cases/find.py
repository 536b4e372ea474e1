"""The one step that chooses inputs: from an image, DICOM, a manifest or a folder of these, to cases."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from os.path import realpath
from pathlib import Path

from cbct2ct.cases import layout
from cbct2ct.cases.case import UNKNOWN_SCANNER, Case, require_unique, safe_name
from cbct2ct.cases.catalog import Catalog
from cbct2ct.cases.ct_choice import with_ct_at
from cbct2ct.cases.external import external_beside
from cbct2ct.cases.folders import FolderCases, series_name
from cbct2ct.cases.manifests import manifest_cases
from cbct2ct.cases.pairs import checked_pair
from cbct2ct.cases.patients import group_by_patient
from cbct2ct.cases.treatment import TreatmentChooser
from cbct2ct.checks.dose import NO_CONTOURS
from cbct2ct.checks.inputs import REFUSED, UNREAD_FILES
from cbct2ct.core.process import job
from cbct2ct.errors import InputError
from cbct2ct.io.dicom.series import Kind, series_table
from cbct2ct.io.files import Noticed, image_suffix, require_exists
from cbct2ct.io.images import Scan
from cbct2ct.io.manifest import SAVE_AS_CSV, is_manifest, read_manifest

logger = logging.getLogger(__name__)


def find_cases(source: Path, *, need_ct: bool, ct: Path | None = None, series: Sequence[str] | str = ()) -> list[Case]:
    """A case for each CBCT in `source`, with its CT. A fault of one case is its check; a fault of all is raised."""
    return _required(source, Catalog(need_ct=need_ct, series=series), ct)


@job("Choosing the inputs")
def conversion_cases(
    *,
    source: Path | str | None,
    ct: Path | str | None,
    find_ct: bool,
    mask_method: str,
    series: Sequence[str] | str = (),
    dose: bool = False,
    isocentre: Sequence[float] | str | None = None,
    rtstruct: Path | str | None = None,
    rtplan: Path | str | None = None,
    rtdose: Path | str | None = None,
    reg: Path | str | None = None,
) -> list[Case]:
    """The CBCTs to convert, each with the `ct` that is given or, with `find_ct` or `dose`, that it must have."""
    if source is None:  # MONAI builds everything just to check a bundle.
        return []
    if not (isinstance(find_ct, bool) and isinstance(dose, bool)):
        raise InputError(f"The settings find_ct and dose take True or False, not {find_ct!r} and {dose!r}.")
    named = {"RTSTRUCT": rtstruct, "RTPLAN": rtplan, "RTDOSE": rtdose, "REG": reg}
    given = {modality: Path(str(path)).absolute() for modality, path in named.items() if path}
    catalog = Catalog(need_ct=find_ct or dose, series=series, guided=bool(ct or find_ct or dose), given=given)
    cases = _required(Path(str(source)), catalog, Path(str(ct)) if ct else None)
    if reg and not any(
        case.refusal or case.registration in [one.file for one in catalog.named_registrations(given)] for case in cases
    ):
        raise InputError(catalog.masked(f"{reg} links no CBCT of the input to its planning CT. Check --reg."))
    if given.keys() - {"REG"} and len({case.ct for case in cases if case.ct}) > 1:
        raise InputError("The input has several planning CTs. Name each one's RT files in a manifest, not as options.")
    if not catalog.guided:
        cases = [replace(case, ct=None, transform=None, registration=None, cbct_to_ct=None) for case in cases]
    cases = [replace(case, rt_given=tuple((dict(case.rt_given) | given).items())) for case in cases]
    chooser = TreatmentChooser(catalog)
    cases = [_with_rt_files(case, chooser, dose=dose, placed=isocentre is not None) for case in cases]
    return [chooser.with_candidates(_with_external(case, mask_method)) for case in cases]


@job("Choosing the inputs")
def pair_cases(*, source: Path | str | None, mask_method: str, series: Sequence[str] | str = ()) -> list[Case]:
    """The pairs to prepare for training."""
    cases = [] if source is None else find_cases(Path(str(source)), need_ct=True, series=series)
    return [_with_external(case, mask_method) for case in cases]


@job("Choosing the inputs")
def ct_cases(*, source: Path | str | None, mask_method: str) -> list[Case]:
    """Planning CTs alone, from a CT, a folder or a manifest's `ct` column. Each stands in as its own CBCT."""
    if source is None:
        return []
    require_exists(source := Path(str(source)).absolute())
    if not (manifest := manifest_of(source)):
        cases = find_cts(source)
    else:
        catalog, by_ct = Catalog(need_ct=True), dict[str, Case]()
        for row in read_manifest(manifest, needs="ct"):
            if not (path := row.path("ct")):
                raise InputError(f"{row} gives no planning CT. Fill in its ct cell, or remove the row.")
            ct = catalog.scan(path, Kind.CT, series_id=row.text("ct_series"))
            name = safe_name(row.text("case") or layout.case_name(layout.parse(path), manifest.parent))
            by_ct.setdefault(str(ct), Case(name, ct, ct, patient=row.text("patient"), split=row.split()))
        cases = [case.with_checks(*catalog.checks_about([case.cbct])) for case in by_ct.values()]
        require_unique((case.name, case.cbct) for case in cases)
    cases = [replace(_with_external(case, mask_method), aligned=True, marked_simulated=True) for case in cases]
    return group_by_patient(cases, _root(source), compare_cts=True)


def find_cts(source: Path) -> list[Case]:
    """A case for each planning CT in a file or folder."""
    require_exists(source := source.absolute())
    catalog, images = Catalog(need_ct=True), [layout.parse(source)]
    if source.is_file() and image_suffix(source.name):
        found = [(layout.case_name(images[0], source.parent), Scan(source))]
    else:
        contents = catalog.contents(source)
        images, left_out = layout.Layout(source, contents.images, ()).scans(layout.CT)
        found = [(layout.case_name(image, source), Scan(image.path)) for image in images]
        found += [
            (series_name(one, layout.CT), Scan.of_series(one))
            for one in contents.volumes()
            if one.kind == Kind.CT or (one.kind == Kind.UNKNOWN and layout.parse(one.folder).role != layout.CBCT)
        ]
        if not found:
            raise contents.nothing_found("planning CT")
        if left_out:
            such = f"{len(left_out)} image file(s) without ct in their name are left out, such as {left_out[0].path}."
            catalog.noticed.append(Noticed(UNREAD_FILES(such)))
    require_unique(found)
    cases = [Case(name, ct, ct).with_checks(*catalog.checks_about([ct])) for name, ct in found]
    _log_what_no_case_has(catalog, cases)
    return cases


def _required(source: Path, catalog: Catalog, ct: Path | None) -> list[Case]:
    cases = search(source, catalog, ct=ct)
    lacking = [case for case in cases if catalog.need_ct and not (case.ct or case.refusal)]
    if len(lacking) == len(cases):
        table = f":\n{series_table(catalog.volumes())}\n" if catalog.volumes() else ". "
        raise InputError(catalog.masked(f"No CBCT in {source} has a planning CT{table}{_ct_remedy(cases[0])}"))
    _log_what_no_case_has(catalog, cases)
    refusals = {case.name: [REFUSED(f"It has no planning CT. {_ct_remedy(case)}")] for case in lacking}
    return [case.with_checks(*refusals.get(case.name, ())) for case in cases]


def _log_what_no_case_has(catalog: Catalog, cases: list[Case]) -> None:
    taken = {check.message for case in cases for check in case.checks}
    for check in dict.fromkeys(one.check for one in catalog.noticed):
        if taken.isdisjoint((check.message, message := catalog.masked(check.message))):
            logger.warning("%s", message)


def _with_rt_files(case: Case, chooser: TreatmentChooser, *, dose: bool, placed: bool) -> Case:
    if not case.ct or case.verdict == "fail":
        return case
    if [layout.parse(one.path).role for one in (case.cbct, case.ct) if not one.is_dicom] == [layout.CT, layout.CBCT]:
        return case.with_checks(REFUSED("By their names, the CBCT and the CT are swapped. Swap them, or rename them."))
    is_asked = "RTSTRUCT" in dict(case.rt_given)
    if dose:
        return chooser.with_treatment(case, REFUSED, placed=placed)
    if case.cbct.is_dicom:
        return chooser.with_structure_set(case, REFUSED if is_asked else NO_CONTOURS)
    return case.with_checks(NO_CONTOURS("Contours are carried for DICOM CBCTs only.")) if is_asked else case


def _with_external(case: Case, mask_method: str) -> Case:
    if str(mask_method).strip().lower() != "external" or case.mask or case.refusal:
        return case
    try:
        return case.using("It outlines the body in the CBCT's frame", external=external_beside(case.cbct).file)
    except InputError as error:
        return case.with_checks(REFUSED(error))


def search(source: Path, catalog: Catalog, *, ct: Path | None = None) -> list[Case]:
    """Pair the scans in `source`, without demanding a CT, and leave what was seen in `catalog`."""
    require_exists(source)
    try:
        return _search(Path(source).absolute(), catalog, Path(ct).absolute() if ct else None)
    except InputError as error:
        raise type(error)(catalog.masked(str(error))) from None


def _root(source: Path) -> Path:
    return source if source.is_dir() else source.parent


def _search(source: Path, catalog: Catalog, ct: Path | None) -> list[Case]:
    ct_volumes = catalog.contents(ct).volumes() if ct and not image_suffix(ct.name) else []
    try:
        if manifest := manifest_of(source):
            cases = manifest_cases(manifest, catalog)
        elif source.is_file() and image_suffix(source.name):
            name = layout.case_name(layout.parse(source), source.parent)
            scanner = layout.synthrad_centre(name) or UNKNOWN_SCANNER
            cases = [Case(name, Scan(source), scanner=scanner, why={"cbct": "It was named"})]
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
    cases = [checked_pair(case, catalog) for case in cases]
    return group_by_patient(cases, _root(source), compare_cts=catalog.need_ct)


def manifest_of(source: Path) -> Path | None:
    """`source` if it is a manifest, or the manifest.csv of a folder that has one."""
    if source.is_dir():
        if not (source / "manifest.csv").is_file():
            return None
        logger.info("Taking the cases from %s.", source / "manifest.csv")
        return source / "manifest.csv"
    if source.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise InputError(f"{source} is a workbook, and a manifest is a CSV file. {SAVE_AS_CSV}")
    return source if is_manifest(source) else None


def _ct_remedy(case: Case) -> str:
    if case.cbct.series:
        return "Add a planning CT with the same patient ID to the export, or name it with --ct or in a manifest."
    return "Name it with --ct or in a manifest, or give a folder that holds it beside the CBCT as ct.nii.gz."


def _with_given_ct(cases: list[Case], ct: Path, catalog: Catalog) -> list[Case]:
    cases = [case for case in cases if case.cbct.series or realpath(case.cbct.path) != realpath(ct)] or cases
    paired = [with_ct_at(catalog, replace(case, ct=None), ct, "--ct names it") for case in cases]
    # Patient IDs are checked pair by pair. Without them, only the other signs of a cohort can stop a mix-up.
    have_ids = [bool(case.cbct.series and (not case.ct or case.ct.series)) for case in paired]
    unchecked = [case for case, checked in zip(cases, have_ids, strict=True) if not checked]
    patients = {case.patient.casefold() or (case.cbct.series and case.cbct.series.patient) for case in unchecked}
    own_cts = {realpath(case.ct.path) for case in unchecked if case.ct}
    if len(patients - {"", None}) > 1 or len(own_cts) > 1:
        raise InputError(
            "--ct gives one planning CT, but the input has several patients or CTs of its own. "
            "Leave --ct out, or give one patient's scans."
        )
    return paired
