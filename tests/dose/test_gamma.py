import json

import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage

import dicom_files
import rt_files as rt
from cbct2ct.dose.analysis.gamma import Criterion, gamma_index
from cbct2ct.workflows.gamma import parse_criteria
from small_jobs import run_module


def hill(x, y, z):
    return 60 * np.exp(-((x - 3) ** 2 / 600 + y**2 / 300 + (z + 2) ** 2 / 400))


def gammas(*arguments, **options):
    return sitk.GetArrayFromImage(gamma_index(*arguments, **options).image)


@pytest.mark.parametrize("local", [False, True])
def test_a_sloping_dose_has_its_analytic_gamma_on_another_grid(local):
    def slope(x, y, z):
        return 50 + 0.3 * x - 0.4 * y + 0.5 * z

    reference = rt.dose_image(slope, size=(9, 9, 7))
    evaluated = rt.dose_image(lambda *at: slope(*at) + 1.7, spacing=(3.1, 1.7, 2.3), centre=(0.4, 0.3, -0.9))
    tolerance_gy = 0.02 * (sitk.GetArrayFromImage(reference) if local else 80)
    found = gammas(
        reference, dicom_files.as_position(evaluated, "FFP"), Criterion(2, 3), local=local, normalisation_gy=80
    )
    assert np.abs(found - 1.7 / np.sqrt(tolerance_gy**2 + 0.5 * 3**2)).max() < 1e-3


@pytest.mark.parametrize("seed", range(6))
def test_rough_doses_match_an_exhaustive_search(seed):
    rng, depth = np.random.default_rng(seed), (1, 4)[seed % 2]
    values, wanted = rng.uniform(10, 12, (2, depth, 5, 5))
    images = [
        rt.dose_image(lambda *_, each=each: each, size=(5, 5, depth), spacing=(2, 2, 2)) for each in (wanted, values)
    ]
    fine = np.stack(np.meshgrid(*(np.linspace(0, n - 1, 24 * (n - 1) + 1) for n in values.shape), indexing="ij"))
    fine_gy = ndimage.map_coordinates(values, fine, order=1)
    found = gammas(*images, Criterion(3, 2))
    for at in list(np.ndindex(values.shape))[::3]:
        squared = ((fine.T - at) ** 2).sum(-1).T + ((fine_gy - wanted[at]) / (0.03 * wanted.max())) ** 2
        assert -0.06 < found[at] - min(np.sqrt(squared.min()), 2) < 0.01


def test_points_beyond_the_other_grid_are_counted_and_fail():
    flat = rt.dose_image(lambda *_: 2.0, size=(10, 4, 4), spacing=(5, 5, 5))
    result = gamma_index(flat, flat[:7], Criterion(2, 2))
    assert (result.points, result.outside_points, result.pass_percent) == (160, 48, 70)


def test_the_command_runs_the_papers_criteria_and_writes_maps(cli, tmp_path):
    first = rt.saved(rt.dose(rt.dose_image(hill)), tmp_path / "a.dcm")
    sitk.WriteImage(rt.dose_image(lambda *at: 1.05 * hill(*at), centre=(1, 1, 1)), tmp_path / "b.mha")
    command = ["gamma", first, tmp_path / "b.mha", "--map", tmp_path / "map.nii.gz", "--json"]
    result = json.loads(cli(*command).out)
    rates = [one["pass_percent"] for one in result["results"]]
    assert [one["criterion"] for one in result["results"]] == ["2%/2 mm", "3%/2 mm", "3%/3 mm"]
    assert result["pass_percent"] == rates[0] < rates[1] <= rates[2]
    written = sitk.GetArrayFromImage(sitk.ReadImage(tmp_path / "map_2pct_2mm.nii.gz"))
    assert (
        (written >= 0).sum()
        == result["points"]
        == (sitk.GetArrayFromImage(rt.dose_image(hill)) >= 0.1 * result["normalisation_gy"]).sum()
    )
    assert 100 * (written[written >= 0] <= 1).mean() == pytest.approx(rates[0], abs=0.05)
    assert "--overwrite" in cli(*command).err
    assert "one of the inputs" in cli(*command[:3], "--criteria", "2/2", "--map", tmp_path / "b.mha", "--overwrite").err


def test_two_frames_need_their_registration(cli, tmp_path):
    first = rt.saved(rt.dose(rt.dose_image(hill)), tmp_path / "a.dcm")
    moved = rt.dose_image(lambda x, y, z: hill(x - 200, y, z), centre=(200, 0, 0))
    second = rt.saved(rt.dose(moved, frame="cbct"), tmp_path / "b.dcm")
    matrix = np.eye(4)
    matrix[0, 3] = -200
    registration = rt.saved(
        dicom_files.registration({"cbct": matrix, "ct": np.eye(4)}, registered="ct"), tmp_path / "reg"
    )
    sitk.WriteTransform(sitk.TranslationTransform(3, (-200, 0, 0)), tmp_path / "rigid.tfm")
    sitk.WriteTransform(sitk.ScaleTransform(3, (-1, 1, 1)), tmp_path / "mirror.tfm")
    for link in (registration, tmp_path / "rigid.tfm"):
        assert json.loads(cli("gamma", first, second, "--transform", link, "--json").out)["pass_percent"] == 100
    for options, message in [
        ([], "different frames"),
        (["--transform", "same"], "do not overlap"),
        (["--transform", tmp_path / "mirror.tfm"], "not rigid"),
        (["--transform", first], "0 registrations"),
    ]:
        result = cli("gamma", first, second, *options)
        assert result.status == 2 and message in result.err


def test_wrong_calls_are_refused_and_two_patients_warned_of(cli, tmp_path):
    image = rt.dose_image(hill)
    plan, beam, empty, other = (
        rt.saved(dataset, tmp_path / f"{n}.dcm")
        for n, dataset in enumerate(
            [rt.dose(image), rt.dose(image, beam=1), rt.dose(image * 0), rt.dose(image, patient="B")]
        )
    )
    for arguments, message in [
        ([plan, beam], "single beam"),
        ([empty, plan], "reaches the cut-off"),
        ([plan, plan, "--criteria", "2"], "no gamma criterion"),
        ([plan, plan, "--criteria", "0/2"], "above 0"),
        ([plan, plan, "--cutoff", "120"], "0 to 100"),
    ]:
        result = cli("gamma", *arguments)
        assert result.status == 2 and message in result.err
    result = cli("gamma", plan, other, "--transform", "same")
    assert result.status == 0 and "different patient IDs" in result.err and "Global" in result.out


def test_criteria_as_people_type_them():
    assert parse_criteria(["3%/2mm", "1.5 % / 2 MM; 3/3", "2/2,3/2"]) == [(3, 2), (1.5, 2), (3, 3), (2, 2)]


@pytest.mark.parametrize("command", ["gamma", "dvh"])
def test_no_torch_is_imported(tmp_path, command):
    sitk.WriteImage(rt.dose_image(hill), tmp_path / "dose.nii")
    sitk.WriteImage(rt.dose_image(hill) > 30, tmp_path / "mask.nii")
    _, err = run_module("cbct2ct", command, tmp_path / "dose.nii", tmp_path / "mask.nii", flags=["-X", "importtime"])
    assert " cbct2ct.dose" in err and " torch\n" not in err
