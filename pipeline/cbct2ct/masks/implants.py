"""Swabs soaked in contrast and intra-uterine devices: dense things in a planning CT that later go or move."""

from itertools import product

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from cbct2ct.core.axial import AxialStack
from cbct2ct.core.morphology import convex_hulls, dilate, erode

# Low enough to join a bone's cortex and marrow into one piece, and above enhancing soft tissue.
DENSE_HU = 150.0
LEAST_PEAK_HU = 400.0
LARGEST_ML = 80.0
# Shorter things are calcifications, seeds and clips.
LENGTH_MM = (15.0, 130.0)
# The vagina and uterus lie deep and near the midline; ribs, hips and skin markers do not.
LEAST_DEPTH_MM = 15.0
FARTHEST_FROM_MIDLINE_MM = 50.0
# What the CBCT shows of the CT's contrast, at most, where an object has gone. It shows most of a bone's.
MOST_CONTRAST_KEPT = 0.3
# A bone may lie this far from its place after a rigid registration, so it is looked for that far away.
MISFIT_MM = 4.0
SURROUND_MM = 6.0
BLUR_MM = 2.0
SOFT_TISSUE_HU = -200.0


def find_implants(ct: sitk.Image, cbct: sitk.Image, body: sitk.Image) -> sitk.Image:
    """1 on the voxels of the registered CT that show a swab or a device, and on their blurred edge.

    An object counts if it is dense, small, apart from the skeleton, deep near the midline, and missing from the
    same place in the CBCT. One that has not moved needs no replacing, and is left.
    """
    stack = AxialStack.of(ct)
    planned, daily, inside, spacing_mm = stack.values, stack.read(cbct), stack.read(body) > 0, stack.spacing_mm
    labels, _ = ndimage.label(planned > DENSE_HU, np.ones((3, 3, 3)))
    deep = erode(inside, LEAST_DEPTH_MM, spacing_mm)
    columns = inside.sum(axis=(0, 1))
    midline = columns @ np.arange(columns.size) / max(int(columns.sum()), 1)
    margins = np.ceil(SURROUND_MM / spacing_mm).astype(int)
    found = np.zeros_like(inside)
    for label, tight in enumerate(ndimage.find_objects(labels), start=1):
        off_midline_mm = abs((tight[2].start + tight[2].stop - 1) / 2 - midline) * spacing_mm[2]
        if off_midline_mm > FARTHEST_FROM_MIDLINE_MM or planned[tight].max() < LEAST_PEAK_HU:
            continue
        if not LENGTH_MM[0] <= (labels[tight].shape * spacing_mm).max() <= LENGTH_MM[1]:
            continue
        box = tuple(slice(max(s.start - m, 0), s.stop + m) for s, m in zip(tight, margins, strict=True))
        part = labels[box] == label
        if part.sum() * spacing_mm.prod() > LARGEST_ML * 1000 or not deep[box][part].all():
            continue
        if _has_gone(part, planned[box], daily[box], spacing_mm):
            # The hull takes in the air that a swab holds.
            found[box] |= dilate(convex_hulls(part), BLUR_MM, spacing_mm) & (part | (labels[box] == 0))
    return stack.to_mask(found)


def _has_gone(part: np.ndarray, planned: np.ndarray, daily: np.ndarray, spacing_mm: np.ndarray) -> bool:
    """Compares contrasts with the surrounding tissue, so that the CBCT's calibration and shading cancel."""
    surround = dilate(part, SURROUND_MM, spacing_mm) & (planned <= DENSE_HU) & (planned > SOFT_TISSUE_HU)
    peak = part & (planned >= LEAST_PEAK_HU)
    if not (surround.any() and peak.any()):
        return False
    voxels, last = np.argwhere(peak), np.array(peak.shape) - 1
    shifts = np.unique(np.round(np.array(list(product((-1, 0, 1), repeat=3))) * MISFIT_MM / spacing_mm), axis=0)
    brightest = max(daily[*np.clip(voxels + shift, 0, last).T].mean() for shift in shifts.astype(int))
    before, after = planned[peak].mean() - np.median(planned[surround]), brightest - np.median(daily[surround])
    return bool(after < MOST_CONTRAST_KEPT * before)
