"""From the network's output back to a synthetic CT on the input's own grid."""

from collections.abc import Mapping, Sequence

import numpy as np
import SimpleITK as sitk
import torch
from monai.data import MetaTensor
from monai.transforms import Transform
from torch.nn import functional

from cbct2ct.errors import Cbct2ctError, InputError
from cbct2ct.images import Grid, like
from cbct2ct.transforms.bridge import from_slices, slices_of, to_image
from cbct2ct.transforms.scan import Data
from cbct2ct.units import AIR_HU, HU_PER_ATTENUATION

_HAZE_BELOW_HU, _METAL_ABOVE_HU = -985.0, 2000.0


def on_input_grid(tensor: MetaTensor, data: Mapping, interpolator: int = sitk.sitkNearestNeighbor) -> sitk.Image:
    """`tensor` on the exact grid that the CBCT was loaded with. It goes by position, so no flip can be forgotten."""
    image = to_image(tensor)
    grid, here = data["image_grid"], Grid.of(image)
    if here.size != grid.size or not np.allclose(np.concatenate(here), np.concatenate(grid), rtol=0, atol=1e-6):
        return sitk.Resample(image, grid.size, sitk.Transform(), interpolator, *grid[1:])
    return grid.place(image)


class ApplyCorrectiond(Transform):
    """Adds `sct`: the full-size CBCT plus the network's correction (`pred` less `image`), with air round the body.

    Only the correction is resampled, so the CBCT's sharpness and its values beyond the window survive. Where `pred`
    has a second channel, as an ensemble's does, it becomes `spread`. These and `cbct` are SimpleITK images in HU.
    """

    def _corrected_hu(self, before_hu: np.ndarray, data: Mapping) -> np.ndarray:
        after_hu = self._enlarged_hu(slices_of(data["pred"]) - slices_of(data["image"]), data)
        after_hu += before_hu
        # The network may not invent values below air, but the scan's own stay.
        return np.maximum(after_hu, np.minimum(before_hu, AIR_HU), out=after_hu)

    def __call__(self, data: Mapping) -> Data:
        if len(data["pred"]) > 2:
            raise InputError(f"The network gives {len(data['pred'])} channels. It must give the middle slice alone.")
        cbct = on_input_grid(data["full_image"], data)
        body = sitk.GetArrayFromImage(on_input_grid(data["full_body"], data)) > 0
        after_hu = self._corrected_hu(sitk.GetArrayViewFromImage(cbct), data)
        results = {"sct": np.where(body, after_hu, np.float32(AIR_HU))}
        if not np.isfinite(results["sct"]).all():
            raise Cbct2ctError("The network gave values that are not numbers. Its training diverged: train it again.")
        if len(data["pred"]) > 1:
            results["spread"] = self._enlarged_hu(slices_of(data["pred"][1:]), data) * body
        return {**data, **{name: like(values, cbct) for name, values in results.items()}, "cbct": cbct}

    @staticmethod
    def _enlarged_hu(attenuation: torch.Tensor, data: Mapping) -> np.ndarray:
        values = _extended(attenuation, slices_of(data["body"])).mul_(HU_PER_ATTENUATION)
        return sitk.GetArrayFromImage(on_input_grid(from_slices(values, data["image"].affine), data, sitk.sitkLinear))


class PlacePredictiond(ApplyCorrectiond):
    """`ApplyCorrectiond` for a network that replaces the CBCT's voxels, so `pred` itself is resampled.

    Metal keeps the CBCT's values above the window, and haze round the skin becomes air.
    """

    def __init__(self, *, window_hu: Sequence[float]) -> None:
        self.highest_hu = window_hu[1]

    def _corrected_hu(self, before_hu: np.ndarray, data: Mapping) -> np.ndarray:
        after_hu = self._enlarged_hu(slices_of(data["pred"]), data)
        after_hu += AIR_HU
        after_hu[after_hu < _HAZE_BELOW_HU] = AIR_HU
        metal = (before_hu > self.highest_hu) & (after_hu > _METAL_ABOVE_HU)
        after_hu[metal] = before_hu[metal]
        return after_hu


def _extended(values: torch.Tensor, body: torch.Tensor) -> torch.Tensor:
    """Carry the values a pixel beyond the body, where the network was not trained but interpolation will look."""
    extended = torch.empty_like(values)
    for index, inside in enumerate(body.bool()):
        padded = functional.pad(torch.stack([torch.where(inside, values[index], 0), inside]), (1, 1, 1, 1))
        rows = padded[:, :-2] + padded[:, 1:-1] + padded[:, 2:]
        total, count = rows[..., :-2] + rows[..., 1:-1] + rows[..., 2:]
        torch.where(inside, values[index], total / count.clamp_(min=1), out=extended[index])
    return extended
