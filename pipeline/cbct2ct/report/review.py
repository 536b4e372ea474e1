"""The page on which a person checks registered pairs before training on them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import SimpleITK as sitk
from PIL import Image

from cbct2ct.core.findings import VERDICTS
from cbct2ct.core.grids import on_grid_of
from cbct2ct.report import pictures
from cbct2ct.report.pages import render

# About each image's own soft tissue, since a CBCT's values can be hundreds of HU off.
_WINDOW_ABOUT_TISSUE_HU = (-600.0, 700.0)
_GAP_PIXELS = 6
_REMEDIES = {
    ("similarity", "overlap", "level", "stored_alignment", "given_alignment", "jacobian"): (
        "If the bones show two colours, give the right CT or your own transform. If they are grey, accept the pair."
    ),
    ("mirroring",): "Export both scans again, as one is mirrored.",
    ("body_mask",): "If the yellow outline misses the skin, give your own mask.",
    ("same_patient", "patient_identity", "ct_age", "ct_values", "choice"): "Check that its row names the right CT.",
}


@dataclass(frozen=True)
class ReviewEntry:
    """One pair. A higher `similarity` is better, and the verdict `fail` means that the pair was left out."""

    case: str
    split: str | None
    scanner: str | None
    verdict: str
    similarity: float | None
    notes: Sequence[str]
    png: bytes | None
    failed_checks: Collection[str] = ()  # The names of those that did not pass.

    @property
    def remedies(self) -> list[str]:
        """What to change in its row of the manifest."""
        return [remedy for names, remedy in _REMEDIES.items() if any(name in self.failed_checks for name in names)]


def review_page(entries: Sequence[ReviewEntry], notes: Sequence[str] = ()) -> str:
    """The page: by verdict, worst first, and then the least similar; pairs that were not measured come last."""
    by_similarity = sorted(entries, key=lambda one: (one.similarity is None, one.similarity or 0, one.case))
    ordered = sorted(by_similarity, key=lambda one: -VERDICTS.index(one.verdict))
    return render("review.html", title="Review of the prepared pairs", entries=ordered, notes=notes)


def pair_png(cbct: sitk.Image, ct: sitk.Image, body: sitk.Image, *, masked: sitk.Image | None = None) -> bytes:
    """Three planes through the body: the CBCT in green, the registered CT in magenta, outlines in yellow and cyan."""
    ct = on_grid_of(cbct, ct, names=("CBCT", "registered CT"))
    body = on_grid_of(cbct, body, names=("CBCT", "body mask"))
    views = pictures.views_through(body, ["axial", "coronal", "sagittal"], above=0)
    pixel_mm = pictures.fitting_pixel_mm([pictures.cut(body, view) for view in views])
    images = (cbct, ct, body) if masked is None else (cbct, ct, body, masked)
    panels = [_overlay(*(pictures.cut(image, view) for image in images), pixel_mm=pixel_mm) for view in views]
    strip = Image.new("RGB", (sum(p.width + _GAP_PIXELS for p in panels), max(p.height for p in panels)))
    left = 0
    for panel in panels:
        strip.paste(panel, (left, (strip.height - panel.height) // 2))
        left += panel.width + _GAP_PIXELS
    return pictures.png(strip)


def _overlay(cbct: pictures.Slice, ct: pictures.Slice, *masks: pictures.Slice, pixel_mm: float) -> Image.Image:
    body = masks[0]
    inside = body.values > 0
    green, magenta = (_levels_about_tissue(image.values, inside) for image in (cbct, ct))
    panel = pictures.to_scale(np.dstack([magenta, green, magenta]), body, pixel_mm=pixel_mm)
    for mask, colour in zip(masks, ("yellow", "cyan"), strict=False):
        pictures.draw_outline(panel, mask.values > 0, colour)
    return pictures.mark_sides(panel, body.plane)


def _levels_about_tissue(values: np.ndarray, inside: np.ndarray) -> np.ndarray:
    tissue_hu = np.median(values[inside]) if inside.any() else 0
    return pictures.levels(values - tissue_hu, _WINDOW_ABOUT_TISSUE_HU)
