"""The planning system's part of a case: its contours on the synthetic CT, and the day's dose."""

from collections.abc import Mapping, Sequence

import numpy as np
import SimpleITK as sitk
from monai.transforms import Transform

from cbct2ct.dose.carry import NOT_CARRIED, carried, moves_rigidly, outline
from cbct2ct.dose.densities import overrides_in_use
from cbct2ct.dose.geometry import matrix_of
from cbct2ct.dose.kernel import beam_quality
from cbct2ct.dose.placement import place_plan
from cbct2ct.dose.regions import contour_region, share_inside, slice_spacing_mm
from cbct2ct.errors import InputError
from cbct2ct.guidance.sources import FROM_CBCT
from cbct2ct.io.dicom.axial import to_axial
from cbct2ct.io.site import read_site
from cbct2ct.io.treatment import planning_structures, read_treatment, treated_place
from cbct2ct.masks.body import body_mask
from cbct2ct.transforms.scan import Data, with_findings
from cbct2ct.verdicts import Check, graded, worst

# An engine that is this far from the planning system has other beams or another patient in it.
MODEL_WARN_PERCENT, MODEL_FAIL_PERCENT = 10.0, 30.0


class LoadTreatmentd(Transform):
    """Adds the planning `structures` if there are any; with `dose`, also the `treatment` and its `place`."""

    def __init__(self, *, dose: bool, isocentre: Sequence[float] | str | None) -> None:
        is_point = (
            isinstance(isocentre, list | tuple) and [isinstance(mm, int | float) for mm in isocentre] == [True] * 3
        )
        if not (isocentre in (None, "fit") or (is_point and np.isfinite(isocentre).all())):  # type: ignore[arg-type]
            raise InputError(f"The isocentre must be X,Y,Z in mm, or fit; not {isocentre!r}.")
        self.dose, self.isocentre = dose, isocentre

    def __call__(self, data: Mapping) -> Data:
        case = data["case"]
        if self.dose and "planning_ct" not in data:
            raise InputError("A dose estimate needs the planning CT. Give it with --ct.")
        if "planning_ct" not in data or case.mismatch:
            return dict(data)
        if self.dose:
            treatment = read_treatment(case)
            overrides_in_use(treatment.structures.structures, treatment.plan.beams)  # Refused now, before the work.
            for beam in treatment.plan.beams:
                beam_quality(beam.energy_mv, unflattened=beam.unflattened)
            given = "given", None if self.isocentre == "fit" else np.array(self.isocentre, float)
            place = treated_place(case) if self.isocentre is None else given
            return {**data, "structures": treatment.structures, "treatment": treatment, "place": place}
        try:
            return {**data, "structures": planning_structures(case)}
        except InputError as error:
            if case.rt_given:
                raise
            return with_findings(data, checks=[Check("contours", "warn", f"No contours were carried. {error}")])


class CarryContoursd(Transform):
    """Adds `contours`: the planning structures on the slices of the DICOM series, and the day's outline."""

    def __init__(self, *, deform_targets: bool) -> None:
        self.deform_targets = deform_targets

    def __call__(self, data: Mapping) -> Data:
        if not (data.get("structures") and "planning" in data):
            return dict(data)
        if not data["case"].cbct.is_dicom:
            return with_findings(
                data, note=None if "treatment" in data else "Contours are carried for DICOM CBCTs only."
            )
        planning, found, sct = data["planning"], data["structures"], data["outputs"]["sct"]
        to_cbct = planning.rigid.GetInverse() if data["facts"]["frame"] == "ct" else sitk.Transform()
        rigid, deformed = (sitk.CompositeTransform([one, to_cbct]) for one in (planning.rigid, planning.cbct_to_ct))
        slices, planned = to_axial(sct), found.structures
        slice_mm = slice_spacing_mm([one.contours_mm for one in planned]) or planning.ct.GetSpacing()[2]
        seen, records = data["source"] == FROM_CBCT, []
        contours = [outline(body_mask(sct, sct > -np.inf), slices, planned)]
        for structure in (one for one in planned if one.interpreted_type not in NOT_CARRIED):
            is_rigid = moves_rigidly(structure, deform_targets=self.deform_targets)
            to_ct = rigid if is_rigid else deformed
            try:
                moved = carried(structure, slices, to_ct=to_ct, rigid=rigid, slice_mm=slice_mm)
            except InputError as error:
                message = f"Structure number {structure.number} was not carried. {error}"
                data = with_findings(data, checks=[Check("contours", "warn", message)])
                continue
            if moved.contours_mm:
                region = contour_region(moved.contours_mm, slice_mm=slices.GetSpacing()[2], coarsest_mm=4, samples=3e4)
                share = round(100 * share_inside(region, seen, to_cbct), 1)
                records.append(
                    {"name": moved.name, "moved": "rigidly" if is_rigid else "deformed", "in_cbct_percent": share}
                )
                contours.append(moved)
        kept = {one.number for one in contours}
        left_out = [*(one.name for one in planned if one.number not in kept), *found.skipped]
        return with_findings(data, contours={"carried": records, "left_out": left_out}) | {"contours": contours}


class EstimateDosed(Transform):
    """For a case with a `treatment`: adds the output `dose_estimate`, the `dvh_changes` and their checks."""

    def __init__(self, *, deform_targets: bool, site: str | None) -> None:
        self.deform_targets, self.site = deform_targets, site

    def __call__(self, data: Mapping) -> Data:
        if "treatment" not in data:
            return dict(data)
        if worst(data["checks"]) == "fail":
            return with_findings(data, note="No dose was estimated, since the synthetic CT failed its checks.")
        from cbct2ct.dose.changes import coverage_check, dvh_changes, replanning_check  # Loads numba.
        from cbct2ct.dose.estimate import Day, estimate_dose

        planning, treatment, limits = data["planning"], data["treatment"], read_site(self.site).limits()
        planned, beams, structures = treatment.dose.image, treatment.plan.beams, treatment.structures.structures
        to_plan, placed = place_plan(beams, planning.rigid, *data["place"])
        day = Day(data["sct"], to_plan, planning.rigid, planning.cbct_to_ct, self.deform_targets)
        estimate = estimate_dose(planned, beams, structures, planning.ct, day)
        model = graded(
            "beam_model",
            estimate.model_error_percent,
            warn=MODEL_WARN_PERCENT,
            fail=MODEL_FAIL_PERCENT,
            finding=f"On the planning CT, our dose differs from the plan's by {estimate.model_error_percent:.1f}%.",
            advice="The estimate is unreliable. Check that plan, dose and CT belong together, and recalculate it.",
        )
        if model.verdict == "fail":
            raise InputError(model.message)
        changes = dvh_changes(planned, estimate.dose, structures, day, seen=data["source"] == FROM_CBCT, **limits)
        record = {"estimate": True, "placed_by": "fit" if data["place"][1] is None else data["place"][0], **limits}
        record["structures"] = [change.record() for change in changes]
        data = with_findings(
            data, checks=[replanning_check(changes), placed, model, coverage_check(changes)], dose=record
        )
        to_output = matrix_of(planning.rigid if data["facts"]["frame"] == "ct" else None)
        outputs = data["outputs"] | {
            "dose_estimate": _moved(estimate.dose, to_output @ np.linalg.inv(matrix_of(to_plan)))
        }
        return data | {"outputs": outputs, "dvh_changes": changes}


def _moved(image: sitk.Image, matrix: np.ndarray) -> sitk.Image:
    """The same voxels at other coordinates."""
    left, _, right = np.linalg.svd(matrix[:3, :3] @ np.reshape(image.GetDirection(), (3, 3)))
    moved = sitk.Image(image)
    moved.SetDirection((left @ right).ravel().tolist())
    moved.SetOrigin((matrix @ [*image.GetOrigin(), 1])[:3].tolist())
    return moved
