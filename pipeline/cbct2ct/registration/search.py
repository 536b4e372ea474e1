"""Tries every translation at once, by correlation in the Fourier domain."""

import numpy as np
from scipy import fft

from cbct2ct.masks.morphology import grown_in_3d
from cbct2ct.registration.volumes import MATTER_DENSITY, Volume

PEAK_SEPARATION_VOXELS = 5


def best_translations_mm(cbct: Volume, ct: Volume, *, count: int) -> list[np.ndarray]:
    """The shifts from CBCT points to CT points at which the two are most alike, best first."""
    used = cbct.valid & grown_in_3d(cbct.density > MATTER_DENSITY)
    fixed, moving = cbct.structure * used, ct.structure
    shape = [fft.next_fast_len(a + b - 1, real=True) for a, b in zip(fixed.shape, moving.shape, strict=True)]

    def correlate(of_cbct: np.ndarray, of_ct: np.ndarray) -> np.ndarray:
        spectra = [fft.rfftn(each.astype(np.float32), shape) for each in (of_cbct[::-1, ::-1, ::-1], of_ct)]
        return fft.irfftn(spectra[0] * spectra[1], shape)

    # The correlation within the overlap, times the root of the overlap's share, so that a sliver cannot win by
    # chance: the CBCT's energy within the overlap cancels.
    energy = correlate(used, moving**2)
    score = correlate(fixed, moving) / np.sqrt(np.maximum(energy, 0.05 * energy.max()) + 1e-6)

    shifts = []
    for _ in range(count):
        peak = np.array(np.unravel_index(score.argmax(), score.shape))
        score[tuple(slice(max(i - PEAK_SEPARATION_VOXELS, 0), i + PEAK_SEPARATION_VOXELS + 1) for i in peak)] = -np.inf
        shifts.append(ct.origin_mm - cbct.origin_mm + (peak - fixed.shape + 1) * cbct.step_mm)
    return shifts
