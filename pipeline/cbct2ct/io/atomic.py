"""Outputs that appear whole or not at all: written under a hidden name, then renamed."""

import json
import logging
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from cbct2ct.errors import InputError

# A prefix, since image writers choose their format by the name's end.
PARTIAL_PREFIX = ".partial-"
LOCK_FILE = ".lock"

logger = logging.getLogger(__name__)


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """The system lets go of a killed job's lock."""
    lock = FileLock(path)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        logger.info("Another job is writing to the same place. Waiting for it to end.")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def folder_lock(folder: Path) -> AbstractContextManager[None]:
    """Keep other jobs out of a folder, after waiting for any that is in it."""
    folder.mkdir(parents=True, exist_ok=True)
    return _locked(folder / LOCK_FILE)


@contextmanager
def _claimed(partial: Path) -> Iterator[None]:
    """Keep another job from writing, or clearing away, the same partial output."""
    lock = partial.with_name(partial.name + LOCK_FILE)
    try:
        with _locked(lock):
            yield
    finally:
        with suppress(OSError):  # On Windows, while another job waits for it.
            lock.unlink()


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a path to write to. It replaces `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with _claimed(partial := path.with_name(PARTIAL_PREFIX + path.name)):
        try:
            yield partial
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield an empty folder to fill. It becomes `path`, which must be absent or empty, if the block succeeds."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    # A folder that exists may be a mount or the working directory, so it is filled and not replaced.
    with _claimed(partial := (path if path.is_dir() else path.parent) / (PARTIAL_PREFIX + path.name)):
        if is_taken(path):
            raise InputError(f"{path} has meanwhile been written by another job. Choose another folder.")
        shutil.rmtree(partial, ignore_errors=True)  # Left by a killed run.
        partial.mkdir()
        try:
            yield partial
            if partial.parent == path:
                for child in sorted(partial.iterdir(), key=Path.is_file):  # Records, which vouch for the rest, go last.
                    child.rename(path / child.name)
            else:
                partial.rename(path)
        finally:
            shutil.rmtree(partial, ignore_errors=True)


def is_taken(folder: Path) -> bool:
    """Whether `folder` is a file, or holds more than a killed run's leavings."""
    return folder.is_file() or any(not child.name.startswith((PARTIAL_PREFIX, LOCK_FILE)) for child in folder.glob("*"))


def clear_partials(*folders: Path) -> None:
    """Remove what killed jobs have left in these folders. What a job is still writing stays."""
    for left in {
        path.with_name(path.name.removesuffix(LOCK_FILE)) for one in folders for path in one.glob(f"{PARTIAL_PREFIX}*")
    }:
        with suppress(OSError):
            with FileLock(lock := left.with_name(left.name + LOCK_FILE), timeout=0):
                shutil.rmtree(left) if left.is_dir() else left.unlink(missing_ok=True)
            lock.unlink()


def require_free(path: Path, *, inputs: Iterable[Path | None], overwrite: bool) -> None:
    """Refuse an output file that is an input, or that exists and is not to be overwritten."""
    if path.exists() and any(one and one.exists() and path.samefile(one) for one in inputs):
        raise InputError(f"{path} is one of the inputs. Choose another place for the result.")
    if path.exists() and not overwrite:
        raise InputError(f"{path} already exists. Choose another place, or replace it with --overwrite.")


def write_text(path: Path, text: str) -> None:
    """Write UTF-8 text, whole or not at all."""
    with atomic_file(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def write_json(path: Path, content: Any) -> None:
    """Write strict JSON, whole or not at all. A record vouches for other files, so a power cut must not empty it."""
    with atomic_file(path) as partial:
        write_synced(partial, (json.dumps(content, indent=2, allow_nan=False) + "\n").encode())


def write_synced(path: Path, content: bytes) -> None:
    """Write a file, and wait until the disk has it."""
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def sync_folder(folder: Path) -> None:
    """Wait until the disk has a folder's list of names. Windows has no call for that, and journals them."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
