"""Grids and rigid transforms as matrices."""

import numpy as np
import SimpleITK as sitk

from cbct2ct.core.grids import Grid, orientation
from cbct2ct.core.units import AIR_HU

LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])  # Its own inverse.
# A tilt that moves no voxel farther than this is rounding in the header, not a rotation.
_NEGLIGIBLE_MM = 0.002


def matrix_of(transform: sitk.Transform | None) -> np.ndarray:
    """The 4x4 matrix of a linear transform. None is the identity."""
    matrix = np.eye(4)
    if transform is not None:
        origin, *ends = (np.array(transform.TransformPoint(point)) for point in np.eye(4, 3, -1).tolist())
        matrix[:3] = np.column_stack([*(ends - origin), origin])
    return matrix


def is_rigid(matrix: np.ndarray) -> bool:
    """Whether a 4x4 matrix only turns and shifts, but for rounding to three decimals. This is the one test of that."""
    if matrix.shape != (4, 4) or not np.isfinite(matrix).all():
        return False
    rotation = matrix[:3, :3]
    errors = np.r_[(rotation.T @ rotation - np.eye(3)).ravel(), matrix[3] - (0, 0, 0, 1)]
    return bool(np.abs(errors).max() <= 2e-3 and np.linalg.det(rotation) > 0)


def nearest_rotation(matrix: np.ndarray) -> np.ndarray:
    """The orthogonal 3x3 matrix that `matrix` was before it was rounded."""
    left, _, right = np.linalg.svd(matrix)
    return left @ right


def moved(image: sitk.Image, matrix: np.ndarray) -> sitk.Image:
    """The same voxels, at the coordinates that a rigid 4x4 matrix takes them to."""
    result = sitk.Image(image)
    result.SetDirection(nearest_rotation(matrix[:3, :3] @ np.reshape(image.GetDirection(), (3, 3))).ravel().tolist())
    result.SetOrigin(applied(matrix, np.array(image.GetOrigin())).tolist())
    return result


def transform_of(matrix: np.ndarray) -> sitk.Transform:
    return sitk.AffineTransform(matrix[:3, :3].ravel().tolist(), matrix[:3, 3].tolist())


def index_to_mm(image: sitk.Image) -> np.ndarray:
    """The 4x4 matrix from an array index (z, y, x) to patient coordinates."""
    matrix = np.eye(4)
    matrix[:3, :3] = Grid.of(image).steps_mm[:, ::-1]
    matrix[:3, 3] = image.GetOrigin()
    return matrix


def ras_affine(grid: Grid) -> np.ndarray:
    """The 4x4 matrix from an index (x, y, z) to RAS coordinates, as NIfTI and MONAI have it."""
    return LPS_TO_RAS @ np.vstack([np.column_stack([grid.steps_mm, grid.origin_mm]), (0, 0, 0, 1)])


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


def is_tilted(image: sitk.Image) -> bool:
    """Whether the image's axes are turned from the patient's by more than a header's rounding."""
    direction, half_mm = (
        np.reshape(image.GetDirection(), (3, 3)),
        (np.array(image.GetSize()) - 1) / 2 * image.GetSpacing(),
    )
    return bool((np.abs(direction - direction.round()) @ half_mm).max() > _NEGLIGIBLE_MM)


def to_axial(image: sitk.Image) -> sitk.Image:
    """The same anatomy at the same coordinates, on a right-handed grid whose axes are the patient's.

    Axial slices keep their rows and columns, since planning systems check them against the patient position.
    """
    code = orientation(image)
    if code[2] not in "SI":
        image = sitk.DICOMOrient(image, code := "LPS")
    axes = np.array([[(letter == plus) - (letter == minus) for letter in code] for plus, minus in ("LR", "PA", "SI")])
    if np.linalg.det(axes) < 0:
        image, axes = image[:, :, ::-1], axes * [1, 1, -1]
    direction = tuple(axes.ravel().astype(float).tolist())
    if not is_tilted(image):
        axial = sitk.Image(image)
        if axial.GetDirection() != direction:  # Setting it copies the voxels.
            axial.SetDirection(direction)
        return axial
    spacing_mm, half = np.array(image.GetSpacing()), (np.array(image.GetSize()) - 1) / 2
    grown = half + np.maximum(np.round(np.abs(axes.T @ Grid.of(image).steps_mm) @ half / spacing_mm - half), 0)
    origin_mm = image.TransformContinuousIndexToPhysicalPoint(half.tolist()) - axes @ (grown * spacing_mm)
    size, grid = (2 * grown + 1).astype(int).tolist(), (origin_mm.tolist(), image.GetSpacing(), direction)
    return sitk.Resample(image, size, sitk.Transform(), sitk.sitkLinear, *grid, AIR_HU, sitk.sitkFloat32)
