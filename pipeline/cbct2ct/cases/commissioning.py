"""What a commissioning adds to a case: its reference CT, and doses that are traced to their plan and scan."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from cbct2ct.cases.case import Case
from cbct2ct.cases.catalog import Catalog, several_series
from cbct2ct.cases.pairs import checked_pair
from cbct2ct.checks.commissioning import DOSE_BY_FRAME, NO_OWN_SCAN, UNTRACED_DOSE, WRONG_DOSE
from cbct2ct.checks.inputs import CT_AGE, OTHER_NAME, REG_OF_ABSENT_SCAN
from cbct2ct.core.findings import Check
from cbct2ct.core.radiotherapy import Beam, Source
from cbct2ct.errors import AmbiguityError, InputError
from cbct2ct.io.dicom.dose import Dose
from cbct2ct.io.dicom.index import index_files
from cbct2ct.io.dicom.plan import RTPlan, read_plan, read_plan_label
from cbct2ct.io.dicom.series import Kind, Series
from cbct2ct.io.dicom.structures import StructureSet, read_structure_set
from cbct2ct.io.files import File, image_suffix, is_zip, list_files
from cbct2ct.io.rt_files import files_of, read_dicom_dose, readable

# Planning systems round when they copy a plan.
_SAME_UNITS_SHARE, _SAME_DEG_OR_MM = 0.002, 0.2
_OF_A_PLANNING_CT = CT_AGE.name, REG_OF_ABSENT_SCAN.name


def reference_pair(case: Case, path: Path, series_id: str = "") -> Case:
    """The case's CBCT with the reference CT at `path` in place of its planning CT, and what their headers show."""
    catalog = Catalog(need_ct=True)
    try:
        reference = catalog.scan(path, Kind.CT, series_id=series_id)
    except AmbiguityError:
        question, remedy = "It is not clear which series is the reference CT", "Choose with reference_ct_series."
        raise several_series(question, catalog.volumes(), remedy) from None
    pair = checked_pair(Case(case.name, case.cbct, reference), catalog)
    pair = replace(pair, checks=tuple(one for one in pair.checks if one.name not in _OF_A_PLANNING_CT))
    if not (series := reference.series):
        return pair
    # The series of one session share a frame. But some systems export all of a patient's scans in one.
    in_its_frame = case.ct and series.frame_uid and series.frame_uid == case.ct.frame_uid != case.cbct.frame_uid
    faults = {
        "the one that guided the conversion, or of the same session": in_its_frame,
        "a synthetic CT": series.is_ours,
        "a CBCT, by its header": series.kind == Kind.CBCT,
    }
    return pair.with_checks(*(NO_OWN_SCAN(what) for what, applies in faults.items() if applies))


@dataclass(frozen=True)
class TracedDose:
    """A planning system's dose from a manifest's `column`, with its plan and structure set if they lie with it."""

    column: str
    path: Path
    dose: Dose
    plan: RTPlan | None
    structure_set: StructureSet | None

    @classmethod
    def read(cls, column: str, path: Path) -> TracedDose:
        """Read the RTDOSE or the folder at `path`, and follow the dose's references."""
        if path.is_file() and (image_suffix(path.name) or is_zip(path.name)):
            raise InputError(f"The {column} must be an RTDOSE file, or an unzipped folder with one.")
        dose = read_dicom_dose(path)
        files = (
            [File.at(one) for one in path.parent.iterdir() if one.is_file()] if path.is_file() else list_files(path)[0]
        )
        plans = readable(read_plan_label, files_of("RTPLAN", files))[0]
        plan = next((read_plan(one.file) for one in plans if (one.source.uid,) == dose.labels[0].plan_uids), None)
        sets = readable(read_structure_set, files_of("RTSTRUCT", files))[0] if plan else []
        own = next((one for one in sets if plan and one.source.uid == plan.structure_set_uid), None)
        return cls(column, path, dose, plan, own)

    def sources(self) -> list[Source]:
        """Its files and its plan, as a result names them."""
        return [label.source for label in self.dose.labels] + ([self.plan.source] if self.plan else [])

    def checks_of_origin(self, scans: Sequence[Series], name: str) -> list[Check]:
        """Whether it was calculated on one of these `scans`, which are one image that goes by this `name`."""
        if fault := next(self._faults(scans, name), None):
            return [WRONG_DOSE(self.column, fault)]
        doubt = scans and scans[0].person.doubt(self.dose.person)
        checks = [OTHER_NAME(f"The {name} and the {self.column}", doubt)] if doubt else []
        own, frame_uid = self.structure_set, self.dose.frame_uid
        if own and scans and frame_uid == scans[0].frame_uid and frame_uid not in {None, *own.frames()}:
            checks.append(DOSE_BY_FRAME(self.column, name))  # As a system does that keeps one plan for all scans.
        elif not (own and any(map(own.drawn_on, scans))):
            checks.append(UNTRACED_DOSE(f"that the {self.column} was calculated on this {name}"))
        return checks

    def _faults(self, scans: Sequence[Series], name: str) -> Iterator[str]:
        if any(series.is_ours for series in index_files(label.file for label in self.dose.labels).series):
            yield "is an estimate by cbct2ct. Give the planning system's dose"
        if not scans:
            return
        if what := scans[0].person.conflict(self.dose.person):
            yield f"and the {name} have different {what}. Give this patient's own"
        frame_uid, own = self.dose.frame_uid, self.structure_set
        if frame_uid and scans[0].frame_uid and frame_uid != scans[0].frame_uid:
            yield f"is not in the frame of reference of the {name}. Give the dose that was calculated on it"
        # A CBCT and all that is made from it share a frame. A set in another frame says nothing of this dose.
        if own and frame_uid in own.frames() and own.images_by_series and not any(map(own.drawn_on, scans)):
            yield f"was calculated on another series than this {name}. Import it, and calculate the dose on it"


def plan_difference(first: RTPlan, second: RTPlan) -> str | None:
    """What shows that one plan is no copy of the other. A copy on another scan has its own UID and isocentre."""
    ours, theirs = (
        sorted(mu for group in one.groups.values() for mu in group.monitor_units.values()) for one in (first, second)
    )
    if first.fractions != second.fractions or len(ours) != len(theirs):
        return "numbers of beams or fractions"
    if not np.allclose(ours, theirs, rtol=_SAME_UNITS_SHARE, equal_nan=True):
        return "monitor units"
    unmatched = list(second.beams)  # A plan that the engine cannot model has none.
    for beam in first.beams:  # A copy may number them anew.
        if not (twin := next((other for other in unmatched if _is_same_beam(beam, other)), None)):
            return "beams"
        unmatched.remove(twin)
    return "beams" if unmatched else None


def _is_same_beam(first: Beam, second: Beam) -> bool:
    def settings(beam: Beam) -> np.ndarray:
        kind = [beam.energy_mv, beam.unflattened, beam.wedge.angle_deg if beam.wedge else 0]
        angles = np.radians(np.r_[beam.gantry_deg, beam.collimator_deg, beam.couch_deg])
        on_circle_deg = 180 / np.pi * np.exp(1j * angles)  # Where 360 is 0.
        return np.concatenate([kind, on_circle_deg, *(one.positions_mm.ravel() for one in beam.collimators)])

    ours, theirs = settings(first), settings(second)
    if ours.shape != theirs.shape or np.abs(ours - theirs).max() > _SAME_DEG_OR_MM:
        return False
    return bool(np.abs(first.monitor_units - second.monitor_units).max() <= _SAME_UNITS_SHARE * first.monitor_units[-1])
