"""The body mask of one scan, from file to file."""

from pathlib import Path

import SimpleITK as sitk

from cbct2ct.errors import InputError
from cbct2ct.io.images import read_image, write_image
from cbct2ct.masks.body import body_mask


def mask(image: Path, out: Path, *, overwrite: bool = False) -> sitk.Image:
    """Write the body mask of a CT or CBCT to `out`, as 0 and 1 on the scan's own grid, and return it."""
    if out.exists() and image.exists() and out.samefile(image):
        raise InputError(f"{out} is the scan itself. Choose another file for the mask.")
    if out.exists() and not overwrite:
        raise InputError(f"{out} already exists. Choose another file, or replace it with --overwrite.")
    body = body_mask(read_image(image))
    write_image(body, out)
    return body
