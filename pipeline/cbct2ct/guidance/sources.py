"""The values of the mask that records where each voxel of a synthetic CT came from. 0 is neither."""

FROM_CBCT, FROM_CT = 1, 2
