"""A whole plan's dose from the files that an export has of it, by their Dose Summation Types (PS3.3 C.8.8.3)."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from cbct2ct.checks.dose import EFFECTIVE_DOSE
from cbct2ct.core.grids import Grid, grid_difference
from cbct2ct.errors import AmbiguityError, InputError
from cbct2ct.io.dicom.dose import Dose, DoseLabel, read_dose_file
from cbct2ct.io.dicom.plan import FractionGroup
from cbct2ct.io.dicom.series import text_table

MEANINGS = {
    "MULTI_PLAN": "the sum of several plans",
    "PLAN_OVERVIEW": "an overview, which need not be one plan's",
    "FRACTION": "one fraction group's",
    "BEAM": "some beams' alone",
    "FRACTION_SESSION": "one session's",
    "BEAM_SESSION": "some beams' in one session",
    "CONTROL_POINT": "part of one beam's in one session",
    "BRACHY": "that of brachytherapy set-ups",
    "BRACHY_SESSION": "one brachytherapy session's",
    "RECORD": "a treatment record's",
}
# Those that add up to a plan's dose, the largest parts first.
SUMMABLE = ("FRACTION", "FRACTION_SESSION", "BEAM", "BEAM_SESSION")
Groups = Mapping[int, FractionGroup]
Terms = Sequence[tuple[DoseLabel, int]]


def meaning(summation: str) -> str:
    """What a dose of this type is, in words and by name."""
    return f"{MEANINGS.get(summation, 'of an unknown kind')} (Dose Summation Type {summation})"


def usable(labels: Sequence[DoseLabel]) -> list[DoseLabel]:
    """Those that hold a dose grid in Gy, of which there must be one; and physical doses before effective ones."""
    if not (good := [label for label in labels if not label.fault]):
        raise InputError(labels[0].fault)
    return [label for label in good if not label.effective] or good


def several_doses(labels: Sequence[DoseLabel]) -> AmbiguityError:
    """The error for doses that cannot be told apart or added."""
    rows = [(one.summation, " ".join(map(str, one.beams)), one.source.date, one.file) for one in labels]
    table = text_table(("type", "beams", "date", "file"), rows)
    return AmbiguityError(f"{len(labels)} doses could be meant:\n{table}\nGive one file; in `dose`, with --rtdose.")


def whole_dose_terms(labels: Sequence[DoseLabel], groups: Groups) -> Terms:
    """The doses that make up the plan with these fraction `groups`, each with its factor. No beam counts twice."""
    labels = usable(labels)
    if len(whole := [label for label in labels if label.summation == "PLAN"]) > 1:
        raise several_doses(whole)
    if whole:
        return [(whole[0], 1)]
    if not any(label.summation in SUMMABLE for label in labels):
        raise InputError(f"The dose {labels[0].file} is {meaning(labels[0].summation)}. Export the plan's own dose.")
    groups = _with_dosed_beams(groups, labels)
    lacking, terms = {(number, beam) for number, group in groups.items() for beam in group.monitor_units}, []
    for summation in SUMMABLE:
        parts = {one: _covered(one, groups) for one in labels if one.summation == summation}
        parts = {one: covered for one, covered in parts.items() if covered and covered <= lacking}
        if sum(map(len, parts.values())) > len(found := set().union(*parts.values())):
            raise several_doses(list(parts))
        lacking -= found
        terms += [(one, _factor(one, {groups[number].fractions for number, _ in parts[one]})) for one in parts]
    if lacking or not terms:
        listed = ", ".join(f"beam {beam} of fraction group {number}" for number, beam in sorted(lacking)[:8])
        raise InputError(f"The dose lacks some beams of its plan: {listed or 'all'}. Export the whole plan's dose.")
    return terms


def _with_dosed_beams(groups: Groups, labels: Sequence[DoseLabel]) -> Groups:
    """A meterset is optional, so a beam without one still counts if it has a dose."""
    known = {beam for group in groups.values() for beam in group.monitor_units}

    def further(number: int) -> dict[int, float]:
        own = [one for one in labels if one.summation.startswith("BEAM") and (one.group == number or len(groups) == 1)]
        return {beam: math.nan for one in own for beam in one.beams if beam not in known}

    return {n: group._replace(monitor_units={**group.monitor_units, **further(n)}) for n, group in groups.items()}


def _covered(label: DoseLabel, groups: Groups) -> set[tuple[int, int]]:
    numbers = [number for number in groups if label.group == number or len(groups) == 1]
    if label.summation.startswith("FRACTION"):
        return {(number, beam) for number in numbers for beam in groups[number].monitor_units}
    numbers = numbers or (list(groups) if label.group is None else [])
    return {(number, beam) for number in numbers for beam in label.beams if beam in groups[number].monitor_units}


def _factor(label: DoseLabel, fractions: set[int | None]) -> int:
    if not label.summation.endswith("SESSION"):
        return 1
    if len(fractions) > 1 or not (count := fractions.pop()):
        raise InputError(
            f"The dose {label.file} is {meaning(label.summation)}, and its Number of Fractions Planned is not known. "
            "Export the plan with it, or the whole plan's dose."
        )
    return count


def groups_implied_by(labels: Sequence[DoseLabel]) -> Groups:
    """What stands in for a plan that was not exported: just the groups and beams that the doses name."""
    beams: dict[int, set[int]] = defaultdict(set)
    for label in labels:
        beams[label.group or 1].update(label.beams)
    return {number: FractionGroup(None, dict.fromkeys(own or [0], 1.0)) for number, own in beams.items()}


def read_dose_sum(terms: Terms) -> Dose:
    """Read doses, and add them up with their factors."""
    total = None
    for label, factor in terms:
        part = read_dose_file(label.file)
        image = part.image if factor == 1 else part.image * factor
        if total:
            if total.frame_uid != part.frame_uid or grid_difference(Grid.of(total.image), Grid.of(image)):
                raise InputError(f"The dose {part.file} has a grid of its own. Export the plan's total dose.")
            image.CopyInformation(total.image)
            image += total.image
        total = replace(total or part, image=image)
    assert total
    labels = tuple(label for label, _ in terms)
    return replace(total, labels=labels, checks=(EFFECTIVE_DOSE(),) * any(label.effective for label in labels))
