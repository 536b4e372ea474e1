"""The patient's outline, whatever the scan's calibration."""

import numpy as np
import SimpleITK as sitk

from cbct2ct.errors import InputError
from cbct2ct.masks.air_level import measure_levels
from cbct2ct.masks.axial import AxialStack, block_mean, block_shape
from cbct2ct.masks.cavities import fill_cavities
from cbct2ct.masks.couch import without_couch
from cbct2ct.masks.field_of_view import field_of_view
from cbct2ct.masks.morphology import dilate, erode
from cbct2ct.masks.tissue import DENSE, end_slice_gains, find_tissue

OPENING_MM = 6.0
CLOSING_MM = 4.0
# Shapes are judged on a grid this coarse; the skin is then placed on the scan's own.
WORKING_MM = 2.0
# Densities run from 0 for air to 1 for soft tissue. The skin lies half-way up from the haze beside it.
SKIN_DENSITY = 0.55
LOWEST_TISSUE_HU = -750.0


def body_mask(
    image: sitk.Image,
    field: sitk.Image | None = None,
    *,
    opening_mm: float = OPENING_MM,
    closing_mm: float = CLOSING_MM,
) -> sitk.Image:
    """1 inside the skin and the field of view, gas and lungs included, without the couch.

    `opening_mm` is the radius of the erosion and dilation that parts the body from the couch; small parts that it
    takes off, such as ears, are put back. `closing_mm` is the radius that seals nostrils and smooths the outline.
    """
    if not (0 <= opening_mm < np.inf and 0 <= closing_mm < np.inf):
        raise InputError(f"opening_mm and closing_mm must be 0 or more, not {opening_mm} and {closing_mm}.")
    stack = AxialStack.of(image)
    values, in_field = stack.values, stack.read(field_of_view(image) if field is None else field) > 0
    levels = measure_levels(values, in_field, stack.spacing_mm).widened()

    block = (1, *block_shape(stack.spacing_mm[1:], WORKING_MM))
    spacing_mm = stack.spacing_mm * block
    density = (block_mean(values, block) - levels.air) / levels.contrast
    inside = block_mean(in_field, block) > 0.999
    gains = end_slice_gains(density, inside)
    density /= gains
    tissue = find_tissue(density, inside, spacing_mm)
    body = without_couch(tissue, density, inside, spacing_mm, opening_mm=opening_mm)
    if not body.any() or levels.tissue < LOWEST_TISSUE_HU:
        raise InputError("The scan holds no body, only air or thin objects. Check that the right series was exported.")
    body = fill_cavities(body, density, inside, spacing_mm, closing_mm=closing_mm)

    step_mm = spacing_mm[1:].max()
    # The field's edge is not skin: the body runs right up to it.
    at_edge = dilate(body, step_mm, spacing_mm) & ~inside
    shaded = body & tissue & (density < DENSE)
    certain = erode(body | ~inside, step_mm, spacing_mm) & body | shaded | at_edge
    possible = dilate(body | at_edge, step_mm, spacing_mm)
    fine = _enlarge(possible, block, values.shape) & (values > levels.air + SKIN_DENSITY * levels.contrast * gains)
    return stack.to_mask((fine | _enlarge(certain, block, values.shape)) & in_field)


def _enlarge(mask: np.ndarray, block: tuple[int, ...], shape: tuple[int, ...]) -> np.ndarray:
    return mask.repeat(block[2], axis=2).repeat(block[1], axis=1)[:, : shape[1], : shape[2]]
