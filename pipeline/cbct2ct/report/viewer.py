"""What the viewer of a page is given: volumes on their own grids, and contours, packed into a few megabytes.

The viewer is our own: NiiVue would need WebGL 2, add 2.3 MB to each page, and draw no structure set's contours.
"""

from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count, cycle, product
from typing import Any, Literal

import numpy as np
from isal import isal_zlib

from cbct2ct.core.axial import index_ranges
from cbct2ct.core.grids import AnyImage, applied, axial_axis, index_to_mm
from cbct2ct.core.process import timed
from cbct2ct.core.radiotherapy import Structure
from cbct2ct.core.units import AIR_HU, DEPARTS, TOO_LITTLE_DATA, UNCERTAIN
from cbct2ct.dose.analysis.dvh import highest_of
from cbct2ct.report.charts import COLOURS

DOUBT_KINDS = {
    UNCERTAIN: ((255, 176, 0), "the network is unsure"),
    DEPARTS: ((230, 25, 75), "neither scan shows this"),
    TOO_LITTLE_DATA: ((77, 141, 255), "the CBCT gave too little"),
}
# As text this takes 13.3 MB. The second bounds a browser's memory.
MOST_PACKED_BYTES, _MOST_VOXELS = 10e6, 60e6
_TISSUE_HU, _MARGINS_MM, _CONTOUR_STEP_MM, _DOSE_STEPS, _PROBED_SLICES = -500.0, (12, 12, 6), 0.1, 2000, 6
_SHOWN_AT_FIRST = 10


@dataclass(frozen=True)
class Layer:
    """An image, and the matrix that takes it to the viewer's frame. A scan's values are kept in steps of `step_hu`."""

    name: str
    kind: Literal["scan", "dose", "doubt"]
    image: AnyImage
    step_hu: float = 1.0
    to_view: np.ndarray = field(default_factory=lambda: np.eye(4))


@dataclass(frozen=True)
class Outline:
    """A structure whose contours are axial in the viewer's frame, under the name to show."""

    name: str
    structure: Structure
    dashed: bool = False


def tissue_box_mm(image: AnyImage, heights_mm: Sequence[float] = (-np.inf, np.inf)) -> np.ndarray:
    """The two corners of a box round the tissue. Only the slices between two `heights_mm` count."""
    tissue = np.asarray(image) > _TISSUE_HU
    middles = np.tile((np.array(tissue.shape) - 1) / 2, (tissue.shape[axis := axial_axis(image)], 1))
    middles[:, axis] = range(len(middles))
    z_mm = applied(index_to_mm(image), middles)[:, 2]
    np.moveaxis(tissue, axis, 0)[(z_mm < min(heights_mm)) | (z_mm > max(heights_mm))] = False
    corners = applied(index_to_mm(image), np.array([*product(*index_ranges(tissue if tissue.any() else ~tissue))]))
    return np.array([corners.min(axis=0) - _MARGINS_MM, corners.max(axis=0) + _MARGINS_MM])


@timed("Packing the viewer's images")
def scene(layers: Sequence[Layer], outlines: Sequence[Outline], box_mm: np.ndarray) -> dict[str, Any]:
    """What the viewer shows within a box. The first layer gives the slices.

    Voxels are never blended, so each value is the file's. If they are too many, the scans keep only every second or
    third, the last scan first.
    """
    drawn = [_drawn(one, colour, box_mm) for one, colour in zip(outlines, cycle(COLOURS))]
    drawn = [one | {"shown": n < _SHOWN_AT_FIRST} for n, one in enumerate(one for one in drawn if one["planes_mm"])]
    room = MOST_PACKED_BYTES - 0.75 * sum(len(one["data"]) for one in drawn)
    places = [number * (layer.kind == "scan") for number, layer in enumerate(layers)]
    for thinning in count():
        strides = (1 + (thinning + place) // (max(places) + 1) for place in places)
        pixel_mm = min(layers[0].image.GetSpacing())
        parts = [_part(layer, box_mm, stride * pixel_mm) for layer, stride in zip(layers, strides, strict=True)]
        sizes = (_likely_bytes(layer, voxels) for layer, (voxels, _) in zip(layers, parts, strict=True))
        if sum(voxels.size for voxels, _ in parts) <= _MOST_VOXELS and sum(sizes) <= max(room, MOST_PACKED_BYTES / 4):
            break
    targets = [
        np.concatenate(one.structure.contours_mm)
        for one in outlines
        if one.structure.is_target and one.structure.contours_mm
    ]
    centre_mm = (targets[0] if targets else box_mm).mean(axis=0).clip(*box_mm)
    return {
        "box_mm": box_mm.tolist(),
        "centre_mm": centre_mm.tolist(),
        "layers": [
            {"name": layer.name, "kind": layer.kind, "shape": voxels.shape, "step": _step(layer)}
            | {"to_mm": to_mm[:3].tolist(), "to_index": np.linalg.inv(to_mm)[:3].tolist()}
            | {"data": _packed(_whole_steps(layer, voxels))}
            for layer, (voxels, to_mm) in zip(layers, parts, strict=True)
            if voxels.size
        ],
        "outlines": drawn,
        "contour_step_mm": _CONTOUR_STEP_MM,
        "doubt_kinds": list(DOUBT_KINDS.values()),
        "thinned": thinning > 0,
    }


def _part(layer: Layer, box_mm: np.ndarray, finest_mm: float) -> tuple[np.ndarray, np.ndarray]:
    """A view of the voxels round the box, no nearer than about `finest_mm`, and the matrix from its indices."""
    to_mm, voxels = layer.to_view @ index_to_mm(layer.image), np.asarray(layer.image)
    corners = applied(np.linalg.inv(to_mm), np.array([*product(*box_mm.T)]))
    first, last = np.floor(corners.min(axis=0)).clip(0).astype(int), np.ceil(corners.max(axis=0)).clip(-1).astype(int)
    strides = np.maximum(np.floor(finest_mm / np.array(layer.image.GetSpacing()[::-1]) + 0.3), 1).astype(int)
    picked = np.vstack([np.column_stack([np.diag(strides), first]), (0, 0, 0, 1)])
    return voxels[*map(slice, first, last + 1, strides, strict=True)], to_mm @ picked


def _step(layer: Layer) -> float:
    """A dose is kept in round steps of at most a two-thousandth of its highest."""
    if layer.kind != "dose":
        return layer.step_hu
    least_gy = max(highest_of(layer.image), 0.01) / _DOSE_STEPS
    return max(gy for factor in (1, 2, 5) if (gy := factor * 10.0 ** np.floor(np.log10(least_gy))) <= least_gy)


def _whole_steps(layer: Layer, voxels: np.ndarray) -> np.ndarray:
    if voxels.dtype.kind != "f" and voxels.itemsize <= 2 and layer.step_hu == 1:
        return voxels.astype(np.int16)
    steps = np.multiply(voxels, 1 / _step(layer), dtype=np.float32)
    np.copyto(steps, AIR_HU / layer.step_hu, where=np.isnan(steps))
    return np.rint(steps, out=steps).clip(-32768, 32767, out=steps).astype(np.int16)


def _likely_bytes(layer: Layer, voxels: np.ndarray) -> float:
    probes = voxels[:: max(len(voxels) // _PROBED_SLICES, 1)]
    return 0.75 * len(_packed(_whole_steps(layer, probes))) * voxels.size / max(probes.size, 1)


def _packed(numbers: np.ndarray) -> str:
    """16-bit numbers as text: their differences, with the sign as the last bit, low bytes first, and deflated."""
    steps = np.diff(numbers.ravel(), prepend=np.int16(0))
    planes = ((steps << 1) ^ (steps >> 15)).astype("<i2", copy=False).view(np.uint8).reshape(-1, 2).T
    return b64encode(isal_zlib.compress(planes.tobytes(), 1)).decode()


def _drawn(outline: Outline, usual_colour: str, box_mm: np.ndarray) -> dict[str, Any]:
    own, (low_mm, high_mm) = outline.structure, box_mm
    contours_mm = [one for one in own.contours_mm if low_mm[2] <= one[:, 2].mean() <= high_mm[2]]
    points = np.concatenate([np.zeros((0, 3)), *contours_mm])[:, :2] - low_mm[:2]
    rgb = [min(max(value, 0), 255) for value in own.colour_rgb or ()]
    colour = "#{:02x}{:02x}{:02x}".format(*rgb) if len(rgb) == 3 else usual_colour
    return {
        "name": outline.name,
        "colour": colour,
        "dashed": outline.dashed,
        "planes_mm": [round(float(one[:, 2].mean()), 2) for one in contours_mm],
        "counts": list(map(len, contours_mm)),
        "data": _packed(np.rint(points.T / _CONTOUR_STEP_MM).clip(-32768, 32767).astype(np.int16)),
    }
