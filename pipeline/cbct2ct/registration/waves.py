"""A displacement field as a sum of sine waves: smooth everywhere, and zero at the walls of its box."""

import math
from collections.abc import Sequence

import torch

from cbct2ct.core.separable import along_axes, transposed

# Bending is penalised. Motion wider than REACH_MM is not free, and detail finer than GRAIN_MM costs extra.
REACH_MM, GRAIN_MM = 60.0, 12.0
_CG_STEPS = 12


class Waves:
    """The waves of half-lengths down to `finest_mm`. Amplitudes are (3, z, y, x), in the order of the array's axes."""

    def __init__(self, low_mm: Sequence[float], high_mm: Sequence[float], finest_mm: float, like: torch.Tensor) -> None:
        self.low_mm, self.high_mm = low_mm, high_mm
        self._numbers = [
            torch.arange(1, int((high - low) / finest_mm) + 1).to(like) * math.pi / (high - low)
            for low, high in zip(low_mm, high_mm, strict=True)
        ]
        z, y, x = (numbers.square() for numbers in self._numbers)
        squared = z[:, None, None] + y[:, None] + x
        self.roughness = (REACH_MM**-2 + squared) ** 2 * (1 + GRAIN_MM**2 * squared)

    def padded(self, amplitudes: torch.Tensor | None) -> torch.Tensor:
        """Amplitudes of fewer waves, with zeros for the finer ones."""
        padded = self.roughness.new_zeros(3, *self.roughness.shape)
        if amplitudes is not None:
            padded[tuple(slice(count) for count in amplitudes.shape)] = amplitudes
        return padded

    def at(self, axes_mm: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The matrices that turn amplitudes into displacements on a grid. The waves are orthonormal over the box."""
        return [
            torch.sin((axis_mm[:, None] - low) * numbers) * math.sqrt(2 / (high - low))
            for axis_mm, numbers, low, high in zip(axes_mm, self._numbers, self.low_mm, self.high_mm, strict=True)
        ]


def slopes(displacement_mm: torch.Tensor, step_mm: float) -> torch.Tensor:
    """The gradient in each cell between the nodes: [i, j] is the change of component i along axis j."""
    corner = displacement_mm[:, :-1, :-1, :-1]
    ahead = (displacement_mm[:, 1:, :-1, :-1], displacement_mm[:, :-1, 1:, :-1], displacement_mm[:, :-1, :-1, 1:])
    return torch.stack(ahead, 1).sub_(corner[:, None]).div_(step_mm)


def volume_ratios(displacement_mm: torch.Tensor, step_mm: float) -> torch.Tensor:
    """The Jacobian's determinant in each cell. At 0 or less, the field folds."""
    a, b, c = slopes(displacement_mm, step_mm) + torch.eye(3).to(displacement_mm)[..., None, None, None]
    return a[0] * (b[1] * c[2] - b[2] * c[1]) - a[1] * (b[0] * c[2] - b[2] * c[0]) + a[2] * (b[0] * c[1] - b[1] * c[0])


def _elastic_force(displacement_mm: torch.Tensor, stiffness: torch.Tensor, step_mm: float) -> torch.Tensor:
    """The gradient of the energy of strain. Turning and shifting cost nothing."""
    gradient = slopes(displacement_mm, step_mm)
    stress = (gradient + gradient.transpose(0, 1)).mul_(stiffness * step_mm**2)
    force = torch.zeros_like(displacement_mm)
    force[:, :-1, :-1, :-1] = -stress.sum(1)
    force[:, 1:, :-1, :-1] += stress[:, 0]
    force[:, :-1, 1:, :-1] += stress[:, 1]
    force[:, :-1, :-1, 1:] += stress[:, 2]
    return force


def newton_step(
    amplitudes: torch.Tensor,
    pull: torch.Tensor,
    curvature: torch.Tensor,
    stiffness: torch.Tensor,
    roughness: torch.Tensor,
    at_nodes: Sequence[torch.Tensor],
    step_mm: float,
) -> torch.Tensor:
    """The change of amplitudes that balances the images' `pull` against strain and bending, by conjugate gradients.

    `curvature` (3, 3, z, y, x) is how fast the pull at each node falls as the node moves.
    """
    from_nodes = transposed(at_nodes)
    strain = _elastic_force(along_axes(amplitudes, at_nodes), stiffness, step_mm)
    residual = pull - along_axes(strain, from_nodes) - roughness * amplitudes
    usual = curvature.diagonal().mean(-1).median() / step_mm**3
    scale = 1 / (roughness + usual + curvature.diagonal().mean() / step_mm**3 * 0.1)
    change, search_direction = torch.zeros_like(amplitudes), residual * scale
    size = (residual * search_direction).sum()
    for _ in range(_CG_STEPS):
        displacement_mm = along_axes(search_direction, at_nodes)
        force = _elastic_force(displacement_mm, stiffness, step_mm).add_((curvature * displacement_mm).sum(1))
        response = along_axes(force, from_nodes).addcmul_(roughness, search_direction)
        length = size / (search_direction * response).sum().clamp(min=1e-30)
        change += length * search_direction
        residual -= length * response
        earlier, size = size, (residual.square() * scale).sum()
        search_direction = residual * scale + search_direction * (size / earlier.clamp(min=1e-30))
    return change
