"""`convert` with a planning CT: the shipped weights, the fill beyond the field, and the verdict."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
import torch
from scipy import ndimage

import dicom_files
from cbct2ct.errors import InputError
from cbct2ct.io.images import Scan
from cbct2ct.masks.body import body_mask
from cbct2ct.planning_ct.cache import PlanningCTCache
from cbct2ct.simulation.pairs import simulate_pair
from cbct2ct.simulation.phantoms import generate_patient
from cbct2ct.store import bundles
from cbct2ct.workflows.convert import convert
from cbct2ct.workflows.export import export
from cbct2ct.workflows.prepare import prepare
from cbct2ct.workflows.train import train
from small_jobs import ball, constant_bundle, lopsided, mirrored, voxels, with_ball


@pytest.fixture(scope="module")
def ct():
    ct = lopsided(generate_patient("pelvis", 5, spacing_mm=(2.0, 2.0, 4.0), length_mm=130))
    ct.SetOrigin(np.add(ct.GetOrigin(), (30, -120, 500)))
    return sitk.Round(ct)


@pytest.fixture(scope="module")
def day(ct):
    return simulate_pair(ct, 11, pixel_mm=1.25, length_mm=54, severity=0.6, field_radius_mm=215, motion_mm=3)


@pytest.fixture(scope="module")
def narrow(ct):
    return simulate_pair(ct, 12, pixel_mm=2.0, length_mm=48, severity=0.6, field_radius_mm=115)


def run(folder, cbct, ct, **options):
    folder.mkdir(exist_ok=True)
    for name, image in {"cbct": cbct, "ct": ct}.items():
        sitk.WriteImage(image, folder / f"{name}.nii")
    (outcome,) = convert(folder / "cbct.nii", ct=folder / "ct.nii", out=folder / "out", **options)
    assert not outcome.error, outcome.error
    return outcome


def result_on(outcome, grid, name="sct"):
    image = sitk.ReadImage(outcome.folder / f"{name}.nii.gz", sitk.sitkFloat32)
    return sitk.GetArrayFromImage(sitk.Resample(image, grid, sitk.Transform(), sitk.sitkNearestNeighbor, -1000))


def verdicts(outcome):
    return {check["name"]: check["verdict"] for check in outcome.record["checks"]}


@pytest.fixture(scope="module")
def plain(day, ct, tmp_path_factory):
    return run(tmp_path_factory.mktemp("plain"), day.cbct, ct)


def test_the_shipped_weights_are_small_and_need_no_training(day, plain):
    assert bundles.weights_file(bundles.find_bundle("ct_guided")).stat().st_size < 8e6
    truth, sct = sitk.GetArrayFromImage(day.ct), result_on(plain, day.ct)
    body = np.abs(truth) < 150
    assert (plain.record["bundle"], plain.verdict != "fail") == ("ct_guided", True)
    assert np.abs(sct - truth)[body].mean() < 15 < np.abs(sitk.GetArrayFromImage(day.cbct) - truth)[body].mean() / 3


def test_anatomy_comes_from_the_cbct_and_not_from_the_planning_ct(day, ct, plain, tmp_path):
    today, planned, gas = (-95, 50, 0), (95, 50, 0), (0, -40, 0)
    cbct = with_ball(with_ball(day.cbct, today, 12, plus_hu=100), gas, 12, to_hu=-850)
    changed = run(tmp_path, cbct, with_ball(ct, day.cbct_to_ct.TransformPoint(planned), 12, plus_hu=250))
    sct = result_on(changed, day.ct)
    change = sct - result_on(plain, day.ct)
    assert change[ball(day.ct, today, 12)].mean() > 70
    assert change[ball(day.ct, planned, 12)].mean() < 75
    assert sct[ball(day.ct, gas, 9)].mean() < -900


def test_the_map_of_doubt_marks_most_of_what_is_wrong_and_little_else(ct, tmp_path):
    rough = simulate_pair(ct, 16, pixel_mm=1.25, length_mm=36, severity=0.9, motion_mm=3, restless=True)
    outcome, truth = run(tmp_path, rough.cbct, ct), sitk.GetArrayFromImage(rough.ct)
    body = ndimage.binary_fill_holes(truth > -200, axes=(1, 2)) & (result_on(outcome, rough.ct, "source") == 1)
    wrong, marked = (
        body & (np.abs(result_on(outcome, rough.ct) - truth) > 100),
        result_on(outcome, rough.ct, "doubt") > 0,
    )
    assert wrong.sum() > 200 and marked[wrong].mean() > 0.5 and marked[body].mean() < 0.08
    assert '"kind": "doubt"' in (outcome.folder / "report.html").read_text()


def test_metal_and_bolus_stay_and_the_couch_goes(day, ct, tmp_path):
    values, truth = sitk.GetArrayFromImage(day.cbct), sitk.GetArrayFromImage(day.ct)
    middle, skin = values.shape[2] // 2, (truth[len(truth) // 2, :, values.shape[2] // 2] > -500).argmax()
    slab = np.zeros(values.shape, bool)
    slab[3:-3, skin - 7 : skin + 5, middle - 25 : middle + 25] = True
    slab &= truth < -500
    values[slab] = np.median(values[np.abs(truth) < 50])
    cbct = sitk.GetImageFromArray(values)
    cbct.CopyInformation(day.cbct)
    outcome = run(tmp_path, with_ball(cbct, (60, -30, 0), 7, to_hu=7000), ct)
    sct = result_on(outcome, day.ct)
    assert np.median(sct[slab]) > -200 and (sct[ball(day.ct, (60, -30, 0), 4)] == 7000).all()
    assert verdicts(outcome)["metal"] == "warn"
    back = np.flatnonzero((np.abs(truth) < 150).sum(axis=(0, 2)) > 0.15 * truth[:, 0].size)[-1] + 16
    assert truth[:, back:].max() > -600 and sct[:, back:].max() == -1000


@pytest.mark.parametrize("axes", ["LPS", "RAI", "SLP"])
def test_the_planning_ct_fills_in_round_a_narrow_field(narrow, ct, tmp_path, axes):
    cbct = sitk.DICOMOrient(narrow.cbct, axes)
    outcome = run(tmp_path, cbct, ct)
    sct = sitk.ReadImage(outcome.folder / "sct.nii.gz")
    first = sct.TransformPhysicalPointToContinuousIndex(cbct.GetOrigin())
    assert first == pytest.approx(np.round(first), abs=1e-3) and min(first) >= 0
    assert (*sct.GetSpacing(), *sct.GetDirection()) == pytest.approx((*cbct.GetSpacing(), *cbct.GetDirection()))
    truth = sitk.GetArrayFromImage(sitk.Resample(ct, sct, narrow.cbct_to_ct, sitk.sitkLinear, -1000))
    values, source, soft = sitk.GetArrayFromImage(sct), voxels(outcome.folder / "source.nii.gz"), np.abs(truth) < 150
    assert soft.sum() * np.prod(sct.GetSpacing()) > 0.7 * (np.abs(voxels(tmp_path / "ct.nii")) < 150).sum() * 16
    assert (source[ball(sct, (0, 0, 0), 15)] == 1).all() and (source[ball(sct, (135, 0, 0), 5)] == 2).all()
    doubt = voxels(outcome.folder / "doubt.nii.gz")
    assert (doubt[ball(sct, (108, 0, 0), 3)] == 3).all() and not doubt[ball(sct, (135, 0, 0), 5)].any()
    for origin in (1, 2):
        assert abs(np.median((values - truth)[soft & (source == origin)])) < 8
    assert verdicts(outcome)["truncation"] == "warn" and outcome.verdict == "warn"


def test_a_papers_bundle_is_extended_only_by_a_ct_that_is_given(narrow, ct, identity, tmp_path):
    given = run(tmp_path / "patient", narrow.cbct, ct, bundle=identity, overrides={"extend_mm": 0})
    (found,) = convert(tmp_path / "patient" / "cbct.nii", bundle=identity, out=tmp_path / "alone")
    sizes = [sitk.ReadImage(outcome.folder / "sct.nii.gz").GetSize() for outcome in (given, found)]
    assert sizes[1] == narrow.cbct.GetSize() and sizes[0][0] > sizes[1][0] and sizes[0][2] == sizes[1][2]
    assert (
        found.verdict == "fail"
        and "has no data and is not air" in found.message
        and not (found.folder / "source.nii.gz").exists()
    )


def test_the_slanted_end_of_the_planning_ct_leaves_no_hole(narrow, ct, tmp_path):
    end = ct.TransformPhysicalPointToIndex(narrow.cbct_to_ct.TransformPoint((0, 0, 8)))[2]
    outcome = run(tmp_path, narrow.cbct, ct[:, :, :end])
    from_ct = np.count_nonzero(voxels(outcome.folder / "source.nii.gz") == 2, axis=(1, 2))
    assert from_ct[-1] == 0 and from_ct[from_ct > 0][-4:].min() > 0.7 * np.median(from_ct[from_ct > 0])


@pytest.mark.parametrize("clean_air", [False, True])
def test_weight_loss_shows_by_gantry_angle(day, tmp_path, clean_air):
    truth = sitk.GetArrayFromImage(day.ct)
    cbct = sitk.Mask(day.cbct, body_mask(day.cbct), -1000) if clean_air else day.cbct
    left_skin = np.flatnonzero(truth[len(truth) // 2, truth.shape[1] // 2] > -500)[-1]
    skin_mm = day.ct.TransformIndexToPhysicalPoint((int(left_skin), 0, 0))[0]
    fatter = sitk.Maximum(day.ct, with_ball(day.ct * 0 - 1000, (skin_mm - 45, 0, 0), 65, to_hu=-100))
    outcome = run(tmp_path, cbct, fatter)
    change = outcome.record["depth_change"]
    at = {angle: change["gantry_deg"].index(angle) for angle in (90, 270)}
    assert change["outline_mm"][at[90]] == pytest.approx(-19, abs=3) and abs(change["outline_mm"][at[270]]) < 2
    assert change["water_equivalent_mm"][at[90]] == pytest.approx(-17, abs=4)
    assert verdicts(outcome)["outline_change"] == verdicts(outcome)["depth_change"] == "warn"


@pytest.fixture
def export_folder(narrow, ct, tmp_path):
    dicom_files.write_series(tmp_path / "in" / "a", narrow.cbct)
    dicom_files.write_series(tmp_path / "in" / "b", ct, kind="ct")
    return tmp_path / "in"


@pytest.mark.parametrize("frame", ["cbct", "ct"])
@pytest.mark.usefixtures("shared_steps")
def test_an_export_goes_from_dicom_to_dicom_in_either_frame(
    cli, dicom_errors, export_folder, narrow, ct, tmp_path, frame
):
    result = cli("convert", export_folder, "--out", tmp_path / "out", "--frame", frame)
    (folder,) = (tmp_path / "out").glob("*/dicom")
    written = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(folder)), sitk.sitkFloat32)
    assert result.status == 0 and written.GetDirection() == (1, 0, 0, 0, 1, 0, 0, 0, 1)
    assert pydicom.dcmread(next(folder.iterdir())).FrameOfReferenceUID == dicom_files.uid_of("ID-4711", frame, "frame")
    dicom_files.assert_same_image(written, sitk.ReadImage(folder.parent / "sct.nii.gz"), hu=0.5, mm=0.01)
    to_ct = narrow.cbct_to_ct if frame == "cbct" else sitk.Transform()
    truth = sitk.GetArrayFromImage(sitk.Resample(ct, written, to_ct, sitk.sitkLinear, -1000))
    assert np.median(np.abs(sitk.GetArrayFromImage(written) - truth)[truth > 300]) < 60
    assert dicom_errors(next(folder.iterdir())) == []


@pytest.mark.usefixtures("shared_steps")
def test_a_mirrored_scan_fails_and_gets_dicom_only_if_the_user_insists(cli, narrow, ct, tmp_path):
    cbct = dicom_files.write_series(tmp_path / "a", narrow.cbct)
    command = [
        "convert",
        cbct,
        "--ct",
        dicom_files.write_series(tmp_path / "b", mirrored(ct), kind="ct"),
        "--out",
        tmp_path / "out",
    ]
    result = cli(*command)
    (record,) = (tmp_path / "out").glob("*/result.json")
    assert (result.status, json.loads(record.read_text())["verdict"]) == (1, "fail") and "mirrored" in result.err
    page = (record.parent / "report.html").read_text()
    assert page.index("One scan is mirrored") < page.index("<canvas") and not list(tmp_path.glob("out/*/dicom"))
    assert cli(*command).status == 1  # A rerun does not forget the verdict.
    assert cli(*command, "--insist").status == 1
    assert pydicom.dcmread(next(record.parent.glob("dicom/*"))).SeriesDescription.startswith("FAILED")


def test_another_patient_id_fails_and_never_gets_dicom(cli, narrow, ct, tmp_path):
    cbct = dicom_files.write_series(tmp_path / "a", narrow.cbct)
    other = dicom_files.write_series(tmp_path / "b", ct, kind="ct", patient="ID-0815")
    result = cli("convert", cbct, "--ct", other, "--out", tmp_path / "out", "--insist")
    record = json.loads(next(tmp_path.glob("out/*/result.json")).read_text())
    assert (result.status, record["verdict"], record["planning_ct_used"]) == (1, "fail", False)
    assert (
        "patient IDs" in record["reasons"][0] and "ID-0815" not in result.err and not list(tmp_path.glob("out/*/dicom"))
    )


@pytest.mark.usefixtures("shared_steps")
def test_wrong_calls_are_refused(cli, export_folder, identity, ct, tmp_path, monkeypatch):
    cbct, out = export_folder / "a", tmp_path / "out"
    sitk.WriteImage(ct, tmp_path / "ct.nii")
    for arguments, message in [
        ([cbct], "--ct"),
        ([cbct, export_folder / "b"], "Give a planning CT with --ct"),
        ([export_folder, "--overwite"], "Did you mean --overwrite?"),
        ([tmp_path / "ct.nii", "--ct", shutil.copy(tmp_path / "ct.nii", tmp_path / "cbct.nii")], "are swapped"),
        ([export_folder, "--frame", "room"], "cbct or ct"),
        ([export_folder, "--extend_mm", "-5"], "0 or more"),
        ([cbct, "--bundle", identity, "--frame", "ct"], "needs a planning CT"),
        ([cbct, "--bundle", identity, "--frame", "ct", "--ct", tmp_path / "ct.nii", "--insist"], "no DICOM frame"),
        ([export_folder, "--bundle", "ct_guided", "--bundle", constant_bundle(tmp_path / "b")], "must share"),
    ]:
        result = cli("convert", *arguments, "--out", out)
        assert result.status == 2 and message in result.err and not list(out.glob("*/sct*")), message
    monkeypatch.setattr("cbct2ct.planning_ct.placement.limits", SimpleNamespace(MAX_VOXELS=1000))
    assert "--extend_mm" in cli("convert", export_folder, "--out", out).err


def test_it_trains_on_planning_cts_alone_and_exports(cli, tmp_path):
    for seed in range(3):
        sitk.WriteImage(generate_patient("head", seed, spacing_mm=(4, 4, 4), length_mm=40), tmp_path / f"ct{seed}.nii")
    (tmp_path / "cts.csv").write_text("ct,split\nct0.nii,train\nct1.nii,train\nct2.nii,val\n")
    prepared = prepare(tmp_path / "cts.csv", bundle="ct_guided", out=tmp_path / "data", overrides={"pixel_mm": 4.0})
    assert sorted(prepared.splits.values()) == ["train", "train", "val"]
    tiny = {"pixel_mm": 4.0, "patch_size": 32, "network_def::widths": [24, 24], "stage_epochs": [4], "epoch_steps": 50}
    record = train("ct_guided", data=prepared.folder, out=tmp_path / "run", overrides=tiny)
    assert record["finished"] and record["best"]["mae_hu"] < 0.95 * record["best"]["cbct_mae_hu"]
    folder = export(tmp_path / "run", out=tmp_path / "zoo").folder
    assert "N, 6, H, W" in (folder / "README.md").read_text()
    assert torch.jit.load(folder / "models" / "model.ts")(torch.ones(1, 6, 20, 20)).shape == (1, 1, 20, 20)
    with pytest.raises(InputError, match="planning CTs alone"):
        train("ct_guided", data=prepared.folder, out=tmp_path / "other", overlays="pairs", overrides=tiny)
    assert (
        "no CBCTs to score" in cli("export", tmp_path / "run", "--out", tmp_path / "z", "--data", prepared.folder).err
    )
    (tmp_path / "cts.csv").write_text("case,ct\na,\n")
    assert (
        "no planning CT" in cli("prepare", tmp_path / "cts.csv", "--bundle", "ct_guided", "--out", tmp_path / "x").err
    )
    assert (
        "patch_size"
        in cli(
            "train",
            "ct_guided",
            "--data",
            prepared.folder,
            "--out",
            tmp_path / "y",
            "--pixel_mm",
            4.0,
            "--patch_size",
            4,
        ).err
    )


def test_it_goes_on_from_weights_without_context_and_learns_from_a_clinics_pairs(manifest, logged, tmp_path):
    small = {"pixel_mm": 6.0, "patch_size": 48, "network_def::widths": [8, 8], "stage_epochs": [1], "epoch_steps": 6}
    data = prepare(manifest, bundle="ct_guided", out=tmp_path / "data", overlays="pairs", overrides={"pixel_mm": 6.0})
    plain = {"network_def::dilations": [], "network_def::expected_error": False}
    train("ct_guided", data=data.folder, out=tmp_path / "first", overrides=small | plain)
    assert "The prepared CBCTs are not used" in logged.text
    further = small | {"initial_run": tmp_path / "first", "epoch_steps": 40}
    record = train(
        "ct_guided", data=data.folder, out=tmp_path / "run", overlays=["pairs", "finetune"], overrides=further
    )
    assert record["best"]["mae_hu"] < record["best"]["cbct_mae_hu"]
    assert "2 CBCT and CT pairs" in (export(tmp_path / "run", out=tmp_path / "zoo").folder / "README.md").read_text()


def test_fractions_share_their_planning_ct_until_its_file_changes(ct, tmp_path):
    scan, cache = Scan(tmp_path / "ct.nii"), PlanningCTCache()
    sitk.WriteImage(ct, scan.path)
    first = cache.start(scan)
    assert cache.start(scan) is first and first.patient.result().GetSize() == ct.GetSize()
    sitk.WriteImage(ct[:, :, 3:], scan.path)
    assert cache.start(scan).patient.result().GetDepth() == ct.GetDepth() - 3
    for cache.lasting in True, False:
        before = cache.start(scan)
        cache.release()
        assert (cache.start(scan) is before) == cache.lasting


def test_a_planning_ct_that_failed_to_load_is_tried_again(ct, tmp_path, monkeypatch):
    sitk.WriteImage(ct, tmp_path / "ct.nii")
    cache = PlanningCTCache()
    with monkeypatch.context() as patch:
        patch.setattr("cbct2ct.planning_ct.cache.read_image", lambda _: bytearray(10**15))
        assert isinstance(cache.start(Scan(tmp_path / "ct.nii")).patient.exception(), MemoryError)
    assert cache.start(Scan(tmp_path / "ct.nii")).patient.result().GetSize() == ct.GetSize()


def test_a_batch_gives_each_patient_their_own_planning_ct(cli, narrow, ct, tmp_path):
    """The second CT is 40 HU brighter, which shows where it fills in."""
    for name, image in {"cbct": narrow.cbct, "ct0": ct, "ct1": ct + 40 * sitk.Cast(ct > -500, ct.GetPixelID())}.items():
        sitk.WriteImage(image, tmp_path / f"{name}.nii")
    (tmp_path / "m.csv").write_text("case,cbct,ct\na,cbct.nii,ct0.nii\nb,cbct.nii,ct1.nii\nc,cbct.nii,ct0.nii\n")
    assert cli("convert", tmp_path / "m.csv", "--out", tmp_path / "out").status == 0
    a, b, c = (voxels(tmp_path / "out" / name / "sct.nii.gz") for name in "abc")
    assert np.array_equal(a, c) and np.median((b - a)[1][a[1] > -300]) == pytest.approx(40, abs=3)


def test_a_result_that_the_planning_ct_filled_in_is_scored_on_the_cbcts_grid(cli, day, plain, tmp_path):
    sitk.WriteImage(day.ct, tmp_path / "truth.nii")
    result = cli("evaluate", plain.folder, tmp_path / "truth.nii", "--json")
    scores = json.loads(result.out)
    assert scores["mae_hu"] < scores["cbct"]["mae_hu"] / 2 and "converted with a planning CT" in result.err
    day.ct.SetOrigin(np.add(origin_mm := day.ct.GetOrigin(), (0.4, 0, 0)))
    sitk.WriteImage(day.ct, tmp_path / "shifted.nii")
    day.ct.SetOrigin(origin_mm)
    assert "not on the grid" in cli("evaluate", plain.folder / "sct.nii.gz", tmp_path / "shifted.nii").err
