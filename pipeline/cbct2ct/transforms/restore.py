"""From the network's output back to a synthetic CT on the input's own grid: its checks, and its frame."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import SimpleITK as sitk
import torch
from monai.config import KeysCollection
from torch.nn import functional

from cbct2ct.core.grids import AnyImage, Grid, ImageView, ras_affine
from cbct2ct.core.units import AIR_HU, FROM_CBCT, FROM_CT, HU_PER_ATTENUATION, TOO_LITTLE_DATA
from cbct2ct.errors import Cbct2ctError, InputError
from cbct2ct.metrics.anatomy import check_against_cbct, check_values
from cbct2ct.metrics.coverage import check_coverage, check_metal, check_no_data, depth_change
from cbct2ct.metrics.doubt import check_doubt, doubt_map
from cbct2ct.metrics.traits import check_familiar
from cbct2ct.planning_ct.placement import in_ct_frame
from cbct2ct.registration.differences import AnatomyComparison
from cbct2ct.transforms.keys import (
    CaseTransform,
    Data,
    from_slices,
    on_input_grid,
    slices_of,
    to_image,
    to_meta_tensor,
    view_of,
)

_HAZE_BELOW_HU, _MATTER_HU, _METAL_ABOVE_HU = -985.0, -900.0, 2000.0
# A step between neighbouring pixels that makes an edge, and the most that counts as noise.
_EDGE_HU, _MOST_NOISE_HU = 300.0, 100.0


class ApplyCorrectiond(CaseTransform):
    """Makes the network's output a synthetic CT: the full-size CBCT plus its correction, with air round the body.

    Only the correction (the output less `image`) is resampled, so the CBCT's sharpness and its values beyond the window
    survive. Adds `cbct`. A second channel becomes `expected_error`, and an ensemble's third `spread`. All are in HU.

    A network whose pixels are larger than the CBCT's never sees the finest noise. With `denoise`, detail that fine is
    kept only at the edges in the network's output.
    """

    def __init__(self, keys: KeysCollection, allow_missing_keys: bool = False, *, denoise: bool = False) -> None:
        super().__init__(keys, allow_missing_keys)
        self.denoise = denoise

    def _changes(self, data: Mapping, key: str) -> Data:
        pred, cbct = data[key], on_input_grid(data["full_image"], data)
        before_hu = cbct.voxels if isinstance(cbct, ImageView) else np.array(cbct)
        body = np.asarray(on_input_grid(data["full_body"], data)) > 0
        results = {key: self._corrected_hu(slices_of(pred), before_hu, data)}
        np.copyto(results[key], AIR_HU, where=~body)
        if not np.isfinite(results[key]).all():
            raise Cbct2ctError("The network gave values that are not numbers. Its training diverged: train it again.")
        if len(pred) > 1:  # It is only set against a limit, so the nearest pixel will do.
            error_hu = (slices_of(pred[1:]) * HU_PER_ATTENUATION).ceil_().clamp_(max=255).byte()
            results["expected_error"] = body * np.asarray(
                on_input_grid(from_slices(error_hu, data["image"].affine), data)
            )
        if len(pred) > 2:
            results["spread"] = _enlarged_hu(slices_of(pred[2:]), data) * body
        affine = ras_affine(Grid.of(cbct))
        return {name: from_slices(hu, affine) for name, hu in (results | {"cbct": before_hu}).items()}

    def _corrected_hu(self, pred: torch.Tensor, before_hu: np.ndarray, data: Mapping) -> np.ndarray:
        after_hu = _enlarged_hu(pred - slices_of(data["image"]), data)
        after_hu += before_hu
        if self.denoise:
            after_hu -= _fine_noise_hu(pred, before_hu, data)
        # The network may not invent values below air, but the scan's own stay.
        return np.maximum(after_hu, np.minimum(before_hu, AIR_HU), out=after_hu)


class PlacePredictiond(ApplyCorrectiond):
    """Does what `ApplyCorrectiond` does for a network that replaces the CBCT's voxels: its output itself is resampled.

    Metal keeps the CBCT's values above the window, and haze round the skin becomes air.
    """

    last_to_need = ("image", "planning_ct", "body", "fov_mask", "valid", "full_valid")

    def __init__(self, keys: KeysCollection, *, window_hu: Sequence[float], allow_missing_keys: bool = False) -> None:
        super().__init__(keys, allow_missing_keys)
        self.highest_hu = window_hu[1]

    def _corrected_hu(self, pred: torch.Tensor, before_hu: np.ndarray, data: Mapping) -> np.ndarray:
        after_hu = _enlarged_hu(pred, data)
        after_hu += AIR_HU
        after_hu[after_hu < _HAZE_BELOW_HU] = AIR_HU
        metal = (before_hu > self.highest_hu) & (after_hu > _METAL_ABOVE_HU)
        after_hu[metal] = before_hu[metal]
        return after_hu


class CheckResultd(CaseTransform):
    """Adds a synthetic CT's `checks` and `doubt`. `seen_ranges` holds the traits that the network knows."""

    last_to_need = ("pred_in_fov",)

    def __init__(self, keys: KeysCollection, *, seen_ranges: Mapping | None, allow_missing_keys: bool = False) -> None:
        super().__init__(keys, allow_missing_keys)
        self.seen_ranges = seen_ranges

    def _changes(self, data: Mapping, key: str) -> Data:
        tensors = data.get(f"{key}_in_fov", data[key]), data["cbct"], data.get("outline", data["full_body"])
        sct, cbct, body, fov_mask = (on_input_grid(each, data) for each in (*tensors, data["full_fov_mask"]))
        checks = [check_familiar(data["facts"]["traits"], self.seen_ranges)] if self.seen_ranges else []
        whole = (view_of(data[key]), view_of(data["source"])) if (planning := data.get("planning")) else None
        no_data = view_of(data["no_data"]) if "no_data" in data else None
        ranges_mm, cuts = check_no_data(no_data, fov_mask, has_ct=bool(planning))
        checks += [*check_coverage(body, fov_mask, whole=whole), *cuts, check_metal(sct)]
        both = AnatomyComparison.of(cbct, sct, fov_mask=fov_mask, where=fov_mask)
        ct = planning.placed.on_cbct() if planning else None
        checks += check_values(sct, ct, body)
        ct = None if ct is None else both.on_working_grid(ct)
        errors_hu = [on_input_grid(data[each], data) for each in ("expected_error", "spread") if each in data]
        with ThreadPoolExecutor(1) as beside:
            against_cbct = beside.submit(check_against_cbct, both, body)
            doubt = doubt_map(both, body, planned=ct, errors_hu=errors_hu)
        del both, ct
        doubt = _on_whole_grid(doubt, fov_mask, body, data, key)
        checks += [*against_cbct.result(), check_doubt(doubt[planning.placed.cbct_box] if planning else doubt, body)]
        found = {"doubt": from_slices(doubt, data[key].affine)}
        if not (planning and whole):
            return found | {"checks": checks, "facts": {"no_data_z_mm": ranges_mm}}
        position = series.position if (series := data["case"].cbct.series) else ""
        change, more = depth_change(whole[0], planning.ct, planning.rigid, fov_mask=fov_mask, position=position)
        return found | {"checks": checks + more, "facts": {"depth_change": change, "no_data_z_mm": ranges_mm}}


def _on_whole_grid(doubt: np.ndarray, fov_mask: AnyImage, body: AnyImage, data: Mapping, key: str) -> np.ndarray:
    """The `doubt` on the filled-in grid, with the gaps: the rim that gave way to the planning CT, and `no_data`."""
    if planning := data.get("planning"):
        box, source = planning.placed.cbct_box, slices_of(data["source"]).numpy()
        doubt, in_field, hu = np.zeros_like(source), doubt, slices_of(data[key]).numpy()[box]
        for z, (origin, in_fov, in_body) in enumerate(
            zip(source[box], *map(np.asarray, (fov_mask, body)), strict=True)
        ):
            is_gap = (origin == FROM_CT) & (in_fov > 0) & ((hu[z] > _MATTER_HU) | (in_body > 0))
            doubt[box][z] = np.where(is_gap, np.uint8(TOO_LITTLE_DATA), in_field[z] * (origin == FROM_CBCT))
    if "no_data" in data:
        doubt[slices_of(data["no_data"]).numpy() > 0] = TOO_LITTLE_DATA
    return doubt


def _fine_noise_hu(pred: torch.Tensor, before_hu: np.ndarray, data: Mapping) -> np.ndarray:
    """What the CBCT has beyond the network's input, where the network's output is flat."""
    tissue = pred * slices_of(data["body"])
    step_hu = (functional.max_pool2d(tissue, 3, 1, 1) + functional.max_pool2d(-tissue, 3, 1, 1)) * HU_PER_ATTENUATION
    flatness = from_slices((1 - step_hu / _EDGE_HU).clamp(min=0), data["image"].affine)
    detail_hu = before_hu - AIR_HU - _enlarged_hu(slices_of(data["image"]), data)
    detail_hu *= np.asarray(on_input_grid(flatness, data, sitk.sitkLinear))
    return detail_hu.clip(-_MOST_NOISE_HU, _MOST_NOISE_HU)


def _enlarged_hu(attenuation: torch.Tensor, data: Mapping) -> np.ndarray:
    values = _extended(attenuation, slices_of(data["body"])).mul_(HU_PER_ATTENUATION)
    enlarged = on_input_grid(from_slices(values, data["image"].affine), data, sitk.sitkLinear)
    return enlarged.voxels if isinstance(enlarged, ImageView) else np.array(enlarged)


def _extended(values: torch.Tensor, body: torch.Tensor) -> torch.Tensor:
    """Carry the values a pixel beyond the body, where the network was not trained but interpolation will look."""
    extended = torch.empty_like(values)
    for index, inside in enumerate(body.bool()):
        padded = functional.pad(torch.stack([torch.where(inside, values[index], 0), inside]), (1, 1, 1, 1))
        rows = padded[:, :-2] + padded[:, 1:-1] + padded[:, 2:]
        total, count = rows[..., :-2] + rows[..., 1:-1] + rows[..., 2:]
        torch.where(inside, values[index], total / count.clamp_(min=1), out=extended[index])
    return extended


class ChooseFramed(CaseTransform):
    """Leaves images in the frame of the `cbct`, or moves them into that of the `ct` by the fit of the bones.

    Either way, each is kept in the CBCT's frame as `cbct_frame_<key>`.
    """

    def __init__(self, keys: KeysCollection, *, frame: str, allow_missing_keys: bool = False) -> None:
        super().__init__(keys, allow_missing_keys)
        self.frame = str(frame).lower()
        if self.frame not in ("cbct", "ct"):
            raise InputError(f"The frame must be cbct or ct, not {frame}.")

    def _changes(self, data: Mapping, key: str) -> Data:
        kept = {f"cbct_frame_{key}": data[key]}
        if self.frame == "ct" and not ("case" in data and data["case"].ct):
            raise InputError("--frame ct needs a planning CT. Give it with --ct.")
        if self.frame == "cbct" or "planning" not in data:
            return kept
        interpolator = sitk.sitkNearestNeighbor if data[key].dtype == torch.uint8 else sitk.sitkLinear
        fill = AIR_HU if data[key].min() < 0 else 0  # Masks and spreads have nothing below 0.
        image = in_ct_frame(
            to_image(data[key] if data[key].dtype == torch.uint8 else data[key].float()),
            data["planning"].rigid,
            interpolator=interpolator,
            fill=fill,
        )
        return kept | {key: to_meta_tensor(image), "facts": {"frame": "ct"}}
