import numpy as np
import pytest
import SimpleITK as sitk

from cbct2ct.cases.find import find_cases
from cbct2ct.errors import InputError
from cbct2ct.simulation.pairs import simulate_pair
from cbct2ct.simulation.phantoms import generate_patient

array = sitk.GetArrayFromImage


def patient(site="pelvis", seed=0):
    return generate_patient(site, seed, spacing_mm=(3, 3, 4), length_mm=160)


@pytest.mark.parametrize("site", ["pelvis", "head"])
def test_patients_have_all_tissues_and_differ_by_seed(site):
    first, again, other = (array(patient(site, seed)) for seed in (1, 1, 2))
    assert np.array_equal(first, again)
    assert np.abs(first - other)[first > -500].mean() > 50
    for low_hu, high_hu in [(-1001, -990), (-130, -70), (20, 70), (400, 3000)]:
        assert ((first > low_hu) & (first < high_hu)).sum() > 500


def test_unknown_site_is_refused():
    with pytest.raises(InputError, match="pelvis or head"):
        generate_patient("knee", 0)


@pytest.mark.parametrize("orientation", ["LPS", "RAI", "SPL"])
def test_the_transform_of_a_pair_leads_back_to_its_ct(orientation):
    ct = sitk.DICOMOrient(patient(), orientation)
    pair = simulate_pair(ct, 5, pixel_mm=3.0, length_mm=40)
    expected = sitk.Resample(ct, pair.cbct, pair.cbct_to_ct, sitk.sitkLinear, -1000.0)
    assert np.abs(array(expected) - array(pair.ct)).max() <= 1
    body = (array(pair.ct) > -500) & (array(pair.cbct) > -1000)
    assert np.corrcoef(array(pair.cbct)[body], array(pair.ct)[body])[0, 1] > 0.7


def test_images_that_are_no_ct_are_refused():
    with pytest.raises(InputError, match="calibrated CT"):
        simulate_pair(patient() + 1000, 0)
    with pytest.raises(InputError, match="needs a volume"):
        simulate_pair(patient()[:, :, 20:21], 0)


def test_command_makes_labelled_pairs_and_survives_a_bad_ct(cli, tmp_path):
    (tmp_path / "cts").mkdir()
    sitk.WriteImage(patient(), tmp_path / "cts" / "good.nii")
    (tmp_path / "cts" / "bad.nii").write_bytes(b"not an image")
    result = cli("simulate", tmp_path / "cts", "--out", tmp_path / "out", "--length-mm", 12)
    assert result.status == 1 and "gave no pairs: bad" in result.err
    cases = find_cases(tmp_path / "out" / "manifest.csv", need_ct=True)
    assert [case.name for case in cases] == ["good_sim01", "good_sim02"]
    assert len({case.patient for case in cases}) == 1 and all(case.simulated and case.aligned for case in cases)
    assert "not empty" in cli("simulate", "--phantom", "head", "--out", tmp_path / "out").err
    assert cli("simulate", tmp_path / "cts" / "bad.nii", "--out", tmp_path / "none").status == 2
    assert not (tmp_path / "none").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [([], "Give either"), (["--phantom", "knee"], "Give either"), (["--phantom", "head", "--pairs", 0], "1 or more")],
)
def test_command_refuses_bad_options(cli, tmp_path, options, message):
    result = cli("simulate", *options, "--out", tmp_path / "out")
    assert result.status == 2 and message in result.err
