"""The evaluation page: the headline, the tables, box plots, and the worst cases in pictures."""

from dataclasses import replace

import numpy as np

from cbct2ct.metrics.results import Evaluation
from cbct2ct.report import charts, tables
from cbct2ct.report.gallery import CT, Exhibit, Gallery
from cbct2ct.report.pages import render
from cbct2ct.report.pictures import difference_png, slice_png

_ERROR_LIMIT_HU = 200.0


def evaluation_page(evaluation: Evaluation, gallery: Gallery, *, title: str, introduction: str) -> str:
    colours = charts.colours_of(evaluation)
    mae = {image: tables.number(evaluation.summary(image)["mae_hu"].mean, "mae_hu") for image in evaluation.images}
    return render(
        "evaluation.html",
        title=title,
        introduction=introduction,
        evaluation=evaluation,
        mae=mae,
        colours=colours,
        tables=tables.summary_tables(evaluation),
        case_table=tables.by_case(evaluation),
        box_plots=charts.box_plots_png(evaluation, colours) if len(evaluation.cases) > 1 else None,
        exhibits=[_drawn(exhibit, evaluation, colours) for exhibit in gallery.exhibits],
        limit_hu=_ERROR_LIMIT_HU,
    )


def _drawn(exhibit: Exhibit, evaluation: Evaluation, colours: dict[str, str]) -> dict[str, object]:
    filled_rows = np.flatnonzero(exhibit.masks[0].values.any(axis=1))
    line_row = int(filled_rows[len(filled_rows) // 2])
    rows = []
    for slices, mask in zip(exhibit.views, exhibit.masks, strict=True):
        line = line_row if mask.plane == "axial" else None
        pictures = [(image, slice_png(slices[image], line_row=line)) for image in (*evaluation.images, CT)]
        for image in evaluation.images:
            error = replace(mask, values=(slices[image] - slices[CT]).values * mask.values)
            pictures.append((f"{image} - CT", difference_png(error, limit_hu=_ERROR_LIMIT_HU)))
        # One run's five pictures fit a row; with more, the differences go under their images.
        images = len(evaluation.images) + 1
        groups = [pictures] if len(evaluation.runs) == 1 else [pictures[:images], pictures[images:]]
        rows += [(mask.plane, dict(group), len(groups[0])) for group in groups]
    case = next(case for case in evaluation.cases if case.case == exhibit.case)
    return {"case": case, "rows": rows, "chart": charts.profile_and_histogram_png(exhibit, line_row, colours)}
