"""Between SimpleITK (LPS; arrays z, y, x) and MetaTensor (RAS; channel, x, y, z)."""

from collections.abc import Mapping

import numpy as np
import SimpleITK as sitk
import torch
from monai.data import MetaTensor

from cbct2ct.core.geometry import LPS_TO_RAS, ras_affine
from cbct2ct.core.grids import Grid, grid_difference


def to_meta_tensor(image: sitk.Image, voxels: np.ndarray | None = None) -> MetaTensor:
    """A copy of the image; or else the (z, y, x) `voxels` themselves, on its grid."""
    return from_slices(torch.from_numpy(sitk.GetArrayFromImage(image) if voxels is None else voxels), ras_affine(image))


def to_image(tensor: MetaTensor) -> sitk.Image:
    affine = LPS_TO_RAS @ np.asarray(tensor.affine, np.float64)
    spacing_mm = np.linalg.norm(affine[:3, :3], axis=0)
    image = sitk.GetImageFromArray(slices_of(tensor).cpu().numpy())
    image.SetSpacing(spacing_mm.tolist())
    image.SetDirection((affine[:3, :3] / spacing_mm).ravel().tolist())
    image.SetOrigin(affine[:3, 3].tolist())
    return image


def slices_of(tensor: torch.Tensor) -> torch.Tensor:
    """A plain (z, y, x) view of the first channel. It is contiguous for whatever `from_slices` made."""
    return tensor.as_subclass(torch.Tensor)[0].permute(2, 1, 0)


def from_slices(slices: torch.Tensor, affine: np.ndarray | torch.Tensor) -> MetaTensor:
    return MetaTensor(slices.permute(2, 1, 0)[None], affine=torch.as_tensor(affine, dtype=torch.float64).clone())


def on_input_grid(tensor: MetaTensor, data: Mapping, interpolator: int = sitk.sitkNearestNeighbor) -> sitk.Image:
    """`tensor` on the exact grid that the CBCT was loaded with. It goes by position, so no flip can be forgotten."""
    image, grid = to_image(tensor), data["image_grid"]
    if grid_difference(grid, Grid.of(image)):
        return sitk.Resample(image, grid.size, sitk.Transform(), interpolator, *grid[1:])
    return grid.place(image)
