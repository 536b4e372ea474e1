"""Our network with layers that are faster on a CPU. All of them keep each pixel's channels together."""

import copy
from concurrent.futures import CancelledError

import numpy as np
import torch
from numba import njit
from torch import nn

from cbct2ct.networks.unet import Fold, Unfold
from cbct2ct.networks.winograd import WinogradConv2d


class OnCPU(nn.Module):
    """A copy of a trained `UNet`, or of an ensemble of them, that gives the same but for float32 rounding.

    Its layers work on one core each, so an inferer should call it from several threads. Once it is `stopped`,
    it ends those, so that an interrupted job need not wait for a whole scan.
    """

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = copy.deepcopy(network)
        self.stopped = False
        for parent in list(self.network.modules()):
            for name, layer in parent.named_children():
                setattr(parent, name, _faster(layer))

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        """Run the network."""
        if self.stopped:
            raise CancelledError
        return self.network(image)


def _faster(layer: nn.Module) -> nn.Module:
    if type(layer) is nn.Conv2d and WinogradConv2d.suits(layer):
        return WinogradConv2d(layer)
    if type(layer) is nn.ConvTranspose2d or (type(layer) is nn.Conv2d and layer.kernel_size == (1, 1)):
        return _PerPixel(layer)
    return _Reordering(layer) if isinstance(layer, Fold | Unfold) and layer.side > 1 else layer


class _PerPixel(nn.Module):
    """A 1x1 convolution, or a transposed one whose squares do not overlap, as one matrix product."""

    def __init__(self, layer: nn.Conv2d | nn.ConvTranspose2d) -> None:
        super().__init__()
        weights, self.side = layer.weight.detach(), layer.kernel_size[0]
        self.weights = (weights if layer.transposed else weights.transpose(0, 1)).permute(0, 2, 3, 1).flatten(1)
        bias = torch.zeros(layer.out_channels) if layer.bias is None else layer.bias.detach()
        self.bias = bias.repeat(self.side**2)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        count, channels, height, width = images.shape
        squares = torch.addmm(self.bias, images.permute(0, 2, 3, 1).reshape(-1, channels), self.weights)
        rows = squares.view(count, height, width, self.side, -1).transpose(2, 3)
        return rows.reshape(count, self.side * height, self.side * width, -1).permute(0, 3, 1, 2)


class _Reordering(nn.Module):
    """A `Fold` or an `Unfold`, for which torch's general copy takes several times as long."""

    def __init__(self, layer: Fold | Unfold) -> None:
        super().__init__()
        self.side, self.folds = layer.side, isinstance(layer, Fold)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        (count, channels, height, width), side = images.shape, self.side
        if self.folds:
            planes, folded = (
                images.contiguous(),
                images.new_empty(count, height // side, width // side, channels * side**2),
            )
        else:
            folded = images.permute(0, 2, 3, 1).contiguous()
            planes = images.new_empty(count, channels // side**2, height * side, width * side)
        _reorder(planes.numpy(), folded.numpy(), side, self.folds)
        return folded.permute(0, 3, 1, 2) if self.folds else planes


@njit(cache=True, nogil=True)
def _reorder(planes: np.ndarray, folded: np.ndarray, side: int, folds: bool) -> None:
    for image, y, channel in np.ndindex(len(folded), folded.shape[1], folded.shape[3]):
        flat = planes[image, channel // side**2, side * y + channel // side % side, channel % side :: side]
        deep = folded[image, y, :, channel]
        source, target = (flat, deep) if folds else (deep, flat)
        for x in range(len(source)):
            target[x] = source[x]
