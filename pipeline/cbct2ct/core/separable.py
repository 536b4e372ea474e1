"""Operations on (..., z, y, x) tensors that are one small matrix for each axis."""

from collections.abc import Sequence

import numpy as np
import torch
from numba import njit


def along_axes(values: torch.Tensor, matrices: Sequence[torch.Tensor]) -> torch.Tensor:
    """Apply an (out, in) matrix along each of the last three axes, in the order that takes the fewest products."""
    for axis in sorted(range(3), key=lambda axis: 1 / matrices[axis].shape[1] - 1 / matrices[axis].shape[0]):
        if axis == 0:
            values = (matrices[0] @ values.flatten(-2)).unflatten(-1, values.shape[-2:])
        else:
            values = matrices[1] @ values if axis == 1 else values @ matrices[2].T
    return values


def _along_bands(values: torch.Tensor, matrices: Sequence[torch.Tensor]) -> torch.Tensor:
    """`along_axes` for matrices that are nearly all zeros. A CPU skips those along z and y."""
    if values.device.type != "cpu" or values.dtype != torch.float32 or values.requires_grad:
        return along_axes(values, matrices)
    shrinks = len(matrices[2]) < values.shape[-1]
    values = values if shrinks else values @ matrices[2].T
    for axis in (-3, -2) if shrinks else (-2, -3):
        before, after = values.shape[:axis], values.shape[axis + 1 :]
        result = values.new_empty(*before, len(matrices[axis]), *after)
        blocks = (each.contiguous().view(before.numel(), -1, after.numel()).numpy() for each in (values, result))
        _mix_rows(matrices[axis].contiguous().numpy(), *blocks)
        values = result
    return values @ matrices[2].T if shrinks else values


@njit(cache=True, nogil=True, fastmath={"contract"})
def _mix_rows(matrix: np.ndarray, blocks: np.ndarray, results: np.ndarray) -> None:
    for block in range(len(blocks)):
        for row in range(len(matrix)):
            result = results[block, row]
            result[:] = 0
            for column in range(matrix.shape[1]):
                weight = matrix[row, column]
                if weight != 0:
                    given = blocks[block, column]
                    for n in range(len(result)):
                        result[n] += weight * given[n]


def transposed(matrices: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The matrices that go the other way."""
    return [matrix.T.contiguous() for matrix in matrices]


class Neighbourhoods:
    """Local means at nodes `step_mm` apart, and the way back to the voxels. There and back is a wide blur."""

    def __init__(self, axes_mm: Sequence[torch.Tensor], step_mm: float) -> None:
        self.nodes_mm, self._spread = [], []
        for axis_mm in axes_mm:
            count = int((axis_mm[-1] - axis_mm[0]) / step_mm) + 2
            nodes_mm = (axis_mm[0] + axis_mm[-1]) / 2 + (torch.arange(count).to(axis_mm) - (count - 1) / 2) * step_mm
            self.nodes_mm.append(nodes_mm)
            self._spread.append((1 - (axis_mm[:, None] - nodes_mm).abs() / step_mm).clamp(min=0))
        self._gather = transposed(self._spread)
        self._voxels = self.sums(axes_mm[0].new_ones([len(axis) for axis in axes_mm])).clamp(min=1e-6)

    def sums(self, values: torch.Tensor) -> torch.Tensor:
        """The weighted sum of the voxels round each node."""
        return _along_bands(values, self._gather)

    def means(self, values: torch.Tensor) -> torch.Tensor:
        """The weighted mean of the voxels round each node."""
        return self.sums(values) / self._voxels

    def spread(self, at_nodes: torch.Tensor) -> torch.Tensor:
        """Interpolate the nodes' values at the voxels."""
        return _along_bands(at_nodes, self._spread)

    def blur(self, values: torch.Tensor) -> torch.Tensor:
        """Take the voxels to the nodes and back."""
        return self.spread(self.means(values))
