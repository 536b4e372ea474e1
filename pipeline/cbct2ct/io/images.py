"""Images in and out. Whatever is read here is 3D, float32 and finite, on a rectangular grid in LPS."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import SimpleITK as sitk

from cbct2ct.checks.inputs import INTERPOLATED_SLICES, LOSSY
from cbct2ct.core.findings import Check
from cbct2ct.core.process import timed
from cbct2ct.errors import Cbct2ctError, InputError, LimitError
from cbct2ct.io.atomic import atomic_file
from cbct2ct.io.contents import read_contents
from cbct2ct.io.dicom.reader import read_only_series, read_series
from cbct2ct.io.dicom.series import Series
from cbct2ct.io.files import File, content_hash, file_states, image_suffix, is_zip, require_exists
from cbct2ct.io.grid import checked_image
from cbct2ct.io.itk_formats import data_files, itk_grid, read_with_itk, write_with_itk
from cbct2ct.io.nifti import nifti_checks, read_nifti, write_nifti


@dataclass(frozen=True)
class Scan:
    """An image file at `path`, the DICOM `series` in the folder or zip there, or an `image` that `path` only names."""

    path: Path
    series: Series | None = None
    image: sitk.Image | None = field(default=None, repr=False, compare=False)

    @classmethod
    def of_series(cls, series: Series) -> Scan:
        """The scan of a DICOM series."""
        return cls(series.path, series)

    def __str__(self) -> str:
        return f"{self.path} (series {self.series.id})" if self.series else str(self.path)

    @property
    def is_dicom(self) -> bool:
        """Whether it is a listed DICOM series."""
        return self.series is not None

    @property
    def frame_uid(self) -> str | None:
        """Its frame of reference, if it has one."""
        return self.series.frame_uid if self.series else None

    def state(self) -> str:
        """A digest of its files' places, sizes and times. Any write to them changes it."""
        return file_states(self.files())

    def content_hash(self) -> str:
        """A SHA-256 of the bytes that the image is read from, whatever their files are called."""
        files = self.series.first_copy() if self.series else self.files()
        return content_hash(files, name=self, any_order=self.is_dicom)

    def files(self) -> list[File]:
        """The files that the image is read from."""
        if self.image is not None:
            return []
        if self.series:
            return list(self.series.files)
        require_exists(self.path)
        detached = data_files(self.path) if image_suffix(self.path.name) not in (None, "", ".nii", ".nii.gz") else []
        return [File(str(path), 0) for path in (self.path, *detached)]


_NIFTI = (".nii", ".nii.gz")


@timed("Reading an image")
def read_image(source: Scan | Path) -> sitk.Image:
    """Read a scan, a NIfTI, MetaImage or NRRD file, or the one CT series in a DICOM folder or zip."""
    scan = source if isinstance(source, Scan) else Scan(Path(source))
    if scan.image is not None:
        return checked_image(scan.image, name=scan)
    require_exists(scan.path)
    suffix = image_suffix(scan.path.name)
    if scan.series or not suffix or scan.path.is_dir():
        return read_series(scan.series) if scan.series else read_only_series(scan.path)
    try:
        return read_nifti(scan.path) if suffix in _NIFTI else read_with_itk(scan.path)
    except OSError as error:
        raise InputError(f"{scan} could not be read ({error.strerror}). Check the file and its permissions.") from error


def scan_checks(source: Scan | Path) -> list[Check]:
    """What a user should know of how a scan is read, from its headers. A fault is left for `read_image` to find."""
    scan = source if isinstance(source, Scan) else Scan(Path(source))
    if series := scan.series:
        checks = [INTERPOLATED_SLICES(series.unevenness)] if series.unevenness and series.resample else []
        return checks + [LOSSY(series.id)] * series.lossy
    with suppress(InputError, OSError):
        if image_suffix(scan.path.name) in _NIFTI:
            return nifti_checks(scan.path)
        if scan.path.is_dir() or is_zip(scan.path.name):
            contents = read_contents(scan.path)
            return [one.check for one in contents.noticed] + [LOSSY(one.id) for one in contents.volumes() if one.lossy]
    return []


def size_error(scan: Scan) -> LimitError | None:
    """The error for a scan past a limit, from its header alone. Any other fault is left for `read_image` to find."""
    if scan.series:
        return LimitError(f"{scan.path}: {scan.series.fault}") if scan.series.oversized else None
    try:
        if suffix := scan.path.is_file() and image_suffix(scan.path.name):
            (nifti_checks if suffix in _NIFTI else itk_grid)(scan.path)
    except (InputError, OSError) as error:
        return error if isinstance(error, LimitError) else None
    return None


@timed("Writing an image")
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
