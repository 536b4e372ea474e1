"""3x3 convolutions on a CPU in a quarter of the products, by Winograd's F(4x4, 3x3) (Lavin and Gray, CVPR 2016).

Each 6x6 tile of the input is transformed, the 36 numbers are multiplied by the transformed weights in 36 matrix
products, and the way back gives 4x4 pixels. Torch does this only on a GPU or with AVX-512. The result differs from the
plain convolution's by float32 rounding alone.
"""

import numpy as np
import torch
from numba import njit
from torch import nn
from torch.nn import functional

type Six = tuple[np.float32, np.float32, np.float32, np.float32, np.float32, np.float32]

_WEIGHT_TRANSFORM = torch.tensor([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
# With fewer channels the transforms cost more than they save. With more, the larger weights outgrow the cache.
_CHANNELS = range(16, 257)
# The tiles that are transformed at once stay in the processor's cache.
_BAND_NUMBERS = 300_000
_TWO, _FOUR, _FIVE, _EIGHT = map(np.float32, (2, 4, 5, 8))


class WinogradConv2d(nn.Module):
    """Gives what its `convolution` gives, for float32 on a CPU, in channels-last order."""

    def __init__(self, convolution: nn.Conv2d) -> None:
        super().__init__()
        taps = convolution.weight.detach().permute(2, 3, 1, 0).flatten(0, 1)
        self.weights = torch.tensordot(torch.kron(_WEIGHT_TRANSFORM, _WEIGHT_TRANSFORM), taps, 1)
        self.bias = torch.zeros(convolution.out_channels) if convolution.bias is None else convolution.bias.detach()
        self.dilation = convolution.dilation[0]

    @staticmethod
    def suits(layer: nn.Conv2d) -> bool:
        """Whether this can stand in for a layer, and is worth it."""
        shape = layer.kernel_size, layer.stride, layer.groups, layer.padding_mode
        is_worth_it = layer.in_channels in _CHANNELS and layer.out_channels in _CHANNELS
        keeps_size = layer.padding == layer.dilation == layer.dilation[::-1]
        return is_worth_it and keeps_size and shape == ((3, 3), (1, 1), 1, "zeros")

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        """Convolve (N, C, H, W) images."""
        if (step := self.dilation) == 1:
            return self._convolved(images.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        # Pixels that lie a dilation apart make a small image of their own. These go side by side, with zeros between.
        count, channels, height, width = images.shape
        down, across = -(-height // step), -(-width // step) + 1
        padded = functional.pad(images.permute(0, 2, 3, 1), [0, 0, 0, step * across - width, 0, step * down - height])
        strip = padded.view(count, down, step, across, step, channels).permute(1, 0, 2, 4, 3, 5)
        strip = self._convolved(strip.reshape(1, down, -1, channels)).view(down, count, step, step, across, -1)
        whole = strip.permute(1, 0, 2, 4, 3, 5).reshape(count, step * down, step * across, -1)
        return whole[:, :height, :width].permute(0, 3, 1, 2)

    def _convolved(self, images: torch.Tensor) -> torch.Tensor:
        """From and to (N, H, W, C), a band of tiles at a time."""
        count, height, width, _ = images.shape
        down, across, (_, inputs, outputs) = -(-height // 4), -(-width // 4), self.weights.shape
        band = max(_BAND_NUMBERS // (36 * across * inputs), 1)
        results = images.new_empty(count, 4 * down, width, outputs)
        for image, result in zip(images.contiguous().numpy(), results.numpy(), strict=True):
            for first in range(0, down, band):
                tiles = images.new_empty(6, 6, min(band, down - first), across, inputs)
                _to_tiles(image, first, tiles.numpy())
                products = torch.bmm(tiles.view(36, -1, inputs), self.weights).view(6, 6, -1, across, outputs)
                _from_tiles(products.numpy(), self.bias.numpy(), result[4 * first :])
        return results[:, :height]


@njit(cache=True, inline="always", fastmath={"contract"})
def _forth(a: np.float32, b: np.float32, c: np.float32, d: np.float32, e: np.float32, f: np.float32) -> Six:
    even, odd, near, far = e - _FOUR * c, d - _FOUR * b, e - c, _TWO * (d - b)
    return _FOUR * a - _FIVE * c + e, even + odd, even - odd, near + far, near - far, _FOUR * b - _FIVE * d + f


@njit(cache=True, inline="always", fastmath={"contract"})
def _back(a: np.float32, b: np.float32, c: np.float32, d: np.float32, e: np.float32, f: np.float32) -> tuple:
    return a + (b + c) + (d + e), b - c + _TWO * (d - e), b + c + _FOUR * (d + e), b - c + _EIGHT * (d - e) + f


# Both run down the columns and along the rows in turn. The innermost loops go through adjacent numbers, so that the
# compiler does eight at once.
@njit(cache=True, nogil=True, fastmath={"contract"})
def _to_tiles(image: np.ndarray, first: int, tiles: np.ndarray) -> None:
    """Fill `tiles` (6, 6, rows of tiles, tiles, channels) from an (H, W, C) image, from its `first` row of tiles on."""
    height, width, channels = image.shape
    rows, blank = image.reshape(height, -1), np.zeros(width * channels, np.float32)
    half = np.zeros((6, 4 * tiles.shape[3] + 2, channels), np.float32)
    flat = half.reshape(6, -1)
    for y in range(tiles.shape[2]):
        top = 4 * (first + y) - 1
        a, b, c, d, e, f = [rows[row] if 0 <= row < height else blank for row in range(top, top + 6)]
        for i in range(len(blank)):
            k = np.uintp(i + channels)
            flat[0, k], flat[1, k], flat[2, k], flat[3, k], flat[4, k], flat[5, k] = _forth(
                a[i], b[i], c[i], d[i], e[i], f[i]
            )
        for row in range(6):
            h, t = half[row], tiles[row]
            for x in range(tiles.shape[3]):
                j = 4 * x
                for i in range(channels):
                    t[0, y, x, i], t[1, y, x, i], t[2, y, x, i], t[3, y, x, i], t[4, y, x, i], t[5, y, x, i] = _forth(
                        h[j, i], h[j + 1, i], h[j + 2, i], h[j + 3, i], h[j + 4, i], h[j + 5, i]
                    )


@njit(cache=True, nogil=True, fastmath={"contract"})
def _from_tiles(tiles: np.ndarray, bias: np.ndarray, image: np.ndarray) -> None:
    """Fill the first rows of an (H, W, C) image, four for each row of `tiles`."""
    half = np.empty((6, 4 * tiles.shape[3], len(bias)), np.float32)
    flat, rows, no_bias = half.reshape(6, -1), image.reshape(len(image), -1), np.zeros_like(bias)
    for y in range(tiles.shape[2]):
        for row in range(6):
            h, t = half[row], tiles[row]
            added = bias if row == 1 else no_bias  # The way back adds a tile's [1, 1] to each of its pixels.
            for x in range(tiles.shape[3]):
                j = 4 * x
                for i in range(len(bias)):
                    a, b, c = t[0, y, x, i], t[1, y, x, i] + added[i], t[2, y, x, i]
                    h[j, i], h[j + 1, i], h[j + 2, i], h[j + 3, i] = _back(
                        a, b, c, t[3, y, x, i], t[4, y, x, i], t[5, y, x, i]
                    )
        for i in range(rows.shape[1]):
            rows[4 * y, i], rows[4 * y + 1, i], rows[4 * y + 2, i], rows[4 * y + 3, i] = _back(
                flat[0, i], flat[1, i], flat[2, i], flat[3, i], flat[4, i], flat[5, i]
            )
