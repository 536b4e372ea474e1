"""The real package, with a tiny model in place of its published weights: `pytest -m real_totalsegmentator`."""

import json
import os
import shutil
import socket
import subprocess
import sys

import pytest
import SimpleITK as sitk

from cbct2ct.io.totalsegmentator import TASKS

pytestmark = pytest.mark.real_totalsegmentator

# Loaded by every Python process that the test starts, nnU-Net's workers included. It records and stops any use of
# the network, and answers a download with the tiny model.
WATCHER = """
import io, os, sys

def record(line):
    with open(os.environ["WATCH_LOG"], "a") as log:
        print(line, file=log)

def watch(event, arguments):
    lookup = event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr")
    if lookup or event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        record("network")
        raise PermissionError(event)

record("started")
sys.addaudithook(watch)

if "fetch" in sys.orig_argv:
    import requests

    def get(url, **options):
        response = requests.Response()
        response.status_code = 200
        response.raw = open(os.path.join(os.environ["WATCH_ZIPS"], url.rpartition("/")[2]), "rb")
        return response

    requests.get = get
"""


def write_tiny_model(folder, trainer):
    """A two-stage U-Net, set by hand to give label 1 above -500 HU and label 2 above 500 HU."""
    import torch
    from nnunetv2.utilities.get_network_from_plans import get_network_from_plans

    arguments = {
        "n_stages": 2,
        "features_per_stage": [1, 1],
        "conv_op": "torch.nn.Conv3d",
        "kernel_sizes": [[1, 1, 1]] * 2,
        "strides": [[1, 1, 1], [2, 2, 2]],
        "n_conv_per_stage": [1, 1],
        "n_conv_per_stage_decoder": [1],
        "conv_bias": True,
    }
    name = "dynamic_network_architectures.architectures.unet.PlainConvUNet"
    network = get_network_from_plans(name, arguments, ["conv_op"], 1, 3, allow_init=False, deep_supervision=False)
    with torch.no_grad():
        for parameter in network.parameters():
            parameter.zero_()
        network.encoder.stages[0][0].convs[0].conv.weight.fill_(1)
        network.decoder.stages[0].convs[0].conv.weight.fill_(1)
        network.decoder.seg_layers[0].weight.view(-1).copy_(torch.tensor([0, 10, 20]))
        network.decoder.seg_layers[0].bias.copy_(torch.tensor([0, 5, 0]))

    configuration = {
        "data_identifier": "nnUNetPlans_3d_fullres",
        "preprocessor_name": "DefaultPreprocessor",
        "batch_size": 1,
        "patch_size": [32, 64, 64],
        "spacing": [1.5] * 3,
        "normalization_schemes": ["CTNormalization"],
        "use_mask_for_norm": [False],
        "architecture": {"network_class_name": name, "arch_kwargs": arguments, "_kw_requires_import": ["conv_op"]},
    }
    for kind in ("data", "seg", "probabilities"):
        configuration[f"resampling_fn_{kind}"] = "resample_data_or_seg_to_shape"
        configuration[f"resampling_fn_{kind}_kwargs"] = {"is_seg": kind == "seg", "order": 1}
    levels = {"mean": 0, "std": 1000, "percentile_00_5": -1000, "percentile_99_5": 1000}
    plans = {
        "dataset_name": folder.name,
        "plans_name": "nnUNetPlans",
        "image_reader_writer": "NibabelIOWithReorient",
        "transpose_forward": [0, 1, 2],
        "transpose_backward": [0, 1, 2],
        "label_manager": "LabelManager",
        "foreground_intensity_properties_per_channel": {"0": levels},
        "configurations": {"3d_fullres": configuration},
    }
    labels = {"background": 0, "body_trunc": 1, "body_extremities": 2}
    model = folder / f"{trainer}__nnUNetPlans__3d_fullres"
    (model / "fold_0").mkdir(parents=True)
    (model / "plans.json").write_text(json.dumps(plans))
    (model / "dataset.json").write_text(
        json.dumps({"channel_names": {"0": "CT"}, "labels": labels, "file_ending": ".nii.gz"})
    )
    checkpoint = {
        "network_weights": network.state_dict(),
        "trainer_name": trainer,
        "init_args": {"configuration": "3d_fullres"},
        "inference_allowed_mirroring_axes": None,
    }
    torch.save(checkpoint, model / "fold_0" / "checkpoint_final.pth")


@pytest.fixture
def watch_log(tmp_path, monkeypatch):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text(WATCHER)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    monkeypatch.setenv("WATCH_LOG", str(tmp_path / "watch.log"))
    monkeypatch.setenv("WATCH_ZIPS", str(tmp_path))
    monkeypatch.setenv("TOTALSEG_HOME_DIR", str(tmp_path / "home"))
    monkeypatch.delenv("TOTALSEG_WEIGHTS_PATH", raising=False)
    return tmp_path / "watch.log"


def test_the_watcher_sees_a_connection(watch_log):
    with socket.create_server(("127.0.0.1", 0)) as server:
        subprocess.run([sys.executable, "-c", f"import socket; socket.socket().connect({server.getsockname()})"])
    assert watch_log.read_text().split() == ["started", "network"]


@pytest.mark.parametrize("task", TASKS)
def test_fetching_and_masking(cli, make_scene, watch_log, tmp_path, task):
    from totalsegmentator.map_tasks_config import TASK_CONFIGS, TASK_ID_WEIGHTS_CONFIGS

    theirs = TASK_CONFIGS[task]["sub_modes"]["default"]
    folder = TASK_ID_WEIGHTS_CONFIGS[theirs["task_id"]]["foldername"]
    assert TASKS[task] == (theirs["task_id"], folder, theirs["trainer"])
    write_tiny_model(tmp_path / "built" / folder, theirs["trainer"])
    shutil.make_archive(str(tmp_path / folder), "zip", tmp_path / "built")
    fetched = cli("fetch-weights", "--task", task)
    assert fetched.status == 0, fetched.err

    # Off-centre, tilted and in another axis order, so that any slip of geometry shows.
    scene = make_scene((2.0, 2.5, 4.0), (90, 56, 12))
    trunk, limb = scene.column(-30, 10, 50, 40), scene.column(58, -25, 24)
    scene.hu[:] = -1000
    scene.hu[trunk], scene.hu[limb] = 0, 700
    image = scene.image()
    image.SetDirection(sitk.Euler3DTransform((0, 0, 0), 0.03, -0.02, 0.04).GetMatrix())
    sitk.WriteImage(sitk.DICOMOrient(image, "PIR"), tmp_path / "scan.mha")
    watch_log.unlink()
    result = cli("mask", tmp_path / "scan.mha", "--out", tmp_path / "body.mha", "--mask", f"totalsegmentator:{task}")

    assert result.status == 0, result.err
    body = sitk.GetArrayFromImage(sitk.DICOMOrient(sitk.ReadImage(tmp_path / "body.mha"), "LPS")) > 0
    assert body[scene.column(58, -25, 21)].all()
    assert 2 * (body & (trunk | limb)).sum() / (body.sum() + (trunk | limb).sum()) > 0.98
    events = watch_log.read_text().split()
    assert events.count("started") > 1  # The workers were watched too.
    assert "network" not in events
    assert not (tmp_path / "home" / "config.json").exists()
