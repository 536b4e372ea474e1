"""How each structure has moved since planning: with the bones, with the soft tissue, or as a target with its own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from cbct2ct.checks.dose import is_trusted_fit
from cbct2ct.core.grids import (
    Grid,
    applied,
    axial_grid,
    corners_mm,
    index_to_mm,
    like,
    matrix_of,
    transform_of,
    voxels_mm,
)
from cbct2ct.core.interpolation import linear_at
from cbct2ct.core.process import timed
from cbct2ct.core.radiotherapy import Structure
from cbct2ct.core.units import AIR_HU
from cbct2ct.dose.regions import coarse_region, share_inside, volume_mm3
from cbct2ct.registration.resampling import resample
from cbct2ct.registration.target import TargetFit, fit_target

_WITH_BONES = ("BOLUS", "FIXATION")
# What each kind can be a margin round, the best first.
_INNER_KINDS = {"PTV": ("CTV", "ITV", "GTV"), "ITV": ("CTV", "GTV")}
_MOST_MARGIN_MM, _MARGIN_SHARE, _INSIDE_SHARE = 20.0, 0.9, 0.8
# Where the deformation misses a target by more than the first, it is drawn after it, over at least the second.
_MISSED_MM, _FADE_MM = 1.5, 15.0
# On a patient who has not changed, the deformation's median is about 0.6 mm, and nearly all of it is under 2 mm.
_STILL_MEDIANS_MM, _NOISE_MM = (0.8, 1.1), (1.5, 3.0)
# The fits of the bones and of a target are good to about this.
_PRECISION_MM, _BEAMS_WIDTH_MM = 0.5, 100.0
_FIELD_MM, _FIELD_MARGIN_MM, _PROBES = 5.0, 30.0, 200
_INVERSION_STEPS, _DAMPING, _INVERTED_MM = 25, 0.7, 0.02


@dataclass(frozen=True, eq=False)
class Target:
    """A target's place today. It shares the `fit` of its `leader`: itself, or the CTV that it lies in or round."""

    structure: Structure
    leader: Structure
    has_ctv: bool  # It is a margin round a CTV or ITV, on which its coverage is judged.
    fit: TargetFit
    trusted: bool  # If not, the shift is the deformation's mean in the leader.
    region: sitk.Image

    @property
    def centre_mm(self) -> np.ndarray:
        """Its centre in the planning CT."""
        return _points_mm(self.region).mean(axis=0)

    def share_in(self, mask: sitk.Image, motion: Motion) -> float:
        """The share of it that lies in one of today's masks."""
        return share_inside(self.region, mask, transform_of(np.linalg.inv(motion.matrix_of(self))))


@dataclass(frozen=True)
class Motion:
    """Transforms from today's points to the same bones (`rigid`) and the same tissue (`to_ct`) in the planning CT."""

    rigid: sitk.Transform
    to_ct: sitk.Transform
    targets: Mapping[int, Target] = field(default_factory=dict)  # By structure number.
    deform_targets: bool = False
    is_still: bool = False  # The patient as a whole has not changed.

    def moves_rigidly(self, structure: Structure) -> bool:
        """Whether a structure keeps its shape."""
        return structure.interpreted_type in _WITH_BONES or (structure.is_target and not self.deform_targets)

    def carrier(self, structure: Structure) -> sitk.Transform:
        """The transform that a structure follows."""
        if not self.moves_rigidly(structure):
            return self.to_ct
        target = self.targets.get(structure.number)
        return transform_of(self.matrix_of(target)) if target else self.rigid

    def matrix_of(self, target: Target) -> np.ndarray:
        """The matrix from today's points to the planning CT's that holds for a target."""
        matrix = matrix_of(self.rigid)
        matrix[:3, 3] -= target.fit.shift_mm
        return matrix

    def settled_on(self, to_plan: sitk.Transform, isocentre_mm: Sequence[float]) -> Motion:
        """For a patient who is still, and as near to the treated position as the fits can tell: exactly there."""
        probes_mm = isocentre_mm + (np.array([*np.ndindex(2, 2, 2)]) - 0.5) * _BEAMS_WIDTH_MM
        off_mm = applied(matrix_of(to_plan) @ np.linalg.inv(matrix_of(self.rigid)), probes_mm) - probes_mm
        if not self.is_still or np.linalg.norm(off_mm, axis=1).mean() > _PRECISION_MM:
            return self
        targets = {
            number: replace(one, fit=one.fit._replace(shift_mm=np.zeros(3)))
            for number, one in self.targets.items()
            if np.linalg.norm(one.fit.shift_mm) <= _PRECISION_MM
        }
        to_ct = sitk.CompositeTransform([to_plan, self.rigid.GetInverse(), self.to_ct])
        return replace(self, rigid=to_plan, to_ct=to_ct, targets={**self.targets, **targets})

    def lost_targets(self, seen: sitk.Image) -> int:
        """How many fits cannot be trusted. A target that lies mostly outside what is `seen` has a check of its own."""
        return len({one.leader for one in self.targets.values() if not one.trusted and one.share_in(seen, self) > 0.5})

    @timed("Inverting the deformation")
    def places_today_mm(self, grid: sitk.Image) -> np.ndarray:
        """Where the tissue of each voxel of a `grid` in the planning CT lies today, as (z, y, x, 3)."""
        places_mm = voxels_mm(grid)
        shifts_mm = np.zeros_like(places_mm)
        if not self.to_ct.IsLinear():
            on_bones = sitk.CompositeTransform([self.to_ct, self.rigid.GetInverse()])
            coarse = Grid.of(_grid_round(corners_mm(grid), _FIELD_MARGIN_MM, _FIELD_MM))
            forth = sitk.TransformToDisplacementField(on_bones, sitk.sitkVectorFloat32, *coarse)
            shifts_mm = sitk.GetArrayFromImage(sitk.Resample(_inverse(forth), grid))
        # A DVH interpolates between voxels, so those just outside a target must move with it too. The smallest wins.
        for target in sorted(self.targets.values(), key=lambda one: -volume_mm3(one.region)):
            if not (self.deform_targets or target.has_ctv):
                near = sitk.Resample(_distances_mm(target.region, 10), grid, sitk.Transform(), sitk.sitkLinear, np.inf)
                shifts_mm[sitk.GetArrayViewFromImage(near) <= max(grid.GetSpacing())] = target.fit.shift_mm
        return applied(np.linalg.inv(matrix_of(self.rigid)).astype(np.float32), places_mm + shifts_mm)


def _inverse(field: sitk.Image) -> sitk.Image:
    """The displacements that undo those of an axial `field` of `_FIELD_MM`, by damped steps."""
    forth = np.ascontiguousarray(np.moveaxis(sitk.GetArrayViewFromImage(field), -1, 0)[::-1] / _FIELD_MM)
    nodes, back = np.indices(forth.shape[1:], np.float32).reshape(3, -1), np.zeros((3, forth[0].size), np.float32)
    open_ = np.arange(forth[0].size)
    for _ in range(_INVERSION_STEPS):
        own = back.take(open_, axis=1)
        places = nodes.take(open_, axis=1) + own
        missed = own + [linear_at(each, places, reach=np.inf) for each in forth]
        back[:, open_] = own - _DAMPING * missed
        open_ = open_[np.abs(missed).max(axis=0) * _FIELD_MM > _INVERTED_MM]
    return like(np.moveaxis(back.reshape(forth.shape)[::-1] * _FIELD_MM, 0, -1), field)


@timed("Finding the targets")
def follow_targets(
    structures: Sequence[Structure],
    ct: sitk.Image,
    motion: Motion,
    *,
    scan: sitk.Image,
    hu: sitk.Image,
    seen: sitk.Image,
) -> Motion:
    """Add each target's own shift to the `motion` of the bones and the tissue. The images are as for `fit_target`."""
    motion = _without_noise(motion, hu, seen)
    regions = {one: coarse_region(one) for one in structures if one.is_target}
    regions = {one: region for one, region in regions.items() if sitk.GetArrayViewFromImage(region).any()}
    followed, fits, to_ct = _leaders(regions), {}, motion.to_ct
    for leader in dict.fromkeys(leader for leader, _ in followed.values()):
        likely_mm = _mean_shift_mm(regions[leader], motion)
        fit = fit_target(regions[leader], ct, scan=scan, hu=hu, seen=seen, rigid=motion.rigid, likely_mm=likely_mm)
        trusted = is_trusted_fit(fit.match, fit.lead)
        fits[leader] = (fit if trusted else fit._replace(shift_mm=likely_mm)), trusted
        if trusted and not to_ct.IsLinear():
            to_ct = _drawn_after(regions[leader], fit.shift_mm, replace(motion, to_ct=to_ct))
    targets = {one.number: Target(one, *own, *fits[own[0]], regions[one]) for one, own in followed.items()}
    return replace(motion, to_ct=to_ct, targets=targets)


def _without_noise(motion: Motion, hu: sitk.Image, seen: sitk.Image) -> Motion:
    """Drop the deformation's small shifts if the patient as a whole has not changed: they are then its own error.

    Beside a beam's edge, half a millimetre would move an organ's mean dose by several percent.
    """
    if motion.to_ct.IsLinear():
        return motion
    grid = _grid_round(corners_mm(seen), 0, _FIELD_MM)
    from_bones = sitk.CompositeTransform([motion.rigid.GetInverse(), motion.to_ct])
    shifts_mm = sitk.GetArrayFromImage(
        sitk.TransformToDisplacementField(from_bones, sitk.sitkVectorFloat64, *Grid.of(grid))
    )
    tissue = (
        sitk.GetArrayFromImage(
            (resample(hu, Grid.of(grid), sitk.Transform(), AIR_HU) > AIR_HU / 2) & sitk.Resample(seen, grid)
        )
        > 0
    )
    lengths_mm = np.linalg.norm(shifts_mm, axis=-1)
    if not tissue.any() or not (stillness := np.interp(np.median(lengths_mm[tissue]), _STILL_MEDIANS_MM, (1, 0))):
        return motion
    shifts_mm *= 1 - stillness * np.interp(lengths_mm, _NOISE_MM, (1, 0))[..., None]
    to_ct = sitk.CompositeTransform([motion.rigid, sitk.DisplacementFieldTransform(like(shifts_mm, grid))])
    return replace(motion, to_ct=to_ct, is_still=stillness == 1)


def _leaders(regions: Mapping[Structure, sitk.Image]) -> dict[Structure, tuple[Structure, bool]]:
    """For each target, the one that it moves with, and whether it is a margin round a CTV. Names would mislead."""
    points_mm = {one: _points_mm(region) for one, region in regions.items()}
    distances_mm = cache(lambda one: _distances_mm(regions[one], _MOST_MARGIN_MM + 5))
    largest_first = sorted(regions, key=lambda one: -volume_mm3(regions[one]))

    def share_near(inner: Structure, outers: Sequence[Structure], mm: float) -> float:
        found_mm = [_values_at(distances_mm(one), points_mm[inner][::7]) for one in outers]
        return float(np.mean(np.min(found_mm, axis=0) <= mm)) if outers else 0.0

    def next_leader(target: Structure) -> tuple[Structure, bool]:
        if target.target_kind == "GTV":
            around = (one for one in largest_first[::-1] if one.target_kind == "CTV")
            return next((one for one in around if share_near(target, [one], 2) >= _INSIDE_SHARE), target), False
        for kind in _INNER_KINDS.get(target.target_kind, ()):
            inner = [one for one in largest_first if one.target_kind == kind]
            inner = [one for one in inner if share_near(one, [target], 2) >= _INSIDE_SHARE]
            if share_near(target, inner, _MOST_MARGIN_MM) >= _MARGIN_SHARE:
                return inner[0], target.target_kind == "PTV" and kind != "GTV"
        return target, False

    found = {one: next_leader(one) for one in regions}
    # The longest chain is from a PTV through an ITV and a GTV to a CTV.
    return {one: (found[found[leader][0]][0], has_ctv) for one, (leader, has_ctv) in found.items()}


def _points_mm(region: sitk.Image) -> np.ndarray:
    return applied(index_to_mm(region), np.argwhere(sitk.GetArrayViewFromImage(region)))


def _values_at(image: sitk.Image, points_mm: np.ndarray) -> np.ndarray:
    indices = applied(np.linalg.inv(index_to_mm(image)), points_mm).T
    return ndimage.map_coordinates(sitk.GetArrayViewFromImage(image), indices, order=1, cval=1e3)


def _grid_round(points_mm: np.ndarray, margin_mm: float, step_mm: float) -> sitk.Image:
    size = np.ceil((np.ptp(points_mm, axis=0) + 2 * margin_mm) / step_mm) + 1
    return axial_grid(points_mm.min(axis=0) - margin_mm, size, np.full(3, step_mm))


def _distances_mm(region: sitk.Image, reach_mm: float) -> sitk.Image:
    """The distance from a region, to within 2 mm, on a grid that reaches so far beyond it."""
    grid = _grid_round(points_mm := _points_mm(region), reach_mm, step_mm := max(2.0, *region.GetSpacing()))
    outside = np.ones(grid.GetSize()[::-1], bool)
    outside[*applied(np.linalg.inv(index_to_mm(grid)), points_mm).round().astype(int).T] = False
    return like(ndimage.distance_transform_edt(outside, step_mm).astype(np.float32), grid)


def _shifts_mm(points_mm: np.ndarray, motion: Motion) -> np.ndarray:
    """How far the tissue that now lies at these points, with the bones aligned, has come."""
    today_mm = applied(np.linalg.inv(matrix_of(motion.rigid)), points_mm)
    return points_mm - [motion.to_ct.TransformPoint(at) for at in today_mm.tolist()]


def _probes_mm(region: sitk.Image) -> np.ndarray:
    return np.random.default_rng(0).permutation(_points_mm(region))[:_PROBES]


def _mean_shift_mm(region: sitk.Image, motion: Motion) -> np.ndarray:
    shift_mm, probes_mm = np.zeros(3), _probes_mm(region)
    for _ in range(4):
        shift_mm = _shifts_mm(probes_mm + shift_mm, motion).mean(axis=0)
    return shift_mm


def _drawn_after(region: sitk.Image, shift_mm: np.ndarray, motion: Motion) -> sitk.Transform:
    """The deformation, mended to follow a target. It hardly sees seeds, and the organs beside them move too."""
    missed_mm = _mean_shift_mm(region, motion) - shift_mm
    if (length_mm := float(np.linalg.norm(missed_mm))) <= _MISSED_MM:
        return motion.to_ct
    fade_mm = max(_FADE_MM, 2.5 * length_mm)  # So that nothing folds.
    distances_mm = _distances_mm(region, fade_mm + 2 * _FIELD_MM)
    shares = np.clip(1 - (sitk.GetArrayViewFromImage(distances_mm) - _FIELD_MM) / fade_mm, 0, 1)
    nudges = like(shares[..., None] * missed_mm, distances_mm)
    nudges.SetOrigin((nudges.GetOrigin() + shift_mm).tolist())
    steps = motion.to_ct, motion.rigid.GetInverse(), sitk.DisplacementFieldTransform(nudges), motion.rigid
    return sitk.CompositeTransform(steps)
