"""From CBCTs to synthetic CTs."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from cbct2ct.io import bundle as bundles
from cbct2ct.io.outcomes import Outcome
from cbct2ct.outlines import resolve_method
from cbct2ct.workflows.configs import as_text, bundle_workflow


def convert(
    source: Path | str,
    *,
    out: Path | str,
    bundle: str | Path | Sequence[str | Path] = bundles.DEFAULT_BUNDLE,
    ct: Path | str | None = None,
    frame: str | None = None,
    mask: str | None = None,
    insist: bool = False,
    dose: bool = False,
    rtstruct: Path | str | None = None,
    rtplan: Path | str | None = None,
    rtdose: Path | str | None = None,
    isocentre: Sequence[float] | str | None = None,
    deform_targets: bool = False,
    site: Path | str | None = None,
    series: Sequence[str] = (),
    overwrite: bool = False,
    overrides: Mapping[str, Any] | None = None,
) -> list[Outcome]:
    """Run the bundle's `inference` on a scan, a folder or a manifest. Several bundles are averaged.

    With `dose`, each case also gets an estimate of the day's dose.
    A bad case fails alone: see each outcome's `status` and `verdict`.
    """
    first, *others = map(bundles.find_bundle, [bundle] if isinstance(bundle, str | Path) else bundle)
    bundles.weights_file(first)  # Before a large folder is searched.
    with bundle_workflow(
        first,
        "inference",
        run_id="evaluator",
        overrides=overrides,
        dataset_dir=source,
        output_dir=out,
        ct=ct,
        frame=frame and as_text([frame])[0],
        mask_method=mask and resolve_method(mask),
        insist=insist or None,
        dose=dose or None,
        rtstruct=rtstruct,
        rtplan=rtplan,
        rtdose=rtdose,
        isocentre=as_text([isocentre])[0] if isinstance(isocentre, str) else isocentre and [*map(float, isocentre)],
        deform_targets=deform_targets or None,
        site=site,
        series=as_text(series),
        other_runs=others or None,
        overwrite=overwrite,
    ) as workflow:
        converter = workflow.run()[0]
        converter.run()
    return converter.outcomes
