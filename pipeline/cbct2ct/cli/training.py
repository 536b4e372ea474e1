"""The commands that make, score and publish a network."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import cbct2ct
from cbct2ct.cli import options
from cbct2ct.cli.console import end_with, messages, print_checks, print_json, print_outcomes, print_table
from cbct2ct.cli.options import parse_overrides
from cbct2ct.core.process import is_first_rank


def demo(
    out: Annotated[Path | None, Option(help="A new folder; by default cbct2ct-demo.")] = None,
    patients: Annotated[int | None, Option(help="Also train a network, on so many patients. Default: 10.")] = None,
    minutes: Annotated[float | None, Option(help="Also train a network, for so long. Default: 2.")] = None,
    as_json: options.Json = False,
) -> None:
    """Follow a simulated patient from a DICOM export to the course's page, and print where that is.

    With --patients or --minutes, it then trains a network on other patients, and prints where its report is instead.
    """
    from cbct2ct.workflows.demo import demo

    result = demo(out=out, patients=patients, minutes=minutes)
    if (after := result.mae_hu) is not None:
        messages.print(
            f"MAE of the unseen simulated patients: {result.cbct_mae_hu:.1f} HU before, {after:.1f} HU after."
        )
    if as_json:
        print_json(vars(result))
    else:
        typer.echo(result.report)


def simulate(
    out: options.Out,
    source: Annotated[Path | None, Argument(metavar="[CT]", help="A CT, or a folder of CTs.")] = None,
    phantom: Annotated[str | None, Option(help="Generate patients instead: pelvis or head.")] = None,
    patients: Annotated[int, Option(help="How many patients to generate.")] = 10,
    pairs: Annotated[int, Option(help="Pairs from each CT.")] = 2,
    scanner: Annotated[list[str] | None, Option(help="any, mild or harsh. Repeat it for a mixed cohort.")] = None,
    length_mm: Annotated[float, Option(help="The length of each scan.")] = 150.0,
    seed: int = 0,
    as_json: options.Json = False,
) -> None:
    """Make training pairs from CTs alone, with a randomised model of a CBCT scanner."""
    sizes: dict[str, Any] = {"patients": patients, "pairs": pairs, "length_mm": length_mm}
    result = cbct2ct.simulate(source, out=out, phantom=phantom, scanners=scanner or ["any"], seed=seed, **sizes)
    print_checks(result)
    if as_json:
        print_json({"manifest": str(result.manifest), "cases": result.cases, "failed": result.failed})
    else:
        typer.echo(result.manifest)
    result.raise_failures()


def prepare(
    context: typer.Context,
    source: Annotated[Path, Argument(help="A manifest, a folder of case folders, or a DICOM export.")],
    bundle: Annotated[str, Option(help="cervical_pelvis, head_neck, ct_guided, or a bundle's folder.")],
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
    given: dict[str, Any] = {"series": series or (), "overlays": overlays or (), "overwrite": overwrite}
    result = cbct2ct.prepare(source, bundle=bundle, out=out, mask=mask, overrides=parse_overrides(context), **given)
    for check in result.checks if is_first_rank() else ():
        messages.print(f"Warning: {check.message}")
    rows = [outcome.row() | {"split": result.splits.get(outcome.case, "left out")} for outcome in result.outcomes]
    print_outcomes(rows, as_json)
    result.raise_failures()


def train(
    context: typer.Context,
    bundle: options.BundleName,
    data: options.Data,
    out: options.Out,
    preset: options.Preset = "paper",
    minutes: Annotated[float | None, Option(help="Fit the whole schedule into this time.")] = None,
    overlays: options.Overlays = None,
    as_json: options.Json = False,
) -> None:
    """Train a bundle on prepared data. The same command resumes a run that was stopped.

    Any setting of the bundle can follow as `--name value`, such as `--learning_rate 0.0005`.
    """
    given: dict[str, Any] = {"overlays": overlays or (), "overrides": parse_overrides(context)}
    record = cbct2ct.train(bundle, data=data, out=out, preset=preset, minutes=minutes, **given)
    if not is_first_rank():
        return
    messages.print(f"To use the run: cbct2ct convert SCANS --bundle {out} --out DIR")
    if as_json:
        print_json(record)
    else:
        typer.echo(out)


def evaluate(
    sct: Annotated[Path, Argument(help="A synthetic CT, or an output folder of `convert`.")],
    ct: Annotated[Path, Argument(help="The CT on the same grid; or a `prepare` folder, a manifest or case folders.")],
    mask: Annotated[Path | None, Option(help="Score one case where this is above 0. Default: the CT's body.")] = None,
    convention: Annotated[str, Option(help="synthrad2025, synthrad2023 or cervical_paper.")] = "synthrad2025",
    cbct: Annotated[Path | None, Option(help="One case's raw CBCT. Default: the file that was converted.")] = None,
    against: Annotated[list[Path] | None, Option(help="Another run to compare with. Repeat it for more.")] = None,
    split: Annotated[str | None, Option(help="test, val, train or all. Default: test, if there are splits.")] = None,
    out: Annotated[Path | None, Option(help="A folder for the HTML report, CSV and JSON.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON in place of tables.")] = False,
) -> None:
    """Score synthetic CTs against CTs, for one case or a cohort."""
    from cbct2ct.report.records import evaluation_record
    from cbct2ct.report.tables import summary_tables

    runs = [sct, *(against or [])]
    evaluation = cbct2ct.evaluate(runs, ct, mask=mask, cbct=cbct, convention=convention, split=split, out=out)
    if as_json:
        print_json(evaluation_record(evaluation))
    else:
        typer.echo(evaluation.scope + "\n")
        for table in summary_tables(evaluation):
            print_table(*table)
            typer.echo()
    for note in evaluation.notes:
        messages.print(f"Note: {note}")
    for reason in dict.fromkeys(evaluation.skipped.values()):
        cases = [case for case, why in evaluation.skipped.items() if why == reason]
        messages.print(f"Not scored, as {reason}: {', '.join(cases)}")
    end_with(evaluation.failed, out)


def compare(
    context: typer.Context,
    data: options.Data,
    out: options.Out,
    variant: Annotated[list[str] | None, Option(help="An overlay to rank with the plain bundle. Repeatable.")] = None,
    bundle: Annotated[str, Option(help="The bundle that the variants change.")] = "cervical_pelvis",
    preset: options.Preset = "paper",
    minutes: Annotated[float | None, Option(help="The time for each run.")] = None,
    convention: Annotated[str, Option(help="The metrics' convention.")] = "cervical_paper",
) -> None:
    """Train, score and rank a bundle's variants; by default those of the cervical paper's four tables.

    Any setting of the bundle can follow as `--name value`, and applies to all runs.
    """
    from cbct2ct.workflows.compare import compare

    given: dict[str, Any] = {"bundle": bundle, "variants": variant or (), "overrides": parse_overrides(context)}
    result = compare(data=data, out=out, preset=preset, minutes=minutes, convention=convention, **given)
    typer.echo(result.tables)


def export(
    run: Annotated[Path, Argument(help="The folder that `train` wrote, or ct_guided.")],
    out: options.Out,
    name: Annotated[str | None, Option(help="The published name; by default the bundle's.")] = None,
    data: Annotated[Path | None, Option(help="Prepared data, whose test cases are scored for the card.")] = None,
    authors: Annotated[str | None, Option(help="Who trained it, for the metadata and the card.")] = None,
    url: Annotated[str | None, Option(help="Where files over 1 MB will be hosted.")] = None,
    as_json: options.Json = False,
) -> None:
    """Write a run as a folder and a zip for the MONAI zoo or Hugging Face, without any patient data."""
    result = cbct2ct.export(run, out=out, name=name, data=data, authors=authors, url=url)
    if as_json:
        places = {"folder": str(result.folder), "zip": str(result.archive)}
        print_json(places | {"metrics": result.metrics, "left_out": result.left_out})
    else:
        typer.echo(f"{result.folder}\n{result.archive}")


def bundles(
    name: Annotated[str | None, Argument(help="Print this bundle's folder alone.")] = None,
    copy: Annotated[tuple[str, Path] | None, Option(metavar="NAME DIR", help="Copy a bundle, to edit it.")] = None,
) -> None:
    """List the installed bundles and their folders, which `monai.bundle run` needs; or copy one."""
    from cbct2ct.store.bundles import WEIGHTS, copy_bundle, find_bundle, stock_bundles

    if copy:
        return typer.echo(copy_bundle(*copy))
    if name:
        return typer.echo(find_bundle(name))
    rows = [(name, "yes" if (root / WEIGHTS).is_file() else "no", root) for name, root in stock_bundles().items()]
    print_table(("Bundle", "Trained", "Folder"), rows)


def fetch_weights(task: Annotated[str, Option(help="TotalSegmentator's task: body or body_mr.")] = "body") -> None:
    """Download TotalSegmentator's weights for body masks. No other command uses the network."""
    from cbct2ct.io import totalsegmentator

    messages.print(f"Fetching TotalSegmentator's weights, unless they are in {totalsegmentator.weights_folder()}.")
    typer.echo(totalsegmentator.fetch_weights(task.lower()))
