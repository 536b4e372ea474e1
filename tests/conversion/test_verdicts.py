"""`pass` means right: scans that once gave a wrong image without a word, through the shipped weights."""

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from scipy import ndimage

import cbct2ct
import dicom_files
import rt_files as rt
from cbct2ct.core.grids import like
from cbct2ct.core.units import UNKNOWN
from cbct2ct.registration.alignment import align
from cbct2ct.simulation.pairs import simulate_pair
from cbct2ct.simulation.phantoms import generate_patient
from clinic_export import Export
from small_jobs import lopsided, voxels


@pytest.fixture(scope="module")
def ct():
    return sitk.Round(lopsided(generate_patient("pelvis", 7, spacing_mm=(2.0, 2.0, 3.0), length_mm=130)))


@pytest.fixture(scope="module")
def day(ct):
    return simulate_pair(ct, 21, pixel_mm=1.25, length_mm=84, severity=0.5, field_radius_mm=225)


def converted(folder, cbct, ct, **options):
    for name, image in {"cbct": cbct, "ct": ct}.items():
        sitk.WriteImage(image, folder / f"{name}.nii")
    (outcome,) = cbct2ct.convert(folder / "cbct.nii", ct=folder / "ct.nii", out=folder / "out", **options)
    return outcome


def on_grid(outcome, grid):
    image = sitk.ReadImage(outcome.folder / "sct.nii.gz", sitk.sitkFloat32)
    return sitk.GetArrayFromImage(sitk.Resample(image, grid, sitk.Transform(), sitk.sitkNearestNeighbor, -1000))


def tripped(outcome):
    return {check.name: check.verdict for check in outcome.checks if check.verdict != "pass"}


@pytest.fixture(scope="module")
def good(day, ct, tmp_path_factory):
    return converted(tmp_path_factory.mktemp("good"), day.cbct, ct)


def test_a_good_scan_without_a_change_passes(good):
    assert (good.verdict, good.reasons) == ("pass", [])


def test_the_shipped_weights_give_their_known_output(good, day):
    """The error's mean and spread in fat, muscle and bone. Other weights or another chain need other figures."""
    truth = sitk.GetArrayFromImage(day.ct)
    error = on_grid(good, day.ct) - truth
    body = ndimage.binary_erosion(truth > -300, iterations=3)
    parts = [error[body & (low < truth) & (truth < high)] for low, high in [(-150, -50), (0, 100), (200, 2000)]]
    assert [float(each) for part in parts for each in (part.mean(), part.std())] == pytest.approx(
        [0.5, 4.7, 0.0, 4.6, 3.1, 23.4], abs=0.5
    )


def test_a_scan_that_fills_16_bits_gets_the_same_values(good, day, ct, tmp_path):
    values, truth = sitk.GetArrayFromImage(day.cbct).astype(float), sitk.GetArrayFromImage(day.ct)
    outcome = converted(
        tmp_path, like(((values - values.min()) / np.ptp(values) * 65535).astype(np.uint16), day.cbct), ct
    )
    difference = on_grid(outcome, day.ct) - on_grid(good, day.ct)
    assert outcome.verdict != "fail" and "not in HU" in outcome.message
    assert np.abs(difference[np.abs(truth) < 150]).mean() < 10 and abs(np.median(difference[truth > 200])) < 30


def with_bolus(image, gap_mm):
    values, pixel_mm = sitk.GetArrayFromImage(image), image.GetSpacing()[0]
    body = ndimage.binary_fill_holes(ndimage.binary_opening(values > -450, iterations=4, axes=(1, 2)), axes=(1, 2))
    off_skin_mm = ndimage.distance_transform_edt(~body, sampling=(1000, pixel_mm, pixel_mm))
    (_, y, x), (_, middle_y, middle_x) = np.indices(values.shape), ndimage.center_of_mass(body)
    bolus = (np.abs(off_skin_mm - gap_mm - 5) < 5) & (y < middle_y) & (np.abs(x - middle_x) * pixel_mm < 50)
    values[bolus] = np.median(values[body])
    return like(values, image), bolus


@pytest.mark.parametrize("planned", [True, False])
def test_a_bolus_that_stands_off_the_skin_is_kept_whole(day, ct, tmp_path, planned):
    cbct, bolus = with_bolus(day.cbct[:, :, 7:-7], 6)
    sct = on_grid(converted(tmp_path, cbct, with_bolus(ct, 6)[0] if planned else ct), cbct)[bolus]
    assert np.mean(sct < -700) < 0.02 and abs(np.median(sct)) < 150


def test_a_cbct_in_the_place_of_the_planning_ct_fails(day, tmp_path):
    dim = (day.cbct + 1000) * 0.85 - 1000
    outcome = converted(tmp_path, dim, sitk.AdditiveGaussianNoise(dim, 5, seed=1))
    assert tripped(outcome)["ct_values"] == "fail" and not outcome.record.planning_ct_used


def test_what_neither_scan_shows_is_named_and_marked(ct, tmp_path):
    narrow = simulate_pair(ct, 22, pixel_mm=2.0, length_mm=84, severity=0.4, field_radius_mm=120)
    end = ct.TransformPhysicalPointToIndex(narrow.cbct_to_ct.TransformPoint((0, 0, 18)))[2]
    dicom_files.write_series(tmp_path / "in", narrow.cbct)
    dicom_files.write_series(tmp_path / "in", ct[:, :, :end], kind="ct")
    (outcome,) = cbct2ct.convert(tmp_path / "in", out=tmp_path / "out")
    ((low_mm, high_mm),) = outcome.record.no_data_z_mm
    assert tripped(outcome)["no_data"] == "warn" and f"{low_mm:.0f} to {high_mm:.0f} mm" in outcome.message
    assert low_mm == pytest.approx(18, abs=10) and high_mm > 34
    assert (voxels(outcome.folder / "source.nii.gz") == UNKNOWN).any()
    written = pydicom.dcmread(outcome.folder / "rtstruct.dcm")
    heights_mm = {
        roi.ROIName: [contour.ContourData[2] for contour in drawing.ContourSequence]
        for roi, drawing in zip(written.StructureSetROISequence, written.ROIContourSequence, strict=True)
    }
    assert (min(marked := heights_mm["sCT NO DATA"]), max(marked)) == pytest.approx((low_mm, high_mm), abs=0.1)
    assert max(np.abs(heights_mm["sCT from CBCT"])) < 43


def test_the_written_series_shows_its_verdict_and_names_every_input(dicom_errors, tmp_path):
    export = Export(tmp_path / "in")
    rt.saved(export.registration(error_mm=8), tmp_path / "in" / "reg")
    (outcome,) = cbct2ct.convert(tmp_path / "in", out=tmp_path / "out", dose=True)
    path = next((outcome.folder / "dicom").iterdir())
    written, page = pydicom.dcmread(path), (outcome.folder / "report.html").read_text()
    assert written.SeriesDescription.startswith("WARNINGS") and "unlike the training data" in written.ImageComments
    assert "from the alignment that" in outcome.record.verdicts.plan.reasons[0]  # The set-up is no fault of the image.
    assert "alignment" not in written.ImageComments
    scans = [dicom_files.uid_of("ID-4711", name, "series") for name in ("cbct", "ct")]
    objects = {
        dicom_files.uid_of("reg"),
        *(dicom_files.uid_of("ID-4711", one, "instance") for one in ("rs", "rp", "rd")),
    }
    assert [one.SeriesInstanceUID for one in written.RelatedSeriesSequence] == scans
    assert {one.ReferencedSOPInstanceUID for one in written.SourceInstanceSequence} == objects
    assert {one.uid for own in outcome.record.used.values() for one in own} == {*scans, *objects}
    assert all(uid in page for uid in (*scans, *objects)) and dicom_errors(path) == []


def spine(z_mm, seed, *, bone_hu=800):
    """A trunk on flat air, with vertebrae and ribs."""
    z, y, x = np.meshgrid(z_mm, *[(np.arange(120) - 59.5) * 2.5] * 2, indexing="ij")
    hu = np.select([np.hypot(x / 105, y / 72) < 1, np.hypot((x - 6) / 125, y / 88) < 1], [40.0, -95.0], -1000)
    hu[(np.hypot(x - 4, y - 45) < 18) & (z % 30 > 7)] = bone_hu
    for at_x, at_y, radius in (70, 12, 12), (-62, 25, 9), (-25, -50, 8):
        hu[(np.hypot(x - at_x, y - at_y) < radius) & (z % 30 < 14)] = bone_hu
    hu[(np.hypot(x - 35, y + 35) < 16) & (np.abs(z) < 14)] = bone_hu
    image = sitk.GetImageFromArray(
        (hu + (hu > -1000) * np.random.default_rng(seed).normal(0, 12, hu.shape)).astype(np.float32)
    )
    image.SetSpacing((2.5, 2.5, 3))
    image.SetOrigin((-148.75, -148.75, float(z_mm[0])))
    return image


def test_an_aligned_phantom_on_flat_air_with_faint_bones_keeps_its_alignment(tmp_path):
    dicom_files.write_series(tmp_path / "in", spine(np.arange(-42, 43, 3), 1), frame="ct")
    dicom_files.write_series(tmp_path / "in", spine(np.arange(-60, 61, 3), 2, bone_hu=420), kind="ct")
    (outcome,) = cbct2ct.convert(tmp_path / "in", out=tmp_path / "out")
    checks = {check.name: check for check in outcome.checks}
    assert (
        checks["stored_alignment"].value < 1 and checks["mirroring"].verdict == checks["similarity"].verdict == "pass"
    )


@pytest.mark.parametrize(
    ("site", "seed", "first"), [("head", 2, 18), ("head", 2, 30), ("head", 3, 30), ("pelvis", 1, 13)]
)
def test_a_ct_that_ends_near_a_short_cbct_gives_the_right_level_or_fails(site, seed, first):
    ct = lopsided(generate_patient(site, seed, spacing_mm=(2, 2, 3), length_mm=300))
    day = simulate_pair(ct, 3, pixel_mm=2.0, length_mm=150, severity=0.4)
    cbct = day.cbct[:, :, first : first + (14 if site == "head" else 24)]
    centre_mm = cbct.TransformContinuousIndexToPhysicalPoint([(count - 1) / 2 for count in cbct.GetSize()])
    true_mm, verdicts = day.cbct_to_ct.TransformPoint(centre_mm), []
    for beyond in (-9, -4, 0, 30):
        fit = align(cbct, ct[:, :, : ct.TransformPhysicalPointToIndex(true_mm)[2] + beyond], deformable=False)
        assert fit.verdict == "fail" or np.linalg.norm(np.subtract(fit.rigid.TransformPoint(centre_mm), true_mm)) < 3
        verdicts.append(fit.verdict)
    assert (verdicts[0], verdicts[-1]) == ("fail", "pass")
