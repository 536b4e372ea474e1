"""The page that comes with each synthetic CT."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import SimpleITK as sitk

from cbct2ct.core.units import FROM_CBCT
from cbct2ct.report import pictures
from cbct2ct.report.dvh_chart import dvh_chart
from cbct2ct.report.pages import render
from cbct2ct.report.viewer import DIFFERENCE_LIMIT_HU, slice_viewer
from cbct2ct.store.results import CaseRecord, ConversionResult

if TYPE_CHECKING:
    from cbct2ct.dose.estimate.changes import Change


def conversion_page(
    record: ConversionResult,
    *,
    cbct: sitk.Image,
    sct: sitk.Image,
    source: sitk.Image | None,
    ct: tuple[sitk.Image, sitk.Transform] | None,
    changes: Sequence["Change"] = (),
) -> str:
    """A case's report. The images are in the CBCT's frame. `ct` is the planning CT with its rigid fit, if used."""
    return render(
        "conversion.html",
        title=f"Synthetic CT: {record.case}",
        record=record,
        viewer=slice_viewer(cbct=cbct, sct=sct, ct=ct),
        lengthways={view.plane: _lengthways(sct, source, view) for view in _views(sct, source)},
        extended=source is not None,
        chart=record.depth_change and _depth_chart(record.depth_change),
        dvh_chart=dvh_chart([(one.name, one.planned, one.today) for one in changes]),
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
