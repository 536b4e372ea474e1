"""`prepare`'s verdicts, the user's own transforms and masks, and the mask method that travels with a run."""

import json
import sys

import numpy as np
import pytest
import SimpleITK as sitk

import dicom_files
from cbct2ct.errors import InputError
from cbct2ct.io.manifest import write_csv
from cbct2ct.simulation.pairs import simulate_pair
from cbct2ct.simulation.phantoms import generate_patient
from cbct2ct.store import bundles
from cbct2ct.store.datalist import read_datalist
from cbct2ct.workflows.convert import convert
from cbct2ct.workflows.prepare import prepare
from cbct2ct.workflows.train import train
from small_jobs import COARSE, TINY, as_options, ball, lopsided, mirrored, voxels, with_ball
from structure_files import ellipse, structure_set

GAS_MM = (0, -25, 0)


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    folder, ct = (
        tmp_path_factory.mktemp("scans"),
        lopsided(generate_patient("pelvis", 3, spacing_mm=(3, 3, 3), length_mm=140)),
    )
    pair = simulate_pair(ct, 3, pixel_mm=3.0, length_mm=66, severity=0.4, field_radius_mm=220, motion_mm=5)
    images = {
        "cbct": with_ball(pair.cbct, GAS_MM, 15, to_hu=-950),
        "ct": ct,
        "mirror": mirrored(ct),
        "body": pair.ct > -500,
    }
    for name, image in images.items():
        sitk.WriteImage(image, folder / f"{name}.nii")
    return folder, pair


def cohort(folder, scans, **cases):
    stock = {"cbct": str(scans[0] / "cbct.nii"), "ct": str(scans[0] / "ct.nii"), "split": "train"}
    blank = dict.fromkeys(("transform", "accept", "mask", "aligned"), "")
    write_csv(folder / "pairs.csv", [{"case": name} | stock | blank | own for name, own in cases.items()])
    return folder / "pairs.csv"


def test_a_bad_pair_is_left_out_shown_first_and_can_be_accepted(cli, scans, tmp_path):
    bad = {"ct": str(scans[0] / "mirror.nii")}
    command = [
        "prepare",
        tmp_path / "pairs.csv",
        "--bundle",
        "head_neck",
        "--out",
        tmp_path / "out",
        *as_options(COARSE),
    ]
    cohort(tmp_path, scans, alpha={}, zeta=bad)
    result = cli(*command)
    assert result.status == 1 and "mirrored" in result.out and "left out" in result.out
    assert [case["case"] for case in read_datalist(tmp_path / "out")["training"]] == ["alpha"]
    page = (tmp_path / "out" / "review.html").read_text()
    assert page.index("zeta") < page.index("alpha") and page.count("data:image/png") == 2
    assert not (tmp_path / "out" / "zeta" / "ct.nii").exists()
    cohort(tmp_path, scans, alpha={}, zeta=bad | {"accept": "yes"})
    rows = json.loads(cli(*command, "--json").out)
    assert [(row["status"], row["verdict"]) for row in rows] == [("skipped", "pass"), ("done", "warn")]


def test_deforming_is_an_overlay_and_differing_anatomy_is_not_trained_on(scans, tmp_path):
    pair, errors_hu = scans[1], {}
    for kind, overlays in {"rigid": [], "deformable": ["deformable"]}.items():
        (outcome,) = prepare(
            cohort(tmp_path, scans, one={}), bundle="head_neck", out=tmp_path / kind, overlays=overlays
        ).outcomes
        assert outcome.record["registration"]["kind"] == kind and 0 < outcome.record["differing_share"] < 0.1
        scored, valid = (
            voxels(outcome.folder / "reference_mask.nii.gz") > 0,
            sitk.ReadImage(outcome.folder / "valid.nii"),
        )
        assert not sitk.GetArrayFromImage(valid)[ball(valid, GAS_MM, 10)].any()
        assert scored[ball(pair.ct, GAS_MM, 10)].all()  # A score must not be spared the differences.
        errors_hu[kind] = np.abs(voxels(outcome.folder / "reference_ct.nii.gz") - sitk.GetArrayFromImage(pair.ct))[
            scored
        ].mean()
    assert errors_hu["deformable"] < 0.7 * errors_hu["rigid"]


def test_a_users_transform_or_mask_redoes_only_its_case(scans, tmp_path):
    def statuses(**cases):
        result = prepare(cohort(tmp_path, scans, **cases), bundle="head_neck", out=tmp_path / "out", overrides=COARSE)
        return [outcome.status for outcome in result.outcomes], result.outcomes[1]

    statuses(a={}, b={})
    sitk.WriteTransform(scans[1].cbct_to_ct, tmp_path / "own.h5")
    done, outcome = statuses(a={}, b={"transform": "own.h5"})
    assert done == ["skipped", "done"] and outcome.record["registration"]["start"] == "user"
    registered, scored = (voxels(outcome.folder / f"reference_{name}.nii.gz") for name in ("ct", "mask"))
    assert np.median(np.abs(registered - sitk.GetArrayFromImage(scans[1].ct))[scored > 0]) <= 1
    sitk.WriteTransform(sitk.TranslationTransform(3, (0, 0, 900)), tmp_path / "own.h5")
    assert statuses(a={}, b={"transform": "own.h5"})[1].verdict == "fail"
    done, outcome = statuses(a={}, b={"mask": str(scans[0] / "body.nii")})
    assert done == ["skipped", "done"] and outcome.record["body_mask"] == "file"
    (tmp_path / "own.h5").write_text("no transform")
    for own, message in [
        ({"transform": "own.h5"}, "is not a transform"),
        ({"transform": "absent.h5"}, "absent.h5"),
        ({"transform": "own.h5", "aligned": "yes"}, "Keep one"),
    ]:
        assert message in statuses(a={}, b=own)[1].message


def test_the_mask_method_is_said_and_travels_with_the_run(cli, scans, run, tmp_path):
    assert bundles.read_config(run, "inference")["mask_method"] == "threshold"  # Never `auto`.
    manifest = cohort(tmp_path, scans, one={"mask": str(scans[0] / "body.nii")})
    result = cli(
        "prepare",
        manifest,
        "--bundle",
        "cervical_pelvis",
        "--out",
        tmp_path / "data",
        "--mask",
        "File",
        *as_options(COARSE),
    )
    assert "Body masks: file" in result.err
    with pytest.raises(InputError, match="mask_method"):
        train(
            "cervical_pelvis", data=tmp_path / "data", out=tmp_path / "x", overrides=TINY | {"mask_method": "threshold"}
        )
    train("cervical_pelvis", data=tmp_path / "data", out=tmp_path / "run", preset="compact", overrides=TINY)
    cbct, options = scans[0] / "cbct.nii", {"bundle": tmp_path / "run", "out": tmp_path / "out"}
    assert "has no mask" in convert(cbct, **options)[0].message
    assert "trained with body masks by file" in convert(cbct, mask="threshold", **options)[0].message


def test_a_changed_external_contour_redoes_its_case(scans, tmp_path):
    dicom_files.write_series(tmp_path / "in", scans[1].cbct)
    dicom_files.write_series(tmp_path / "in", sitk.ReadImage(scans[0] / "ct.nii"), kind="ct")
    grid = scans[1].cbct
    heights_mm = [grid.TransformIndexToPhysicalPoint((0, 0, index))[2] for index in range(grid.GetDepth())]
    for half_mm, status in [(200, "done"), (200, "skipped"), (205, "done")]:
        external = structure_set([("External", "EXTERNAL", [ellipse(z_mm, half_mm) for z_mm in heights_mm])])
        dicom_files.save([external], tmp_path / "in", prefix="rs")
        (outcome,) = prepare(
            tmp_path / "in", bundle="head_neck", out=tmp_path / "out", mask="external", overrides=COARSE
        ).outcomes
        assert (outcome.status, outcome.record["body_mask"]) == (status, "external")


def test_a_run_that_needs_totalsegmentator_stops_without_it(cli, scans, run, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "totalsegmentator", None)
    result = cli(
        "convert", scans[0] / "cbct.nii", "--bundle", run, "--out", tmp_path, "--mask_method", "totalsegmentator"
    )
    assert result.status == 2 and "pip install" in result.err and not list(tmp_path.iterdir())
