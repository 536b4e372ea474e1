"""Curves as the points of an SVG. The page sets the names, so they stay text."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy as np

from cbct2ct.dose.analysis.dvh import DVH

COLOURS = ["#d62728", "#1f63a8", "#2a8a2a", "#9467bd", "#e07b00"]
COLOURS += ["#12939f", "#8c564b", "#d454b0", "#6b6b6b", "#98990f"]
_POINTS, _MOST_CURVES, _MOST_TRENDS = 200, 20, 6


def dvh_chart(structures: Sequence[tuple[str, DVH, DVH]]) -> dict[str, Any]:
    """Draw the first few structures, 400 units wide and 200 high. Each is a name, a solid curve and a dashed one."""
    shown = [one for one in structures if one[1].in_grid_share][:_MOST_CURVES]
    highest_gy = max([1e-3, *(curve.doses_gy[-1] for _, *curves in shown for curve in curves)])
    step_gy = _round_step(highest_gy / 8)
    ticks_gy = np.arange(int(highest_gy / step_gy) + 2) * step_gy
    x = np.linspace(0, 400, _POINTS + 1)

    def points(curve: DVH) -> str:
        y = 200 * (1 - curve.share(x * ticks_gy[-1] / 400))
        return " ".join(f"{a:g},{b:.1f}" for a, b in zip(x.tolist(), y.tolist(), strict=True))

    return {
        "ticks": [(round(400 * gy / ticks_gy[-1], 1), f"{gy:g}") for gy in ticks_gy],
        "curves": [
            {"name": name, "colour": colour, "solid": points(solid), "dashed": points(dashed)}
            for (name, solid, dashed), colour in zip(shown, cycle(COLOURS))
        ],
    }


def trend_chart(
    curves: Mapping[str, Sequence[tuple[int, float]]],
    *,
    fractions: int,
    marks: Sequence[int],
    level: float,
    least_span: float,
) -> dict[str, Any]:
    """Draw the curves that stray most from a `level`, 300 units wide and 100 high. `marks` come before fractions."""
    furthest = sorted(curves, key=lambda name: -max(abs(value - level) for _, value in curves[name]))[:_MOST_TRENDS]
    values = [
        level,
        level + least_span / 4,
        *(value for name in furthest for _, value in curves[name]),
    ]
    step = _round_step(max(np.ptp(values), least_span) / 4)
    rows = np.arange(np.floor(min(values) / step), np.ceil(max(values) / step) + 1) * step + 0.0

    def x(fraction: float) -> float:
        return round(300 * (fraction - 0.5) / fractions, 1)

    def y(value: float) -> float:
        return round(float(100 * (rows[-1] - value) / np.ptp(rows)), 1)

    every = max(int(_round_step(fractions / 8)), 1)
    return {
        "rows": [(y(value), f"{value:g}") for value in rows],
        "columns": [(x(number), number) for number in sorted({1, *range(every, fractions + 1, every)})],
        "level": y(level),
        "marks": [x(number - 0.5) for number in marks],
        "curves": [
            {"name": name, "colour": colour, "points": [(x(number), y(value)) for number, value in curves[name]]}
            for name, colour in zip((name for name in curves if name in furthest), COLOURS, strict=False)
        ],
    }


def _round_step(least: float) -> float:
    return next(step for power in range(-5, 9) for factor in (1, 2, 5) if least <= (step := factor * 10.0**power))
