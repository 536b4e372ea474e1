"""A rigid pose by the correlation of two volumes' structure: every translation at once, then Gauss-Newton steps."""

from dataclasses import dataclass

import numpy as np
from scipy import fft
from scipy.spatial.transform import Rotation

from cbct2ct.core.grids import applied
from cbct2ct.core.interpolation import linear_at
from cbct2ct.core.morphology import grown_in_3d
from cbct2ct.registration.volumes import MATTER_INTENSITY, Volume

PEAK_SEPARATION_VOXELS = 5


def best_translations_mm(cbct: Volume, ct: Volume, *, count: int) -> list[np.ndarray]:
    """The shifts from CBCT points to CT points at which the two are most alike, best first."""
    used = cbct.valid & grown_in_3d(cbct.intensity > MATTER_INTENSITY)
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


FEWEST_POINTS = 200
FEWEST_BONE_POINTS = 1500
MOST_STEPS = 25
LONGEST_STRIDE = 4.0
SETTLED_VOXELS = 0.01
# Residuals beyond this, in units of structure, are anatomy that changed, and count for less.
OUTLIER_RESIDUAL = 0.7


@dataclass(frozen=True)
class Pose:
    """A rigid 4x4 matrix, and how well the scans match under it."""

    cbct_to_ct: np.ndarray
    similarity: float
    overlap: float

    @property
    def score(self) -> float:
        """What poses are ranked by: likeness over a sliver is worth less than over the whole scan."""
        return self.similarity * self.overlap**0.5


class Matcher:
    """Compares a sample of the CBCT's points with the CT, at one resolution."""

    def __init__(self, cbct: Volume, ct: Volume, *, points: int) -> None:
        self._cbct, self._ct, self._points = cbct, ct, points
        self._fixed, self._moving, self._candidates = cbct.structure, ct.structure_or_nan, cbct.tissue_indices
        self._indices = _thin_out(self._candidates, points)

    def refine(self, cbct_to_ct: np.ndarray) -> Pose:
        """Improve a pose on all the tissue."""
        return self._pose(self._indices, self._descend(self._indices, cbct_to_ct))

    def refine_on_bone(self, cbct_to_ct: np.ndarray, *, fewest: int = FEWEST_BONE_POINTS) -> Pose:
        """Improve a pose on the skeleton, which does not move between the days and tells one patient from another."""
        chosen = self._candidates[self._sample(self._ct.near_bone, self._candidates, cbct_to_ct) > 0.5]
        indices = _thin_out(chosen, self._points) if len(chosen) >= fewest else self._indices
        return self._pose(indices, self._descend(indices, cbct_to_ct))

    def tissue_similarity(self, cbct_to_ct: np.ndarray) -> float:
        """How well all the tissue matches under a pose."""
        return self._pose(self._indices, cbct_to_ct).similarity

    def overlap(self, cbct_to_ct: np.ndarray) -> float:
        """The share of the CBCT's tissue that the CT covers."""
        return float(np.isfinite(self._sample(self._moving, self._indices, cbct_to_ct)).mean())

    def _pose(self, indices: np.ndarray, cbct_to_ct: np.ndarray) -> Pose:
        moving = self._sample(self._moving, indices, cbct_to_ct)
        seen = np.isfinite(moving)
        if seen.sum() < FEWEST_POINTS:
            return Pose(cbct_to_ct, similarity=0.0, overlap=0.0)
        return Pose(cbct_to_ct, _correlation(self._fixed[*indices[seen].T], moving[seen]), self.overlap(cbct_to_ct))

    def _sample(self, of_ct: np.ndarray, indices: np.ndarray, cbct_to_ct: np.ndarray) -> np.ndarray:
        first_mm = applied(cbct_to_ct, self._cbct.origin_mm) - self._ct.origin_mm
        turned = (cbct_to_ct[:3, :3] * self._cbct.step_mm) @ indices.T.astype(float)
        return linear_at(of_ct, (turned + first_mm[:, None]) / self._ct.step_mm)

    def _descend(self, indices: np.ndarray, cbct_to_ct: np.ndarray) -> np.ndarray:
        """Inverse compositional steps: the Jacobian is the CBCT's, so each step samples the CT only once."""
        if len(indices) < FEWEST_POINTS:
            return cbct_to_ct
        step_mm, fixed = self._cbct.step_mm, self._fixed[*indices.T]
        differences = [self._fixed[*(indices + d).T] - self._fixed[*(indices - d).T] for d in np.eye(3, dtype=int)]
        gradient = np.stack(differences, axis=1) / (2 * step_mm)
        points_mm = indices * step_mm + self._cbct.origin_mm
        centre_mm = points_mm.mean(axis=0)
        radius_mm = np.linalg.norm(points_mm.std(axis=0))
        jacobian = np.hstack([np.cross(points_mm - centre_mm, gradient) / radius_mm, gradient])
        last, stride = np.zeros(6), 1.0
        for _ in range(MOST_STEPS):
            moving = self._sample(self._moving, indices, cbct_to_ct)
            seen = np.isfinite(moving)
            if seen.sum() < FEWEST_POINTS:
                break
            gain = max(_correlation(fixed[seen], moving[seen]), 0.3)
            residual = np.where(seen, gain * fixed - moving, 0)
            weighted = jacobian.T * (seen / (1 + (residual / OUTLIER_RESIDUAL) ** 2))
            # Least squares leaves alone a direction that the anatomy does not fix, such as a cylinder's axis.
            move = np.linalg.lstsq(weighted @ jacobian, weighted @ residual / gain, rcond=1e-4)[0]
            # Noise in the gradient makes steps too short, so they lengthen while they keep their heading.
            stride, last = min(1.5 * stride, LONGEST_STRIDE) if _correlation(move, last) > 0.7 else 1.0, move
            cbct_to_ct = cbct_to_ct @ _about(centre_mm, stride * move[:3] / radius_mm, stride * move[3:])
            if np.linalg.norm(move) < SETTLED_VOXELS * step_mm:
                break
        return cbct_to_ct


def _about(centre_mm: np.ndarray, rotation_vector: np.ndarray, shift_mm: np.ndarray) -> np.ndarray:
    matrix = np.eye(4)
    matrix[:3, :3] = Rotation.from_rotvec(rotation_vector).as_matrix()
    matrix[:3, 3] = centre_mm + shift_mm - matrix[:3, :3] @ centre_mm
    return matrix


def _thin_out(indices: np.ndarray, count: int) -> np.ndarray:
    return indices[np.sort(np.random.default_rng(0).permutation(len(indices))[:count])]


def _correlation(a: np.ndarray, b: np.ndarray) -> float:
    return float(a @ b / (np.linalg.norm(a) * np.linalg.norm(b) + 1e-6))
