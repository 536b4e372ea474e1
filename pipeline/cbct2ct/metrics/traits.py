"""A few figures that say what kind of scan this is, and whether a network has met its like."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import SimpleITK as sitk

from cbct2ct.checks.images import FAMILIAR, UNFAMILIAR
from cbct2ct.core.axial import AxialStack
from cbct2ct.core.findings import Check

_WORDS = {
    "pixel_mm": "pixel size {:.2f} mm",
    "slice_mm": "slice spacing {:.1f} mm",
    "tissue_hu": "tissue level {:.0f} HU",
    "noise_hu": "noise {:.0f} HU",
    "section_cm2": "body section {:.0f} cm2",
}
# A network copes with a little more than it has seen.
_MARGIN_FACTOR, _MARGIN_HU = 1.6, 100.0
_SURVEYED_SLICES = 8


def scan_traits(image: sitk.Image, body: sitk.Image) -> dict[str, float]:
    """Measure a scan's voxels, tissue level, noise and body section."""
    stack = AxialStack.of(image)
    inside, spacing_mm = stack.read(body) > 0, stack.spacing_mm
    filled = np.flatnonzero(inside.any(axis=(1, 2)))
    chosen = filled[len(filled) * np.arange(1, 2 * _SURVEYED_SLICES, 2) // (2 * _SURVEYED_SLICES)]
    values, inside, lag = stack.values[chosen], inside[chosen], max(round(2 / spacing_mm[1]), 1)
    steps = np.abs(values[:, lag:] - values[:, :-lag])[inside[:, lag:]]
    traits = {
        "pixel_mm": spacing_mm[1:].max(),
        "slice_mm": spacing_mm[0],
        "tissue_hu": np.median(values[inside]),
        "noise_hu": 1.05 * np.median(steps) if steps.size else 0,  # The standard deviation, were it normal.
        "section_cm2": np.median(inside.sum(axis=(1, 2))) * spacing_mm[1:].prod() / 100,
    }
    return {name: round(float(value), 2) for name, value in traits.items()}


def ranges_of(cohort: Iterable[Mapping[str, float]]) -> dict[str, list[float]]:
    """The traits that a network which trained on `cohort` can be expected to handle."""
    table = np.array([[traits[name] for name in _WORDS] for traits in cohort])
    ranges = {}
    for name, low, high in zip(_WORDS, table.min(axis=0), table.max(axis=0), strict=True):
        margin, factor = (_MARGIN_HU, 1) if name == "tissue_hu" else (0, _MARGIN_FACTOR)
        least = 0.0 if name == "noise_hu" else round(float(low / factor - margin), 2)
        ranges[name] = [least, round(float(high * factor + margin), 2)]
    return ranges


def check_familiar(traits: Mapping[str, float], ranges: Mapping[str, Sequence[float]]) -> Check:
    """Check whether each trait lies in its range."""
    strange = [
        f"{_WORDS[name].format(traits[name])} (known: {low:g} to {high:g})"
        for name, (low, high) in ranges.items()
        if not low <= traits[name] <= high
    ]
    return UNFAMILIAR(", ".join(strange)) if strange else FAMILIAR()
