from pathlib import Path
from typing import Annotated

import typer

from cbct2ct.cli import options
from cbct2ct.cli.console import print_outcomes


def convert(
    context: typer.Context,
    source: Annotated[Path, typer.Argument(metavar="INPUT", help="A CBCT, a folder, a zip or a manifest.")],
    out: options.Out,
    bundle: Annotated[
        list[str] | None, typer.Option(help="A trained bundle. Repeat it to average several. Default: ct_guided.")
    ] = None,
    ct: Annotated[Path | None, typer.Option(help="The planning CT, if it does not lie with the CBCT.")] = None,
    frame: Annotated[str | None, typer.Option(help="Write in the frame of the cbct (default) or of the ct.")] = None,
    mask: options.Mask = None,
    insist: Annotated[bool, typer.Option("--insist", help="Write DICOM even if the verdict is fail.")] = False,
    site: Annotated[Path | None, typer.Option(help="A file with the scanner identity for DICOM output.")] = None,
    series: options.Series = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Turn CBCTs into synthetic CTs, each with a report and a verdict. A rerun skips the cases that are finished.

    Any setting of the bundle can follow as `--name value`, such as `--device cpu`.
    """
    from cbct2ct.io.batch import raise_failures
    from cbct2ct.workflows.convert import DEFAULT_BUNDLE, convert

    overrides = options.parse_overrides(context.args)
    outcomes = convert(
        source,
        bundle=bundle or DEFAULT_BUNDLE,
        out=out,
        ct=ct,
        frame=frame,
        mask=mask,
        insist=insist,
        site=site,
        series=series or (),
        overwrite=overwrite,
        overrides=overrides,
    )
    print_outcomes(
        [outcome.row() | {"folder": "" if outcome.error else str(outcome.folder)} for outcome in outcomes], as_json
    )
    raise_failures(outcomes)
