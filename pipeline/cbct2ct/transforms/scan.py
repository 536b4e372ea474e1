"""Loading one scan, and finding its field of view, air level and body."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from monai.transforms import MapTransform, Transform

from cbct2ct.checks.traits import scan_traits
from cbct2ct.errors import InputError
from cbct2ct.images import Grid
from cbct2ct.io.images import Scan, read_image
from cbct2ct.masks.air_level import air_offset_hu
from cbct2ct.masks.clean_air import with_clean_air
from cbct2ct.masks.field_of_view import field_of_view
from cbct2ct.outlines import find_body, resolve_method
from cbct2ct.transforms.bridge import to_image, to_meta_tensor
from cbct2ct.verdicts import Check

Data = dict[Any, Any]


def with_findings(data: Mapping, *, note: str | None = None, checks: Sequence[Check] = (), **facts: Any) -> Data:
    """A copy of `data` with more `facts` and `checks` for the record, and perhaps a note for the user."""
    notes = [*data.get("notes", ()), *filter(None, [note])]
    found = {"facts": {**data.get("facts", {}), **facts}, "checks": [*data.get("checks", ()), *checks]}
    return {**data, **found, "notes": notes}


class LoadScand(MapTransform):
    """Reads and validates files or DICOM series. Each key's grid is kept as `<key>_grid`."""

    def __call__(self, data: Mapping) -> Data:
        data = dict(data)
        for key in self.key_iterator(data):
            image = read_image(data[key] if isinstance(data[key], Scan) else Path(data[key]))
            data[key] = to_meta_tensor(image)
            data[f"{key}_grid"] = Grid.of(image)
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
        image = to_image(data["image"])
        return {**data, "field": to_meta_tensor(with_clean_air(image, field_of_view(image)))}


class AirOffsetd(Transform):
    """Shifts `key` so that air is near -1000 HU, if its scale is plainly offset inside `field_key`."""

    def __init__(self, *, key: str = "image", field_key: str = "field") -> None:
        self.key, self.field_key = key, field_key

    def __call__(self, data: Mapping) -> Data:
        offset_hu = air_offset_hu(to_image(data[self.key]), to_image(data[self.field_key]))
        scan = "CT" if self.key == "label" else "CBCT"
        note = f"The {scan}'s values were shifted by {offset_hu:+.0f} to put air at -1000 HU." if offset_hu else None
        fact: dict[str, Any] = {f"{scan.lower()}_offset_hu": offset_hu}
        data = with_findings(data, note=note, **fact)
        return data | {self.key: data[self.key] + offset_hu} if offset_hu else data


class BodyMaskd(Transform):
    """Adds `body`: the case's own `mask` if it has one, or else the outline of `image` by `method`."""

    def __init__(self, *, method: str, opening_mm: float, closing_mm: float) -> None:
        if min(opening_mm, closing_mm) < 0:
            raise InputError("mask_opening_mm and mask_closing_mm must be 0 or more.")
        self.method, self.opening_mm, self.closing_mm = resolve_method(method), opening_mm, closing_mm

    def __call__(self, data: Mapping) -> Data:
        image, case, own_mask = to_image(data["image"]), data.get("case"), data.get("mask")
        outline = find_body(
            image,
            to_image(data["field"]),
            method=self.method,
            scan=case.cbct if case else None,
            own_mask=own_mask if own_mask is None or isinstance(own_mask, Scan) else Scan(Path(own_mask)),
            mask_by_name=bool(case and case.mask_by_name),
            opening_mm=self.opening_mm,
            closing_mm=self.closing_mm,
        )
        data = with_findings(data, note=outline.note, body_mask=outline.source, traits=scan_traits(image, outline.mask))
        return data | {"body": to_meta_tensor(outline.mask)}
