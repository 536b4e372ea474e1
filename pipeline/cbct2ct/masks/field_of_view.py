"""Where a scan holds measurements, as opposed to the constant that the scanner fills the rest with."""

import numpy as np
import SimpleITK as sitk

from cbct2ct.masks.axial import AxialStack
from cbct2ct.masks.morphology import convex_hulls

# No scale puts air this low, so such values are fill even when other padding surrounds them.
CERTAIN_FILL_HU = -1900
# The highest fill in use: -1000 in a scan that is stored 1024 too high.
HIGHEST_FILL_HU = 24
# Interpolating a constant in floating point leaves it this uneven.
FILL_TOLERANCE_HU = 0.01
CORNER_VOXELS = 3


def field_of_view(image: sitk.Image) -> sitk.Image:
    """1 where the scan has data: in each axial slice, the convex hull of all that is not fill.

    Every scanner's field is convex, so voxels inside it that happen to equal the fill (clipped air, gas, or water
    where the fill is 0) stay in. For a scan that is already masked, the field is the hull of the body.
    """
    stack = AxialStack.of(image)
    return stack.to_mask(convex_hulls(np.stack([_measured(plane) for plane in stack.values])))


def _measured(plane: np.ndarray) -> np.ndarray:
    if _is_constant(plane):
        return np.zeros(plane.shape, bool)
    measured = plane > CERTAIN_FILL_HU
    ends = (slice(CORNER_VOXELS), slice(-CORNER_VOXELS, None))
    corners = [plane[rows, columns] for rows in ends for columns in ends]
    for fill in {corner[0, 0].item() for corner in corners if _is_constant(corner)}:
        if CERTAIN_FILL_HU < fill <= HIGHEST_FILL_HU:
            measured &= plane != fill if plane.dtype.kind in "iu" else np.abs(plane - fill) > FILL_TOLERANCE_HU
    return measured


def _is_constant(values: np.ndarray) -> bool:
    return float(values.max()) - float(values.min()) <= FILL_TOLERANCE_HU
