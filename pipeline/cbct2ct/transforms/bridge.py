"""Between SimpleITK (LPS; arrays z, y, x) and MetaTensor (RAS; channel, x, y, z)."""

from collections.abc import Mapping

import numpy as np
import SimpleITK as sitk
import torch
from monai.data import MetaTensor

from cbct2ct.core.geometry import LPS_TO_RAS, ras_affine
from cbct2ct.core.grids import Grid, grid_difference, whole_numbers


def to_meta_tensor(image: sitk.Image) -> MetaTensor:
    """A copy of the image."""
    return from_slices(sitk.GetArrayFromImage(image), ras_affine(Grid.of(image)))


def to_image(tensor: MetaTensor, *, rounded: bool = False) -> sitk.Image:
    """A copy of the tensor's first channel, in `whole_numbers` if it is to be `rounded`."""
    affine, voxels = LPS_TO_RAS @ np.asarray(tensor.affine, np.float64), slices_of(tensor).cpu().numpy()
    spacing_mm = np.linalg.norm(affine[:3, :3], axis=0)
    geometry = (tuple(each.ravel().tolist()) for each in (affine[:3, 3], spacing_mm, affine[:3, :3] / spacing_mm))
    return Grid(voxels.shape[::-1], *geometry).image(whole_numbers(voxels) if rounded else voxels)


def slices_of(tensor: torch.Tensor) -> torch.Tensor:
    """A plain (z, y, x) view of the first channel. It is contiguous for whatever `from_slices` made."""
    return tensor.as_subclass(torch.Tensor)[0].permute(2, 1, 0)


def from_slices(slices: np.ndarray | torch.Tensor, affine: np.ndarray | torch.Tensor) -> MetaTensor:
    """The (z, y, x) voxels themselves, as one channel."""
    return MetaTensor(
        torch.as_tensor(slices).permute(2, 1, 0)[None], torch.as_tensor(affine, dtype=torch.float64).clone()
    )


def on_input_grid(tensor: MetaTensor, data: Mapping, interpolator: int = sitk.sitkNearestNeighbor) -> sitk.Image:
    """`tensor` on the exact grid that the CBCT was loaded with. It goes by position, so no flip can be forgotten."""
    image, grid = to_image(tensor), data["image_grid"]
    if grid_difference(grid, Grid.of(image)):
        return sitk.Resample(image, grid.size, sitk.Transform(), interpolator, *grid[1:])
    return grid.place(image)
