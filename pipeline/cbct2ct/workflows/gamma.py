"""The gamma index of two dose files."""

import re
from collections.abc import Sequence
from pathlib import Path

from cbct2ct.core.findings import CheckedList
from cbct2ct.core.process import job, several
from cbct2ct.dose.analysis.gamma import PAPER_CRITERIA, Criterion, Gamma, gamma_index
from cbct2ct.dose.inputs import read_pair
from cbct2ct.errors import InputError
from cbct2ct.io.atomic import require_free
from cbct2ct.io.files import image_suffix
from cbct2ct.io.images import write_image

_CRITERION = re.compile(r"(\d*\.?\d+) *%? *[/,] *(\d*\.?\d+) *(?:mm)?", re.IGNORECASE)


def parse_criteria(words: Sequence[str] | str) -> list[Criterion]:
    """Read `2/2`, `3%/2mm` or `2/2,3/3`. None at all are the head-and-neck paper's three."""
    criteria = []
    for word in map(str, several(words)):
        if _CRITERION.sub("", word).strip(",; ") or not (found := _CRITERION.findall(word)):
            raise InputError(f"{word!r} is no gamma criterion. Write the percentage and the mm, as in 3/2 or 1.5/2.")
        criteria += [Criterion(float(percent), float(mm)) for percent, mm in found]
    return list(dict.fromkeys(criteria or PAPER_CRITERIA))


@job("gamma")
def gamma(
    reference: Path | str,
    evaluated: Path | str,
    *,
    criteria: Sequence[str] | str = (),
    local: bool = False,
    cutoff_percent: float = 10.0,
    normalisation_gy: float | None = None,
    transform: Path | str | None = None,
    map_file: Path | str | None = None,
    overwrite: bool = False,
) -> CheckedList[Gamma]:
    """Compare two doses by the gamma index, and give a result for each criterion.

    Args:
        reference, evaluated: the dose whose points are judged and the one that is searched, as RTDOSE or in Gy.
        criteria: percent and mm, such as `3/2`. By default 2/2, 3/2 and 3/3.
        local: take the percentage of each point's own dose.
        cutoff_percent: leave out reference points below this share of `normalisation_gy`, by default their maximum.
        transform: for two frames, a REG, a rigid ITK transform from the second to the first, or `same`.
        map_file: a file for the map, whose name gains the criterion if there are several. `overwrite` replaces it.

    Example:
        >>> cbct2ct.gamma("reference.dcm", "evaluated.dcm", criteria="2/2")[0].pass_percent
        100.0
    """
    chosen, paths = parse_criteria(criteria), []
    if map_file:
        suffix = image_suffix(Path(map_file).name) or ""
        stem = Path(map_file).name[: -len(suffix) or None]
        names = [f"{stem}_{one.percent:g}pct_{one.distance_mm:g}mm{suffix}" for one in chosen]
        paths = [Path(map_file).with_name(name) for name in names] if len(chosen) > 1 else [Path(map_file)]
    for path in paths:
        require_free(path, inputs=(Path(reference), Path(evaluated)), overwrite=overwrite)
    first, second, link, checks = read_pair(Path(reference), Path(evaluated), transform)
    options = {"local": local, "cutoff_percent": cutoff_percent, "normalisation_gy": normalisation_gy}
    results = [gamma_index(first.image, second.image, one, to_evaluated=link, **options) for one in chosen]  # type: ignore[arg-type]
    for path, result in zip(paths, results, strict=False):
        write_image(result.image, path)
    return CheckedList(results, checks)
