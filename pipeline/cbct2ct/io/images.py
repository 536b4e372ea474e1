"""Images in and out. Whatever is read here is 3D, float32 and finite, on a rectangular grid in LPS."""

from pathlib import Path

import SimpleITK as sitk

from cbct2ct.errors import Cbct2ctError, InputError, LimitError
from cbct2ct.io.atomic import atomic_file
from cbct2ct.io.files import image_suffix, require_exists
from cbct2ct.io.itk_formats import itk_grid, read_with_itk, write_with_itk
from cbct2ct.io.nifti import nifti_grid, read_nifti, write_nifti
from cbct2ct.io.scan import Scan

__all__ = ["Scan", "read_image", "size_error", "write_image"]

_NIFTI = (".nii", ".nii.gz")


def read_image(source: Scan | Path) -> sitk.Image:
    """Read a scan, a NIfTI, MetaImage or NRRD file, or the one CT series in a DICOM folder or zip."""
    scan = source if isinstance(source, Scan) else Scan(Path(source))
    require_exists(scan.path)
    suffix = image_suffix(scan.path.name)
    if scan.series or not suffix or scan.path.is_dir():
        from cbct2ct.io.dicom import reader  # pydicom is slow to import.

        return reader.read_series(scan.series) if scan.series else reader.read_only_series(scan.path)
    try:
        return read_nifti(scan.path) if suffix in _NIFTI else read_with_itk(scan.path)
    except OSError as error:
        raise InputError(f"{scan} could not be read ({error.strerror}). Check the file and its permissions.") from error


def size_error(scan: Scan) -> LimitError | None:
    """From the header alone. Any other fault is left for `read_image` to find."""
    if scan.series:
        return LimitError(f"{scan.path}: {scan.series.fault}") if scan.series.oversized else None
    try:
        if suffix := scan.path.is_file() and image_suffix(scan.path.name):
            (nifti_grid if suffix in _NIFTI else itk_grid)(scan.path)
    except (InputError, OSError) as error:
        return error if isinstance(error, LimitError) else None
    return None


def write_image(image: sitk.Image, path: Path) -> None:
    """Write `image` whole or not at all, in its own pixel type and in the format that the name gives."""
    suffix = image_suffix(path.name)
    if suffix not in (*_NIFTI, ".mha", ".nrrd") or path.is_dir():
        raise InputError(
            f"{path} cannot be written as an image. Give a file name that ends in .nii.gz, .nii, .mha or .nrrd."
        )
    try:
        with atomic_file(path) as partial:
            if suffix in _NIFTI and image.GetDimension() == 3 and image.GetNumberOfComponentsPerPixel() == 1:
                write_nifti(image, partial)
            else:
                write_with_itk(image, partial, name=path)
    except OSError as error:
        raise Cbct2ctError(
            f"{path} could not be written ({error.strerror}). Check the free disk space and the folder's permissions."
        ) from error
