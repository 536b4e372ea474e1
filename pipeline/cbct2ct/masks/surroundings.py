"""What lies on the patient and stays in the image: a bolus, and an immobilisation shell. The couch does not."""

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from cbct2ct.core.axial import AxialStack, block_mean, block_shape, enlarged, whole_blocks
from cbct2ct.core.grids import AnyImage
from cbct2ct.core.morphology import Regions, dilate, opened
from cbct2ct.masks.air_level import measure_levels
from cbct2ct.masks.field_of_view import CERTAIN_FILL_HU

SHELL_REACH_MM, SKIN_BLUR_MM = 10.0, 2.0
# The patient sinks this far into the couch, or is joined to this much of its top.
COUCH_TOP_MM = 8.0
COUCH_DEPTH_MM, COUCH_ABOVE_HU = 60.0, -700.0
# A bolus is nearly as dense as tissue and thicker than a shell. It comes this near the skin, and bridges wider gaps.
BOLUS_INTENSITY, BOLUS_GAP_MM, BOLUS_REACH_MM, _WORKING_MM = 0.6, 15.0, 50.0, 2.0
_LEAST_BOLUS_MM = 20.0
_UNDERSIDE_SHARE, _LEAST_COUCH_MM2 = 0.25, 150.0
# A bar across the couch is shorter than this along the patient, and wider than that.
_BAR_MM, _BAR_WIDTH_MM, _BAR_RADIUS_MM = 30.0, 80.0, 2.0


def couch_rows(values: np.ndarray, inside: np.ndarray, spacing_mm: np.ndarray) -> slice:
    """The rows of a (z, y, x) stack from the couch's top downwards, on whichever side of the body `inside` it is."""
    rows = inside.max(axis=2)
    if not len(rows := rows[rows.any(axis=1)]):
        return slice(0)
    front = int(np.percentile(rows.argmax(axis=1), 25))
    back = rows.shape[1] - int(np.percentile(rows[:, ::-1].argmax(axis=1), 25))
    top, depth = (round(mm / spacing_mm[1]) for mm in (COUCH_TOP_MM, COUCH_DEPTH_MM))
    # A shell hugs the body, and a couch runs on beyond it.
    matter = (values[::4] > COUCH_ABOVE_HU) & ~dilate(inside[::4], SHELL_REACH_MM, spacing_mm)
    dense_mm2 = matter.sum(axis=(0, 2)) * spacing_mm[1:].prod() / len(matter)
    before, behind = (dense_mm2[max(start, 0) : start + depth + top].sum() for start in (front - depth, back - top))
    lies_prone = before > max(2 * behind, _LEAST_COUCH_MM2)
    return slice(front + top) if lies_prone else slice(max(back - top, 0), None)


def without_bars(body: np.ndarray, values: np.ndarray, spacing_mm: np.ndarray) -> np.ndarray:
    """The (z, y, x) `body` without a board's end or an indexing bar, which in one slice look like a part of it."""
    rows = couch_rows(values, body, spacing_mm)
    low = body[:, rows]
    if not low.any():
        return body
    reach = max(round(_BAR_MM / 2 / spacing_mm[0]), 1)
    longer = np.pad(low, ((reach, reach), (0, 0), (0, 0)), mode="edge")  # The body goes on beyond the scan.
    lasting = ndimage.grey_opening(longer, (2 * reach + 1, 1, 1))[reach:-reach]
    bars, parts = Regions(opened(low & ~lasting, _BAR_RADIUS_MM, spacing_mm)), Regions(low)
    found = dilate(bars.select(bars.lengths_mm(spacing_mm) > _BAR_WIDTH_MM), 3 * _BAR_RADIUS_MM, spacing_mm)
    trunk = np.zeros_like(low)
    trunk[:, 0 if rows.stop is None else -1] = True
    loose = parts.select((parts.share(trunk) == 0) & (parts.share(lasting) == 0))
    body = body.copy()
    body[:, rows] &= ~(found & ~lasting | loose)
    return body


def with_bolus(image: AnyImage, body: sitk.Image) -> sitk.Image:
    """`body`, with any bolus that lies on it, even where that stands off the skin."""
    stack = AxialStack.of(image)
    values, inside = stack.values, stack.read(body) > 0
    block = (1, *block_shape(stack.spacing_mm[1:], _WORKING_MM))
    coarse, spacing_mm, clear = block_mean(values, block), stack.spacing_mm * block, whole_blocks(~inside, block)
    levels = measure_levels(coarse, coarse > CERTAIN_FILL_HU, spacing_mm).widened()
    matter = clear & (coarse > levels.air + BOLUS_INTENSITY * levels.contrast)
    matter &= ~_couch_side(coarse, ~clear, spacing_mm)
    if not matter.any():
        return body
    parts = Regions(
        matter & ~dilate(~clear, spacing_mm[1:].max(), spacing_mm) & dilate(~clear, BOLUS_REACH_MM, spacing_mm)
    )
    is_bolus = (parts.lengths_mm(spacing_mm) > _LEAST_BOLUS_MM) & (
        parts.share(dilate(~clear, BOLUS_GAP_MM, spacing_mm)) > 0
    )
    if not is_bolus.any():
        return body
    bolus = dilate(parts.select(is_bolus), 2 * spacing_mm[1:].max(), spacing_mm)
    return stack.to_mask(inside | enlarged(bolus, block, inside.shape) & (values > levels.air + levels.contrast / 2))


def with_surroundings(image: AnyImage, body: AnyImage) -> sitk.Image:
    """`body`, widened to hold an immobilisation shell, but not downwards into the couch."""
    stack = AxialStack.of(image)
    inside, spacing_mm = stack.read(body) > 0, stack.spacing_mm
    near = dilate(inside, SHELL_REACH_MM, spacing_mm) & ~_couch_side(stack.values, inside, spacing_mm)
    return stack.to_mask(near | dilate(inside, SKIN_BLUR_MM, spacing_mm))


def _couch_side(values: np.ndarray, inside: np.ndarray, spacing_mm: np.ndarray) -> np.ndarray:
    """Where anything that is not the body must be the couch, or what lies between the two."""
    rows, side = couch_rows(values, inside, spacing_mm), np.zeros_like(inside)
    side[:, rows] = True
    # The back is not level, and nor is every couch: what lies right under the body carries it.
    down = np.s_[:, :: 1 if rows.stop is None else -1]
    if len(filled := np.flatnonzero(inside[down].any(axis=(0, 2)))):
        low = round(filled[-1] - _UNDERSIDE_SHARE * (filled[-1] - filled[0]))
        under = np.zeros_like(inside[:, 0])
        for row in range(low, inside.shape[1]):  # Several times as fast as `accumulate` along this axis.
            under |= inside[down][:, row]
            side[down][:, row] |= under
    return side
