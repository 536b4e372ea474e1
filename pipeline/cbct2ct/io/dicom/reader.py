"""A DICOM series as an image."""

from pathlib import Path

import numpy as np
import SimpleITK as sitk

from cbct2ct.core.units import AIR_HU
from cbct2ct.errors import InputError
from cbct2ct.io.contents import read_contents
from cbct2ct.io.dicom.index import index_files
from cbct2ct.io.dicom.pixels import PixelReader
from cbct2ct.io.dicom.series import Series, series_table
from cbct2ct.io.dicom.stack import Stack


def read_only_series(path: Path) -> sitk.Image:
    """Read the one CT-like series at a path."""
    contents = read_contents(path)
    volumes = contents.volumes()
    if not volumes:
        raise contents.nothing_found("CT or CBCT series")
    if len(volumes) > 1:
        raise InputError(
            f"{path} holds {len(volumes)} scans:\n{series_table(volumes)}\n"
            "Give the folder of one, or choose with --series where the command has it."
        )
    if volumes[0].problem:
        raise InputError(f"{path}: {volumes[0].problem}")
    return _read_stack(contents.stacks[volumes[0].id], volumes[0])


def read_series(series: Series) -> sitk.Image:
    """Read a series that was listed earlier, if its files are still the same."""
    if series.problem:
        raise InputError(f"{series.path}: {series.problem}")
    # The headers are read afresh: a batch can reach a case hours after listing it.
    index = index_files(series.files)
    now = [(found.uid, found.patient, found.grid, found.unevenness is None) for found in index.series]
    if now != [(series.uid, series.patient, series.grid, series.unevenness is None)]:
        raise InputError(f"The files of series {series.id} in {series.path} changed after they were listed. Run again.")
    return _read_stack(index.stacks[index.series[0].id], series)


def _read_stack(stack: Stack, series: Series) -> sitk.Image:
    voxels = np.empty(stack.grid.size[::-1], np.float32)
    name = f"Series {series.id} in {series.path}"
    with PixelReader() as reader:
        if stack.unevenness:
            _interpolate(stack, reader, voxels, name)
        else:
            for plane, out in zip(stack.planes, voxels, strict=True):
                reader.read_plane(plane, out, name=name)
    return stack.grid.image(voxels)


def _interpolate(stack: Stack, reader: PixelReader, voxels: np.ndarray, name: str) -> None:
    """Shift each slice to its place within the plane, then blend neighbouring slices linearly."""
    from scipy.ndimage import affine_transform

    indices = np.round(stack.indices(), 3)

    def placed(number: int) -> np.ndarray:
        hu = reader.read_plane(stack.planes[number], name=name)
        if hu.shape == voxels.shape[1:]:
            return hu
        offset = -indices[number, 1::-1]
        return affine_transform(hu, np.eye(2), offset, voxels.shape[1:], order=1, mode="grid-constant", cval=AIR_HU)

    upper = placed(0)
    for number in range(1, len(indices)):
        lower, upper = upper, placed(number)
        start, end = indices[number - 1 : number + 1, 2]
        for z in range(int(np.ceil(start)), int(end) + 1):
            voxels[z] = lower + (upper - lower) * ((z - start) / (end - start))
