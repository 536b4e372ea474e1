"""ITK transform files."""

from pathlib import Path

import SimpleITK as sitk

from cbct2ct.errors import Cbct2ctError, InputError
from cbct2ct.io.files import require_exists

_SUFFIXES = (".h5", ".hdf5", ".tfm", ".txt", ".mat")


def is_transform_file(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES


def read_transform(path: Path) -> sitk.Transform:
    require_exists(path)
    remedy = f"Give a 3D ITK transform ({', '.join(_SUFFIXES)}), as `cbct2ct register` or 3D Slicer saves it."
    try:
        transform = sitk.ReadTransform(str(path)) if is_transform_file(path) else None
    except RuntimeError:
        transform = None
    if transform is None or transform.GetDimension() != 3:
        raise InputError(f"{path} is not a transform. {remedy}")
    return transform


def write_transform(transform: sitk.Transform, path: Path) -> None:
    try:
        sitk.WriteTransform(transform, str(path))
    except RuntimeError as error:
        raise Cbct2ctError(
            f"Could not write to {path.parent}. Check its permissions and the free disk space."
        ) from error
