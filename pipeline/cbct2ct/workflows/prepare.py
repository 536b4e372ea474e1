"""From pairs of scans to training data."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from cbct2ct.core.process import job
from cbct2ct.launch import BundleConfig, as_text
from cbct2ct.outlines import resolve_method
from cbct2ct.store import bundles
from cbct2ct.store.batch import refuse_oversized
from cbct2ct.store.results import Preparation


@job("prepare")
def prepare(
    source: Path | str,
    *,
    bundle: str | Path,
    out: Path | str,
    mask: str | None = None,
    series: Sequence[str] = (),
    overwrite: bool = False,
    overlays: Sequence[str | Path] = (),
    overrides: Mapping[str, Any] | None = None,
) -> Preparation:
    """Pair, register, mask, resample, crop and window scans for training. A bad case fails alone.

    Args:
        source: a manifest, a folder of cases or a DICOM export.
        bundle: a stock bundle's name, or a bundle's folder.
        out: the folder to fill. Finished cases are skipped, unless `overwrite` is set.
        mask: the method of the body mask, in place of the bundle's.
        series: choices among DICOM series, such as `ct=ID`.
        overlays, overrides: the bundle's overlays or files of one's own, and any other settings.

    Example:
        >>> prepared = cbct2ct.prepare("pairs/", bundle="cervical_pelvis", out="data", overrides={"pixel_mm": 6.0})
        >>> sorted(set(prepared.splits.values()))
        ['test', 'train', 'val']
    """
    settings: dict[str, Any] = {"source": source, "dataset_dir": out, "overwrite": overwrite}
    settings |= {"mask_method": mask and resolve_method(mask), "series": as_text(series) or None}
    config = BundleConfig(bundles.find_bundle(bundle), "train", overlays=overlays, overrides=overrides, **settings)
    refuse_oversized((cases := config.cases()) or (), Path(out))
    with config.parsed(cases=cases) as parser:
        return parser.get_parsed_content("preparation")
