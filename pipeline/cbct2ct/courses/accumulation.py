"""The days' doses, added up on the first planning CT."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from cbct2ct import __version__
from cbct2ct.cases.case import Case
from cbct2ct.cases.treatment import read_planning_structures, read_treatment
from cbct2ct.checks.course import NEW_CT, NEW_CT_DOUBT, SMALLER_GRID
from cbct2ct.checks.dose import TARGET_NOT_FOUND
from cbct2ct.core.axial import cropped_to
from cbct2ct.core.findings import Check
from cbct2ct.core.grids import Grid, applied, axial_axis, corners_mm, grid_difference, index_to_mm, like, voxels_mm
from cbct2ct.core.process import timed
from cbct2ct.core.radiotherapy import Structure, Treatment
from cbct2ct.courses.fractions import Timeline
from cbct2ct.dose.analysis.dvh import beam_edge_gy
from cbct2ct.dose.motion import Motion, follow_targets
from cbct2ct.dose.resampling import dose_at
from cbct2ct.errors import InputError
from cbct2ct.io.atomic import atomic_file
from cbct2ct.io.images import read_image
from cbct2ct.masks.field_of_view import field_of_view
from cbct2ct.registration.alignment import align
from cbct2ct.store.courses import Fraction, Phase
from cbct2ct.store.records import digest
from cbct2ct.store.results import ON_CT_FILE

# The patient "as of late" is the mean of so many days.
LATE_DAYS = 3
_BEYOND_BEAMS_MM = 50.0


@dataclass(frozen=True)
class PlanFiles:
    """A plan with its CT, structures and dose, as one of its cases has them. Each is read when it is first needed."""

    case: Case
    sha256: Mapping[str, str]

    @cached_property
    def treatment(self) -> Treatment:
        """Its beams and its dose."""
        return read_treatment(self.case)

    @cached_property
    def structures(self) -> Sequence[Structure]:
        """Its structures."""
        return read_planning_structures(self.case).structures

    def read_ct(self) -> sitk.Image:
        """Read its planning CT, which is too large to keep."""
        assert self.case.ct
        return read_image(self.case.ct)


@dataclass(frozen=True)
class Doses:
    """A course's doses in Gy, on the grid of its first plan's."""

    planned: sitk.Image
    delivered: sitk.Image
    projected: sitk.Image
    checks: list[Check]


def late_cases(fractions: Sequence[Fraction], plan_uid: str) -> list[str]:
    """The latest cases whose doses stand for fractions of a plan."""
    cases = [one.dose_from for one in fractions if one.plan_uid == plan_uid and one.dose_from]
    return list(dict.fromkeys(cases))[-LATE_DAYS:]


@timed("Adding up the course")
def accumulate(found: Timeline, plans: Mapping[str, PlanFiles], *, out: Path, folder: Path) -> Doses:
    """Add up the results in `out`, one at a time. The way from the first CT to another is kept in `folder`."""
    first = plans[found.phases[0].plan.uid]
    grid, checks = first.treatment.planned_gy, []
    planned, delivered, projected = totals = np.zeros((3, *grid.GetSize()[::-1]), np.float32)
    for place, phase in enumerate(found.phases, start=1):
        own, places_mm = plans[phase.plan.uid], None
        if own.case.ct != first.case.ct:
            places_mm, doubts = _places_in_new_ct(first, own, folder)
            checks += [NEW_CT(place), *map(NEW_CT_DOUBT, doubts)]
        elif grid_difference(Grid.of(grid), Grid.of(own.treatment.planned_gy)):
            places_mm = voxels_mm(grid)
        if places_mm is not None and _is_cut_off(
            own.treatment.planned_gy, places_mm, sitk.GetArrayViewFromImage(grid) > 0
        ):
            checks.append(SMALLER_GRID(place))
        for total, gy in zip(totals, _phase_doses(phase, found.fractions, own.treatment.planned_gy, out), strict=True):
            if gy.any():
                total += gy if places_mm is None else dose_at(like(gy, own.treatment.planned_gy), places_mm)
    return Doses(like(planned, grid), like(delivered, grid), like(delivered + projected, grid), checks)


def _is_cut_off(dose: sitk.Image, places_mm: np.ndarray, in_body: np.ndarray) -> bool:
    """Whether tissue lies beyond a face of the dose's grid at which the dose is not yet low."""
    probes_mm = places_mm[::3, ::3, ::3][in_body[::3, ::3, ::3]]
    lost_gy = dose_at(dose, probes_mm, reach_mm=np.inf) - dose_at(dose, probes_mm)
    return bool((lost_gy > beam_edge_gy(dose)).any())


def _phase_doses(phase: Phase, fractions: Sequence[Fraction], planned: sitk.Image, out: Path) -> np.ndarray:
    """On the plan's own grid: what it adds to the planned dose, what it has given, and what it has yet to give."""
    doses, shares = np.zeros((3, *planned.GetSize()[::-1]), np.float32), Counter[str | None]()
    doses[0] = sitk.GetArrayViewFromImage(planned) * phase.added
    for fraction in (one for one in fractions if one.plan_uid == phase.plan.uid):
        shares[fraction.dose_from] += fraction.share  # type: ignore[assignment]
    late: list[str | None] = [*late_cases(fractions, phase.plan.uid)] or [None]
    for case, share in shares.items():
        day = planned if case is None else read_image(out / case / ON_CT_FILE)
        if grid_difference(Grid.of(planned), Grid.of(day)):
            raise InputError(
                f"{case} was estimated from another planned dose. Export its CBCT again, or remove its folder."
            )
        doses[1] += sitk.GetArrayViewFromImage(day) * (share / phase.fractions_planned)
        if case in late:
            doses[2] += sitk.GetArrayViewFromImage(day) * (phase.to_come / len(late) / phase.fractions_planned)
    return doses


def _places_in_new_ct(first: PlanFiles, later: PlanFiles, folder: Path) -> tuple[np.ndarray, list[str]]:
    """Where each voxel of the first plan's dose lies in a later plan's CT, and any doubts. It is found once."""
    inputs = [__version__, later.sha256["ct"], *(first.sha256[role] for role in ("ct", "structure_set", "doses"))]
    if not (path := folder / f".new-ct-{digest(inputs)[:16]}.npz").is_file():
        ct, new = first.read_ct(), _beside_beams(later.read_ct(), later.treatment.planned_gy)
        fit = align(new, ct, deformable=True, fov_mask=(seen := field_of_view(new)))
        if fit.verdict == "fail":
            raise InputError(f"A later plan's CT does not fit the first plan's. {fit.reasons[0]}")
        motion = follow_targets(first.structures, ct, Motion(fit.rigid, fit.cbct_to_ct), scan=new, hu=new, seen=seen)
        lost = motion.lost_targets(seen)
        doubts = fit.reasons + ([TARGET_NOT_FOUND(lost).message] if lost else [])
        with atomic_file(path) as partial:
            np.savez(
                partial, places_mm=motion.places_today_mm(first.treatment.planned_gy), doubts=np.array(doubts, str)
            )
    with np.load(path) as stored:
        return stored["places_mm"], stored["doubts"].tolist()


def _beside_beams(ct: sitk.Image, dose: sitk.Image) -> sitk.Image:
    """The slices that matter to the dose. The rest would only slow the registration, and arms or legs mislead it."""
    box = cropped_to(dose, sitk.GetArrayViewFromImage(dose) >= beam_edge_gy(dose))
    axis = 2 - axial_axis(ct)
    along, margin = (
        applied(np.linalg.inv(index_to_mm(ct)), corners_mm(box))[:, 2 - axis],
        _BEYOND_BEAMS_MM / ct.GetSpacing()[axis],
    )
    part = slice(max(int(along.min() - margin), 0), max(int(along.max() + margin), 0) + 1)
    return ct[*(part if each == axis else slice(None) for each in range(3))]
