"""Training samples: slices of prepared pairs, read as they are needed.

Sample number n depends on the seed and on n alone. So a resumed run, and any number of ranks or workers, see the same
batches as an unbroken run in one process.
"""

import multiprocessing
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from typing import Any

import numpy as np
import torch
from monai.data import Dataset
from monai.transforms import Compose
from torch.utils.data import DataLoader

from cbct2ct.core.process import rank_and_world_size
from cbct2ct.core.units import to_attenuation
from cbct2ct.errors import InputError
from cbct2ct.io.nifti import map_volume
from cbct2ct.store.datalist import TRAINING_FILES
from cbct2ct.training.schedule import Schedule

_SURVEY_STEP, _MOST_WORKERS = 8, 16
# Scans that were resampled to a CT's grid end in blank slices, which the network must learn to ignore.
_BLANK_NEIGHBOUR_CHANCE = 0.04


class SliceDataset(Dataset):
    """Slices of prepared cases: `image` with its neighbours, `label`, and the masks `body` and `valid`.

    An epoch takes each slice once, in a fresh order; numbers beyond the length go on into later epochs.

    Args:
        patch_size: the side of a random square on the body, or None for whole slices.
        simulated_share: how often the CBCT is replaced by one that is freshly simulated from the CT.
        mirror: swap left and right in half of the samples.
    """

    def __init__(
        self,
        data: Sequence[Mapping[str, Any]],
        transform: Compose | None = None,
        *,
        seed: int,
        pixel_mm: float,
        window_hu: Sequence[float],
        context_slices: int = 0,
        patch_size: int | None = None,
        simulated_share: float = 0.0,
        mirror: bool = False,
    ) -> None:
        super().__init__(data, transform)
        if not 0 <= simulated_share <= 1 or (patch_size is not None and patch_size < 1):
            raise InputError("simulated_share must lie between 0 and 1, and patch_size must be positive or null.")
        self.seed, self.pixel_mm, self.ceiling = seed, pixel_mm, to_attenuation(window_hu[1])
        self.context_slices, self.patch_size = context_slices, patch_size
        self.simulated_share, self.mirror = simulated_share, mirror
        self.places = np.array([(case, z) for case, entry in enumerate(data) for z in entry["slices"]])
        self._order = (-1, np.empty(0, int))

    def __len__(self) -> int:
        return len(self.places)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (self[number] for number in range(len(self)))

    def _transform(self, index: int) -> dict[str, Any]:
        epoch, place = divmod(index, len(self))
        if self._order[0] != epoch:
            self._order = epoch, np.random.default_rng([self.seed, 0, epoch]).permutation(len(self))
        case, z = self.places[self._order[1][place]]
        rng = np.random.default_rng([self.seed, 1, index])
        sample = self._read({key: map_volume(self.data[case][key]) for key in TRAINING_FILES}, z, rng)
        if self.context_slices and rng.random() < _BLANK_NEIGHBOUR_CHANCE:
            sample["image"][slice(self.context_slices) if rng.random() < 0.5 else slice(-self.context_slices, None)] = 0
        step = -1 if self.mirror and rng.random() < 0.5 else 1
        sample = {key: np.ascontiguousarray(values[..., ::step], np.float32) for key, values in sample.items()}
        if not self.transform.transforms:
            return sample
        changed = self.transform.set_random_state(seed=int(rng.integers(2**31)))(sample)
        return {key: np.asarray(changed[key], np.float32) for key in sample}

    def _read(self, volumes: Mapping[str, np.ndarray], z: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        body = volumes["body"]
        sparse = np.s_[z, ::_SURVEY_STEP, ::_SURVEY_STEP]
        survey = np.argwhere(body[sparse] & volumes["valid"][sparse]) * _SURVEY_STEP
        survey = survey if len(survey) else np.array([body.shape[1:]]) // 2
        rows, columns = self._patch(survey[rng.integers(len(survey))], body.shape[1:])
        stack = np.clip(z + np.arange(-self.context_slices, self.context_slices + 1), 0, len(body) - 1)
        sample = {key: np.array(volumes[key][z : z + 1, rows, columns]) for key in ("label", "body", "valid")}
        if rng.random() >= self.simulated_share:
            return sample | {"image": volumes["image"][stack, rows, columns]}
        from cbct2ct.simulation.scanner import Scanner, draw_field_radius_mm  # Loads numba.

        radius_mm = draw_field_radius_mm(rng, np.ptp(survey[:, 1]) * self.pixel_mm)
        scanner, patch = Scanner.draw(rng, field_radius_mm=radius_mm), np.zeros(body.shape[1:], bool)
        patch[rows, columns] = True
        image = scanner.scan(volumes["label"][stack], rng, pixel_mm=self.pixel_mm, where=patch)[:, rows, columns]
        fov_mask = scanner.field(patch.shape, None, self.pixel_mm)[rows, columns]
        sample = {key: values * fov_mask for key, values in sample.items()}
        return sample | {"image": np.minimum(image, self.ceiling) * body[stack, rows, columns]}

    def _patch(self, centre: np.ndarray, shape: tuple[int, ...]) -> tuple[slice, slice]:
        sides = np.minimum(self.patch_size or shape, shape)
        top, left = np.clip(centre - sides // 2, 0, shape - sides)
        return slice(top, top + sides[0]), slice(left, left + sides[1])


class _StepSampler:
    """This rank's share of each batch, without end, from the step that the schedule has reached."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule

    def __iter__(self) -> Iterator[list[int]]:
        (rank, world_size), size = rank_and_world_size(), self.schedule.batch_size
        return (list(range(step * size + rank, (step + 1) * size, world_size)) for step in count(self.schedule.step))


def worker_settings(device: torch.device, workers: int | None) -> dict[str, Any]:
    """For a `DataLoader`. By default a GPU is fed by all cores but one, and a CPU, whose cores are busy, by none."""
    if workers is None:
        spare_cores = (os.process_cpu_count() or 1) // rank_and_world_size()[1] - 1
        workers = min(max(spare_cores, 1), _MOST_WORKERS) if device.type == "cuda" else 0
    # Python's default on Linux, a fork server, would run a script without a main guard again in each worker.
    forked = workers and sys.platform == "linux" and multiprocessing.get_start_method(allow_none=True) != "spawn"
    return {"num_workers": workers, "multiprocessing_context": "fork" if forked else None}


def step_loader(*, dataset: Dataset, schedule: Schedule, device: torch.device | str, workers: int | None) -> DataLoader:
    """Load each step's batch."""
    device = torch.device(device)
    settings = worker_settings(device, workers)
    return DataLoader(dataset, batch_sampler=_StepSampler(schedule), pin_memory=device.type == "cuda", **settings)
