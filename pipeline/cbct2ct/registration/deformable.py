"""Deformable registration of a planning CT to a CBCT, by Gauss-Newton steps on a smooth field."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import SimpleITK as sitk
import torch
from torch.nn import functional

from cbct2ct.core.devices import choose_device
from cbct2ct.core.morphology import grown_in_3d
from cbct2ct.core.separable import Neighbourhoods, along_axes, transposed
from cbct2ct.registration.overlap import Intensities, on_common_grid
from cbct2ct.registration.sampling import sample
from cbct2ct.registration.volumes import BONE_INTENSITY, MovingCT
from cbct2ct.registration.waves import Waves, newton_step, volume_ratios


class Level(NamedTuple):
    """One resolution: the sizes of its voxels, nodes and finest waves, the cost of bending, and its steps."""

    voxel_mm: float
    node_mm: float
    wave_mm: float
    bending: float
    steps: int


# Coarse levels are stiff: they see little but the skin, along which a soft field would slide.
LEVELS = (Level(8, 16, 24, 1000, 6), Level(4, 10, 14, 100, 6), Level(2, 8, 9, 4, 7))
# Beyond the CBCT, the field fades to the rigid fit over this distance.
FADE_MM = 60.0
STORED_MM = 5.0
# Reweighting makes the steps fall short, so each is lengthened, and repeats a share of the one before.
STRIDE, MOMENTUM = 1.25, 0.35
BONE_STIFFNESS = 12.0
# Where a cell shrinks or swells past the first factor it is stiffened. No step may take it past the second.
STRAINED_RATIO, LEAST_RATIO = 0.4, 0.15
# The scans differ by this much noise and, at an edge, by as much as a shift of this many voxels would make.
NOISE_INTENSITY, EDGE_VOXELS = 0.008, 0.7
# This share of its own squared difference counts as noise too, which limits the pull of an artefact.
OUTLIER_SHARE = 0.05
FLAT_VARIANCE = 0.002
GAS_INTENSITY, LUNG_INTENSITIES = 0.6, (0.08, 0.5)
SHADING_MM, NOISE_MM, GAS_MM, LUNG_MM = 4.5, 6.0, 10.0, 30.0


@dataclass(frozen=True)
class Deformation:
    """The whole transform, rigid fit included, and figures of what the deformation adds to that in the body."""

    cbct_to_ct: sitk.Transform
    least_jacobian: float
    largest_jacobian: float
    shift_p95_mm: float


@torch.no_grad()
def register_deformable(
    cbct: sitk.Image, ct: MovingCT, rigid: sitk.Transform, *, fov_mask: sitk.Image, device: torch.device | str | None
) -> Deformation:
    """Follow the soft tissue, from the `rigid` fit of the bones. `fov_mask` is the CBCT's field of view."""
    device = choose_device(None if device is None else str(device))
    fixed, moving, grid = on_common_grid(cbct, ct, rigid, fov_mask=fov_mask, device=device)
    low_mm = [-FADE_MM] * 3
    high_mm = [np.ceil(float(axis[-1]) / STORED_MM) * STORED_MM + FADE_MM for axis in fixed.axes_mm]
    amplitudes = None
    for level in LEVELS:
        waves = Waves(low_mm, high_mm, level.wave_mm, fixed.values)
        fit = _Fit(fixed.shrunk(level.voxel_mm), moving.shrunk(level.voxel_mm), waves, level)
        amplitudes = fit.descend(waves.padded(amplitudes))
    assert amplitudes is not None
    return _deformation(amplitudes, waves, fixed, grid, rigid)


class _Fit:
    """One resolution."""

    def __init__(self, fixed: Intensities, moving: Intensities, waves: Waves, level: Level) -> None:
        self.fixed, self.moving, self.waves, self.level = fixed, moving, waves, level
        self.target, self.known = fixed.values.nan_to_num(), fixed.values.isfinite()
        steps_mm = [max(step_mm, 2 * level.voxel_mm) for step_mm in (level.node_mm, SHADING_MM, NOISE_MM)]
        self.nodes, self.shading, self.noise = (Neighbourhoods(fixed.axes_mm, step_mm) for step_mm in steps_mm)
        self.at_voxels, self.at_nodes = waves.at(fixed.axes_mm), waves.at(self.nodes.nodes_mm)

    def descend(self, amplitudes: torch.Tensor) -> torch.Tensor:
        step_mm, voxel_mm3 = self.level.node_mm, float(np.prod(self.fixed.spacing_mm))
        values, body = (self._warped(amplitudes, each) for each in (self.moving.values, self.moving.body))
        usable = self.known & ~self._changed_gas(values, body)
        bone = self.nodes.means((values > BONE_INTENSITY).float())
        stiffness = BONE_STIFFNESS * (2 * functional.avg_pool3d(bone[None], 2, 1)[0]).clamp(max=1).square()
        weights, change = usable.float(), torch.zeros_like(amplitudes)
        for step in range(self.level.steps):
            if step:
                values = self._warped(amplitudes, self.moving.values)
            residual, gradient, weights = self._compare(values, usable, weights)
            weighted = gradient * (weights * voxel_mm3)
            products = {(i, j): self.nodes.sums(weighted[i] * gradient[j]) for i in range(3) for j in range(i, 3)}
            curvature = torch.stack([products[min(i, j), max(i, j)] for i, j in np.ndindex(3, 3)]).unflatten(0, (3, 3))
            pull = along_axes(weighted.mul_(residual), transposed(self.at_voxels))
            roughness = self.level.bending * self.waves.roughness
            newton = newton_step(amplitudes, pull, curvature, stiffness, roughness, self.at_nodes, step_mm)
            change = STRIDE * newton + MOMENTUM * change
            for _ in range(6):
                ratios = volume_ratios(along_axes(amplitudes + change, self.at_nodes), step_mm)
                ratios = torch.minimum(ratios, 1 / ratios.abs())
                stiffness += (STRAINED_RATIO - ratios).clamp(0, STRAINED_RATIO) * BONE_STIFFNESS
                if ratios.min() > LEAST_RATIO:
                    amplitudes = amplitudes + change
                    break
                change /= 2
        return amplitudes

    def _warped(self, amplitudes: torch.Tensor, volume: torch.Tensor) -> torch.Tensor:
        spacing_mm = self.moving.spacing_mm
        places = along_axes(amplitudes / amplitudes.new_tensor(spacing_mm).view(3, 1, 1, 1), self.at_voxels)
        for axis, (here_mm, there_mm) in enumerate(zip(self.fixed.axes_mm, self.moving.axes_mm, strict=True)):
            places[axis] += ((here_mm - there_mm[0]) / spacing_mm[axis]).view(-1, *[1] * (2 - axis))
        return sample(volume, places)

    def _changed_gas(self, values: torch.Tensor, body: torch.Tensor) -> torch.Tensor:
        """The surroundings of gas that only one scan shows. Lungs do not come and go."""
        nearby, widely = (Neighbourhoods(self.fixed.axes_mm, step_mm) for step_mm in (GAS_MM, LUNG_MM))
        outside = grown_in_3d((self.fixed.body < 0.99) | (body < 0.99))
        under_skin = outside.logical_not_() & self.known & values.isfinite()
        today, planned = ((each < GAS_INTENSITY) & under_skin for each in (self.target, values))
        changed, either = (nearby.blur(each.float()) for each in (today ^ planned, today | planned))
        lung = widely.blur(((values > LUNG_INTENSITIES[0]) & (values < LUNG_INTENSITIES[1]) & under_skin).float()) > 0.2
        return grown_in_3d((today | planned) & (changed > 0.5 * either) & ~lung)

    def _compare(
        self, values: torch.Tensor, usable: torch.Tensor, weights: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The CBCT less the warped CT, the CT's gradient, and each voxel's weight, given its earlier one."""
        gradient = values.new_zeros(3, *values.shape)
        for axis, step_mm in enumerate(self.fixed.spacing_mm):
            along, slope = values.movedim(axis, 0), gradient[axis].movedim(axis, 0)
            torch.sub(along[2:], along[:-2], out=slope[1:-1]).mul_(0.5 / step_mm)
        steepness = gradient[0].square().addcmul_(gradient[1], gradient[1]).addcmul_(gradient[2], gradient[2])
        seen = (usable & (steepness + values).isfinite()).float()
        values, steepness, gradient = values.nan_to_num_(), steepness.nan_to_num_(), gradient.nan_to_num_()

        residual = self._without_shading(values, weights * seen).sub_(values).mul_(seen)

        # A voxel counts for less where the scans are noisy or unlike nearby, and where it differs much itself.
        squared = residual.square()
        nearby = self.noise.spread(self.noise.sums(squared) / (self.noise.sums(seen) + 1e-3))
        variance = steepness.mul_((EDGE_VOXELS * self.level.voxel_mm) ** 2).add_(NOISE_INTENSITY**2)
        return residual, gradient, seen.div_(variance.add_(nearby, alpha=0.5).add_(squared, alpha=OUTLIER_SHARE))

    def _without_shading(self, values: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """The CBCT with the brightness and contrast of the CT's `values`, by a straight line in each neighbourhood."""
        weighted, total = weights * values, self.shading.sums(weights) + 1e-3
        ct, cbct, ct_ct, ct_cbct = (
            self.shading.sums(each) / total
            for each in (weighted, weights * self.target, weighted * values, weighted * self.target)
        )
        # Where the CT is flat, its contrast is taken to scale as its brightness does.
        gain = (ct_cbct + 0.01) / (ct_ct + 0.01)
        contrast = (ct_cbct - ct * cbct + FLAT_VARIANCE * gain) / (ct_ct - ct * ct + FLAT_VARIANCE)
        contrast = contrast.clamp(gain / 1.5, gain * 1.5).clamp(0.3, 3)
        return (self.target - self.shading.spread(cbct - contrast * ct)).div_(self.shading.spread(contrast))


def _deformation(
    amplitudes: torch.Tensor, waves: Waves, fixed: Intensities, grid: sitk.Image, rigid: sitk.Transform
) -> Deformation:
    axes_mm = [
        torch.arange(low, high + STORED_MM / 2, STORED_MM).to(amplitudes)
        for low, high in zip(waves.low_mm, waves.high_mm, strict=True)
    ]
    displacement_mm = along_axes(amplitudes, waves.at(axes_mm))
    direction = np.reshape(grid.GetDirection(), (3, 3))
    in_lps_mm = displacement_mm.flip(0).permute(1, 2, 3, 0).double().cpu().numpy() @ direction.T
    stored = sitk.GetImageFromArray(in_lps_mm, isVector=True)
    stored.SetSpacing([STORED_MM] * 3)
    stored.SetDirection(grid.GetDirection())
    stored.SetOrigin((grid.GetOrigin() + direction @ waves.low_mm[::-1]).tolist())

    body_mm = fixed.body.nonzero()[::7] * displacement_mm.new_tensor(fixed.spacing_mm) + FADE_MM
    cells = body_mm.div(STORED_MM).long().unbind(1)
    ratios, shifts_mm = volume_ratios(displacement_mm, STORED_MM)[cells], displacement_mm.square().sum(0).sqrt()[cells]
    cbct_to_ct = sitk.CompositeTransform([rigid, sitk.DisplacementFieldTransform(stored)])
    return Deformation(cbct_to_ct, float(ratios.min()), float(ratios.max()), float(shifts_mm.quantile(0.95)))
