"""A thin front to a bundle's `training`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from cbct2ct.errors import InputError
from cbct2ct.io.bundle import TRAINING_RECORD, find_bundle
from cbct2ct.io.ranks import rank_and_world_size
from cbct2ct.io.records import read_json
from cbct2ct.workflows.configs import bundle_workflow

PRESETS = ("paper", "compact")


def preset_overlays(preset: str) -> list[str]:
    if preset not in PRESETS:
        raise InputError(f"There is no preset {preset!r}. Choose {' or '.join(PRESETS)}.")
    return [] if preset == "paper" else [preset]


def train(
    bundle: str | Path,
    *,
    data: Path | str,
    out: Path | str,
    preset: str = "paper",
    minutes: float | None = None,
    overlays: Sequence[str | Path] = (),
    overrides: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Train on prepared `data` into `out`, or resume the run there. Returns what `training.json` holds."""
    ddp = ["ddp"] if rank_and_world_size()[1] > 1 else []
    with bundle_workflow(
        find_bundle(bundle),
        "train",
        run_id="training",
        overlays=[*preset_overlays(preset), *overlays, *ddp],
        overrides=overrides,
        dataset_dir=data,
        output_dir=out,
        minutes=minutes,
    ) as workflow:
        workflow.run()
        workflow.finalize()
    return read_json(Path(out) / TRAINING_RECORD)
