"""Single-file NIfTI, through nibabel: ITK reads NaN and a cut-off file as zeros, and can write half a file."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
import SimpleITK as sitk
from isal import igzip
from nibabel.arrayproxy import ArrayProxy
from nibabel.spatialimages import HeaderDataError
from nibabel.wrapstruct import WrapStructError

from cbct2ct.checks.inputs import GEOMETRY_CONFLICT
from cbct2ct.core.findings import Check
from cbct2ct.core.grids import LPS_TO_RAS, Grid, as_float, ras_affine
from cbct2ct.core.process import silent_logger
from cbct2ct.errors import InputError
from cbct2ct.io.files import DEFLATE_ERROR, GZIP_MAGIC
from cbct2ct.io.grid import checked_grid, require_finite, volume_size

_MM_PER_UNIT = {1: 1000.0, 3: 0.001}
_MAX_GZIP_RATIO = 1032
_MOST_AXES_DIFFER = 0.02  # About a degree.
_DAMAGE = (EOFError, ValueError, KeyError, OverflowError, HeaderDataError, WrapStructError, igzip.BadGzipFile)


def read_nifti(path: Path) -> sitk.Image:
    """Read the voxels, scaled once, in float32."""
    with _opened(path) as (header, stream):
        grid, stored = _grid(header, path), header.get_data_dtype()
        _conflict_mm(header, path)
        most_bytes = path.stat().st_size * (_MAX_GZIP_RATIO if isinstance(stream, igzip.IGzipFile) else 1)
        if np.prod(grid.size) * stored.itemsize > most_bytes:
            raise EOFError  # Before memory is spent on voxels that the file cannot hold.
        proxy = ArrayProxy(stream, header, mmap=False)
        is_plain = (proxy.slope, proxy.inter) == (1, 0) and stored.isnative and stored.kind != "f"
        with np.errstate(all="ignore"):
            voxels = np.asarray(proxy, None if is_plain else np.float32).T.reshape(grid.size[::-1])
        stream.read(1)  # Reaching the end is what checks the gzip checksum.
    if not is_plain:
        require_finite(voxels, name=path)
    return as_float(grid.image(voxels))


def nifti_checks(path: Path) -> list[Check]:
    """What the header gives cause to say. A header that cannot be used is an error."""
    with _opened(path) as (header, _):
        _grid(header, path)
        return [GEOMETRY_CONFLICT(path.name, mm)] if (mm := _conflict_mm(header, path)) else []


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, Any]]:
    try:
        with path.open("rb") as file:
            stream: Any = igzip.IGzipFile(fileobj=file) if file.peek(2).startswith(GZIP_MAGIC) else file
            yield _header(stream.read(nibabel.Nifti2Header.sizeof_hdr), path), stream
    except (*_DAMAGE, DEFLATE_ERROR, OSError) as error:
        if isinstance(error, OSError) and error.errno:  # nibabel's own, for too few bytes, has none.
            raise
        raise InputError(f"{path} is truncated or damaged. Copy or export it again.") from error


def _header(start: bytes, path: Path) -> Any:
    for kind in nibabel.Nifti1Header, nibabel.Nifti2Header:
        if kind.may_contain_header(start):
            header = kind(start[: kind.sizeof_hdr], check=False)
            header.check_fix(silent_logger(), error_level=sys.maxsize)
            header.set_data_offset(max(header.get_data_offset(), kind.single_vox_offset))
            if header.get_data_dtype().kind not in "iuf":
                raise InputError(f"{path} holds colours or complex numbers. Give an image of CT numbers.")
            if header["magic"] == kind.single_magic:
                return header
    raise InputError(f"{path} is not a NIfTI file, or is damaged. Copy or export it again.")


def _grid(header: Any, path: Path) -> Grid:
    size = volume_size(header.get_data_shape(), name=path)
    if not (header["sform_code"] or header["qform_code"]):
        raise InputError(
            f"{path} has no orientation (its qform and sform codes are 0), so left cannot be told from right. "
            "Convert it from DICOM again."
        )
    lps_mm = LPS_TO_RAS @ header.get_best_affine() * _MM_PER_UNIT.get(int(header["xyzt_units"]) & 7, 1.0)
    return checked_grid(size, lps_mm[:3, :3], lps_mm[:3, 3], name=path)


def _conflict_mm(header: Any, path: Path) -> float:
    """How far apart the qform and the sform put the image; 0 if they agree. A gross conflict is refused."""
    if not (header["sform_code"] and header["qform_code"]):
        return 0.0
    difference = (header.get_sform() - header.get_qform())[:3]
    # Relative to a voxel's size; a float32 quaternion near half a turn is itself only good to about 1e-3.
    axes_differ = np.abs(difference[:, :3] / np.linalg.norm(header.get_sform()[:3, :3], axis=0)).max()
    if axes_differ > _MOST_AXES_DIFFER:
        raise InputError(
            f"{path} has a qform and an sform in conflict: they give its axes different directions or sizes, so "
            "programs disagree on which way the patient lies. Set the wrong one's code to 0, or convert it again."
        )
    if axes_differ <= 3e-3 and np.abs(difference[:, 3]).max() <= 0.01:
        return 0.0
    return max(float(np.linalg.norm(difference @ [*at, 1])) for at in ((0, 0, 0), header.get_data_shape()[:3]))


def write_nifti(image: sitk.Image, path: Path) -> None:
    """Write a 3D scalar image, with the same geometry in its qform and sform."""
    voxels = np.asarray(image)
    nifti = nibabel.Nifti1Image(voxels.T, None, dtype=voxels.dtype)
    nifti.header.set_xyzt_units("mm")
    nifti.set_qform(ras_affine(Grid.of(image)), "scanner")
    nifti.set_sform(ras_affine(Grid.of(image)), "scanner")
    with path.open("wb") as file:
        # No name and no time in the gzip header: the same image gives the same bytes.
        stream: Any = igzip.IGzipFile("", "wb", 1, file, mtime=0) if path.suffix.lower() == ".gz" else file
        with stream:
            nifti.to_stream(stream)


@lru_cache(maxsize=8192)
def _layout(path: Path, modified_ns: int) -> tuple[np.dtype, int, tuple[int, ...]]:
    with _opened(path) as (header, _):
        return header.get_data_dtype(), header.get_data_offset(), header.get_data_shape()[::-1]


def map_volume(path: Path | str) -> np.ndarray:
    """A read-only (z, y, x) view of a prepared volume, so that only the voxels that are used get read."""
    try:
        dtype, offset, shape = _layout(Path(path), Path(path).stat().st_mtime_ns)
        return np.asarray(np.memmap(os.fspath(path), dtype, "r", offset, shape))
    except (OSError, ValueError, InputError) as error:
        raise InputError(f"{path} is missing or damaged. Run `cbct2ct prepare` again.") from error
