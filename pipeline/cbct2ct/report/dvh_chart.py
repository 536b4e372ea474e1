"""DVH curves as the points of an SVG, 400 units wide and 200 high. The page sets the names, so they stay text."""

from collections.abc import Sequence
from itertools import cycle
from typing import Any

import numpy as np

from cbct2ct.dose.analysis.dvh import DVH

_COLOURS = ["#d62728", "#1f63a8", "#2a8a2a", "#9467bd", "#e07b00"]
_COLOURS += ["#12939f", "#8c564b", "#d454b0", "#6b6b6b", "#98990f"]
_POINTS, _MOST_CURVES = 200, 20


def dvh_chart(structures: Sequence[tuple[str, DVH, DVH]]) -> dict[str, Any]:
    """Draw the first few structures. Each is a name, a solid curve and a dashed one."""
    shown = [one for one in structures if one[1].in_grid_share][:_MOST_CURVES]
    highest_gy = max([1e-3, *(curve.doses_gy[-1] for _, *curves in shown for curve in curves)])
    step_gy = next(step for power in range(-4, 9) for m in (1, 2, 5) if highest_gy <= 8 * (step := m * 10.0**power))
    ticks_gy = np.arange(int(highest_gy / step_gy) + 2) * step_gy
    x = np.linspace(0, 400, _POINTS + 1)

    def points(curve: DVH) -> str:
        y = 200 * (1 - curve.share(x * ticks_gy[-1] / 400))
        return " ".join(f"{a:g},{b:.1f}" for a, b in zip(x, y, strict=True))

    return {
        "ticks": [(round(400 * gy / ticks_gy[-1], 1), f"{gy:g}") for gy in ticks_gy],
        "curves": [
            {"name": name, "colour": colour, "solid": points(solid), "dashed": points(dashed)}
            for (name, solid, dashed), colour in zip(shown, cycle(_COLOURS))
        ],
    }
