"""Whether a planning CT has a CT's values, since a synthetic CT takes its own from it."""

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from cbct2ct.checks.images import CT_AIR, CT_BRIGHT, CT_CLIPPED, CT_TISSUE
from cbct2ct.core.axial import AxialStack, block_mean, block_shape
from cbct2ct.core.findings import Check
from cbct2ct.core.units import AIR_HU
from cbct2ct.masks.air_level import SAMPLE_MM, air_offset_hu
from cbct2ct.masks.field_of_view import CERTAIN_FILL_HU

# Fat is no darker than this, muscle and water no darker than that, and the bulk of a body or phantom no brighter.
LOWEST_FAT_HU, LOWEST_MUSCLE_HU, HIGHEST_BULK_HU = -125.0, 0.0, 100.0
# Contrast agent brightens lean tissue, but never fat.
BRIGHT_FAT_HU, BRIGHT_LEAN_HU = (-70.0, -30.0), 75.0
# A display window ends in this range, and a skeleton never does.
WINDOW_TOP_HU, _PILED_SHARE = (150.0, 500.0), 0.005
_SURVEYED_SLICES, _EVEN_HU, _LEAST_SAMPLES = 16, 60.0, 50


def check_ct_values(ct: sitk.Image, fov_mask: sitk.Image) -> list[Check]:
    """Measure the CT's air, fat and muscle, where the image is even."""
    stack = AxialStack.of(ct)
    every, block = max(len(stack.values) // _SURVEYED_SLICES, 1), (1, *block_shape(stack.spacing_mm[1:], SAMPLE_MM))
    hu = block_mean(stack.values[::every], block) + air_offset_hu(ct, fov_mask)
    measured = stack.read(fov_mask)[::every, :: block[1], :: block[2]] > 0
    is_even = ndimage.morphological_gradient(hu, (1, 3, 3)) < _EVEN_HU
    checks, tissue, air = [], hu[is_even & measured & (hu > AIR_HU / 2)], is_even & (hu <= AIR_HU / 2)
    # In a CT that was masked to the body, the fill is the only air.
    airs = [
        np.percentile(own, 25)
        for where in (measured, hu > CERTAIN_FILL_HU)
        if len(own := hu[air & where]) > _LEAST_SAMPLES
    ]
    if airs:
        air_hu = float(min(airs, key=lambda level: abs(level - AIR_HU)))
        checks.append(CT_AIR(abs(air_hu - AIR_HU), air_hu))
    if len(tissue) > _LEAST_SAMPLES:
        fat, bulk, lean, muscle = np.percentile(tissue, (10, 50, 75, 95))
        off_hu = max(
            LOWEST_FAT_HU - fat, LOWEST_MUSCLE_HU - muscle, bulk - HIGHEST_BULK_HU, fat - HIGHEST_BULK_HU / 2, 0
        )
        checks.append(CT_TISSUE(float(off_hu), fat, muscle))
        checks += [CT_BRIGHT(fat, lean)] * bool(BRIGHT_FAT_HU[0] < fat < BRIGHT_FAT_HU[1] and lean > BRIGHT_LEAN_HU)
    values = stack.values[::every]
    if WINDOW_TOP_HU[0] <= (top_hu := float(values.max())) < WINDOW_TOP_HU[1]:
        checks += [CT_CLIPPED(top_hu)] * bool((values == top_hu).sum() > _PILED_SHARE * (values > AIR_HU / 2).sum())
    return checks
