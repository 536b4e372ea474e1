"""The one U-Net class behind every bundle and preset, and how a small one's maps mix versions of its input."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional

from cbct2ct.errors import InputError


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

    def __init__(self, inputs: int, outputs: int, *, residual: bool, batch_norm: bool, dilation: int = 1) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *_normed(nn.Conv2d(inputs, outputs, 3, padding=dilation, dilation=dilation), batch_norm),
            nn.ReLU(inplace=True),
            *_normed(nn.Conv2d(outputs, outputs, 3, padding=dilation, dilation=dilation), batch_norm),
        )
        self.shortcut: nn.Module | None = None
        if residual:
            widening = _normed(nn.Conv2d(inputs, outputs, 1), batch_norm) if inputs != outputs else []
            self.shortcut = nn.Sequential(*widening)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.layers(x)
        if self.shortcut is not None:
            y = y + self.shortcut(x)
        return torch.relu_(y)


class _Up(nn.Module):
    def __init__(self, inputs: int, outputs: int, block: _Block, *, batch_norm: bool, relu: bool, skip: bool) -> None:
        super().__init__()
        layers = _normed(nn.ConvTranspose2d(inputs, outputs, 2, stride=2), batch_norm)
        self.enlarge = nn.Sequential(*layers, *[nn.ReLU(inplace=True)] * relu)
        self.block, self.skip = block, skip

    def forward(self, x: torch.Tensor, skipped: torch.Tensor) -> torch.Tensor:
        x = self.enlarge(x)
        return self.block(torch.cat([skipped, x], dim=1) if self.skip else x)


class Fold(nn.Module):
    """`pixel_unshuffle` by squares of this `side`, into channels-last order. Torch's own takes twice as long."""

    def __init__(self, side: int) -> None:
        super().__init__()
        self.side = side

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Make each square's pixels channels."""
        count, height, width = x.shape[0], x.shape[2] // self.side, x.shape[3] // self.side
        x = x.reshape(count, -1, height, self.side, width, self.side).permute(0, 1, 3, 5, 2, 4)
        return x.reshape(count, -1, height, width).contiguous(memory_format=torch.channels_last)


class Unfold(nn.Module):
    """`pixel_shuffle` by squares of this `side`, in one copy whatever the memory format."""

    def __init__(self, side: int) -> None:
        super().__init__()
        self.side = side

    def forward(self, maps: torch.Tensor) -> torch.Tensor:
        """Undo `Fold`."""
        count, _, height, width = maps.shape
        maps = maps.reshape(count, -1, self.side, self.side, height, width).permute(0, 1, 4, 2, 5, 3)
        return maps.reshape(count, -1, height * self.side, width * self.side)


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
        dilations: a residual block for each, after the coarsest level, whose taps lie that far apart. They see the
            whole body at little cost. Untrained, they change nothing.
        expected_error: also learn the size of the error to expect; `with_expected_error` makes it a second channel.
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
        dilations: Sequence[int] = (),
        expected_error: bool = False,
    ) -> None:
        super().__init__()
        if not widths or min(*widths, *dilations, unshuffle, context_slices + 1) < 1:
            raise InputError(
                "The network's widths, dilations and unshuffle must be positive, and context_slices 0 or more."
            )
        self.context_slices, self.unshuffle, self.predict_correction = context_slices, unshuffle, predict_correction
        if guided and (context_slices != 1 or predict_correction):
            raise InputError("A guided network needs context_slices 1, and predict_correction false.")
        self.guided = guided
        features, maps = (8, 8) if guided else (2 * context_slices + 1, 3 if predict_correction else 1)
        self.size_multiple = unshuffle * 2 ** (len(widths) - 1)
        self.fold, self.unfold = Fold(unshuffle), Unfold(unshuffle)
        self.first = _Block(features * unshuffle**2, widths[0], residual=False, batch_norm=batch_norm)
        block = partial(_Block, residual=residual, batch_norm=batch_norm)
        up = partial(_Up, batch_norm=batch_norm, relu=relu_after_transpose, skip=skip_connections)
        self.down = nn.ModuleList(block(narrow, wide) for narrow, wide in pairwise(widths))
        self.up = nn.ModuleList(
            up(wide, narrow, block(narrow * (1 + skip_connections), narrow)) for wide, narrow in pairwise(widths[::-1])
        )
        self.head = nn.Conv2d(widths[0], maps * unshuffle**2, 1)
        wide = [_Block(widths[-1], widths[-1], residual=True, batch_norm=batch_norm, dilation=n) for n in dilations]
        self.context = nn.Sequential(*wide)
        self.error_head = nn.Conv2d(widths[0], unshuffle**2, 1) if expected_error else None
        self.gives_error = False
        silent = [self.error_head, self.head if predict_correction or guided else None, *(b.layers[-1] for b in wide)]
        for parameter in (each for layer in silent if layer for each in layer.parameters()):
            nn.init.zeros_(parameter)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        """Predict the middle slice, in attenuation."""
        if self.guided:
            cbct, ct, features = guided_features(image)
            x = self._features(features)
            pred = blended(cbct, ct, self._unfolded(self.head(x), image))
        else:
            x = self._features(image)
            pred = self._unfolded(self.head(x), image)
            pred = corrected(image, pred) if self.predict_correction else pred
        if self.error_head is None or not self.gives_error:
            return pred
        # In steps of a factor e about 10 HU.
        return torch.cat([pred, 0.01 * self._unfolded(self.error_head(x), image).float().clamp(-4, 6).exp()], dim=1)

    def _unfolded(self, maps: torch.Tensor, image: torch.Tensor) -> torch.Tensor:
        return self.unfold(maps)[:, :, : image.shape[2], : image.shape[3]]

    def _features(self, image: torch.Tensor) -> torch.Tensor:
        height, width, step = image.shape[2], image.shape[3], self.size_multiple
        x = functional.pad(image, [0, (step - width % step) % step, 0, (step - height % step) % step])  # 0 is air.
        if self.predict_correction:
            x = squashed((x - 1) * 8)  # Spreads out soft tissue, which air and bone would otherwise dwarf.
        x = self.first(self.fold(x))
        skipped: list[torch.Tensor] = []
        for block in self.down:
            skipped.append(x)
            x = block(functional.max_pool2d(x, 2))
        x = self.context(x)
        for up in self.up:
            x = up(x, skipped.pop())
        return x


def with_expected_error(network: nn.Module) -> nn.Module:
    """Have a `UNet` that knows its expected error give it, in place. Any other network stays as it is."""
    if isinstance(network, UNet):
        network.gives_error = True
    return network


def _box_blur(images: torch.Tensor) -> torch.Tensor:
    images = functional.pad(images, [1, 1, 1, 1], mode="replicate")
    images = images[:, :, :-2] + images[:, :, 1:-1] + images[:, :, 2:]
    return (images[..., :-2] + images[..., 1:-1] + images[..., 2:]) / 9


def corrected(slices: torch.Tensor, maps: torch.Tensor) -> torch.Tensor:
    """The middle slice, plus an offset, a pull towards water and a pull towards its local mean, each by its map.

    With an offset alone, the network would have to carry the noise and the shading through all its layers in order to
    subtract them, which takes it several times as long to learn.
    """
    index = slices.shape[1] // 2
    middle = slices[:, index : index + 1].contiguous()
    smooth = _box_blur(_box_blur((middle + slices.contiguous().mean(1, keepdim=True)) / 2))
    to_water = torch.minimum(1 - middle, middle).clamp(-0.3, 0.3)  # Fades out towards air.
    offset, water_share, smooth_share = maps.float().contiguous().chunk(3, dim=1)
    return middle + 0.1 * offset + water_share * to_water + smooth_share * (smooth - middle)


def guided_features(slices: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The CBCT's three slices, the planning CT's, and the features of both. Gaps are filled with the CBCT."""
    cbct, ct = slices.contiguous().chunk(2, dim=1)
    has_cbct, has_ct = cbct >= 0, ct >= 0
    cbct = torch.where(has_cbct, cbct, cbct[:, 1:2].clamp(min=0))
    ct = torch.where(has_ct & has_cbct, ct, cbct)
    spread_out = torch.cat([(cbct - 1) * 8, (ct[:, 1:2] - 1) * 8, (cbct - ct) * 16], dim=1)
    lacking = (~has_ct[:, 1:2]).float() * 2 - (~has_cbct[:, 1:2]).float() * 4
    return cbct, ct, torch.cat([squashed(spread_out), lacking], dim=1)


def squashed(values: torch.Tensor) -> torch.Tensor:
    """Compress large values like a square root, and leave small ones."""
    return values * (1 + values.abs()).rsqrt()


def blended(cbct: torch.Tensor, ct: torch.Tensor, maps: torch.Tensor) -> torch.Tensor:
    """The planning CT, smoothed and nudged into place, or the CBCT, smoothed, or a mix: each by its map."""
    today, planned = cbct[:, 1:2], ct[:, 1:2]
    smooth = _box_blur(_box_blur((today + cbct.mean(1, keepdim=True)) / 2))
    padded = functional.pad(planned, [1, 1, 1, 1], mode="replicate")
    share, offset, sharp, soften, air, along_z, along_y, along_x = maps.float().contiguous().chunk(8, dim=1)
    subpixel_shift = along_z * (ct[:, 2:] - ct[:, :1]) + soften * (_box_blur(planned) - planned) * 2
    subpixel_shift = subpixel_shift + along_y * (padded[:, :, 2:, 1:-1] - padded[:, :, :-2, 1:-1])
    subpixel_shift = subpixel_shift + along_x * (padded[:, :, 1:-1, 2:] - padded[:, :, 1:-1, :-2])
    ct_term = torch.sigmoid(2 * share) * (planned + 0.5 * subpixel_shift - smooth)
    # Scatter fills gas with haze, which only a factor can take out together with its noise.
    return (smooth + ct_term + sharp * (today - smooth) + 0.1 * offset) * (1 - torch.sigmoid(3 * air - 6))


class Correction(nn.Module):
    """Has any 2D or 3D `network` learn a correction to the CBCT, which it does many times sooner than a whole image.

    Its one to three output channels are the maps of `corrected`.
    """

    def __init__(self, *, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        """Predict the middle slice, or the whole patch, in attenuation."""
        maps = 0.1 * self.network(squashed((image - 1) * 8))
        maps = torch.cat([maps, torch.zeros_like(maps), torch.zeros_like(maps)], dim=1)[:, :3]
        if image.dim() == 4:
            return corrected(image, maps)
        pred = corrected(image.permute(0, 4, 1, 2, 3).flatten(0, 1), maps.permute(0, 4, 1, 2, 3).flatten(0, 1))
        return pred.reshape(image.shape[0], image.shape[4], 1, image.shape[2], image.shape[3]).permute(0, 2, 3, 4, 1)
