"""The planning CT meets today's image without a step, on cylinders whose right answer is known."""

import numpy as np
import pytest
import SimpleITK as sitk

from cbct2ct.core.grids import Grid, like
from cbct2ct.planning_ct.extension import dark_rim, extend
from cbct2ct.planning_ct.placement import PlacedCT
from cbct2ct.planning_ct.seam import close_seam
from cbct2ct.registration.resampling import Resampler

SPACING_MM = np.array([3.0, 1.0, 1.0])
Z, Y, X = np.meshgrid(np.arange(60) * 3.0, *[np.arange(-120.0, 121)] * 2, indexing="ij", sparse=True)
BOX = np.s_[0:24, 10:231, 10:231]


def body(radius_mm, hu=40.0):
    return (np.clip(radius_mm - np.hypot(Y, X) + 0.5, 0, 1) * (hu + 1000) - 1000 + 0 * Z).astype(np.float32)


def joined(planned, today, seen=True):
    seen, whole = np.broadcast_to(seen, today.shape)[BOX], planned.copy()
    close_seam(whole, BOX, today[BOX], seen, SPACING_MM)
    np.copyto(whole[BOX], today[BOX], where=seen)
    return whole


def depth_mm(rays):
    return (rays + 1000).sum(axis=-1) / 1040


def test_the_same_patient_is_left_as_is():
    assert np.abs(joined(body(90), body(90)) - body(90)).max() < 0.01


@pytest.mark.parametrize("gain_mm", [-4, 3])
def test_the_skin_has_no_step_at_the_scans_end(gain_mm):
    radii_mm = depth_mm(joined(body(90), body(90 + gain_mm))[:, 120]) / 2
    assert np.abs(np.diff(radii_mm)).max() < 0.9
    assert (radii_mm[23], radii_mm[-1]) == pytest.approx((90 + gain_mm, 90), abs=0.05)


def test_the_skin_has_no_step_at_the_fields_side():
    front = joined(body(90), body(86), seen=X < 0)[10, :120].T
    assert abs(depth_mm(front[119]) - depth_mm(front[121])) < 1


def test_contrast_agent_leaves_no_edge_and_bone_keeps_its_marrow():
    kidney, spine = np.hypot(Y, X) + 0 * Z < 25, np.hypot(Y - 55, X - 15) + 0 * Z
    today = np.select([spine < 13, spine < 16], [170, 700], body(100)).astype(np.float32)
    whole = joined(np.where(kidney, np.float32(230), today), today, seen=X < 0)
    assert np.abs(whole[:24, 110:131, 121:131] - 40).max() < 15 and np.abs(np.diff(whole[:, 120, 110])).max() < 30
    assert whole[spine < 12].min() > 150 and whole[-1, 120, 120] > 200


def test_soft_tissue_has_no_step():
    along = joined(body(90), body(90, hu=70))[:, 120, 120]
    assert np.abs(np.diff(along)).max() < 6 and along[-1] == pytest.approx(40, abs=0.1)


@pytest.mark.parametrize(("planned_hu", "scanned_hu"), [(3071, 6000), (9000, 3000)])
def test_metal_has_the_cbcts_place_and_the_planning_cts_value(planned_hu, scanned_hu):
    def rod(x_mm):
        return np.hypot(Y, X - x_mm) + 0 * Z < 8

    today, planned = np.where(rod(2) | rod(50), scanned_hu, body(90)), np.where(rod(0), planned_hu, body(90))
    sct = Grid((241, 241, 60), (0, 0, 0), (1, 1, 3), tuple(np.eye(3).ravel())).image(today)
    whole = extend(
        sct,
        sct,
        sct > -2000,
        PlacedCT(
            Resampler.of(like(planned, sct), Grid.of(sct), sitk.Transform()),
            Grid.of(sct),
            np.s_[0:60, 0:241, 0:241],
            range(60),
        ),
    )[0]
    assert np.array_equal(whole > 2500, rod(2) | rod(50)) and (whole[rod(2) & rod(0)] == planned_hu).all()
    assert whole[rod(2)].max() == planned_hu and (whole[rod(50)] == scanned_hu).all()
    assert np.array_equal(sitk.GetArrayViewFromImage(sct), today)


def test_only_a_field_that_cuts_the_body_has_a_dark_rim():
    ct, (narrow, wide) = body(90)[:2], (np.hypot(Y, X - 30) + 0 * Z[:2] < radius_mm for radius_mm in (85, 125))
    rim = dark_rim(ct, narrow, SPACING_MM)
    assert rim[0, 120, 70] and not rim[0, 120, 150] and not (rim & ~narrow).any()
    assert not dark_rim(ct, wide, SPACING_MM).any()
