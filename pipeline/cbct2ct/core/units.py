"""Hounsfield units, and the attenuation coefficients that the networks see."""

from typing import Any

AIR_HU = -1000.0
# Coefficients are relative to water's: air is 0, water is 1, and one unit is 1000 HU.
HU_PER_ATTENUATION = 1000.0
# Where a voxel of a synthetic CT came from. 0 is the air round them, and UNKNOWN where a cut-off body goes on.
FROM_CBCT, FROM_CT, UNKNOWN = 1, 2, 3
# Why a voxel of a synthetic CT is in doubt. 0 is none, and a higher one hides a lower.
UNCERTAIN, DEPARTS, TOO_LITTLE_DATA = 1, 2, 3
# The coefficient that tells a guided network where a scan has no voxels.
NO_DATA = -1.0
# A usual CT's table: HU, and their electron densities relative to water.
DENSITY_TABLE = (-1000, 0, 100, 3000), (0.0, 1.0, 1.07, 2.6)


def to_attenuation[Values: Any](hu: Values) -> Values:
    """Turn HU into coefficients relative to water's."""
    return (hu - AIR_HU) / HU_PER_ATTENUATION


def to_hu[Values: Any](attenuation: Values) -> Values:
    """Turn coefficients relative to water's into HU."""
    return attenuation * HU_PER_ATTENUATION + AIR_HU
