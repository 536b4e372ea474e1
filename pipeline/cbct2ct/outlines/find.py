"""One scan's body mask. The threshold outline checks every other source, and never stands in for one."""

from dataclasses import dataclass

import numpy as np
import SimpleITK as sitk

from cbct2ct.errors import Cbct2ctError, InputError
from cbct2ct.io import totalsegmentator
from cbct2ct.io.external import External, external_beside, external_in, is_structure_set
from cbct2ct.io.images import Scan, read_image
from cbct2ct.masks.air_level import air_offset_hu
from cbct2ct.masks.body import body_mask
from cbct2ct.masks.contours import rasterise
from cbct2ct.metrics.grids import on_grid_of
from cbct2ct.outlines.methods import EXTERNAL, FILE, TASK_OF_METHOD, THRESHOLD, resolve_method
from cbct2ct.units import AIR_HU

# A mask that nobody vouched for may hold a target or an organ, or belong to another scan.
LEAST_SHARE_OF_BODY, SHARE_WORTH_A_NOTE = 0.7, 0.97
LEAST_NETWORK_DICE, DICE_WORTH_A_NOTE = 0.9, 0.97


@dataclass(frozen=True)
class Outline:
    mask: sitk.Image  # 0 and 1 as uint8, on the scan's grid and within its field of view.
    source: str  # A method's canonical name. A case's own mask, image or structure set, is "file".
    note: str | None = None


def find_body(
    image: sitk.Image,
    field: sitk.Image,
    *,
    method: str,
    scan: Scan | None,
    own_mask: Scan | None = None,
    mask_by_name: bool = False,
    opening_mm: float,
    closing_mm: float,
) -> Outline:
    """The body in `image`, which was read from `scan`. `field` is its field of view.

    `own_mask`, an image or an RTSTRUCT file, wins under any method. `mask_by_name` says that it was only found beside
    the scan, so that it is refused if it is not plainly a body.
    """
    method = FILE if own_mask else resolve_method(method)
    if method == FILE and not own_mask:
        raise InputError(
            "The mask method is file, but this scan has no mask. Put one beside it as mask.nii.gz, name one in a "
            "manifest's mask column, or choose another method with --mask."
        )
    body = body_mask(image, field, opening_mm=opening_mm, closing_mm=closing_mm)
    if method == THRESHOLD:
        return Outline(body, THRESHOLD)
    field = field > 0
    field.CopyInformation(image)
    if own_mask and is_structure_set(own_mask.path):
        return _from_contours(external_in(own_mask.path, scan), field, body, source=FILE)
    if own_mask:
        remedy = f"If {own_mask} is not a body mask, rename it. If it is, list it in a manifest."
        given = _in_field(read_image(own_mask), field)
        return Outline(given, FILE, _shortfall(given, body, remedy if mask_by_name else None))
    if method == EXTERNAL:
        return _from_contours(external_beside(scan), field, body, source=EXTERNAL)
    return _from_network(image, field, body, method)


def _from_contours(external: External, field: sitk.Image, body: sitk.Image, *, source: str) -> Outline:
    mask = rasterise(external.structure.contours_mm, field) & field
    vouched_for = source == FILE and not external.doubt
    remedy = f"Check that {external.file} outlines this scan's body, or choose another method with --mask."
    notes = (external.doubt, _shortfall(mask, body, None if vouched_for else remedy))
    return Outline(mask, source, " ".join(filter(None, notes)) or None)


def _from_network(image: sitk.Image, field: sitk.Image, body: sitk.Image, method: str) -> Outline:
    # The network expects HU, with air and not the scanner's fill round the field.
    hu = sitk.Mask(sitk.Cast(image, sitk.sitkFloat32) + air_offset_hu(image, field), field, AIR_HU)
    mask = _in_field(totalsegmentator.segment(hu, TASK_OF_METHOD[method]), field)
    dice = 2 * _count(mask & body) / (_count(mask) + _count(body))
    finding = f"TotalSegmentator's mask and the threshold outline disagree (Dice {dice:.2f})."
    if dice < LEAST_NETWORK_DICE:
        raise Cbct2ctError(f"{finding} Give this case its own mask, or choose another task or method with --mask.")
    return Outline(mask, method, f"{finding} Look at the mask." if dice < DICE_WORTH_A_NOTE else None)


def _in_field(labels: sitk.Image, field: sitk.Image) -> sitk.Image:
    """The union of all labels."""
    mask = on_grid_of(field, labels, names=("CBCT", "mask")) > 0
    mask.CopyInformation(field)
    return mask & field


def _shortfall(mask: sitk.Image, body: sitk.Image, remedy: str | None) -> str | None:
    """A note if `mask` leaves out part of the body. With a `remedy`, a large part is an error."""
    if not _count(mask):
        raise InputError("The mask is empty inside the CBCT's field. Correct it, or leave it out.")
    share = _count(mask & body) / _count(body)
    shortfall = f"The mask holds only {share:.0%} of the body, and the rest becomes air."
    if remedy and share < LEAST_SHARE_OF_BODY:
        raise InputError(f"{shortfall} {remedy}")
    return shortfall if share < SHARE_WORTH_A_NOTE else None


def _count(mask: sitk.Image) -> int:
    return int(np.count_nonzero(sitk.GetArrayViewFromImage(mask)))
