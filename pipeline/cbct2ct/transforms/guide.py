"""The planning CT as a guide to the network, and as the body beyond the CBCT's field."""

from collections.abc import Mapping
from dataclasses import dataclass

import SimpleITK as sitk
import torch
from monai.data import MetaTensor
from monai.data.utils import affine_to_spacing
from monai.transforms import Transform

from cbct2ct.errors import InputError
from cbct2ct.guidance.extension import extend
from cbct2ct.guidance.placement import PlacedCT, in_ct_frame, place_ct
from cbct2ct.guidance.shading import shading_gain
from cbct2ct.guidance.surroundings import with_surroundings
from cbct2ct.io.limits import MAX_VOXELS
from cbct2ct.metrics.grids import on_grid_of
from cbct2ct.planning import start_planning_ct
from cbct2ct.transforms.bridge import from_slices, slices_of, to_image, to_meta_tensor
from cbct2ct.transforms.pair import align_case
from cbct2ct.transforms.restore import on_input_grid
from cbct2ct.transforms.scan import Data, with_findings
from cbct2ct.units import AIR_HU, NO_DATA, to_attenuation
from cbct2ct.verdicts import Check, worst

FRAMES = ("cbct", "ct")


@dataclass(frozen=True)
class Planning:
    """A planning CT that fits the CBCT. `ct` is in its own frame, without its couch."""

    ct: sitk.Image
    rigid: sitk.Transform
    cbct_to_ct: sitk.Transform
    placed: PlacedCT


class SurroundBodyd(Transform):
    """Widens `body` to hold the skin's blurred edge and an immobilisation shell. The bare body becomes `outline`."""

    def __call__(self, data: Mapping) -> Data:
        wider = with_surroundings(to_image(data["image"]), to_image(data["body"])) & to_image(data["field"])
        return {**data, "outline": data["body"], "body": to_meta_tensor(wider)}


class StartPlanningCTd(Transform):
    """Starts reading `planning_ct` and taking its couch away, beside the steps that follow. Adds `ct_futures`."""

    def __call__(self, data: Mapping) -> Data:
        if "planning_ct" not in data or data["case"].mismatch:
            return dict(data)
        return {**data, "ct_futures": start_planning_ct(data["planning_ct"])}


class PlacePlanningCTd(Transform):
    """Registers the case's `planning_ct`, if it has one, and adds `planning` unless the pair fails its checks."""

    def __init__(self, *, deformable: bool, device: torch.device | str, extend_mm: float | None = None) -> None:
        if extend_mm is not None and extend_mm < 0:
            raise InputError("extend_mm must be 0 or more, or null for the whole planning CT.")
        self.deformable, self.device, self.extend_mm = deformable, device, extend_mm

    def __call__(self, data: Mapping) -> Data:
        if "planning_ct" not in data:
            return dict(data)
        identity = _identity(data)
        if identity.verdict == "fail":
            return with_findings(data, checks=[identity])
        data = dict(data) if "ct_futures" in data else StartPlanningCTd()(data)
        ct, patient = data.pop("ct_futures")
        cbct, field = (on_input_grid(data[key], data) for key in ("image", "field"))
        alignment = align_case(data["case"], cbct, ct.result(), field, deformable=self.deformable, device=self.device)
        data = with_findings(data, checks=[identity, *alignment.checks], registration=alignment.facts)
        if worst(alignment.checks) == "fail":
            return data
        transforms = {"rigid": alignment.rigid, "cbct_to_ct": alignment.cbct_to_ct}
        placed = place_ct(patient.result(), cbct, **transforms, extend_mm=self.extend_mm, most_voxels=MAX_VOXELS)
        return data | {"planning": Planning(patient.result(), **transforms, placed=placed)}


def _identity(data: Mapping) -> Check:
    case = data["case"]
    if case.mismatch:
        return Check("same_patient", "fail", case.mismatch)
    if all(scan.series and scan.series.patient for scan in (case.cbct, case.ct)):
        return Check("same_patient", "pass", "Both scans have the same patient ID.")
    return Check("same_patient", "pass", "There are no two patient IDs to compare, so only the anatomy was compared.")


class GuideAsLabeld(Transform):
    """Puts the planning CT on the grid of `image` as `label`, with `valid` where it has data. It may be blank."""

    def __call__(self, data: Mapping) -> Data:
        if "planning" in data:
            guide = on_grid_of(to_image(data["field"]), data["planning"].placed.on_cbct(), names=("CBCT", "CT"))
            values = slices_of(to_meta_tensor(guide))
        else:
            values = torch.full(slices_of(data["image"]).shape, torch.nan)
        made = {"valid": values.isfinite().to(torch.uint8), "label": values.nan_to_num(AIR_HU)}
        return {**data, **{key: from_slices(each, data["image"].affine) for key, each in made.items()}}


class StackGuided(Transform):
    """Makes `image` two channels of attenuation: the CBCT without its slow shading, and the planning CT."""

    def __init__(self, *, window_hu: list[float]) -> None:
        self.ceiling = to_attenuation(window_hu[1])

    def __call__(self, data: Mapping) -> Data:
        cbct, ct = (
            torch.where(slices_of(data[mask]).bool(), slices_of(data[key]), NO_DATA)
            for key, mask in (("image", "field"), ("label", "valid"))
        )
        affine = data["image"].affine
        gain = shading_gain(cbct, ct, affine_to_spacing(affine).tolist()[::-1])
        cbct = torch.where(cbct < 0, cbct, (cbct / gain).clamp_(max=self.ceiling))
        return {**data, "image": MetaTensor(torch.stack([cbct, ct]).permute(0, 3, 2, 1), affine=affine)}


class ExtendWithCTd(Transform):
    """Fills `sct` with the planning CT outside the field of view, and adds `source`. `seen_sct` is the part inside."""

    def __call__(self, data: Mapping) -> Data:
        data = {**data, "seen_sct": data["sct"]}
        if "planning" in data:
            field = on_input_grid(data["full_field"], data)
            data["sct"], data["source"] = extend(data["sct"], data["cbct"], field, data["planning"].placed)
        return data


class ChooseFramed(Transform):
    """Adds `outputs`, the images to write: as they are, or moved into the planning CT's frame by the bones' fit."""

    def __init__(self, *, frame: str) -> None:
        self.frame = str(frame).lower()
        if self.frame not in FRAMES:
            raise InputError(f"The frame must be {' or '.join(FRAMES)}, not {frame}.")

    def __call__(self, data: Mapping) -> Data:
        outputs = {name: data[name] for name in ("sct", "source", "spread") if name in data}
        if self.frame == "ct" and "planning_ct" not in data:
            raise InputError("--frame ct needs a planning CT. Give it with --ct.")
        if self.frame == "cbct" or "planning" not in data:
            return with_findings(data, frame="cbct") | {"outputs": outputs}
        for name, image in outputs.items():
            interpolator = sitk.sitkNearestNeighbor if name == "source" else sitk.sitkLinear
            outputs[name] = in_ct_frame(
                image, data["planning"].rigid, interpolator=interpolator, fill=AIR_HU * (name == "sct")
            )
        return with_findings(data, frame="ct") | {"outputs": outputs}
