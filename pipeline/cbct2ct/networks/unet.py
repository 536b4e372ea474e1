"""The one U-Net class behind every bundle and preset."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional

from cbct2ct.errors import InputError
from cbct2ct.networks.outputs import blended, corrected, guided_features, squashed


def _normed(convolution: nn.Conv2d | nn.ConvTranspose2d, batch_norm: bool) -> list[nn.Module]:
    if batch_norm:
        convolution.bias = None  # The norm would cancel it.
        return [convolution, nn.BatchNorm2d(convolution.out_channels)]
    # Torch's default start shrinks the signal at each layer, and here no norm restores it.
    fan = "fan_out" if convolution.transposed else "fan_in"
    nn.init.kaiming_normal_(convolution.weight, mode=fan, nonlinearity="relu")  # type: ignore[arg-type]
    nn.init.zeros_(convolution.bias)  # type: ignore[arg-type]
    return [convolution]


class _Block(nn.Module):
    """Two 3x3 convolutions. A residual block adds its input, through a 1x1 convolution if the width changes."""

    def __init__(self, inputs: int, outputs: int, *, residual: bool, batch_norm: bool) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *_normed(nn.Conv2d(inputs, outputs, 3, padding=1), batch_norm),
            nn.ReLU(inplace=True),
            *_normed(nn.Conv2d(outputs, outputs, 3, padding=1), batch_norm),
        )
        self.shortcut: nn.Module | None = None
        if residual:
            self.shortcut = nn.Sequential(
                *(_normed(nn.Conv2d(inputs, outputs, 1), batch_norm) if inputs != outputs else ())
            )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.layers(x)
        if self.shortcut is not None:
            y = y + self.shortcut(x)
        return torch.relu_(y)


class _Up(nn.Module):
    def __init__(self, inputs: int, outputs: int, block: _Block, *, batch_norm: bool, relu: bool, skip: bool) -> None:
        super().__init__()
        activation = [nn.ReLU(inplace=True)] if relu else []
        self.enlarge = nn.Sequential(
            *_normed(nn.ConvTranspose2d(inputs, outputs, 2, stride=2), batch_norm), *activation
        )
        self.block, self.skip = block, skip

    def forward(self, x: torch.Tensor, skipped: torch.Tensor) -> torch.Tensor:
        x = self.enlarge(x)
        return self.block(torch.cat([skipped, x], dim=1) if self.skip else x)


class UNet(nn.Module):
    """Maps slices (N, 2 * context_slices + 1, H, W) of any size to their middle slice (N, 1, H, W).

    Args:
        widths: features at each level; there is a 2x2 max pooling between levels.
        context_slices: neighbours on each side of the slice.
        residual: make every block but the first residual.
        batch_norm: normalise after every convolution but the last.
        relu_after_transpose: add a ReLU to the transposed convolutions.
        skip_connections: without them, this is a plain encoder-decoder.
        unshuffle: fold squares of this many pixels a side into channels, so that all levels run on a coarser grid.
        predict_correction: learn a correction to the middle slice. An untrained network is then the identity.
        guided: take three slices of the planning CT after the CBCT's three, and learn where to use which.
    """

    def __init__(
        self,
        *,
        widths: Sequence[int],
        context_slices: int = 0,
        residual: bool = True,
        batch_norm: bool = True,
        relu_after_transpose: bool = False,
        skip_connections: bool = True,
        unshuffle: int = 1,
        predict_correction: bool = False,
        guided: bool = False,
    ) -> None:
        super().__init__()
        if not widths or min(*widths, unshuffle, context_slices + 1) < 1:
            raise InputError("The network's widths and unshuffle must be positive, and context_slices 0 or more.")
        self.context_slices, self.unshuffle, self.predict_correction = context_slices, unshuffle, predict_correction
        if guided and (context_slices != 1 or predict_correction):
            raise InputError("A guided network needs context_slices 1, and predict_correction false.")
        self.guided = guided
        features, maps = (8, 8) if guided else (2 * context_slices + 1, 3 if predict_correction else 1)
        self.size_multiple = unshuffle * 2 ** (len(widths) - 1)
        self.first = _Block(features * unshuffle**2, widths[0], residual=False, batch_norm=batch_norm)
        self.down = nn.ModuleList(
            _Block(narrow, wide, residual=residual, batch_norm=batch_norm) for narrow, wide in pairwise(widths)
        )
        self.up = nn.ModuleList(
            _Up(
                wide,
                narrow,
                _Block(narrow * (2 if skip_connections else 1), narrow, residual=residual, batch_norm=batch_norm),
                batch_norm=batch_norm,
                relu=relu_after_transpose,
                skip=skip_connections,
            )
            for wide, narrow in pairwise(reversed(widths))
        )
        self.head = nn.Conv2d(widths[0], maps * unshuffle**2, 1)
        if predict_correction or guided:
            for parameter in self.head.parameters():
                nn.init.zeros_(parameter)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        if self.guided:
            cbct, ct, features = guided_features(image)
            return blended(cbct, ct, self._maps(features.contiguous(memory_format=torch.channels_last)))
        return corrected(image, self._maps(image)) if self.predict_correction else self._maps(image)

    def _maps(self, image: torch.Tensor) -> torch.Tensor:
        height, width, step = image.shape[2], image.shape[3], self.size_multiple
        x = functional.pad(image, [0, (step - width % step) % step, 0, (step - height % step) % step])  # 0 is air.
        if self.predict_correction:
            x = squashed((x - 1) * 8)  # Spreads out soft tissue, which air and bone would otherwise dwarf.
        if self.unshuffle > 1:
            x = functional.pixel_unshuffle(x, self.unshuffle)
        x = self.first(x)
        skipped: list[torch.Tensor] = []
        for block in self.down:
            skipped.append(x)
            x = block(functional.max_pool2d(x, 2))
        for up in self.up:
            x = up(x, skipped.pop())
        x = self.head(x)
        if self.unshuffle > 1:
            x = functional.pixel_shuffle(x, self.unshuffle)
        return x[:, :, :height, :width]
