"""Turning a planning CT into a training target for its CBCT."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import SimpleITK as sitk
import torch
from monai.transforms import Transform

from cbct2ct.errors import InputError
from cbct2ct.io.case import Case
from cbct2ct.io.transforms import read_transform
from cbct2ct.masks.implants import find_implants
from cbct2ct.registration.alignment import Alignment, align
from cbct2ct.registration.differences import differing_anatomy
from cbct2ct.registration.moving import MovingCT
from cbct2ct.registration.resampling import resample_ct
from cbct2ct.transforms.bridge import from_slices, slices_of, to_image, to_meta_tensor
from cbct2ct.transforms.scan import Data, with_findings
from cbct2ct.verdicts import worst


def align_case(
    case: Case | None, cbct: sitk.Image, ct: sitk.Image | MovingCT, field: sitk.Image, *, deformable: bool, device: Any
) -> Alignment:
    """From the case's REG or shared frame if there is one. Its own transform, or `aligned`, is only checked."""
    start = given = None
    if case and case.transform:
        given = read_transform(case.transform)
    elif case and case.aligned:
        given = sitk.Transform(3, sitk.sitkIdentity)
    elif case and case.cbct_to_ct:
        start = np.array(case.cbct_to_ct)
    alignment = align(cbct, ct, deformable=deformable, field=field, start=start, given=given, device=device)
    if not (case and case.accept):
        return alignment
    accepted = [
        replace(check, verdict="warn", message=f"{check.message} The manifest accepts the pair.")
        if check.verdict == "fail"
        else check
        for check in alignment.checks
    ]
    return replace(alignment, checks=accepted)


class RegisterCTd(Transform):
    """Puts `label` on the grid of `image`, and checks the fit. Adds `covered` and `valid`: where both have data."""

    def __init__(self, *, deformable: bool = False, device: torch.device | str = "cpu") -> None:
        self.deformable, self.device = deformable, device

    def __call__(self, data: Mapping) -> Data:
        cbct, ct, field = (to_image(data[key]) for key in ("image", "label", "field"))
        if _is_made_from_its_ct(data):
            cbct_to_ct, data = (
                sitk.Transform(3, sitk.sitkIdentity),
                with_findings(data, registration={"start": "simulated"}),
            )
        else:
            alignment = align_case(data.get("case"), cbct, ct, field, deformable=self.deformable, device=self.device)
            cbct_to_ct = alignment.cbct_to_ct
            data = with_findings(data, checks=alignment.checks, registration=alignment.facts)
        ct_on_cbct, coverage = resample_ct(ct, cbct, cbct_to_ct)
        covered = to_meta_tensor(coverage & field)
        if not covered.any():
            raise InputError(
                "The CT covers none of the CBCT. Check the pair, and its `aligned` or `transform` in the manifest."
            )
        return {**data, "label": to_meta_tensor(ct_on_cbct), "covered": covered, "valid": covered}


def _is_made_from_its_ct(data: Mapping) -> bool:
    return "case" in data and data["case"].aligned and data["case"].simulated


class MaskDifferencesd(Transform):
    """Takes out of `valid` the gas, skin, bone and contrast agent that only one of the scans has."""

    def __call__(self, data: Mapping) -> Data:
        if _is_made_from_its_ct(data) or worst(data.get("checks", ())) == "fail":
            return dict(data)
        cbct, ct, field, body, covered = (to_image(data[key]) for key in ("image", "label", "field", "body", "covered"))
        differs = slices_of(to_meta_tensor(differing_anatomy(cbct, ct, field=field, where=covered & body)))
        share = float((differs & slices_of(data["body"])).count_nonzero() / slices_of(data["body"]).count_nonzero())
        valid = from_slices(slices_of(data["valid"]) * (1 - differs), data["valid"].affine)
        return with_findings(data, differing_share=round(share, 4)) | {"valid": valid}


class CTAloned(Transform):
    """For a case that is only a planning CT, loaded as `image`: it is also the `label`."""

    def __call__(self, data: Mapping) -> Data:
        return {**data, "label": data["image"], "covered": data["field"], "valid": data["field"]}


class ReplaceImplantsd(Transform):
    """Gives swabs and intra-uterine devices in the registered `label` the values of `image`."""

    def __call__(self, data: Mapping) -> Data:
        found = find_implants(*(to_image(data[key]) for key in ("label", "image", "body")))
        implants = slices_of(to_meta_tensor(found)).bool()
        volume_cc = int(implants.count_nonzero()) * float(np.prod(found.GetSpacing())) / 1000
        note = f"{volume_cc:.1f} cc of swab or device in the CT took the CBCT's values." if volume_cc else None
        label = torch.where(implants, slices_of(data["image"]), slices_of(data["label"]))
        data = with_findings(data, note=note, replaced_implants_cc=round(volume_cc, 3))
        return data | {"label": from_slices(label, data["label"].affine)}
