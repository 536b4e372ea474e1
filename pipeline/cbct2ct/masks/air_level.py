"""The values of air and soft tissue in a scan that may not be in HU."""

from dataclasses import dataclass

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from cbct2ct.core.axial import AxialStack, block_mean, block_shape, whole_blocks
from cbct2ct.core.grids import AnyImage, as_float, as_itk
from cbct2ct.core.units import AIR_HU, HU_PER_ATTENUATION
from cbct2ct.errors import InputError
from cbct2ct.masks.field_of_view import field_of_view

SAMPLE_MM = 5.0
# Soft tissue is the brightest thing that is this thick: bones, metal and couches are thinner.
BULK_MM = 45.0
LEAST_BODY_SHARE = 0.01
TISSUE_SPREAD_HU = 250.0
# Less air than this is a few bubbles, whose values scatter has raised.
LEAST_AIR_SHARE = 0.005
USUAL_CONTRAST_HU = 700.0

# A scale is plainly shifted only if neither haze nor a wrong gain can explain its values.
HIGHEST_TISSUE_HU = 250.0
LOWEST_AIR_HU = -1150.0
LOW_TISSUE_HU = -150.0
LEAST_AIR_CONTRAST_HU = 550.0


@dataclass(frozen=True)
class Levels:
    """Air and soft tissue in the scan's own units. With no air in the field, air is put 1000 below tissue."""

    air: float
    tissue: float

    @property
    def contrast(self) -> float:
        """Tissue less air."""
        return self.tissue - self.air

    def widened(self) -> Levels:
        """Keep air well below tissue: in a field inside the body, the darkest part is a rim or hazy gas."""
        return Levels(air=min(self.air, self.tissue - USUAL_CONTRAST_HU), tissue=self.tissue)


def measure_levels(values: np.ndarray, fov_mask: np.ndarray, spacing_mm: np.ndarray) -> Levels:
    """Read the levels from a (z, y, x) stack and its boolean field of view."""
    block = block_shape(spacing_mm, SAMPLE_MM)
    every = max(1, min(block[0], len(values) // 8))
    inside = whole_blocks(fov_mask[::every], (1, *block[1:]))
    if not inside.any():
        raise InputError("The scan is blank: it holds no body. Check that the right series was exported.")
    samples = block_mean(values[::every], (1, *block[1:]))
    width = round(BULK_MM / SAMPLE_MM)
    bulk = ndimage.grey_opening(np.where(inside, samples, samples[inside].min()), (1, width, width))[inside]
    samples = samples[inside]
    raised = bulk[bulk > np.percentile(bulk, 1) + TISSUE_SPREAD_HU]
    plateau = np.percentile(raised if raised.size >= LEAST_BODY_SHARE * bulk.size else bulk, 75)
    tissue = float(np.median(samples[bulk >= plateau - TISSUE_SPREAD_HU]))
    dark = samples[samples < tissue - TISSUE_SPREAD_HU]
    has_air = dark.size >= LEAST_AIR_SHARE * samples.size
    return Levels(air=float(np.percentile(dark, 10)) if has_air else tissue + AIR_HU, tissue=tissue)


def air_offset_hu(image: AnyImage, fov_mask: AnyImage) -> float:
    """What to add to the values to put air near -1000 HU. Exactly 0 unless the scale is plainly shifted."""
    stack = AxialStack.of(image)
    levels = measure_levels(stack.values, stack.read(fov_mask) > 0, stack.spacing_mm)
    too_high = levels.tissue > HIGHEST_TISSUE_HU and levels.air > AIR_HU + HIGHEST_TISSUE_HU
    too_low = levels.air < LOWEST_AIR_HU and levels.tissue < LOW_TISSUE_HU
    if not (too_high or too_low):
        return 0.0
    shows_air = levels.contrast >= LEAST_AIR_CONTRAST_HU
    return float(round(AIR_HU - levels.air if shows_air else -levels.tissue))


# Tissue less air, beyond which no calibration error explains the values; and the least span of a scan in HU.
HIGHEST_CONTRAST_HU, LEAST_SPAN_HU = 2000.0, 400.0


def rescaled_to_hu(image: AnyImage, fov_mask: sitk.Image) -> tuple[sitk.Image, float] | None:
    """A scan on another scale altogether, such as 0 to 65535 or 0 to 1, roughly in HU; and the factor that it took."""
    stack = AxialStack.of(image)
    sparse = np.s_[:: max(len(stack.values) // 8, 1), ::4, ::4]
    values = stack.values[sparse]
    low, high = float(values.min()), float(values.max())
    is_narrow = low >= -1 and 0 < high - low < LEAST_SPAN_HU
    inside = (values if is_narrow else values[stack.read(fov_mask)[sparse] > 0]).ravel()
    if not inside.size or not (is_narrow or np.ptp(np.percentile(inside, (1, 90))) > HIGHEST_CONTRAST_HU):
        return None
    # Near enough for the usual search, which counts in HU.
    dark, bright = np.percentile(inside, (1, 90))
    factor = HU_PER_ATTENUATION / max(bright - dark, 1e-9)
    rough = (as_float(as_itk(image)) - float(dark)) * float(factor) + AIR_HU
    levels = measure_levels(stack.read(rough), stack.read(field_of_view(rough)) > 0, stack.spacing_mm)
    finer = HU_PER_ATTENUATION / levels.contrast
    if not is_narrow and HU_PER_ATTENUATION / (factor * finer) < HIGHEST_CONTRAST_HU:
        return None
    return (rough - levels.air) * finer + AIR_HU, float(factor * finer)
