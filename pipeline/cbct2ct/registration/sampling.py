"""Trilinear sampling in torch."""

from typing import Any

import numpy as np
import SimpleITK as sitk
import torch
from torch.nn import functional

from cbct2ct.core.grids import Grid, as_float

# A deformation is smooth, so it is evaluated this far apart and interpolated between.
PROBE_MM = 4.0
_CHUNK_VOXELS = 400_000


def sample(volume: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    """A (z, y, x) volume at the indices `places` (3, ...), which are used up. Beyond it, its nearest face counts.

    Torch vectorises only its 2D sampler, so the slices are laid end to end, each with the next as a second channel.
    """
    z, y, x = places.flatten(1)
    z.clamp_(0, len(volume) - 1)
    first, last = int(z.min()), min(int(z.max()) + 1, len(volume) - 1)
    volume = volume[first : last + 1].contiguous()  # Fewer rows keep their float32 addresses exact.
    (depth, height, width), pairs = volume.shape, max(last - first, 1)
    below = z.sub_(first).floor().clamp_(max=pairs - 1)
    # On a CPU, each item of a batch gets a thread of its own.
    parts = torch.get_num_threads()
    grid = z.new_zeros(len(z) + -len(z) % parts, 2)
    margin = 3 * torch.finfo(z.dtype).eps * pairs * height  # Rounding must not reach a row of another slice.
    rows = y.clamp_(margin, height - 1 - margin).add_(below, alpha=height)
    for axis, (index, count) in enumerate(((x, width), (rows, pairs * height))):
        torch.sub(index.mul_(2 / max(count - 1, 1)), 1, out=grid[: len(z), axis])
    strip = volume.as_strided((parts, 2, pairs * height, width), (0, (depth > 1) * height * width, width, 1))
    both = functional.grid_sample(strip, grid.view(parts, 1, -1, 2), padding_mode="border", align_corners=True)
    shares = functional.pad(z.sub_(below), (0, len(grid) - len(z))).view(parts, 1, -1)
    return torch.lerp(both[:, 0], both[:, 1], shares).view(-1)[: len(z)].view(places.shape[1:])


def deform(image: sitk.Image, grid: Grid, transform: sitk.Transform, fill: float) -> np.ndarray:
    """Give the voxels of ITK's linear `Resample`, which takes ten times as long: it evaluates `transform` at each."""
    source, voxels = torch.from_numpy(sitk.GetArrayFromImage(as_float(image))), np.empty(grid.size[::-1], np.float32)
    steps = np.maximum(PROBE_MM // np.array(grid.spacing_mm), 1).astype(int)
    probes = _indices_at_probes(image, grid, transform, steps)
    (depth, height, width), chunk = voxels.shape, max(_CHUNK_VOXELS // voxels[0].size, 1)
    enlarged = ((np.array(probes.shape[2:]) - 1) * steps[1::-1] + 1).tolist()
    for start in range(0, depth, chunk):
        along = torch.arange(start, min(start + chunk, depth)) / steps[2]
        planes = probes[:, along.long()].lerp(probes[:, along.ceil().long()], along.frac()[:, None, None])
        places = functional.interpolate(planes, enlarged, mode="bilinear", align_corners=True)
        places = places[..., :height, :width].contiguous()
        outside: Any = False
        for axis, count in enumerate(source.shape):
            low, high = planes[axis].aminmax()  # The probes show which faces, if any, this chunk reaches past.
            if low < -0.5:
                outside |= places[axis].numpy() < -0.5
            if high > count - 0.5:
                outside |= places[axis].numpy() > count - 0.5
        voxels[start : start + chunk] = sample(source, places).numpy()
        np.copyto(voxels[start : start + chunk], fill, where=outside)
    return voxels


def _indices_at_probes(image: sitk.Image, grid: Grid, transform: sitk.Transform, steps: np.ndarray) -> torch.Tensor:
    """Where `transform` takes every so many voxels of `grid`, as indices (3, z, y, x) into the array of `image`."""
    size = np.ceil((np.array(grid.size) - 1) / steps).astype(int) + 1
    probes = grid._replace(size=size.tolist(), spacing_mm=(steps * grid.spacing_mm).tolist())
    shifts = sitk.TransformToDisplacementField(transform, sitk.sitkVectorFloat32, *probes)
    to_index = np.linalg.inv(Grid.of(image).steps_mm)[::-1]
    indices = torch.tensor(to_index.copy()).float() @ torch.from_numpy(sitk.GetArrayFromImage(shifts)).view(-1, 3).T
    indices = indices.view(3, *size[::-1])
    indices += torch.tensor(to_index @ np.subtract(grid.origin_mm, image.GetOrigin())).view(3, 1, 1, 1).float()
    for axis, step in enumerate((to_index @ np.reshape(grid.direction, (3, 3)) * probes.spacing_mm).T):
        indices += torch.tensor(np.outer(step, range(size[axis]))).float().view(3, *[1] * (2 - axis), -1, *[1] * axis)
    return indices
