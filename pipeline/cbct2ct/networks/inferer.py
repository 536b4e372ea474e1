"""Runs a network over a volume, a few slices at a time."""

from collections.abc import Callable
from typing import Any

import torch
from monai.inferers import Inferer, SliceInferer, sliding_window_inference

from cbct2ct.core.devices import on_each_core
from cbct2ct.errors import InputError, blaming
from cbct2ct.networks.on_cpu import OnCPU
from cbct2ct.networks.shapes import spatial_dims

_AIR_MARGIN_PIXELS = 8
# Few distinct shapes keep the convolution library's cache of plans warm.
_BOX_STEP_PIXELS = 16


class SliceStackInferer(Inferer):
    """Gives each axial slice of (N, C, X, Y, Z) attenuation, with its neighbours, to the network as (y, x) pictures.

    With `skip_air`, the network sees only the box round the first channel's body, and air passes through unchanged.
    A 3D network gets overlapping slabs of `patch_slices` whole slices instead.
    """

    def __init__(
        self, *, context_slices: int = 0, batch_size: int = 1, skip_air: bool = False, patch_slices: int = 16
    ) -> None:
        if batch_size < 1:
            raise InputError("inference_batch_size must be 1 or more.")
        self.context_slices, self.batch_size, self.skip_air = context_slices, batch_size, skip_air
        self.patch_slices = patch_slices

    def __call__(self, inputs: torch.Tensor, network: Callable, *args: Any, **kwargs: Any) -> torch.Tensor:
        if spatial_dims(network) == 3:
            slab = -1, -1, self.patch_slices
            return sliding_window_inference(inputs, slab, 1, network, mode="gaussian", padding_mode="replicate")  # type: ignore[return-value]
        volumes = inputs.as_subclass(torch.Tensor).permute(0, 1, 4, 3, 2)
        return torch.stack([self._run(volume, network) for volume in volumes]).permute(0, 2, 4, 3, 1)

    def _run(self, channels: torch.Tensor, network: Callable) -> torch.Tensor:
        volume = channels[0]
        offsets = torch.arange(-self.context_slices, self.context_slices + 1)

        @torch.set_grad_enabled(torch.is_grad_enabled())  # Each thread has a setting of its own.
        def run(start: int) -> tuple[tuple[slice, ...], torch.Tensor | None]:
            middles = torch.arange(start, min(start + self.batch_size, len(volume)))
            part = slice(start, start + len(middles))
            rows, columns = _body_box(volume[part]) if self.skip_air else (slice(None), slice(None))
            if rows.stop == 0:
                return (), None
            neighbours = (middles[:, None] + offsets).clamp(0, len(volume) - 1)
            stacks = torch.cat([channel[:, rows, columns][neighbours] for channel in channels], dim=1)
            return (part, slice(None), rows, columns), network(stacks)

        output, mapped = None, on_each_core if isinstance(network, OnCPU) else map
        for box, result in mapped(run, range(0, len(volume), self.batch_size)):
            if result is not None:
                if output is None:
                    output = volume.new_zeros(len(volume), result.shape[1], *volume.shape[1:])
                output[box] = result
        return volume[:, None] if output is None else output


def infer_volume(inferer: Inferer, volume: torch.Tensor, network: Callable, *, context_slices: int) -> torch.Tensor:
    """Run any inferer on (N, C, X, Y, Z). With a 2D network, one of MONAI's gets the slices as training showed them."""

    def on_slices(stacks: torch.Tensor) -> torch.Tensor:
        if isinstance(inferer, SliceInferer):  # By itself it would transpose them, and leave out their neighbours.
            return inferer(stacks.unsqueeze(2 + inferer.spatial_dim), network).squeeze(2 + inferer.spatial_dim)  # type: ignore[union-attr]
        return inferer(stacks, network)

    with blaming(f"The inferer {type(inferer).__name__}", "Check that its arguments suit the network."):
        if spatial_dims(network) == 2 and type(inferer).__module__.startswith("monai."):
            return SliceStackInferer(context_slices=context_slices)(volume, on_slices)
        return inferer(volume, network)


def _body_box(slices: torch.Tensor) -> tuple[slice, slice]:
    shadow = slices.amax(0)
    return _span(shadow.amax(1) > 0), _span(shadow.amax(0) > 0)


def _span(filled: torch.Tensor) -> slice:
    indices = filled.nonzero()
    if not len(indices):
        return slice(0, 0)
    start = max(int(indices[0]) - _AIR_MARGIN_PIXELS, 0)
    length = int(indices[-1]) + 1 + _AIR_MARGIN_PIXELS - start
    return slice(start, start + length + -length % _BOX_STEP_PIXELS)
