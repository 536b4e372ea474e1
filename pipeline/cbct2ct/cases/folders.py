"""The cases in a folder or zip that has no manifest. Image files pair by their names, DICOM series by patient."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from cbct2ct.cases import layout
from cbct2ct.cases.case import UNKNOWN_SCANNER, Case
from cbct2ct.cases.catalog import Catalog, several_series
from cbct2ct.cases.ct_choice import with_ct, without_ct
from cbct2ct.checks.inputs import REFUSED, UNCLEAR_SERIES, UNREAD_FILES, UNUSED_CT
from cbct2ct.core.radiotherapy import without_identities
from cbct2ct.errors import AmbiguityError, InputError
from cbct2ct.io.dicom.series import Kind, Series
from cbct2ct.io.files import Noticed
from cbct2ct.io.images import Scan

_NAME_IT = "Put cbct in the name of each CBCT, or list them in a manifest."
_BY_NAME = "Its name says so"
_SAY_WHICH = "Say which is which with --series cbct=ID and --series ct=ID."


def series_name(series: Series, role: str) -> str:
    """A case's name from its role, date and series id, which names no patient."""
    return f"{role}-{series.date:%Y%m%d}-{series.id}" if series.date else f"{role}-{series.id}"


class FolderCases:
    """Pairs the scans under `root`. With `ct_given` no CT is looked for; `excluded` holds that CT's series id."""

    def __init__(self, root: Path, catalog: Catalog, *, ct_given: bool, excluded: set[str]) -> None:
        self.root, self.catalog, self.ct_given = root, catalog, ct_given
        self.contents = catalog.contents(root)
        volumes = [series for series in self.contents.volumes() if series.id not in excluded]
        self.by_folder: dict[Path, list[Series]] = defaultdict(list)
        for series in volumes:
            for folder in {file.folder for file in series.files}:  # A CT is often copied into each day's folder.
                self.by_folder[Path(folder)].append(series)
        self.layout = layout.Layout(root, self.contents.images, self.by_folder)
        volumes = [self._with_references(series) for series in volumes if series.kind != Kind.SYNTHETIC]
        known = {(series.patient, series.kind) for series in volumes}
        self.volumes = [self._with_folder_hint(series, known) for series in volumes]
        others = [series for series in self.volumes if series.kind != Kind.CT or series.id not in catalog.choices.named]
        if len(others) == 1 and others[0].kind == Kind.UNKNOWN and not self.contents.images:
            self.volumes = [replace(s, kind=Kind.CBCT) if s is others[0] else s for s in self.volumes]
        self.by_patient: dict[str, list[Series]] = defaultdict(list)
        for series in self.volumes:
            self.by_patient[series.patient].append(series)
        only_cts = [group for group in self.by_patient.values() if all(series.kind == Kind.CT for series in group)]
        self.unpaired_cts = [series for group in only_cts for series in group]

    def cases(self) -> list[Case]:
        """A case for each CBCT, with the CT and mask that go with it."""
        choices = self.catalog.choices
        cbcts = [series for series in self.volumes if series.kind == Kind.CBCT]
        if self.ct_given and self.catalog.need_ct and len(self.volumes) == 1 and not self.contents.images:
            cbcts = self.volumes  # The caller gave both halves of a pair; its headers are checked as a pair's.
        if choices.only_cbcts:
            return [self._dicom_case(series) for series in cbcts if series.id in choices.named]
        unclear = self._settle_unknown()
        images, left_out = self.layout.scans(layout.CBCT)
        cases = [self._named_case(image, Scan(image.path), layout.case_name(image, self.root)) for image in images]
        cases += map(self._dicom_case, cbcts)
        if unclear and not (cases or self.catalog.listing):
            raise unclear[0][1]
        for series, ambiguity in [] if self.catalog.listing else unclear:
            cases.append(Case(series_name(series, "unclear"), Scan.of_series(series), checks=(REFUSED(ambiguity),)))
        paired = {case.ct.path for case in cases if case.ct}
        left_out += [image for image in self.layout.images if image.role == layout.CT and image.path not in paired]
        if left_out and cases and not self.ct_given:
            such = f"{len(left_out)} image file(s), such as {left_out[0].path}, are left out"
            check = UNREAD_FILES(f"{such}: by their names, they are neither a CBCT nor the CT of one. {_NAME_IT}")
            self.catalog.noticed.append(Noticed(check))
        if cases or self.catalog.listing:
            return cases
        if volumes := self.contents.volumes():
            remedy = "If one is a CBCT after all, say so with --series cbct=ID."
            raise several_series(f"{self.root} holds no CBCT, only", volumes, remedy)
        if self.contents.images:
            raise InputError(f"{self.root} holds no CBCT, to judge by the names of its image files. {_NAME_IT}")
        raise self.contents.nothing_found("CBCT")

    def _with_references(self, series: Series) -> Series:
        """Where the header does not say what a series is, a plan that was made on it does."""
        is_planned = series.kind == Kind.UNKNOWN and any(
            (own := self.catalog.rt.set_of(plan, series, {})) and own.drawn_on(series)
            for plan in self.catalog.rt.known("RTPLAN", series)
        )
        return replace(series, kind=Kind.CT) if is_planned else series

    def _with_folder_hint(self, series: Series, known: set[tuple[str, str]]) -> Series:
        """A folder's name decides where the header does not, or if the patient has no other scan of that kind."""
        folder = layout.parse(series.folder)
        if folder.role not in (layout.CBCT, layout.CT) or series.id in self.catalog.choices.named:
            return series
        kind, opposite = (Kind.CBCT, layout.CT) if folder.role == layout.CBCT else (Kind.CT, layout.CBCT)
        alone = len(self.by_folder[series.folder]) == 1
        paired = alone and not folder.key and self.layout.partners(folder, opposite)
        if series.kind == Kind.UNKNOWN:
            return replace(series, kind=kind) if alone or kind == Kind.CBCT else series
        return replace(series, kind=kind) if paired and (series.patient, kind) not in known else series

    def _settle_unknown(self) -> list[tuple[Series, AmbiguityError]]:
        """Note the series of unclear kind. Give one, with the error, for each patient who has no CBCT besides."""
        unclear = []
        for group in self.by_patient.values():
            unknown = [series for series in group if series.kind == Kind.UNKNOWN]
            if unknown and any(series.kind == Kind.CBCT for series in group):
                listed = ", ".join(series.id for series in unknown)
                doubt = f"Series {listed} may be a CBCT or a planning CT, and is left out. {_SAY_WHICH}"
                self.catalog.noticed.append(Noticed(UNCLEAR_SERIES(doubt), group[0].patient))
            elif unknown:
                question = "The headers do not say which of these series is a CBCT"
                unclear.append((unknown[0], several_series(question, group, _SAY_WHICH)))
                self.catalog.noticed += [Noticed(UNCLEAR_SERIES(unclear[-1][1]))] * self.catalog.listing
        return unclear

    def _named_case(self, named: layout.Named, cbct: Scan, name: str) -> Case:
        """With the CT and the mask that the names give."""
        case = Case(name, cbct, scanner=layout.synthrad_centre(name) or UNKNOWN_SCANNER, why={"cbct": _BY_NAME})
        masks = [path for path in self.layout.partners(named, layout.MASK) if path not in self.by_folder]
        if len(masks) > 1:
            return case.with_checks(REFUSED(f"Both {masks[0]} and {masks[1]} could be the mask. Remove one."))
        case = replace(case, mask_by_name=True).using(_BY_NAME, mask=Scan(masks[0]) if masks else None)
        cts = self.layout.partners(named, layout.CT)
        if self.ct_given:  # Its own CT is kept only as a sign that the folder may hold several patients.
            return replace(case, ct=Scan(cts[0]) if cts else None)
        files = [path for path in cts if path not in self.by_folder]
        held = [
            series
            for path in cts
            for series in self.by_folder.get(path, ())
            if not cbct.series or series.id != cbct.series.id
        ]
        held = [series for series in held if series.kind == Kind.CT] or held
        if cbct.series and (own := self._ct_candidates(cbct.series)):  # The objects know better than the names.
            is_meant = any(ct.id in self.catalog.choices.named or self.catalog.linked(cbct.series, ct) for ct in own)
            if is_meant or not files:
                return self._with_found_ct(case, own, beside=held)
        if files and len(cts) > 1:
            doubt = f"Both {cts[0]} and {cts[1]} could be the CT. Remove one, or write a manifest."
            return without_ct(self.catalog, case, AmbiguityError(doubt))
        if held:
            chosen = self._with_found_ct(case, held)
            return chosen.using("Its folder's name says so", ct=chosen.ct) if len(held) == 1 else chosen
        return case.using(_BY_NAME, ct=Scan(files[0]) if files else None)

    def _dicom_case(self, cbct: Series) -> Case:
        folder, as_labelled = (
            layout.parse(cbct.folder),
            next(one for one in self.by_folder[cbct.folder] if one.id == cbct.id),
        )
        why = "--series names it" if cbct.id in self.catalog.choices.named else "Its header or its place says so"
        case = Case(series_name(cbct, layout.CBCT), Scan.of_series(as_labelled))  # A header that disagrees is a check.
        if folder.role == layout.CBCT and not folder.key and cbct.folder != self.root:
            case = self._named_case(folder, case.cbct, self._case_folder_name(cbct, folder) or case.name)
        elif not self.ct_given and (candidates := self._ct_candidates(cbct)):
            case = self._with_found_ct(case, candidates)
        group = self.by_patient[cbct.patient]
        is_lacking = self.catalog.need_ct and not (self.ct_given or case.ct or case.refusal)
        if is_lacking and any(series.kind == Kind.UNKNOWN for series in group):
            question = "The headers do not say which of these series is a planning CT"
            case = without_ct(self.catalog, case, several_series(question, group, _SAY_WHICH))
        return case.using(why, cbct=case.cbct)

    def _case_folder_name(self, cbct: Series, folder: layout.Named) -> str | None:
        """None where the name would not last, or would show the patient, as exports name folders after them."""
        name = layout.case_name(folder, self.root)
        words = set(layout.parse(Path(name)).key)
        identities = (set(layout.parse(Path(text)).key) for text in (cbct.person.id, *cbct.person.name.split()[:1]))
        shows_patient = any(len("".join(identity)) > 2 and identity <= words for identity in identities)
        shows_patient = shows_patient or without_identities(name, [cbct.person]) != name
        return None if shows_patient or folder.home == self.root or len(self.by_folder[cbct.folder]) > 1 else name

    def _ct_candidates(self, cbct: Series) -> list[Series]:
        named = self.catalog.choices.named
        group = self.by_patient[cbct.patient]
        cts = [series for series in group if series.kind == Kind.CT]
        if not cbct.patient:  # Two scans without a name need more in common than that.
            same_study = [ct for ct in cts if ct.study_uid and ct.study_uid == cbct.study_uid]
            cts = [ct for ct in cts if ct.id in named or ct in same_study or self.catalog.linked(cbct, ct)]
        # A CT that was clearly meant but has another patient ID is paired, so that the pair is refused aloud.
        return cts or [ct for ct in self.unpaired_cts if ct.id in named or self.catalog.linked(cbct, ct)]

    def _with_found_ct(self, case: Case, candidates: Sequence[Series], *, beside: Sequence[Series] = ()) -> Case:
        ids = {series.id for series in beside}
        chosen = with_ct(self.catalog, case, candidates, beside=[one for one in candidates if one.id in ids])
        if not (ct := chosen.ct and chosen.ct.series):
            return chosen
        if ct.problem and not (self.catalog.need_ct or ct.id in self.catalog.choices.named):
            return case.with_checks(UNUSED_CT(ct.problem))
        as_labelled = next(series for series in self.by_folder[ct.folder] if series.id == ct.id)
        return replace(chosen, ct=Scan.of_series(as_labelled))
