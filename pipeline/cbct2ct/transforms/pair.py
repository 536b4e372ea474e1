"""Turning a planning CT into a training target for its CBCT, which is `image`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import SimpleITK as sitk
import torch
from monai.config import KeysCollection

from cbct2ct.cases.case import Case
from cbct2ct.checks.images import REPLACED_IMPLANTS
from cbct2ct.checks.registration import accepted
from cbct2ct.core.findings import worst
from cbct2ct.errors import InputError
from cbct2ct.io.itk_formats import read_transform
from cbct2ct.masks.field_of_view import field_of_view
from cbct2ct.masks.implants import find_implants
from cbct2ct.planning_ct.values import check_ct_values
from cbct2ct.registration.alignment import Alignment, align
from cbct2ct.registration.differences import differing_anatomy
from cbct2ct.registration.resampling import resample_ct
from cbct2ct.registration.volumes import MovingCT
from cbct2ct.transforms.keys import CaseTransform, Data, from_slices, slices_of, to_image, to_meta_tensor


def align_case(
    case: Case | None, cbct: sitk.Image, ct: sitk.Image | MovingCT, fov_mask: sitk.Image, **options: Any
) -> Alignment:
    """Register a pair, from its REG or shared frame if it has one. Its own transform, or `aligned`, is only checked."""
    start = given = None
    if case and case.transform:
        given = read_transform(case.transform)
    elif case and case.aligned:
        given = sitk.Transform(3, sitk.sitkIdentity)
    elif case and case.cbct_to_ct:
        start = np.array(case.cbct_to_ct)
    alignment = align(cbct, ct, fov_mask=fov_mask, start=start, given=given, **options)
    return replace(alignment, checks=list(map(accepted, alignment.checks))) if case and case.accept else alignment


def _is_made_from_its_ct(data: Mapping) -> bool:
    return "case" in data and data["case"].aligned and data["case"].marked_simulated


class RegisterCTd(CaseTransform):
    """Puts a CT on the grid of `image`, and checks the fit. Adds `covered` and `valid`: where both have data."""

    def __init__(
        self, keys: KeysCollection, *, deformable: bool = False, device: Any = "cpu", allow_missing_keys: bool = False
    ) -> None:
        super().__init__(keys, allow_missing_keys)
        self.deformable, self.device = deformable, device

    def _changes(self, data: Mapping, key: str) -> Data:
        cbct, ct, fov_mask = (to_image(data[each]) for each in ("image", key, "fov_mask"))
        fit = Alignment(unmoved := sitk.Transform(3, sitk.sitkIdentity), unmoved, [], {"start": "simulated"})
        if not _is_made_from_its_ct(data):
            fit = align_case(data.get("case"), cbct, ct, fov_mask, deformable=self.deformable, device=self.device)
        ct_on_cbct, coverage = resample_ct(ct, cbct, fit.cbct_to_ct)
        if not (covered := to_meta_tensor(coverage & fov_mask)).any():
            raise InputError(
                "The CT covers none of the CBCT. Check the pair, and its `aligned` or `transform` in the manifest."
            )
        values, case = check_ct_values(ct, field_of_view(ct)), data.get("case")
        values = [*map(accepted, values)] if case and case.accept else values
        found = {"checks": [*values, *fit.checks], "facts": {"registration": fit.facts}}
        return found | {key: to_meta_tensor(ct_on_cbct), "covered": covered, "valid": covered}


class MaskDifferencesd(CaseTransform):
    """Takes out of `valid` the gas, skin, bone and contrast agent that only `image` or only the registered CT has."""

    def _changes(self, data: Mapping, key: str) -> Data:
        if _is_made_from_its_ct(data) or worst(data.get("checks", ())) == "fail":
            return {}
        cbct, ct, fov_mask, body, covered = (to_image(data[k]) for k in ("image", key, "fov_mask", "body", "covered"))
        differs = slices_of(to_meta_tensor(differing_anatomy(cbct, ct, fov_mask=fov_mask, where=covered & body)))
        share = float((differs & slices_of(data["body"])).count_nonzero() / slices_of(data["body"]).count_nonzero())
        valid = from_slices(slices_of(data["valid"]) * (1 - differs), data["valid"].affine)
        return {"valid": valid, "facts": {"differing_share": round(share, 4)}}


class UseCTAsLabeld(CaseTransform):
    """Makes the scan its own `label`, for a case that is only a planning CT."""

    def _changes(self, data: Mapping, key: str) -> Data:
        checks = check_ct_values(to_image(data[key]), to_image(data["fov_mask"]))
        return {"label": data[key], "covered": data["fov_mask"], "valid": data["fov_mask"], "checks": checks}


class ReplaceImplantsd(CaseTransform):
    """Gives swabs and intra-uterine devices in the registered CT the values of `image`."""

    def _changes(self, data: Mapping, key: str) -> Data:
        found = find_implants(*(to_image(data[each]) for each in (key, "image", "body")))
        implants = slices_of(to_meta_tensor(found)).bool()
        volume_cc = round(int(implants.count_nonzero()) * float(np.prod(found.GetSpacing())) / 1000, 3)
        ct = from_slices(torch.where(implants, slices_of(data["image"]), slices_of(data[key])), data[key].affine)
        checks = [REPLACED_IMPLANTS(volume_cc, value=volume_cc)] if volume_cc else []
        return {key: ct, "checks": checks, "facts": {"replaced_implants_cc": volume_cc}}
