"""Single-file NIfTI. Not through ITK, which reads NaN and a cut-off file as zeros, and can write half a file."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import SimpleITK as sitk
from isal import igzip

from cbct2ct.errors import InputError
from cbct2ct.images import Grid, steps_mm
from cbct2ct.io.files import DEFLATE_ERROR, GZIP_MAGIC
from cbct2ct.io.grid import checked_grid, require_finite, volume_size

logger = logging.getLogger(__name__)

# Each field's type and offset in nifti1.h, then in nifti2.h.
_FIELDS = {
    "sizeof_hdr": (("i4", 0), ("i4", 0)),
    "dim": (("8i2", 40), ("8i8", 16)),
    "datatype": (("i2", 70), ("i2", 12)),
    "bitpix": (("i2", 72), ("i2", 14)),
    "pixdim": (("8f4", 76), ("8f8", 104)),
    "vox_offset": (("f4", 108), ("i8", 168)),
    "scl_slope": (("f4", 112), ("f8", 176)),
    "scl_inter": (("f4", 116), ("f8", 184)),
    "xyzt_units": (("u1", 123), ("i4", 500)),
    "qform_code": (("i2", 252), ("i4", 344)),
    "sform_code": (("i2", 254), ("i4", 348)),
    "quatern": (("3f4", 256), ("3f8", 352)),
    "qoffset": (("3f4", 268), ("3f8", 376)),
    "srow": (("(3,4)f4", 280), ("(3,4)f8", 400)),
    "magic": (("S4", 344), ("S4", 4)),
}
_LAYOUTS = {
    size: np.dtype({name: versions[version] for name, versions in _FIELDS.items()} | {"end": ("u1", size - 1)})  # type: ignore[call-overload]
    for version, size in enumerate((348, 540))
}
_TYPES = {2: "u1", 4: "i2", 8: "i4", 16: "f4", 64: "f8", 256: "i1", 512: "u2", 768: "u4", 1024: "i8", 1280: "u8"}
_MM_PER_UNIT = {1: 1000.0, 3: 0.001}
_MM, _SCANNER_FRAME = 2, 1
_MAX_GZIP_RATIO = 1032
_SWAP_RAS_LPS = np.diag([-1.0, -1.0, 1.0])


def read_nifti(path: Path) -> sitk.Image:
    with _opened(path) as stream:
        header, byte_order = _read_header(stream, path)
        grid, stored = _grid(header, path), np.dtype(byte_order + _TYPES[int(header["datatype"])])
        _report_conflict(header, grid.size, path)
        most_bytes = path.stat().st_size * (_MAX_GZIP_RATIO if isinstance(stream, igzip.IGzipFile) else 1)
        if np.prod(grid.size) * stored.itemsize > most_bytes:
            raise EOFError  # Before memory is spent on voxels that the file cannot hold.
        image, voxels = grid.allocate()
        stream.seek(max(int(header["vox_offset"]), header["sizeof_hdr"] + 4))
        slope, intercept = float(header["scl_slope"]), float(np.nan_to_num(header["scl_inter"]))
        scaled = np.isfinite(slope) and slope != 0 and (slope, intercept) != (1, 0)
        with np.errstate(all="ignore"):
            for plane in voxels:
                values = np.frombuffer(stream.read(plane.size * stored.itemsize), stored).reshape(plane.shape)
                plane[...] = values * slope + intercept if scaled else values
        stream.read(1)  # Reaching the end is what checks the gzip checksum.
    if scaled or stored.kind == "f":
        require_finite(voxels, name=path)
    return image


def nifti_grid(path: Path) -> Grid:
    with _opened(path) as stream:
        return _grid(_read_header(stream, path)[0], path)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with path.open("rb") as file:
            yield igzip.IGzipFile(fileobj=file) if file.peek(2).startswith(GZIP_MAGIC) else file
    except (EOFError, ValueError, OverflowError, igzip.BadGzipFile, DEFLATE_ERROR) as error:
        raise InputError(f"{path} is truncated or damaged. Copy or export it again.") from error


def _read_header(stream: IO[bytes], path: Path) -> tuple[Any, str]:
    start = stream.read(4)
    for size, layout in _LAYOUTS.items():
        for byte_order in "<>":
            if start == np.array(size, byte_order + "i4").tobytes():
                header = np.frombuffer(start + stream.read(size - 4), layout.newbyteorder(byte_order))[0]  # type: ignore[call-overload]
                if header["magic"] not in (b"n+1", b"n+2"):
                    break
                if int(header["datatype"]) not in _TYPES:
                    raise InputError(f"{path} holds colours or complex numbers. Give an image of CT numbers.")
                return header, byte_order
    raise InputError(f"{path} is not a NIfTI file, or is damaged. Copy or export it again.")


def _grid(header: Any, path: Path) -> Grid:
    size = volume_size(header["dim"][1 : header["dim"][0] + 1], name=path)
    if max(header["sform_code"], header["qform_code"]) <= 0:
        raise InputError(
            f"{path} has no orientation (its qform and sform codes are 0), so left cannot be told from right. "
            "Convert it from DICOM again."
        )
    affine = header["srow"].astype(float) if header["sform_code"] > 0 else _qform(header)
    lps_mm = _SWAP_RAS_LPS @ affine * _MM_PER_UNIT.get(int(header["xyzt_units"]) & 7, 1.0)
    return checked_grid(size, lps_mm[:, :3], lps_mm[:, 3], name=path)


def _qform(header: Any) -> np.ndarray:
    b, c, d = vector = header["quatern"].astype(float)
    a = np.sqrt(rest) if (rest := 1 - vector @ vector) > 1e-7 else 0.0
    cross = np.array([[0, -d, c], [d, 0, -b], [-c, b, 0]])
    rotation = np.eye(3) + 2 * (a * cross + cross @ cross) / (a * a + vector @ vector)
    spacing = np.abs(header["pixdim"][1:4]) * [1, 1, -1 if header["pixdim"][0] < 0 else 1]
    return np.column_stack([rotation * spacing, header["qoffset"]])


def _report_conflict(header: Any, size: tuple[int, ...], path: Path) -> None:
    if min(header["sform_code"], header["qform_code"]) <= 0:
        return
    sform, qform = header["srow"].astype(float), _qform(header)
    # Relative to a voxel's size; a float32 quaternion near half a turn is itself only good to about 1e-3.
    axes_differ = np.abs((sform - qform)[:, :3] / np.linalg.norm(sform[:, :3], axis=0)).max()
    if axes_differ > 0.5:
        raise InputError(
            f"{path} has a qform and an sform in conflict: they give its axes different directions or sizes, so "
            "programs disagree on which way the patient lies. Set the wrong one's code to 0, or convert it again."
        )
    if axes_differ > 3e-3 or np.abs(sform - qform)[:, 3].max() > 0.01:
        apart = max(np.linalg.norm((sform - qform) @ [*corner, 1]) for corner in ((0, 0, 0), size))
        logger.warning("%s has a qform and an sform in conflict, by %.2f mm. The sform is used.", path, apart)


def write_nifti(image: sitk.Image, path: Path) -> None:
    """Write a 3D scalar image, with the same geometry in its qform and sform."""
    voxels = sitk.GetArrayViewFromImage(image)
    affine = _SWAP_RAS_LPS @ np.column_stack([steps_mm(image), image.GetOrigin()])
    rotation = affine[:, :3] / image.GetSpacing()
    handedness = np.sign(np.linalg.det(rotation))
    header = np.zeros((), _LAYOUTS[348])
    for name, value in {
        "sizeof_hdr": 348,
        "dim": [3, *image.GetSize(), 1, 1, 1, 1],
        "datatype": next(code for code, stored in _TYPES.items() if voxels.dtype == stored),
        "bitpix": 8 * voxels.itemsize,
        "pixdim": [handedness, *image.GetSpacing(), 0, 0, 0, 0],
        "vox_offset": 352,
        "scl_slope": 1,
        "xyzt_units": _MM,
        "qform_code": _SCANNER_FRAME,
        "sform_code": _SCANNER_FRAME,
        "quatern": _quaternion(rotation * [1, 1, handedness]),
        "qoffset": affine[:, 3],
        "srow": affine,
        "magic": b"n+1",
    }.items():
        header[name] = value
    with path.open("wb") as file:
        # No name and no time in the gzip header: the same image gives the same bytes.
        stream: Any = igzip.IGzipFile("", "wb", 1, file, mtime=0) if path.suffix.lower() == ".gz" else file
        with stream:
            stream.write(header.tobytes() + bytes(4))
            for plane in voxels:
                stream.write(plane.tobytes())


def _quaternion(rotation: np.ndarray) -> np.ndarray:
    """The vector part (b, c, d) of the rotation's unit quaternion, taken with a >= 0."""
    trace = np.trace(rotation)
    twist = (rotation - rotation.T)[(2, 0, 1), (1, 2, 0)]
    # Four times the quaternion's outer product with itself; its largest row is the best conditioned.
    outer = np.block([[1 + trace, twist], [twist[:, None], rotation + rotation.T + (1 - trace) * np.eye(3)]])
    quaternion = outer[np.argmax(np.diag(outer))]
    return quaternion[1:] / np.linalg.norm(quaternion) * (-1 if quaternion[0] < 0 else 1)
