"""Each check passes a faithful synthetic CT, and trips on the fault that it is for."""

import numpy as np
import pytest
import SimpleITK as sitk

from cbct2ct.core.findings import Limit
from cbct2ct.masks.body import body_mask
from cbct2ct.masks.field_of_view import field_of_view
from cbct2ct.masks.surroundings import with_surroundings
from cbct2ct.metrics.anatomy import check_against_cbct, check_values
from cbct2ct.metrics.coverage import check_coverage, depth_change
from cbct2ct.metrics.traits import check_familiar, ranges_of, scan_traits
from cbct2ct.simulation.pairs import simulate_pair
from cbct2ct.simulation.phantoms import generate_patient
from small_jobs import with_ball


@pytest.fixture(scope="module")
def scans():
    ct = generate_patient("pelvis", 2, spacing_mm=(2, 2, 3), length_mm=120)
    pair = simulate_pair(ct, 2, pixel_mm=2.0, length_mm=75, severity=0.6, field_radius_mm=225)
    body = body_mask(pair.cbct)
    return pair.cbct, sitk.Mask(pair.ct, body, -1000), field_of_view(pair.cbct), body


def tripped(checks):
    return {check.name: check.verdict for check in checks if check.verdict != "pass"}


def flattened(sct):
    return sitk.Mask(sct, sitk.Abs(sct) > 200, 0)


@pytest.mark.parametrize(
    ("spoil", "expected"),
    [
        (lambda sct: sct, {}),
        (lambda sct: with_ball(sct, (0, -20, 0), 14, to_hu=-1000), {"gas": "warn"}),
        (lambda sct: with_ball(sct, (0, -20, 0), 32, to_hu=-1000), {"gas": "fail"}),
        (lambda sct: with_ball(sct, (0, -20, 0), 14, to_hu=800), {"bone": "warn"}),
        (lambda sct: with_ball(sct, (0, -125, 0), 45, to_hu=-1000), {"outline": "warn"}),
        (flattened, {"contrast_kept": "fail"}),
        (lambda sct: with_ball(flattened(sct), (0, -20, 0), 22, plus_hu=200), {"contrast_real": "fail"}),
    ],
)
def test_invented_and_erased_anatomy_is_caught(scans, spoil, expected):
    cbct, sct, fov_mask, body = scans
    found = tripped(check_against_cbct(cbct, spoil(sct), fov_mask=fov_mask, body=body))
    assert expected.keys() <= found.keys() and bool(found) == bool(expected)
    assert all(found[name] == verdict for name, verdict in expected.items() if name in ("gas", "bone"))


def test_values_are_compared_with_the_planning_ct_or_with_usual_tissue(scans):
    _, sct, _, body = scans
    assert not tripped([*check_values(sct, sct, body), *check_values(sct, None, body)])
    assert tripped(check_values(sct + 40, sct, body)) == {"soft_tissue_hu": "warn"}
    assert tripped(check_values(sct - 150, sct, body)) == {"soft_tissue_hu": "fail", "bone_hu": "warn"}
    assert tripped(check_values(sct - 200, None, body)) == {"soft_tissue_hu": "warn"}
    short = sitk.Image(sct)
    short[:, :, :8] = np.nan
    assert tripped(check_values(sct, short, body)) == {"guided_share": "warn"}


def test_a_cut_off_body_and_a_short_scan_are_caught(scans):
    _, _, fov_mask, body = scans
    assert not tripped(check_coverage(body, fov_mask, filled=True))
    assert tripped(check_coverage(body[50:], fov_mask[50:], filled=True)) == {"truncation": "warn"}
    assert tripped(check_coverage(body[:, :, 8:16], fov_mask[:, :, 8:16], filled=False)) == {"usable_length": "warn"}


def test_a_scan_unlike_the_training_data_is_named(scans):
    cbct, _, _, body = scans
    ranges = ranges_of([scan_traits(cbct, body)])
    assert check_familiar(scan_traits(cbct + 30, body), ranges).verdict == "pass"
    for scan, word in [(cbct - 300, "tissue level"), (sitk.AdditiveGaussianNoise(cbct, 150, seed=1), "noise")]:
        assert word in check_familiar(scan_traits(scan, body), ranges).message


@pytest.mark.parametrize(
    ("position", "left_deg", "front_deg"), [("HFS", 90, 0), ("FFS", 270, 0), ("HFP", 270, 180), ("FFP", 90, 180)]
)
def test_gantry_angles_follow_the_patient_position(scans, position, left_deg, front_deg):
    _, sct, fov_mask, _ = scans
    change, _ = depth_change(sct, sct, sitk.TranslationTransform(3, (6, -3, 0)), fov_mask=fov_mask, position=position)
    by_angle = dict(zip(change["gantry_deg"], change["outline_mm"], strict=True))
    assert (by_angle[left_deg], by_angle[front_deg]) == pytest.approx((6, 3), abs=1)
    assert depth_change(sct, sct, sitk.TranslationTransform(3, (0, 0, 500)), fov_mask=fov_mask, position=position) == (
        None,
        [],
    )


@pytest.mark.parametrize("prone", [False, True])
def test_a_shell_is_kept_and_the_couch_is_not(prone):
    y, x = np.indices((100, 140)) * 2.0 - [[[90]], [[140]]]
    radius_mm = np.hypot(x, y)
    shell, couch = (np.abs(radius_mm - 76) < 1.5) & (y < 0), (y > 72) & (y < 77)
    section = np.select([radius_mm < 70, shell, couch], [0, -600, -200], -1000).astype(np.float32)
    image, body = (
        sitk.GetImageFromArray(np.stack([each[::-1] if prone else each] * 4))
        for each in (section, np.uint8(radius_mm < 70))
    )
    for each in (image, body):
        each.SetSpacing((2, 2, 3))
    kept = sitk.GetArrayFromImage(with_surroundings(image, body))[0, :: -1 if prone else 1]
    assert kept[shell].all() and not kept[couch].any()


def test_a_value_that_is_not_a_number_fails():
    check = Limit("x", warn=1, fail=2, finding="Found.", advice="Act.")(np.nan)
    assert (check.verdict, check.message, check.value) == ("fail", "Found. Act.", None)
