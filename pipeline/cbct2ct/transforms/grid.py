"""From a masked scan in HU to the network's grid and values. The last axis must be the axial one."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from monai.data.utils import affine_to_spacing
from monai.transforms import MapTransform
from torch.nn import functional

from cbct2ct.errors import InputError
from cbct2ct.transforms.bridge import from_slices, slices_of
from cbct2ct.transforms.scan import Data, with_findings
from cbct2ct.units import AIR_HU, to_attenuation

_MARGIN_PIXELS = 8
MAX_SLICE_PIXELS = 4096


def _fill(slices: torch.Tensor) -> float:
    """What lies round an image in HU, or round a mask."""
    return AIR_HU if slices.is_floating_point() else 0.0


class SetAirOutsided(MapTransform):
    """Turns all that is outside `body`, the couch above all, into air."""

    def __call__(self, data: Mapping) -> Data:
        data = dict(data)
        body = slices_of(data["body"]).bool()
        for key in self.key_iterator(data):
            data[key] = from_slices(torch.where(body, slices_of(data[key]), AIR_HU), data[key].affine)
        return data


class Windowd(MapTransform):
    """Clips HU to the window."""

    def __init__(self, keys: Sequence[str], *, window_hu: Sequence[float], allow_missing_keys: bool = False) -> None:
        super().__init__(keys, allow_missing_keys)
        if len(window_hu) != 2 or window_hu[0] != AIR_HU or window_hu[1] <= 0:
            raise InputError(f"window_hu must run from air to above water, such as [-1000, 1500], not {window_hu}.")
        self.window_hu = window_hu

    def __call__(self, data: Mapping) -> Data:
        return {**data, **{key: data[key].clamp(*self.window_hu) for key in self.key_iterator(data)}}


class ToAttenuationd(MapTransform):
    """Turns HU into linear attenuation coefficients, relative to water's."""

    def __call__(self, data: Mapping) -> Data:
        return {**data, **{key: to_attenuation(data[key]) for key in self.key_iterator(data)}}


class ResampleSlicesd(MapTransform):
    """Resizes each slice to the whole number of pixels that comes nearest to `pixel_mm`; the slices stay.

    Pixels within the factor `tolerance` of that size are kept. `Spacingd` would do, but it samples in 3D, which is many
    times slower, and lets noise alias when it shrinks.
    """

    def __init__(
        self, keys: Sequence[str], *, pixel_mm: float, tolerance: float = 1.0, allow_missing_keys: bool = False
    ) -> None:
        super().__init__(keys, allow_missing_keys)
        if pixel_mm <= 0:
            raise InputError("pixel_mm must be above 0.")
        self.pixel_mm, self.tolerance = pixel_mm, tolerance

    def __call__(self, data: Mapping) -> Data:
        data = dict(data)
        for key in self.key_iterator(data):
            slices, affine, size = slices_of(data[key]), np.asarray(data[key].affine), np.array(data[key].shape[1:3])
            extent_mm = size * affine_to_spacing(affine)[:2]
            new_size = np.maximum(np.round(extent_mm / self.pixel_mm), 1).astype(int)
            if new_size.max() > MAX_SLICE_PIXELS:
                raise InputError(f"The scan is {extent_mm.max():.0f} mm across. Check that its voxel size is in mm.")
            if np.maximum(new_size / size, size / new_size).max() <= self.tolerance:
                continue
            resized = functional.interpolate(
                slices[:, None] - _fill(slices),  # From 0, so that air stays exactly air and can be skipped.
                new_size[::-1].tolist(),
                mode="bilinear",
                antialias=bool((new_size < size).any()),
            )[:, 0]
            new_to_old = np.diag([*(size / new_size), 1, 1])
            new_to_old[:2, 3] = (size / new_size - 1) / 2
            is_mask = not slices.is_floating_point()
            data[key] = from_slices(
                (resized >= 0.5).to(slices.dtype) if is_mask else resized.add_(AIR_HU), affine @ new_to_old
            )
        return data


class CropAroundBodyd(MapTransform):
    """Crops or pads each slice to `size` about the middle of `body`. Masks are padded with 0, images with air in HU.

    With `grow`, a body that is wider than `size` gets a larger crop.
    """

    def __init__(
        self, keys: Sequence[str], *, size: Sequence[int], grow: bool, allow_missing_keys: bool = False
    ) -> None:
        super().__init__(keys, allow_missing_keys)
        if len(size) != 2 or min(size) < 1:
            raise InputError(f"crop_size must be two numbers of pixels, such as [400, 400], not {size}.")
        self.size, self.grow = np.array(size), grow

    def __call__(self, data: Mapping) -> Data:
        body = slices_of(data["body"])
        filled = body.amax(0).nonzero().numpy()[:, ::-1]
        if not len(filled):
            raise InputError("The body is smaller than a pixel of the network. Check that the voxel size is in mm.")
        low, high = filled.min(0), filled.max(0) + 1
        size = np.maximum(self.size, high - low + 2 * _MARGIN_PIXELS) if self.grow else self.size
        cut = (high - low > size).any()
        data = with_findings(
            data, note="The body is wider than the crop; training leaves out its sides." if cut else None
        )
        start = (low + high - size) // 2
        after = start + size - body.shape[:0:-1]
        shift = np.eye(4)
        shift[:2, 3] = start
        for key in self.key_iterator(data):
            slices = slices_of(data[key])
            # Negative padding crops.
            cropped = functional.pad(
                slices, [int(n) for n in (-start[0], after[0], -start[1], after[1])], value=_fill(slices)
            )
            data[key] = from_slices(cropped, np.asarray(data[key].affine) @ shift)
        return data
