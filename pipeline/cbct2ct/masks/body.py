"""The patient's outline, whatever the scan's calibration."""

import numpy as np
import SimpleITK as sitk

from cbct2ct.core.axial import AxialStack, block_mean, block_shape, enlarged, index_ranges, whole_blocks
from cbct2ct.core.grids import AnyImage
from cbct2ct.core.morphology import dilate, erode
from cbct2ct.core.units import to_hu
from cbct2ct.errors import InputError
from cbct2ct.masks.air_level import Levels, measure_levels
from cbct2ct.masks.couch import fill_cavities, without_couch
from cbct2ct.masks.field_of_view import field_of_view
from cbct2ct.masks.surroundings import without_bars
from cbct2ct.masks.tissue import DENSE, couch_shell, end_slice_gains, smooth_tissue, under_skin

OPENING_MM = 6.0
CLOSING_MM = 4.0
# Shapes are judged on a grid this coarse; the skin is then placed on the scan's own.
WORKING_MM = 2.0
# A couch top's shell, and the air trapped above it, reach no further than this into the coarse outline.
COUCH_REACH_MM = 6.0
LOWEST_TISSUE_HU = -750.0


def body_mask(
    image: AnyImage,
    fov_mask: AnyImage | None = None,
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
    values, in_fov = stack.values, stack.read(field_of_view(image) if fov_mask is None else fov_mask) > 0
    levels = measure_levels(values, in_fov, stack.spacing_mm).widened()

    box = _box_round(in_fov)
    body = np.zeros(in_fov.shape, bool)
    if levels.tissue > LOWEST_TISSUE_HU:
        body[box] = _outline(values[box], in_fov[box], stack.spacing_mm, levels, opening_mm, closing_mm)
    if not body.any():
        raise InputError("The scan holds no body, only air or thin objects. Check that the right series was exported.")
    return stack.to_mask(body)


def _outline(
    values: np.ndarray, in_fov: np.ndarray, voxel_mm: np.ndarray, levels: Levels, opening_mm: float, closing_mm: float
) -> np.ndarray:
    block = (1, *block_shape(voxel_mm[1:], WORKING_MM))
    spacing_mm = voxel_mm * block
    inside = whole_blocks(in_fov, block)
    intensity = block_mean(values, block)
    intensity -= levels.air
    intensity /= levels.contrast
    gains = end_slice_gains(intensity, inside)
    intensity /= gains

    smooth = smooth_tissue(intensity, inside, spacing_mm)
    body = without_couch(smooth | inside & (intensity > DENSE), intensity, inside, spacing_mm, opening_mm=opening_mm)
    body = without_bars(body, to_hu(intensity), spacing_mm)
    body = fill_cavities(body, intensity, inside, spacing_mm, closing_mm=closing_mm)

    step_mm = spacing_mm[1:].max()
    possible = dilate(body, step_mm, spacing_mm)
    # The field's edge is not skin: the body runs up to it, through voxels that are blended with the fill.
    contact = possible & dilate(~inside, step_mm, spacing_mm)
    at_edge = contact | dilate(contact, step_mm, spacing_mm) & ~inside
    certain = body & (erode(body | ~inside, step_mm, spacing_mm) | smooth)

    shell = couch_shell(values, in_fov & ~enlarged(possible, block, values.shape), levels, voxel_mm)
    rows = shell.level_rows(*np.ogrid[: values.shape[1], : values.shape[2] : block[2]])
    in_shell = ~whole_blocks((shell.ridge == 0).take(rows, axis=1), (1, block[1], 1))
    at_couch = in_shell | dilate(in_shell, COUCH_REACH_MM, spacing_mm) & ~(smooth & (intensity > DENSE))
    certain = (certain | at_edge) & (~at_couch | erode(body, COUCH_REACH_MM, spacing_mm))

    del intensity
    skin = under_skin(
        values, enlarged(possible & ~certain, block, values.shape), levels, gains=gains.ravel(), shell=shell
    )
    mask = enlarged(certain, block, values.shape)
    mask[skin] = True
    mask &= in_fov
    return mask


def _box_round(fov_mask: np.ndarray) -> tuple[slice, ...]:
    """The field's box, with a margin that keeps its edge in view."""
    return tuple(slice(max(first - 1, 0), last + 2) for first, last in index_ranges(fov_mask))
