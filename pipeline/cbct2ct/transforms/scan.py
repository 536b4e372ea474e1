"""Loading one scan, and finding its field of view, air level and body."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk
from monai.transforms import MapTransform, Transform

from cbct2ct.errors import InputError
from cbct2ct.io.images import Scan, read_image
from cbct2ct.masks.air_level import air_offset_hu
from cbct2ct.masks.body import body_mask
from cbct2ct.masks.field_of_view import field_of_view
from cbct2ct.metrics.grids import on_grid_of
from cbct2ct.transforms.bridge import to_image, to_meta_tensor

Data = dict[Any, Any]

# A file that is merely called `mask` may hold a target or an organ.
_LEAST_SHARE_OF_FOUND_MASK, _SHARE_WORTH_A_NOTE = 0.7, 0.97


def with_findings(data: Mapping, *, note: str | None = None, **facts: Any) -> Data:
    """A copy of `data` with more `facts` for the record, and perhaps a note for the user."""
    notes = [*data.get("notes", ()), *filter(None, [note])]
    return {**data, "facts": {**data.get("facts", {}), **facts}, "notes": notes}


class LoadScand(MapTransform):
    """Reads and validates files or DICOM series. Each key's grid is kept as `<key>_grid`."""

    def __call__(self, data: Mapping) -> Data:
        data = dict(data)
        for key in self.key_iterator(data):
            image = read_image(data[key] if isinstance(data[key], Scan) else Path(data[key]))
            data[key] = to_meta_tensor(image)
            data[f"{key}_grid"] = image.GetSize(), image.GetOrigin(), image.GetSpacing(), image.GetDirection()
        return data


class Keepd(MapTransform):
    """Keeps items under a prefix. Unlike `CopyItemsd` it copies no voxels, as no transform here works in place."""

    def __init__(self, keys: Sequence[str], *, prefix: str, allow_missing_keys: bool = False) -> None:
        super().__init__(keys, allow_missing_keys)
        self.prefix = prefix

    def __call__(self, data: Mapping) -> Data:
        return {**data, **{f"{self.prefix}{key}": data[key] for key in self.key_iterator(data)}}


class FieldOfViewd(Transform):
    """Adds `field`: where `image` holds measurements."""

    def __call__(self, data: Mapping) -> Data:
        return {**data, "field": to_meta_tensor(field_of_view(to_image(data["image"])))}


class AirOffsetd(Transform):
    """Shifts `key` so that air is near -1000 HU, if its scale is plainly offset inside `field_key`."""

    def __init__(self, *, key: str = "image", field_key: str = "field") -> None:
        self.key, self.field_key = key, field_key

    def __call__(self, data: Mapping) -> Data:
        offset_hu = air_offset_hu(to_image(data[self.key]), to_image(data[self.field_key]))
        scan = "CT" if self.key == "label" else "CBCT"
        note = f"The {scan}'s values were shifted by {offset_hu:+.0f} to put air at -1000 HU." if offset_hu else None
        data = with_findings(data, note=note, **{f"{scan.lower()}_offset_hu": offset_hu})
        return data | {self.key: data[self.key] + offset_hu} if offset_hu else data


class BodyMaskd(Transform):
    """Adds `body`: the case's own `mask` if it has one, or else the outline of `image` without the couch."""

    def __init__(self, *, opening_mm: float, closing_mm: float) -> None:
        if min(opening_mm, closing_mm) < 0:
            raise InputError("mask_opening_mm and mask_closing_mm must be 0 or more.")
        self.opening_mm, self.closing_mm = opening_mm, closing_mm

    def __call__(self, data: Mapping) -> Data:
        image, field = to_image(data["image"]), to_image(data["field"])
        body = body_mask(image, field, opening_mm=self.opening_mm, closing_mm=self.closing_mm)
        if "mask" not in data:
            return with_findings(data, body_mask="threshold") | {"body": to_meta_tensor(body)}
        given = on_grid_of(image, to_image(data["mask"]), names=("CBCT", "mask"))
        given.CopyInformation(image)
        given = (given > 0) & field
        found, kept = sitk.GetArrayViewFromImage(body), sitk.GetArrayViewFromImage(given)
        if not kept.any():
            raise InputError("The mask is empty inside the CBCT's field. Correct it, or leave it out.")
        share = np.count_nonzero(found & kept) / np.count_nonzero(found)
        shortfall = f"The mask holds only {share:.0%} of the body, and the rest becomes air."
        if share < _LEAST_SHARE_OF_FOUND_MASK and "case" in data and data["case"].mask_by_name:
            raise InputError(
                f"{shortfall} If {data['case'].mask} is not a body mask, rename it. If it is, list it in a manifest."
            )
        data = with_findings(data, note=shortfall if share < _SHARE_WORTH_A_NOTE else None, body_mask="file")
        return data | {"body": to_meta_tensor(given)}
