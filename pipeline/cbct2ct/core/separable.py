"""Operations on (..., z, y, x) tensors that are one small matrix for each axis."""

from collections.abc import Sequence

import torch


def along_axes(values: torch.Tensor, matrices: Sequence[torch.Tensor]) -> torch.Tensor:
    """Apply an (out, in) matrix along each of the last three axes, in the order that takes the fewest products."""
    for axis in sorted(range(3), key=lambda axis: 1 / matrices[axis].shape[1] - 1 / matrices[axis].shape[0]):
        if axis == 0:
            values = (matrices[0] @ values.flatten(-2)).unflatten(-1, values.shape[-2:])
        else:
            values = matrices[1] @ values if axis == 1 else values @ matrices[2].T
    return values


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
        return along_axes(values, self._gather)

    def means(self, values: torch.Tensor) -> torch.Tensor:
        """The weighted mean of the voxels round each node."""
        return self.sums(values) / self._voxels

    def spread(self, at_nodes: torch.Tensor) -> torch.Tensor:
        """Interpolate the nodes' values at the voxels."""
        return along_axes(at_nodes, self._spread)

    def blur(self, values: torch.Tensor) -> torch.Tensor:
        """Take the voxels to the nodes and back."""
        return self.spread(self.means(values))
