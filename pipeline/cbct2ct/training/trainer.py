"""The training engine."""

import sys
import time
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from ignite.engine import EventEnum, Events
from llvmlite.binding import get_host_cpu_features
from monai.engines import IterationEvents, SupervisedTrainer
from monai.engines.workflow import Workflow
from torch import nn
from torch.nn import functional

from cbct2ct.core.process import silent_logger
from cbct2ct.core.units import HU_PER_ATTENUATION
from cbct2ct.errors import Cbct2ctError
from cbct2ct.training.distributed import mean_over_ranks
from cbct2ct.training.schedule import Schedule

_DIVERGED_STEPS = 20


class TrainingEvents(EventEnum):
    """The events that `StagedTrainer` adds to MONAI's."""

    SETTING_UP = "setting_up"  # Before anything else: the time to restore a checkpoint.
    STEPPED = "stepped"  # The schedule has counted a step.
    MILESTONE = "milestone"  # Time to validate and save: a stage or `val_interval` epochs have ended.
    VALIDATED = "validated"


class Seeded:
    """Seeds torch for a run, from before its network is built until `restore` gives the caller's state back."""

    def __init__(self, *, seed: int) -> None:
        self._cpu = torch.get_rng_state()
        self._gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_available() else []
        torch.manual_seed(seed)

    def restore(self) -> None:
        """Put the random state back."""
        torch.set_rng_state(self._cpu)
        torch.cuda.set_rng_state_all(self._gpus)


def coarsen(batch: Mapping[str, torch.Tensor], factor: int) -> dict[str, torch.Tensor]:
    """Shrink the images by `factor` and enlarge them again. A pixel that invalid ones leak into is invalid."""
    batch = dict(batch)
    if factor > 1:
        batch["valid"] = 1 - batch["valid"]
        for key in ("image", "label", "valid"):
            small = functional.avg_pool2d(batch[key], factor, ceil_mode=True)
            batch[key] = functional.interpolate(small, batch[key].shape[2:], mode="bilinear")
        batch["valid"] = (batch["valid"] == 0).float()
    return batch


class StagedTrainer(SupervisedTrainer):
    """MONAI's supervised trainer, led by a `Schedule`, with a masked loss.

    `amp` is float16 on CUDA. `amp_on_cpu` is bfloat16, and applies only to a processor that has it in hardware.
    """

    def __init__(
        self, *, schedule: Schedule, val_interval: int, amp: bool, amp_on_cpu: bool, device: Any, **kwargs: Any
    ) -> None:
        self.schedule, self.val_interval = schedule, max(val_interval, 1)
        on_cuda = torch.device(device).type == "cuda"
        self._bfloat16 = amp_on_cpu and not on_cuda and get_host_cpu_features().get("avx512bf16", False)
        kwargs |= {"epoch_length": schedule.epoch_steps, "event_names": [TrainingEvents]}
        super().__init__(device=device, amp=amp and on_cuda, decollate=False, **kwargs)
        self.logger = silent_logger()  # It would print each error a second time.
        self.scaler = torch.amp.GradScaler(enabled=self.amp)  # type: ignore[assignment]
        self._norms = [one for one in self.network.modules() if isinstance(one, nn.BatchNorm2d | nn.SyncBatchNorm)]
        self.network_seconds = self.loop_seconds = 0.0
        self._started = self._last_step_ended = 0.0
        self._warming_up = on_cuda  # The first step compiles, which the clock leaves out.
        self._bad_steps, self.at_milestone = 0, False
        self.held = ExitStack()  # What handlers keep until the run ends, however it does.
        self.add_event_handler(Events.ITERATION_COMPLETED, self._advance)

    def run(self) -> None:  # type: ignore[override]
        """Train from where the schedule stands until it ends."""
        with self.held:
            self._train()

    def _train(self) -> None:
        self.fire_event(TrainingEvents.SETTING_UP)
        if self.schedule.budget_seconds is not None:
            self.state.max_epochs = sys.maxsize  # The clock ends the run.
        if not self.schedule.finished:
            self.network.train()
            self.state.iteration, self.state.epoch = self.schedule.step, self.schedule.step // self.schedule.epoch_steps
            self._last_step_ended = time.perf_counter()
            self._started = self._last_step_ended - self.schedule.seconds
            Workflow.run(self)  # MONAI's `Trainer.run` would replace the scaler.

    def _iteration(self, engine: SupervisedTrainer, batchdata: dict[str, torch.Tensor]) -> dict:
        device = self.state.device
        batch = {key: value.to(device, non_blocking=True) for key, value in batchdata.items()}
        batch = coarsen(batch, self.schedule.shrink)
        image = batch["image"].contiguous(memory_format=torch.channels_last)
        for norm in self._norms:
            norm.training = not self.schedule.norms_frozen
        for group in self.optimizer.param_groups:
            group["lr"] = self.schedule.learning_rate
        self.optimizer.zero_grad()

        started = time.perf_counter()
        with torch.autocast(device.type, enabled=self.amp or self._bfloat16):
            pred = self.inferer(image, self.network)
        self.network_seconds += time.perf_counter() - started
        self.fire_event(IterationEvents.FORWARD_COMPLETED)
        # The backward pass is cut at the prediction, so that the network's time can be told from the loss's.
        cut = pred.detach().requires_grad_()
        loss = self.loss_function(cut, batch["label"], batch["valid"])
        self.fire_event(IterationEvents.LOSS_COMPLETED)
        assert self.scaler is not None
        self.scaler.scale(loss).backward()
        started = time.perf_counter()
        pred.backward(cut.grad)
        self.fire_event(IterationEvents.BACKWARD_COMPLETED)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.network_seconds += time.perf_counter() - started

        scored = batch["body"] * batch["valid"]
        error_hu = ((pred.detach()[:, :1] - batch["label"]).abs() * scored).sum() * HU_PER_ATTENUATION
        self.state.output = {
            "loss": loss.detach(),
            "error_hu": error_hu,
            "pixels": scored.sum(),
            "size": scored.numel(),
        }
        self.state.output["stage"] = self.schedule.stage
        self.fire_event(IterationEvents.MODEL_COMPLETED)
        return self.state.output

    def _advance(self) -> None:
        now, schedule, loss = time.perf_counter(), self.schedule, self.state.output["loss"]
        if self._warming_up:
            self._started += now - self._last_step_ended
            self._last_step_ended, self._warming_up = now, False
        self.loop_seconds += now - self._last_step_ended
        # Ranks must agree on the time and on the loss, or they would stop at different steps.
        clock = loss.new_tensor([now - self._started, now - self._last_step_ended, ~loss.isfinite()])
        seconds, step_seconds, diverged = mean_over_ranks(clock).tolist()
        self._bad_steps = self._bad_steps + 1 if diverged else 0
        if self._bad_steps >= (_DIVERGED_STEPS if self.amp else 1):  # Mixed precision skips an odd overflow.
            raise Cbct2ctError(f"Training diverged at step {schedule.step + 1}. Lower learning_rate and train again.")
        stage_ended = schedule.advance(seconds=seconds, step_seconds=step_seconds)
        counted = schedule.budget_seconds is None
        self.at_milestone = stage_ended or (counted and schedule.step % (schedule.epoch_steps * self.val_interval) == 0)
        self.fire_event(TrainingEvents.STEPPED)
        if self.at_milestone:
            self.fire_event(TrainingEvents.MILESTONE)
        if schedule.finished:
            self.terminate()
        self._last_step_ended = time.perf_counter()
