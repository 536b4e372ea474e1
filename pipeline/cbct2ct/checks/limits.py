"""Sizes past which input is refused before any memory is spent on it."""

MAX_VOXELS = 500_000_000
MAX_SIDE_MM = 4000.0
MAX_FILES = 250_000
MAX_UNZIPPED_BYTES = 20 * 10**9
MAX_DICOM_FILE_BYTES = 2 * 10**9
MAX_TEXT_BYTES = 20 * 10**6
MAX_GOALS = 1000
MAX_SLICE_PIXELS = 4096
MAX_HEADER_BYTES = 64 * 10**6
MAX_STRUCTURE_SIDE_MM = 3000.0
MAX_COORDINATE_MM = 10_000.0
MIN_DOSE_VOXEL_MM = 0.2
# A gamma criterion's distance, in the evaluated dose's finest voxels: the search grows with its cube, or its square.
MAX_GAMMA_VOXELS, MAX_GAMMA_PIXELS = 20, 100
# The node holds an object in memory while it arrives.
MAX_RECEIVED_BYTES = 10**9
MAX_ASSOCIATIONS = 10
MAX_SILENCE_S = 60.0
