"""A CBCT's slow shading, measured against the planning CT. Values are attenuation, and arrays (z, y, x)."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from scipy import ndimage
from torch.nn import functional

from cbct2ct.core.separable import Neighbourhoods
from cbct2ct.masks.tissue import end_slice_gains

CELL_MM = 4.0
# Node spacings and the residuals that count as anatomy. Finer nodes would take a filled bladder for shading.
ROUNDS = ((400.0, 1.0), (96.0, 0.3), (96.0, 0.12), (40.0, 0.08), (40.0, 0.05))
SOFT_TISSUE, DARKEST_TISSUE = (0.82, 1.2), 0.35
# Soft tissue is no denser than this without contrast agent, which must not be copied.
DENSEST_TISSUE = 1.06
USUAL_TISSUE, UNGUIDED_WEIGHT = 0.99, 0.02
# Where the field cuts the body, the gain changes fast towards its edge, but slowly along it.
RIM_MM, RIM_SECTORS, RIM_LENGTH_MM = 44.0, 48, 20.0
RIM_ROUNDS = (0.6, 0.25, 0.12, 0.07)
RIM_WORTH_FITTING = 0.03

Smoother = Callable[[torch.Tensor], torch.Tensor]


def shading_gain(
    cbct: torch.Tensor, ct: torch.Tensor, spacing_mm: Sequence[float], *, fit_rim: bool = True
) -> torch.Tensor:
    """What to divide `cbct` by to give its soft tissue the values of `ct`. Negative values stand for no data."""
    block = [min(max(round(CELL_MM / mm), 1), size) for mm, size in zip(spacing_mm[1:], cbct.shape[1:], strict=True)]
    cell_mm = [spacing_mm[0], spacing_mm[1] * block[0], spacing_mm[2] * block[1]]
    scanned, planned = (
        functional.avg_pool2d(torch.where(each < 0, torch.nan, each), block, ceil_mode=True) for each in (cbct, ct)
    )
    fov_mask, guided = scanned.isfinite(), planned.isfinite()
    intensity = scanned / scanned[scanned > DARKEST_TISSUE].median()
    dimmed = torch.from_numpy(end_slice_gains(intensity.numpy(), fov_mask.numpy()))
    tissue = scanned > DARKEST_TISSUE * dimmed
    # A sliver of the CT's slanted end must not set a whole slice's gain.
    guided &= 2 * (guided & tissue).sum((1, 2), keepdim=True) >= tissue.sum((1, 2), keepdim=True)
    scanned = scanned.nan_to_num()
    is_soft = (planned > SOFT_TISSUE[0]) & (planned < SOFT_TISSUE[1])
    weights = torch.where(guided, is_soft, UNGUIDED_WEIGHT * tissue) * (scanned > 0)
    target = torch.where(guided, planned, USUAL_TISSUE).clamp(SOFT_TISSUE[0], DENSEST_TISSUE)
    ratios, gain = scanned / target, dimmed.expand_as(scanned)

    def refined(gain: torch.Tensor, smooth: Smoother, outlier: float) -> torch.Tensor:
        error = ratios / gain - 1
        trust = weights / (1 + (error / outlier).square()).square()
        total, count = smooth(torch.stack([trust * error, trust]))
        return gain * (1 + total / (count + UNGUIDED_WEIGHT / 20))

    axes_mm = [torch.arange(count) * mm for count, mm in zip(scanned.shape, cell_mm, strict=True)]
    for step_mm, outlier in ROUNDS:
        gain = refined(gain, Neighbourhoods(axes_mm, step_mm).blur, outlier)
        # Single slices are dimmed too, most of all the last ones of a scan that was resampled.
        gain = refined(gain, lambda stack: stack.mean((2, 3), keepdim=True), outlier)
    if fit_rim:
        depth_mm, along_rim = _rim(fov_mask, cell_mm)
        cut = weights[(depth_mm > 0) & (depth_mm <= 2 * CELL_MM)].gt(0).float()
        for outlier in RIM_ROUNDS if len(cut) and cut.mean() > RIM_WORTH_FITTING else ():
            share = (4 * (1 - depth_mm / RIM_MM)).clamp(0, 1)
            gain = gain.lerp(refined(gain, along_rim, outlier), share)
    gain = functional.interpolate(gain.clamp(0.15, 5)[None], scale_factor=[*map(float, block)], mode="bilinear")[0]
    return gain[:, : cbct.shape[1], : cbct.shape[2]]


def _rim(fov_mask: torch.Tensor, cell_mm: Sequence[float]) -> tuple[torch.Tensor, Smoother]:
    """Each cell's distance from the field's edge, and a mean over the cells at that distance nearby."""
    padded = np.pad(fov_mask.numpy(), ((0, 0), (1, 1), (1, 1)))
    depth_mm = np.stack([ndimage.distance_transform_edt(plane, cell_mm[1:])[1:-1, 1:-1] for plane in padded])
    z, y, x = np.indices(fov_mask.shape, sparse=True)
    centre = ndimage.center_of_mass(padded.max(axis=0)[1:-1, 1:-1] + 1e-6)
    turn = np.arctan2((y - centre[0]) * cell_mm[1], (x - centre[1]) * cell_mm[2]) / (2 * np.pi) + 0.5
    shape = (len(fov_mask), RIM_SECTORS, round(2 * RIM_MM / CELL_MM) + 1)
    places = (z, (turn * RIM_SECTORS).astype(int), (2 * depth_mm / CELL_MM).astype(int))
    bins = np.ravel_multi_index(np.broadcast_arrays(*places), shape, mode="clip")  # type: ignore[arg-type]

    def along_rim(stack: torch.Tensor) -> torch.Tensor:
        by_bin = [np.bincount(bins.ravel(), each.ravel(), np.prod(shape)) for each in stack.numpy()]
        sums = np.reshape(by_bin, (-1, *shape))
        sums[..., -1] = 0  # The middle of the field.
        sigmas = 0, RIM_LENGTH_MM / cell_mm[0], 1.2, 1
        sums = ndimage.gaussian_filter(sums, sigmas, mode=["constant", "constant", "wrap", "constant"])
        return torch.from_numpy(sums.reshape(2, -1)[:, bins]).float()

    return torch.from_numpy(depth_mm).float(), along_rim
