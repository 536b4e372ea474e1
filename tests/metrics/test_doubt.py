"""The map of doubt marks what neither scan shows, and leaves what one of them does."""

import numpy as np
import pytest
import SimpleITK as sitk

from cbct2ct.core.grids import like
from cbct2ct.core.units import DEPARTS, UNCERTAIN
from cbct2ct.masks.body import body_mask
from cbct2ct.masks.field_of_view import field_of_view
from cbct2ct.metrics.doubt import check_doubt, doubt_map, patches
from cbct2ct.registration.differences import AnatomyComparison
from cbct2ct.simulation.pairs import simulate_pair
from cbct2ct.simulation.phantoms import generate_patient
from small_jobs import ball, with_ball

PLACE = (0, -20, 0)


@pytest.fixture(scope="module")
def pair():
    ct = generate_patient("pelvis", 2, spacing_mm=(2, 2, 3), length_mm=100)
    return simulate_pair(ct, 2, pixel_mm=2.0, length_mm=60, severity=0.4, field_radius_mm=225)


def doubt_of(cbct, sct, ct, errors_hu=()):
    fov_mask = field_of_view(cbct)
    both, body = AnatomyComparison.of(cbct, sct, fov_mask=fov_mask, where=fov_mask), body_mask(cbct)
    doubt = doubt_map(both, body, planned=None if ct is None else both.on_working_grid(ct), errors_hu=list(errors_hu))
    return doubt, check_doubt(doubt, body)


@pytest.mark.parametrize("has_ct", [True, False])
@pytest.mark.parametrize("hu", [-1000, 400])
def test_what_neither_scan_shows_is_marked(pair, has_ct, hu):
    doubt, _ = doubt_of(pair.cbct, with_ball(pair.ct, PLACE, 14, to_hu=hu), pair.ct if has_ct else None)
    assert np.mean(doubt[ball(pair.ct, PLACE, 11)] == DEPARTS) > 0.9
    assert np.mean(doubt[~ball(pair.ct, PLACE, 20) & (sitk.GetArrayFromImage(pair.ct) > -500)] > 0) < 0.005


def test_new_gas_that_the_cbct_shows_hazily_is_no_doubt(pair):
    cbct, sct = (with_ball(each, PLACE, 14, to_hu=hu) for each, hu in ((pair.cbct, -720), (pair.ct, -1000)))
    doubt, check = doubt_of(cbct, sct, pair.ct)
    assert not doubt[ball(pair.ct, PLACE, 11)].any() and check.verdict == "pass"


@pytest.mark.parametrize(("radius_mm", "verdict"), [(10, "pass"), (35, "warn"), (150, "fail")])
def test_the_networks_own_doubt_reaches_the_verdict(pair, radius_mm, verdict):
    unsure = ball(pair.ct, PLACE, radius_mm)
    doubt, check = doubt_of(pair.cbct, pair.ct, pair.ct, [like(np.float32(5 + 100 * unsure), pair.ct)])
    assert np.array_equal(doubt == UNCERTAIN, unsure) and check.verdict == verdict


def test_slight_doubt_is_marked_along_an_edge_and_not_over_an_area(pair):
    line, area = np.zeros((2, *pair.ct.GetSize()[::-1]), bool)
    line[:, 30, 20:80], area[:, 50:80, 20:80] = True, True
    doubt, check = doubt_of(pair.cbct, pair.ct, pair.ct, [like(np.float32(5 + 25 * (line | area)), pair.ct)])
    assert (doubt[line] == UNCERTAIN).all() and not doubt[:, 52:78, 22:78].any() and check.verdict == "pass"


def test_a_thin_edge_is_no_patch(pair):
    solid, skin = ball(pair.ct, (70, 0, 0), 10), ball(pair.ct, PLACE, 40) & ~ball(pair.ct, PLACE, 38)
    skin[np.abs(np.arange(len(skin)) - len(skin) / 2) > 6] = False
    found = sitk.GetArrayFromImage(patches(like(np.uint8(solid | skin), pair.ct))) > 0
    assert found[solid].mean() > 0.8 and not found[skin].any()
