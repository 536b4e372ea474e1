"""The page that comes with each synthetic CT."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import SimpleITK as sitk

from cbct2ct.core.grids import AnyImage
from cbct2ct.core.radiotherapy import Structure
from cbct2ct.dose.analysis.judging import Judgement
from cbct2ct.report.charts import dvh_chart
from cbct2ct.report.pages import Patient, render
from cbct2ct.report.viewer import Layer, Outline, scene, tissue_box_mm
from cbct2ct.store.results import CaseRecord, ConversionResult

# Well under these scans' noise, which would otherwise double the page.
_OTHER_SCANS_STEP_HU = 8.0
_MOST_BREACHES = 3  # On the first screen.


def conversion_page(
    record: ConversionResult,
    *,
    patient: Patient,
    sct: sitk.Image,
    cbct: AnyImage,
    doubt: sitk.Image,
    ct: sitk.Image | None = None,
    ct_to_sct: np.ndarray | None = None,
    doses: tuple[sitk.Image, sitk.Image] | None = None,
    contours: Sequence[Structure] = (),
    treated_contours: Sequence[Structure] = (),
    judgement: Judgement | None = None,
) -> str:
    """A case's report. All lies in the frame of `sct`, but the planning `ct` and the second of `doses`, the planned."""
    layers = [Layer("Synthetic CT", "scan", sct), Layer("CBCT", "scan", cbct, _OTHER_SCANS_STEP_HU)]
    if ct is not None and ct_to_sct is not None:
        layers.append(Layer("Planning CT", "scan", ct, _OTHER_SCANS_STEP_HU, ct_to_sct))
        if doses:
            layers += [
                Layer("Today's dose", "dose", doses[0]),
                Layer("Planned dose", "dose", doses[1], to_view=ct_to_sct),
            ]
    layers.append(Layer("Doubt", "doubt", doubt))
    outlines = [Outline(patient.masked(one.name), one, dashed=one.interpreted_type == "CONTROL") for one in contours]
    outlines += [
        Outline(f"{patient.masked(one.name)}, where the beams expect it", one, True) for one in treated_contours
    ]
    outlines.sort(key=lambda one: (not one.structure.is_target, one.structure.interpreted_type == "CONTROL"))
    changes = judgement.changes if judgement else []
    return render(
        "conversion.html",
        title=f"{'Dose of the day' if record.dose else 'Synthetic CT'}: {record.case}",
        record=record,
        patient=patient,
        scene=scene(layers, outlines, tissue_box_mm(sct, tissue_box_mm(cbct)[:, 2].tolist())),
        chart=record.depth_change and _depth_chart(record.depth_change),
        dvh_chart=dvh_chart([(patient.masked(one.name), one.planned, one.today) for one in changes]),
        breaches=[*map(patient.masked, judgement.breaches())][:_MOST_BREACHES] if judgement else [],
    )


def refusal_page(record: CaseRecord) -> str:
    """The report of a case that has no synthetic CT."""
    return render("refusal.html", title=f"No synthetic CT: {record.case}", record=record)


def _depth_chart(change: Mapping[str, Any]) -> dict[str, Any]:
    """Two SVG polylines, 360 units wide, that reach 50 units up or down at `limit_mm`."""
    curves = {name: np.array(change[name]) for name in ("outline_mm", "water_equivalent_mm")}
    limit_mm = 5 * int(max(np.abs(curve).max() for curve in curves.values()) / 5 + 1)
    angles = [*change["gantry_deg"], 360]
    return {"limit_mm": limit_mm, "position": change["position"]} | {
        name: " ".join(f"{x},{-50 * y / limit_mm:.1f}" for x, y in zip(angles, [*curve, curve[0]], strict=True))
        for name, curve in curves.items()
    }
