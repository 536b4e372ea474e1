"""One CBCT with the inputs that were chosen for it, and its name, which becomes a folder's."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from cbct2ct.checks.inputs import ABOUT_OTHER_FILES, REFUSED
from cbct2ct.core.findings import Check, Checked
from cbct2ct.core.radiotherapy import Source, with_paths_masked, without_folders
from cbct2ct.errors import InputError
from cbct2ct.io.dicom.plan import RTPlan
from cbct2ct.io.dicom.registration import Matrix
from cbct2ct.io.files import File, content_hash, file_states, short_digest
from cbct2ct.io.images import Scan
from cbct2ct.io.rt_files import RTObject

UNKNOWN_SCANNER = "unknown"
_OBJECT_ROLES = ("external", "registration", "structure_set", "plan", "isocentre_set")
_FOLLOWS_FROM = {"ct": (*_OBJECT_ROLES, "doses"), "plan": ("structure_set", "doses", "isocentre_set")}
_FOLLOWS_FROM |= {"registration": ("isocentre_set",), "doses": ("structure_set", "isocentre_set")}


@dataclass(frozen=True)
class Case(Checked):
    """A CBCT, the very files that a job will use with it, `why` each was chosen, and the `checks` of that choice."""

    name: str  # Safe as a folder's name, and unique whatever the letter case.
    cbct: Scan
    ct: Scan | None = None
    mask: Scan | None = None
    external: File | None = None  # The structure set whose External is the body mask.
    transform: Path | None = None  # The user's own registration, which is checked but not changed.
    registration: File | None = None
    structure_set: File | None = None
    plan: File | None = None
    doses: tuple[File, ...] = ()  # The plan's, or its parts.
    isocentre_set: File | None = None  # The CBCT's own structure set, if its isocentre places the plan.
    why: Mapping[str, str] = field(default_factory=dict, compare=False)  # By the names of the fields above.
    checks: tuple[Check, ...] = ()

    patient: str = ""  # The same for cases that must stay in one split.
    split: str | None = None
    scanner: str = UNKNOWN_SCANNER
    marked_simulated: bool = False  # By a manifest. See `simulated`.
    mask_by_name: bool = False  # The mask was found beside the scan, not given in a manifest.
    aligned: bool = False  # The CT is already registered to the CBCT.
    accept: bool = False  # The user has seen the pair, and keeps it whatever its fit.
    cbct_to_ct: Matrix | None = None  # From CBCT points to CT points, by the registration or a shared frame.
    rival_registrations: int = 0  # Others that link the two scans differently.
    has_earlier_plan: bool = False  # So its own may be for only a part of the course.
    cbct_isocentre_mm: tuple[float, ...] | None = None
    rt_given: tuple[tuple[str, Path], ...] = field(default=(), compare=False)  # Where the user said to look.
    objects: Mapping[File, Source] = field(default_factory=dict, compare=False)  # How results name the files above.
    copies: Mapping[File, Sequence[File]] = field(default_factory=dict, compare=False, repr=False)  # Of those objects.
    records: Sequence[File] = field(default=(), compare=False, repr=False)  # The patient's, which only a course reads.
    plans: Sequence[RTPlan] = field(default=(), compare=False, repr=False)  # The patient's that are for treatment.
    # The roles that the files leave open to doubt, and by UID all that could fill them. A finished case keeps its own.
    open_roles: frozenset[str] = frozenset()
    candidates: Mapping[str, Scan | File] = field(default_factory=dict, compare=False, repr=False)
    # For files that are still arriving: what is known to be absent, and the scans whose every image an object lists.
    lacks: tuple[str, ...] = field(default=(), compare=False)
    listed_whole: frozenset[str] = field(default=frozenset(), compare=False)

    def using(self, why: str, **inputs: Any) -> Case:
        """The case with these inputs, and the reason for them."""
        return replace(self, **inputs, why={**self.why, **{role: why for role in inputs if inputs[role]}})

    def using_objects(self, why: str, role: str, *found: RTObject) -> Case:
        """The case with these DICOM objects in a role, and the reason for them."""
        named = replace(self, objects={**self.objects, **{one.file: one.source for one in found}})
        return named.using(why, **{role: tuple(one.file for one in found) if role == "doses" else found[0].file})

    def leaving_open(self, role: str) -> Case:
        """The case with a role that was not settled beyond doubt, and so with those that follow from it."""
        return replace(self, open_roles=self.open_roles | {role, *_FOLLOWS_FROM.get(role, ())})

    def lacking(self, what: str) -> Case:
        """The case without something that it needs or refers to, and that may yet come."""
        return replace(self, lacks=tuple(dict.fromkeys((*self.lacks, what))))

    def masked(self, message: str) -> str:
        """The message without this patient's ID and name in its paths."""
        return with_paths_masked(message, [scan.series.person for scan in (self.cbct, self.ct) if scan and scan.series])

    def with_checks(self, *checks: Check) -> Case:
        """The case with further checks."""
        masked = (replace(check, message=self.masked(check.message)) for check in checks)
        return replace(self, checks=tuple(dict.fromkeys((*self.checks, *masked))))

    @property
    def simulated(self) -> bool:
        """Whether the manifest or the CBCT's own files say so."""
        return self.marked_simulated or bool(self.cbct.series and self.cbct.series.simulated)

    @property
    def refusal(self) -> str | None:
        """Why the case cannot be started, if it cannot. The other cases can."""
        return next((check.message for check in self.checks if check.name == REFUSED.name), None)

    def inputs(self) -> dict[str, tuple[Any, ...]]:
        """The scans and files that were chosen, by role."""
        transform = self.transform and Scan(self.transform)
        scans = {"cbct": self.cbct, "ct": self.ct, "mask": self.mask, "transform": transform}
        files = {role: getattr(self, role) for role in _OBJECT_ROLES}
        chosen = {role: (one,) for role, one in (scans | files).items() if one}
        return chosen | {"doses": self.doses} if self.doses else chosen

    def reasons_for_inputs(self) -> dict[str, str]:
        """Why each of the `inputs` was chosen. Unlike their paths, this names no patient."""
        return {role: self.why[role] for role in self.inputs() if role in self.why}

    def checks_to_store(self) -> list[Check]:
        """Its checks for a result that may be passed on: without a DICOM export's folders, which name patients."""
        bare = [replace(check, message=without_folders(check.message)) for check in self.checks]
        return bare if self.cbct.is_dicom else list(self.checks)

    def sources(self) -> dict[str, list[Source]]:
        """What each of the `inputs` is, as a result names it."""
        return {role: [*map(self._source, chosen)] for role, chosen in self.inputs().items()}

    def _source(self, one: Scan | File) -> Source:
        if isinstance(one, Scan) and (series := one.series):
            return Source(series.uid, f"series {series.id}", str(series.date or ""))
        return self.objects.get(one) or Source(label=self.masked(f"/{Path(one.path).name}")[1:])  # type: ignore[arg-type]

    def content_hashes(
        self, known: dict[str, str] | None = None, states: Mapping[str, str] | None = None
    ) -> dict[str, str]:
        """A SHA-256 for each of the `inputs`. Those that are `known` by their `file_states` are not read again."""
        known, states = {} if known is None else known, states or self.file_states()
        for role, chosen in self.inputs().items():
            if states[role] not in known:
                known[states[role]] = _content_hash(chosen)
        return {role: known[state] for role, state in states.items()}

    def file_states(self) -> dict[str, str]:
        """For each of the `inputs`, a digest of its files' places, sizes and times. Any write to them changes it."""
        return {
            role: chosen[0].state() if isinstance(chosen[0], Scan) else file_states(chosen)
            for role, chosen in self.inputs().items()
        }

    def hashes_as_before(self, hashes: Mapping[str, str], earlier: Mapping[str, str]) -> dict[str, str]:
        """`hashes`, with the `earlier` one for each object that was exported again and whose used copy is there."""
        kept = dict(hashes)
        for role, chosen in self.inputs().items():
            if role in hashes and earlier.get(role, hashes[role]) != hashes[role] and isinstance(chosen[0], File):
                exports = zip(*(sorted(self.copies.get(one, ()), key=File.age_order) for one in chosen), strict=False)
                kept[role] = earlier[role] if earlier[role] in map(_content_hash, exports) else hashes[role]
        return kept

    def as_used(self, used: Mapping[str, Sequence[Source]]) -> Case:
        """The case with what a result `used` in its `open_roles`. What is no longer there is left out."""
        chosen: dict[str, Any] = {}
        for role in self.open_roles:
            found = tuple(self.candidates.get(source.uid) for source in used.get(role, ()))
            chosen[role] = (found if all(found) else ()) if role == "doses" else next(iter(found), None)
        return replace(self, **chosen)

    def still_offers(
        self, used: Mapping[str, Sequence[Source]], hashes: Mapping[str, str], known: dict[str, str]
    ) -> bool:
        """Whether a result's inputs are there unchanged, and differ from today's choice in `open_roles` alone."""
        return self.hashes_as_before(self.as_used(used).content_hashes(known), hashes) == hashes

    def choices(self) -> list[Any]:
        """All else about the case that can change its result. What is said of files that it does not use cannot."""
        placing = self.aligned, self.accept, self.cbct_to_ct, self.cbct_isocentre_mm
        findings = {
            (check.name, check.verdict)
            for check in self.checks
            if check.name not in ABOUT_OTHER_FILES and not check.note
        }
        return [*placing, self.marked_simulated, sorted(findings)]  # What the files say is in their hashes.


def _content_hash(chosen: Sequence[Any]) -> str:
    return chosen[0].content_hash() if isinstance(chosen[0], Scan) else content_hash(chosen, name=chosen[0])


_MAX_BYTES = 100
_OWN_FILES = ("summary.csv", "review.html", "datalist.json", "manifest.csv")  # These lie beside the cases' folders.
_FORBIDDEN = re.compile(r'[<>:"/\\|?*\x00-\x1f\x7f-\x9f\ud800-\udfff]')
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|conin\$|conout\$|(com|lpt)[0-9¹²³]) *(\.|$)", re.IGNORECASE)


def safe_name(text: str) -> str:
    """`text` as the name of one folder, not hidden, on Linux, macOS and Windows."""
    name = _FORBIDDEN.sub("_", unicodedata.normalize("NFC", text)).strip(". ") or "case"
    if _WINDOWS_DEVICE.match(name) or name.casefold() in _OWN_FILES:
        name = f"_{name}"
    if len(name.encode()) > _MAX_BYTES:
        name = f"{name.encode()[: _MAX_BYTES - 9].decode(errors='ignore')}-{short_digest(text)}"
    return name


def require_unique(names_and_sources: Iterable[tuple[str, object]]) -> None:
    """Refuse two cases of one name. Letter case is ignored, as Windows and macOS ignore it."""
    sources: dict[str, object] = {}
    for name, source in names_and_sources:
        if name.casefold() in sources:
            raise InputError(
                f"Two cases would both be named {name}: {sources[name.casefold()]} and {source}. "
                "Rename one, or give each its own name in a manifest."
            )
        sources[name.casefold()] = source
