import numpy as np
import pytest
import SimpleITK as sitk

from cbct2ct.masks.field_of_view import field_of_view, with_clean_air

Y_MM, X_MM = np.mgrid[-200:201:2, -220:221:2]
BODY = np.hypot((X_MM - 8) / 170, (Y_MM + 15) / 110) < 1


def disc(radius_mm, x_mm=0):
    return np.hypot(X_MM - x_mm, Y_MM) <= radius_mm


def found_field(*measured, fill_hu=-1000):
    hu = np.where(BODY, 0, -960) + np.random.default_rng(0).uniform(-20, 20, BODY.shape)
    image = sitk.GetImageFromArray(np.where(measured, hu, fill_hu))
    image.SetSpacing((2, 2, 3))
    return sitk.GetArrayFromImage(with_clean_air(image, field_of_view(image))) > 0


@pytest.mark.parametrize(
    "fov_mask",
    [disc(190), disc(120, 30), disc(240), disc(130) & (Y_MM > -100), (np.abs(X_MM) < 130) & (np.abs(Y_MM) < 130)],
    ids=["wide", "off centre", "beyond the matrix", "flattened", "square"],
)
def test_a_scanners_field_stays(fov_mask):
    assert (found_field(fov_mask, fov_mask) != fov_mask).mean() < 0.002


def test_the_air_round_a_masked_body_counts_as_seen_but_not_what_the_cone_cuts_off():
    whole, cut, blank = found_field(BODY, BODY & disc(130), BODY & False)
    assert whole.all() and (cut != disc(130)).mean() < 0.002 and not blank.any()


def test_a_fill_that_is_no_air_stays_outside():
    assert (found_field(BODY, BODY, fill_hu=-3024) != BODY).mean() < 0.002
