import json

import numpy as np
import pytest
import SimpleITK as sitk

from cbct2ct.errors import InputError
from cbct2ct.registration.alignment import align
from cbct2ct.registration.resampling import resample_ct
from cbct2ct.registration.rigid import register_rigid
from cbct2ct.simulation.pairs import simulate_pair

POINTS_MM = [(70, 0, 30), (-70, 30, -30), (0, -60, 0)]


def error_mm(found, true):
    return max(np.linalg.norm(np.subtract(found.TransformPoint(p), true.TransformPoint(p))) for p in POINTS_MM)


def as_matrix(transform):
    matrix = np.eye(4)
    matrix[:3] = np.c_[np.reshape(transform.GetMatrix(), (3, 3)), transform.TransformPoint((0, 0, 0))]
    return matrix


@pytest.mark.parametrize("site", ["pelvis", "head"])
def test_the_search_finds_a_short_scan_far_from_its_ct(patients, site):
    ct, pair = patients[site]
    fit = register_rigid(pair.cbct, ct)
    assert fit.origin == "search" and fit.similarity > 0.9
    assert error_mm(fit.cbct_to_ct, pair.cbct_to_ct) < 0.5
    assert register_rigid(pair.cbct, ct).cbct_to_ct.GetParameters() == fit.cbct_to_ct.GetParameters()


@pytest.mark.parametrize(("cbct_axes", "ct_axes"), [("RAI", "SLP"), ("PIR", "LAS")])
def test_axis_order_tilt_and_calibration_change_nothing(patients, cbct_axes, ct_axes):
    ct, pair = patients["pelvis"]
    tilt = sitk.Euler3DTransform((0, 0, 0), 0.06, -0.04, 0.08)
    tilted = sitk.Resample(
        ct, (190, 160, 60), sitk.Transform(), sitk.sitkLinear, ct.GetOrigin(), (2.5, 2.5, 3.5), tilt.GetMatrix(), -2000
    )
    fit = register_rigid(sitk.DICOMOrient(pair.cbct * 0.8 + 800, cbct_axes), sitk.DICOMOrient(tilted, ct_axes))
    assert fit.similarity > 0.8
    assert error_mm(fit.cbct_to_ct, pair.cbct_to_ct) < 0.7


def test_a_field_that_cuts_the_body_is_placed(patients):
    ct, _ = patients["pelvis"]
    pair = simulate_pair(ct, 5, pixel_mm=3.0, length_mm=90, field_radius_mm=110)
    assert error_mm(register_rigid(pair.cbct, ct).cbct_to_ct, pair.cbct_to_ct) < 0.7


def test_an_aligned_pair_stays_aligned(patients):
    _, pair = patients["head"]
    assert error_mm(register_rigid(pair.cbct, pair.ct).cbct_to_ct, sitk.Transform()) < 0.3


@pytest.mark.parametrize(("off_mm", "origin"), [(9, "given"), (300, "search")])
def test_a_start_is_refined_or_given_up(patients, off_mm, origin):
    ct, pair = patients["pelvis"]
    start = as_matrix(pair.cbct_to_ct).round(3)
    start[2, 3] += off_mm
    fit = register_rigid(pair.cbct, ct, start=start)
    assert (fit.origin, fit.moved_mm) == (origin, pytest.approx(off_mm, abs=0.5))
    assert error_mm(fit.cbct_to_ct, pair.cbct_to_ct) < 0.5


@pytest.mark.parametrize(
    ("start", "message"),
    [
        (np.eye(3), "4x4 matrix"),
        (np.full((4, 4), np.nan), "finite"),
        (np.diag([-1, 1, 1, 1]), "mirrors"),
        (np.diag([1.1, 1, 1, 1]), "scales"),
    ],
)
def test_a_start_that_is_not_rigid_is_refused(patients, start, message):
    ct, pair = patients["head"]
    with pytest.raises(InputError, match=message):
        register_rigid(pair.cbct, ct, start=start)


def test_scans_that_cannot_be_registered_are_refused(patients):
    ct, pair = patients["head"]
    with pytest.raises(InputError, match="is blank"):
        register_rigid(pair.cbct, ct * 0)
    speck = sitk.GetImageFromArray(np.random.default_rng(0).normal(0, 20, (3, 20, 20)))
    speck[:, :, 1] = 0
    with pytest.raises(InputError, match="too small to register"):
        register_rigid(speck, ct)


def test_coverage_ends_with_the_cts_data():
    z, y, x = np.indices((20, 40, 40))
    has_data = (np.hypot(y - 20, x - 20) < 15) & (z != 10)
    ct = sitk.GetImageFromArray(np.where(has_data, 10 * x, -3024).astype(np.int16))
    cbct = sitk.Image((40, 40, 30), sitk.sitkFloat32)
    on_cbct, coverage = map(sitk.GetArrayFromImage, resample_ct(ct, cbct, sitk.TranslationTransform(3, (2.5, 0, 0))))
    assert np.flatnonzero(coverage.any(axis=(1, 2))).tolist() == [index for index in range(20) if index != 10]
    assert on_cbct[coverage > 0] == pytest.approx(10 * (np.nonzero(coverage)[2] + 2.5))
    assert on_cbct.min() == -1000


def test_a_real_head_matches_its_own_ct_and_no_other(real_data):
    case = real_data / "cases" / "head_a"
    cbct = sitk.ReadImage(case / "cbct.nii.gz")
    fit = align(cbct, sitk.ReadImage(case / "ct.nii.gz"), deformable=True)
    bone = json.loads((case / "landmarks.json").read_text())["bone"]
    mapped = np.array([fit.cbct_to_ct.TransformPoint(point) for point in bone["cbct"]])
    assert fit.verdict == "pass"
    assert np.linalg.norm(mapped - bone["ct"], axis=1).mean() < 0.3
    for other in sorted((real_data / "head_neck_ct").iterdir())[:3]:
        assert align(cbct, sitk.ReadImage(other), deformable=True).verdict == "fail"
