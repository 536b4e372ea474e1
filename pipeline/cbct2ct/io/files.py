"""The files under a folder or in a zip. Zip members are read in place and never unpacked."""

import hashlib
import io
import lzma
import os
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

from isal import isal_zlib

from cbct2ct.checks import limits
from cbct2ct.checks.inputs import UNREAD_FILES
from cbct2ct.core.findings import Check
from cbct2ct.errors import InputError

IMAGE_SUFFIXES = (".nii.gz", ".nii", ".mha", ".mhd", ".nrrd", ".nhdr")
READ_ERRORS = (OSError, EOFError, zipfile.BadZipFile, zlib.error, lzma.LZMAError)
GZIP_MAGIC = b"\x1f\x8b"
DEFLATE_ERROR: type[Exception] = isal_zlib.error  # type: ignore[assignment]
_ZIP_ENCRYPTED = 0x1
_ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
# Without a preamble, a DICOM file opens with group 0002 or 0008, or with a network command's length.
_BARE_DICOM_STARTS = (b"\x02\x00", b"\x08\x00", b"\x00\x08\x00", b"\x00\x00\x00\x00\x04\x00\x00\x00")


class File(NamedTuple):
    """A file on disk, or the `member` of the zip at `path`."""

    path: str
    size: int
    member: str = ""

    @classmethod
    def at(cls, path: Path) -> File:
        """The file on disk at `path`."""
        return cls(str(path), path.stat().st_size)

    def __str__(self) -> str:
        return f"{self.path}/{self.member}" if self.member else self.path

    def age_order(self) -> tuple[int, str]:
        """What sorts copies, the oldest first. In a zip, only their names do."""
        return Path(self.path).stat().st_mtime_ns, self.member or self.path

    @property
    def folder(self) -> str:
        """The folder that holds it; in a zip, as if that were a folder."""
        return os.path.dirname(str(self))  # noqa: PTH120 (pathlib would double the time to list an export)


class Noticed(NamedTuple):
    """A check that arose before there were cases. It is `about` a series' id, a patient's digest or a folder."""

    check: Check
    about: str = ""


class Opener(ExitStack):
    """Opens files, keeping each zip open for its other members."""

    def __init__(self) -> None:
        super().__init__()
        self._zips: dict[str, zipfile.ZipFile] = {}

    @contextmanager
    def open(self, file: File) -> Iterator[IO[bytes]]:
        """Open a file for reading bytes."""
        if not file.member:
            with open(file.path, "rb") as stream:  # noqa: PTH123
                yield stream
            return
        if file.path not in self._zips:
            self.close()
            self._zips = {file.path: self.enter_context(zipfile.ZipFile(file.path))}
        # The buffer serves a parser's short steps back, each of which would unzip the member again.
        with io.BufferedReader(self._zips[file.path].open(file.member), 16384) as stream:  # type: ignore[type-var]
            yield stream


def content_hash(files: Iterable[File], *, name: object, any_order: bool = True) -> str:
    """A SHA-256 of the files' bytes, whatever they are called. In `any_order`, a copy counts once."""
    digests = []
    try:
        with Opener() as opener:
            for file in files:
                with opener.open(file) as stream:
                    digests.append(hashlib.file_digest(stream, "sha256").hexdigest())  # type: ignore[call-overload]
    except (*READ_ERRORS, KeyError) as error:
        raise InputError(f"{name} could not be read ({error}). Copy or export it again.") from error
    digests = sorted(set(digests)) if any_order else digests
    return digests[0] if len(digests) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest()


def file_states(files: Iterable[File]) -> str:
    """A digest of where the files are, how large, and when they last changed."""
    states = []
    for file in files:
        try:
            found = Path(file.path).stat()
            states.append(f"{file} {found.st_size} {found.st_mtime_ns} {found.st_ctime_ns}")
        except OSError:  # Reading it will say why.
            states.append(str(file))
    return short_digest(*states, length=32)


def image_suffix(name: str) -> str | None:
    """The NIfTI, MetaImage or NRRD suffix that `name` has, in lower case."""
    return next((suffix for suffix in IMAGE_SUFFIXES if name.lower().endswith(suffix)), None)


def is_zip(name: str) -> bool:
    """Whether this is the name of a zip."""
    return name.lower().endswith(".zip")


def has_dicom_marker(start: bytes) -> bool:
    """Whether a file that starts so has DICOM's preamble."""
    return start[128:132] == b"DICM"


def may_be_dicom(start: bytes) -> bool:
    """Whether a file may be DICOM, by its first 132 bytes, since exports name their files in every way."""
    return has_dicom_marker(start) or start.startswith(_BARE_DICOM_STARTS)


def require_exists(path: Path) -> None:
    """Refuse a path that is no file or folder."""
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises for a name that is too long)
        raise InputError(f"{path} does not exist. Check the path.")
    if not (path.is_file() or path.is_dir()):
        raise InputError(f"{path} is neither a file nor a folder. Check the path.")


def read_text(path: Path, *, remedy: str) -> str:
    """Read a UTF-8 file of bounded size. Any error ends with the `remedy`."""
    require_exists(path)
    if path.is_dir() or path.stat().st_size > limits.MAX_TEXT_BYTES:
        raise InputError(f"{path} is not a text file within the limit of {limits.MAX_TEXT_BYTES:,} bytes. {remedy}")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. {remedy}") from error


def list_files(source: Path) -> tuple[list[File], list[Noticed]]:
    """Every file in `source`, a folder, zip or file, in a fixed order; and what could not be looked into."""
    require_exists(source)
    files: list[File] = []
    unread: list[Noticed] = []
    for file in _walk(source, unread) if source.is_dir() else [File.at(source)]:
        try:
            files.extend(_members(file.path) if is_zip(file.path) else [file])
        except InputError as error:
            if not source.is_dir():
                raise
            unread.append(Noticed(UNREAD_FILES(error), file.folder))
        if len(files) > limits.MAX_FILES:
            raise InputError(f"{source} holds more than the limit of {limits.MAX_FILES:,} files. Give a part of it.")
    return sorted(files), unread


def _is_hidden(name: str) -> bool:
    return (name.startswith(".") and name not in (".", "..")) or name == "__MACOSX"


def _walk(folder: Path, unread: list[Noticed]) -> Iterator[File]:
    # Links are followed, as cohorts are often built from them, but not into a folder that leads to them.
    pending = [(folder, frozenset(folder.resolve().parents))]
    while pending:
        folder, above = pending.pop()
        real = folder.resolve()
        if real in above:
            continue
        try:
            with os.scandir(folder) as entries:
                for entry in entries:
                    if _is_hidden(entry.name):
                        continue
                    if entry.is_symlink() and not Path(entry).exists():
                        yield File(entry.path, 0)  # Listed, so that a case with a broken link fails aloud.
                    elif entry.is_dir():
                        pending.append((Path(entry), above | {real}))
                    elif entry.is_file():
                        yield File(entry.path, entry.stat().st_size)
        except OSError as error:
            check = UNREAD_FILES(f"{folder} could not be listed ({error.strerror}). Check its permissions.")
            unread.append(Noticed(check, str(folder)))


def _members(path: str) -> list[File]:
    try:
        with zipfile.ZipFile(path) as archive:
            members = [member for member in archive.infolist() if member.filename and not member.is_dir()]
    except (*READ_ERRORS, NotImplementedError, ValueError) as error:
        raise InputError(f"{path} is truncated or is not a zip file. Copy or export it again.") from error
    if sum(member.file_size for member in members) > limits.MAX_UNZIPPED_BYTES:
        raise InputError(
            f"{path} unzips to more than the limit of {limits.MAX_UNZIPPED_BYTES / 1e9:g} GB. "
            "Unzip the scans that you need, and give their folder."
        )
    if any(member.flag_bits & _ZIP_ENCRYPTED or member.compress_type not in _ZIP_METHODS for member in members):
        raise InputError(f"{path} is encrypted, or packed in a way that cannot be read. Unzip it, and give the folder.")
    return [
        File(path, member.file_size, member.filename)
        for member in members
        if not any(map(_is_hidden, PurePosixPath(member.filename.replace("\\", "/")).parts))
    ]


def short_digest(*parts: str, length: int = 8) -> str:
    """A few hexadecimal digits that stand for the `parts`."""
    return hashlib.sha256("\0".join(parts).encode(errors="backslashreplace")).hexdigest()[:length]
