"""What cbct2ct 0.2.0 stored, as `store.py` made it. Its pages and largest images were emptied."""

import json
import shutil
from itertools import starmap
from pathlib import Path
from pydoc import locate

import monai.bundle
import numpy as np
import pytest
import SimpleITK as sitk
import torch

import cbct2ct
from cbct2ct.registration import deformable, waves
from cbct2ct.workflows.convert import convert
from cbct2ct.workflows.evaluate import evaluate
from cbct2ct.workflows.export import export
from cbct2ct.workflows.prepare import prepare
from cbct2ct.workflows.train import train
from forked import run_forked
from small_jobs import COARSE, TINY, as_options, voxels, weights

STEPS = TINY | {"epoch_steps": 12}
GUIDED = {"pixel_mm": 6.0, "patch_size": 16, "network_def::widths": [4, 8], "stage_epochs": [1], "epoch_steps": 4}
# Today's deformable fit is closer, so a stored result comes back only with the settings that it was made with.
FIT_OF_0_2_0 = {"STRIDE": 1.4, "MOMENTUM": 0, "NOISE_INTENSITY": 0.015, "EDGE_VOXELS": 0.4, "OUTLIER_SHARE": 0.25}
FIT_OF_0_2_0 |= {"FLAT_VARIANCE": 0.006, "SHADING_MM": 6.5}
FIT_OF_0_2_0["LEVELS"] = [*starmap(deformable.Level, [(8, 16, 24, 1000, 6), (4, 10, 14, 100, 8), (2, 8, 9, 8, 6)])]


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).with_name("0.2.0.zip"), tmp_path)
    monkeypatch.chdir(tmp_path)


def differences_hu(now, then):
    images = [sitk.ReadImage(Path(folder, "sct.nii.gz")) for folder in (now, then)]
    assert images[0].IsSameImageGeometryAs(images[1], 1e-4)
    return np.abs(voxels(Path(now, "sct.nii.gz")) - voxels(Path(then, "sct.nii.gz")))


def assert_same_guided_result(now, then):
    """But for the fill and the couch's side, which have since been mended. The rigid fit differs by a hair."""
    from_cbct = voxels(Path(then, "source.nii.gz")) == 1
    from_cbct[:, round(0.6 * from_cbct.shape[1]) :] = False
    difference_hu = differences_hu(now, then)[from_cbct]
    assert (np.quantile(difference_hu, [0.99, 0.999]) <= [2, 7]).all() and difference_hu.mean() < 0.1


def assert_same_weights(now, then, atol):
    now, then = (weights(Path(name), "last.pt")["network"] for name in (now, then))
    assert all(torch.allclose(now[name], then[name], atol=atol) for name in then if "running" not in name)


def test_the_default_bundle_gives_a_like_result_and_all_of_its_record():
    (outcome,) = convert("phantom", out="now")
    assert (
        np.median(differences_hu(outcome.folder, "shipped/phantom")[voxels(outcome.folder / "sct.nii.gz") > -300]) < 8
    )
    then = json.loads(Path("shipped/phantom/result.json").read_text())
    assert then["verdict"] == outcome.verdict
    assert then.keys() <= json.loads((outcome.folder / "result.json").read_text()).keys()


@pytest.mark.parametrize("name", ["run", "zoo/cervical_pelvis"])
def test_a_run_and_its_export_give_the_voxels_that_they_gave(name):
    for outcome in convert("pairs", bundle=name, out="now"):
        assert differences_hu(outcome.folder, f"converted/{outcome.case}").max() <= 1


@pytest.mark.parametrize("name", ["guided_run", "zoo/ct_guided"])
def test_a_guided_run_and_its_export_give_the_voxels_that_they_gave(name, monkeypatch):
    for constant, value in FIT_OF_0_2_0.items():
        monkeypatch.setattr(deformable, constant, value)
    monkeypatch.setattr(waves, "GRAIN_MM", 8.0)
    assert_same_guided_result(convert("phantom", bundle=name, out="now")[0].folder, "guided/phantom")


@pytest.mark.filterwarnings("ignore:parsing config_file")
def test_plain_monai_runs_and_loads_an_export_and_leaves_it_unchanged():
    before = {path: path.read_bytes() for path in Path("zoo").rglob("*.json")}
    for name, scans in {"cervical_pelvis": "pairs", "ct_guided": "phantom"}.items():
        options = "--config_file", f"zoo/{name}/configs/inference.json", "--dataset_dir", scans, "--output_dir", name
        run_forked("monai.bundle", "run", "inference", *options)
        loaded = monai.bundle.load(name, bundle_dir="zoo").state_dict()
        assert all(torch.equal(value, loaded[key]) for key, value in weights(Path("zoo", name)).items())
    assert differences_hu("cervical_pelvis/test", "converted/test").max() <= 1
    assert (
        differences_hu("ct_guided/phantom", convert("phantom", bundle="zoo/ct_guided", out="now")[0].folder).max() <= 1
    )
    assert before == {path: path.read_bytes() for path in before}


def test_plain_monai_prepares_and_trains_by_a_copy_of_a_stock_bundle():
    root = Path(shutil.copytree("run", "mine", ignore=shutil.ignore_patterns("configs", "models", "training.json")))
    shutil.copytree("stock/cervical_pelvis/configs", root / "configs")
    files = repr([f"mine/configs/{name}.yaml" for name in ("train", "compact")])
    options = "--config_file", files, "--dataset_dir", "data", *as_options(STEPS)
    run_forked("monai.bundle", "run", "prepare", *options, "--source", "pairs")
    run_forked("monai.bundle", "run", "training", *options, "--output_dir", "again")
    assert np.allclose(voxels("data/train/ct.nii"), voxels("prepared/train/ct.nii"), atol=1e-5)
    train("cervical_pelvis", data="prepared", out="today", preset="compact", overrides=STEPS)
    assert_same_weights("again", "today", atol=0.02)
    assert convert("pairs/test_cbct.nii.gz", bundle="again", out="now")[0].status == "done"


def test_a_stopped_run_resumes_on_its_prepared_data():
    assert not json.loads(Path("stopped/training.json").read_text())["finished"]
    record = train("cervical_pelvis", data="prepared", out="stopped", preset="compact", overrides=STEPS)
    assert record["finished"] and [one["step"] for one in record["validations"]] == [12, 24, 36]
    assert_same_weights("stopped", "run", atol=0.02)
    assert differences_hu(convert("pairs", bundle="stopped", out="now")[2].folder, "converted/test").mean() < 0.5


def test_prepared_data_trains_and_a_run_is_fine_tuned():
    tuning = GUIDED | {"initial_run": "guided_run", "learning_rate": 1e-9}
    train("ct_guided", data="guided_prepared", out="tuned", overlays=["finetune"], overrides=tuning)
    assert_same_weights("tuned", "guided_run", atol=1e-5)


def test_a_guided_run_still_trains_by_its_own_config():
    assert train("guided_run", data="guided_prepared", out="guided_run").finished
    assert train("guided_run", data="guided_prepared", out="again").steps == 4


def test_a_run_exports_and_its_results_are_scored():
    then = json.loads(Path("evaluation/evaluation.json").read_text())
    assert export("run", out="new", data="prepared").metrics["test_mae_hu"] == pytest.approx(then["mae_hu"], abs=0.1)
    assert evaluate(Path("converted"), Path("prepared"), out=Path("evaluation")).summary()["mae_hu"].count == 1
    now = json.loads(Path("evaluation/evaluation.json").read_text())
    assert (
        now["mae_hu"] == pytest.approx(then["mae_hu"]) and now["notes"] == then["notes"] and then.keys() <= now.keys()
    )


def test_a_rerun_into_stored_folders_loses_nothing():
    before = Path("converted/test/sct.nii.gz").read_bytes()
    assert not any(outcome.error for outcome in convert("pairs", bundle="run", out="converted"))
    assert before in [path.read_bytes() for path in Path("converted").rglob("sct.nii.gz")]
    splits = prepare("pairs", bundle="cervical_pelvis", out="prepared", overrides=COARSE).splits
    assert splits == {name: name for name in ("train", "val", "test")}


def test_a_dose_estimate_keeps_its_frame(cli):
    (estimate,) = Path("dose").glob("*/dose_estimate.nii.gz")
    assert json.loads(cli("gamma", estimate, estimate, "--json").out)["pass_percent"] == 100
    assert "only one of them names" in cli("gamma", estimate, shutil.copy(estimate, "bare.nii.gz")).err


def test_the_python_paths_of_its_manual_still_lead_to_the_jobs():
    for name in ("convert", "prepare", "train", "evaluate", "export", "register", "simulate", "gamma", "compare_dose"):
        assert locate(f"cbct2ct.workflows.{name}.{name}") is getattr(cbct2ct, name)
    assert locate("cbct2ct.workflows.doses.dvh") is cbct2ct.dvh
    for path in (
        "registration.alignment.align",
        "outlines.resolve_method",
        "outlines.find_body",
        "masks.body.body_mask",
    ):
        assert callable(locate(f"cbct2ct.{path}"))
