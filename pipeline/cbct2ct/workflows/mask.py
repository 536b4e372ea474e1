"""The body mask of one scan, from file to file."""

from dataclasses import replace
from pathlib import Path

from cbct2ct.core.process import job
from cbct2ct.errors import InputError
from cbct2ct.io.atomic import require_free
from cbct2ct.io.images import Scan, read_image, scan_checks, write_image
from cbct2ct.masks.field_of_view import field_of_view
from cbct2ct.outlines import FILE, THRESHOLD, Outline, find_body, is_method, resolve_method


@job("mask")
def mask(image: Path | str, out: Path | str, *, method: str | Path = THRESHOLD, overwrite: bool = False) -> Outline:
    """Outline the body in a CT or CBCT, without the couch.

    Args:
        image: an image file or a DICOM folder.
        out: the file for the mask, as 0 and 1 on the scan's own grid. `overwrite` replaces an earlier one.
        method: a method's name, or the path of a mask or an RTSTRUCT file.

    Example:
        >>> cbct2ct.mask("cbct/", "body.nii.gz").source
        'threshold'
    """
    (name, own_mask), scan = _method_or_file(method), Scan(Path(image))
    require_free(Path(out), inputs=(scan.path, own_mask.path if own_mask else None), overwrite=overwrite)
    hu = read_image(scan)
    outline = find_body(hu, field_of_view(hu), method=name, scan=scan, own_mask=own_mask)
    write_image(outline.mask, Path(out))
    checks = [check for one in (scan, own_mask) if one for check in scan_checks(one)]
    return replace(outline, checks=[*checks, *outline.checks])


def _method_or_file(method: str | Path) -> tuple[str, Scan | None]:
    if isinstance(method, Path) or (not is_method(method) and (Path(method).suffix or Path(method).exists())):
        return FILE, Scan(Path(method))
    if (name := resolve_method(method)) == FILE:
        raise InputError("Give the mask's file itself, as in --mask body.nii.gz.")
    return name, None
