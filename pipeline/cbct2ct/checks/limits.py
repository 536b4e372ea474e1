"""Sizes past which input is refused before any memory is spent on it."""

MAX_VOXELS = 500_000_000
MAX_SIDE_MM = 4000.0
MAX_FILES = 250_000
MAX_UNZIPPED_BYTES = 20 * 10**9
MAX_DICOM_FILE_BYTES = 2 * 10**9
MAX_TEXT_BYTES = 20 * 10**6
MAX_SLICE_PIXELS = 4096
