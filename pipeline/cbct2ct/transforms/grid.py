"""From a masked scan in HU to the network's grid and values. The last axis must be the axial one."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from monai.config import KeysCollection
from monai.data.utils import affine_to_spacing
from torch.nn import functional

from cbct2ct.checks import limits
from cbct2ct.checks.images import CROPPED_BODY
from cbct2ct.core.units import AIR_HU, to_attenuation
from cbct2ct.errors import InputError
from cbct2ct.transforms.keys import CaseTransform, Data, from_slices, slices_of

_MARGIN_PIXELS = 8


def _fill(slices: torch.Tensor) -> float:
    """What lies round an image in HU, or round a mask."""
    return AIR_HU if slices.is_floating_point() else 0.0


class SetAirOutsided(CaseTransform):
    """Turns all that is outside `body`, the couch above all, into air."""

    def _changes(self, data: Mapping, key: str) -> Data:
        masked = torch.where(slices_of(data["body"]).bool(), slices_of(data[key]), AIR_HU)
        return {key: from_slices(masked, data[key].affine)}


class Windowd(CaseTransform):
    """Clips HU to the window."""

    def __init__(self, keys: KeysCollection, *, window_hu: Sequence[float], allow_missing_keys: bool = False) -> None:
        super().__init__(keys, allow_missing_keys)
        if len(window_hu) != 2 or window_hu[0] != AIR_HU or window_hu[1] <= 0:
            raise InputError(f"window_hu must run from air to above water, such as [-1000, 1500], not {window_hu}.")
        self.window_hu = window_hu

    def _changes(self, data: Mapping, key: str) -> Data:
        return {key: data[key].clamp(*self.window_hu)}


class ToAttenuationd(CaseTransform):
    """Turns HU into linear attenuation coefficients, relative to water's."""

    def _changes(self, data: Mapping, key: str) -> Data:
        return {key: to_attenuation(data[key])}


class ResampleSlicesd(CaseTransform):
    """Resizes each slice to the whole number of pixels that comes nearest to `pixel_mm`; the slices stay.

    Pixels within the factor `tolerance` of that size are kept. `Spacingd` would do, but it samples in 3D, which is many
    times slower, and lets noise alias when it shrinks.
    """

    def __init__(
        self, keys: KeysCollection, *, pixel_mm: float, tolerance: float = 1.0, allow_missing_keys: bool = False
    ) -> None:
        super().__init__(keys, allow_missing_keys)
        if pixel_mm <= 0:
            raise InputError("pixel_mm must be above 0.")
        self.pixel_mm, self.tolerance = pixel_mm, tolerance

    def _changes(self, data: Mapping, key: str) -> Data:
        slices, affine, size = slices_of(data[key]), np.asarray(data[key].affine), np.array(data[key].shape[1:3])
        extent_mm = size * affine_to_spacing(affine)[:2]
        new_size = np.maximum(np.round(extent_mm / self.pixel_mm), 1).astype(int)
        if new_size.max() > limits.MAX_SLICE_PIXELS:
            raise InputError(f"The scan is {extent_mm.max():.0f} mm across. Check that its voxel size is in mm.")
        if np.maximum(new_size / size, size / new_size).max() <= self.tolerance:
            return {}
        from_zero = slices[:, None] - _fill(slices)  # So that air stays exactly air, and can be skipped.
        shrinks = bool((new_size < size).any())
        resized = functional.interpolate(from_zero, new_size[::-1].tolist(), mode="bilinear", antialias=shrinks)[:, 0]
        new_to_old = np.diag([*(size / new_size), 1, 1])
        new_to_old[:2, 3] = (size / new_size - 1) / 2
        resized = resized.add_(AIR_HU) if slices.is_floating_point() else (resized >= 0.5).to(slices.dtype)
        return {key: from_slices(resized, affine @ new_to_old)}


class CropAroundBodyd(CaseTransform):
    """Crops or pads each slice to `size` about the middle of `body`. Masks are padded with 0, images with air in HU.

    With `grow`, a body that is wider than `size` gets a larger crop.
    """

    def __init__(
        self, keys: KeysCollection, *, size: Sequence[int], grow: bool, allow_missing_keys: bool = False
    ) -> None:
        super().__init__(keys, allow_missing_keys)
        if len(size) != 2 or min(size) < 1:
            raise InputError(f"crop_size must be two numbers of pixels, such as [400, 400], not {size}.")
        self.size, self.grow = np.array(size), grow

    def __call__(self, data: Mapping) -> Data:
        if not any(self.key_iterator(data)):
            return dict(data)
        # Found once, since `body` may itself be among the keys.
        filled = slices_of(data["body"]).amax(0).nonzero().numpy()[:, ::-1]
        if not len(filled):
            raise InputError("The body is smaller than a pixel of the network. Check that the voxel size is in mm.")
        cropped = super().__call__({**data, "body_box": (filled.min(0), filled.max(0) + 1)})
        del cropped["body_box"]
        return cropped

    def _changes(self, data: Mapping, key: str) -> Data:
        (low, high), slices, shift = data["body_box"], slices_of(data[key]), np.eye(4)
        size = np.maximum(self.size, high - low + 2 * _MARGIN_PIXELS) if self.grow else self.size
        shift[:2, 3] = start = (low + high - size) // 2
        padding = np.column_stack([-start, start + size - slices.shape[:0:-1]]).ravel().tolist()
        padded = functional.pad(slices, padding, value=_fill(slices))  # Negative padding crops.
        cropped = from_slices(padded, np.asarray(data[key].affine) @ shift)
        return {key: cropped, "checks": [CROPPED_BODY()] if (high - low > size).any() else []}
