"""Everything that one search for cases has looked into, and the choice of a scan from it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from cbct2ct.errors import InputError
from cbct2ct.io.contents import Contents, read_contents
from cbct2ct.io.dicom.choices import AmbiguityError, Choices
from cbct2ct.io.dicom.objects import NAMES
from cbct2ct.io.dicom.registration import Registration
from cbct2ct.io.dicom.series import Kind, Series
from cbct2ct.io.files import File, image_suffix, require_exists
from cbct2ct.io.scan import Scan

_RT_MODALITIES = {kind: modality for modality, kind in NAMES.items()}


class Catalog:
    def __init__(self, *, need_ct: bool, series: Sequence[str] = (), listing: bool = False) -> None:
        """With `listing`, an ambiguity is noted instead of raised, and the slices' headers are kept."""
        self.need_ct, self.listing = need_ct, listing
        self.choices = Choices(series)
        self.notes: list[str] = []
        self.read: dict[Path, Contents] = {}
        self._registrations: dict[str, list[Registration]] = defaultdict(list)
        self.rt_files: dict[str, list[tuple[str, File]]] = defaultdict(list)  # By patient, with their modality.

    def contents(self, path: Path) -> Contents:
        if path not in self.read:
            contents = self.read[path] = read_contents(path)
            contents.series = [self.choices.apply(series) for series in contents.series]
            if not self.listing:
                contents.stacks.clear()
            self.notes += contents.notes
            for series in contents.series:
                if modality := _RT_MODALITIES.get(series.kind):
                    self.rt_files[series.patient] += [(modality, file) for file in series.files]
            for registration in contents.registrations:
                for frame_uid in registration.to_registered:
                    self._registrations[frame_uid].append(registration)
        return self.read[path]

    def volumes(self) -> list[Series]:
        return list({series.id: series for contents in self.read.values() for series in contents.volumes()}.values())

    def registrations(self, cbct: Series, ct: Series) -> list[Registration]:
        """The patient's registrations that link the two frames, the latest first."""
        linking = [
            registration
            for registration in self._registrations.get(cbct.frame_uid or "", [])
            if registration.links(cbct.frame_uid, ct.frame_uid) and registration.patient in ("", cbct.patient)
        ]
        return sorted(linking, key=lambda registration: registration.made, reverse=True)

    def linked(self, cbct: Series, ct: Series) -> bool:
        return bool(cbct.frame_uid and (cbct.frame_uid == ct.frame_uid or self.registrations(cbct, ct)))

    def choose_ct(self, candidates: Sequence[Series], cbct: Series | None) -> Series:
        """The patient's own; then the one that --series names; then the one that is linked to this CBCT."""
        if cbct:
            candidates = [ct for ct in candidates if ct.patient == cbct.patient] or candidates
        candidates = [ct for ct in candidates if ct.id in self.choices.named] or candidates
        if cbct:
            candidates = [ct for ct in candidates if self.linked(cbct, ct)] or candidates
        if len(candidates) > 1:
            question = f"{len(candidates)} series could be the planning CT" + (f" of CBCT {cbct.id}" if cbct else "")
            raise AmbiguityError(question, candidates, "Choose with --series ct=ID.")
        return candidates[0]

    def tolerate(self, ambiguity: AmbiguityError, *, about_ct: bool) -> None:
        """Go on without the scan in question if the job can do so, and otherwise stop."""
        if not (self.listing or (about_ct and not self.need_ct)):
            raise ambiguity
        self.notes.append(f"{ambiguity}" + (" Until then, no planning CT is used." if about_ct else ""))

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
