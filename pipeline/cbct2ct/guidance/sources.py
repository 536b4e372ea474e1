"""The values of the mask that records where each voxel of a synthetic CT came from."""

FROM_NEITHER, FROM_CBCT, FROM_CT = 0, 1, 2
