"""`cbct2ct register`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from cbct2ct.cli.console import messages, print_json, print_table
from cbct2ct.cli.options import Json, Series
from cbct2ct.verdicts import findings


def register(
    cbct: Annotated[Path, Argument(help="The CBCT: a NIfTI, MHA or NRRD file, or a DICOM folder.")],
    ct: Annotated[Path, Argument(help="The same patient's planning CT.")],
    out: Annotated[Path, Option(help="A folder for transform.h5 and ct_on_cbct.nii.gz.")],
    rigid: Annotated[bool, Option("--rigid", help="Only turn and shift the CT.")] = False,
    series: Series = None,
    device: Annotated[str | None, Option(help="cpu or cuda. Default: a GPU if there is one.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace earlier results in the folder.")] = False,
    as_json: Json = False,
) -> None:
    """Align a planning CT to a CBCT: rigidly on the bones, and then deformably."""
    from cbct2ct.workflows import register as workflow

    alignment = workflow.register(cbct, ct, out, rigid=rigid, series=series or (), device=device, overwrite=overwrite)
    found = findings(alignment.checks)
    result = {"verdict": found["verdict"], **alignment.facts}
    result |= {"transform": str(out / workflow.TRANSFORM_FILE), "ct_on_cbct": str(out / workflow.IMAGE_FILE)}
    if as_json:
        print_json(result | found)
    else:
        print_table(("Registration", ""), result.items())
    for reason in found["reasons"]:
        messages.print(reason)
    if alignment.verdict == "fail":
        messages.print("Error: The verdict is fail. The files are for inspection only.")
        raise typer.Exit(1)
