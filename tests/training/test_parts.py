"""MONAI's and torch's own networks, losses, optimisers, inferers, metrics and handlers, set in an overlay."""

import json

import monai.bundle
import numpy as np
import pytest
import SimpleITK as sitk
import torch
import yaml
from monai.inferers import SimpleInferer, SliceInferer, SlidingWindowInferer
from monai.networks import nets
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.optim.optimizer import register_optimizer_step_pre_hook

import cbct2ct
from cbct2ct.core.devices import choose_device
from cbct2ct.networks.inferer import infer_volume
from cbct2ct.networks.shapes import AnySize
from cbct2ct.store import bundles
from cbct2ct.store.datalist import read_datalist
from cbct2ct.training import Muon, RunKeeper, SliceDataset
from cbct2ct.training.distributed import compiled
from cbct2ct.training.objective import Objective
from forked import run_forked
from small_jobs import as_options, marked_scan, voxels, weights

pytestmark = pytest.mark.filterwarnings("ignore:parsing config_file", "ignore:.*torch.jit")

NAME = "cervical_pelvis"
SHORT = {"stage_epochs": [1, 2], "stage_shrink": [2, 1], "epoch_steps": 2, "batch_size": 2, "val_interval": 1}
ONE_TO_ONE = {"spatial_dims": 2, "in_channels": 1, "out_channels": 1}
UNET = {"_target_": "UNet", **ONE_TO_ONE, "channels": [4, 8, 8, 8], "strides": [2, 2, 2], "norm": "INSTANCE"}
NETWORKS = {
    "UNet": UNET,
    "BasicUNet": {"_target_": "BasicUNet", **ONE_TO_ONE, "features": [4] * 6},
    "SegResNet": {"_target_": "SegResNet", **ONE_TO_ONE, "init_filters": 8},
    "AttentionUnet": {"_target_": "AttentionUnet", **ONE_TO_ONE, "channels": [4, 8, 8], "strides": [2, 2]},
    "SwinUNETR": {"_target_": "SwinUNETR", **ONE_TO_ONE, "feature_size": 12, "depths": [1] * 4},
    "3D": UNET | {"spatial_dims": 3},
}
LOSSES = [{"_target_": "torch.nn.L1Loss"}, {"_target_": "SSIMLoss", "spatial_dims": 2, "data_range": 2.5}]
ADAM = {"_target_": "torch.optim.Adam", "params": "$@network.parameters()", "lr": 0.004}
HALVING = {
    "lr_scheduler": {
        "_target_": "torch.optim.lr_scheduler.StepLR",
        "optimizer": "@optimizer",
        "step_size": 1,
        "gamma": 0.5,
    },
    "+train#handlers": [{"_target_": "LrScheduleHandler", "lr_scheduler": "@lr_scheduler"}],
}
PRED_AND_LABEL = "$monai.handlers.from_engine(['pred', 'label'])"
TINY_NETWORK = {"network_def::widths": [4, 8]}


@pytest.fixture
def overlay(tmp_path):
    def write(content):
        (tmp_path / "mine.yaml").write_text(yaml.safe_dump(content, sort_keys=False))
        return tmp_path / "mine.yaml"

    return write


@pytest.fixture
def train(prepared, overlay, tmp_path):
    def run(content, *stock, out="run", **overrides):
        overlays = [*stock, overlay(content)]
        return cbct2ct.train(NAME, data=prepared, out=tmp_path / out, overlays=overlays, overrides=SHORT | overrides)

    return run


@pytest.fixture
def rates():
    """The rates at which optimisers really step."""
    seen = []
    with register_optimizer_step_pre_hook(lambda optimizer, *_: seen.append(optimizer.param_groups[0]["lr"])):
        yield seen


def convert_wide_patient(bundle, folder):
    scan, inside, _ = marked_scan((3.0, 3.0, 4.0), half_width_mm=260, slices=5)
    sitk.WriteImage(scan, folder / "wide.nii")
    (outcome,) = cbct2ct.convert(folder / "wide.nii", bundle=bundle, out=folder / f"by_{bundle.name}")
    assert outcome.status == "done", outcome.message
    sct = voxels(outcome.folder / "sct.nii.gz")
    changed = (sct != sitk.GetArrayViewFromImage(scan)) & inside
    assert changed.any((0, 1)).sum() * 3.0 > 64 * 6.0  # Wider than the crop.
    return sct


@pytest.mark.parametrize("name", NETWORKS)
def test_any_network_trains_converts_and_exports(name, train, rates, tmp_path):
    loss = LOSSES[list(NETWORKS).index(name) % 2] if name != "3D" else LOSSES[0]
    record = train({"network_def": NETWORKS[name], "loss": loss, "optimizer": ADAM, **HALVING})
    assert record.finished and len(record.validations) == 3
    assert rates == [0.004] * 2 + [0.002] * 2 + [0.001] * 2
    result = cbct2ct.export(tmp_path / "run", out=tmp_path / "zoo")
    assert np.array_equal(*(convert_wide_patient(bundle, tmp_path) for bundle in (tmp_path / "run", result.folder)))

    network = monai.bundle.load(NAME, bundle_dir=tmp_path / "zoo", device="cpu").eval()
    image = torch.rand(
        1, 1, *bundles.read_metadata(result.folder)["network_data_format"]["inputs"]["image"]["spatial_shape"]
    )
    assert type(network).__name__ == NETWORKS[name]["_target_"] and network(image).shape == image.shape
    files = {path.name for path in (result.folder / "models").iterdir()}
    assert files == {"model.pt", "model.ts", "model.onnx"} - result.left_out.keys()
    if name == "SwinUNETR":
        assert "no `models/model.ts`, as torch cannot script" in (result.folder / "README.md").read_text()
    else:
        assert torch.allclose(torch.jit.load(result.folder / "models/model.ts")(image), network(image), atol=1e-4)


@pytest.mark.parametrize(
    "overlays", [["patches_3d"], ["compact", "patches_3d", "augment", "adversarial"]], ids="+".join
)
def test_the_3d_overlay_converts_by_sliding_window(train, overlays, tmp_path):
    train({"side": 16, "patch_size": "$2 * @side"}, *overlays)
    result = cbct2ct.export(tmp_path / "run", out=tmp_path / "zoo")
    config = bundles.read_config(result.folder, "inference")
    assert (config["inferer"]["_target_"], config["side"], result.left_out) == ("SlidingWindowInferer", 16, {})
    image = bundles.read_metadata(result.folder)["network_data_format"]["inputs"]["image"]
    assert (image["spatial_shape"], image["is_patch_data"]) == ([32, 32, 4], True)
    convert_wide_patient(result.folder, tmp_path)


def test_ct_guided_takes_another_network_and_loss_but_no_3d_one(manifest, overlay, tmp_path):
    ct = manifest.parent / "Secret0_ct.nii"
    cbct2ct.prepare(ct, bundle="ct_guided", out=tmp_path / "data", overrides={"pixel_mm": 4.0})

    def train(network):
        options = {
            "overlays": overlay({"network_def": network, "loss": LOSSES[0]}),
            "overrides": SHORT | {"patch_size": 36},
        }
        return cbct2ct.train("ct_guided", data=tmp_path / "data", out=tmp_path / "run", **options)

    with pytest.raises(cbct2ct.InputError, match="ct_guided takes only 2D"):
        train(NETWORKS["3D"])
    assert train(UNET | {"in_channels": 6}).finished
    folder = cbct2ct.export(tmp_path / "run", out=tmp_path / "zoo").folder
    assert bundles.read_metadata(folder)["network_data_format"]["inputs"]["image"]["num_channels"] == 6
    (outcome,) = cbct2ct.convert(manifest.parent / "Secret0_cbct.nii", ct=ct, bundle=folder, out=tmp_path / "out")
    assert outcome.status == "done"


def test_a_3d_sample_has_the_axes_of_the_volumes_that_it_will_convert(prepared):
    case = read_datalist(prepared).training[0]
    volume = voxels(case["image"])
    samples = SliceDataset(
        [case], seed=0, pixel_mm=6, window_hu=[-1000, 1500], spatial_dims=3, patch_slices=len(volume)
    )
    assert np.array_equal(samples[0]["image"][0], volume.transpose(2, 1, 0))


def test_a_scheduler_and_a_discriminator_resume_where_they_were(train, tmp_path, monkeypatch):
    parts = TINY_NETWORK | HALVING, "adversarial"
    train(*parts, out="unbroken", device="cpu")
    train(parts[0], out="plain", device="cpu")
    save = RunKeeper._save

    def save_and_stop(keeper):
        save(keeper)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RunKeeper, "_save", save_and_stop)
        train(*parts, out="resumed", device="cpu")
    first = weights(tmp_path / "resumed", "last.pt")["objective"]
    train(*parts, out="resumed", device="cpu")
    unbroken, resumed, plain = (weights(tmp_path / name, "last.pt") for name in ("unbroken", "resumed", "plain"))
    assert all(torch.equal(value, resumed["network"][name]) for name, value in unbroken["network"].items())
    assert not torch.equal(unbroken["network"]["head.weight"], plain["network"]["head.weight"])
    layer = "held.1.discriminator.final_conv.conv.weight"
    assert not torch.equal(first[layer], resumed["objective"][layer])


def test_the_optimisers_own_rate_is_the_peak_of_the_cosine(train, rates):
    train(TINY_NETWORK | {"optimizer": ADAM, "cosine_decay": True})
    assert rates[0] == pytest.approx(0.0004) and rates[3] == pytest.approx(0.002)


def test_a_scheduler_replaces_the_cosine_and_says_so(train, rates, logged):
    train(TINY_NETWORK | {"optimizer": ADAM} | HALVING, "compact", **{"train::trainer::max_epochs": 2})
    assert rates == [0.004] * 2 + [0.002] * 2 and "cosine_decay does not apply" in logged.text


def test_metrics_and_handlers_reach_the_record_and_tensorboard(train, tmp_path):
    def metric(name):
        return {name: {"_target_": "MeanAbsoluteError", "output_transform": PRED_AND_LABEL}}

    board = {"_target_": "TensorBoardStatsHandler", "log_dir": "$@output_dir + '/monai'"}
    loss = "$monai.handlers.from_engine(['loss'], first=True)"
    saver = {"_target_": "CheckpointSaver", "save_dir": "$@output_dir + '/models'", "save_key_metric": True}
    saver |= {"save_dict": {"model": "@network_def"}, "key_metric_name": "mae_hu", "key_metric_filename": "mine.pt"}
    record = train(
        TINY_NETWORK
        | {"train::key_metric": metric("train_mae"), "+train::handlers": [board | {"output_transform": loss}]}
        | {"validate::key_metric": metric("val_mae"), "validate::evaluator::val_handlers": [saver]}
    )
    assert all(0 < one["metrics"]["val_mae"] < one["mae_hu"] / 1000 for one in record.validations)
    theirs, ours = (EventAccumulator(str(tmp_path / "run" / name)).Reload() for name in ("monai", "tensorboard"))
    assert [len(theirs.Scalars(tag)) for tag in ("Loss", "train_mae")] == [6, 3]
    assert len(ours.Scalars("validation/val_mae")) == 3 and weights(tmp_path / "run", "mine.pt")
    assert cbct2ct.export(tmp_path / "run", out=tmp_path / "zoo").archive.is_file()


def test_stopping_early_finishes_the_run(train):
    stopper = {"_target_": "EarlyStopHandler", "patience": 1, "score_function": "$lambda engine: 0.0"}
    content = {"stopper": stopper, "+validate::handlers": ["@stopper"]}
    content["run"] = ["$@stopper.set_trainer(@train::trainer)", "$@train::trainer.run()"]
    record = train(TINY_NETWORK | content, stage_epochs=[1, 9])
    assert record.finished and record.steps == 4


@pytest.mark.parametrize(
    "inferer", [SimpleInferer(), SlidingWindowInferer([4, 4]), SliceInferer(roi_size=[4, 4], spatial_dim=2)]
)
def test_monais_inferers_show_a_2d_network_what_training_did(inferer):
    volume = torch.rand(1, 1, 9, 7, 3)

    def slice_above_and_row(stacks):
        return stacks[:, 2:] + (stacks[:, 1:2] - stacks[:, 1:2, :1]).abs().amax((2, 3), keepdim=True).sign()

    assert torch.allclose(
        infer_volume(inferer, volume, slice_above_and_row, context_slices=1), volume[..., [1, 2, 2]] + 1
    )
    stripes = torch.arange(9.0)[:, None, None].expand(1, 1, 9, 7, 3)  # Even along y, so each row is like the first.
    assert torch.allclose(infer_volume(inferer, stripes, slice_above_and_row, context_slices=1), stripes)


@pytest.mark.parametrize(
    ("network", "sides", "taken"),
    [
        (lambda: nets.UNet(2, 1, 1, (2, 2, 2), (3, 3)), (75, 146), [81, 153]),
        (lambda: nets.UNet(3, 1, 1, (2, 2, 2), ((2, 2, 1), (2, 2, 1))), (21, 30, 3), [24, 32, 3]),
        (lambda: nets.BasicUNet(2, 1, 1, [2] * 6), (20, 45), [32, 45]),
        (lambda: nets.UNETR(1, 1, 32, 2, 12, 12, 2, spatial_dims=2), (70, 20), [32, 32]),
    ],
)
def test_an_image_is_padded_to_what_the_network_takes_or_tiled(network, sides, taken):
    network = AnySize(network())
    assert network.sides_for(sides, channels=1) == taken and network.network.training
    assert network(torch.rand(2, 1, *sides)).shape == (2, 1, *sides)


@pytest.mark.parametrize("loss", [torch.nn.L1Loss(), torch.nn.MSELoss(reduction="none"), monai.losses.SSIMLoss(2)])
def test_any_loss_ignores_what_is_not_valid(loss):
    pred, target, valid = (
        torch.rand(2, 1, 24, 24, requires_grad=True),
        torch.rand(2, 1, 24, 24),
        torch.ones(2, 1, 24, 24),
    )
    valid[..., :12] = 0
    Objective([{"loss": loss, "weight": 2}])(pred, target, valid).backward()
    assert not pred.grad[..., :12].any() and pred.grad[..., 12:20].all()


def test_muon_leaves_a_frozen_layer_alone():
    network = torch.nn.Sequential(torch.nn.Conv2d(24, 24, 1).requires_grad_(False), torch.nn.Conv2d(24, 24, 1))
    before = [layer.weight.clone() for layer in network]
    network(torch.rand(1, 24, 2, 2)).sum().backward()
    Muon(network.parameters(), lr=0.1).step()
    assert [torch.equal(layer.weight, then) for layer, then in zip(network, before, strict=True)] == [True, False]


FAULTS = {
    "in_channels must be 2 * context_slices + 1": {"network_def": UNET | {"in_channels": 3}},
    "set out_channels to 1": {"network_def": UNET | {"out_channels": 2}},
    "Set context_slices to 0": {"network_def": NETWORKS["3D"], "context_slices": 1},
    "Turn deep supervision off": {
        "network_def": {"_target_": "DynUNet", **ONE_TO_ONE, "kernel_size": [3] * 3, "strides": [1, 2, 2]}
        | {"upsample_kernel_size": [2, 2], "filters": [2] * 3, "deep_supervision": True}
    },
    "unexpected keyword argument 'depth'": {"network_def": UNET | {"depth": 2}},
    "Cannot locate class or function path: 'UNett'": {"network_def": {"_target_": "UNett"}},
    "must be a torch.nn.Module": {"network_def": {"_target_": "Flip"}},
    "`@nothing` is not defined": {"network_def::widths": "@nothing"},
    "add to `imports`": {"learning_rate": "$math.pi"},
    "The loss SSIMLoss does not work here": {"loss": {"_target_": "SSIMLoss", "spatial_dims": 3}},
    "each of extra_losses is written": {"extra_losses": LOSSES[:1]},
    "The optimiser LBFGS does not work here": {"optimizer": ADAM | {"_target_": "torch.optim.LBFGS"}},
    "must be a torch optimiser": {"optimizer": LOSSES[0]},
    "The inferer SlidingWindowInferer does not work": {
        "inferer": {"_target_": "SlidingWindowInferer", "roi_size": [8] * 3}
    },
    "The metric mine does not work": {"validate::key_metric": {"mine": {"_target_": "MeanAbsoluteError"}}},
    "A handler or metric of the validation": {"validate::handlers": LOSSES[:1]},
    "A handler or metric of the trainer": {"+train::handlers": LOSSES[:1]},
    "A handler, metric or transform": {
        "+train::handlers": [{"_target_": "StatsHandler", "output_transform": "$lambda x: x['lost']"}]
    },
    "The training dataset": {"augmentations": [{"_target_": "RandFlipd", "keys": "picture", "prob": 1}]},
    "Training takes prepared cases": {"train::dataset::data": [{"image": "cbct.nii", "label": "ct.nii"}]},
    "does not follow accumulation_steps": {"train::trainer::accumulation_steps": 2},
    "No handler would keep this run": {"train::handlers": [{"_target_": "StatsHandler"}]},
    "Check the part that it adds to": {"+loss": [1]},
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_part_that_cannot_work_is_refused_in_a_sentence(cli, prepared, overlay, tmp_path, message):
    file = overlay(TINY_NETWORK | FAULTS[message])
    result = cli("train", NAME, "--data", prepared, "--out", tmp_path / "run", "--overlay", file, *as_options(SHORT))
    assert result.status == 2 and message in result.err.splitlines()[-1] and "Traceback" not in result.err
    assert [path.name for path in tmp_path.glob("run/**/*") if path.is_file() and "tfevents" not in path.name] in (
        [],
        [".lock"],
    )


def test_plain_monai_refuses_in_a_sentence_too_and_takes_the_datas_settings(prepared, overlay, tmp_path):
    def run(content, status):
        files = [str(bundles.config_file(bundles.find_bundle(NAME), "train")), str(overlay(content))]
        places = "--dataset_dir", prepared, "--output_dir", tmp_path / "run"
        return run_forked(
            "monai.bundle", "run", "training", "--config_file", repr(files), *places, *as_options(SHORT), status=status
        )[1]

    err = run({"network_def": UNET, "optimizer": ADAM | {"_target_": "torch.optim.LBFGS"}}, 2)
    assert "The optimiser LBFGS" in err and "Traceback" not in err
    err = run({"depth": 4, "network_def": UNET | {"channels": ["@depth"] * 4}}, 0)
    assert "Taking pixel_mm = 6.0 from the prepared data" in err
    config = json.loads((tmp_path / "run/configs/inference.json").read_text())
    assert (config["pixel_mm"], config["crop_size"], config["depth"]) == (6.0, [64, 64], 4)
    convert_wide_patient(tmp_path / "run", tmp_path)


def test_a_gpu_that_runs_no_kernel_is_passed_over(monkeypatch):
    def ones(count, device):
        if device == "cuda:0":
            raise RuntimeError("CUDA error: no kernel image is available for execution on the device")
        return torch.zeros(count) + 1

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", ones)
    assert choose_device() == torch.device("cpu")
    with pytest.raises(cbct2ct.InputError, match="not available here"):
        choose_device("cuda")
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert choose_device() == choose_device("cuda") == torch.device("cuda:1")


def test_without_a_compiler_the_network_stays_as_it_is(monkeypatch, logged):
    def fail(values):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(torch, "compile", lambda function: fail)
    network = torch.nn.Identity()
    assert compiled(network, torch.device("cpu")) is network and "without torch.compile" in logged.text
