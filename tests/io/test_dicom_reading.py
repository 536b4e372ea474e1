import contextlib
import random
import shutil
import zipfile

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from hypothesis import given, settings
from hypothesis import strategies as st
from pydicom import uid
from scipy.spatial.transform import Rotation

from cbct2ct.cases.find import find_cases
from cbct2ct.checks import limits
from cbct2ct.errors import InputError
from cbct2ct.io.images import read_image, scan_checks
from dicom_files import (
    ORIENTATIONS,
    assert_same_image,
    ct_slices,
    decimals,
    dicom_object,
    enhanced,
    marker_image,
    marker_mm,
    save,
    set_pixels,
    uid_of,
    write_export,
    write_series,
    zip_folder,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

IMAGE = marker_image()  # Its slices lie at z = -100, -97, ... -85.


def read(slices, folder, **options):
    save(slices, folder, **options)
    return read_image(folder)


def move(dataset, shift_mm):
    dataset.ImagePositionPatient = decimals(np.add(np.array(dataset.ImagePositionPatient, float), shift_mm))


def resampled(folder):
    (case,) = find_cases(folder, need_ct=False)
    (case,) = find_cases(folder, need_ct=False, series=[f"resample={case.cbct.series.id}"])
    assert case.refusal is None
    return read_image(case.cbct)


@settings(max_examples=30, derandomize=True, deadline=None)
@given(
    st.sampled_from(list(ORIENTATIONS)),
    st.tuples(*[st.floats(0.3, 5)] * 3),
    st.tuples(*[st.floats(-900, 900)] * 3),
    st.sampled_from([0, 0.1, -12]),
    st.integers(0, 99),
)
def test_a_marker_keeps_its_coordinates(tmp_path_factory, position, spacing, origin, degrees, seed):
    image = marker_image(position, spacing=spacing, origin=origin)
    turn = Rotation.from_euler("y", degrees, degrees=True).as_matrix()
    image.SetDirection((turn @ np.reshape(image.GetDirection(), (3, 3))).ravel())
    slices = ct_slices(image, SliceThickness=7, SpacingBetweenSlices=9, GantryDetectorTilt=20)
    for number, one in enumerate(reversed(slices)):
        one.InstanceNumber = number
    result = read(slices, tmp_path_factory.mktemp("marker"), shuffle=seed)
    np.testing.assert_allclose(marker_mm(result), marker_mm(image), atol=0.001)
    assert_same_image(result, image, mm=0.001)


def test_jitter_passes(tmp_path):
    slices = ct_slices()
    for number, one in enumerate(slices):
        move(one, [0.001 * (-1) ** number] * 3)
    assert_same_image(read(slices, tmp_path), IMAGE, mm=0.0011)


def test_a_missing_slice_is_refused_by_position_and_interpolated_on_request(tmp_path):
    slices = ct_slices()
    with pytest.raises(InputError, match=r"missing a slice at z = -94 mm.*--series resample=s"):
        read(slices[:2] + slices[3:], tmp_path)
    expected = sitk.Image(IMAGE)
    expected[:, :, 2] = (IMAGE[:, :, 1] + IMAGE[:, :, 3]) * 0.5
    assert_same_image(resampled(tmp_path), expected)
    (case,) = find_cases(tmp_path, need_ct=False, series=[f"resample={slices[0].SeriesInstanceUID}"])
    assert "interpolated, as requested" in case.reasons[0]


def test_uneven_gaps_are_refused(tmp_path):
    slices = ct_slices()
    for one in slices[3:]:
        move(one, [0, 0, 0.4])
    with pytest.raises(InputError, match=r"uneven gaps.*between z = -94 mm and z = -90.6 mm is 3.4 mm"):
        read(slices, tmp_path)


@pytest.mark.parametrize("shift_mm", [2, -2])
def test_tilt_is_found_from_the_positions_and_resampled_on_request(tmp_path, shift_mm):
    slices = ct_slices(GantryDetectorTilt=0)
    for number, one in enumerate(slices):
        move(one, [0, shift_mm * number, 0])
    with pytest.raises(InputError, match="gantry tilt of 34 degrees"):
        read(slices, tmp_path)
    np.testing.assert_allclose(marker_mm(resampled(tmp_path)), marker_mm(IMAGE) + np.array([0, shift_mm, 0]))


def test_identical_duplicates_are_dropped_and_conflicting_ones_refused(tmp_path):
    slices = ct_slices()
    save(slices[1:3], tmp_path / "again")
    assert_same_image(read(slices, tmp_path), IMAGE)
    save(ct_slices(marker_image(seed=5))[1:2], tmp_path / "again")
    with pytest.raises(InputError, match="conflicting slices at z = -97 mm"):
        read_image(tmp_path)


def test_each_slice_has_its_own_rescale_and_unsigned_values_stay_positive(tmp_path):
    slices, stored = ct_slices(), np.full((10, 12), 40001, np.uint16)
    for number, one in enumerate(slices):
        set_pixels(one, stored)
        one.RescaleSlope, one.RescaleIntercept = 1 / 2**number, -1000.5 - number
    expected = [40001 / 2**number - 1000.5 - number for number in range(6)]
    np.testing.assert_array_equal(sitk.GetArrayFromImage(read(slices, tmp_path))[:, 0, 0], expected)


def test_unused_bits_are_ignored(tmp_path):
    slices = ct_slices()
    for one in slices:
        set_pixels(one, np.full((10, 12), 0x0FFF, np.int16))
        one.BitsStored, one.HighBit = 12, 11
    assert read(slices, tmp_path)[0, 0, 0] == -1 - 1024


def test_padding_that_would_look_like_metal_is_air(tmp_path):
    slices = ct_slices()
    for one in slices:
        set_pixels(one, np.tile(np.array([63536, 1024], np.uint16), (10, 6)))
        one.add_new("PixelPaddingValue", "US", 63536)
    assert set(sitk.GetArrayFromImage(read(slices, tmp_path)).ravel()) == {-1000, 0}


@pytest.mark.parametrize(("value", "limit"), [(1024, None), (3000, None), (900, 1100), (-2000, -1500)])
def test_declared_padding_is_no_tissue_whatever_its_value(tmp_path, value, limit):
    outside = np.hypot(*(np.indices((40, 40)) - 19.5)) > 18
    stored = np.where(outside, value if limit is None else np.resize([value, limit], outside.shape), 1200)
    stored[20, 20], slices = 1024, ct_slices(marker_image(size=(40, 40, 3)))
    for one in slices:
        set_pixels(one, stored.astype(np.int16))
        one.add_new("PixelPaddingValue", "SS", value)
        one.add_new("PixelPaddingRangeLimit", "SS", limit)
    hu = sitk.GetArrayFromImage(read(slices, tmp_path))[0]
    assert np.ptp(hu[outside]) == 0 and hu[outside].max() <= -1000
    assert np.array_equal(hu[~outside], stored[~outside] - 1024)


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"RescaleType": "ED"}, "Rescale Type ED"),
        ({"RescaleType": "US"}, "Rescale Type US"),
        ({"AnatomicalOrientationType": "QUADRUPED"}, "QUADRUPED"),
    ],
)
def test_values_that_are_not_hu_and_axes_that_are_not_a_humans_are_refused(tmp_path, attributes, message):
    with pytest.raises(InputError, match=message):
        read(ct_slices(**attributes), tmp_path)
    (case,) = find_cases(tmp_path, need_ct=False, series=f"cbct={uid_of('ID-4711', 'cbct', 'series')}")
    assert (case.refusal is None) == (attributes == {"RescaleType": "US"})


def test_files_without_preamble_meta_or_extension_and_with_long_decimals(tmp_path, monkeypatch):
    monkeypatch.setattr(pydicom.config.settings, "writing_validation_mode", pydicom.config.IGNORE)
    monkeypatch.setattr(pydicom.config.settings, "reading_validation_mode", pydicom.config.IGNORE)
    slices = ct_slices(PixelSpacing=["2.00000000000000000001", "1.50000000000000000001"], RTPlanLabel="as XVI does")
    assert_same_image(read(slices, tmp_path, bare=True, suffix=""), IMAGE)


@pytest.mark.parametrize(
    "syntax",
    [
        uid.ImplicitVRLittleEndian,
        uid.DeflatedExplicitVRLittleEndian,
        uid.RLELossless,
        uid.JPEGLSLossless,
        uid.JPEG2000Lossless,
    ],
    ids=lambda syntax: syntax.keyword,
)
@pytest.mark.parametrize("multi_frame", [False, True])
def test_every_encoding_gives_the_plain_series(tmp_path, syntax, multi_frame):
    image = marker_image("FFS", size=(40, 36, 4))
    image[0, 0, 0] = -3024  # Negative as stored.
    slices = ct_slices(image)
    slices = [enhanced([slices[number] for number in (2, 0, 3, 1)])] if multi_frame else slices
    for one in slices:
        one.BitsStored, one.HighBit = 13, 12
        if syntax.is_compressed:
            one.compress(syntax)
        else:
            one.file_meta.TransferSyntaxUID = syntax
    paths = save(slices, tmp_path)
    assert_same_image(read_image(paths[0] if multi_frame else tmp_path), image)
    paths[0].write_bytes(paths[0].read_bytes()[:-200])
    with pytest.raises(InputError, match="truncated"):
        read_image(tmp_path)


@pytest.mark.parametrize("command", [("dcmcjpeg", "+e1"), ("dcmconv", "+tb"), ("dcmconv", "+ti", "-e")], ids=" ".join)
@pytest.mark.parametrize("multi_frame", [False, True])
def test_lossless_jpeg_big_endian_and_undefined_lengths(tmp_path, tool, command, multi_frame):
    slices = ct_slices(IMAGE - 500)
    for path in save([enhanced(slices)] if multi_frame else slices, tmp_path):
        assert tool(*command, path, path).returncode == 0
    assert_same_image(read_image(tmp_path), IMAGE - 500)


@pytest.mark.parametrize("private_bytes", [15400, 15600, 40000])
def test_a_long_header_is_read_to_its_end(tmp_path, private_bytes):
    slices = ct_slices()
    for one in slices:
        one.private_block(0x0019, "VENDOR", create=True).add_new(1, "OB", bytes(private_bytes))
    assert_same_image(read(slices, tmp_path), IMAGE)


def test_a_last_slice_cut_anywhere_is_never_dropped_in_silence(tmp_path):
    last = save(ct_slices()[:3], tmp_path)[-1]
    whole = last.read_bytes()
    for length in range(0, len(whole), 7):
        last.write_bytes(whole[:length])
        with pytest.raises(InputError, match="truncated"):
            read_image(tmp_path)


def test_a_dcm_file_that_is_not_dicom_is_reported(tmp_path):
    (tmp_path / "junk.dcm").write_bytes(random.Random(0).randbytes(900))
    with pytest.raises(InputError, match="not readable as DICOM"):
        read_image(tmp_path)
    assert_same_image(read(ct_slices(), tmp_path), IMAGE)
    assert "junk.dcm is not readable as DICOM" in scan_checks(tmp_path)[0].message


def test_damaged_bytes_give_an_image_or_a_clear_error(tmp_path):
    path = save(ct_slices()[:3], tmp_path)[1]
    whole, generator = path.read_bytes(), random.Random(0)
    for _ in range(300):
        damaged = bytearray(whole)
        damaged[generator.randrange(128, len(whole) - 240)] = generator.randrange(256)
        path.write_bytes(damaged)
        with contextlib.suppress(InputError):
            read_image(tmp_path)


@pytest.mark.parametrize(
    ("keyword", "value", "message"),
    [
        ("PixelSpacing", [2, 1.6], "changes its pixel spacing at z = -94 mm"),
        ("ImageOrientationPatient", [-1, 0, 0, 0, 1, 0], "changes its orientation"),
        ("ImagePositionPatient", None, "lacks a valid position"),
        ("RescaleSlope", 0, "rescale slope"),
        ("BitsAllocated", 12, "does not store its pixels as CT images do"),
        ("Rows", 5, "more pixels than its rows and columns say"),
        ("Rows", 500, "truncated"),
        ("PatientID", "someone else", "different patient IDs"),
        ("FrameOfReferenceUID", "1.2.3", "different frames of reference"),
    ],
)
def test_an_odd_slice_is_refused(tmp_path, keyword, value, message):
    slices = ct_slices()
    setattr(slices[2], keyword, value)
    with pytest.raises(InputError, match=message):
        read(slices, tmp_path)


def test_a_skewed_orientation_and_a_single_slice_are_refused(tmp_path):
    with pytest.raises(InputError, match="not two perpendicular unit vectors"):
        read(ct_slices(ImageOrientationPatient=[1, 0, 0, 0.2, 0.98, 0]), tmp_path)
    with pytest.raises(InputError, match=r"single slice.*Give the folder"):
        read_image(save(ct_slices(), tmp_path)[0])


def test_what_anonymisers_do_to_uids_is_forgiven(tmp_path):
    for patient in ("a", "b"):
        slices = ct_slices(patient=patient, SeriesInstanceUID="1.2.3", SOPInstanceUID="1.2.4")
        save(slices, tmp_path / "one series UID" / patient)
    cases = find_cases(tmp_path / "one series UID", need_ct=False)
    assert len({case.patient for case in cases}) == 2
    assert_same_image(read_image(cases[1].cbct), IMAGE)
    for number, one in enumerate(slices):
        one.FrameOfReferenceUID = uid_of(number)
    save(slices, tmp_path / "a frame a slice")
    (case,) = find_cases(tmp_path / "a frame a slice", need_ct=False)
    assert (case.refusal, case.cbct.frame_uid) == (None, None)


def test_a_zip_is_read_in_place_whatever_its_names(tmp_path):
    paths = save(ct_slices(), tmp_path / "plain")
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for path, folder in zip(paths, ["../../", "/abs/", "a\\b\\", "", "./", "x/"], strict=True):
            archive.writestr(folder + path.name, path.read_bytes())
        archive.writestr("__MACOSX/._0000.dcm", b"resource fork")
    before = set(tmp_path.rglob("*"))
    assert_same_image(read_image(tmp_path / "a.zip"), IMAGE)
    zipped, plain = (find_cases(tmp_path / name, need_ct=False)[0] for name in ("a.zip", "plain"))
    assert (zipped.name, zipped.cbct.content_hash()) == (plain.name, plain.cbct.content_hash())
    assert set(tmp_path.rglob("*")) == before


def test_a_bad_zip_is_refused(tmp_path):
    path = zip_folder(write_series(tmp_path / "a"), tmp_path / "a.zip")
    whole = path.read_bytes()
    path.write_bytes(whole[:-100])
    with pytest.raises(InputError, match="truncated or is not a zip"):
        read_image(path)
    path.write_bytes(whole[:300] + bytes(50) + whole[350:])
    with pytest.raises(InputError, match="damaged"):
        read_image(path)
    flags = whole.rindex(b"PK\x01\x02") + 8
    path.write_bytes(whole[:flags] + b"\x01" + whole[flags + 1 :])
    with pytest.raises(InputError, match="encrypted"):
        read_image(path)


@pytest.mark.parametrize("limit", ["MAX_FILES", "MAX_UNZIPPED_BYTES", "MAX_DICOM_FILE_BYTES", "MAX_VOXELS"])
def test_limits(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(limits, limit, 5)
    with pytest.raises(InputError, match="the limit of"):
        read_image(zip_folder(write_series(tmp_path / "a"), tmp_path / "a.zip"))


def test_several_scans_are_refused_with_a_table_that_names_nobody(tmp_path):
    with pytest.raises(InputError, match=r"(?s)holds 3 scans.*planning CT.*CBCT.*CBCT") as error:
        read_image(write_export(tmp_path))
    assert "4711" not in str(error.value).replace(str(tmp_path), "")


def test_xvi_files_are_named_for_what_they_are(tmp_path):
    (tmp_path / "database").mkdir()
    (tmp_path / "database" / "1.3.46.SCAN").write_bytes(bytes(999))
    with pytest.raises(InputError, match=r"Elekta XVI database.*export the reconstruction as DICOM"):
        read_image(tmp_path / "database")
    save([dicom_object(uid.RawDataStorage, "REG", Manufacturer="ELEKTA")], tmp_path / "raw")
    with pytest.raises(InputError, match="XVI raw data: labelled REG, but neither a registration nor an image"):
        find_cases(tmp_path / "raw", need_ct=False)


def test_files_replaced_after_listing_are_noticed(tmp_path):
    save(ct_slices(), tmp_path / "a")
    (case,) = find_cases(tmp_path / "a", need_ct=False)
    before = case.cbct.content_hash()
    save(ct_slices(patient="someone else"), tmp_path / "a")
    assert case.cbct.content_hash() != before
    with pytest.raises(InputError, match="changed after they were listed"):
        read_image(case.cbct)
    shutil.rmtree(tmp_path / "a")
    with pytest.raises(InputError, match="does not exist"):
        read_image(case.cbct)
