import numpy as np
import pytest
import SimpleITK as sitk

from cbct2ct.cases.find import find_cases
from cbct2ct.errors import InputError
from cbct2ct.simulation.pairs import simulate_pair
from cbct2ct.simulation.phantoms import generate_patient
from cbct2ct.simulation.scanner import RandomScanner
from cbct2ct.simulation.scatter import AXIS_MM, scatter_gain

array = sitk.GetArrayFromImage


def patient(site="pelvis", seed=0):
    return generate_patient(site, seed, spacing_mm=(3, 3, 4), length_mm=160)


def water_cylinder(pixel_mm=2.0):
    axis_mm = (np.arange(200) - 99.5) * pixel_mm
    radius_mm = np.hypot(axis_mm[:, None], axis_mm)
    return (radius_mm < 150).astype(np.float32)[None], radius_mm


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


def test_scatter_cups_a_cylinder():
    radius_mm = np.hypot(AXIS_MM[:, None], AXIS_MM)
    gain = scatter_gain((radius_mm < 150).astype(np.float32), 1.0)
    assert gain[radius_mm < 30].mean() < -0.03 and gain[(radius_mm > 125) & (radius_mm < 145)].mean() > 0.02
    assert not scatter_gain((radius_mm < 150).astype(np.float32), 0.0).any()


def test_a_patch_is_imaged_as_in_the_whole_slice():
    volume, region = water_cylinder()[0], (slice(30, 90), slice(70, 190))
    images = []
    for part in (region, (slice(None), slice(None))):
        scanner = RandomScanner(np.random.default_rng(3), field_radius_mm=140, severity=1.0)
        scanner.noise = 0
        images.append(scanner.scan(volume, [0], pixel_mm=2.0, region=part)[0][0])
    assert np.allclose(images[0][1:-1, 1:-1], images[1][region][1:-1, 1:-1], atol=1e-4)


def test_scanners_vary_in_calibration_and_noise_and_have_a_limited_field():
    volume, radius_mm = water_cylinder()
    levels, noises = [], []
    for seed in range(30):
        image, fov_mask = RandomScanner(np.random.default_rng(seed), field_radius_mm=130).scan(
            volume, [0], pixel_mm=2.0
        )
        assert np.array_equal(fov_mask, radius_mm <= 130) and not image[0][~fov_mask].any()
        levels.append(image[0][radius_mm < 100].mean())
        noises.append(np.diff(image[0, 80:120, 80:120]).std())
    assert min(levels) < 0.8 < 1 < max(levels)
    assert max(noises) > 3 * min(noises) > 0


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
