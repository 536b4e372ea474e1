"""Trilinear sampling of tensors, on any device."""

import numpy as np
import torch
from torch.nn import functional

from cbct2ct.core.interpolation import linear_at


def sample(volume: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    """A (z, y, x) volume at the indices `places` (3, ...). Beyond it, its nearest face counts."""
    if volume.device.type == "cpu":
        return torch.from_numpy(linear_at(volume.numpy(), places.numpy(), reach=np.inf))
    return sample_in_torch(volume, places)


def sample_in_torch(volume: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    """What `sample` does on a GPU. On a CPU it takes several times as long."""
    grid = places.reshape(3, 1, 1, 1, -1).movedim(0, -1) * 2 / (places.new_tensor(volume.shape) - 1).clamp(min=1) - 1
    values = functional.grid_sample(volume[None, None], grid.flip(-1), padding_mode="border", align_corners=True)
    return values.view(places.shape[1:])
