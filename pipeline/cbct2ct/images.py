"""An image's grid and voxels."""

import ctypes
from typing import NamedTuple

import numpy as np
import SimpleITK as sitk


class Grid(NamedTuple):
    """Voxel centres in LPS, in SimpleITK's terms and in the order that its sources of images take."""

    size: tuple[int, ...]
    origin_mm: tuple[float, ...]
    spacing_mm: tuple[float, ...]
    direction: tuple[float, ...]

    @classmethod
    def of(cls, image: sitk.Image) -> "Grid":
        return cls(image.GetSize(), image.GetOrigin(), image.GetSpacing(), image.GetDirection())

    def place(self, image: sitk.Image) -> sitk.Image:
        image.SetSpacing(self.spacing_mm)
        image.SetOrigin(self.origin_mm)
        image.SetDirection(self.direction)
        return image

    def allocate(self, pixel_type: int = sitk.sitkFloat32) -> tuple[sitk.Image, np.ndarray]:
        """An image of zeros, and its own memory to fill. This saves a whole copy."""
        image = self.place(sitk.Image(self.size, pixel_type))
        return image, voxels_of(image)


def voxels_of(image: sitk.Image) -> np.ndarray:
    """The image's own (z, y, x) memory, which keeps it alive. Copies share it, so write only to a new image's."""
    view = sitk.GetArrayViewFromImage(image)
    memory = (ctypes.c_byte * view.nbytes).from_address(view.ctypes.data)
    memory.image = image  # type: ignore[attr-defined]
    return np.frombuffer(memory, view.dtype).reshape(view.shape)  # type: ignore[call-overload]


def like(values: np.ndarray, grid: sitk.Image) -> sitk.Image:
    """The (z, y, x) `values`, at the places of the voxels of `grid`."""
    image = sitk.GetImageFromArray(values)
    image.CopyInformation(grid)
    return image


def as_float(image: sitk.Image) -> sitk.Image:
    """In float32. A cast would copy an image that already is."""
    return image if image.GetPixelID() == sitk.sitkFloat32 else sitk.Cast(image, sitk.sitkFloat32)


def steps_mm(image: sitk.Image) -> np.ndarray:
    """The step from one voxel to the next along each axis, as columns."""
    return np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing()


def orientation(image: sitk.Image) -> str:
    """The patient direction that each of the axes x, y and z runs towards, such as "LPS"."""
    return sitk.DICOMOrientImageFilter.GetOrientationFromDirectionCosines(image.GetDirection())


def oriented(image: sitk.Image, letters: str) -> sitk.Image:
    return image if orientation(image) == letters else sitk.DICOMOrient(image, letters)


def axial_axis(image: sitk.Image) -> int:
    """The axis of the image's numpy array that runs from foot to head, or the other way."""
    return orientation(image)[::-1].replace("I", "S").index("S")
