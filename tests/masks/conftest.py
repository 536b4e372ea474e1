import numpy as np
import pytest
import SimpleITK as sitk


class Scene:
    """An elliptical trunk in air, to which a test adds what it is about. Coordinates are in mm."""

    def __init__(self, spacing_mm=(1.5, 1.5, 5.0), size=(280, 240, 16)):
        self.spacing_mm = spacing_mm
        axes = [(np.arange(count) - (count - 1) / 2) * step for count, step in zip(size, spacing_mm, strict=True)]
        self.z, self.y, self.x = np.meshgrid(*axes[::-1], indexing="ij")
        self.trunk = self.column(0, 0, 140, 95)
        self.hu = np.where(self.trunk, 0.0, -1000.0)

    def column(self, x, y, half_width, half_depth=None):
        return ((self.x - x) / half_width) ** 2 + ((self.y - y) / (half_depth or half_width)) ** 2 <= 1

    def image(self, *, fov_mask=True, fill=-1000, noise=15):
        noisy = np.round(self.hu + np.random.default_rng(0).normal(0, noise, self.hu.shape))
        return self.on_grid(np.where(fov_mask, noisy, fill).astype(np.float32))

    def on_grid(self, array):
        image = sitk.GetImageFromArray(array.astype(np.uint8) if array.dtype == bool else array)
        image.SetSpacing(self.spacing_mm)
        return image


@pytest.fixture
def scene():
    return Scene()


@pytest.fixture
def make_scene():
    return Scene
