"""Validation on whole prepared volumes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from monai.data import Dataset
from monai.engines import Evaluator
from monai.inferers import Inferer
from torch import nn

from cbct2ct.core.process import rank_and_world_size, silent_logger
from cbct2ct.core.units import HU_PER_ATTENUATION
from cbct2ct.io.nifti import map_volume
from cbct2ct.networks.trained import fold_norms
from cbct2ct.store.datalist import TRAINING_FILES
from cbct2ct.training.distributed import mean_over_ranks


class VolumeValidator(Evaluator):
    """Sets `mae_hu` and `cbct_mae_hu` in `state.metrics`: means over cases, in the body, on the network's grid."""

    def __init__(self, *, dataset: Dataset, network: nn.Module, inferer: Inferer, device: torch.device | str) -> None:
        super().__init__(device=device, val_data_loader=[], decollate=False)
        self.logger = silent_logger()
        self.cases: Sequence[Mapping[str, Any]] = dataset.data
        self.network, self.inferer = network, inferer
        self.picture = np.zeros((1, 1))
        self._folded, self._sums = network, torch.zeros(3)

    def pixels_of_cases(self) -> list[int]:
        """The work for each case, in pixels through the network."""
        return [map_volume(case["image"]).size for case in self.cases]

    def run(self, global_epoch: int = 1) -> None:  # type: ignore[override]
        """Score this rank's cases, and average over all ranks."""
        rank, world_size = rank_and_world_size()
        self.data_loader = self.cases[rank::world_size]
        self._folded, self._sums = fold_norms(self.network), torch.zeros(3, device=self.state.device)
        if self.data_loader:
            self.state.epoch_length = len(self.data_loader)
            super().run(global_epoch)
        after, before, cases = mean_over_ranks(self._sums).tolist()
        self.state.metrics = {"mae_hu": after / cases, "cbct_mae_hu": before / cases}

    def _predict(self, case: Mapping[str, Any]) -> tuple[tuple[torch.Tensor, ...], int]:
        """The case's CBCT, prediction, CT, body and valid voxels, and the slice to show."""
        volumes = (map_volume(case[key]).copy() for key in TRAINING_FILES)
        image, label, body, valid = (torch.from_numpy(volume).to(self.state.device) for volume in volumes)
        pred = self.inferer(image.permute(2, 1, 0)[None, None], self._folded)[0, 0].permute(2, 1, 0)
        return (image, pred, label, body, valid), case["slices"][len(case["slices"]) // 2]

    @torch.no_grad()
    def _iteration(self, engine: Any, batchdata: dict[str, Any]) -> dict:
        (image, pred, label, body, valid), shown = self._predict(batchdata)
        scored = (body & valid).bool()
        after, before = ((volume[scored] - label[scored]).abs().mean() * HU_PER_ATTENUATION for volume in (pred, image))
        self._sums += torch.stack([after, before, torch.ones_like(after)])
        if self.state.iteration == 1:
            self.picture = torch.cat([image[shown], pred[shown] * body[shown], label[shown]], dim=1).cpu().numpy()
        return {}
