"""Gauss-Newton refinement of a rigid pose on the correlation of two volumes' structure."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from cbct2ct.registration.volumes import MATTER_DENSITY, Volume

MOST_POINTS = 30_000
FEWEST_POINTS = 200
MOST_STEPS = 30
SETTLED_VOXELS = 0.01
BONE_DENSITY = 1.18
# Residuals beyond this, in units of structure, are anatomy that changed, and count for less.
OUTLIER_RESIDUAL = 0.7


@dataclass(frozen=True)
class Pose:
    cbct_to_ct: np.ndarray
    similarity: float
    overlap: float


class Matcher:
    """Compares a sample of the CBCT's points with the CT, at one resolution."""

    def __init__(self, cbct: Volume, ct: Volume) -> None:
        self._cbct, self._ct = cbct, ct
        self._fixed = cbct.structure()
        self._moving = np.where(ct.valid, ct.structure(), np.nan)
        # Interior points only: a gradient needs valid neighbours.
        self._candidates = np.argwhere(ndimage.binary_erosion(cbct.valid) & (cbct.density > MATTER_DENSITY / 2))
        self._indices = _thin_out(self._candidates)

    def score(self, cbct_to_ct: np.ndarray) -> Pose:
        moving = self._sample(self._moving, self._indices, cbct_to_ct)
        seen = np.isfinite(moving)
        if seen.sum() < FEWEST_POINTS:
            return Pose(cbct_to_ct, 0.0, 0.0)
        return Pose(cbct_to_ct, _correlation(self._fixed[*self._indices[seen].T], moving[seen]), float(seen.mean()))

    def refine(self, cbct_to_ct: np.ndarray) -> Pose:
        return self.score(self._descend(self._indices, cbct_to_ct))

    def refine_on_bone(self, cbct_to_ct: np.ndarray) -> Pose:
        """Skin, gas and organs move between the days; the skeleton is what a rigid pose can match."""
        density = self._ct.density
        near_bone = ndimage.maximum_filter(density > BONE_DENSITY, 3) & (ndimage.minimum_filter(density, 3) > 0.5)
        chosen = self._sample(near_bone.astype(np.float32), self._candidates, cbct_to_ct) > 0.5
        return self.score(self._descend(_thin_out(self._candidates[chosen]), cbct_to_ct))

    def _sample(self, of_ct: np.ndarray, indices: np.ndarray, cbct_to_ct: np.ndarray) -> np.ndarray:
        points_mm = cbct_to_ct[:3, :3] @ (indices * self._cbct.step_mm + self._cbct.origin_mm).T + cbct_to_ct[:3, 3:]
        at = (points_mm - self._ct.origin_mm[:, None]) / self._ct.step_mm
        return ndimage.map_coordinates(of_ct, at, order=1, cval=np.nan)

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
            cbct_to_ct = cbct_to_ct @ _about(centre_mm, move[:3] / radius_mm, move[3:])
            if np.linalg.norm(move) < SETTLED_VOXELS * step_mm:
                break
        return cbct_to_ct


def _about(centre_mm: np.ndarray, rotation_vector: np.ndarray, shift_mm: np.ndarray) -> np.ndarray:
    matrix = np.eye(4)
    matrix[:3, :3] = Rotation.from_rotvec(rotation_vector).as_matrix()
    matrix[:3, 3] = centre_mm + shift_mm - matrix[:3, :3] @ centre_mm
    return matrix


def _thin_out(indices: np.ndarray) -> np.ndarray:
    return indices[np.sort(np.random.default_rng(0).permutation(len(indices))[:MOST_POINTS])]


def _correlation(a: np.ndarray, b: np.ndarray) -> float:
    return float(a @ b / (np.linalg.norm(a) * np.linalg.norm(b) + 1e-6))
