"""Turning a planning CT into a training target for its CBCT."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import SimpleITK as sitk
import torch
from monai.transforms import Transform

from cbct2ct.errors import InputError
from cbct2ct.masks.implants import find_implants
from cbct2ct.registration.rigid import register_rigid, resample_ct
from cbct2ct.transforms.bridge import from_slices, slices_of, to_image, to_meta_tensor
from cbct2ct.transforms.scan import Data, with_findings


class RegisterCTd(Transform):
    """Puts `label` on the grid of `image` by a rigid fit, and adds `valid`: where both scans have data.

    The fit starts from the case's REG or shared frame if there is one. A case marked `aligned` is only resampled.
    """

    def __call__(self, data: Mapping) -> Data:
        cbct, ct, field = (to_image(data[key]) for key in ("image", "label", "field"))
        case = data.get("case")
        facts: dict[str, Any]
        if case and case.aligned:
            cbct_to_ct, facts = sitk.Transform(3, sitk.sitkIdentity), {"start": "aligned", "similarity": None}
        else:
            start = np.array(case.cbct_to_ct) if case and case.cbct_to_ct else None
            fit = register_rigid(cbct, ct, field=field, start=start)
            if not fit.trusted:
                raise InputError(
                    f"The CT does not fit the CBCT (similarity {fit.similarity:.2f}, overlap {fit.overlap:.0%}), "
                    "so the "
                    "pair is left out. Check that both show the same patient and site."
                )
            cbct_to_ct, facts = fit.cbct_to_ct, {"start": fit.origin, "similarity": round(fit.similarity, 4)}
        ct_on_cbct, coverage = resample_ct(ct, cbct, cbct_to_ct)
        valid = to_meta_tensor(coverage & field)
        body = slices_of(data["body"])
        covered = float((slices_of(valid) & body).count_nonzero() / body.count_nonzero())
        if not covered:
            raise InputError("The CT covers none of the CBCT's body. If it is not registered yet, remove `aligned`.")
        note = f"The CT covers only {covered:.0%} of the CBCT's body." if covered < 0.9 else None
        data = with_findings(data, note=note, registration=facts | {"covered": round(covered, 4)})
        return data | {"label": to_meta_tensor(ct_on_cbct), "valid": valid}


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
