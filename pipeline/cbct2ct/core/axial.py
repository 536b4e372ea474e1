"""Any image as a stack of axial slices, and back. Axes are swapped and flipped, never resampled."""

from dataclasses import dataclass
from itertools import permutations

import numpy as np
import SimpleITK as sitk

from cbct2ct.core.grids import AnyImage, Grid, grid_difference, like
from cbct2ct.errors import InputError

_SLAB_VOXELS = 300_000


@dataclass(frozen=True)
class AxialStack:
    """An image's grid, indexed towards the head, the back and the left (z, y, x), as nearly as its tilt allows."""

    image: AnyImage
    array_axes: tuple[int, ...]
    flipped: tuple[int, ...]

    @classmethod
    def of(cls, image: AnyImage) -> AxialStack:
        """Find which of an image's axes is which."""
        if len(image.GetSize()) != 3 or np.asarray(image).ndim != 3:
            raise InputError("The image is not a 3D volume with one value a voxel. Give a CT or CBCT volume.")
        cosines = np.reshape(image.GetDirection(), (3, 3))[::-1, ::-1]
        axes = max(permutations(range(3)), key=lambda order: np.abs(cosines[range(3), order]).sum())
        return cls(image, axes, tuple(axis for axis in range(3) if cosines[axis, axes[axis]] < 0))

    @property
    def spacing_mm(self) -> np.ndarray:
        """The voxel size along z, y and x."""
        return np.array(self.image.GetSpacing()[::-1])[list(self.array_axes)]

    @property
    def values(self) -> np.ndarray:
        """The image's own voxels."""
        return self.read(self.image)

    def read(self, other: AnyImage) -> np.ndarray:
        """The voxels of an image on the same grid: a read-only view where possible, valid while `other` lives."""
        if other is not self.image and grid_difference(Grid.of(self.image), Grid.of(other)):
            raise InputError("An image and its mask or partner are on different grids. Resample one onto the other.")
        return np.ascontiguousarray(np.flip(np.asarray(other).transpose(self.array_axes), self.flipped))

    def to_mask(self, stack: np.ndarray) -> sitk.Image:
        """A boolean stack as a mask on the image's grid."""
        restored = np.flip(stack, self.flipped).transpose(np.argsort(self.array_axes))
        return like(np.ascontiguousarray(restored, dtype=bool).view(np.uint8), self.image)


def index_ranges(mask: np.ndarray) -> list[np.ndarray]:
    """The first and last index that a mask reaches along each axis."""
    return [np.flatnonzero(mask.any(axis=others))[[0, -1]] for others in ((1, 2), (0, 2), (0, 1))]


def cropped_to(image: sitk.Image, mask: np.ndarray) -> sitk.Image:
    """The smallest box of an image that holds a mask of its voxels. The mask must not be empty."""
    return image[*(slice(int(first), int(last) + 1) for first, last in index_ranges(mask)[::-1])]


def block_shape(spacing_mm: np.ndarray, target_mm: float) -> tuple[int, ...]:
    """How many voxels along each axis come nearest to `target_mm`."""
    return tuple(max(1, round(target_mm / step_mm)) for step_mm in spacing_mm)


def block_mean(stack: np.ndarray, block: tuple[int, ...]) -> np.ndarray:
    """Shrink by whole factors, in float32. A last block that is incomplete repeats its edge."""
    total = _reduce_blocks(stack, block, np.add, np.float32)
    return np.multiply(total, 1 / np.prod(block), out=None if total is stack else total, dtype=np.float32)


def whole_blocks(mask: np.ndarray, block: tuple[int, ...]) -> np.ndarray:
    """Shrink a boolean mask as `block_mean` does, keeping the blocks that lie wholly in it."""
    return _reduce_blocks(mask, block, np.logical_and, bool)


def enlarged(mask: np.ndarray, block: tuple[int, ...], shape: tuple[int, ...]) -> np.ndarray:
    """Turn each block of a slice into its voxels again."""
    voxels = np.empty((len(mask), mask.shape[1] * block[1], mask.shape[2] * block[2]), mask.dtype)
    for plane, blocks in zip(voxels, mask, strict=True):
        for column in range(block[2]):
            plane[:: block[1], column :: block[2]] = blocks
        for row in range(1, block[1]):
            plane[row :: block[1]] = plane[:: block[1]]
    return voxels[:, : shape[1], : shape[2]]


def _reduce_blocks(stack: np.ndarray, block: tuple[int, ...], combine: np.ufunc, dtype: type) -> np.ndarray:
    # A large stack goes in slabs, whose partial sums stay in the processor's cache.
    if len(stack) > (slab := block[0] * max(_SLAB_VOXELS // (block[0] * stack[0].size or 1), 1)) and max(block) > 1:
        reduced: np.ndarray = np.empty(
            [-(-count // step) for count, step in zip(stack.shape, block, strict=True)], dtype
        )
        for start in range(0, len(stack), slab):
            part = _reduce_blocks(stack[start : start + slab], block, combine, dtype)
            reduced[start // block[0] :][: len(part)] = part
        return reduced
    for axis, count in enumerate(block):
        if count == 1:
            continue
        along = np.moveaxis(stack, axis, 0)
        total: np.ndarray = along[::count].astype(dtype)
        for offset in range(1, count):
            part = along[offset::count]
            whole, rest = total[: len(part)], total[len(part) :]
            combine(whole, part, out=whole)
            combine(rest, along[-1], out=rest)
        stack = np.moveaxis(total, 0, axis)
    return stack
