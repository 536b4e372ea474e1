"""The planning CT round a CBCT: on the CBCT's lattice, grown to hold the body. And the way back to the CT's frame."""

from dataclasses import dataclass, field
from itertools import product

import numpy as np
import SimpleITK as sitk

from cbct2ct.checks import limits
from cbct2ct.core.axial import index_ranges
from cbct2ct.core.grids import Grid, ImageView, axial_axis, orientation
from cbct2ct.core.memory import PlanMemory
from cbct2ct.core.units import AIR_HU
from cbct2ct.errors import InputError
from cbct2ct.registration.resampling import Resampler

# A deformation moves the CT's sides and ends about this far at most.
SIDE_MARGIN_MM, END_SHIFT_MM = 15.0, 20.0

Box = tuple[slice, ...]


@dataclass(frozen=True)
class PlacedCT:
    """The CT round a CBCT, which is NaN where it has no data. Its voxels are resampled when they are asked for."""

    resampler: Resampler
    grid: Grid
    cbct_box: Box  # The CBCT's own part of them.
    whole_slices: range  # The axial slices that neither end of the CT cuts.

    def part(self, values: np.ndarray, box: Box) -> ImageView:
        """The `values` of a box, as an image in its place."""
        corner_mm = self.grid.origin_mm + self.grid.steps_mm @ [part.start or 0 for part in box[::-1]]
        return ImageView(values, self.grid._replace(size=values.shape[::-1], origin_mm=corner_mm.tolist()))

    def on_cbct(self) -> ImageView:
        """The part that lies on the CBCT's grid."""
        return self.part(self.resampler.voxels(np.nan, self.cbct_box), self.cbct_box)


def place_ct(
    ct: sitk.Image, cbct: sitk.Image, *, cbct_to_ct: sitk.Transform, rigid: sitk.Transform, extend_mm: float | None
) -> PlacedCT:
    """Put `ct`, from `patient_alone`, on the lattice of `cbct`. `extend_mm` limits the length added at each end."""
    extent = index_ranges(sitk.GetArrayViewFromImage(ct) > AIR_HU)[::-1]
    to_cbct, size, spacing_mm = rigid.GetInverse(), np.array(cbct.GetSize()), np.array(cbct.GetSpacing())
    in_ct_mm = (ct.TransformIndexToPhysicalPoint(list(map(int, at))) for at in product(*extent))
    corners_mm = map(to_cbct.TransformPoint, in_ct_mm)
    corners = np.sort([cbct.TransformPhysicalPointToContinuousIndex(corner) for corner in corners_mm], axis=0)
    first, last = corners[0] - SIDE_MARGIN_MM / spacing_mm, corners[-1] + SIDE_MARGIN_MM / spacing_mm
    # Lengthways only as far as whole slices reach, since the CT's ends lie at a slant.
    axis = 2 - axial_axis(cbct)
    reach = np.inf if extend_mm is None else extend_mm / spacing_mm[axis]
    first[axis], last[axis] = max(corners[3, axis], -reach), min(corners[4, axis], size[axis] - 1 + reach)
    first = np.minimum(np.ceil(first - 1e-3), 0).astype(int)
    last = np.maximum(np.floor(last + 1e-3), size - 1).astype(int)
    if (last - first + 1).prod() > limits.MAX_VOXELS:
        raise InputError(
            f"With the planning CT round it, the synthetic CT would have more than {limits.MAX_VOXELS:,} voxels. "
            "Shorten it, as with `--extend_mm 100`."
        )
    origin_mm = cbct.TransformContinuousIndexToPhysicalPoint(first.tolist())
    grid = Grid.of(cbct)._replace(size=tuple((last - first + 1).tolist()), origin_mm=origin_mm)
    cbct_box = tuple(slice(int(-a), int(n - a)) for a, n in zip(first[::-1], size[::-1], strict=True))
    ends = corners[3:5, axis] - first[axis] + np.array([1, -1]) * END_SHIFT_MM / spacing_mm[axis]
    return PlacedCT(
        Resampler.of(ct, grid, cbct_to_ct),
        grid,
        cbct_box,
        range(*np.sort(np.clip(ends, 0, grid.size[axis])).astype(int)),
    )


@dataclass(frozen=True)
class Planning:
    """A planning CT that fits the CBCT. `ct` is in its own frame, without its couch."""

    ct: sitk.Image
    rigid: sitk.Transform
    cbct_to_ct: sitk.Transform
    placed: PlacedCT
    memory: PlanMemory = field(default_factory=PlanMemory)


def in_ct_frame(image: sitk.Image, rigid: sitk.Transform, *, interpolator: int, fill: float) -> sitk.Image:
    """`image` moved by `rigid` into the planning CT's frame, on a purely axial grid with the same voxels."""
    size, spacing_mm = np.array(image.GetSize()), np.array(image.GetSpacing())
    letters = orientation(image)
    axes = np.reshape(sitk.DICOMOrientImageFilter.GetDirectionCosinesFromOrientation(letters), (3, 3))
    corners = product(*((0, int(count) - 1) for count in size))
    corners_mm = np.array([rigid.TransformPoint(image.TransformIndexToPhysicalPoint(at)) for at in corners])
    along_mm = np.sort(corners_mm @ axes, axis=0)
    low_mm, high_mm, axis = along_mm[0].copy(), along_mm[-1].copy(), 2 - axial_axis(image)
    low_mm[axis], high_mm[axis] = sorted(along_mm[3:5, axis])
    grid = (axes @ low_mm).tolist(), spacing_mm.tolist(), axes.ravel().tolist()
    counts = (np.round((high_mm - low_mm) / spacing_mm) + 1).astype(int).tolist()
    return sitk.Resample(image, counts, rigid.GetInverse(), interpolator, *grid, fill)
