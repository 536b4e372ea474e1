"""What a search's RT objects refer to, and the one rule by which an input is chosen among several."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from cbct2ct.core.findings import Check
from cbct2ct.errors import InputError
from cbct2ct.io.dicom.dose import read_dose_label
from cbct2ct.io.dicom.objects import plans_named_by
from cbct2ct.io.dicom.plan import RTPlan, read_plan_label
from cbct2ct.io.dicom.records import read_record
from cbct2ct.io.dicom.series import Series
from cbct2ct.io.dicom.structures import StructureSet, read_structure_set
from cbct2ct.io.files import File
from cbct2ct.io.rt_files import distinct, files_at, readable

NAMED = "It was named"
Given = Mapping[str, Path]


class Rule(NamedTuple):
    """A reason to prefer some candidates. A `weak` one is a sign, and no proof."""

    why: str
    holds: Callable[[Any], object]
    weak: bool = False


class Narrowed[Kind](NamedTuple):
    """The candidates that are `left`, the rule that decided, and whether the files leave any doubt."""

    left: list[Kind]
    why: str
    is_open: bool


def narrowed[Kind](candidates: Sequence[Kind], *rules: Rule) -> Narrowed[Kind]:
    """Apply rules in order: an option, references, frames, dates, and names last. One that none meets is skipped."""
    left, why, is_open = list(candidates), "", False
    for rule in rules:
        if len(left) == 1 and why:
            break
        kept = [one for one in left if rule.holds(one)]
        if kept and (len(kept) < len(left) or not (why or rule.weak)):
            left, why, is_open = kept, rule.why, is_open or (rule.weak and len(kept) < len(left))
    return Narrowed(left, why or "It is the only one", is_open or len(left) > 1)


class RTObjects:
    """The RT files that a search has met. Each is read once, when first needed, and only its references are kept."""

    def __init__(self) -> None:
        self.files: dict[tuple[str, str], list[File]] = defaultdict(list)  # By patient and modality.
        readers = {
            "RTSTRUCT": _without_contours,
            "RTPLAN": read_plan_label,
            "RTDOSE": read_dose_label,
            "RTRECORD": read_record,
        }
        self._readers: dict[str, Any] = {modality: cache(read) for modality, read in readers.items()}
        self._files_at, self.plans_named_by = cache(files_at), cache(plans_named_by)

    def files_for(self, modality: str, scan: Series | None, given: Given) -> list[File]:
        """Those that the user named, or else those of the scan's patient."""
        if modality in given:
            return self._files_at(given[modality], modality)
        return self.files[scan.patient, modality] if scan else []

    def read(self, modality: str, scan: Series | None, given: Given) -> tuple[list[Any], list[Check]]:
        """The objects of `files_for`, as `readable` gives them."""
        return readable(self._readers[modality], self.files_for(modality, scan, given))

    def known(self, modality: str, scan: Series | None, given: Given | None = None) -> list[Any]:
        """The objects that can be read, for what they tell of others."""
        with suppress(InputError):
            return self.read(modality, scan, given or {})[0]
        return []

    def was_treated(self, plan: RTPlan, cbct: Series | None) -> bool:
        """Whether a treatment record has the plan on the CBCT's day."""
        given = {(one.plan_uid, one.date) for record in self.known("RTRECORD", cbct) for one in record.deliveries}
        return bool(cbct and cbct.date and (plan.source.uid, cbct.date) in given)

    def copies(self, scan: Series | None, given: Given) -> dict[str, list[File]]:
        """The files of each structure set, plan and dose that was met, by its UID."""
        found = defaultdict(list)
        for modality in ("RTSTRUCT", "RTPLAN", "RTDOSE"):
            with suppress(InputError):
                for file in self.files_for(modality, scan, given):
                    with suppress(InputError):
                        found[self._readers[modality](file).source.uid].append(file)
        return found

    def set_of(self, plan: RTPlan, scan: Series | None, given: Given) -> StructureSet | None:
        """The structure set that a plan refers to, if that is at hand."""
        sets = distinct([*self.known("RTSTRUCT", scan), *self.known("RTSTRUCT", scan, given)])
        return next((one for one in sets if one.source.uid == plan.structure_set_uid != ""), None)

    def is_on(self, plan: RTPlan, ct: Series, given: Given) -> bool:
        """Whether a plan was made on this CT: by its structure set's images, or failing those by its frame."""
        if (own := self.set_of(plan, ct, given)) and own.images_by_series:
            return own.drawn_on(ct)
        return ct.frame_uid in ({plan.frame_uid, *(own.frames() if own else ())} - {None})

    def plans_on(self, ct: Series, given: Given) -> list[RTPlan]:
        """The plans on this CT that may have been given to the patient."""
        plans = self.known("RTPLAN", ct, given)
        return [plan for plan in plans if (is_live(plan) or "RTPLAN" in given) and self.is_on(plan, ct, given)]


def is_live(plan: RTPlan) -> bool:
    """Whether a plan is for treatment, and was not rejected."""
    return plan.treats and plan.approval != "REJECTED"


def _without_contours(file: File) -> StructureSet:
    found = read_structure_set(file)
    return replace(found, structures=tuple(replace(one, contours_mm=()) for one in found.structures))
