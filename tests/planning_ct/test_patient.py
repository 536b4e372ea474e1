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
