"""The body mask of one scan, from file to file."""

import logging
from pathlib import Path

import SimpleITK as sitk

from cbct2ct.errors import InputError
from cbct2ct.io.atomic import require_free
from cbct2ct.io.images import Scan, read_image, write_image
from cbct2ct.masks.body import CLOSING_MM, OPENING_MM
from cbct2ct.masks.field_of_view import field_of_view
from cbct2ct.outlines import find_body, is_method, resolve_method
from cbct2ct.outlines.methods import FILE, THRESHOLD

logger = logging.getLogger(__name__)


def mask(image: Path, out: Path, *, method: str | Path = THRESHOLD, overwrite: bool = False) -> sitk.Image:
    """Write the body mask of a CT or CBCT to `out`, as 0 and 1 on the scan's own grid, and return it.

    `method` is a method's name, or the path of a mask or an RTSTRUCT file.
    """
    name, own_mask = _method_or_file(method)
    require_free(out, inputs=(image, own_mask.path if own_mask else None), overwrite=overwrite)
    scan = read_image(image)
    outline = find_body(
        scan,
        field_of_view(scan),
        method=name,
        scan=Scan(image),
        own_mask=own_mask,
        opening_mm=OPENING_MM,
        closing_mm=CLOSING_MM,
    )
    logger.info("Body mask: %s.", outline.source)
    if outline.note:
        logger.warning("%s", outline.note)
    write_image(outline.mask, out)
    return outline.mask


def _method_or_file(method: str | Path) -> tuple[str, Scan | None]:
    if isinstance(method, Path) or (not is_method(method) and (Path(method).suffix or Path(method).exists())):
        return FILE, Scan(Path(method))
    if (name := resolve_method(method)) == FILE:
        raise InputError("Give the mask's file itself, as in --mask body.nii.gz.")
    return name, None
