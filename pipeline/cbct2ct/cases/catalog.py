"""Everything that one search for cases has looked into, and the choice of a scan from it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from cbct2ct.checks.inputs import UNCLEAR_SERIES, UNUSED_CT
from cbct2ct.core.findings import Check
from cbct2ct.core.process import several
from cbct2ct.errors import InputError
from cbct2ct.io.contents import Contents, read_contents
from cbct2ct.io.dicom.objects import NAMES
from cbct2ct.io.dicom.registration import Registration
from cbct2ct.io.dicom.series import Kind, Series, series_table
from cbct2ct.io.files import File, Noticed, image_suffix, require_exists
from cbct2ct.io.images import Scan, scan_checks

_KINDS = {"cbct": Kind.CBCT, "ct": Kind.CT}
_RESAMPLE = "resample"


class AmbiguityError(InputError):
    """Several series could be meant."""

    def __init__(self, question: str, series: Sequence[Series] = (), remedy: str = "") -> None:
        super().__init__(f"{question}:\n{series_table(series)}\n{remedy}" if series else question)


class Choices:
    """The --series option: `ID` picks one, `cbct=ID` and `ct=ID` say what it is, and `resample=ID` fills its gaps."""

    def __init__(self, values: Sequence[str] | str) -> None:
        self._requests: dict[str, set[str]] = {}
        self._unmatched: set[str] = set()
        self.named: set[str] = set()
        self.only_cbcts: set[str] = set()  # If there are any, other CBCTs are left out unless named.
        for value in map(str, several(values)):
            request, _, key = (part.strip().lower() for part in value.rpartition("="))
            if request not in ("", _RESAMPLE, *_KINDS) or not key:
                raise InputError(f"--series {value} is not understood. Give ID, cbct=ID, ct=ID or resample=ID.")
            self._requests.setdefault(key, set()).add(request)
            self._unmatched.add(key)

    def apply(self, series: Series) -> Series:
        """Give a series the kind and the resampling that were asked for it."""
        keys = {series.id, series.uid.lower()} & self._requests.keys() if series.is_volume else set()
        if not keys:
            return series
        self._unmatched -= keys
        requests = set().union(*(self._requests[key] for key in keys))
        kinds = [kind for request, kind in _KINDS.items() if request in requests]
        if len(kinds) > 1:
            raise InputError(f"--series names {series.id} as both the CBCT and the CT. Keep one.")
        kind = series.kind
        if requests - {_RESAMPLE}:
            self.named.add(series.id)
            kind = kinds[0] if kinds else Kind.CT if series.kind == Kind.CT else Kind.CBCT
            if kind == Kind.CBCT and (series.kind == Kind.CBCT or not kinds):
                self.only_cbcts.add(series.id)
        return replace(series, kind=kind, resample=_RESAMPLE in requests)

    def require_matched(self, volumes: Sequence[Series]) -> None:
        """Refuse a choice that named no series."""
        if self._unmatched:
            question = f"--series {', '.join(sorted(self._unmatched))} matches no CT or CBCT series"
            if not volumes:
                raise InputError(f"{question}: the input has none in DICOM. Leave the option out.")
            raise AmbiguityError(question, volumes, "Give an ID from the first column.")


_RT_MODALITIES = {kind: modality for modality, kind in NAMES.items()}


class Catalog:
    """The contents of every path that one search has read, and what the job needs of them.

    A `guided` conversion uses the CT even without `need_ct`, and gives another patient's a verdict and a report.
    For a `listing`, an ambiguity is a check and not an error, and the slices' headers are kept.
    """

    def __init__(
        self, *, need_ct: bool, series: Sequence[str] | str = (), guided: bool = False, listing: bool = False
    ) -> None:
        self.need_ct, self.guided, self.listing = need_ct, guided, listing
        self.uses_ct = need_ct or guided or listing
        self.choices = Choices(series)
        self.noticed: list[Noticed] = []
        self.read: dict[Path, Contents] = {}
        self._registrations: dict[str, list[Registration]] = defaultdict(list)
        self.rt_files: dict[tuple[str, str], list[File]] = defaultdict(list)  # By patient and modality.

    def contents(self, path: Path) -> Contents:
        """What `path` holds. It is read once."""
        if path not in self.read:
            contents = self.read[path] = read_contents(path)
            contents.series = [self.choices.apply(series) for series in contents.series]
            if not self.listing:
                contents.stacks.clear()
            for series in contents.series:
                if modality := _RT_MODALITIES.get(series.kind):
                    self.rt_files[series.patient, modality] += series.files
            self.noticed += _by_owner(contents)
            for registration in contents.registrations:
                for frame_uid in registration.to_registered:
                    self._registrations[frame_uid].append(registration)
        return self.read[path]

    def checks_about(self, scans: Sequence[Scan]) -> list[Check]:
        """What was noticed of these scans, of their patient, or in their folders."""
        keys = {key for scan in scans if scan.series for key in (scan.series.id, scan.series.patient) if key}
        homes = {scan.series.folder if scan.series else scan.path.parent for scan in scans}
        if len(homes) == 2 and len(parents := {home.parent for home in homes}) == 1:
            homes = parents
        found = [one for one, about in self.noticed if about in keys or any(map(Path(about).is_relative_to, homes))]
        return found + [check for scan in scans if scan.series or scan.path.is_file() for check in scan_checks(scan)]

    def volumes(self) -> list[Series]:
        """Every CT-like series that was met, once."""
        return list({series.id: series for contents in self.read.values() for series in contents.volumes()}.values())

    def registrations(self, cbct: Series, ct: Series) -> list[Registration]:
        """The patient's registrations that link the two frames, the latest first."""
        linking = [
            registration
            for registration in self._registrations.get(cbct.frame_uid or "", [])
            if registration.links(cbct.frame_uid, ct.frame_uid) and not cbct.person.conflict(registration.person)
        ]
        return sorted(linking, key=lambda registration: registration.made, reverse=True)

    def linked(self, cbct: Series, ct: Series) -> bool:
        """Whether a shared frame of reference or a registration links the two."""
        return bool(cbct.frame_uid and (cbct.frame_uid == ct.frame_uid or self.registrations(cbct, ct)))

    def choose_ct(self, candidates: Sequence[Series], cbct: Series | None) -> Series:
        """Choose a CT: the patient's own; then the one that --series names; then the one linked to this CBCT."""
        if cbct:
            candidates = [ct for ct in candidates if not cbct.person.conflict(ct.person)] or candidates
        candidates = [ct for ct in candidates if ct.id in self.choices.named] or candidates
        if cbct:
            candidates = [ct for ct in candidates if self.linked(cbct, ct)] or candidates
        if len(candidates) > 1:
            question = f"{len(candidates)} series could be the planning CT" + (f" of CBCT {cbct.id}" if cbct else "")
            raise AmbiguityError(question, candidates, "Choose with --series ct=ID.")
        return candidates[0]

    def why_ct(self, ct: Series, cbct: Series | None) -> str:
        """Why `choose_ct` took this one, in words."""
        if ct.id in self.choices.named:
            return "--series names it"
        return "A frame or a REG links it to the CBCT" if cbct and self.linked(cbct, ct) else "It is the only one"

    def tolerate(self, ambiguity: AmbiguityError, *, about_ct: bool) -> Check:
        """Go on without the scan in question if the job can do so, and otherwise stop."""
        if not (self.listing or (about_ct and not self.need_ct)):
            raise ambiguity
        return UNUSED_CT(ambiguity) if about_ct else UNCLEAR_SERIES(ambiguity)

    def scan(self, path: Path, kind: Kind, *, series_id: str = "", cbct: Series | None = None) -> Scan:
        """The scan at a path that the user gave for this `kind`."""
        require_exists(path)
        if image_suffix(path.name) and path.is_file():
            return Scan(path)
        contents = self.contents(path)
        volumes = contents.volumes()
        if series_id:
            chosen = [series for series in volumes if series_id.lower() in (series.id, series.uid.lower())]
            if not chosen:
                raise InputError(f"{path} holds no series {series_id}. List its series with cbct2ct inspect.")
            return Scan.of_series(replace(chosen[0], kind=kind))
        if not volumes:
            raise contents.nothing_found("CT or CBCT series")
        if len(volumes) == 1:
            return Scan.of_series(volumes[0])
        fitting = [series for series in volumes if series.kind == kind]
        if kind == Kind.CT and fitting:
            return Scan.of_series(self.choose_ct(fitting, cbct))
        fitting = [series for series in fitting if series.id in self.choices.named] or fitting
        if len(fitting) != 1:
            option = "ct" if kind == Kind.CT else "cbct"
            remedy = f"Choose with --series {option}=ID, or with a manifest's {option}_series column."
            raise AmbiguityError(f"It is not clear which series in {path} is the {kind}", volumes, remedy)
        return Scan.of_series(fitting[0])


def _by_owner(contents: Contents) -> Iterator[Noticed]:
    """A damaged file is a patient's if it lies among their files, or in a branch of the export that is theirs alone."""
    inside, below = defaultdict(set), defaultdict(set)
    for series in contents.series:
        inside[series.folder].add(series.patient or series.id)
        for folder in (series.folder, *series.folder.parents):
            below[folder].add(series.patient or series.id)
    for check, about in contents.noticed:
        branch = next((below[folder] for folder in (Path(about), *Path(about).parents) if folder in below), set())
        yield from (Noticed(check, who) for who in inside[Path(about)] or (branch if len(branch) == 1 else [about]))
