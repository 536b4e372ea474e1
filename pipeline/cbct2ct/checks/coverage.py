"""How much of the patient a CBCT shows, and metal in it."""

import numpy as np
import SimpleITK as sitk

from cbct2ct.masks.axial import AxialStack
from cbct2ct.masks.morphology import erode
from cbct2ct.verdicts import Check, graded

# Slices with less of the widest field than this are the cone's ends.
FULL_FIELD_SHARE = 0.9
CUT_EDGE_MM, CUT_SLICES_SHARE = 40.0, 0.1
SHORTEST_MM = 60.0
METAL_HU, METAL_CC = 2800.0, 0.5


def full_slices(field: np.ndarray) -> np.ndarray:
    """Which slices of a (z, y, x) field of view are not narrowed by the cone."""
    areas = np.count_nonzero(field, axis=(1, 2))
    return areas >= FULL_FIELD_SHARE * areas.max()


def check_coverage(body: sitk.Image, field: sitk.Image, *, filled: bool) -> list[Check]:
    """`filled` says that the planning CT stands in for what the field leaves out."""
    stack = AxialStack.of(field)
    in_field, pixel_mm = stack.values > 0, stack.spacing_mm[1:].max()
    edge = in_field & ~erode(in_field, pixel_mm, stack.spacing_mm, border=False)
    cut = np.count_nonzero(edge & (stack.read(body) > 0), axis=(1, 2)) * pixel_mm > CUT_EDGE_MM
    full = full_slices(in_field)
    share, length_mm = cut[full].mean(), np.count_nonzero(full | ~cut & in_field.any(axis=(1, 2))) * stack.spacing_mm[0]
    consequence = (
        "The planning CT fills in the rest, so a change there is not seen."
        if filled
        else "The rest is air, so a dose through it is wrong. Give the planning CT with --ct to fill it in."
    )
    return [
        graded(
            "truncation",
            share,
            warn=CUT_SLICES_SHARE,
            fail=None,
            finding=f"The CBCT's field of view cuts off the body in {share:.0%} of its full slices.",
            advice=consequence,
        ),
        graded(
            "usable_length",
            length_mm,
            warn=SHORTEST_MM,
            fail=0,
            finding=f"The CBCT's usable length is {length_mm:.0f} mm, without the slices that the cone cuts.",
            advice=consequence,
        ),
    ]


def check_metal(sct: sitk.Image) -> Check:
    volume_cc = np.count_nonzero(sitk.GetArrayViewFromImage(sct) > METAL_HU) * np.prod(sct.GetSpacing()) / 1000
    finding = f"{volume_cc:.1f} cc is as dense as metal."
    advice = "Values round it are unreliable: override its density, and keep beams out of it."
    return graded("metal", volume_cc, warn=METAL_CC, fail=None, finding=finding, advice=advice)
