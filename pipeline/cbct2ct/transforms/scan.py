"""Loading one scan, and finding its field of view, air level and body."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from monai.config import KeysCollection

from cbct2ct.checks.images import AIR_OFFSET, RESCALED
from cbct2ct.core.grids import AnyImage, Grid
from cbct2ct.errors import InputError
from cbct2ct.io.images import Scan, read_image, scan_checks
from cbct2ct.masks.air_level import air_offset_hu, rescaled_to_hu
from cbct2ct.masks.field_of_view import field_of_view, with_clean_air
from cbct2ct.masks.surroundings import with_surroundings
from cbct2ct.metrics.traits import scan_traits
from cbct2ct.outlines import find_body, resolve_method
from cbct2ct.transforms.keys import CaseTransform, Data, to_image, to_meta_tensor, view_of


class LoadScand(CaseTransform):
    """Reads and validates files or DICOM series. Each key's grid is kept as `<key>_grid`."""

    def _changes(self, data: Mapping, key: str) -> Data:
        image = read_image(data[key])
        checks = [] if "case" in data else scan_checks(data[key])  # A case came with them.
        return {key: to_meta_tensor(image), f"{key}_grid": Grid.of(image), "checks": checks}


class AliasItemsd(CaseTransform):
    """Gives items a second name, with a `prefix`. Unlike `CopyItemsd` it copies no voxels."""

    def __init__(self, keys: KeysCollection, *, prefix: str, allow_missing_keys: bool = False) -> None:
        super().__init__(keys, allow_missing_keys)
        self.prefix = prefix

    def _changes(self, data: Mapping, key: str) -> Data:
        return {f"{self.prefix}{key}": data[key]}


class FieldOfViewd(CaseTransform):
    """Adds `fov_mask`: where the scan holds measurements. A scan on another scale is first put roughly in HU."""

    def _changes(self, data: Mapping, key: str) -> Data:
        image: AnyImage = view_of(data[key])
        found: Data = {}
        if rescaled := rescaled_to_hu(image, fov_mask := field_of_view(image)):
            image, factor = rescaled
            fov_mask, found = field_of_view(image), {key: to_meta_tensor(image), "checks": [RESCALED(factor)]}
        return found | {"fov_mask": to_meta_tensor(with_clean_air(image, fov_mask))}


class AirOffsetd(CaseTransform):
    """Shifts a scan so that air is near -1000 HU, if its scale is plainly offset inside the mask `fov_key`."""

    def __init__(self, keys: KeysCollection, *, fov_key: str = "fov_mask", allow_missing_keys: bool = False) -> None:
        super().__init__(keys, allow_missing_keys)
        self.fov_key = fov_key

    def _changes(self, data: Mapping, key: str) -> Data:
        offset_hu = air_offset_hu(view_of(data[key]), view_of(data[self.fov_key]))
        scan = "CT" if key == "label" else "CBCT"
        found = {"facts": {f"{scan.lower()}_offset_hu": offset_hu}}
        if not offset_hu:
            return found
        return found | {key: data[key] + offset_hu, "checks": [AIR_OFFSET(scan, offset_hu, value=offset_hu)]}


class BodyMaskd(CaseTransform):
    """Adds `body`: the case's own `mask` if it has one, or else the scan's outline by `method`."""

    def __init__(
        self,
        keys: KeysCollection,
        *,
        method: str,
        opening_mm: float,
        closing_mm: float,
        device: torch.device | str = "cpu",
        allow_missing_keys: bool = False,
    ) -> None:
        super().__init__(keys, allow_missing_keys)
        if min(opening_mm, closing_mm) < 0:
            raise InputError("mask_opening_mm and mask_closing_mm must be 0 or more.")
        self.method, self.opening_mm, self.closing_mm = resolve_method(method), opening_mm, closing_mm
        self.device = torch.device(device)

    def _changes(self, data: Mapping, key: str) -> Data:
        image, case, own_mask = to_image(data[key]), data.get("case"), data.get("mask")
        options: dict[str, Any] = {"method": self.method, "opening_mm": self.opening_mm, "closing_mm": self.closing_mm}
        options["device"] = str(self.device)
        options |= {"mask_by_name": case.mask_by_name, "external": case.external} if case else {}
        own_mask = own_mask if own_mask is None or isinstance(own_mask, Scan) else Scan(Path(own_mask))
        outline = find_body(image, to_image(data["fov_mask"]), scan=case and case.cbct, own_mask=own_mask, **options)
        facts = {"body_mask": outline.source, "traits": scan_traits(image, outline.mask)}
        return {"body": to_meta_tensor(outline.mask), "checks": outline.checks, "facts": facts}


class SurroundBodyd(CaseTransform):
    """Widens `body` to hold the scan's blurred skin and an immobilisation shell. The bare body becomes `outline`."""

    def _changes(self, data: Mapping, key: str) -> Data:
        wider = with_surroundings(view_of(data[key]), view_of(data["body"])) & to_image(data["fov_mask"])
        return {"outline": data["body"], "body": to_meta_tensor(wider)}
