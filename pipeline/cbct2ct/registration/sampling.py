"""Trilinear sampling in torch, on any device."""

import torch
from torch.nn import functional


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
