"""The inference engine: a batch of cases through the chain, the network and the writer."""

import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.data import Dataset, MetaTensor
from monai.engines import Evaluator
from monai.inferers import Inferer
from monai.transforms import Compose, Transform
from torch import nn

from cbct2ct.cases.case import Case, require_unique
from cbct2ct.conversion.writer import ResultWriter, keep_refusal
from cbct2ct.core.devices import choose_device
from cbct2ct.core.findings import Check
from cbct2ct.core.memory import PlanMemory
from cbct2ct.core.process import LARGE_VOXELS, give_back_memory, job, silent_logger, timed
from cbct2ct.errors import InputError, blaming
from cbct2ct.io.images import Scan
from cbct2ct.networks.inferer import infer_volume
from cbct2ct.networks.on_cpu import OnCPU
from cbct2ct.networks.trained import fastest_on
from cbct2ct.planning_ct.cache import PlanningCTCache
from cbct2ct.store.batch import Batch, Job, under_earlier_names
from cbct2ct.store.results import ConversionResult, Outcome, raise_failures
from cbct2ct.training.distributed import finish_batch, holding
from cbct2ct.transforms.keys import CaseTransform, Data, case_items

# What changes no result, or is the weights, which have a hash of their own.
_NOT_SETTINGS = (torch.Tensor, torch.device, np.random.RandomState, threading.local, PlanningCTCache, PlanMemory)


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
        context_slices: int,
        find_cases: Callable[..., Sequence[Case]] | None,
        val_handlers: Sequence[Any] | None = None,
    ) -> None:
        device, self.context_slices, self.find_cases = choose_device(str(device)), context_slices, find_cases
        with blaming("A handler of the conversion", "Handlers go in a list."):
            super().__init__(device=device, val_data_loader=[], decollate=False, val_handlers=val_handlers)
        self.logger = silent_logger()
        self.dataset, self.inferer, self.postprocessing = dataset, inferer, postprocessing
        self.load_network, self.open_writer, self.planning_ct_cache = load_network, open_writer, planning_ct_cache
        self.out, self.overwrite = Path(str(output_dir)), overwrite
        self.outcomes: list[Outcome] = []
        self.loaded: dict[str, nn.Module] = {}  # By the weights' hash. Runs of one config may share it.

    @job("Converting the cases")
    def run(self, global_epoch: int = 1) -> None:  # type: ignore[override]
        """Convert this rank's cases into the output folder, and gather all ranks' `outcomes`."""
        self.open()
        self.dataset.data = [item for given in self.dataset.data for item in self._items(given)]
        if not self.dataset.data:
            raise InputError("Give the scans with `--dataset_dir PATH`.")
        cases = [item["case"] for item in self.dataset.data]
        require_unique((case.name, case.cbct) for case in cases)
        cases = under_earlier_names(cases, self.out)
        self.dataset.data = [item | {"case": case} for item, case in zip(self.dataset.data, cases, strict=True)]
        parts = self.dataset.transform, self.network, self.inferer, self.postprocessing, self.writer.settings
        self.batch = Batch(cases, self.out, ConversionResult, settings=_described(parts), overwrite=self.overwrite)
        beside = ThreadPoolExecutor(1)
        self.data_loader = self.batch.jobs(
            partial(self._made_ready, beside=beside if self._on_cpu else None), _is_large
        )
        self.state.epoch_length = len(self.batch.own_indices)
        with holding(self.batch.out):
            try:
                if self.batch.own_indices:
                    with blaming("A handler of the conversion", "Correct it in the config."):
                        super().run(global_epoch)
            finally:
                if self._on_cpu:
                    self._on_cpu.stopped = True
                beside.shutdown(cancel_futures=True)
                self.planning_ct_cache.release()
            self.outcomes = finish_batch(self.batch)

    def convert_in_memory(self) -> tuple[Data, list[Check]]:
        """The first case at the end of the chain, and all its checks. Nothing is written."""
        self.open()
        data = self._synthesised(self._made_ready(0))
        return data, self.writer.checks_of(data)

    def raise_failures(self) -> None:
        """Raise an error if any case's verdict is `fail`."""
        raise_failures(self.outcomes)

    def _items(self, given: Any) -> list[Data]:
        """An entry of `dataset::data` as cases. A user's is a path, or has `image` and perhaps `ct` and `mask`."""
        entry = dict(given) if isinstance(given, Mapping) else {"image": given}
        if "case" in entry and isinstance(entry["case"], Case):
            return [entry]
        if not (self.find_cases and isinstance(entry.get("image"), str | Path)):
            raise InputError('Each entry of `dataset::data` needs the path of a CBCT, as in {"image": "cbct.nii.gz"}.')
        cases = self.find_cases(source=entry["image"], **({"ct": entry["ct"]} if entry.get("ct") else {}))
        if entry.get("mask"):
            cases = [replace(case, mask=Scan(Path(entry["mask"]).absolute()), mask_by_name=False) for case in cases]
        return case_items(cases=cases, labelled=False)

    def open(self) -> None:
        """Check the weights against the settings, and load them unless they are `loaded`."""
        self.writer = self.open_writer()
        if (weights := self.writer.weights_sha256) not in self.loaded:
            self.loaded.clear()
            with timed("Loading the network"):
                self.loaded[weights] = self.load_network().to(self.state.device)
        self.network = self.loaded[weights]
        self._fastest = fastest_on(self.state.device, self.network)
        self._on_cpu = self._fastest if isinstance(self._fastest, OnCPU) else None

    def _iteration(self, engine: Any, batchdata: Job) -> list[Data]:  # type: ignore[override]
        output: Data = {}

        def write(data: Data, folder: Path) -> ConversionResult:
            data = self._synthesised(data)
            output["pred"] = data["pred"]
            return self.writer(data, folder)

        keep_refusal(outcome := self.batch.finish(batchdata, write))  # type: ignore[arg-type]
        return [output | {"outcome": outcome}]  # As MONAI's handlers expect a batch.

    def _made_ready(self, index: int, beside: Executor | None = None) -> Data:
        """A case up to the network. If that runs `beside`, it starts at once, while the next case is made ready."""
        data = dict(self.dataset[index])
        return data | {"pred": beside.submit(self._predicted, data["image"])} if beside else data

    def _predicted(self, image: MetaTensor) -> MetaTensor:
        # cuDNN would otherwise round to TF32, and a GPU's result would differ from a CPU's by several HU.
        with timed("The network"), torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            volume = image.as_tensor()[None].to(self.state.device)
            pred = infer_volume(self.inferer, volume, self._fastest, context_slices=self.context_slices)[0].cpu()
        return MetaTensor(pred, affine=image.affine)

    def _synthesised(self, ready: Data) -> Data:
        """The rest of the chain. It empties `ready` and goes step by step, so that no volume outlives its use."""
        data = dict(ready)
        ready.clear()
        is_started = isinstance(data.get("pred"), Future)
        data["pred"] = data["pred"].result() if is_started else self._predicted(data["image"])
        if type(self.postprocessing) is not Compose or self.postprocessing.lazy is not False:
            return self.postprocessing(data)
        voxels = data["pred"][0].numel()
        for step, transform in enumerate(self.postprocessing.transforms):
            give_back_memory(voxels)
            data = self.postprocessing(data, start=step, end=step + 1)
            for key in transform.last_to_need if isinstance(transform, CaseTransform) else ():
                data.pop(key, None)
        return data


def _is_large(ready: Data) -> bool:
    """Two large scans at once would take half as much memory again."""
    return ready["image"][0].numel() > LARGE_VOXELS


def _described(part: Any) -> Any:
    """The classes and settings of built components, for a fingerprint. Anything else counts by its text."""
    if isinstance(part, Transform | nn.Module | Inferer):
        return [type(part).__qualname__, _described(vars(part))]
    if isinstance(part, Mapping):
        return {str(name): _described(value) for name, value in part.items()}
    if isinstance(part, list | tuple):
        return list(map(_described, part))
    return None if isinstance(part, _NOT_SETTINGS) else part
