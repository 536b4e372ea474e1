"""Grids and rigid transforms as matrices."""

import numpy as np
import SimpleITK as sitk

from cbct2ct.images import steps_mm


def matrix_of(transform: sitk.Transform | None) -> np.ndarray:
    """The 4x4 matrix of a linear transform. None is the identity."""
    matrix = np.eye(4)
    if transform is not None:
        origin, *ends = (np.array(transform.TransformPoint(point)) for point in np.eye(4, 3, -1).tolist())
        matrix[:3] = np.column_stack([*(ends - origin), origin])
    return matrix


def transform_of(matrix: np.ndarray) -> sitk.Transform:
    return sitk.AffineTransform(matrix[:3, :3].ravel().tolist(), matrix[:3, 3].tolist())


def index_to_mm(image: sitk.Image) -> np.ndarray:
    """The 4x4 matrix from an array index (z, y, x) to patient coordinates."""
    matrix = np.eye(4)
    matrix[:3, :3] = steps_mm(image)[:, ::-1]
    matrix[:3, 3] = image.GetOrigin()
    return matrix


def index_to_index(source: sitk.Image, target: sitk.Image, transform: sitk.Transform | None) -> np.ndarray:
    """The 3x4 matrix from one image's array indices to another's."""
    return np.linalg.solve(index_to_mm(target), matrix_of(transform) @ index_to_mm(source))[:3]


def applied(matrix: np.ndarray, points: np.ndarray) -> np.ndarray:
    return points @ matrix[:3, :3].T + matrix[:3, 3]


def corners_mm(image: sitk.Image) -> np.ndarray:
    """Of the voxels' outer faces."""
    return applied(index_to_mm(image), np.array(list(np.ndindex(2, 2, 2))) * image.GetSize()[::-1] - 0.5)


def axial_grid(low_mm: np.ndarray, size: np.ndarray, spacing_mm: np.ndarray) -> sitk.Image:
    """An empty mask along the patient's axes, whose first voxel has its centre at `low_mm`."""
    grid = sitk.Image([int(count) for count in size], sitk.sitkUInt8)
    grid.SetOrigin(np.asarray(low_mm, float).tolist())
    grid.SetSpacing(np.asarray(spacing_mm, float).tolist())
    return grid
