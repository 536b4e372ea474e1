"""MetaImage and NRRD, through ITK, with the checks that ITK leaves out."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from isal import igzip_lib

from cbct2ct.errors import Cbct2ctError, InputError
from cbct2ct.images import Grid
from cbct2ct.io.files import DEFLATE_ERROR, GZIP_MAGIC
from cbct2ct.io.grid import checked_grid, require_finite, volume_size

_META_SUFFIXES = (".mha", ".mhd")
_MAX_HEADER_BYTES = 1 << 20
_HEADER_END = re.compile(rb"^ElementDataFile\s*=.*\n?", re.MULTILINE)
_DEFLATED = re.compile(rb"^(CompressedData\s*=\s*[Tt1]|encoding: gz)", re.MULTILINE)
_BIG_ENDIAN = re.compile(rb"^(\w+ByteOrderMSB\s*=\s*[Tt1]|endian: big)", re.MULTILINE)
_SKIPS_BYTES = re.compile(rb"^(HeaderSize\s*=|(byte|line) ?skip:)\s*[^0\s]", re.MULTILINE)
_DATA_FILE = re.compile(r"^(?:ElementDataFile\s*=|data ?file:)[ \t]*(.*?)\s*$", re.MULTILINE)


def read_with_itk(path: Path) -> sitk.Image:
    header, detached = _header(path), data_files(path)
    for file in detached:
        if not file.is_file():
            raise InputError(f"{path} keeps its voxels in {file}, which does not exist. Copy both files.")
    with _opened(path) as reader:
        grid = _grid(reader, path)
        if _DEFLATED.search(header) and not _SKIPS_BYTES.search(header) and len(detached) < 2:
            stored = sitk.GetArrayFromImage(sitk.Image([1, 1], reader.GetPixelID())).dtype
            stored = stored.newbyteorder(">" if _BIG_ENDIAN.search(header) else "<")
            image = _inflate(*((detached[0], 0) if detached else (path, len(header))), stored, grid)
        else:
            if (rank := reader.GetDimension()) > 3:
                reader.SetExtractSize([*grid.size] + [0] * (rank - 3))
            image = grid.place(reader.Execute())
        if reader.GetPixelID() in (sitk.sitkFloat32, sitk.sitkFloat64):
            require_finite(sitk.GetArrayViewFromImage(image), name=path)
    for key in image.GetMetaDataKeys():  # They may name the patient, and writers would pass them on.
        image.EraseMetaData(key)
    return image


def itk_grid(path: Path) -> Grid:
    with _opened(path) as reader:
        return _grid(reader, path)


@contextmanager
def _opened(path: Path) -> Iterator[sitk.ImageFileReader]:
    is_meta = path.suffix.lower() in _META_SUFFIXES
    reader = sitk.ImageFileReader()
    reader.SetImageIO("MetaImageIO" if is_meta else "NrrdImageIO")
    reader.SetFileName(str(path))
    reader.SetOutputPixelType(sitk.sitkFloat32)
    try:
        if is_meta and not _HEADER_END.search(_header(path)):
            raise EOFError  # On Windows, ITK can crash on a header that is cut short.
        reader.ReadImageInformation()
        yield reader
    except (RuntimeError, ValueError, EOFError, DEFLATE_ERROR) as error:
        kind = "MetaImage" if is_meta else "NRRD"
        raise InputError(
            f"{path} is truncated or damaged, or is not a {kind} file. Copy or export it again."
        ) from error


def _grid(reader: sitk.ImageFileReader, path: Path) -> Grid:
    if reader.GetNumberOfComponents() != 1:
        raise InputError(f"{path} is 4D, or has several values a voxel. Save one as a 3D image.")
    size, rank = volume_size(reader.GetSize(), name=path), reader.GetDimension()
    if path.suffix.lower() not in _META_SUFFIXES and b"space directions:" not in _header(path):
        raise InputError(
            f"{path} has no orientation (no space directions), so left cannot be told from right. "
            "Convert it from DICOM again."
        )
    steps_mm = (np.reshape(reader.GetDirection(), (rank, rank)) * reader.GetSpacing())[:3, :3]
    return checked_grid(size, steps_mm, np.array(reader.GetOrigin()[:3]), name=path)


def _header(path: Path) -> bytes:
    with path.open("rb") as file:
        start = file.read(_MAX_HEADER_BYTES)
    end = _HEADER_END.search(start) if path.suffix.lower() in _META_SUFFIXES else re.search(rb"\n\r?\n", start)
    return start[: end.end()] if end and b"LIST" not in end.group() else start


def data_files(path: Path) -> list[Path]:
    """The other files that hold this header's voxels: one, a list, or a numbered run."""
    header = _header(path).decode(errors="surrogateescape")
    found = _DATA_FILE.search(header)
    if not found or found[1].upper() == "LOCAL":
        return []
    if found[1].startswith("LIST"):
        names = [line.strip() for line in header[found.end() :].splitlines() if line.strip()]
    elif run := re.fullmatch(r"([^%]*%\d{0,2}d[^%]*?)\s+(\d{1,5})\s+(\d{1,5})\s+([1-9]\d*)(?:\s+\d)?", found[1]):
        names = [run[1] % number for number in range(int(run[2]), int(run[3]) + 1, int(run[4]))]
    else:
        names = [found[1]]
    return [path.parent / name for name in names]


def _inflate(path: Path, offset: int, stored: np.dtype, grid: Grid) -> sitk.Image:
    """ITK passes over the checksum, and returns damaged compressed voxels as if they were sound."""
    image, voxels = grid.allocate()
    content = memoryview(path.read_bytes())[offset:]
    inflater = igzip_lib.IgzipDecompressor(
        igzip_lib.DECOMP_GZIP if content[:2] == GZIP_MAGIC else igzip_lib.DECOMP_ZLIB
    )
    with np.errstate(over="ignore"):
        for plane in voxels:
            inflated, content = inflater.decompress(content, plane.size * stored.itemsize), content[:0]
            plane[...] = np.frombuffer(inflated, stored).reshape(plane.shape)
    if not inflater.eof and (inflater.decompress(b"", 1) or not inflater.eof):
        raise ValueError
    return image


def write_with_itk(image: sitk.Image, partial: Path, *, name: Path) -> None:
    """ITK's writers can return normally from a full disk, so the file is read back."""
    try:
        sitk.WriteImage(image, str(partial), useCompression=False)
        written = sitk.ReadImage(str(partial))
        if written.GetSize() == image.GetSize() and sitk.Hash(written) == sitk.Hash(image):
            return
    except RuntimeError:
        pass
    raise Cbct2ctError(f"{name} could not be written. Check the free disk space and the folder's permissions.")
