"""The map of doubt: where a synthetic CT may be wrong, and why."""

import numpy as np
import SimpleITK as sitk

from cbct2ct.checks.images import DOUBT
from cbct2ct.core.axial import AxialStack, enlarged
from cbct2ct.core.findings import Check
from cbct2ct.core.grids import AnyImage, like
from cbct2ct.core.morphology import opened
from cbct2ct.core.units import DEPARTS, HU_PER_ATTENUATION, TOO_LITTLE_DATA, UNCERTAIN
from cbct2ct.registration.differences import AnatomyComparison

# The network's own expected error, or an ensemble's spread, that counts as doubt. Along a thin edge less does:
# most of its voxels are nearly right, and a few far off.
UNCERTAIN_HU, UNCERTAIN_EDGE_HU = 40.0, 22.0
# A result departs if it lies this far outside the range between the two scans. Scatter takes up to this share of a
# CBCT's contrast, and giving that back is no departure.
DEPARTS_HU, LOST_CONTRAST = 100.0, 0.45
# Doubt that is thinner than twice this is mostly an edge whose place is a fraction of a voxel off.
PATCH_RADIUS_MM = 3.0


def doubt_map(
    both: AnatomyComparison, body: AnyImage, *, planned: np.ndarray | None, errors_hu: list[AnyImage]
) -> np.ndarray:
    """The kind of doubt in each voxel of the CBCT's grid, or 0.

    `both` compares the CBCT with the result. `planned` is the planning CT on its grid, NaN where it has no data.
    """
    stack = AxialStack.of(body)
    departs = both.thick(
        np.stack([*map(_departs, both.ct, both.cbct, both.cbct if planned is None else planned, strict=True)])
    )
    marked = stack.to_mask(enlarged(departs, both.block, stack.values.shape) & (stack.values > 0))
    doubt = sitk.GetArrayFromImage(marked) * np.uint8(DEPARTS)
    for error_hu in map(stack.read, errors_hu):
        slight = error_hu > UNCERTAIN_EDGE_HU
        marked = stack.to_mask((error_hu > UNCERTAIN_HU) | slight & ~opened(slight, PATCH_RADIUS_MM, stack.spacing_mm))
        np.maximum(doubt, np.asarray(marked) * np.uint8(UNCERTAIN), out=doubt)
    return doubt


def _departs(result: np.ndarray, cbct: np.ndarray, planned: np.ndarray) -> np.ndarray:
    beyond = np.maximum(np.fmin(cbct, planned) - result, result - np.fmax(cbct, planned))
    return beyond > DEPARTS_HU / HU_PER_ATTENUATION + LOST_CONTRAST * np.abs(result - 1)


def patches(doubt: AnyImage) -> sitk.Image:
    """1 where doubt is more than a thin edge."""
    stack = AxialStack.of(doubt)
    found = stack.values > 0
    marked = found.any(axis=(1, 2))  # Most slices can be the planning CT's.
    found[marked] = opened(found[marked], PATCH_RADIUS_MM, stack.spacing_mm)
    return stack.to_mask(found)


def check_doubt(doubt: np.ndarray, body: AnyImage) -> Check:
    """Measure the patches in the `body`, on whose grid the `doubt` lies. Gaps in the data have checks of their own."""
    inside = np.asarray(body) > 0
    found = patches(like((inside & (doubt != TOO_LITTLE_DATA)) * doubt, body))
    count = int(np.count_nonzero(np.asarray(found)))
    return DOUBT(100 * count / max(int(np.count_nonzero(inside)), 1), count * np.prod(body.GetSpacing()) / 1000)
