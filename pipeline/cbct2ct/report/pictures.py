"""Slices as PNG pictures: true to scale, in radiological orientation, and marked with the patient's sides."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from io import BytesIO
from typing import Literal, NamedTuple, Self

import numpy as np
import SimpleITK as sitk
from PIL import Image, ImageChops, ImageDraw, ImageFilter, ImageFont

from cbct2ct.core.grids import orientation

Plane = Literal["axial", "coronal", "sagittal"]

WINDOW_HU = (-500.0, 500.0)
# From the most negative difference to the most positive.
DIFFERENCE_COLOURS = ((5, 48, 97), (67, 147, 195), (255, 255, 255), (214, 96, 77), (103, 0, 31))
_LONGER_SIDE_PIXELS = 360
# The patient directions of the viewing axes: towards the feet, the back and the left, and their opposites.
_TOWARDS, _AWAY = "IPL", "SAR"
_AXIS_ACROSS: dict[Plane, int] = {"axial": 0, "coronal": 1, "sagittal": 2}


class View(NamedTuple):
    """A plane, and its position counted from the head, the front or the patient's right."""

    plane: Plane
    position: int


@dataclass(frozen=True)
class Slice:
    """Values as they are shown: the first row on top, the first column on the viewer's left."""

    plane: Plane
    values: np.ndarray
    row_mm: float
    column_mm: float

    def __sub__(self, other: Self) -> Self:
        return replace(self, values=self.values - other.values)


def cut(image: sitk.Image, view: View) -> Slice:
    """A copy of one slice, which keeps no hold on the volume."""
    voxels, spacing_mm = _as_viewed(image)
    axis = _AXIS_ACROSS[view.plane]
    del spacing_mm[axis]
    return Slice(view.plane, np.moveaxis(voxels, axis, 0)[view.position].astype(np.float32), *spacing_mm)


def views_through(image: sitk.Image, planes: Sequence[Plane], *, above: float) -> list[View]:
    """Views of the voxels over `above`, or else of the whole image. Those in one plane are spread evenly."""
    region = _as_viewed(image)[0] > above
    views = []
    for plane in dict.fromkeys(planes):
        filled = np.moveaxis(region, _AXIS_ACROSS[plane], 0).any(axis=(1, 2))
        positions = np.flatnonzero(filled if filled.any() else ~filled)
        count = planes.count(plane)
        views += [View(plane, int(positions[len(positions) * (2 * n + 1) // (2 * count)])) for n in range(count)]
    return views


def slice_png(shown: Slice, *, window_hu: tuple[float, float] = WINDOW_HU, line_row: int | None = None) -> bytes:
    """The slice in grey, with a dotted line along `line_row` if that is given."""
    picture = to_scale(levels(shown.values, window_hu), shown)
    if line_row is not None:
        y = (line_row + 0.5) * picture.height / len(shown.values)
        for x in range(24, picture.width - 24, 8):
            ImageDraw.Draw(picture).line([(x, y), (x + 3, y)], fill="white")
    return png(mark_sides(picture, shown.plane))


def difference_png(difference: Slice, *, limit_hu: float) -> bytes:
    """Blue below zero, white at zero and red above, darkest from `limit_hu` on."""
    picture = to_scale(levels(difference.values, (-limit_hu, limit_hu)), difference)
    return png(in_difference_colours(mark_sides(picture, difference.plane, colour="black", edge="gray")))


def in_difference_colours(picture: Image.Image) -> Image.Image:
    """Give a grey picture the palette from blue to red, in place."""
    stops = np.linspace(0, 255, len(DIFFERENCE_COLOURS))
    palette = np.column_stack([np.interp(range(256), stops, channel) for channel in np.transpose(DIFFERENCE_COLOURS)])
    picture.putpalette(palette.round().astype(np.uint8).tobytes())
    return picture


def levels(values: np.ndarray, window: tuple[float, float]) -> np.ndarray:
    """Turn values into 8-bit greys, from black to white across the window."""
    low, high = window
    return np.clip((values - low) * (255 / (high - low)), 0, 255).round().astype(np.uint8)


def to_scale(pixels: np.ndarray, like: Slice, *, pixel_mm: float | None = None) -> Image.Image:
    """A picture with square pixels of 8-bit `pixels`, which lie as the values of `like` do."""
    size_mm = np.array([like.values.shape[1] * like.column_mm, like.values.shape[0] * like.row_mm])
    width, height = np.ceil(size_mm / (pixel_mm or fitting_pixel_mm([like])) - 1e-6).astype(int).tolist()
    return Image.fromarray(pixels).resize((width, height), Image.Resampling.BILINEAR)


def fitting_pixel_mm(slices: Sequence[Slice]) -> float:
    """The pixel size at which the largest slice fills a picture."""
    longest_mm = max(max(s.values.shape[0] * s.row_mm, s.values.shape[1] * s.column_mm) for s in slices)
    return longest_mm / _LONGER_SIDE_PIXELS


def mark_sides(picture: Image.Image, plane: Plane, *, colour: str = "white", edge: str = "black") -> Image.Image:
    """Letter the picture's left and right edges, in place."""
    left, right = "AP" if plane == "sagittal" else "RL"
    draw, font = ImageDraw.Draw(picture), ImageFont.load_default(16)
    for letter, x in (left, 10), (right, picture.width - 10):
        draw.text((x, picture.height / 2), letter, colour, font, anchor="mm", stroke_width=2, stroke_fill=edge)
    return picture


def draw_outline(picture: Image.Image, inside: np.ndarray, colour: str) -> None:
    """Draw the edge of a mask that covers the picture, in place."""
    region = Image.fromarray(inside * np.uint8(255)).resize(picture.size, Image.Resampling.BILINEAR)
    region = region.point([0] * 128 + [255] * 128)
    picture.paste(colour, mask=ImageChops.subtract(region, region.filter(ImageFilter.MinFilter(3))))


def png(picture: Image.Image) -> bytes:
    """The picture as a PNG file."""
    buffer = BytesIO()
    picture.save(buffer, "PNG", compress_level=3)
    return buffer.getvalue()


def _as_viewed(image: sitk.Image) -> tuple[np.ndarray, list[float]]:
    """A view of the voxels along the viewing axes, valid while `image` lives, and their spacing."""
    letters = orientation(image)[::-1]
    order = [letters.replace(away, towards).index(towards) for towards, away in zip(_TOWARDS, _AWAY, strict=True)]
    flipped = tuple(axis for axis, letter in enumerate(letters) if letter in _AWAY)
    voxels = np.flip(sitk.GetArrayViewFromImage(image), flipped).transpose(order)
    return voxels, [image.GetSpacing()[2 - axis] for axis in order]
