"""A reference to one image, light enough to keep for a whole cohort and to send to a worker."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from cbct2ct.io.dicom.series import Series
from cbct2ct.io.files import File, content_hashes, image_suffix, require_exists
from cbct2ct.io.itk_formats import data_files


@dataclass(frozen=True)
class Scan:
    """An image file at `path`, or the DICOM `series` in the folder or zip at `path`."""

    path: Path
    series: Series | None = None

    @classmethod
    def of_series(cls, series: Series) -> "Scan":
        return cls(series.path, series)

    def __str__(self) -> str:
        return f"{self.path} (series {self.series.id})" if self.series else str(self.path)

    @property
    def is_dicom(self) -> bool:
        return self.series is not None

    @property
    def frame_uid(self) -> str | None:
        return self.series.frame_uid if self.series else None

    def content_hash(self) -> str:
        """A SHA-256 of the bytes that the image is read from, whatever their files are called."""
        digests = content_hashes(self._files(), name=self)
        if self.series:
            digests = sorted(set(digests))
        return digests[0] if len(digests) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest()

    def _files(self) -> list[File]:
        if self.series:
            return list(self.series.files)
        require_exists(self.path)
        detached = data_files(self.path) if image_suffix(self.path.name) not in (None, "", ".nii", ".nii.gz") else []
        return [File(str(path), 0) for path in (self.path, *detached)]
