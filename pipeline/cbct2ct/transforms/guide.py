"""The planning CT as a guide to the network, and as the body beyond the CBCT's field of view."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.data.utils import affine_to_spacing

from cbct2ct.checks.inputs import NO_PATIENT_IDS, SAME_PATIENT_ID
from cbct2ct.checks.registration import accepted
from cbct2ct.core.findings import worst
from cbct2ct.core.grids import Grid, as_itk, axial_axis, on_grid_of, ras_affine, whole_numbers
from cbct2ct.core.units import AIR_HU, FROM_CBCT, NO_DATA, UNKNOWN, to_attenuation
from cbct2ct.errors import InputError
from cbct2ct.planning_ct.cache import PlanningCTCache
from cbct2ct.planning_ct.extension import cut_off, dark_rim, extend
from cbct2ct.planning_ct.placement import Planning, place_ct
from cbct2ct.planning_ct.shading import shading_gain
from cbct2ct.transforms.keys import CaseTransform, Data, from_slices, on_input_grid, slices_of, view_of
from cbct2ct.transforms.pair import align_case


class StartPlanningCTd(CaseTransform):
    """Adds `started_ct`: the case's CT, which is read and rid of its couch beside the steps that follow."""

    def __init__(self, keys: KeysCollection, *, cache: PlanningCTCache, allow_missing_keys: bool = False) -> None:
        super().__init__(keys, allow_missing_keys)
        self.cache = cache

    def _changes(self, data: Mapping, key: str) -> Data:
        case = data[key]
        if not case.ct or case.verdict == "fail":
            return {}
        has_ids = all(scan.series and scan.series.person.id for scan in (case.cbct, case.ct))
        return {"started_ct": self.cache.start(case.ct), "checks": [SAME_PATIENT_ID() if has_ids else NO_PATIENT_IDS()]}


class PlacePlanningCTd(CaseTransform):
    """Registers `started_ct`, if there is one, to the CBCT. Adds `planning`, unless the pair fails its checks."""

    def __init__(
        self,
        keys: KeysCollection,
        *,
        deformable: bool,
        device: Any,
        extend_mm: float | None = None,
        allow_missing_keys: bool = False,
    ) -> None:
        super().__init__(keys, allow_missing_keys)
        if extend_mm is not None and extend_mm < 0:
            raise InputError("extend_mm must be 0 or more, or null for the whole planning CT.")
        self.deformable, self.device, self.extend_mm = deformable, torch.device(device), extend_mm

    def _changes(self, data: Mapping, key: str) -> Data:
        if not (ct := data.get("started_ct")):
            return {}
        cbct, fov_mask = (as_itk(on_input_grid(data[each], data)) for each in (key, "fov_mask"))
        case, moving = data["case"], ct.moving.result()
        fit = align_case(case, cbct, moving, fov_mask, deformable=self.deformable, device=self.device)
        checks = [*(map(accepted, ct.checks.result()) if case.accept else ct.checks.result()), *fit.checks]
        found = {"checks": checks, "facts": {"registration": fit.facts}}
        if worst(checks) == "fail":
            return found
        patient = ct.patient.result()
        placed = place_ct(patient, cbct, cbct_to_ct=fit.cbct_to_ct, rigid=fit.rigid, extend_mm=self.extend_mm)
        return found | {"planning": Planning(patient, fit.rigid, fit.cbct_to_ct, placed, ct.memory)}


class AddPlanningCTd(CaseTransform):
    """Adds `planning_ct` on the CBCT's grid, and `valid` where it has data. Without `planning` it is blank."""

    def _changes(self, data: Mapping, key: str) -> Data:
        if "planning" in data:
            guide = on_grid_of(view_of(data["fov_mask"]), data["planning"].placed.on_cbct(), names=("CBCT", "CT"))
            values = np.asarray(guide)
        else:
            values = np.full(slices_of(data[key]).shape, np.nan, np.float32)
        valid = np.isfinite(values)
        made = {"valid": valid.view(np.uint8), "planning_ct": np.where(valid, values, np.float32(AIR_HU))}
        return {name: from_slices(each, data[key].affine) for name, each in made.items()}


class KeepDarkRimd(CaseTransform):
    """Widens `body` to the planning CT's tissue at the field's edge, so that the network can tell shading from air."""

    def _changes(self, data: Mapping, key: str) -> Data:
        ct, fov_mask, body = (slices_of(data[each]).numpy() for each in ("planning_ct", "fov_mask", key))
        rim = dark_rim(ct, fov_mask > 0, affine_to_spacing(data[key].affine).numpy()[::-1])
        return {key: from_slices(body | rim, data[key].affine)}


class StackCBCTAndCTd(CaseTransform):
    """Makes the CBCT two channels of attenuation: itself without its slow shading, and `planning_ct`."""

    def __init__(self, keys: KeysCollection, *, window_hu: Sequence[float], allow_missing_keys: bool = False) -> None:
        super().__init__(keys, allow_missing_keys)
        self.ceiling = to_attenuation(window_hu[1])

    def _changes(self, data: Mapping, key: str) -> Data:
        cbct, ct = (
            torch.where(slices_of(data[mask]).bool(), slices_of(data[scan]), NO_DATA)
            for scan, mask in ((key, "fov_mask"), ("planning_ct", "valid"))
        )
        gain = shading_gain(cbct, ct, affine_to_spacing(data[key].affine).tolist()[::-1])
        cbct = torch.where(cbct < 0, cbct, (cbct / gain).clamp_(max=self.ceiling))
        return {key: MetaTensor(torch.stack([cbct, ct]).permute(0, 3, 2, 1), affine=data[key].affine)}


class ExtendWithCTd(CaseTransform):
    """Fills the synthetic CT with the planning CT outside the field of view. Adds `source`, and `<key>_in_fov`.

    If the body is cut off where no planning CT reaches, it adds `no_data`.
    """

    def _changes(self, data: Mapping, key: str) -> Data:
        body, fov_mask = (
            on_input_grid(each, data) for each in (data.get("outline", data["full_body"]), data["full_fov_mask"])
        )
        found, in_body = Data(), np.asarray(body)
        if "planning" in data:
            sct, cbct, placed = (
                on_input_grid(data[key], data),
                on_input_grid(data["cbct"], data),
                data["planning"].placed,
            )
            grid, (whole, source, unknown) = placed.grid, extend(sct, cbct, fov_mask, placed)
            whole = whole_numbers(whole)  # As they will be written, in half the memory.
            found[f"{key}_in_fov"] = from_slices(whole_numbers(view_of(data[key]).voxels), data[key].affine)
            no_data = cut_off(in_body, source == FROM_CBCT, unknown, grid, placed.cbct_box, axial_axis(body))
            if no_data is not None:
                source[no_data & unknown] = UNKNOWN
            found |= {key: from_slices(whole, ras_affine(grid)), "source": from_slices(source, ras_affine(grid))}
        else:
            grid, seen = Grid.of(body), np.asarray(fov_mask) > 0
            no_data = cut_off(in_body, seen, ~seen, grid, (slice(None),) * 3, axial_axis(body))
        return found if no_data is None else found | {"no_data": from_slices(no_data.view(np.uint8), ras_affine(grid))}
