"""Where a scan holds measurements, as opposed to the constant that the scanner fills the rest with."""

import numpy as np
import SimpleITK as sitk

from cbct2ct.core.axial import AxialStack
from cbct2ct.core.grids import AnyImage
from cbct2ct.core.morphology import convex_hulls

# No scale puts air this low, so such values are fill even when other padding surrounds them.
CERTAIN_FILL_HU = -1900
# The highest fill in use: -1000 in a scan that is stored 1024 too high.
HIGHEST_FILL_HU = 24
# Interpolating a constant in floating point leaves it this uneven.
FILL_TOLERANCE_HU = 0.01
CORNER_VOXELS = 3


def field_of_view(image: AnyImage) -> sitk.Image:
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


AIR_RANGE_HU = (-1100.0, -900.0)
# A scanner's field is a box, or at least this much of its edge lies on one circle or on the matrix's border.
BOX_SHARE, ROUND_SHARE = 0.9, 0.5
# No skin stays this close to a circle round the scanner's axis for this long.
ON_CIRCLE_MM, CUT_MM = 1.5, 120.0
_CENTRING_STEPS = 2000


def with_clean_air(image: AnyImage, fov_mask: sitk.Image) -> sitk.Image:
    """`fov_mask`, and the air round it if it has a body's shape and not a scanner's.

    Otherwise a planning CT would fill in from the skin outwards, and hide the weight that the patient has lost.
    """
    stack = AxialStack.of(image)
    hulls, pixel_mm = stack.read(fov_mask) > 0, stack.spacing_mm[1:]
    widest = int(np.count_nonzero(hulls, axis=(1, 2)).argmax())
    fill_hu = stack.values[widest][~hulls[widest]]
    if not (hulls[widest].any() and fill_hu.size and AIR_RANGE_HU[0] <= np.median(fill_hu) <= AIR_RANGE_HU[1]):
        return fov_mask
    edge, shape = _edge(hulls[widest]), np.array(hulls.shape[1:])
    centre = _enclosing_centre(edge * pixel_mm) / pixel_mm
    is_scanners = _on_circle(edge, centre, pixel_mm)[0] | ((edge == 0) | (edge == shape - 1)).any(axis=1)
    if hulls[widest].sum() >= BOX_SHARE * np.prod(np.ptp(edge, axis=0) + 1) or is_scanners.mean() >= ROUND_SHARE:
        return fov_mask
    pixels = np.moveaxis(np.indices(hulls.shape[1:]), 0, -1)
    for hull in (each for each in hulls if each.any()):
        edge = _edge(hull)
        hull[:] = True
        for axis in ((shape - 1) / 2, centre):  # Where the field or its cone does cut the body, it leaves an arc.
            on_circle, radius_mm = _on_circle(edge, axis, pixel_mm)
            if on_circle.sum() * pixel_mm.mean() >= CUT_MM:
                hull[:] = np.linalg.norm((pixels - axis) * pixel_mm, axis=-1) <= radius_mm
                break
    return stack.to_mask(hulls)


def _edge(hull: np.ndarray) -> np.ndarray:
    padded = np.pad(hull, 1)
    return np.argwhere(hull & ~(padded[:-2, 1:-1] & padded[2:, 1:-1] & padded[1:-1, :-2] & padded[1:-1, 2:]))


def _on_circle(edge: np.ndarray, centre: np.ndarray, pixel_mm: np.ndarray) -> tuple[np.ndarray, float]:
    """Which pixels lie on the smallest circle about `centre` that holds them all, and its radius."""
    radii_mm = np.linalg.norm((edge - centre) * pixel_mm, axis=1)
    return radii_mm > radii_mm.max() - max(ON_CIRCLE_MM, 1.2 * pixel_mm.max()), float(radii_mm.max())


def _enclosing_centre(points: np.ndarray) -> np.ndarray:
    """Of the smallest circle round `points`, by ever shorter steps towards the furthest (Badoiu and Clarkson)."""
    places = points @ [1, 1j]
    centre = places.mean()
    for step in range(_CENTRING_STEPS):
        centre += (places[np.abs(places - centre).argmax()] - centre) / (step + 2)
    return np.array([centre.real, centre.imag])
