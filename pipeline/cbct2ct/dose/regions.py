"""A structure as a mask on a lattice of its own, which is finer than any voxel of the dose."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import SimpleITK as sitk

from cbct2ct.core.axial import cropped_to
from cbct2ct.core.goals import Criteria
from cbct2ct.core.grids import Grid, applied, axial_grid, matrix_of
from cbct2ct.core.memory import recalled
from cbct2ct.core.radiotherapy import PLANE_TOLERANCE_MM, Structure
from cbct2ct.masks.contours import END_CORRECTION, rasterise

# Small structures get about this many samples, and none gets more than the second number.
USUAL_SAMPLES, MOST_SAMPLES = 1e6, 4e7
_NOT_JUDGED = ("EXTERNAL", "SUPPORT", "BOLUS", "FIXATION")
_INVERSION_STEPS, _INVERSION_POINTS, _INVERSION_MARGIN_MM = 12, 300, 6.0


def _step_mm(sides_mm: np.ndarray, coarsest_mm: float, samples: float) -> float:
    box_mm3 = float(np.maximum(sides_mm, 0.5).prod())
    return max(min((box_mm3 / samples) ** (1 / 3), coarsest_mm), (box_mm3 / MOST_SAMPLES) ** (1 / 3))


def contour_region(
    contours_mm: Sequence[np.ndarray],
    *,
    slice_mm: float,
    coarsest_mm: float,
    samples: float = USUAL_SAMPLES,
    to_move: bool = False,
) -> sitk.Image:
    """Draw contours finely. Each stands for a slab, half a slice to either side; `slice_mm` is the whole set's.

    The samples of a region that is `to_move` are counted over the wider box that `source_box_mm` will give it.
    """
    points_mm = np.concatenate(contours_mm)
    low_mm, high_mm = points_mm.min(axis=0), points_mm.max(axis=0)
    slice_mm = min(slice_spacing_mm([contours_mm]) or slice_mm, slice_mm)
    low_mm[2], high_mm[2] = low_mm[2] - slice_mm / 2, high_mm[2] + slice_mm / 2
    if np.ptp(contours_mm[0][:, 2]) > 2 * PLANE_TOLERANCE_MM:  # Tilted slices reach out sideways too.
        low_mm[:2], high_mm[:2] = low_mm[:2] - slice_mm, high_mm[:2] + slice_mm
    step_mm = _step_mm(high_mm - low_mm + 2 * _INVERSION_MARGIN_MM * to_move, coarsest_mm, samples)
    layers = np.ceil(slice_mm / step_mm)
    if layers >= 5:  # So that slabs end between two.
        layers = np.ceil(layers * END_CORRECTION) / END_CORRECTION
    # Planes that lie closer than a step leave fewer samples for each.
    step_mm = max(step_mm, np.sqrt((high_mm - low_mm).prod() * layers / slice_mm / (2 * MOST_SAMPLES)))
    spacing_mm = np.array([step_mm, step_mm, slice_mm / layers])
    size = np.maximum(np.ceil((high_mm - low_mm) / spacing_mm - 1e-3), 1)
    spacing_mm[:2] = np.maximum((high_mm - low_mm)[:2], step_mm) / size[:2]  # So that a box's sides are met exactly.
    return rasterise(contours_mm, axial_grid(low_mm + spacing_mm / 2, size, spacing_mm), slice_mm=slice_mm)


def region_to_move(structure: Structure, known: dict[Any, Any], **sizes: float) -> sitk.Image:
    """A structure's `contour_region`, which is drawn once, and then kept in `known` at a bit a sample."""

    def packed() -> tuple[np.ndarray, Grid]:
        region = contour_region(structure.contours_mm, **sizes, to_move=True)
        return np.packbits(np.asarray(region), axis=-1), Grid.of(region)

    bits, grid = recalled(known, ("region", structure.number, structure.name, *sizes.items()), packed)
    return grid.image(np.unpackbits(bits, axis=-1, count=grid.size[0]))


def coarse_region(structure: Structure) -> sitk.Image:
    """A structure, drawn just finely enough for its place, its size and what lies in it."""
    return contour_region(structure.contours_mm, slice_mm=3, coarsest_mm=5, samples=1e5)


def volume_mm3(region: sitk.Image) -> float:
    """A region's volume."""
    return float(np.count_nonzero(sitk.GetArrayViewFromImage(region)) * np.prod(region.GetSpacing()))


def judged_regions(
    structures: Sequence[Structure], dose: sitk.Image, criteria: Criteria, known: dict[Any, Any]
) -> Iterator[tuple[Structure, sitk.Image]]:
    """The targets, the organs and whatever else has a goal, each drawn for its DVH in its turn."""
    slice_mm = slice_spacing_mm([one.contours_mm for one in structures]) or dose.GetSpacing()[2]
    with_goals, coarsest_mm = criteria.with_goals(structures), min(dose.GetSpacing()) / 2
    for one in sorted(structures, key=lambda one: not one.is_target):
        if one.interpreted_type not in _NOT_JUDGED or one in with_goals:
            sizes = {"slice_mm": one.slab_mm or slice_mm, "coarsest_mm": coarsest_mm}
            yield one, region_to_move(one, known, **sizes)


def slice_spacing_mm(structures: Sequence[Sequence[np.ndarray]]) -> float | None:
    """The usual gap between neighbouring contour planes; None if each structure has one plane."""
    gaps_mm = np.concatenate([[], *(np.diff(sorted(one[:, 2].mean() for one in own)) for own in structures)])
    gaps_mm = gaps_mm[gaps_mm > PLANE_TOLERANCE_MM]
    return float(np.quantile(gaps_mm, 0.5, method="lower")) if gaps_mm.size else None


def mask_region(mask: sitk.Image, *, coarsest_mm: float) -> sitk.Image:
    """Divide the voxels of a mask that is not empty into finer ones."""
    box = cropped_to(mask, sitk.GetArrayViewFromImage(mask))
    spacing_mm = np.array(box.GetSpacing())
    step_mm = _step_mm(spacing_mm * box.GetSize(), coarsest_mm, USUAL_SAMPLES / 2)
    return sitk.Expand(box, np.ceil(spacing_mm / step_mm).astype(int).tolist(), sitk.sitkNearestNeighbor)


def source_box_mm(
    contours_mm: Sequence[np.ndarray], transform: sitk.Transform, rigid: sitk.Transform
) -> tuple[np.ndarray, np.ndarray]:
    """A box round the points that `transform` takes into the contours. `rigid` is its rigid part."""
    points_mm = np.concatenate(contours_mm)
    extremes = [*points_mm.argmin(axis=0), *points_mm.argmax(axis=0)]
    goals_mm = points_mm[[*extremes, *range(0, len(points_mm), len(points_mm) // _INVERSION_POINTS + 1)]]
    back = np.linalg.inv(matrix_of(rigid))
    found_mm = applied(back, goals_mm)
    for _ in range(0 if transform.IsLinear() else _INVERSION_STEPS):
        missed_mm = goals_mm - [transform.TransformPoint(at) for at in found_mm.tolist()]
        found_mm += 0.6 * missed_mm @ back[:3, :3].T
        if np.abs(missed_mm).max() < _INVERSION_MARGIN_MM / 10:
            break
    return found_mm.min(axis=0) - _INVERSION_MARGIN_MM, found_mm.max(axis=0) + _INVERSION_MARGIN_MM


def share_inside(region: sitk.Image, mask: sitk.Image, to_mask: sitk.Transform) -> float:
    """The share of `region` that lies in `mask`."""
    inside = sitk.Resample(mask, region, to_mask, sitk.sitkNearestNeighbor)
    chosen = sitk.GetArrayViewFromImage(region).view(bool)
    return float((sitk.GetArrayViewFromImage(inside)[chosen] > 0).mean()) if chosen.any() else 0.0
