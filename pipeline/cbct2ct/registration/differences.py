"""Where two aligned scans show different anatomy, whatever their shading."""

from dataclasses import dataclass

import numpy as np
import SimpleITK as sitk
from scipy import ndimage

from cbct2ct.core.axial import AxialStack, block_mean, block_shape, enlarged, whole_blocks
from cbct2ct.core.grids import AnyImage
from cbct2ct.core.morphology import dilate, erode
from cbct2ct.core.units import to_attenuation
from cbct2ct.masks.air_level import measure_levels

WORKING_MM, SHADING_MM = 2.0, 24.0
# Intensities, from 0 for air to 1 for soft tissue. A difference counts when it jumps a whole gap.
AIR_BELOW, TISSUE_ABOVE = 0.45, 0.75
SOFT_BELOW, DENSE_ABOVE = 1.12, 1.35
# Near the field's edge, a difference may be the CBCT's rim.
RIM_MM = 24.0


@dataclass(frozen=True)
class AnatomyComparison:
    """Both scans as (z, y, x) intensities on a working grid, the CBCT without shading. `known` is where both count."""

    cbct: np.ndarray
    ct: np.ndarray
    known: np.ndarray
    away_from_rim: np.ndarray
    spacing_mm: np.ndarray
    block: tuple[int, ...]
    shading: np.ndarray  # What the CBCT was divided by.

    @classmethod
    def of(cls, cbct: AnyImage, ct: AnyImage, *, fov_mask: AnyImage, where: AnyImage) -> AnatomyComparison:
        """Compare two scans. All four images share a grid, and `ct` is in HU."""
        stack = AxialStack.of(cbct)
        block, in_fov = (1, *block_shape(stack.spacing_mm[1:], WORKING_MM)), stack.read(fov_mask) > 0
        levels = measure_levels(stack.values, in_fov, stack.spacing_mm).widened()
        spacing_mm = stack.spacing_mm * block
        today = (block_mean(stack.values, block) - levels.air) / levels.contrast
        planned, inside = to_attenuation(block_mean(stack.read(ct), block)), whole_blocks(in_fov, block)
        known = inside & whole_blocks(stack.read(where) > 0, block)
        soft = known & (np.abs(planned - 1) < 0.2) & (today > AIR_BELOW)
        cell = block_shape(spacing_mm, SHADING_MM / 2)
        scanned, true = (ndimage.gaussian_filter(block_mean(each * soft, cell), 1) + 1e-3 for each in (today, planned))
        gain = scanned / true
        for axis, count in enumerate(cell):
            gain = ndimage.uniform_filter1d(gain.repeat(count, axis), count | 1, axis)
        gain = gain[tuple(slice(count) for count in today.shape)]
        return cls(
            today / gain, planned, known, erode(inside, RIM_MM, spacing_mm, border=False), spacing_mm, block, gain
        )

    def on_working_grid(self, ct: sitk.Image) -> np.ndarray:
        """The intensities of a further image in HU."""
        return to_attenuation(block_mean(AxialStack.of(ct).values, self.block))

    def air_against_tissue(self) -> np.ndarray:
        """Where one scan has air and the other tissue."""
        lost = (self.cbct < AIR_BELOW) & (self.ct > TISSUE_ABOVE) & self.away_from_rim
        return self.thick(lost) | self.thick((self.ct < AIR_BELOW) & (self.cbct > TISSUE_ABOVE))

    def dense_against_soft(self) -> np.ndarray:
        """Where one scan has bone, metal or contrast agent and the other soft tissue."""
        come = (self.cbct > DENSE_ABOVE) & (self.ct < SOFT_BELOW)
        gone = (self.ct > DENSE_ABOVE) & (self.cbct < SOFT_BELOW)
        return self.thick((come | gone) & self.away_from_rim)

    def thick(self, mask: np.ndarray) -> np.ndarray:
        """What is at least two working voxels across. Thinner differences are blur and noise."""
        mask = mask & self.known
        squares = np.zeros_like(mask)
        squares[:, 1:, 1:] = mask[:, 1:, 1:] & mask[:, :-1, 1:] & mask[:, 1:, :-1] & mask[:, :-1, :-1]
        return mask & dilate(squares, 2 * self.spacing_mm[1:].max(), self.spacing_mm)

    def volume_cc(self, mask: np.ndarray) -> float:
        """The volume of a mask on the working grid."""
        return float(np.count_nonzero(mask) * self.spacing_mm.prod() / 1000)


def differing_anatomy(cbct: sitk.Image, ct: sitk.Image, *, fov_mask: sitk.Image, where: sitk.Image) -> sitk.Image:
    """1 round gas, skin, bone and contrast agent that only one scan has."""
    both, stack = AnatomyComparison.of(cbct, ct, fov_mask=fov_mask, where=where), AxialStack.of(cbct)
    found = dilate(both.air_against_tissue() | both.dense_against_soft(), WORKING_MM, both.spacing_mm)
    return stack.to_mask(enlarged(found, both.block, stack.values.shape))
