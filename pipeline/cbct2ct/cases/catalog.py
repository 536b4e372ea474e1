"""Everything that one search for cases has looked into, and the choice of a scan from it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from cbct2ct.cases.references import Given, RTObjects
from cbct2ct.core.findings import Check
from cbct2ct.core.process import several
from cbct2ct.core.radiotherapy import with_paths_masked
from cbct2ct.errors import AmbiguityError, InputError
from cbct2ct.io.contents import Contents, read_contents
from cbct2ct.io.dicom.registration import Registration
from cbct2ct.io.dicom.series import REGISTRATION, RT_KINDS, TREATMENT_RECORD, Kind, Series, series_table
from cbct2ct.io.files import File, Noticed, image_suffix, require_exists
from cbct2ct.io.images import Scan, scan_checks
from cbct2ct.io.rt_files import distinct

_KINDS = {"cbct": Kind.CBCT, "ct": Kind.CT}
_RESAMPLE = "resample"


def several_series(question: str, series: Sequence[Series], remedy: str) -> AmbiguityError:
    """The error for a choice among series, with their table."""
    return AmbiguityError(f"{question}:\n{series_table(series)}\n{remedy}")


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
        units = "" if series.units == "US" and kinds == [Kind.CBCT] else series.units
        return replace(series, kind=kind, units=units, resample=_RESAMPLE in requests)

    def require_matched(self, volumes: Sequence[Series]) -> None:
        """Refuse a choice that named no series."""
        if self._unmatched:
            question = f"--series {', '.join(sorted(self._unmatched))} matches no CT or CBCT series"
            if not volumes:
                raise InputError(f"{question}: the input has none in DICOM. Leave the option out.")
            raise several_series(question, volumes, "Give an ID from the first column.")


_RT_MODALITIES = {kind: modality for modality, kind in RT_KINDS.items()} | {TREATMENT_RECORD: "RTRECORD"}


class Catalog:
    """The contents of every path that one search has read, and what the job needs of them.

    A `guided` conversion uses the CT even without `need_ct`, and gives another patient's a verdict and a report.
    A `listing` needs no case, and keeps the slices' headers. `given` has the RT files that options name, by modality.
    """

    def __init__(
        self,
        *,
        need_ct: bool,
        series: Sequence[str] | str = (),
        guided: bool = False,
        listing: bool = False,
        given: Given | None = None,
    ) -> None:
        self.need_ct, self.guided, self.listing = need_ct, guided, listing
        self.uses_ct = need_ct or guided or listing
        self.choices, self.given, self.rt = Choices(series), dict(given or {}), RTObjects()
        self.noticed: list[Noticed] = []
        self.read: dict[Path, Contents] = {}
        self._registrations: dict[str, list[Registration]] = defaultdict(list)  # By patient.
        self._volumes: dict[str, dict[str, Series]] = defaultdict(dict)  # By patient and id.

    def contents(self, path: Path) -> Contents:
        """What `path` holds. It is read once."""
        if path not in self.read:
            contents = self.read[path] = read_contents(path)
            contents.series = [self.choices.apply(series) for series in contents.series]
            if not self.listing:
                contents.stacks.clear()
            for series in contents.series:
                if modality := _RT_MODALITIES.get(series.kind):
                    if series.is_ours and modality == "RTDOSE":  # An estimate that has come back is no planned dose.
                        continue
                    self.rt.files[series.patient, modality] += series.files
                elif series.is_volume:
                    self._volumes[series.patient][series.id] = series
            self.noticed += _by_owner(contents)
            patients = {
                file: series.patient
                for series in contents.series
                for file in series.files
                if series.kind == REGISTRATION and not series.is_ours  # Nor is our fit the treated position.
            }
            for registration in (one for one in contents.registrations if one.file in patients):
                self._registrations[patients[registration.file]].append(registration)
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

    def volumes_of(self, scan: Series) -> list[Series]:
        """The CT-like series of this scan's patient."""
        return list(self._volumes[scan.patient].values())

    def masked(self, message: str) -> str:
        """The message without any patient's ID and name in its paths."""
        people = {series.person for contents in self.read.values() for series in contents.series}
        return with_paths_masked(message, list(people))

    def registrations_of(self, scan: Series) -> list[Registration]:
        """The registrations of this scan's patient, and those that name nobody."""
        return distinct([*self._registrations[scan.patient], *self._registrations[""]])

    def copies_of(self, uid: str, scan: Series) -> list[File]:
        """The files of one registration."""
        return [one.file for one in self._registrations[scan.patient] if one.source.uid == uid]

    def named_registrations(self, given: Given) -> list[Registration]:
        """Those at the path that the user gave, of which there must be some."""
        require_exists(given["REG"])
        if not (contents := self.contents(given["REG"])).registrations:
            remedy = contents.explanation() or "Check the path."
            raise InputError(f"{given['REG']} holds no usable DICOM registration. {remedy}")
        return distinct(contents.registrations)

    def linked(self, cbct: Series, ct: Series) -> bool:
        """Whether a shared frame of reference or a registration links the two."""
        shared = cbct.frame_uid and cbct.frame_uid == ct.frame_uid
        return bool(shared or any(one.between_scans(cbct, ct) for one in self.registrations_of(cbct)))

    def scan(self, path: Path, kind: Kind, *, series_id: str = "") -> Scan:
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
        fitting = [series for series in fitting if series.id in self.choices.named] or fitting
        if len(fitting) != 1:
            option = "ct" if kind == Kind.CT else "cbct"
            remedy = f"Choose with --series {option}=ID, or with a manifest's {option}_series column."
            raise several_series(f"It is not clear which series in {path} is the {kind}", volumes, remedy)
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
