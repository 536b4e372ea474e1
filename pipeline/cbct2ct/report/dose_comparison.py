"""The page and the tables of a dose comparison."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import SimpleITK as sitk

from cbct2ct.dose.analysis.dvh import CaseDoses
from cbct2ct.report import pictures
from cbct2ct.report.charts import dvh_chart
from cbct2ct.report.pages import render
from cbct2ct.store.evaluations import DoseComparisonRecord

_DIFFERENCE_PERCENT = 5


def gamma_table(cases: Sequence[CaseDoses]) -> tuple[list[str], list[list[str]]]:
    """The header and rows of each case's pass rates, and their mean."""
    rates = np.array([[one["pass_percent"] for one in case.gammas] for case in cases])
    rows = [[case.case, *(f"{rate:.1f}" for rate in row)] for case, row in zip(cases, rates, strict=True)]
    if len(cases) > 1:
        rows.append(["Mean ± SD", *(f"{column.mean():.1f} ± {column.std(ddof=1):.1f}" for column in rates.T)])
    return ["Case", *(one["criterion"] for one in cases[0].gammas)], rows


def differences(cases: Sequence[CaseDoses]) -> dict[str, list[float]]:
    """Percent differences over the cohort, by structure and figure. `PTV_70` and `ptv70` are one structure."""
    labels: dict[tuple[str, str], str] = {}
    found = defaultdict(list)
    for row in sorted((row for case in cases for row in case.rows()), key=lambda row: row["kind"] != "target"):
        if row["difference_percent"] is not None:
            key = re.sub(r"[\s_]", "", row["name"].casefold()), row["figure"]
            found[labels.setdefault(key, f"{row['name']} {row['figure']}")].append(row["difference_percent"])
    return dict(found)


def difference_table(cases: Sequence[CaseDoses]) -> tuple[list[str], list[list[str]]]:
    """The header and rows of the `differences`: their median and range."""
    rows = [
        [name, str(len(values)), *(f"{figure(values):+.2f}" for figure in (np.median, np.min, np.max))]
        for name, values in differences(cases).items()
    ]
    return ["Structure", "Cases", "Median", "Lowest", "Highest"], rows


def dose_pictures(
    ct_dose: sitk.Image,
    sct_dose: sitk.Image,
    gamma: sitk.Image,
    names: tuple[str, str] = ("Planning CT", "Synthetic CT"),
) -> dict[str, bytes]:
    """The axial slice through the middle of the high dose. All three images share a grid; `names` are the doses'."""
    highest_gy = float(sitk.GetArrayViewFromImage(ct_dose).max())
    (view,) = pictures.views_through(ct_dose, ["axial"], above=0.8 * highest_gy)
    before, after, index = (pictures.cut(image, view) for image in (ct_dose, sct_dose, gamma))
    judged = np.select([index.values < 0, index.values <= 1], [0, -0.3], index.values / 2)
    return {
        f"{names[0]}, up to {highest_gy:.3g} Gy": pictures.slice_png(before, window_hu=(0, highest_gy)),
        names[1]: pictures.slice_png(after, window_hu=(0, highest_gy)),
        f"Difference, red for +{_DIFFERENCE_PERCENT}% of that": pictures.difference_png(
            after - before, limit_hu=highest_gy * _DIFFERENCE_PERCENT / 100
        ),
        "Gamma: blue passes, red fails": pictures.difference_png(replace(index, values=judged), limit_hu=1),
    }


def comparison_page(
    cases: Sequence[CaseDoses], pictured: Sequence[tuple[CaseDoses, Mapping[str, bytes]]], record: DoseComparisonRecord
) -> str:
    """The whole page, with pictures of the `pictured` cases."""
    spread = differences(cases)
    limit_percent = int(max([0, *(abs(value) for values in spread.values() for value in values)]) + 1)
    header, rows = difference_table(cases)
    places = [[150 + 145 * value / limit_percent for value in values] for values in spread.values()]
    boxes = [
        {"points": np.round(one, 1), "quartiles": np.percentile(one, [0, 25, 50, 75, 100]).round(1)} for one in places
    ]
    exhibits = []
    for case, images in pictured:
        structures = sorted(case.structures, key=lambda one: not one.is_target)
        exhibits.append((case, images, dvh_chart([(one.name, one.ct, one.sct) for one in structures])))
    tables = {"gamma": gamma_table(cases), "header": header, "rows": list(zip(rows, boxes, strict=True))}
    title = "Dose on the synthetic CT against dose on the planning CT"
    return render(
        "dose_comparison.html", title=title, record=record, limit_percent=limit_percent, pictured=exhibits, **tables
    )
