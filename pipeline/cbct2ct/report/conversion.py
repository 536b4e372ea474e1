"""The page that comes with each synthetic CT. Its viewer shows one slice of a tall picture for each panel."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from io import BytesIO
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np
import SimpleITK as sitk
from PIL import Image, ImageColor

from cbct2ct.core.axial import AxialStack, index_ranges
from cbct2ct.core.grids import axial_axis
from cbct2ct.core.units import AIR_HU, DEPARTS, FROM_CBCT, TOO_LITTLE_DATA, UNCERTAIN
from cbct2ct.report import pictures
from cbct2ct.report.dvh_chart import dvh_chart
from cbct2ct.report.pages import render
from cbct2ct.store.results import CaseRecord, ConversionResult

if TYPE_CHECKING:
    from cbct2ct.dose.estimate.changes import Change


def conversion_page(
    record: ConversionResult,
    *,
    cbct: sitk.Image,
    sct: sitk.Image,
    source: sitk.Image | None,
    doubt: sitk.Image,
    ct: tuple[sitk.Image, sitk.Transform] | None,
    changes: Sequence[Change] = (),
) -> str:
    """A case's report. The images are in the CBCT's frame. `ct` is the planning CT with its rigid fit, if used."""
    return render(
        "conversion.html",
        title=f"Synthetic CT: {record.case}",
        record=record,
        viewer=slice_viewer(cbct=cbct, sct=sct, doubt=doubt, ct=ct),
        lengthways={view.plane: _lengthways(sct, source, view) for view in _views(sct, source)},
        extended=source is not None,
        chart=record.depth_change and _depth_chart(record.depth_change),
        dvh_chart=dvh_chart([(one.name, one.planned, one.today) for one in changes]),
        doubt_kinds=DOUBT_KINDS.values(),
        limit_hu=DIFFERENCE_LIMIT_HU,
    )


def refusal_page(record: CaseRecord) -> str:
    """The report of a case that has no synthetic CT."""
    return render("refusal.html", title=f"No synthetic CT: {record.case}", record=record)


def _views(sct: sitk.Image, source: sitk.Image | None) -> list[pictures.View]:
    if source is None:
        return pictures.views_through(sct, ["coronal", "sagittal"], above=-500)
    return pictures.views_through(source == FROM_CBCT, ["coronal", "sagittal"], above=0)


def _lengthways(sct: sitk.Image, source: sitk.Image | None, view: pictures.View) -> bytes:
    shown = pictures.cut(sct, view)
    picture = pictures.to_scale(pictures.levels(shown.values, pictures.WINDOW_HU), shown).convert("RGB")
    if source is not None:
        pictures.draw_outline(picture, pictures.cut(source, view).values == FROM_CBCT, "yellow")
    return pictures.png(pictures.mark_sides(picture, view.plane))


def _depth_chart(change: Mapping[str, Any]) -> dict[str, Any]:
    """Two SVG polylines, 360 units wide, that reach 50 units up or down at `limit_mm`."""
    curves = {name: np.array(change[name]) for name in ("outline_mm", "water_equivalent_mm")}
    limit_mm = 5 * int(max(np.abs(curve).max() for curve in curves.values()) / 5 + 1)
    angles = [*change["gantry_deg"], 360]
    return {"limit_mm": limit_mm, "position": change["position"]} | {
        name: " ".join(f"{x},{-50 * y / limit_mm:.1f}" for x, y in zip(angles, [*curve, curve[0]], strict=True))
        for name, curve in curves.items()
    }


DIFFERENCE_LIMIT_HU = 400.0
DOUBT_KINDS = {
    UNCERTAIN: ("#ffb000", "the network is unsure"),
    DEPARTS: ("#e6194b", "neither scan shows this"),
    TOO_LITTLE_DATA: ("#4d8dff", "the CBCT gave too little"),
}
_MOST_SLICES, _SIDE_PIXELS, _MARGIN_MM = 64, 320, 15.0
_TISSUE_ABOVE_HU = -500.0


@dataclass(frozen=True)
class Viewer:
    """Slices to scroll through: JPEG `panels` by caption, from foot to head at `positions_mm` in the CBCT's frame."""

    panels: dict[str, bytes]
    width: int
    height: int
    positions_mm: list[float]


def slice_viewer(
    *, cbct: sitk.Image, sct: sitk.Image, doubt: sitk.Image, ct: tuple[sitk.Image, sitk.Transform] | None
) -> Viewer:
    """Picture the CBCT's length at the synthetic CT's width. The planning CT is shown as its rigid fit puts it."""
    beside_cbct, axis = [slice(None)] * 3, 2 - axial_axis(sct)
    ends_mm = cbct.GetOrigin(), cbct.TransformIndexToPhysicalPoint([count - 1 for count in cbct.GetSize()])
    first, last = sorted(sct.TransformPhysicalPointToIndex(end)[axis] for end in ends_mm)
    beside_cbct[axis] = slice(max(first, 0), last + 1)
    sct = sct[beside_cbct]
    low_mm, high_mm = _box_mm(sct, sitk.GetArrayViewFromImage(sct) > _TISSUE_ABOVE_HU)
    low_mm, high_mm = low_mm - _MARGIN_MM, high_mm + _MARGIN_MM
    values = sitk.GetArrayViewFromImage(cbct)
    low_mm[2], high_mm[2] = (corner[2] for corner in _box_mm(cbct, values > _TISSUE_ABOVE_HU))
    slice_mm = AxialStack.of(cbct).spacing_mm[0]
    slice_mm *= np.ceil(((high_mm - low_mm)[2] / slice_mm + 1) / _MOST_SLICES)
    spacing_mm = np.array([*[(high_mm - low_mm)[:2].max() / _SIDE_PIXELS] * 2, slice_mm])
    size = (np.floor((high_mm - low_mm) / spacing_mm + 1e-3) + 1).astype(int)
    grid = low_mm.tolist(), spacing_mm.tolist(), np.eye(3).ravel().tolist()

    def strip(image: sitk.Image, move: sitk.Transform) -> np.ndarray:
        shown = sitk.Resample(image, size.tolist(), move, sitk.sitkLinear, *grid, AIR_HU, sitk.sitkFloat32)
        return np.fmax(sitk.GetArrayViewFromImage(shown), AIR_HU).reshape(-1, size[0])

    greys = {"CBCT": strip(cbct, sitk.Transform()), "Synthetic CT": strip(sct, sitk.Transform())}
    if ct:
        greys["Planning CT"] = strip(*ct)
    panels = {name: Image.fromarray(pictures.levels(hu, pictures.WINDOW_HU)) for name, hu in greys.items()}
    for name in [name for name in greys if name != "Synthetic CT"]:
        levels = pictures.levels(greys["Synthetic CT"] - greys[name], (-DIFFERENCE_LIMIT_HU, DIFFERENCE_LIMIT_HU))
        panels[f"Synthetic CT - {name}"] = pictures.in_difference_colours(Image.fromarray(levels)).convert("RGB")
    kinds = sitk.Resample(doubt, size.tolist(), sitk.Transform(), sitk.sitkNearestNeighbor, *grid)
    panels["Doubt"] = _tinted(panels["Synthetic CT"], sitk.GetArrayViewFromImage(kinds).reshape(-1, size[0]))
    positions_mm = (low_mm[2] + slice_mm * np.arange(size[2])).round(1).tolist()
    return Viewer({name: _jpeg(panel) for name, panel in panels.items()}, int(size[0]), int(size[1]), positions_mm)


def _tinted(grey: Image.Image, kinds: np.ndarray) -> Image.Image:
    colours, marked = np.array(grey.convert("RGB")), kinds > 0
    tints = np.array([ImageColor.getrgb(colour) for colour, _ in DOUBT_KINDS.values()])
    colours[marked] = 0.35 * colours[marked] + 0.65 * tints[kinds[marked] - 1]
    return Image.fromarray(colours)


def _box_mm(image: sitk.Image, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    ranges = index_ranges(chosen if chosen.any() else ~chosen)[::-1]
    corners_mm = np.array([image.TransformIndexToPhysicalPoint(list(map(int, at))) for at in product(*ranges)])
    return corners_mm.min(axis=0), corners_mm.max(axis=0)


def _jpeg(picture: Image.Image) -> bytes:
    buffer = BytesIO()
    picture.save(buffer, "JPEG", quality=85)
    return buffer.getvalue()
