"""The commissioning report: one page to print and sign."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import SimpleITK as sitk

from cbct2ct.checks.commissioning import GUARD_HELD, NOT_TESTED, Figure
from cbct2ct.dose.analysis.dvh import CaseDoses
from cbct2ct.io.tolerances import DEFAULT
from cbct2ct.metrics.results import CBCT, summarise
from cbct2ct.report.charts import dvh_chart
from cbct2ct.report.dose_comparison import dose_pictures
from cbct2ct.report.gallery import CT, Gallery
from cbct2ct.report.pages import Patient, render
from cbct2ct.report.pictures import difference_png, slice_png
from cbct2ct.store.commissioning import TESTS, CommissioningResult, Trial

SCT = "Synthetic CT"
_ERROR_LIMIT_HU = 200.0
_DOSE_NAMES = {"dose": ("Reference CT", SCT), "estimate": ("Recalculation", "Estimate")}


@dataclass(frozen=True)
class Exhibit:
    """A trial's pictures by their captions, and for doses their DVHs."""

    pictures: dict[str, bytes]
    dvh: dict[str, Any] | None = None


def image_exhibit(gallery: Gallery) -> Exhibit:
    """The axial slice of the one case in the gallery."""
    slices, mask = gallery.exhibits[0].views[0], gallery.exhibits[0].masks[0]
    error = replace(mask, values=(slices[SCT] - slices[CT]).values * mask.values)
    shown = {CBCT: slices[CBCT], SCT: slices[SCT], "Reference CT, registered": slices[CT]}
    pictures = {caption: slice_png(one) for caption, one in shown.items()}
    return Exhibit(pictures | {"Synthetic less reference CT": difference_png(error, limit_hu=_ERROR_LIMIT_HU)})


def dose_exhibit(test: str, doses: CaseDoses, images: tuple[sitk.Image, sitk.Image, sitk.Image]) -> Exhibit:
    """Both doses, their difference and gamma map, and their DVHs."""
    structures = sorted(doses.structures, key=lambda one: not one.is_target)
    chart = dvh_chart([(one.name, one.ct, one.sct) for one in structures])
    return Exhibit(dose_pictures(*images, names=_DOSE_NAMES[test]), chart)


def _summary(trials: Sequence[Trial]) -> list[dict[str, Any]]:
    """A row for each figure over the cases. The worst is among those that are judged, if any is."""
    by_name: dict[str, list[Figure]] = defaultdict(list)
    for figure in (figure for one in trials for figure in one.figures):
        by_name[figure.name].append(figure)
    rows = []
    for own in by_name.values():
        judged = [one for one in own if one.tolerance is not None] or own
        worst = max(judged, key=lambda one: -one.value if one.at_least else abs(one.value))
        rows.append({"worst": worst, "over": summarise([one.value for one in own])})
    return rows


def _word(trials: Sequence[Trial], verdict: str) -> str:
    """`not tested` if nothing that counts was."""
    figures = [figure for one in trials for figure in one.figures if figure.tolerance is not None]
    checks = [check for one in trials for check in one.checks if check.name == GUARD_HELD.name]
    return "not tested" if verdict == "incomplete" and not (figures or checks) else verdict


def commissioning_page(record: CommissioningResult, exhibits: Mapping[str, Mapping[str, Exhibit]]) -> str:
    """The whole page. `exhibits` are by case and test."""
    tests = [
        {"key": test, "word": _word(record.of_test(test), verdict), "rows": _summary(record.of_test(test))}
        for test, verdict in record.verdicts().items()
    ]
    findings = [check for check in record.checks if check.verdict != "pass"]
    lists = {
        "failures": [one.message for one in findings if one.verdict == "fail"],
        "missing": [one.message for one in findings if one.name == NOT_TESTED.name],
        "warnings": [one.message for one in findings if one.verdict == "warn" and one.name != NOT_TESTED.name],
    }
    scanners = {
        role: sorted({case.scanners[role] for case in record.cases if role in case.scanners})
        for role in ("cbct", "ct", "reference_ct")
    }
    title = "Commissioning of cbct2ct" + " (simulated data)" * any(case.simulated for case in record.cases)
    # What heads each printed page, so that the signed one says what it is for.
    heading = Patient(f"{record.date} · {record.software_version} · weights {record.weights_sha256[:12]}")
    about = {"title": title, "patient": heading, "titles": TESTS, "scanners": scanners, "default": DEFAULT}
    shown = {"exhibits": exhibits, "dose_names": _DOSE_NAMES, "limit_hu": _ERROR_LIMIT_HU, "word_of": _word}
    return render("commissioning.html", record=record, tests=tests, **lists, **about, **shown)
