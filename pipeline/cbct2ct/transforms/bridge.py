"""Between SimpleITK (LPS; arrays z, y, x) and MetaTensor (RAS; channel, x, y, z). Only this module knows both."""

import numpy as np
import SimpleITK as sitk
import torch
from monai.data import MetaTensor

from cbct2ct.images import steps_mm

_LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])  # Its own inverse.


def to_meta_tensor(image: sitk.Image) -> MetaTensor:
    affine = np.eye(4)
    affine[:3, :3] = steps_mm(image)
    affine[:3, 3] = image.GetOrigin()
    return from_slices(torch.from_numpy(sitk.GetArrayFromImage(image)), _LPS_TO_RAS @ affine)


def to_image(tensor: MetaTensor) -> sitk.Image:
    affine = _LPS_TO_RAS @ np.asarray(tensor.affine, np.float64)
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
