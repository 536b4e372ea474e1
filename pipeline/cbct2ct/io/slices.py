"""Prepared volumes, mapped from disk so that only the voxels that are used get read."""

from functools import lru_cache
from pathlib import Path

import nibabel
import numpy as np

from cbct2ct.errors import InputError


@lru_cache(maxsize=8192)
def _layout(path: Path, modified_ns: int) -> tuple[np.dtype, int, tuple[int, ...]]:
    with path.open("rb") as file:
        header = nibabel.Nifti1Header.from_fileobj(file)
    return header.get_data_dtype(), header.get_data_offset(), header.get_data_shape()[::-1]


def map_volume(path: Path) -> np.ndarray:
    """A read-only (z, y, x) view. Its pages are given back when the view is dropped."""
    try:
        dtype, offset, shape = _layout(path, path.stat().st_mtime_ns)
        with path.open("rb") as file:
            return np.asarray(np.memmap(file, dtype, "r", offset, shape))
    except (OSError, ValueError, nibabel.wrapstruct.WrapStructError, nibabel.spatialimages.HeaderDataError) as error:
        raise InputError(f"{path} is missing or damaged. Run `cbct2ct prepare` again.") from error
