"""Grids and rigid transforms, and how two images are put voxel against voxel without resampling either."""

from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import SimpleITK as sitk

from cbct2ct.core.units import AIR_HU
from cbct2ct.errors import InputError

# NIfTI stores its geometry in single precision, and DICOM in short decimal strings.
GRID_TOLERANCE_MM = 0.05


class Grid(NamedTuple):
    """Voxel centres in LPS, in SimpleITK's terms and in the order that its sources of images take."""

    size: tuple[int, ...]
    origin_mm: tuple[float, ...]
    spacing_mm: tuple[float, ...]
    direction: tuple[float, ...]

    @classmethod
    def of(cls, image: AnyImage) -> Grid:
        """The grid of an image."""
        return cls(image.GetSize(), image.GetOrigin(), image.GetSpacing(), image.GetDirection())

    @property
    def steps_mm(self) -> np.ndarray:
        """The step from one voxel to the next along each axis, as columns."""
        return np.reshape(self.direction, (3, 3)) * self.spacing_mm

    def place(self, image: sitk.Image) -> sitk.Image:
        """Give an image this geometry, in place, and return it."""
        image.SetSpacing(self.spacing_mm)
        image.SetOrigin(self.origin_mm)
        image.SetDirection(self.direction)
        return image

    def image(self, voxels: np.ndarray) -> sitk.Image:
        """A copy of the (z, y, x) `voxels`, on this grid."""
        return self.place(sitk.GetImageFromArray(voxels))


@dataclass(frozen=True)
class ImageView:
    """An array that reads like a SimpleITK image, which cannot be made without a copy. A whole scan is 500 MB.

    It serves whatever asks only for an image's geometry and its `np.asarray`. ITK's filters need `as_itk`.
    """

    voxels: np.ndarray
    grid: Grid

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        voxels = np.array(self.voxels, dtype, copy=copy).view()
        voxels.flags.writeable = bool(copy)
        return voxels

    def GetSize(self) -> tuple[int, ...]:
        """The voxels along x, y and z."""
        return self.voxels.shape[::-1]

    def GetOrigin(self) -> tuple[float, ...]:
        """The first voxel's centre."""
        return tuple(self.grid.origin_mm)

    def GetSpacing(self) -> tuple[float, ...]:
        """The voxel size."""
        return tuple(self.grid.spacing_mm)

    def GetDirection(self) -> tuple[float, ...]:
        """The axes' direction cosines."""
        return tuple(self.grid.direction)


type AnyImage = sitk.Image | ImageView


def as_itk(image: AnyImage) -> sitk.Image:
    """The image itself, or a copy of a view."""
    return image.grid.image(image.voxels) if isinstance(image, ImageView) else image


def like(values: np.ndarray, grid: AnyImage) -> sitk.Image:
    """The (z, y, x) `values`, at the places of the voxels of `grid`."""
    return Grid.of(grid).image(values)


def as_float(image: sitk.Image) -> sitk.Image:
    """The image in float32. A cast would copy an image that already is."""
    return image if image.GetPixelID() == sitk.sitkFloat32 else sitk.Cast(image, sitk.sitkFloat32)


def orientation(image: AnyImage) -> str:
    """The patient direction that each of the axes x, y and z runs towards, such as "LPS"."""
    return sitk.DICOMOrientImageFilter.GetOrientationFromDirectionCosines(image.GetDirection())


def oriented(image: sitk.Image, letters: str) -> sitk.Image:
    """The image with its axes swapped and flipped to run towards `letters`."""
    return image if orientation(image) == letters else sitk.DICOMOrient(as_itk(image), letters)


def axial_axis(image: AnyImage) -> int:
    """The axis of the image's numpy array that runs from foot to head, or the other way."""
    return orientation(image)[::-1].replace("I", "S").index("S")


def grid_difference(first: Grid, second: Grid) -> str | None:
    """How `second` differs from `first`, in words; None if their voxels coincide. This is the one test of that."""
    if tuple(first.size) != tuple(second.size):
        return f"it has {'x'.join(map(str, second.size))} voxels against {'x'.join(map(str, first.size))}"
    corners = np.array(list(product(*((0, count - 1) for count in first.size))))
    ours, theirs = (grid.origin_mm + corners @ grid.steps_mm.T for grid in (first, second))
    if (offset_mm := np.linalg.norm(ours - theirs, axis=1).max()) > GRID_TOLERANCE_MM:
        return f"their voxels lie up to {offset_mm:.2f} mm apart, and {GRID_TOLERANCE_MM} mm is allowed"
    return None


def pasted_into(grid: Grid, view: ImageView) -> ImageView | None:
    """A view on a `grid` whose lattice it shares, with 0 where it does not reach; None if it has another lattice."""
    corner = np.linalg.solve(grid.steps_mm, np.subtract(view.grid.origin_mm, grid.origin_mm)).round().astype(int)
    if grid_difference(
        grid._replace(size=view.GetSize(), origin_mm=grid.origin_mm + grid.steps_mm @ corner), view.grid
    ):
        return None
    voxels = np.zeros(grid.size[::-1], view.voxels.dtype)
    first, stop = np.clip([corner, corner + view.GetSize()], 0, grid.size)[:, ::-1]
    if (stop > first).all():
        here, there = (tuple(map(slice, first - at, stop - at, strict=True)) for at in (0, corner[::-1]))
        voxels[here] = view.voxels[there]
    return ImageView(voxels, grid)


def on_grid_of(reference: AnyImage, image: sitk.Image, *, names: tuple[str, str]) -> sitk.Image:
    """`image` in the axis order of `reference`, whose voxels it must share. `names` calls the two, in that order."""
    image = oriented(image, orientation(reference))
    if fault := grid_difference(Grid.of(reference), Grid.of(image)):
        raise InputError(
            f"The {names[1]} is not on the grid of the {names[0]}: {fault}. Nothing is resampled for a comparison. "
            "Check that both belong to one scan; `cbct2ct register` or `cbct2ct prepare` puts a CT on its CBCT's grid."
        )
    return image


def cropped_to(reference: sitk.Image, image: sitk.Image) -> sitk.Image:
    """The part of `image` that lies over `reference`, if it reaches beyond it on the same lattice; else all of it."""
    image = oriented(image, orientation(reference))
    first = image.TransformPhysicalPointToIndex(reference.GetOrigin())
    if image.GetSize() == reference.GetSize() or min(first) < 0:
        return image
    part = image[tuple(slice(start, start + count) for start, count in zip(first, reference.GetSize(), strict=True))]
    return image if grid_difference(Grid.of(reference), Grid.of(part)) else part


def whole_numbers(values: np.ndarray) -> np.ndarray:
    """The values rounded, which halves their file: in 16 bits wherever they fit. Nothing is clipped."""
    if values.dtype == np.int16:
        return values
    fits = np.iinfo(np.int16).min <= np.rint(values.min()) and np.rint(values.max()) <= np.iinfo(np.int16).max
    return np.rint(values, out=np.empty(values.shape, np.int16 if fits else np.int32), casting="unsafe")


def as_whole_numbers(image: sitk.Image) -> sitk.Image:
    """The image in `whole_numbers`."""
    return like(whole_numbers(sitk.GetArrayViewFromImage(image)), image)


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


def moved(image: AnyImage, matrix: np.ndarray) -> sitk.Image:
    """The same voxels, at the coordinates that a rigid 4x4 matrix takes them to."""
    result = sitk.Image(as_itk(image))
    result.SetDirection(nearest_rotation(matrix[:3, :3] @ np.reshape(image.GetDirection(), (3, 3))).ravel().tolist())
    result.SetOrigin(applied(matrix, np.array(image.GetOrigin())).tolist())
    return result


def transform_of(matrix: np.ndarray) -> sitk.Transform:
    """The transform of a 4x4 matrix."""
    return sitk.AffineTransform(matrix[:3, :3].ravel().tolist(), matrix[:3, 3].tolist())


def index_to_mm(image: AnyImage) -> np.ndarray:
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
    """Take (..., 3) points through a 3x4 or 4x4 matrix."""
    return points @ matrix[:3, :3].T + matrix[:3, 3]


def corners_mm(image: AnyImage) -> np.ndarray:
    """The eight outer corners of an image, in patient coordinates."""
    return applied(index_to_mm(image), np.array(list(np.ndindex(2, 2, 2))) * image.GetSize()[::-1] - 0.5)


def voxels_mm(grid: sitk.Image) -> np.ndarray:
    """Each voxel's place, as (z, y, x, 3)."""
    return sitk.GetArrayFromImage(sitk.PhysicalPointSource(sitk.sitkVectorFloat32, *Grid.of(grid)))


def axial_grid(low_mm: np.ndarray, size: np.ndarray, spacing_mm: np.ndarray) -> sitk.Image:
    """An empty mask along the patient's axes, whose first voxel has its centre at `low_mm`."""
    grid = sitk.Image([int(count) for count in size], sitk.sitkUInt8)
    grid.SetOrigin(np.asarray(low_mm, float).tolist())
    grid.SetSpacing(np.asarray(spacing_mm, float).tolist())
    return grid


def is_tilted(image: AnyImage) -> bool:
    """Whether the image's axes are turned from the patient's by more than a header's rounding."""
    direction, size = np.reshape(image.GetDirection(), (3, 3)), np.array(image.GetSize())
    half_mm = (size - 1) / 2 * image.GetSpacing()
    return bool((np.abs(direction - direction.round()) @ half_mm).max() > _NEGLIGIBLE_MM)


def axial_view(image: ImageView) -> AnyImage:
    """What `to_axial` gives, without a copy if the image is so already."""
    return image if np.array_equal(image.GetDirection(), np.eye(3).ravel()) else to_axial(as_itk(image))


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
