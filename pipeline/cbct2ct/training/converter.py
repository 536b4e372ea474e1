"""The inference engine: a batch of cases through the chain, the network and the writer."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

import torch
from monai.data import Dataset
from monai.engines import Evaluator
from monai.inferers import Inferer
from torch import nn

from cbct2ct.devices import choose_device
from cbct2ct.errors import InputError
from cbct2ct.io.batch import Batch, Job
from cbct2ct.io.bundle import LOCAL_IDS
from cbct2ct.io.outcomes import Outcome, raise_failures
from cbct2ct.planning import forget_planning_ct
from cbct2ct.training.distributed import gather_shards, is_first_rank
from cbct2ct.training.running_bundle import running_config


class Writer(Protocol):
    settings: Mapping[str, Any]
    """All that changes the results and is not in the config, such as the weights' hashes."""

    def __call__(self, data: Mapping[str, Any], folder: Path) -> Mapping[str, Any]: ...


def finish_batch(batch: Batch) -> list[Outcome]:
    """The outcomes of all ranks, which the first one writes to the summary."""
    outcomes = gather_shards(batch.outcomes)
    if is_first_rank():
        batch.write_summary(outcomes)
    return outcomes


class Converter(Evaluator):
    """One case an iteration, in float32. A case that fails is noted in `outcomes`, and the others go on.

    Weights and output are not touched before `run`, since MONAI builds an evaluator just to check a bundle.
    """

    def __init__(
        self,
        *,
        dataset: Dataset,
        load_network: Callable[[], nn.Module],
        inferer: Inferer,
        postprocessing: Callable[[dict[str, Any]], dict[str, Any]],
        open_writer: Callable[..., Writer],
        output_dir: Path | str,
        overwrite: bool,
        device: torch.device | str,
    ) -> None:
        super().__init__(device=choose_device(str(device)), val_data_loader=[], decollate=False)
        self.logger.disabled = True
        self.dataset, self.inferer, self.postprocessing = dataset, inferer, postprocessing
        self.load_network, self.open_writer = load_network, open_writer
        self.out, self.overwrite, self.config = Path(str(output_dir)), overwrite, running_config()
        self.outcomes: list[Outcome] = []

    def run(self, global_epoch: int = 1) -> None:  # type: ignore[override]
        self.writer, self.network = self.open_writer(config=self.config), self.load_network().to(self.state.device)
        cases = [item.get("case") for item in self.dataset.data]
        if not cases or not all(cases):
            raise InputError(
                "Give the scans with `--dataset_dir PATH`, not as `dataset::data`. A manifest can list any."
            )
        ignored = {*LOCAL_IDS, "site", "other_runs"}  # The writer's settings hold what these name.
        settings = [{name: value for name, value in self.config.items() if name not in ignored}, self.writer.settings]
        uses_ct = any("planning_ct" in item for item in self.dataset.data)
        self.batch = Batch(
            cases,
            self.out,
            record_name="result.json",
            settings=settings,
            uses_ct=uses_ct,
            uses_external=str(self.config["mask_method"]).lower() == "external",
            overwrite=self.overwrite,
        )
        self.data_loader, self.state.epoch_length = (
            self.batch.jobs(self.dataset.__getitem__),
            len(self.batch.own_indices),
        )
        try:
            if self.batch.own_indices:
                super().run(global_epoch)
        finally:
            forget_planning_ct()
        self.outcomes = finish_batch(self.batch)

    def raise_failures(self) -> None:
        raise_failures(self.outcomes)

    def _iteration(self, engine: Any, batchdata: Job) -> dict:  # type: ignore[override]
        self.batch.finish(batchdata, self._convert)
        return {}

    def _convert(self, data: dict[str, Any], folder: Path) -> Mapping[str, Any]:
        # cuDNN would otherwise round to TF32, and a GPU's result would differ from a CPU's by several HU.
        with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            pred = self.inferer(data["image"].as_tensor()[None].to(self.state.device), self.network)[0].cpu()
        return self.writer(self.postprocessing(data | {"pred": pred}), folder)
