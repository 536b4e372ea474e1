"""`cbct2ct gamma`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from cbct2ct.cli import options
from cbct2ct.cli.console import print_json, print_table


def gamma(
    reference: Annotated[Path, Argument(help="The dose whose points are judged: RTDOSE, NIfTI or MHA.")],
    evaluated: Annotated[Path, Argument(help="The dose that is searched, on any grid.")],
    criteria: options.Criteria = None,
    local: options.Local = False,
    cutoff: options.Cutoff = 10.0,
    normalise_gy: Annotated[
        float | None, Option(help="The dose that is 100%. Default: the reference's maximum.")
    ] = None,
    transform: options.FrameLink = None,
    map_file: Annotated[Path | None, Option("--map", help="Write the gamma map to this NIfTI or MHA file.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an earlier map.")] = False,
    as_json: options.Json = False,
) -> None:
    """Compare two doses by the gamma index, in 2D or 3D."""
    from cbct2ct.workflows.gamma import gamma

    results = gamma(
        reference,
        evaluated,
        criteria=criteria or (),
        local=local,
        cutoff_percent=cutoff,
        normalisation_gy=normalise_gy,
        transform=transform,
        map_file=map_file,
        overwrite=overwrite,
    )
    records, normalisation_gy = [result.record() for result in results], round(results[0].normalisation_gy, 6)
    if as_json:
        about = {"reference": str(reference), "local": local, "cutoff_percent": cutoff}
        print_json(records[0] | about | {"normalisation_gy": normalisation_gy, "results": records})
        return
    typer.echo(f"Reference: {reference}")
    typer.echo(
        f"{'Local' if local else 'Global'} gamma, at its points with {cutoff:g}% of {normalisation_gy:.4g} Gy or more."
    )
    print_table(
        ("Criterion", "Pass %", "Points", "Outside the other grid", "Mean gamma"),
        [
            (one.criterion, f"{one.pass_percent:.2f}", one.points, one.outside_points, f"{one.mean_gamma:.3f}")
            for one in results
        ],
    )
