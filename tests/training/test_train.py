import json
import os
import pickle
import shutil
import time

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from cbct2ct.errors import Cbct2ctError, InputError
from cbct2ct.launch import BundleConfig
from cbct2ct.store import bundles
from cbct2ct.store.datalist import read_datalist
from cbct2ct.training import SliceDataset, VolumeValidator
from cbct2ct.training.distributed import wrap_network
from cbct2ct.workflows.convert import convert
from cbct2ct.workflows.prepare import prepare
from cbct2ct.workflows.train import train
from forked import LOCAL_RENDEZVOUS, Forked, run_forked
from small_jobs import COARSE, TINY, as_options, run_module, weights

NAME = "cervical_pelvis"


def train_tiny(prepared, out, preset="compact", overlays=(), **overrides):
    return train(NAME, data=prepared, out=out, preset=preset, overlays=overlays, overrides=TINY | overrides)


def edited(prepared, folder, **sections):
    shutil.copytree(prepared, folder)
    (folder / "datalist.json").write_text(json.dumps(json.loads((folder / "datalist.json").read_text()) | sections))
    return folder


def dataset(prepared, **options):
    return SliceDataset(read_datalist(prepared)["training"], seed=0, pixel_mm=6.0, window_hu=[-1000, 1500], **options)


def test_training_learns_and_reports_in_hu(cli, prepared, tmp_path):
    settings = TINY | {"network_def::widths": [8, 16], "epoch_steps": 40, "simulated_share": 0}
    data = edited(
        prepared, tmp_path / "data", validation=json.loads((prepared / "datalist.json").read_text())["training"]
    )
    result = cli(
        "train", NAME, "--data", data, "--out", tmp_path / "run", "--preset", "compact", "--json", *as_options(settings)
    )
    best = json.loads(result.out)["best"]
    assert best["mae_hu"] < 0.5 * best["cbct_mae_hu"]
    assert "stage 3 of 3" in result.err and "training MAE" in result.err and "best weights are kept" in result.err
    events = EventAccumulator(str(tmp_path / "run" / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("validation/mae_hu")] == [40, 80, 120]
    assert events.Images("validation/cbct_sct_ct")[0].width == 3 * 64


def test_the_best_weights_are_kept_beside_the_last(prepared, tmp_path, monkeypatch):
    scores, seen = iter([50.0, 20.0, 30.0]), []

    def validate(self):
        seen.append(self.network.head.bias.clone())
        self.state.metrics = {"mae_hu": next(scores), "cbct_mae_hu": 99.0}

    monkeypatch.setattr(VolumeValidator, "run", validate)
    assert train_tiny(prepared, tmp_path)["best"]["step"] == 4
    assert torch.equal(weights(tmp_path)["head.bias"], seen[1]) and not torch.equal(seen[1], seen[2])
    assert torch.equal(weights(tmp_path, "last.pt")["network"]["head.bias"], seen[2])


def test_without_validation_the_last_weights_are_kept(cli, prepared, tmp_path):
    data, run = edited(prepared, tmp_path / "data", validation=[]), tmp_path / "run"
    result = cli("train", NAME, "--data", data, "--out", run, *as_options(TINY))
    assert "no validation case, so the last weights are kept" in result.err
    assert all(torch.equal(value, weights(run, "last.pt")["network"][name]) for name, value in weights(run).items())


def test_a_timed_run_goes_through_every_stage(cli, prepared, tmp_path):
    result = cli("train", NAME, "--data", prepared, "--out", tmp_path, "--minutes", 1e-5, *as_options(TINY))
    assert result.status == 0 and all(f"stage {stage} of 3" in result.err for stage in (1, 2, 3))
    assert "longer than the time given" in result.err and "no time to validate" in result.err


def test_the_papers_full_network_trains_and_converts(prepared, manifest, tmp_path):
    settings = COARSE | {"stage_epochs": [1], "stage_shrink": [1], "epoch_steps": 2, "batch_size": 2}
    train(NAME, data=edited(prepared, tmp_path / "data", validation=[]), out=tmp_path / "run", overrides=settings)
    assert weights(tmp_path / "run")["down.3.layers.0.weight"].shape == (1024, 512, 3, 3)
    assert weights(tmp_path / "run", "last.pt")["optimizer"]["state"][0]["exp_avg"].abs().sum() > 0
    (outcome,) = convert(manifest.parent / "Secret4_cbct.nii", bundle=tmp_path / "run", out=tmp_path / "out")
    assert outcome.status == "done"
    shutil.rmtree(tmp_path / "run")


def test_monai_run_prepares_and_trains_from_any_directory(manifest, run, tmp_path):
    configs = bundles.find_bundle(NAME) / "configs"
    files = ["--config_file", repr([str(configs / "train.yaml"), str(configs / "compact.yaml")])]
    command = [*files, "--dataset_dir", "data", *as_options(TINY)]
    _, err = run_forked("monai.bundle", "run", "training", *command, cwd=tmp_path, status=2)
    assert "holds no prepared data" in err and "Traceback" not in err
    run_forked("monai.bundle", "run", "prepare", *command, "--source", manifest, cwd=tmp_path)
    _, err = run_module("monai.bundle", "run", "training", *command, cwd=tmp_path)
    assert "validation MAE" in err
    theirs, ours = (json.loads((folder / "training.json").read_text()) for folder in (tmp_path / f"{NAME}_run", run))
    assert theirs["best"] == pytest.approx(ours["best"], rel=1e-3)


def test_a_killed_run_resumes_to_the_same_weights(prepared, manifest, tmp_path):
    settings = TINY | {"stage_epochs": [2, 6, 2], "epoch_steps": 8, "val_interval": 1, "checkpoint_seconds": 0.05}

    def command(out):
        return [
            "cbct2ct",
            "train",
            NAME,
            "--data",
            prepared,
            "--out",
            out,
            "--preset",
            "compact",
            "--overlay",
            "augment",
            *as_options(settings),
        ]

    unbroken, killed = Forked(*command(tmp_path / "unbroken")), Forked(*command(tmp_path / "killed"))
    record = tmp_path / "killed" / "training.json"
    while killed.poll() is None and not (record.exists() and json.loads(record.read_text()).get("steps", 0) > 18):
        time.sleep(0.002)
    killed.kill()
    killed.communicate()
    (outcome,) = convert(manifest.parent / "Secret4_cbct.nii", bundle=tmp_path / "killed", out=tmp_path / "out")
    assert "has not finished" in outcome.message
    _, err = run_forked(*command(tmp_path / "killed"))
    assert "in stage 2." in err
    unbroken.communicate()
    first, second = (weights(tmp_path / name, "last.pt") for name in ("unbroken", "killed"))
    assert first["record"]["validations"] == second["record"]["validations"]
    assert all(torch.equal(value, second["network"][name]) for name, value in first["network"].items())
    assert len({(tmp_path / name / "models" / "model.pt").read_bytes() for name in ("unbroken", "killed")}) == 1


def test_two_ranks_match_one_at_the_same_total_batch(prepared, tmp_path):
    settings = TINY | {"network_def::batch_norm": False}
    one = train(NAME, data=prepared, out=tmp_path / "one", overrides=settings)
    torchrun = "torch.distributed.run", "--nproc-per-node", 2, *LOCAL_RENDEZVOUS, "-m", "cbct2ct"
    run_module(*torchrun, "train", NAME, "--data", prepared, "--out", tmp_path / "two", *as_options(settings))
    assert json.loads((tmp_path / "two" / "training.json").read_text())["best"] == pytest.approx(one["best"], rel=1e-4)
    first, second = (weights(tmp_path / name, "last.pt")["network"] for name in ("one", "two"))
    assert all(torch.allclose(value, second[name], atol=1e-5) for name, value in first.items())


def test_ddp_and_torchrun_need_each_other(prepared, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="needs torchrun"):
        train_tiny(prepared, tmp_path, overlays=["ddp"])
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(InputError, match="add the bundle's `ddp` overlay"):
        wrap_network(network=torch.nn.Identity(), device="cpu", compile_on_cuda=False)


def test_an_existing_folder_is_resumed_only_if_it_is_the_same_run(prepared, run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "copy")
    assert train_tiny(prepared, copy)["steps"] == 6
    assert (copy / "models" / "model.pt").read_bytes() == (run / "models" / "model.pt").read_bytes()
    with pytest.raises(InputError, match=r"has learning_rate = 0\.002"):
        train_tiny(prepared, copy, learning_rate=0.1)
    with pytest.raises(InputError, match="started on other data"):
        train_tiny(edited(prepared, tmp_path / "data", validation=[]), copy)
    with pytest.raises(InputError, match="not a training run"):
        train_tiny(prepared, tmp_path)
    (copy / "models" / "last.pt").unlink()
    with pytest.raises(InputError, match="no checkpoint to resume"):
        train_tiny(prepared, copy)


def test_a_run_is_a_bundle_that_prepares_and_trains_again(manifest, run, tmp_path):
    prepare(manifest, bundle=run, out=tmp_path / "data").raise_failures()
    train(run, data=tmp_path / "data", out=tmp_path / "again")
    assert all(torch.allclose(value, weights(run)[name]) for name, value in weights(tmp_path / "again").items())


def test_fine_tuning_starts_from_the_other_runs_weights(prepared, run, tmp_path):
    tuning = {"overlays": ["finetune"], "stage_epochs": [1], "learning_rate": 1e-9}
    with pytest.raises(InputError, match="Name the run to fine-tune"):
        train_tiny(prepared, tmp_path, **tuning)
    with pytest.raises(InputError, match="do not fit"):
        train_tiny(prepared, tmp_path, "paper", **tuning, initial_run=run)
    record = train_tiny(prepared, tmp_path, **tuning, initial_run=run, scanners=["Linac_A"])
    assert record["seen_scans"] == json.loads((run / "training.json").read_text())["seen_scans"]
    assert weights(run)["head.weight"].any()
    assert torch.allclose(weights(tmp_path)["head.weight"], weights(run)["head.weight"], atol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--lerning_rate", "0.1"], "no setting named lerning_rate. Did you mean learning_rate?"),
        (["--network_def#widhts=[2,4]"], "Did you mean network_def::widths?"),
        (["--batch-size", "2"], "Did you mean batch_size?"),
        (["--learning_rate", "fast"], "takes a number"),
        (["--patch_size", "big"], "takes a number"),
        (["--seed", "-1"], "whole number of 0 or more"),
        (["--scan_transforms::3::_target_", "Identity"], "has another scan_transforms"),
        (["--mirror", "3"], "takes true or false"),
        (["--learning_rate"], "is not an option"),
        (["--preset", "tiny"], "paper or compact"),
        (["--overlay", "agment"], "no config or overlay named 'agment'"),
        (["--overlay", "one_scanner"], "Name the scanner"),
        (["--scanners", "['C']"], "No training case is from C"),
        (["--simulated_share", "2"], "between 0 and 1"),
        (["--pixel_mm", "1.0"], "prepared data has pixel_mm = 6.0"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(cli, prepared, tmp_path, options, message):
    result = cli("train", NAME, "--data", prepared, "--out", tmp_path / "run", *as_options(TINY), *options)
    assert result.status == 2 and message in result.err and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("mine.yaml", "lerning_rate: 0.1", "no setting named"),
        ("mine.yaml", "learning_rate: 1e-3", "takes a number"),  # YAML reads this as text.
        ("mine.yaml", "[1", "cannot be read"),
        ("mine.json", "[1]", "name: value"),
        ("mine.txt", "", ".json or .yaml"),
    ],
)
def test_a_users_overlay_is_checked(prepared, tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        train_tiny(prepared, tmp_path / "run", overlays=[tmp_path / name])


def test_unusable_data_is_refused(prepared, tmp_path):
    with pytest.raises(InputError, match="no training case"):
        train_tiny(edited(prepared, tmp_path / "empty", training=[]), tmp_path / "run")
    label = edited(prepared, tmp_path / "cut") / "Secret1" / "ct.nii"
    label.write_bytes(label.read_bytes()[:-100])
    with pytest.raises(InputError, match="missing or damaged"):
        train_tiny(tmp_path / "cut", tmp_path / "run")


@pytest.mark.parametrize(
    ("run_id", "settings", "message"),
    [("training", {}, "--dataset_dir"), ("prepare", {}, "--source"), ("prepare", {"source": True}, "--dataset_dir")],
)
def test_a_config_run_without_its_paths_says_which(manifest, run_id, settings, message):
    settings = dict.fromkeys(settings, manifest)
    config = BundleConfig(bundles.find_bundle(NAME), "train", **settings)
    with pytest.raises(InputError, match=message), config.parsed() as parser:
        parser.get_parsed_content(run_id)


def test_divergence_stops_the_run(prepared, tmp_path):
    with pytest.raises(Cbct2ctError, match="diverged"):
        train_tiny(prepared, tmp_path, learning_rate=1e30)


def test_a_bad_validation_never_spoils_the_checkpoint(cli, prepared, manifest, tmp_path, monkeypatch):
    scores = iter([200.0, float("nan"), 150.0, 150.0])
    monkeypatch.setattr(
        VolumeValidator, "run", lambda self: self.state.metrics.update(mae_hu=next(scores), cbct_mae_hu=99.0)
    )
    command = ["train", NAME, "--data", prepared, "--out", tmp_path / "run", *as_options(TINY)]
    assert "last good checkpoint is kept" in cli(*command).err
    assert "no better than the raw CBCT" in cli(*command).err
    (outcome,) = convert(manifest.parent / "Secret4_cbct.nii", bundle=tmp_path / "run", out=tmp_path / "out")
    assert "no better than the raw CBCT" in outcome.message


def test_a_run_can_fill_the_working_directory(prepared, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert train_tiny(prepared, ".")["finished"] and "training.json" in os.listdir()  # noqa: PTH208


def test_an_epoch_takes_each_slice_once_in_a_new_order(prepared):
    samples = dataset(prepared)
    first, second = (
        [samples[epoch * len(samples) + n]["label"].sum() for n in range(len(samples))] for epoch in (0, 1)
    )
    assert first != second and sorted(first) == sorted(second) and len(set(first)) == len(samples)


def test_samples_are_aligned_repeatable_and_survive_pickling(prepared):
    samples = dataset(prepared, context_slices=1, patch_size=40, simulated_share=0.5, mirror=True)
    copy = pickle.loads(pickle.dumps(samples))
    for number in range(20):
        sample = samples[number]
        assert sample["image"].shape == (3, 40, 40) and np.array_equal(sample["image"], copy[number]["image"])
        assert np.corrcoef(sample["image"][1].ravel(), sample["label"].ravel())[0, 1] > 0.85
