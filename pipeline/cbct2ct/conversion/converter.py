"""The inference engine: a batch of cases through the chain, the network and the writer."""

import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.data import Dataset, MetaTensor
from monai.engines import Evaluator
from monai.inferers import Inferer
from monai.transforms import Transform
from torch import nn

from cbct2ct.conversion.writer import ResultWriter, keep_refusal
from cbct2ct.core.devices import choose_device
from cbct2ct.core.findings import Check
from cbct2ct.core.process import job, silent_logger, timed
from cbct2ct.errors import InputError
from cbct2ct.networks.trained import Ensemble
from cbct2ct.planning_ct.cache import PlanningCTCache
from cbct2ct.store.batch import Batch, Job, under_earlier_names
from cbct2ct.store.results import ConversionResult, Outcome, raise_failures
from cbct2ct.training.distributed import finish_batch, holding
from cbct2ct.transforms.keys import Data

# What changes no result, or is the weights, which have a hash of their own.
_NOT_SETTINGS = (torch.Tensor, torch.device, np.random.RandomState, threading.local, PlanningCTCache)


class Converter(Evaluator):
    """Converts one case an iteration, in float32. A case that fails has an outcome that says so, and the others go on.

    Weights and output are not touched before `run`, since MONAI builds an evaluator just to check a bundle.
    """

    def __init__(
        self,
        *,
        dataset: Dataset,
        load_network: Callable[[], nn.Module],
        inferer: Inferer,
        postprocessing: Callable[[Data], Data],
        open_writer: Callable[[], ResultWriter],
        planning_ct_cache: PlanningCTCache,
        output_dir: Path | str,
        overwrite: bool,
        device: torch.device | str,
    ) -> None:
        super().__init__(device=choose_device(str(device)), val_data_loader=[], decollate=False)
        self.logger = silent_logger()
        self.dataset, self.inferer, self.postprocessing = dataset, inferer, postprocessing
        self.load_network, self.open_writer, self.planning_ct_cache = load_network, open_writer, planning_ct_cache
        self.out, self.overwrite = Path(str(output_dir)), overwrite
        self.outcomes: list[Outcome] = []

    @job("Converting the cases")
    def run(self, global_epoch: int = 1) -> None:  # type: ignore[override]
        """Convert this rank's cases into the output folder, and gather all ranks' `outcomes`."""
        self._open()
        cases = [item.get("case") for item in self.dataset.data]
        if not cases or not all(cases):
            raise InputError("Give the scans with `--dataset_dir PATH`, or in a manifest, not as `dataset::data`.")
        cases = under_earlier_names(cases, self.out)
        self.dataset.data = [item | {"case": case} for item, case in zip(self.dataset.data, cases, strict=True)]
        parts = self.dataset.transform, self.network, self.inferer, self.postprocessing, self.writer.settings
        self.batch = Batch(cases, self.out, ConversionResult, settings=_described(parts), overwrite=self.overwrite)
        self.data_loader = self.batch.jobs(self.dataset.__getitem__)
        self.state.epoch_length = len(self.batch.own_indices)
        with holding(self.batch.out):
            try:
                if self.batch.own_indices:
                    super().run(global_epoch)
            finally:
                self.planning_ct_cache.clear()
            self.outcomes = finish_batch(self.batch)

    def convert_in_memory(self) -> tuple[Data, list[Check]]:
        """The first case at the end of the chain, and all its checks. Nothing is written."""
        self._open()
        data = self._synthesised(self.dataset[0])
        return data, self.writer.checks_of(data)

    def raise_failures(self) -> None:
        """Raise an error if any case's verdict is `fail`."""
        raise_failures(self.outcomes)

    def _open(self) -> None:
        self.writer, self.network = self.open_writer(), self.load_network().to(self.state.device)

    def _iteration(self, engine: Any, batchdata: Job) -> dict:  # type: ignore[override]
        outcome = self.batch.finish(batchdata, lambda data, folder: self.writer(self._synthesised(data), folder))
        keep_refusal(outcome)
        return {}

    def _synthesised(self, data: Any) -> Data:
        # cuDNN would otherwise round to TF32, and a GPU's result would differ from a CPU's by several HU.
        with timed("The network"), torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            pred = self.inferer(data["image"].as_tensor()[None].to(self.state.device), self.network)[0].cpu()
        if len(pred) > 2 + isinstance(self.network, Ensemble):
            raise InputError(f"The network gives {len(pred)} channels. It must give the middle slice alone.")
        return self.postprocessing(data | {"pred": MetaTensor(pred, affine=data["image"].affine)})


def _described(part: Any) -> Any:
    """The classes and settings of built components, for a fingerprint. Anything else counts by its text."""
    if isinstance(part, Transform | nn.Module | Inferer):
        return [type(part).__qualname__, _described(vars(part))]
    if isinstance(part, Mapping):
        return {str(name): _described(value) for name, value in part.items()}
    if isinstance(part, list | tuple):
        return list(map(_described, part))
    return None if isinstance(part, _NOT_SETTINGS) else part
