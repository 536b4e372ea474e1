"""Rigid registration of a planning CT to a CBCT."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
import SimpleITK as sitk

from cbct2ct.checks.registration import OVERLAP, SIMILARITY
from cbct2ct.core.findings import worst
from cbct2ct.core.grids import is_rigid, nearest_rotation
from cbct2ct.errors import InputError
from cbct2ct.masks.field_of_view import field_of_view
from cbct2ct.registration.refine import Matcher, Pose, best_translations_mm
from cbct2ct.registration.volumes import MATTER_INTENSITY, RIGID_MM, MovingCT, Volume

Origin = Literal["given", "search"]

COARSE_POINTS, FINE_POINTS = 10_000, 30_000
# A CBCT's outermost ring is too bright or too dark wherever the field cuts the body.
RIM_MM = 9.0
PEAKS, MIRROR_PEAKS = 5, 2
CLEARLY_BETTER = 1.1
# One vertebra on the next gives a similarity of up to 0.87, so a fit below this is tried at other levels.
SURE_SIMILARITY, LEVEL_LEAD = 0.9, 0.05
# A few bones can fit anywhere, so the rest must bear them out. Moving gas alone takes its similarity down to 0.3.
LEAST_TISSUE_SIMILARITY, TISSUE_KEPT = 0.1, 0.95
VERTEBRA_MM, LEVEL_STEP_MM, ONE_VERTEBRA_POINTS = 36.0, 12.0, 300


@dataclass(frozen=True)
class RigidFit:
    """The fit of the bones. `cbct_to_ct` takes CBCT points to CT points, which is what resampling the CT needs.

    `similarity` is the correlation of the scans' fine structure round the bones (1 at best), `mirror_similarity` that
    of the CT's mirror image, and `overlap` the share of the CBCT's tissue that the CT covers. `origin` says whether
    the fit grew from the start or the search, and `moved_mm` how far it took the CBCT's tissue from the start.
    `level_is_unclear` if another level of the spine fits as well, or would lie beyond the CT's end.
    """

    cbct_to_ct: sitk.Transform
    similarity: float
    mirror_similarity: float
    overlap: float
    origin: Origin
    moved_mm: float | None
    level_is_unclear: bool = False


class _Fitter:
    def __init__(self, fixed: Volume, moving: Volume) -> None:
        self.fixed, self.moving, self._coarse_volumes = fixed, moving, (fixed.halved, moving.halved)
        self.coarse = Matcher(*self._coarse_volumes, points=COARSE_POINTS)

    def search(self, peaks: int) -> Pose:
        shifts_mm = [np.zeros(3), *best_translations_mm(*self._coarse_volumes, count=peaks)]
        return max((self.coarse.refine(_translation(shift_mm)) for shift_mm in shifts_mm), key=lambda pose: pose.score)

    @cached_property
    def fine(self) -> Matcher:
        return Matcher(self.fixed, self.moving, points=FINE_POINTS)

    def finish(self, rough: Pose) -> Pose:
        return self.fine.refine_on_bone(self.fine.refine(rough.cbct_to_ct).cbct_to_ct)

    def levels(self, pose: Pose) -> list[Pose]:
        """The fits of the bones up to two vertebrae to either side, the best first."""
        shifts_mm = np.arange(-2 * VERTEBRA_MM, 2 * VERTEBRA_MM + 1, LEVEL_STEP_MM)
        poses = [self.fine.refine_on_bone(_lengthways(pose, mm), fewest=ONE_VERTEBRA_POINTS) for mm in shifts_mm]
        return sorted(poses, key=lambda one: -one.similarity)

    def is_borne_out(self, level: Pose, pose: Pose) -> bool:
        """Whether the tissue fits at this level as well as under `pose`."""
        at_level, before = (self.fine.tissue_similarity(one.cbct_to_ct) for one in (level, pose))
        return at_level >= TISSUE_KEPT * before

    def is_unclear(self, pose: Pose, levels: list[Pose]) -> bool:
        """Whether the pose may be a vertebra off. One that is sure by its bones may come without `levels`."""

        def overlap_beyond(vertebrae: float) -> float:
            return min(self.fine.overlap(_lengthways(pose, way * vertebrae * VERTEBRA_MM)) for way in (-1, 1))

        def elsewhere(poses: list[Pose]) -> list[Pose]:
            return [one for one in poses if _distance_mm(self.fixed, one.cbct_to_ct, pose.cbct_to_ct) > LEVEL_STEP_MM]

        if pose.similarity >= SURE_SIMILARITY:
            is_sliver = pose.overlap < OVERLAP.warn and overlap_beyond(0.5) == 0
            # The search favours a level that the CT covers whole over the right one, which its end may cut.
            at_end = elsewhere(levels or self.levels(pose)) if overlap_beyond(1) < OVERLAP.fail else []
            is_beaten = any(one.similarity > pose.similarity and one.overlap > OVERLAP.fail for one in at_end)
            return is_sliver or is_beaten or self.fine.tissue_similarity(pose.cbct_to_ct) < LEAST_TISSUE_SIMILARITY
        others = elsewhere(levels)
        has_rival = any(one.similarity > pose.similarity - LEVEL_LEAD and one.overlap > OVERLAP.fail for one in others)
        return has_rival or overlap_beyond(1 if SIMILARITY(pose.similarity).verdict == "pass" else 2) < OVERLAP.fail


def _lengthways(pose: Pose, shift_mm: float) -> np.ndarray:
    return _translation(np.array([0, 0, shift_mm])) @ pose.cbct_to_ct


def register_rigid(
    cbct: sitk.Image,
    ct: sitk.Image | MovingCT,
    *,
    fov_mask: sitk.Image | None = None,
    start: np.ndarray | None = None,
    search: bool = True,
) -> RigidFit:
    """Align the skeletons. `fov_mask` is the CBCT's field of view; `start` is a 4x4 matrix from CBCT to CT points.

    A start is refined. With `search`, it is given up if there is a clearly better place: a shared frame of reference
    does not promise that the scans are aligned.
    """
    given = None if start is None else np.array(start, float)
    if given is not None:
        if not is_rigid(given):
            raise InputError(
                "The start of a registration must be a finite 4x4 matrix that never mirrors, scales or shears."
            )
        given[:3, :3] = nearest_rotation(given[:3, :3])
    fixed = Volume.of(cbct, field_of_view(cbct) if fov_mask is None else fov_mask, step_mm=RIGID_MM, rim_mm=RIM_MM)
    moving, coarse_fixed = MovingCT.of(ct).for_rigid, fixed.halved
    mirror = _Fitter(fixed, moving.mirrored)
    with ThreadPoolExecutor(1) as beside:
        mirrored = beside.submit(lambda: mirror.finish(mirror.search(MIRROR_PEAKS)))
        pose, origin = _best_pose(fitter := _Fitter(fixed, moving), given, search)

    def is_stored(pose: Pose) -> bool:
        return given is not None and _distance_mm(coarse_fixed, given, pose.cbct_to_ct) <= LEVEL_STEP_MM

    mirror_similarity = mirrored.result().similarity
    levels = fitter.levels(pose) if search and pose.similarity < SURE_SIMILARITY else []
    if (
        levels
        and (best := levels[0]).similarity >= SURE_SIMILARITY
        and (is_stored(best) or fitter.is_borne_out(best, pose))
    ):
        # So few bones may decide here that a mirrored scan could fit, so its mirror image gets the same chance.
        mirror_similarity = max(mirror_similarity, mirror.levels(mirrored.result())[0].similarity)
        is_moved = _distance_mm(coarse_fixed, pose.cbct_to_ct, best.cbct_to_ct) > LEVEL_STEP_MM
        pose, origin = best, "search" if is_moved else origin
    is_open = search and not is_stored(pose) and SIMILARITY(pose.similarity).verdict != "fail"
    is_unclear = is_open and fitter.is_unclear(pose, levels)
    transform = sitk.Euler3DTransform()
    transform.SetMatrix(pose.cbct_to_ct[:3, :3].ravel().tolist(), 1e-6)
    transform.SetTranslation(pose.cbct_to_ct[:3, 3].tolist())
    moved_mm = None if given is None else _distance_mm(coarse_fixed, given, pose.cbct_to_ct)
    return RigidFit(transform, pose.similarity, mirror_similarity, pose.overlap, origin, moved_mm, is_unclear)


def _best_pose(fitter: _Fitter, given: np.ndarray | None, search: bool) -> tuple[Pose, Origin]:
    if given is None:
        return fitter.finish(fitter.search(PEAKS)), "search"
    refined = fitter.coarse.refine(given)
    if search and (found := fitter.search(PEAKS)).score > CLEARLY_BETTER * refined.score:
        pose = fitter.finish(found)
        if worst([SIMILARITY(pose.similarity), OVERLAP(pose.overlap)]) != "fail":
            return pose, "search"
    return fitter.finish(refined), "given"


def _distance_mm(cbct: Volume, one: np.ndarray, other: np.ndarray) -> float:
    matter = cbct.intensity >= min(MATTER_INTENSITY, cbct.intensity.max())
    points_mm = np.argwhere(matter) * cbct.step_mm + cbct.origin_mm
    return float(np.linalg.norm(points_mm @ (one - other)[:3, :3].T + (one - other)[:3, 3], axis=1).mean())


def _translation(shift_mm: np.ndarray) -> np.ndarray:
    return np.block([[np.eye(3), shift_mm[:, None]], [np.zeros(3), 1]])
