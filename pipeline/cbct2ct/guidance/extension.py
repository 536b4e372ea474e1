"""The planning CT round a CBCT: on the CBCT's lattice, grown to hold the body."""

from dataclasses import dataclass
from itertools import pairwise, product

import numpy as np
import SimpleITK as sitk
import torch
from torch.nn import functional

from cbct2ct.errors import InputError
from cbct2ct.guidance.sources import FROM_CBCT, FROM_CT
from cbct2ct.guidance.surroundings import with_surroundings
from cbct2ct.images import like
from cbct2ct.masks.air_level import air_offset_hu, measure_levels
from cbct2ct.masks.axial import AxialStack, index_ranges
from cbct2ct.masks.body import body_mask
from cbct2ct.masks.field_of_view import field_of_view
from cbct2ct.masks.morphology import dilate, erode
from cbct2ct.masks.tissue import end_slice_gains
from cbct2ct.metrics.grids import axial_axis
from cbct2ct.registration.separable import Neighbourhoods
from cbct2ct.units import AIR_HU

# A deformation moves the CT's sides and ends about this far at most.
SIDE_MARGIN_MM, END_SHIFT_MM = 15.0, 20.0
# The outermost ring of a CBCT is too distorted to mend.
RIM_MM = 3.0
# That ring is much wider where at least CUT_OFF_MM of tissue lies outside the field.
CUT_OFF_MM, CUT_RIM_MM, TISSUE_ABOVE_HU = 8.0, 16.0, -400.0
RING_RUNS_ON_MM = 70.0
SEAM_MM, LARGEST_SEAM_STEP_HU, SOFT_HU = (20.0, 7.0), 120.0, 200.0

_PROBE_MM, _SEAM_SAMPLE_MM = 6.0, 3.0

Box = tuple[slice, ...]


def without_couch(ct: sitk.Image) -> sitk.Image:
    """The CT in float32, with air round the patient and NaN in its blank slices."""
    field = field_of_view(ct)
    ct = sitk.Cast(ct, sitk.sitkFloat32)
    if offset_hu := air_offset_hu(ct, field):
        ct = ct + offset_hu
    kept = sitk.GetArrayFromImage(with_surroundings(ct, body_mask(ct, field)) & field)
    values, axis = (
        np.where(kept, np.maximum(sitk.GetArrayViewFromImage(ct), AIR_HU), np.float32(AIR_HU)),
        axial_axis(ct),
    )
    np.moveaxis(values, axis, 0)[~np.moveaxis(sitk.GetArrayViewFromImage(field), axis, 0).any(axis=(1, 2))] = np.nan
    return like(values, ct)


@dataclass(frozen=True)
class PlacedCT:
    """`image` is NaN where the CT has no data. `cbct_box` is the CBCT's own part of its (z, y, x) array."""

    image: sitk.Image
    cbct_box: Box
    whole_slices: range
    """The axial slices that neither end of the CT cuts."""

    def on_cbct(self) -> sitk.Image:
        return self.image[self.cbct_box[::-1]]


def place_ct(
    ct: sitk.Image,
    cbct: sitk.Image,
    *,
    cbct_to_ct: sitk.Transform,
    rigid: sitk.Transform,
    extend_mm: float | None,
    most_voxels: int,
) -> PlacedCT:
    """`ct`, from `without_couch`, on the lattice of `cbct`. `extend_mm` limits the length added at each end."""
    extent = index_ranges(sitk.GetArrayViewFromImage(ct) > AIR_HU)[::-1]
    to_cbct, size, spacing_mm = rigid.GetInverse(), np.array(cbct.GetSize()), np.array(cbct.GetSpacing())
    corners_mm = (
        to_cbct.TransformPoint(ct.TransformIndexToPhysicalPoint(list(map(int, at)))) for at in product(*extent)
    )
    corners = np.sort([cbct.TransformPhysicalPointToContinuousIndex(corner) for corner in corners_mm], axis=0)
    first, last = corners[0] - SIDE_MARGIN_MM / spacing_mm, corners[-1] + SIDE_MARGIN_MM / spacing_mm
    # Lengthways only as far as whole slices reach, since the CT's ends lie at a slant.
    axis = 2 - axial_axis(cbct)
    reach = np.inf if extend_mm is None else extend_mm / spacing_mm[axis]
    first[axis], last[axis] = max(corners[3, axis], -reach), min(corners[4, axis], size[axis] - 1 + reach)
    first, last = (
        np.minimum(np.ceil(first - 1e-3), 0).astype(int),
        np.maximum(np.floor(last + 1e-3), size - 1).astype(int),
    )
    if (last - first + 1).prod() > most_voxels:
        raise InputError(
            f"With the planning CT round it, the synthetic CT would have more than {most_voxels:,} voxels. "
            "Shorten it, as with `--extend_mm 100`."
        )
    origin_mm = cbct.TransformContinuousIndexToPhysicalPoint(first.tolist())
    grid = origin_mm, cbct.GetSpacing(), cbct.GetDirection()
    image = sitk.Resample(ct, (last - first + 1).tolist(), rigid, sitk.sitkLinear, *grid, np.nan)
    if box := _deformed_box(image, cbct_to_ct, rigid):  # Deforming takes several times as long, so air is spared it.
        image[box] = sitk.Resample(ct, image[box], cbct_to_ct, sitk.sitkLinear, np.nan)
    cbct_box = tuple(slice(int(-a), int(n - a)) for a, n in zip(first[::-1], size[::-1], strict=True))
    ends = corners[3:5, axis] - first[axis] + np.array([1, -1]) * END_SHIFT_MM / spacing_mm[axis]
    return PlacedCT(image, cbct_box, range(*np.sort(np.clip(ends, 0, image.GetSize()[axis])).astype(int)))


def _deformed_box(image: sitk.Image, cbct_to_ct: sitk.Transform, rigid: sitk.Transform) -> Box | None:
    """The part of the rigidly placed `image`, in (x, y, z), that the deformation changes."""
    size, spacing_mm = np.array(image.GetSize()), np.array(image.GetSpacing())
    steps = np.clip(_PROBE_MM // spacing_mm, 1, size).astype(int)
    probes = image[tuple(slice(None, None, int(step)) for step in steps)]
    grid = probes.GetSize(), probes.GetOrigin(), probes.GetSpacing(), probes.GetDirection()
    bent, straight = (
        sitk.GetArrayFromImage(sitk.TransformToDisplacementField(one, sitk.sitkVectorFloat64, *grid))
        for one in (cbct_to_ct, rigid)
    )
    shifts_mm = np.linalg.norm(bent - straight, axis=-1)
    if not (moves := (shifts_mm > 0.01) & (sitk.GetArrayViewFromImage(probes) > AIR_HU)).any():
        return None
    margins = np.ceil((shifts_mm.max() + 2 * _PROBE_MM) / spacing_mm)
    ranges = zip(index_ranges(moves)[::-1], steps, margins, strict=True)
    return tuple(slice(int(max(a * step - margin, 0)), int(b * step + margin + 1)) for (a, b), step, margin in ranges)


def extend(sct: sitk.Image, cbct: sitk.Image, field: sitk.Image, placed: PlacedCT) -> tuple[sitk.Image, sitk.Image]:
    """`sct` inside its `field` of view and the planning CT round it, and the mask of where each voxel came from."""
    values, today, box = sitk.GetArrayFromImage(placed.image), sitk.GetArrayViewFromImage(sct), placed.cbct_box
    _complete_slices(np.moveaxis(values, axial_axis(placed.image), 0), placed.whole_slices)
    rimless, sound = _usable_fields(cbct, field, like((values > TISSUE_ABOVE_HU).view(np.uint8), placed.image), box)
    seen = np.where(np.isnan(values[box]), sitk.GetArrayViewFromImage(rimless), sitk.GetArrayViewFromImage(sound)) > 0
    np.fmax(values, AIR_HU, out=values)
    source = (values > AIR_HU).view(np.uint8) * np.uint8(FROM_CT)
    _level_seam(values, box, np.where(seen & _is_soft(today), today, np.nan), placed.image.GetSpacing()[::-1])
    np.copyto(values[box], today, where=seen)
    source[box][seen] = FROM_CBCT
    return like(values, placed.image), like(source, placed.image)


def _complete_slices(slices: np.ndarray, whole: range) -> None:
    """The CT ends at a slant. A slice that it reaches in part takes the rest from its neighbour, and has no hole."""
    for outwards in (slices[max(whole.stop - 1, 0) :], slices[whole.start :: -1]):
        for before, here in pairwise(outwards):
            if not (here > AIR_HU).any():
                break
            np.copyto(here, before, where=np.isnan(here))


def _usable_fields(cbct: sitk.Image, field: sitk.Image, tissue: sitk.Image, box: Box) -> tuple[sitk.Image, sitk.Image]:
    """The field without its outermost ring, and the part of that which is better than the planning CT's `tissue`."""
    stack, near = AxialStack.of(field), AxialStack.of(tissue)
    inside, spacing_mm = stack.values > 0, stack.spacing_mm
    # The scan's matrix may end where its field does, so the tissue beyond is looked for on the grown grid.
    grown = np.zeros(tissue.GetSize()[::-1], np.uint8)
    grown[box] = sitk.GetArrayViewFromImage(field)
    wide = near.read(like(grown, tissue)) > 0
    filled = wide.any(axis=(1, 2))
    beyond = (near.values[filled] > 0) & ~dilate(wide[filled], CUT_OFF_MM, spacing_mm)
    wide[filled] = erode(wide[filled], RIM_MM, spacing_mm, border=False)
    rimless = near.to_mask(wide)[box[::-1]]
    distorted = dilate(beyond, CUT_OFF_MM + CUT_RIM_MM, spacing_mm)
    # Under the planning CT's skin, the ring runs on for a way round the field.
    deep = erode(near.values[filled] > 0, RIM_MM, spacing_mm) & ~erode(wide[filled], CUT_RIM_MM - RIM_MM, spacing_mm)
    wide[filled] &= ~(distorted | deep & dilate(beyond, RING_RUNS_ON_MM, spacing_mm))
    sound = stack.read(near.to_mask(wide)[box[::-1]]) > 0
    values, sparse = stack.read(cbct), np.s_[:, ::4, ::4]
    levels = measure_levels(values, inside, spacing_mm).widened()
    # Resampling blends end slices with the fill.
    sound[end_slice_gains((values[sparse] - levels.air) / levels.contrast, inside[sparse]).ravel() < 1] = False
    return rimless, stack.to_mask(sound)


def _is_soft(hu: np.ndarray) -> np.ndarray:
    return np.abs(hu) < SOFT_HU


def _level_seam(planned: np.ndarray, box: Box, today: np.ndarray, spacing_mm: tuple[float, ...]) -> None:
    """Carry today's soft-tissue level a little way into the planning CT, so that today's anatomy is not blended."""
    margins = [round(2 * max(SEAM_MM) / mm) for mm in spacing_mm]
    wider = tuple(
        slice(max(part.start - margin, 0), part.stop + margin) for part, margin in zip(box, margins, strict=True)
    )
    inner = tuple(
        slice(part.start - outer.start, part.stop - outer.start) for part, outer in zip(box, wider, strict=True)
    )
    near, soft = planned[wider], _is_soft(planned[wider])
    steps_hu = np.full(near.shape, np.nan, np.float32)
    np.subtract(today, near[inner], out=steps_hu[inner], where=soft[inner])
    strides = [max(int(_SEAM_SAMPLE_MM / mm), 1) for mm in spacing_mm]
    step = torch.tensor(steps_hu[tuple(slice(None, None, stride) for stride in strides)])
    axes_mm = [torch.arange(n) * mm * stride for n, mm, stride in zip(step.shape, spacing_mm, strides, strict=True)]
    known, level = step.isfinite().float(), torch.zeros(step.shape)
    step.nan_to_num_().clamp_(-LARGEST_SEAM_STEP_HU, LARGEST_SEAM_STEP_HU)
    for step_mm in SEAM_MM:  # The wide round fades slowly, and the narrow one closes what it leaves.
        around = Neighbourhoods(axes_mm, step_mm)
        level += around.spread(around.means((step - level).mul_(known)) / around.means(known).clamp(min=0.05))
    np.add(near, functional.interpolate(level[None, None], near.shape)[0, 0].numpy(), out=near, where=soft)


def in_ct_frame(image: sitk.Image, rigid: sitk.Transform, *, interpolator: int, fill: float) -> sitk.Image:
    """`image` moved by `rigid` into the planning CT's frame, on a purely axial grid with the same voxels."""
    size, spacing_mm = np.array(image.GetSize()), np.array(image.GetSpacing())
    letters = sitk.DICOMOrientImageFilter.GetOrientationFromDirectionCosines(image.GetDirection())
    axes = np.reshape(sitk.DICOMOrientImageFilter.GetDirectionCosinesFromOrientation(letters), (3, 3))
    corners = product(*((0, int(count) - 1) for count in size))
    along_mm = np.sort(
        np.array([rigid.TransformPoint(image.TransformIndexToPhysicalPoint(at)) for at in corners]) @ axes, axis=0
    )
    low_mm, high_mm, axis = along_mm[0].copy(), along_mm[-1].copy(), 2 - axial_axis(image)
    low_mm[axis], high_mm[axis] = sorted(along_mm[3:5, axis])
    grid = (axes @ low_mm).tolist(), spacing_mm.tolist(), axes.ravel().tolist()
    counts = (np.round((high_mm - low_mm) / spacing_mm) + 1).astype(int).tolist()
    return sitk.Resample(image, counts, rigid.GetInverse(), interpolator, *grid, fill)
