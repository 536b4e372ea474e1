"""Gas, lungs and airways: the air that belongs to the body."""

import numpy as np

from cbct2ct.masks.morphology import Regions, convex_hulls, dilate, erode

# Air round a patient lies mostly outside the body's hull; a lung that the field cuts lies mostly within it.
POCKET_HULL_SHARE = 0.5
# A masked scan's field is the body's hull, so there the gap between the legs is a pocket too. It is told from a
# lung by being empty, and from gas by its width.
LUNG_DENSITY = 0.05
GAS_LENGTH_MM = 50.0


def fill_cavities(
    body: np.ndarray, density: np.ndarray, inside: np.ndarray, spacing_mm: np.ndarray, *, closing_mm: float
) -> np.ndarray:
    """`body` with its cavities. Slices are filled one by one, so the scan's ends open nothing."""
    sealed = erode(dilate(body, closing_mm, spacing_mm), closing_mm, spacing_mm) & inside
    air = Regions(inside & ~sealed)
    hull = convex_hulls(sealed)
    enclosed = air.share(field_edge(inside, spacing_mm)) == 0
    cut_lung = air.share(hull & (density > LUNG_DENSITY)) > POCKET_HULL_SHARE
    cut_gas = (air.share(hull) > POCKET_HULL_SHARE) & (air.lengths_mm(spacing_mm) < GAS_LENGTH_MM)
    return sealed | air.select(enclosed | cut_lung | cut_gas)


def field_edge(inside: np.ndarray, spacing_mm: np.ndarray) -> np.ndarray:
    """Air that reaches this is not enclosed."""
    return ~erode(inside, spacing_mm[1:].max(), spacing_mm, border=False)
