"""Configs of format 1, which 0.1.0 and 0.2.0 wrote, as configs of today. Nothing else knows the earlier names."""

import json
from typing import Any

_RENAMED = {
    "transforms.Keepd": "transforms.AliasItemsd",
    "transforms.CTAloned": "transforms.UseCTAsLabeld",
    "transforms.GuideAsLabeld": "transforms.AddPlanningCTd",
    "transforms.StackGuided": "transforms.StackCBCTAndCTd",
    "training.Converter": "conversion.converter.Converter",
    "training.conversion_items": "cases.find.conversion_cases",
    "training.pair_items": "cases.find.pair_cases",
    "training.ct_items": "cases.find.ct_cases",
    "training.explain_errors": "cli.process.run_as_command",
    "workflows.results.ResultWriter": "conversion.writer.ResultWriter",
    "workflows.prepare.prepare_cohort": "training.prepare_cohort",
}
_KEYS = {
    "image": "FieldOfViewd AirOffsetd BodyMaskd SurroundBodyd UseCTAsLabeld "
    "PlacePlanningCTd AddPlanningCTd StackCBCTAndCTd",
    "label": "RegisterCTd ReplaceImplantsd MaskDifferencesd",
    "pred": "ApplyCorrectiond PlacePredictiond ExtendWithCTd CheckResultd CarryContoursd",
    "cbct_frame_pred": "EstimateDosed",
}
_OF_CASE, _MASK = {"keys": "case", "allow_missing_keys": True}, {"mask_method": "@mask_method"}
# The arguments that stand in for what each target once took for granted, or looked up on the call stack.
_ARGUMENTS: dict[str, dict[str, Any]] = {name: {"keys": key} for key, names in _KEYS.items() for name in names.split()}
_ARGUMENTS |= {name: {"config": "@config"} for name in ("Cohort", "prepare_cohort")}
_ARGUMENTS |= {
    "LoadTreatmentd": _OF_CASE,
    "StartPlanningCTd": _OF_CASE | {"cache": "@planning_ct_cache"},
    "ChooseFramed": {"keys": ["pred", "source", "spread"], "allow_missing_keys": True},
    "Converter": {"planning_ct_cache": "@planning_ct_cache"},
    "ResultWriter": _MASK | {name: f"@{name}" for name in ("pixel_mm", "window_hu", "context_slices")},
    "RunKeeper": {"config": "@config", "bundle_root": "@bundle_root"},
    "conversion_cases": _MASK | {"isocentre": "@isocentre", "reg": "@reg"},
    "pair_cases": _MASK,
    "ct_cases": _MASK,
}
_ON_NETWORK_GRID = ("Windowd", "ResampleSlicesd", "CropAroundBodyd", "ToAttenuationd")


def migrated(config: dict[str, Any]) -> dict[str, Any]:
    """A config, an overlay or a datalist's settings in today's format. One that is so already comes back equal."""
    text, added = json.dumps(config, default=str), dict[str, Any]()
    config = _migrated(config, added, has_old_keys=any(f'"cbct2ct.{name}"' in text for name in _RENAMED))
    if "training.Converter" in text:
        added["planning_ct_cache"] = {"_target_": "cbct2ct.planning_ct.cache.PlanningCTCache"}
    if "workflows.prepare" in text and "seeded" not in config:  # The seed was set on initialising, and never restored.
        added["config"] = {"_target_": "cbct2ct.training.running_config"}
        added["seeded"] = {"_target_": "cbct2ct.training.Seeded", "seed": "@seed"}
        added["run"] = ["@seeded", *config.get("run", ()), "$@seeded.restore()"]
    return config | added | ({"reg": config.get("reg")} if "rtdose" in config and "evaluator" in config else {})


def _migrated(item: Any, added: dict[str, Any], *, has_old_keys: bool) -> Any:
    if isinstance(item, list):
        return [_migrated(each, added, has_old_keys=has_old_keys) for each in item]
    if not isinstance(item, dict):
        return item
    item = {name: _migrated(value, added, has_old_keys=has_old_keys) for name, value in item.items()}
    if not (target := str(item.get("_target_"))).startswith("cbct2ct."):
        return item
    target = target.removeprefix("cbct2ct.")
    item["_target_"] = f"cbct2ct.{_RENAMED.get(target, target)}"
    name = item["_target_"].rpartition(".")[2]
    renamed = {"AirOffsetd": {"key": "keys", "field_key": "fov_key"}}.get(name, {})
    item = {renamed.get(argument, argument): value for argument, value in item.items()}
    item |= {argument: value for argument, value in _ARGUMENTS.get(name, {}).items() if argument not in item}
    if has_old_keys and isinstance(keys := item.get("keys"), list):
        item["keys"] = ["fov_mask" if key == "field" else key for key in keys]
        if name in _ON_NETWORK_GRID and item.get("allow_missing_keys") and "planning_ct" not in keys:
            item["keys"] += ["planning_ct"] * ("label" in keys)  # It had been the label.
    if name == "ChooseFramed" and isinstance(keys := item["keys"], list) and "source" in keys and "doubt" not in keys:
        item["keys"] = [*keys, "doubt"]
    if name == "start_process":
        item.pop("seed", None)
    if name.endswith("_cases") and target in _RENAMED:
        added["cases"] = item
        return {"_target_": "cbct2ct.transforms.case_items", "cases": "@cases", "labelled": name == "pair_cases"}
    return item
