"""A slice's pixels in HU, by its own slope and intercept."""

import io
from collections.abc import Sequence

import imagecodecs
import numpy as np
import pydicom
from pydicom import uid
from pydicom.dataset import Dataset
from pydicom.encaps import generate_frames

from cbct2ct.core.units import AIR_HU
from cbct2ct.errors import InputError
from cbct2ct.io.dicom.header import Slice
from cbct2ct.io.dicom.stack import conflict
from cbct2ct.io.files import READ_ERRORS, File, Opener

# No tissue or metal is this bright, so such padding counts wherever it lies.
_BRIGHT_PADDING_HU = 10_000
_DECODERS = dict.fromkeys(uid.JPEGTransferSyntaxes, "jpeg8_decode")
_DECODERS |= dict.fromkeys(uid.JPEGLSTransferSyntaxes, "jpegls_decode")
_DECODERS |= dict.fromkeys(uid.JPEG2000TransferSyntaxes, "jpeg2k_decode")
READABLE_SYNTAXES = (*uid.UncompressedTransferSyntaxes, uid.RLELossless, *_DECODERS)


class PixelReader(Opener):
    """Reads slices, keeping the last file for its other frames."""

    def __init__(self) -> None:
        super().__init__()
        self._file: File | None = None
        self._frames = np.empty(0)

    def read_hu(self, one: Slice, out: np.ndarray | None = None) -> np.ndarray:
        """Read a slice in HU, into `out` if that is given."""
        if one.file != self._file:
            self._frames, self._file = self._read_frames(one), one.file
        if one.frame >= len(self._frames):
            raise InputError(f"{one.file} is truncated. Copy or export the series again.")
        stored = self._frames[one.frame]
        hu = np.empty(stored.shape, np.float32) if out is None else out
        if one.slope == 1 and one.intercept.is_integer():  # Exact in float32, and one pass.
            np.add(stored, np.float32(one.intercept), out=hu, casting="unsafe")
        else:
            hu[...] = stored * one.slope + one.intercept
        if one.storage.padding is not None:
            _fill_padding(hu, stored, one)
        return hu

    def read_plane(self, plane: Sequence[Slice], out: np.ndarray | None = None, *, name: str) -> np.ndarray:
        """The pixels at one position. Slices that repeat it must hold the same ones."""
        hu = self.read_hu(plane[0], out)
        for repeat in plane[1:]:
            if not np.array_equal(hu, self.read_hu(repeat)):
                raise conflict(repeat, name=name)
        return hu

    def _read_frames(self, one: Slice) -> np.ndarray:
        storage = one.storage
        try:
            with self.open(one.file) as stream:
                content = stream.read(one.file.size + 1)
        except (*READ_ERRORS, KeyError) as error:
            raise InputError(f"{one.file} is damaged or could not be read. Copy or export it again.") from error
        dtype = np.dtype(f"<{'i' if storage.signed else 'u'}{storage.bits_allocated // 8}")
        if storage.offset is None:
            stored = _decode(content, one).astype(dtype, copy=False)
        else:
            pixels = storage.rows * storage.columns
            frames = max(len(content) - storage.offset, 0) // (pixels * dtype.itemsize)
            stored = np.frombuffer(memoryview(content)[storage.offset :], dtype, frames * pixels)
        if unused := storage.bits_allocated - storage.bits_stored:  # They may hold an overlay, or lack the sign.
            stored = stored << unused
            stored >>= unused
        return stored.reshape(-1, storage.rows, storage.columns)


def _fill_padding(hu: np.ndarray, stored: np.ndarray, one: Slice) -> None:
    """Give declared padding one value, no higher than air's, which the search for the field of view then finds."""
    ends = np.sort(np.array(one.storage.padding).astype(stored.dtype))
    low_hu, high_hu = np.sort(ends * one.slope + one.intercept)
    if low_hu == high_hu <= AIR_HU or not (padded := (stored >= ends[0]) & (stored <= ends[1])).any():
        return
    if high_hu > AIR_HU and low_hu < _BRIGHT_PADDING_HU:
        from cbct2ct.core.morphology import convex_hulls, opened  # Loads scipy.

        # Some scanners declare a value that tissue has too. Stray pixels of it inside the field are tissue.
        padded &= (~convex_hulls(~padded[None]) | opened(padded[None], 3, (1, 1, 1)))[0]
    hu[padded] = min(low_hu, AIR_HU)


def stored_values(dataset: Dataset) -> np.ndarray:
    """An object's frames as they are stored.

    The JPEG family goes to imagecodecs: pydicom's plug-in for lossless JPEG is far slower, and under the GPL.
    """
    syntax = dataset.file_meta.setdefault("TransferSyntaxUID", uid.ExplicitVRBigEndian).value
    if syntax not in _DECODERS:
        return dataset.pixel_array.reshape(-1, dataset.Rows, dataset.Columns)
    frames = generate_frames(dataset.PixelData, number_of_frames=int(dataset.get("NumberOfFrames") or 1))
    return np.stack([getattr(imagecodecs, _DECODERS[syntax])(frame) for frame in frames])


def _decode(content: bytes, one: Slice) -> np.ndarray:
    try:
        stored = stored_values(pydicom.dcmread(io.BytesIO(content), force=True))
        if stored.shape[1:] != (one.storage.rows, one.storage.columns):
            raise ValueError
        return stored
    except Exception as error:  # Each decoder has its own.
        raise InputError(
            f"{one.file} is truncated or damaged, or its pixels cannot be decoded. Export it again, uncompressed."
        ) from error
