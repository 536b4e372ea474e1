import numpy as np
import pytest
import SimpleITK as sitk

from cbct2ct.planning_ct.patient import patient_alone


@pytest.mark.parametrize("orientation", ["LPS", "RAI", "SLP", "PIL"])
def test_the_couch_becomes_air_and_blank_slices_nan_in_any_axis_order(orientation):
    y, x = np.mgrid[-150:150:2, -200:200:2]
    body, couch = (x / 150) ** 2 + (y / 90) ** 2 < 1, (y > 110) & (y < 125) & (np.abs(x) < 180)
    hu = np.where(body, 40.0, np.where(couch, 200, -1000)) + np.random.default_rng(0).normal(0, 5, (12, *y.shape))
    hu[:2] = -1024
    ct = sitk.GetImageFromArray(hu.astype(np.float32))
    ct.SetSpacing((2, 2, 4))
    turned = sitk.DICOMOrient(ct, orientation)
    before = sitk.GetArrayFromImage(turned)

    alone = sitk.GetArrayFromImage(sitk.DICOMOrient(patient_alone(turned), "LPS"))
    assert np.isnan(alone[:2]).all() and alone[2:].min() == -1000
    assert (alone[2:, couch] == -1000).all()
    assert alone[2:, body] == pytest.approx(hu[2:, body], abs=1)
    assert np.array_equal(sitk.GetArrayFromImage(turned), before)


@pytest.mark.parametrize("prone", [False, True])
def test_nothing_that_carries_the_patient_stays_and_a_shell_on_top_does(prone):
    z, y, x = np.ogrid[0:120:3, -130:150:1.5, -200:200:1.5]
    depth_mm = 100 - 12 * (z > 60)  # The small of the back stands off the couch, on a pad.
    radius = (np.abs(x / 150) ** 3 + np.abs(y / depth_mm) ** 3) ** (1 / 3)
    shell = (radius > 1.025) & (radius < 1.045) & (y < 0)
    couch = (np.abs(y - 104 + x**2 / 1500) < 1.5) & (radius > 1.04) & (y > 80)
    pad = (z > 60) & (np.abs(y - 93) < 2) & (np.abs(x) < 60)
    bar = (np.abs(z - 30) < 8) & (y > 99) & (y < 116) & (np.abs(x) < 100)
    hu = np.select([radius < 1, shell, bar, couch | pad], [40, -400, 100, -500], -1000)
    hu = (hu + np.random.default_rng(0).normal(0, 5, hu.shape)).astype(np.float32)
    ct = sitk.GetImageFromArray(hu[:, :: -1 if prone else 1])
    ct.SetSpacing((1.5, 1.5, 3))
    kept = sitk.GetArrayFromImage(patient_alone(ct))[:, :: -1 if prone else 1] > -800
    assert kept[radius < 1].all() and kept[shell].all()
    assert [int(kept[part & (radius > 1.04)].sum()) for part in (couch, pad, bar)] == [0, 0, 0]


# Flat air and foam look like fill, which puts the top on the field's edge.
@pytest.mark.parametrize("noise_hu", [0, 5])
@pytest.mark.parametrize("roll_deg", [0, 1.7, -3.2])
def test_a_couch_top_just_under_the_back_goes_however_it_is_rolled(roll_deg, noise_hu):
    y, x = np.mgrid[-120:135, -140:140]
    turn = np.radians(roll_deg)
    y, x = y * np.cos(turn) - x * np.sin(turn), x * np.cos(turn) + y * np.sin(turn)
    radius = (np.abs(x / 165) ** 2.5 + np.abs(y / 100) ** 2.5) ** 0.4
    hu = np.interp(y, [102, 103, 105, 106], [-1000, -250, -250, -930]) + 1040 * np.clip((1 - radius) * 100 + 0.5, 0, 1)
    hu = hu + np.random.default_rng(0).normal(0, noise_hu, (12, *y.shape))
    ct = sitk.GetImageFromArray(np.round(hu).astype(np.float32))
    ct.SetSpacing((1, 1, 3))
    kept = sitk.GetArrayFromImage(patient_alone(ct)) > -700
    assert kept[:, radius < 0.995].all()
    assert kept[:, y > 103].sum() == 0  # The 2 mm round the skin stay, for its blur.


@pytest.mark.parametrize("change", [None, "a fraction", "a blank slice", "dense metal"])
def test_a_compact_patient_has_16_bits_only_where_that_loses_nothing(change):
    _, y, x = np.indices((8, 60, 60)) - 30
    hu = np.where(np.hypot(y, x) < 22, 20, -1000) + np.random.default_rng(0).integers(0, 9, y.shape).astype(np.float32)
    if change == "a blank slice":
        hu[6] = -1000
    elif change:
        hu[6, 30, 30] = 20.5 if change == "a fraction" else 40_000
    ct = sitk.GetImageFromArray(hu)
    ct.SetSpacing((4, 4, 4))
    compact = np.asarray(patient_alone(ct, compact=True))
    assert compact.dtype == (np.float32 if change else np.int16)
    assert np.array_equal(compact, patient_alone(ct), equal_nan=True)
