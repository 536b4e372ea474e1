"""Training and validation on treatment days that are simulated from planning CTs alone."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from monai.data import Dataset

from cbct2ct.core.units import to_attenuation
from cbct2ct.errors import InputError
from cbct2ct.io.nifti import map_volume
from cbct2ct.simulation.days import simulate_day
from cbct2ct.training.validator import VolumeValidator

_SURVEY_STEP, _VALIDATION_PATCHES = 8, 48
_SMALLEST_PATCH = 16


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
        sizes = np.array(
            [len(case["slices"]) * case["traits"]["section_cm2"] / case["traits"]["pixel_mm"] ** 1.5 for case in data]
        )
        self.chances = sizes / sizes.sum()

    def __len__(self) -> int:
        return sum(len(case["slices"]) for case in self.data)

    def _transform(self, index: int) -> dict[str, np.ndarray]:
        rng = np.random.default_rng([self.seed, 1, index])
        return self.sample(self.data[rng.choice(len(self.data), p=self.chances)], rng)

    def sample(self, case: Mapping[str, Any], rng: np.random.Generator) -> dict[str, np.ndarray]:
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
        return [3 * _VALIDATION_PATCHES * self.days.patch["side"] ** 2] * len(self.cases)  # Simulating takes time too.

    def _predict(self, case: Mapping[str, Any]) -> tuple[tuple[torch.Tensor, ...], int]:
        samples = [self.days.sample(case, np.random.default_rng([2, number])) for number in range(_VALIDATION_PATCHES)]
        image, label, body, valid = (
            torch.from_numpy(np.stack([sample[key] for sample in samples])).to(self.state.device) for key in samples[0]
        )
        pred = torch.cat([self._folded(batch) for batch in image.split(4)])
        return (image[:, 1], pred[:, 0], label[:, 0], body[:, 0] > 0, valid[:, 0] > 0), 0
