"""Each check passes a faithful synthetic CT, and trips on the fault that it is for."""

import numpy as np
import pytest
import SimpleITK as sitk

from cbct2ct.core.findings import Limit, worst
from cbct2ct.core.grids import like
from cbct2ct.core.units import FROM_CBCT, FROM_CT
from cbct2ct.masks.body import body_mask
from cbct2ct.masks.field_of_view import field_of_view
from cbct2ct.masks.surroundings import with_surroundings
from cbct2ct.metrics.anatomy import check_against_cbct, check_values
from cbct2ct.metrics.coverage import check_coverage, check_metal, depth_change
from cbct2ct.metrics.traits import check_familiar, ranges_of, scan_traits
from cbct2ct.planning_ct.values import check_ct_values
from cbct2ct.registration.differences import AnatomyComparison
from cbct2ct.simulation.pairs import simulate_pair
from cbct2ct.simulation.phantoms import generate_patient
from cbct2ct.simulation.scanner import Scanner
from small_jobs import with_ball

UNCORRECTED = Scanner(field_radius_mm=220, scatter=0.08, noise_hu=15)


@pytest.fixture(scope="module")
def scans():
    ct = generate_patient("pelvis", 2, spacing_mm=(2, 2, 3), length_mm=120)
    pair = simulate_pair(ct, 2, pixel_mm=2.0, length_mm=75, severity=0.6, field_radius_mm=225)
    body = body_mask(pair.cbct)
    return pair.cbct, sitk.Mask(pair.ct, body, -1000), field_of_view(pair.cbct), body


def against_cbct(cbct, sct, *, fov_mask, body):
    return check_against_cbct(AnatomyComparison.of(cbct, sct, fov_mask=fov_mask, where=fov_mask), body)


def tripped(checks):
    return {check.name: check.verdict for check in checks if check.verdict != "pass"}


def flattened(sct):
    return sitk.Mask(sct, sitk.Abs(sct) > 200, 0)


def ripples(sct):
    return like(
        np.broadcast_to(120 * np.sin(np.arange(sct.GetWidth()) / 2.5), sct.GetSize()[::-1]).astype(np.float32), sct
    )


@pytest.mark.parametrize(
    ("spoil", "expected"),
    [
        (lambda sct: sct, {}),
        (lambda sct: with_ball(sct, (0, -20, 0), 14, to_hu=-1000), {"gas": "warn"}),
        (lambda sct: with_ball(sct, (0, -20, 0), 32, to_hu=-1000), {"gas": "fail"}),
        (lambda sct: with_ball(sct, (0, -20, 0), 14, to_hu=800), {"bone": "warn"}),
        (lambda sct: with_ball(sct, (0, -125, 0), 45, to_hu=-1000), {"outline": "warn"}),
        (flattened, {"contrast_kept": "fail"}),
        (lambda sct: flattened(sct) + ripples(sct), {"contrast_real": "fail"}),
        (lambda sct: with_ball(flattened(sct), (0, -20, 0), 22, plus_hu=200), {"invented": "fail"}),
        (lambda sct: with_ball(sct, (0, -20, 0), 22, plus_hu=200), {"invented": "fail"}),
        (lambda sct: with_ball(sct, (0, -20, 0), 30, plus_hu=100), {"invented": "fail"}),
        (lambda sct: with_ball(sct, (0, -20, 0), 22, plus_hu=-150), {"invented": "fail"}),
        (lambda sct: with_ball(sct, (0, -20, 0), 14, plus_hu=200), {"invented": "warn"}),
        (lambda sct: with_ball(sct, (0, -20, 0), 32, to_hu=800), {"bone": "fail"}),
    ],
)
def test_invented_and_erased_anatomy_is_caught(scans, spoil, expected):
    cbct, sct, fov_mask, body = scans
    found = tripped(against_cbct(cbct, spoil(sct), fov_mask=fov_mask, body=body))
    assert expected.items() <= found.items() and bool(found) == bool(expected)


# Seed 4's half fan and strong scatter also leave a disc with an edge round the axis, which is worth a look.
@pytest.mark.parametrize(("seed", "verdict"), [(4, "warn"), (5, "pass"), (6, "pass"), (8, "pass")])
def test_the_dark_band_between_the_hips_is_not_taken_for_anatomy(seed, verdict):
    ct = generate_patient("pelvis", seed, spacing_mm=(2, 2, 3), length_mm=120)
    pair = simulate_pair(ct, seed, pixel_mm=2.0, length_mm=75, severity=0.6, field_radius_mm=225)
    body = body_mask(pair.cbct)
    found = against_cbct(pair.cbct, sitk.Mask(pair.ct, body, -1000), fov_mask=field_of_view(pair.cbct), body=body)
    assert [check.verdict for check in found if check.name in ("invented", "erased")] == [verdict] * 2


def test_a_mass_that_the_result_lacks_is_caught(scans):
    cbct, sct, fov_mask, body = scans
    found = against_cbct(with_ball(cbct, (0, -20, 0), 30, plus_hu=200), sct, fov_mask=fov_mask, body=body)
    assert tripped(found)["erased"] == "fail"


def test_tissue_that_our_own_mask_left_out_is_caught(scans):
    cbct, sct, fov_mask, body = scans
    part = sitk.Image(body)
    part[: round(0.37 * body.GetWidth())] = 0
    assert 0.2 < 1 - sitk.GetArrayFromImage(part).sum() / sitk.GetArrayFromImage(body).sum() < 0.35
    assert tripped(against_cbct(cbct, sitk.Mask(sct, part, -1000), fov_mask=fov_mask, body=part))["outline"] == "fail"


def test_values_are_compared_with_the_planning_ct_or_with_usual_tissue(scans):
    _, sct, _, body = scans
    assert not tripped([*check_values(sct, sct, body), *check_values(sct, None, body)])
    assert tripped(check_values(sct + 40, sct, body)) == {"soft_tissue_hu": "warn"}
    assert tripped(check_values(sct - 150, sct, body)) == {"soft_tissue_hu": "fail", "bone_hu": "warn"}
    assert tripped(check_values(sct - 200, None, body)) == {"soft_tissue_hu": "warn"}
    assert tripped(check_values(sct - 300, None, body)) == {"soft_tissue_hu": "fail"}
    assert tripped(check_values(sitk.Minimum(sct, 150), sct, body)) == {"bone_hu": "fail"}
    short = sitk.Image(sct)
    short[:, :, :8] = np.nan
    assert tripped(check_values(sct, short, body)) == {"guided_share": "warn"}
    short[:, :, :-6] = np.nan
    assert tripped(check_values(sct, short, body)) == {"guided_share": "fail"}


@pytest.mark.parametrize(
    ("from_ct", "expected"), [(0, {}), (0.45, {"truncation": "warn"}), (0.8, {"truncation": "fail"})]
)
def test_a_body_that_is_much_filled_in_is_caught(scans, from_ct, expected):
    _, sct, fov_mask, body = scans
    source = fov_mask * 0 + FROM_CBCT
    source[: round(from_ct * sct.GetWidth()) + 1] = FROM_CT
    assert tripped(check_coverage(body, fov_mask, whole=(sct, source))) == expected


@pytest.mark.parametrize(("slices", "verdict"), [(8, "warn"), (3, "fail")])
def test_a_short_scan_is_caught(scans, slices, verdict):
    _, _, fov_mask, body = scans
    part = np.s_[:, :, 8 : 8 + slices]
    assert tripped(check_coverage(body[part], fov_mask[part], whole=None)) == {"usable_length": verdict}


@pytest.mark.parametrize(
    ("spoil", "fails"),
    [
        (lambda ct: ct, False),
        (lambda ct: ct + 1024, False),
        (lambda ct: ct * 0.8, True),
        (lambda ct: sitk.Clamp(ct, lowerBound=-1000, upperBound=240), True),
        (lambda ct: (ct + 1000) * 0.8 - 1000, True),
        (lambda ct: (ct + 1000) * 1.2 - 1000, True),
        (lambda ct: simulate_pair(ct, 3, pixel_mm=2.0, length_mm=30, scanner=UNCORRECTED).cbct, True),
    ],
)
def test_a_planning_ct_must_have_a_cts_values(spoil, fails):
    ct = spoil(generate_patient("pelvis", 2, spacing_mm=(2, 2, 3), length_mm=60))
    assert worst(check_ct_values(ct, field_of_view(ct))) == ("fail" if fails else "pass")


def test_a_planning_ct_that_is_a_twentieth_too_bright_warns():
    ct = (generate_patient("pelvis", 5, spacing_mm=(2, 2, 3), length_mm=60) + 1000) * 1.05 - 1000
    assert worst(check_ct_values(ct, field_of_view(ct))) == "warn"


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


def test_a_gross_change_of_depth_and_a_body_of_metal_fail(scans):
    _, sct, fov_mask, _ = scans
    _, checks = depth_change(sct, sct, sitk.TranslationTransform(3, (75, 0, 0)), fov_mask=fov_mask, position="HFS")
    assert tripped(checks) == {"outline_change": "fail", "depth_change": "fail"}
    assert [check_metal(one).verdict for one in (sct, with_ball(sct, (0, 0, 0), 9, to_hu=5000), sct * 0 + 3000)] == [
        "pass",
        "warn",
        "fail",
    ]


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
