"""What cbct2ct 0.1.0 stored, from three generated patients, without its pictures and logs. Never write it again."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
import torch

from cbct2ct.networks import UNet
from cbct2ct.simulation.pairs import simulate_pair
from cbct2ct.simulation.phantoms import generate_patient
from cbct2ct.workflows.convert import convert
from cbct2ct.workflows.evaluate import evaluate
from cbct2ct.workflows.export import export
from cbct2ct.workflows.train import train
from small_jobs import TINY, lopsided, voxels, weights

COUCH_TOP_ROW = 51  # It is rolled, and 0.1.0 left its strip under the back in the image.


@pytest.fixture
def stored(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("0.1.0.zip"), tmp_path)
    return tmp_path


@pytest.mark.parametrize("name", ["run", "zoo/cervical_pelvis"])
def test_a_run_and_its_export_give_the_voxels_that_they_gave(stored, name):
    convert(stored / "pairs" / "test_cbct.nii", bundle=stored / name, out=stored / "again")
    now, then = (voxels(stored / path / "sct.nii.gz") for path in ("again/test_cbct", "converted/test"))
    differs = np.abs(now - then) > 1
    assert set(np.nonzero(differs)[1]) == {COUCH_TOP_ROW} and (now[differs] == -1000).all()


def test_a_stopped_run_resumes_on_its_prepared_data(stored):
    assert not json.loads((stored / "stopped" / "training.json").read_text())["finished"]
    record = train(
        "cervical_pelvis", data=stored / "prepared", out=stored / "stopped", preset="compact", overrides=TINY
    )
    assert record["finished"] and [one["step"] for one in record["validations"]] == [2, 4, 6]
    now, then = (weights(stored / name, "last.pt")["network"] for name in ("stopped", "run"))
    assert all(torch.allclose(now[name], then[name], atol=0.02) for name in then if "running" not in name)


def test_a_run_exports_and_its_results_are_scored(stored):
    metrics = export(stored / "run", out=stored / "new", data=stored / "prepared").metrics
    convert(stored / "pairs", bundle=stored / "run", out=stored / "again")
    then, now = (
        evaluate(stored / name, stored / "prepared").summary()["mae_hu"].mean for name in ("converted", "again")
    )
    assert then == pytest.approx(44.5, abs=0.5) and now == pytest.approx(metrics["test_mae_hu"], abs=0.5)
    assert "test_ssim" not in metrics and "| n/a |" in (stored / "new/cervical_pelvis/README.md").read_text("utf-8")


def test_a_guided_runs_configs_still_name_the_same_steps(stored):
    (stored / "guided" / "models").mkdir()
    untrained = UNet(widths=[32, 64, 96, 128], context_slices=1, residual=False, unshuffle=2, guided=True)
    torch.save(untrained.state_dict(), stored / "guided" / "models" / "model.pt")  # It takes the mean of both scans.
    ct = lopsided(generate_patient("pelvis", 5, spacing_mm=(3, 3, 4), length_mm=100))
    sitk.WriteImage(ct, stored / "ct.nii")
    sitk.WriteImage(
        simulate_pair(ct, 12, pixel_mm=3.0, length_mm=36, severity=0.2, field_radius_mm=215).cbct, stored / "cbct.nii"
    )
    (outcome,) = convert(stored / "cbct.nii", ct=stored / "ct.nii", bundle=stored / "guided", out=stored / "new")
    assert outcome.verdict != "fail" and outcome.record["planning_ct_used"]
