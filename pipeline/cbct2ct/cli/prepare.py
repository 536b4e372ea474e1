from pathlib import Path
from typing import Annotated, Any

import typer

from cbct2ct.cli import options
from cbct2ct.cli.console import print_outcomes
from cbct2ct.cli.process import import_monai_lightly


def prepare(
    context: typer.Context,
    source: Annotated[Path, typer.Argument(help="A manifest, a folder of case folders, or a DICOM export.")],
    bundle: Annotated[str, typer.Option(help="cervical_pelvis, head_neck, ct_guided, or a bundle's folder.")],
    out: options.Out,
    mask: options.Mask = None,
    series: options.Series = None,
    overlays: options.Overlays = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Pair, register, mask, resample, crop and window scans for training.

    Any setting of the bundle can follow as `--name value`.
    """
    from cbct2ct.workflows.head_start import before_preparing

    given: dict[str, Any] = {"out": out, "bundle": bundle, "series": series or (), "overlays": overlays or ()}
    given["overrides"] = options.parse_overrides(context)
    with before_preparing(source, **given):
        import_monai_lightly(trains=False)
        from cbct2ct.workflows.prepare import prepare

        result = prepare(source, mask=mask, overwrite=overwrite, **given)
    print_outcomes(
        [outcome.row() | {"split": result.splits.get(outcome.case, "left out")} for outcome in result.outcomes], as_json
    )
    result.raise_failures()
