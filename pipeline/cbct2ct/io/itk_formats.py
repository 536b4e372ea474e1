"""MetaImage, NRRD and transform files, through ITK, with the checks that ITK leaves out."""

import math
import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import SimpleITK as sitk
from isal import igzip_lib

from cbct2ct.core.grids import Grid
from cbct2ct.errors import Cbct2ctError, InputError
from cbct2ct.io.files import DEFLATE_ERROR, GZIP_MAGIC, require_exists
from cbct2ct.io.grid import checked_grid, require_finite, volume_size

_META_SUFFIXES = (".mha", ".mhd")
_MAX_HEADER_BYTES = 1 << 20
_NOT_UTF8 = re.compile("[\ud800-\udfff]")
_MM_PER_UNIT = {"um": 0.001, "mm": 1.0, "millimeter": 1.0, "cm": 10.0, "m": 1000.0}
_PATIENT_SPACES = ("lps", "ras", "las", "leftposteriorsuperior", "rightanteriorsuperior", "leftanteriorsuperior")


def read_with_itk(path: Path) -> sitk.Image:
    """Read a MetaImage or NRRD file, in float32 and without its metadata."""
    for file in data_files(path):
        if not file.is_file():
            raise InputError(f"{path} keeps its voxels in {file}, which does not exist. Copy both files.")
    with _opened(path) as reader, ThreadPoolExecutor(1) as beside:
        grid, stored = _grid(reader, path), sitk.Image([1, 1], reader.GetPixelID())
        whole = beside.submit(_require_whole, path, math.prod(grid.size) * stored.GetSizeOfPixelComponent())
        if (rank := reader.GetDimension()) > 3:
            reader.SetExtractSize([*grid.size] + [0] * (rank - 3))
        image = grid.place(reader.Execute())
        whole.result()
    if stored.GetPixelID() in (sitk.sitkFloat32, sitk.sitkFloat64):
        require_finite(sitk.GetArrayViewFromImage(image), name=path)
    for key in image.GetMetaDataKeys():  # They may name the patient, and writers would pass them on.
        image.EraseMetaData(key)
    return image


def itk_grid(path: Path) -> Grid:
    """Read and check the grid of a MetaImage or NRRD file, from its header."""
    with _opened(path) as reader:
        return _grid(reader, path)


@contextmanager
def _for_itk(path: Path, *beside: Path) -> Iterator[str]:
    """A name by which ITK can reach `path` and the files `beside` it. One that is not UTF-8 would abort the process."""
    if not _NOT_UTF8.search(str(path)):
        yield str(path)
        return
    with TemporaryDirectory() as folder:
        link = Path(folder, _NOT_UTF8.sub("_", path.name))
        link.symlink_to(path.absolute())
        for name in {file.relative_to(path.parent).parts[0] for file in beside if file.is_relative_to(path.parent)}:
            link.with_name(name).symlink_to(path.absolute().with_name(name))
        yield str(link)


@contextmanager
def _opened(path: Path) -> Iterator[sitk.ImageFileReader]:
    is_meta = path.suffix.lower() in _META_SUFFIXES
    reader = sitk.ImageFileReader()
    reader.SetImageIO("MetaImageIO" if is_meta else "NrrdImageIO")
    reader.SetOutputPixelType(sitk.sitkFloat32)
    try:
        if is_meta and "elementdatafile" not in _header(path)[0]:
            raise EOFError  # On Windows, ITK can crash on a header that is cut short.
        with _for_itk(path, *data_files(path)) as name:
            reader.SetFileName(name)
            reader.ReadImageInformation()
            yield reader
    except (RuntimeError, ValueError, EOFError, DEFLATE_ERROR) as error:
        fault = f"is truncated or damaged, or is not a {'MetaImage' if is_meta else 'NRRD'} file"
        raise InputError(f"{path} {fault}. Copy or export it again.") from error


def _grid(reader: sitk.ImageFileReader, path: Path) -> Grid:
    if reader.GetNumberOfComponents() != 1:
        raise InputError(f"{path} is 4D, or has several values a voxel. Save one as a 3D image.")
    size, rank = volume_size(reader.GetSize(), name=path), reader.GetDimension()
    entries, direction = _header(path)[0], np.reshape(reader.GetDirection(), (rank, rank))[:3, :3]
    if lack := _meta_lack(entries, direction) if path.suffix.lower() in _META_SUFFIXES else _nrrd_lack(entries):
        raise InputError(
            f"{path} has no orientation ({lack}), so left cannot be told from right. Convert it from DICOM again."
        )
    stated = entries.get("distanceunits") or entries.get("spaceunits") or ""
    units = set(stated.replace('"', " ").lower().split()) - {"?"} or {"mm"}
    if len(units) > 1 or not (mm := _MM_PER_UNIT.get(units.pop())):
        raise InputError(f"{path} has the units of length {stated[:40]}. Save it in mm.")
    return checked_grid(
        size, direction * reader.GetSpacing()[:3] * mm, np.array(reader.GetOrigin()[:3]) * mm, name=path
    )


def _nrrd_lack(entries: dict[str, str]) -> str | None:
    """ITK takes a space that is not a patient's for LPS."""
    if "spacedirections" not in entries:
        return "no space directions"
    space = re.sub("[^a-z]|time$", "", entries.get("space", "").lower())
    is_4d = entries.get("spacedimension") == "4"  # ITK can then name no space, and writes LPS.
    return None if space in _PATIENT_SPACES or is_4d else "its space is not a patient's"


def _meta_lack(entries: dict[str, str], direction: np.ndarray) -> str | None:
    """ITK reads the matrix alone. It calls the identity RAI, and writers without directions put in the identity."""
    if entries.keys().isdisjoint(("transformmatrix", "rotation", "orientation")):
        return None if entries.get("anatomicalorientation") == "RAI" else "no TransformMatrix"
    letters = entries.get("anatomicalorientation", "RAI")
    is_unsure = letters not in ("RAI", "????") and np.allclose(direction, np.eye(3))  # Four axes get no letters.
    return f"its AnatomicalOrientation is {letters[:3]}, which its TransformMatrix is not" if is_unsure else None


def _header(path: Path) -> tuple[dict[str, str], int]:
    """The header's entries and its length in bytes: only for what ITK passes over, such as the stored bytes."""
    entries, separator = {}, "=" if path.suffix.lower() in _META_SUFFIXES else ":"
    with path.open("rb") as file:
        while file.tell() < _MAX_HEADER_BYTES and "elementdatafile" not in entries:
            line = os.fsdecode(file.readline(_MAX_HEADER_BYTES))
            if not (line.strip() if separator == ":" else line):
                break
            name, _, value = line.partition(separator)
            entries[name.replace(" ", "").lower()] = value.strip()
        return entries, file.tell()


def data_files(path: Path) -> list[Path]:
    """The other files that hold this header's voxels: one, a list, or a numbered run."""
    entries = _header(path)[0]
    name = entries.get("elementdatafile") or entries.get("datafile") or "LOCAL"
    pattern, *numbers = name.split()
    if pattern == "LIST":
        names = os.fsdecode(path.read_bytes()).rpartition(name)[2].strip().splitlines()
    elif run := len(numbers) >= 3 and re.fullmatch(r"[^%]*%\d{0,2}d[^%]* (\d{1,5}) (\d{1,5}) ([1-9]\d*).*", name):
        names = [pattern % number for number in range(int(run[1]), int(run[2]) + 1, int(run[3]))]
    else:
        names = [] if name.upper() == "LOCAL" else [name]
    return [path.parent / name.strip() for name in names]


def _require_whole(path: Path, expected_bytes: int) -> None:
    """Check compressed voxels' size and checksum. ITK passes over both, and returns damaged voxels as sound."""
    (entries, length), detached = _header(path), data_files(path)
    is_deflated = entries.get("compresseddata", entries.get("encoding", "")).lower().startswith(("true", "1", "gz"))
    if not is_deflated or entries.get("headersize", entries.get("lineskip", "0")) != "0":
        return
    for content in [file.read_bytes() for file in detached] or [path.read_bytes()[length:]]:
        kind = igzip_lib.DECOMP_GZIP if content.startswith(GZIP_MAGIC) else igzip_lib.DECOMP_ZLIB
        inflater = igzip_lib.IgzipDecompressor(kind)
        while not inflater.eof:
            if not (inflated := inflater.decompress(content, 1 << 22)) and not inflater.eof:
                raise EOFError
            expected_bytes, content = expected_bytes - len(inflated), b""
    if expected_bytes > 0:
        raise EOFError


def write_with_itk(image: sitk.Image, partial: Path, *, name: Path) -> None:
    """Write an image and read it back, since ITK's writers can return normally from a full disk."""
    try:
        with _for_itk(partial) as itk_name:
            sitk.WriteImage(image, itk_name, useCompression=False)
            written = sitk.ReadImage(itk_name)
        if written.GetSize() == image.GetSize() and sitk.Hash(written) == sitk.Hash(image):
            return
    except RuntimeError:
        pass
    raise Cbct2ctError(f"{name} could not be written. Check the free disk space and the folder's permissions.")


_TRANSFORM_SUFFIXES = (".h5", ".hdf5", ".tfm", ".txt", ".mat")


def is_transform_file(path: Path) -> bool:
    """Whether `path` has the name of an ITK transform."""
    return path.suffix.lower() in _TRANSFORM_SUFFIXES


def read_transform(path: Path) -> sitk.Transform:
    """Read a 3D ITK transform."""
    require_exists(path)
    remedy = f"Give a 3D ITK transform ({', '.join(_TRANSFORM_SUFFIXES)}), as `cbct2ct register` or 3D Slicer saves it."
    try:
        with _for_itk(path) as name:
            transform = sitk.ReadTransform(name) if is_transform_file(path) else None
    except RuntimeError:
        transform = None
    if transform is None or transform.GetDimension() != 3:
        raise InputError(f"{path} is not a transform. {remedy}")
    return transform


def write_transform(transform: sitk.Transform, path: Path) -> None:
    """Write an ITK transform, in the format that the name gives."""
    try:
        with _for_itk(path) as name:
            sitk.WriteTransform(transform, name)
    except RuntimeError as error:
        raise Cbct2ctError(f"Could not write to {path.parent}. Check its permissions and free space.") from error
