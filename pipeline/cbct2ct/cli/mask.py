"""`cbct2ct mask`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option


def mask(
    image: Annotated[Path, Argument(help="A CT or CBCT: a NIfTI, MHA or NRRD file, or a DICOM folder.")],
    out: Annotated[Path, Option(help="The mask's file: .nii.gz, .nii, .mha or .nrrd.")],
    method: Annotated[
        str,
        Option(
            "--mask",
            metavar="METHOD_OR_FILE",
            help="threshold, totalsegmentator, totalsegmentator:body_mr, external, auto, or a mask or RTSTRUCT file.",
        ),
    ] = "threshold",
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the file if it exists.")] = False,
) -> None:
    """Outline the body, without the couch, on the image's own grid."""
    from cbct2ct.workflows import mask as workflow

    workflow.mask(image, out, method=method, overwrite=overwrite)
    typer.echo(out)
