"""What a chain passes on, its way to and from SimpleITK, and the base of every transform of ours."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

import numpy as np
import SimpleITK as sitk
import torch
from monai.data import MetaTensor
from monai.transforms import MapTransform

from cbct2ct.cases.case import Case
from cbct2ct.core.findings import Check
from cbct2ct.core.grids import (
    LPS_TO_RAS,
    AnyImage,
    Grid,
    ImageView,
    as_itk,
    grid_difference,
    pasted_into,
    ras_affine,
    whole_numbers,
)
from cbct2ct.core.process import timed
from cbct2ct.core.radiotherapy import Structure, Treatment
from cbct2ct.dose.motion import Motion
from cbct2ct.io.dicom.structures import StructureSet
from cbct2ct.io.images import Scan
from cbct2ct.planning_ct.cache import StartedCT
from cbct2ct.planning_ct.placement import Planning

Data = dict[Any, Any]


class CaseData(TypedDict, total=False):
    """Each key, its type and, beside it, its maker. A tensor is (channel, x, y, z), with its place in its affine.

    After `PlacePredictiond`, a converter drops the tensors that are on the network's grid.
    """

    case: Case  # case_items
    checks: list[Check]  # case_items; any transform adds to it
    facts: dict[str, Any]  # Any transform: the fields of the case's record
    image: MetaTensor  # case_items as a Scan, then LoadScand: the CBCT
    label: MetaTensor  # The same, or UseCTAsLabeld: the CT to learn from
    mask: Scan  # case_items: the case's own body mask
    image_grid: Grid  # LoadScand, which gives each of its keys one: the grid that it was read on
    label_grid: Grid
    fov_mask: MetaTensor  # FieldOfViewd
    body: MetaTensor  # BodyMaskd; SurroundBodyd and KeepDarkRimd widen it
    outline: MetaTensor  # SurroundBodyd: the bare body
    covered: MetaTensor  # RegisterCTd, UseCTAsLabeld: where both scans have data
    valid: MetaTensor  # The same, less what MaskDifferencesd finds; AddPlanningCTd
    structures: StructureSet  # LoadTreatmentd
    treatment: Treatment  # LoadTreatmentd
    started_ct: StartedCT  # StartPlanningCTd
    planning: Planning  # PlacePlanningCTd
    planning_ct: MetaTensor  # AddPlanningCTd: the guide, on the CBCT's grid
    full_image: MetaTensor  # AliasItemsd, which keeps each of its keys as it was before resampling
    pred: MetaTensor  # The network; then the synthetic CT in HU, which ExtendWithCTd rounds
    expected_error: MetaTensor  # ApplyCorrectiond or PlacePredictiond, if the network gives it: whole HU, up to 255
    spread: MetaTensor  # Those two: an ensemble's standard deviation
    cbct: MetaTensor  # Those two: `full_image`, on the grid that it was read on
    pred_in_fov: MetaTensor  # ExtendWithCTd: `pred` before it was filled in, in whole HU, until CheckResultd
    source: MetaTensor  # ExtendWithCTd: where each voxel came from
    no_data: MetaTensor  # ExtendWithCTd, if the body is cut off where no CT reaches. It stays in the CBCT's frame
    doubt: MetaTensor  # CheckResultd: on the grid of `pred`, why each voxel may be wrong
    cbct_frame_pred: MetaTensor  # ChooseFramed, which keeps each of its keys as it was in the CBCT's frame
    motion: Motion  # CarryContoursd
    contours: list[Structure]  # CarryContoursd
    dose_estimate: MetaTensor  # EstimateDosed
    day: Any  # EstimateDosed: a DayAssessment, whose module loads numba


def case_items(*, cases: Sequence[Case], labelled: bool) -> list[Data]:
    """The dictionaries that a chain starts from. If they are `labelled`, each case's CT is its `label`."""
    scans = [{"image": case.cbct, "mask": case.mask, "label": labelled and case.ct} for case in cases]
    return [
        {"case": case, "checks": case.checks_to_store()} | {key: scan for key, scan in own.items() if scan}
        for case, own in zip(cases, scans, strict=True)
    ]


class CaseTransform(MapTransform):
    """A dictionary transform that says only what it changes for each of its `keys`, and never changes its input."""

    last_to_need: tuple[str, ...] = ()  # Volumes that a converter may let go after it.

    def __call__(self, data: Mapping) -> Data:
        data = dict(data)
        with timed(type(self).__name__):
            for key in self.key_iterator(data):
                changes = self._changes(data, key)
                checks = dict.fromkeys([*data.get("checks", ()), *changes.get("checks", ())])
                data |= changes | {"checks": list(checks), "facts": data.get("facts", {}) | changes.get("facts", {})}
        return data

    def _changes(self, data: Mapping, key: Any) -> Data:
        """The items to add or replace. Any `checks` and `facts` among them join the earlier ones."""
        raise NotImplementedError


def to_meta_tensor(image: AnyImage) -> MetaTensor:
    """Copy an image (LPS; its array is z, y, x) into a tensor (RAS; channel, x, y, z)."""
    return from_slices(np.array(image), ras_affine(Grid.of(image)))


def to_image(tensor: MetaTensor, *, rounded: bool = False) -> sitk.Image:
    """A copy of the tensor's first channel, in `whole_numbers` if it is to be `rounded`."""
    view = view_of(tensor)
    return view.grid.image(whole_numbers(view.voxels) if rounded else view.voxels)


def view_of(tensor: MetaTensor) -> ImageView:
    """The tensor's first channel, to be read as an image."""
    affine, voxels = LPS_TO_RAS @ np.asarray(tensor.affine, np.float64), slices_of(tensor).cpu().numpy()
    spacing_mm = np.linalg.norm(affine[:3, :3], axis=0)
    geometry = (tuple(each.ravel().tolist()) for each in (affine[:3, 3], spacing_mm, affine[:3, :3] / spacing_mm))
    return ImageView(voxels, Grid(voxels.shape[::-1], *geometry))


def slices_of(tensor: torch.Tensor) -> torch.Tensor:
    """A plain (z, y, x) view of the first channel. It is contiguous for whatever `from_slices` made."""
    return tensor.as_subclass(torch.Tensor)[0].permute(2, 1, 0)


def from_slices(slices: np.ndarray | torch.Tensor, affine: np.ndarray | torch.Tensor) -> MetaTensor:
    """The (z, y, x) voxels themselves, as one channel."""
    channel = torch.as_tensor(slices).permute(2, 1, 0)[None]
    return MetaTensor(channel, torch.as_tensor(affine, dtype=torch.float64).clone())


def on_input_grid(tensor: MetaTensor, data: Mapping, interpolator: int = sitk.sitkNearestNeighbor) -> AnyImage:
    """`tensor` on the exact grid that the CBCT was loaded with. It goes by position, so no flip can be forgotten."""
    view, grid = view_of(tensor), data["image_grid"]
    if not grid_difference(grid, view.grid):
        return ImageView(view.voxels, grid)
    return pasted_into(grid, view) or sitk.Resample(as_itk(view), grid.size, sitk.Transform(), interpolator, *grid[1:])
