"""The days that a guided network learns from, and the order in which it gets them."""

from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
import SimpleITK as sitk
import torch

from cbct2ct.errors import InputError
from cbct2ct.simulation.days import restage_pair, simulate_day
from cbct2ct.simulation.phantoms import generate_patient
from cbct2ct.store.datalist import read_datalist
from cbct2ct.training import DayDataset, DayReplay

SIZES = {"pixel_mm": 3.0, "ceiling": 4.071}


@pytest.fixture(scope="module")
def ct():
    hu = sitk.GetArrayFromImage(generate_patient("pelvis", 1, spacing_mm=(3, 3, 3), length_mm=60))
    return np.maximum(hu / 1000 + 1, 0)


@pytest.mark.parametrize("spoil", [lambda ct: ct, lambda ct: 0 * ct, lambda ct: ct[:, 50:58, 60:64], np.ones_like])
def test_any_ct_gives_days_in_range(ct, spoil):
    for seed in range(25):
        day = simulate_day(spoil(ct), 0, np.random.default_rng(seed), **SIZES)
        for scan in (day.cbct, day.guide):
            assert scan.shape == (3, *day.truth.shape) and ((scan == -1) | (scan >= 0) & (scan < 4.072)).all()
        assert np.isfinite(day.truth).all() and (day.cbct[1][day.known] >= 0).all()


def test_the_truth_follows_the_cbct_where_the_days_differ(ct):
    days = [simulate_day(ct, 10, np.random.default_rng(seed), **SIZES) for seed in range(30)]
    cbct, guide, truth = np.concatenate(
        [
            np.stack([day.cbct[1], day.guide[1], day.truth])[:, day.changed & day.known & (day.guide[1] >= 0)]
            for day in days
        ],
        axis=1,
    )
    assert np.abs(cbct - truth).mean() < 0.6 * np.abs(guide - truth).mean()


def test_copying_the_guide_does_not_pay_on_a_real_pair(ct):
    """The pair's scanner shows half the contrast, and so must the changes that are added to its CBCT."""
    scans = {"label": ct, "image": np.where(ct > 0.5, 0.5 + ct / 2, ct), "body": ct > -1, "valid": ct > -1}
    days = [restage_pair(scans, 10, np.random.default_rng(seed), **SIZES) for seed in range(30)]
    days = [day for day in days if day.guide.min() >= 0]
    assert np.mean([np.abs(day.guide[1] - day.truth)[day.truth > 0.5].mean() for day in days]) > 0.02
    assert np.mean([day.changed[day.truth > 0.5].mean() for day in days]) > 0.05
    added = np.concatenate([(day.truth - ct[10]).ravel() for day in days])
    shown = np.concatenate([(day.cbct[1] - np.median([one.cbct[1] for one in days], axis=0)).ravel() for day in days])
    assert 0.25 < np.median(shown[added > 0.08] / added[added > 0.08]) < 0.65


@pytest.fixture(scope="module")
def dataset(prepared):
    settings = {"seed": 1, "pixel_mm": 6.0, "window_hu": [-1000, 3071], "patch_size": 48, "change_weight": 1.5}
    return lambda **own: DayDataset(read_datalist(prepared).training, **settings | own)


def replay(dataset, step, **own):
    settings = {"device": "cpu", "workers": 0, "patches_per_day": 4, "kept_days": 5} | own
    return DayReplay(dataset=dataset, schedule=SimpleNamespace(step=step, batch_size=2), **settings)


def test_a_resumed_run_and_one_with_workers_get_the_same_batches(dataset):
    days = dataset(simulated_share=0.5)
    unbroken = list(islice(replay(days, 0), 12))
    assert unbroken[0]["image"].shape == (2, 6, 48, 48) and not torch.equal(*(one["image"] for one in unbroken[:2]))
    for batch, expected in zip(replay(days, 8, workers=1), unbroken[8:], strict=False):
        assert all(torch.allclose(batch[key], expected[key], atol=0.003) for key in ("image", "label", "valid"))


def test_impossible_settings_are_refused(dataset):
    with pytest.raises(InputError, match="between 0 and 1"):
        dataset(simulated_share=2)
    with pytest.raises(InputError, match="1 or more"):
        replay(dataset(), 0, kept_days=0)
