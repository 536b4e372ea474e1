"""The patient's outline, whatever the scan's calibration."""

import numpy as np
import SimpleITK as sitk

from cbct2ct.errors import InputError
from cbct2ct.masks.air_level import Levels, measure_levels
from cbct2ct.masks.axial import AxialStack, block_mean, block_shape
from cbct2ct.masks.cavities import fill_cavities
from cbct2ct.masks.couch import without_couch
from cbct2ct.masks.field_of_view import field_of_view
from cbct2ct.masks.morphology import dilate, erode, label_in_slices, voxels_per_label

OPENING_MM = 6.0
CLOSING_MM = 4.0
# Shapes are judged on a grid this coarse; the skin is then placed on the scan's own.
WORKING_MM = 2.0
# Densities run from 0 for air to 1 for soft tissue.
SKIN_DENSITY = 0.5
SHADED_DENSITY = 0.25
# Shading changes density more slowly than this, and skin faster.
SHADING_PER_MM = 0.04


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
    levels = measure_levels(values, in_field, stack.spacing_mm)

    block = (1, *block_shape(stack.spacing_mm[1:], WORKING_MM))
    spacing_mm = stack.spacing_mm * block
    density = (block_mean(values, block) - levels.air) / levels.contrast
    inside = block_mean(in_field, block) > 0.999
    tissue = _tissue(density, inside, spacing_mm)
    body = without_couch(tissue, density, inside, spacing_mm, opening_mm=opening_mm)
    if not body.any() or _is_only_air(levels):
        raise InputError("The scan holds no body, only air or thin objects. Check that the right series was exported.")
    body = fill_cavities(body, density, inside, spacing_mm, closing_mm=closing_mm)

    step_mm = spacing_mm[1:].max()
    body |= dilate(body, 2 * step_mm, spacing_mm) & ~inside  # Blocks that the field's edge runs through.
    shaded = body & tissue & (density < SKIN_DENSITY)
    certain = erode(body | ~inside, step_mm, spacing_mm) & body | shaded
    possible = dilate(body, step_mm, spacing_mm)
    fine = _enlarge(possible, block, values.shape) & (values > levels.at(SKIN_DENSITY))
    return stack.to_mask((fine | _enlarge(certain, block, values.shape)) & in_field)


def _is_only_air(levels: Levels) -> bool:
    return levels.tissue < -750 and levels.contrast >= 1000


def _tissue(density: np.ndarray, inside: np.ndarray, spacing_mm: np.ndarray) -> np.ndarray:
    """All that is dense, and darker regions that fade into it with no skin between: a CBCT's shading and dark rim."""
    dense = (density > SKIN_DENSITY) & inside
    gentle = (density > SHADED_DENSITY) & inside
    for axis in (1, 2):
        along, valid, flat = (np.moveaxis(array, axis, 0) for array in (density, inside, gentle))
        flat[1:-1] &= (
            (np.abs(along[2:] - along[:-2]) < 2 * spacing_mm[axis] * SHADING_PER_MM) | ~valid[2:] | ~valid[:-2]
        )
    labels, count = label_in_slices(gentle)
    shaded = gentle & ~dense
    mostly_dense = voxels_per_label(labels, count, dense) > voxels_per_label(labels, count, shaded)
    dense[shaded] = mostly_dense[labels[shaded]]
    return dense


def _enlarge(mask: np.ndarray, block: tuple[int, ...], shape: tuple[int, ...]) -> np.ndarray:
    return mask.repeat(block[2], axis=2).repeat(block[1], axis=1)[:, : shape[1], : shape[2]]
