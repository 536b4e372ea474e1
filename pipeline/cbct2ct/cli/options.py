"""Options that several commands share."""

import difflib
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from cbct2ct.errors import InputError

Out = Annotated[Path, Option(help="The output folder.")]
Data = Annotated[Path, Option(help="The folder that `prepare` wrote.")]
BundleName = Annotated[
    str, Argument(metavar="NAME", help="cervical_pelvis, head_neck, ct_guided, or a bundle's folder.")
]
Preset = Annotated[str, Option(help="paper, or compact for a machine without a GPU.")]
Overlays = Annotated[list[str] | None, Option("--overlay", help="An overlay of the bundle, or a file. Repeatable.")]
Series = Annotated[list[str] | None, Option(help="ID, cbct=ID, ct=ID or resample=ID, from `inspect`. Repeatable.")]
Mask = Annotated[
    str | None,
    Option(help="threshold, totalsegmentator, totalsegmentator:body_mr, external or file. Default: the bundle's."),
]
Overwrite = Annotated[bool, Option("--overwrite", help="Redo finished cases, and delete their old results.")]
Criteria = Annotated[list[str] | None, Option(help="Percent/mm, as 3/2. Repeatable. Default: 2/2, 3/2 and 3/3.")]
Local = Annotated[bool, Option("--local", help="Take the percentage of each point's own dose.")]
Cutoff = Annotated[float, Option(help="Leave out reference points below this percentage.")]
FrameLink = Annotated[
    str | None, Option(help="For two frames: a REG, a rigid ITK transform from the second to the first, or `same`.")
]
Bundles = Annotated[list[str] | None, Option(help="A trained bundle; several are averaged. Default: ct_guided.")]
DeformTargets = Annotated[bool, Option("--deform-targets", help="Deform the targets too, as the organs are.")]
SiteFile = Annotated[Path | None, Option(help="A file with the scanner identity for DICOM, and goals and limits.")]
Goals = Annotated[Path | None, Option(help="A CSV file of clinical goals, in place of those in the site file.")]
EveryWeekday = Annotated[bool, Option("--every-weekday", help="Count weekdays without a CBCT or record.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]


def job_arguments(context: typer.Context, **instead: Any) -> dict[str, Any]:
    """The options that were given, and the bundle's settings, as a job takes them."""
    given = {
        name: one for name, one in (context.params | instead).items() if one and name not in ("verbose", "as_json")
    }
    return given | {"overrides": parse_overrides(context)}


def parse_overrides(context: typer.Context) -> dict[str, Any]:
    """`--name value` and `--name=value` pairs, with values read as `monai.bundle run` reads them."""
    from fire.parser import DefaultParseValue

    json_words = {"true": True, "false": False, "null": None}
    overrides, remaining = {}, iter(context.args)
    for word in remaining:
        name, equals, text = word.removeprefix("--").partition("=")
        value = text if equals else next(remaining, "--")
        if not word.startswith("--") or value.startswith("--"):
            raise InputError(f"{word} is not an option of this command. {_hint(word, context)}")
        overrides[name] = json_words.get(value, DefaultParseValue(value))
    return overrides


def _hint(word: str, context: typer.Context) -> str:
    known = [name for parameter in context.command.params for name in parameter.opts]
    if not word.startswith("-"):
        return "It takes one input." + " Give a planning CT with --ct." * ("--ct" in known)
    guesses = difflib.get_close_matches(word, known, n=1, cutoff=0.75)
    return f"Did you mean {guesses[0]}?" if guesses else "A setting of the bundle is written `--name value`."
