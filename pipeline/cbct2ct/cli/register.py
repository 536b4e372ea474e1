"""`cbct2ct register`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from cbct2ct.cli.console import messages, print_json, print_table
from cbct2ct.cli.options import Json, Series


def register(
    cbct: Annotated[Path, Argument(help="The CBCT: a NIfTI, MHA or NRRD file, or a DICOM folder.")],
    ct: Annotated[Path, Argument(help="The same patient's planning CT.")],
    out: Annotated[Path, Option(help="A folder for transform.h5 and ct_on_cbct.nii.gz.")],
    rigid: Annotated[bool, Option("--rigid", help="Only turn and shift the CT. There is no other kind yet.")] = False,
    series: Series = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace earlier results in the folder.")] = False,
    as_json: Json = False,
) -> None:
    """Align a planning CT to a CBCT on the bones."""
    from cbct2ct.workflows import register as workflow

    if not rigid:
        messages.print("The result is rigid: this version has no deformable registration.")
    fit = workflow.register(cbct, ct, out, series=series or (), overwrite=overwrite)
    result = {
        "kind": "rigid",
        "origin": fit.origin,
        "similarity": round(fit.similarity, 3),
        "overlap": round(fit.overlap, 3),
        "trusted": fit.trusted,
        "transform": str(out / workflow.TRANSFORM_FILE),
        "ct_on_cbct": str(out / workflow.IMAGE_FILE),
    }
    if as_json:
        print_json(result)
    else:
        print_table(("Registration", ""), result.items())
    if not fit.trusted:
        messages.print(
            "Error: The scans do not match, or overlap too little. The files are for inspection only. "
            "Check that both scans show the same patient and the same part of the body."
        )
        raise typer.Exit(1)
