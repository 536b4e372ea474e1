"""The page of a course: its advice, its trends, its dose, and the way to each day."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from cbct2ct.checks.dose import UNMATCHED_GOAL
from cbct2ct.core.findings import CheckedList
from cbct2ct.core.goals import Criteria
from cbct2ct.core.grids import corners_mm
from cbct2ct.report.charts import dvh_chart, trend_chart
from cbct2ct.report.pages import Patient, render
from cbct2ct.report.viewer import Layer, Outline, scene, tissue_box_mm
from cbct2ct.store.courses import CourseResult
from cbct2ct.store.results import REFUSED_FOLDER, REPORT_FILE

if TYPE_CHECKING:
    from cbct2ct.courses.summing_up import SummedUp

_MOST_GOAL_CHARTS = 12


def course_page(record: CourseResult, patient: Patient, summed: SummedUp | None, criteria: Criteria) -> str:
    """A course's report. One that could not be `summed` up has only its cause and its days."""
    shown: dict[str, Any] = {"scene": None}
    if summed:
        doses = {
            "Delivered dose": summed.doses.delivered,
            "Projected dose": summed.doses.projected,
            "Planned dose": summed.doses.planned,
        }
        layers = [
            Layer("Planning CT", "scan", summed.ct, step_hu=4),
            *(Layer(name, "dose", gy) for name, gy in doses.items()),
        ]
        outlines = [Outline(patient.masked(one.name), one) for one in summed.structures]
        shown["scene"] = scene(
            layers, outlines, tissue_box_mm(summed.ct, corners_mm(summed.doses.planned)[:, 2].tolist())
        )
        shown["dvh_chart"] = dvh_chart([(patient.masked(one.name), one.planned, one.today) for one in summed.changes])
        shown["charts"] = list(_trend_charts(record, patient))
    shown["of_goals"] = CheckedList([], (check for check in record.checks if check.name == UNMATCHED_GOAL.name))
    shown["soundness"] = CheckedList([], (check for check in record.checks if check.name != UNMATCHED_GOAL.name))
    links = {scan.case: [*[REFUSED_FOLDER] * scan.refused, scan.case, REPORT_FILE] for scan in record.scans}
    return render(
        "course.html",
        title="Course of treatment",
        record=record,
        patient=patient,
        links=links,
        criteria=criteria,
        **shown,
    )


def _trend_charts(record: CourseResult, patient: Patient) -> Iterator[dict[str, Any]]:
    pairs = pairwise(record.fractions)
    new_plans = [after.number for before, after in pairs if after.plan_uid != before.plan_uid]

    def chart(
        title: str, least_span: float, values: Callable[[Any], Mapping[str, Any]], level: float = 0
    ) -> Iterator[dict[str, Any]]:
        curves: dict[str, list[tuple[int, float]]] = defaultdict(list)
        for day in record.trends:
            for name, value in values(day).items():
                curves[name] += [(day["fraction"], value)] * (value is not None)
        if curves := {name: points for name, points in curves.items() if points}:
            count = max(record.fractions_planned or 0, len(record.fractions))
            yield {"title": title} | trend_chart(
                curves, fractions=count, marks=new_plans, level=level, least_span=least_span
            )

    def of_structures(figure: Callable[[Any], Any]) -> Callable[[Any], dict[str, Any]]:
        return lambda day: {patient.masked(one["name"]): figure(one) for one in day["structures"]}

    yield from chart(
        "Coverage: change in D95, %",
        4,
        of_structures(lambda one: None if one["has_ctv"] else one["change_percent"].get("d95_gy")),
    )
    yield from chart(
        "Organs: change in mean dose, % of the highest",
        4,
        of_structures(lambda one: one["change_percent"].get("dmean_gy")),
    )
    yield from chart(
        "Targets: distance from the treated position, mm",
        4,
        lambda day: {patient.masked(one["name"]): math.hypot(*one["from_treated_mm"]) for one in day["targets"]},
    )
    organs = of_structures(lambda one: None if one["is_target"] else one["volume_percent"])
    yield from chart("Volume: change, %", 6, lambda day: {"Body in the CBCT": day["body_volume_percent"]} | organs(day))
    yield from chart(
        "Outline and depth: mean change, mm",
        4,
        lambda day: {"Outline": day["outline_mm"], "Water-equivalent depth": day["water_equivalent_mm"]},
    )
    goals = {one["goal"]: one for one in sorted(record.goals, key=lambda one: one["status"] != "missed")}
    for text, goal in list(goals.items())[:_MOST_GOAL_CHARTS]:

        def values(day: Any, text: str = text) -> dict[str, Any]:
            return {patient.masked(one["structure"]): one["today"] for one in day["goals"] if one["goal"] == text}

        yield from chart(f"{text}, in {goal['unit']}", max(0.05 * goal["limit"], 0.1), values, goal["limit"])
