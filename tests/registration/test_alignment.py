"""Deformable registration, the verdict on a pair, and anatomy that differs."""

import numpy as np
import pytest
import SimpleITK as sitk

from cbct2ct.masks.field_of_view import field_of_view
from cbct2ct.registration.alignment import align
from cbct2ct.registration.differences import differing_anatomy
from cbct2ct.simulation.pairs import simulate_pair
from small_jobs import lopsided, mirrored, with_ball


def points_mm(image, chosen, count=300):
    voxels = np.random.default_rng(0).permutation(np.argwhere(chosen))[:count, ::-1]
    return [image.TransformIndexToPhysicalPoint(voxel) for voxel in voxels.tolist()]


def mapped(transform, points):
    return np.array([transform.TransformPoint(point) for point in points])


def gaps_mm(one, other, points):
    return np.linalg.norm(mapped(one, points) - mapped(other, points), axis=1)


def verdicts(alignment):
    return {check.name: check.verdict for check in alignment.checks}


@pytest.fixture(scope="module")
def day(patients):
    ct = patients["pelvis"][0]
    pair = simulate_pair(ct, 7, pixel_mm=3.0, length_mm=90, severity=0.5, field_radius_mm=220, motion_mm=5)
    return ct, pair, align(pair.cbct, ct, deformable=True)


def test_soft_tissue_is_followed_and_bone_stays_rigid(day):
    _, pair, found = day
    truth = sitk.GetArrayViewFromImage(pair.ct)
    soft, bone = points_mm(pair.ct, np.abs(truth) < 150), points_mm(pair.ct, truth > 400)
    assert (found.verdict, found.facts["kind"]) == ("pass", "deformable")
    before, after = (gaps_mm(each, pair.cbct_to_ct, soft).mean() for each in (found.rigid, found.cbct_to_ct))
    assert after < 0.65 * before
    assert gaps_mm(found.cbct_to_ct, pair.cbct_to_ct, bone).mean() < 1


def test_the_field_never_folds_and_fades_to_the_rigid_fit(day):
    _, _, found = day
    shifts = sitk.TransformToDisplacementField(
        found.cbct_to_ct, sitk.sitkVectorFloat64, (140, 120, 70), (-350, -300, -175), (5, 5, 5)
    )
    assert sitk.GetArrayViewFromImage(jacobian := sitk.DisplacementFieldJacobianDeterminant(shifts)).min() > 0.1
    assert jacobian.GetSize() == (140, 120, 70)
    line = [(60.0, 0.0, z) for z in np.arange(0, 200.0)]
    added_mm = mapped(found.cbct_to_ct, line) - mapped(found.rigid, line)
    assert np.abs(np.diff(added_mm, axis=0)).max() < 0.5 and not added_mm[-1].any()


@pytest.mark.parametrize(("cbct_axes", "ct_axes"), [("RAI", "SLP"), ("PIR", "LAS")])
def test_axis_order_changes_nothing(day, cbct_axes, ct_axes):
    ct, pair, found = day
    turned = align(sitk.DICOMOrient(pair.cbct, cbct_axes), sitk.DICOMOrient(ct, ct_axes), deformable=True)
    body = points_mm(pair.ct, sitk.GetArrayViewFromImage(pair.ct) > -150)
    assert gaps_mm(found.cbct_to_ct, turned.cbct_to_ct, body).mean() < 0.5


def test_gas_that_came_and_went_drags_nothing(patients):
    _, pair = patients["pelvis"]
    cbct, ct = with_ball(pair.cbct, (-10, -10, 0), 14, to_hu=-950), with_ball(pair.ct, (12, -10, 0), 14, to_hu=-950)
    found = align(cbct, ct, deformable=True)
    round_it = [(x, y, 0.0) for x in range(-30, 31, 10) for y in (-30, -10, 10)]
    assert gaps_mm(found.cbct_to_ct, sitk.Transform(), round_it).max() < 2.5


def test_a_mirrored_ct_fails_and_is_not_deformed(patients):
    ct = lopsided(patients["pelvis"][0])
    cbct = simulate_pair(ct, 1, pixel_mm=3.0, length_mm=90, severity=0.4, field_radius_mm=220).cbct
    assert verdicts(align(cbct, ct, deformable=False))["mirroring"] == "pass"
    found = align(cbct, mirrored(ct), deformable=True)
    assert (verdicts(found)["mirroring"], found.facts["kind"]) == ("fail", "rigid")


@pytest.mark.parametrize(("cbct_site", "ct_site"), [("head", "pelvis"), ("pelvis", "head")])
def test_another_body_site_fails(patients, cbct_site, ct_site):
    assert align(patients[cbct_site][1].cbct, patients[ct_site][0], deformable=True).verdict == "fail"


@pytest.mark.parametrize("slices", [1, 6])
def test_too_little_overlap_fails(patients, slices):
    _, pair = patients["pelvis"]
    assert align(pair.cbct, pair.ct[:, :, 10 : 10 + slices], deformable=False, start=np.eye(4)).verdict == "fail"


@pytest.mark.parametrize(("off_mm", "verdict"), [(1, "pass"), (7, "warn"), (16, "fail"), (300, "fail")])
def test_a_given_transform_is_checked_and_never_changed(patients, off_mm, verdict):
    _, pair = patients["pelvis"]
    given = sitk.TranslationTransform(3, (0, off_mm, 0))
    found = align(pair.cbct, pair.ct, deformable=False, given=given)
    assert (found.verdict, found.cbct_to_ct.TransformPoint((0, 0, 0))) == (verdict, (0, off_mm, 0))


def test_a_given_field_that_folds_fails(patients):
    _, pair = patients["pelvis"]
    shifts = np.zeros((*pair.ct.GetSize()[::-1], 3))
    shifts[10:20, 60:80, 60:70, 0] = 25
    fov_mask = sitk.GetImageFromArray(shifts, isVector=True)
    fov_mask.CopyInformation(pair.ct)
    assert (
        verdicts(align(pair.cbct, pair.ct, deformable=False, given=sitk.DisplacementFieldTransform(fov_mask)))[
            "jacobian"
        ]
        == "fail"
    )


def test_a_stored_alignment_that_is_off_gives_a_warning(patients):
    _, pair = patients["pelvis"]
    start = np.eye(4)
    assert verdicts(align(pair.cbct, pair.ct, deformable=False, start=start))["stored_alignment"] == "pass"
    start[2, 3] = 9
    assert verdicts(align(pair.cbct, pair.ct, deformable=False, start=start))["stored_alignment"] == "warn"


def test_gas_and_contrast_agent_differ_but_shading_does_not(patients):
    pair = simulate_pair(patients["pelvis"][0], 2, pixel_mm=2.0, length_mm=60, severity=1.0, field_radius_mm=220)
    cbct, ct = with_ball(pair.cbct, (-20, -15, 0), 12, to_hu=-900), with_ball(pair.ct, (20, -15, 0), 12, to_hu=600)
    fov_mask = field_of_view(cbct)
    unchanged, changed = (
        differing_anatomy(*scans, fov_mask=fov_mask, where=fov_mask) for scans in ((pair.cbct, pair.ct), (cbct, ct))
    )
    assert sitk.GetArrayViewFromImage(unchanged).mean() < 0.001
    assert [changed[changed.TransformPhysicalPointToIndex((x, -15, 0))] for x in (-20, 20, 60)] == [1, 1, 0]
