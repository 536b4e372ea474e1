"""The evaluation page: tables, box plots, and the worst cases in pictures. Only this module loads matplotlib."""

from collections.abc import Mapping
from dataclasses import replace
from io import BytesIO

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from cbct2ct.metrics.results import CBCT, Evaluation
from cbct2ct.report import tables
from cbct2ct.report.gallery import CT, HISTOGRAM_RANGE_HU, Exhibit, Gallery
from cbct2ct.report.pages import render
from cbct2ct.report.pictures import difference_png, slice_png
from cbct2ct.report.tables import LABELS

_ERROR_LIMIT_HU = 200.0


def evaluation_page(evaluation: Evaluation, gallery: Gallery, *, title: str, introduction: str) -> str:
    """The whole page, with the `gallery`'s cases in pictures."""
    colours = colours_of(evaluation)
    mae = {image: tables.number(evaluation.summary(image)["mae_hu"].mean, "mae_hu") for image in evaluation.images}
    drawn = {
        "box_plots": box_plots_png(evaluation, colours) if len(evaluation.cases) > 1 else None,
        "exhibits": [_drawn(exhibit, evaluation, colours) for exhibit in gallery.exhibits],
    }
    figures = {"mae": mae, "tables": tables.summary_tables(evaluation), "case_table": tables.by_case(evaluation)}
    about = {"title": title, "introduction": introduction, "colours": colours, "limit_hu": _ERROR_LIMIT_HU}
    return render("evaluation.html", evaluation=evaluation, **about, **figures, **drawn)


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
    return {"case": case, "rows": rows, "chart": profile_and_histogram_png(exhibit, line_row, colours)}


_BOX_METRICS = ("mae_hu", "rmse_hu", "psnr_db", "ssim")


def colours_of(evaluation: Evaluation) -> dict[str, str]:
    """Give each image a colour. The page writes the legend, so users' names never meet matplotlib's markup."""
    orange = 1
    palette = [to_hex(colormaps["tab10"](index)) for index in range(10)]
    fixed = {CT: "#000000"} | ({CBCT: palette[orange]} if evaluation.has_cbct else {})
    del palette[orange]
    return fixed | {run: palette[index % len(palette)] for index, run in enumerate(evaluation.runs)}


def box_plots_png(evaluation: Evaluation, colours: Mapping[str, str]) -> bytes:
    """Each metric's spread over the cases, by image."""
    figure = _figure()
    for axes, metric in zip(figure.subplots(1, len(_BOX_METRICS)), _BOX_METRICS, strict=True):
        for position, image in enumerate(evaluation.images):
            values = np.array(evaluation.values(image, metric))
            values, line = values[np.isfinite(values)], {"color": colours[image], "linewidth": 1.5}
            axes.boxplot(values, positions=[position], widths=0.6, showfliers=False, boxprops=line, medianprops=line)
            axes.plot(position + np.linspace(-0.15, 0.15, len(values)), values, ".", color=colours[image], alpha=0.6)
        axes.set(title=LABELS[metric], xticks=[])
    return _png(figure, gap=0.3)


def profile_and_histogram_png(exhibit: Exhibit, row: int, colours: Mapping[str, str]) -> bytes:
    """HU along one row of the axial view, and the histogram of the whole mask."""
    figure = _figure()
    profile, histogram = figure.subplots(1, 2)
    inside = exhibit.masks[0].values[row] > 0
    for image, colour in colours.items():
        shown, shares = exhibit.views[0][image], exhibit.histograms[image]
        values = np.where(inside, shown.values[row], np.nan)
        profile.plot(np.arange(len(values)) * shown.column_mm, values, color=colour, linewidth=1)
        histogram.stairs(100 * shares, np.linspace(*HISTOGRAM_RANGE_HU, len(shares) + 1), color=colour)
    profile.set(title="Along the dotted line, in the mask", xlabel="mm, from the patient's right to left", ylabel="HU")
    histogram.set(title="Histogram of the mask", xlabel="HU", ylabel="Share of voxels (%)", ylim=(1e-3, 100))
    histogram.set_yscale("log")
    histogram.yaxis.set_major_formatter("{x:g}")
    histogram.yaxis.set_minor_locator(NullLocator())
    return _png(figure, gap=0.2)


def _figure() -> Figure:
    return Figure(figsize=(11.4, 2.7), dpi=100)


def _png(figure: Figure, *, gap: float) -> bytes:
    figure.subplots_adjust(left=0.07, right=0.99, bottom=0.17, top=0.89, wspace=gap)
    buffer = BytesIO()
    figure.savefig(buffer, format="png", metadata={"Software": None})
    return buffer.getvalue()
