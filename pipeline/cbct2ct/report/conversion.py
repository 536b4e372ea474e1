"""The page that comes with each synthetic CT."""

from collections.abc import Mapping, Sequence

import SimpleITK as sitk

from cbct2ct.metrics.grids import on_grid_of
from cbct2ct.report.pages import render
from cbct2ct.report.pictures import cut, difference_png, slice_png, views_through

_TISSUE_ABOVE_HU = -500.0
_CORRECTION_LIMIT_HU = 400.0


def conversion_page(
    *, case: str, cbct: sitk.Image, sct: sitk.Image, facts: Mapping[str, str], notes: Sequence[str]
) -> str:
    """The CBCT, the synthetic CT and their difference, in three axial views from head to foot and a coronal one."""
    sct = on_grid_of(cbct, sct, names=("CBCT", "synthetic CT"))
    rows = []
    for view in views_through(sct, ["axial", "axial", "axial", "coronal"], above=_TISSUE_ABOVE_HU):
        before, after = cut(cbct, view), cut(sct, view)
        pictures = {
            "CBCT": slice_png(before),
            "Synthetic CT": slice_png(after),
            "Synthetic CT - CBCT": difference_png(after - before, limit_hu=_CORRECTION_LIMIT_HU),
        }
        rows.append((view.plane, pictures))
    return render(
        "conversion.html",
        title=f"Synthetic CT: {case}",
        facts=facts,
        notes=notes,
        rows=rows,
        limit_hu=_CORRECTION_LIMIT_HU,
    )
