"""Errors by tissue, told apart by the reference CT's values."""

import math
from dataclasses import dataclass

import numpy as np

from cbct2ct.metrics.conventions import errors_hu

# Each range holds its lower end.
TISSUES_HU = {
    "gas_and_lung": (-math.inf, -150.0),
    "soft_tissue": (-150.0, 150.0),
    "spongy_bone": (150.0, 300.0),
    "dense_bone": (300.0, math.inf),
}
TISSUE_METRICS = ("mae_hu", "rmse_hu", "bias_hu")


@dataclass(frozen=True)
class TissueErrors:
    mae_hu: float
    rmse_hu: float
    bias_hu: float
    voxels: int


def errors_by_tissue(image_hu: np.ndarray, ct_hu: np.ndarray) -> dict[str, TissueErrors]:
    """From the voxels in the mask. A tissue that the CT lacks is absent."""
    difference = np.subtract(image_hu, ct_hu, dtype=np.float32)
    groups = {name: difference[(ct_hu >= low) & (ct_hu < high)] for name, (low, high) in TISSUES_HU.items()}
    return {name: TissueErrors(*errors_hu(group), voxels=group.size) for name, group in groups.items() if group.size}
