"""Stored configs, of any release or export, as configs of today. Nothing else knows the earlier names."""

import json
import re
from collections.abc import Callable
from typing import Any

# An export carries a copy of this package, under the second name.
INSTALLED, EXPORTED = "cbct2ct", "scripts.cbct2ct"
IS_EXPORTED_COPY = __name__.startswith(EXPORTED)
SCRIPTS_PATH = "scripts_path"  # The id by which an export's config finds that copy.
_PACKAGE = re.compile(r"(?<![\w./'\"])(?:scripts\.)?cbct2ct(?=\.\w)")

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
_VALIDATION = {"key_val_metric": "@validate::key_metric", "val_handlers": "@validate::handlers"}
_CONTEXT, _SLAB = {"context_slices": "@context_slices"}, {"patch_slices": "@patch_slices"}
_ARGUMENTS["EstimateDosed"] |= {"goals": "@goals"}
_ARGUMENTS["BodyMaskd"] |= {"device": "@device"}
_ARGUMENTS["Converter"] |= _CONTEXT | {"find_cases": "@find_cases", "val_handlers": "@handlers"}
_ARGUMENTS |= {
    "ApplyCorrectiond": {"keys": "pred", "denoise": "@denoise"},
    "SliceStackInferer": _SLAB,
    "SliceDataset": _SLAB | {"spatial_dims": "@network_dims"},
    "StagedTrainer": {"extra_losses": "@extra_losses", "key_train_metric": "@train::key_metric"},
    "VolumeValidator": _VALIDATION | _CONTEXT,
    "DayValidator": _VALIDATION,
}
_ON_NETWORK_GRID = ("Windowd", "ResampleSlicesd", "CropAroundBodyd", "ToAttenuationd")

_OWN = EXPORTED if IS_EXPORTED_COPY else INSTALLED
STOCK_INFERER = {"_target_": f"{_OWN}.networks.SliceStackInferer", "batch_size": "@inference_batch_size"}
STOCK_INFERER |= _CONTEXT | _SLAB | {"skip_air": "@skip_air"}


def migrated(config: dict[str, Any]) -> dict[str, Any]:
    """A config, an overlay or a datalist's settings in today's format. One that is so already comes back equal.

    It then names the classes of this package, be that the installed one or an export's copy.
    """
    if SCRIPTS_PATH in config and not IS_EXPORTED_COPY:
        config = _without_scripts_path(config)
    return naming(_OWN, _with_open_parts(_with_todays_names(naming(INSTALLED, config))))


def naming(package: str, config: Any) -> Any:
    """A config whose targets and expressions take our classes from `package`."""
    return _each_text(
        config, lambda key, text: _PACKAGE.sub(package, text) if key == "_target_" or text.startswith("$") else text
    )


def _each_text(item: Any, change: Callable[[Any, str], str], key: Any = None) -> Any:
    if isinstance(item, dict):
        return {name: _each_text(value, change, name) for name, value in item.items()}
    if isinstance(item, list):
        return [_each_text(each, change) for each in item]
    return change(key, item) if isinstance(item, str) else item


def _without_scripts_path(config: dict[str, Any]) -> dict[str, Any]:
    def without(item: Any) -> Any:
        if isinstance(item, dict):
            return {name: without(value) for name, value in item.items() if value != f"@{SCRIPTS_PATH}"}
        return [without(each) for each in item if each != f"@{SCRIPTS_PATH}"] if isinstance(item, list) else item

    kept = {name: without(value) for name, value in config.items() if not name.startswith(SCRIPTS_PATH)}
    return kept | {"bundle_root": {"_target_": "cbct2ct.training.bundle_root"}}


def _with_open_parts(config: dict[str, Any]) -> dict[str, Any]:
    """Add the ids under which a user sets inferers, losses, metrics and handlers."""
    # The schedule now scales the optimiser's own rate, so that must be the peak.
    config = _each_text(config, lambda key, text: "@learning_rate" if text == "$@schedule.learning_rate" else text)
    if not {"network_def", "grid_transforms", "run"} <= config.keys():  # An overlay.
        return config
    added: dict[str, Any] = {"patch_slices": 16, "denoise": False}
    if "evaluator" in config:
        finder = config["cases"] | {"_mode_": "callable"} if isinstance(config.get("cases"), dict) else None
        added |= {"handlers": [], "goals": None, "find_cases": finder}
    if "validate" in config:
        added |= {"extra_losses": [], "inferer": (stock := naming(INSTALLED, STOCK_INFERER))}
        added["network_dims"] = {"_target_": "cbct2ct.networks.spatial_dims", "network": "@network_def"}
        config["train"] = config["train"] | {"key_metric": config["train"].get("key_metric")}
        config["validate"] = {"handlers": [], "key_metric": None} | config["validate"]
        if config["validate"]["inferer"] == stock:
            config["validate"]["inferer"] = "@inferer"
        travelling = [*config["travels_with_weights"], "patch_slices", "denoise"]
        config["travels_with_weights"] = list(dict.fromkeys(travelling))
    return config | {name: value for name, value in added.items() if name not in config}


def _with_todays_names(config: dict[str, Any]) -> dict[str, Any]:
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
