"""Images in and out."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import SimpleITK as sitk

from cbct2ct.errors import InputError
from cbct2ct.io.atomic import atomic_file


@dataclass(frozen=True)
class Scan:
    path: Path
    frame_uid: str | None = None

    @property
    def is_dicom(self) -> bool:
        return self.path.is_dir()

    def content_hash(self) -> str:
        digest = hashlib.sha256()
        for file in sorted(self.path.iterdir()) if self.is_dicom else [self.path]:
            digest.update(file.read_bytes())
        return digest.hexdigest()


def read_image(source: Scan | Path) -> sitk.Image:
    path = source.path if isinstance(source, Scan) else source
    if not path.exists():
        raise InputError(f"{path} does not exist. Check the path.")
    files = sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(path)) if path.is_dir() else str(path)
    return sitk.ReadImage(files, sitk.sitkFloat32)


def write_image(image: sitk.Image, path: Path) -> None:
    with atomic_file(path) as partial:
        sitk.WriteImage(image, str(partial))
