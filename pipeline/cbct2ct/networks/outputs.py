"""How a small U-Net's maps become an image: they mix versions of its input."""

import torch
from torch.nn import functional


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
