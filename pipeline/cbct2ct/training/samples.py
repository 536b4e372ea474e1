"""Training samples: slices of prepared pairs, or days simulated from planning CTs, read as they are needed.

Sample number n depends on the seed and on n alone. So a resumed run, and any number of ranks or workers, see the same
batches as an unbroken run in one process.
"""

import multiprocessing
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
from cbct2ct.simulation.days import simulate_day
from cbct2ct.simulation.pairs import draw_field_radius_mm
from cbct2ct.simulation.scanner import RandomScanner
from cbct2ct.store.datalist import TRAINING_FILES
from cbct2ct.training.schedule import Schedule
from cbct2ct.training.validator import VolumeValidator

_SURVEY_STEP = 8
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
        radius_mm = draw_field_radius_mm(rng, np.ptp(survey[:, 1]) * self.pixel_mm)
        scanner = RandomScanner(rng, field_radius_mm=radius_mm)
        image, fov_mask = scanner.scan(volumes["label"], stack, pixel_mm=self.pixel_mm, region=(rows, columns))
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


def step_loader(*, dataset: Dataset, schedule: Schedule, device: torch.device | str, workers: int | None) -> DataLoader:
    """Load each step's batch. By default a GPU is fed by four workers, and a CPU, whose cores are busy, by none."""
    on_cuda = torch.device(device).type == "cuda"
    workers = (4 if on_cuda else 0) if workers is None else workers
    # Python's default on Linux, a fork server, would run a script without a main guard again in each worker.
    forked = workers and sys.platform == "linux" and multiprocessing.get_start_method(allow_none=True) != "spawn"
    steps, start = _StepSampler(schedule), "fork" if forked else None
    return DataLoader(
        dataset, batch_sampler=steps, num_workers=workers, pin_memory=on_cuda, multiprocessing_context=start
    )


_VALIDATION_PATCHES, _SMALLEST_PATCH = 48, 16


class DayDataset(Dataset):
    """Patches with `image` (three slices of CBCT, then three of the planning CT), `label`, `body` and `valid`.

    Sample n depends on the seed and on n alone. `valid` is the loss's weight: `change_weight` where the anatomy has
    changed since the planning day, and 1 elsewhere in the field of view.
    """

    def __init__(
        self,
        data: Sequence[Mapping[str, Any]],
        *,
        seed: int,
        pixel_mm: float,
        window_hu: Sequence[float],
        patch_size: int,
        change_weight: float,
    ) -> None:
        super().__init__(data)
        if not patch_size or patch_size < _SMALLEST_PATCH or change_weight <= 0:
            raise InputError(f"patch_size must be {_SMALLEST_PATCH} or more, and change_weight above 0.")
        self.seed, self.change_weight = seed, change_weight
        self.patch: dict[str, Any] = {"side": patch_size, "pixel_mm": pixel_mm, "ceiling": to_attenuation(window_hu[1])}
        # A coarse CT has fewer measurements to learn from, so it is drawn less often.
        traits = [(len(case["slices"]), case["traits"]) for case in data]
        sizes = np.array([slices * one["section_cm2"] / one["pixel_mm"] ** 1.5 for slices, one in traits])
        self.chances = sizes / sizes.sum()

    def __len__(self) -> int:
        return sum(len(case["slices"]) for case in self.data)

    def _transform(self, index: int) -> dict[str, np.ndarray]:
        rng = np.random.default_rng([self.seed, 1, index])
        return self.sample(self.data[rng.choice(len(self.data), p=self.chances)], rng)

    def sample(self, case: Mapping[str, Any], rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Simulate a patch at a random place in a case's CT."""
        ct, z = map_volume(case["label"]), rng.choice(case["slices"])
        places = np.argwhere(ct[z, ::_SURVEY_STEP, ::_SURVEY_STEP] > 0.5) * _SURVEY_STEP
        place = places[rng.integers(len(places))] if len(places) else np.array(ct.shape[1:]) // 2
        day = simulate_day(ct, np.r_[z, place], rng, **self.patch)
        sample = {
            "image": np.concatenate([day.cbct, day.guide]),
            "label": day.truth[1:2],
            "body": day.truth[1:2] > 0.5,
            "valid": (day.cbct[1:2] >= 0) * np.where(day.changed, self.change_weight, 1),
        }
        return {key: np.ascontiguousarray(values, np.float32) for key, values in sample.items()}


class DayValidator(VolumeValidator):
    """Scores the same simulated patches of each validation CT every time."""

    def __init__(self, *, days: DayDataset, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.days = days

    def pixels_of_cases(self) -> list[int]:
        """The work for each case, in pixels through the network."""
        return [3 * _VALIDATION_PATCHES * self.days.patch["side"] ** 2] * len(self.cases)  # Simulating takes time too.

    def _predict(self, case: Mapping[str, Any]) -> tuple[tuple[torch.Tensor, ...], int]:
        samples = [self.days.sample(case, np.random.default_rng([2, number])) for number in range(_VALIDATION_PATCHES)]
        image, label, body, valid = (
            torch.from_numpy(np.stack([sample[key] for sample in samples])).to(self.state.device) for key in samples[0]
        )
        pred = torch.cat([self._folded(batch) for batch in image.split(4)])
        return (image[:, 1], pred[:, 0], label[:, 0], body[:, 0] > 0, valid[:, 0] > 0), 0
