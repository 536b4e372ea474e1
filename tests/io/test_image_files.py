import gzip
import pickle
import random
import subprocess
import sys
import zlib

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from cbct2ct.checks import limits
from cbct2ct.errors import Cbct2ctError, InputError
from cbct2ct.io.images import Scan, read_image, scan_checks, write_image
from dicom_files import assert_same_image, marker_image

FORMATS = [".nii", ".nii.gz", ".mha", ".nrrd"]
VOXELS = np.arange(4 * 5 * 6, dtype=np.int16).reshape(4, 5, 6)
TURN = Rotation.from_euler("z", 28, degrees=True).as_matrix()
AFFINE = np.array([[-1.5, 0, 0, 10], [0, 2, 0, -20], [0, 0, 3, 30], [0, 0, 0, 1.0]])


def nifti(path, voxels=VOXELS, sform=AFFINE, qform=None, kind=nibabel.Nifti1Image, header=None):
    image = kind(voxels, None, header)
    image.set_sform(sform, int(sform is not None))
    image.set_qform(qform, int(qform is not None))
    image.to_filename(path)
    return path


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.tuples(*[st.sampled_from([0, 90, 180, 270, 17.5])] * 3), st.booleans(), st.sampled_from(FORMATS))
def test_any_geometry_survives_writing_and_reading(tmp_path_factory, angles, mirrored, suffix):
    image, path = marker_image(), tmp_path_factory.mktemp("geometry") / f"image{suffix}"
    rotation = Rotation.from_euler("xyz", angles, degrees=True).as_matrix()
    image.SetDirection((rotation * [1, 1, -1 if mirrored else 1]).ravel())
    write_image(image, path)
    assert_same_image(read_image(path), image)
    assert_same_image(sitk.ReadImage(path), image)
    if "nii" in suffix:
        written = nibabel.load(path)
        np.testing.assert_allclose(written.get_qform(), written.get_sform(), atol=2e-3)
        assert_same_image(read_image(nifti(path, written.get_fdata(), None, written.get_sform())), image, mm=0.03)
    sitk.WriteImage(image, path, useCompression=True)
    assert_same_image(read_image(path), image)


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("pixel", [sitk.sitkUInt8, sitk.sitkInt16, sitk.sitkInt64, sitk.sitkFloat64])
def test_the_pixel_type_is_written_and_float32_is_read(tmp_path, suffix, pixel):
    path = tmp_path / "new" / f"image{suffix}"
    write_image(sitk.Cast(marker_image() > 0, pixel), path)
    assert sitk.ReadImage(path).GetPixelID() == pixel
    assert read_image(path).GetPixelID() == sitk.sitkFloat32


def test_the_same_image_gives_the_same_bytes(tmp_path):
    for name in ("a.nii.gz", "b.nii.gz", "c.nii"):
        write_image(marker_image(), tmp_path / name)
    assert (tmp_path / "a.nii.gz").read_bytes() == (tmp_path / "b.nii.gz").read_bytes()
    assert gzip.decompress((tmp_path / "a.nii.gz").read_bytes()) == (tmp_path / "c.nii").read_bytes()


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_full_disk_is_an_error_and_keeps_the_old_file(tmp_path, full_disk, suffix):
    path = tmp_path / f"image{suffix}"
    path.write_text("old")
    with pytest.raises(Cbct2ctError, match="free disk space"), full_disk(4000):
        write_image(marker_image(size=(20, 20, 20)), path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_an_unknown_output_format_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"ends in \.nii\.gz"):
        write_image(marker_image(), tmp_path / "image.png")


@pytest.mark.parametrize("kind", [nibabel.Nifti1Image, nibabel.Nifti2Image])
@pytest.mark.parametrize("byte_order", "<>")
def test_nifti_is_scaled_once_and_squeezed(tmp_path, kind, byte_order):
    image = kind(VOXELS[..., None], AFFINE, kind.header_class(endianness=byte_order), dtype=np.int16)
    image.header.set_slope_inter(2.5, -1000)
    image.to_filename(tmp_path / "a.nii.gz")
    read = read_image(tmp_path / "a.nii.gz")
    np.testing.assert_array_equal(sitk.GetArrayFromImage(read).T, VOXELS * 2.5 - 1000)
    assert read.TransformIndexToPhysicalPoint((1, 1, 1)) == (-8.5, 18, 33)


def test_nifti_in_metres_is_read_in_mm(tmp_path):
    header = nibabel.Nifti1Header()
    header.set_xyzt_units("meter")
    path = nifti(tmp_path / "a.nii", sform=np.diag([0.001, 0.001, 0.001, 1]) @ AFFINE, header=header)
    assert read_image(path).GetSpacing() == pytest.approx((1.5, 2, 3))


def skewed(amount):
    return AFFINE + np.array([[0, 0, 0, 0], [0, 0, amount, 0], [0] * 4, [0] * 4])


def test_skew_from_rounding_is_repaired(tmp_path):
    direction = np.reshape(read_image(nifti(tmp_path / "a.nii", sform=skewed(0.001))).GetDirection(), (3, 3))
    np.testing.assert_allclose(direction @ direction.T, np.eye(3), atol=1e-12)


def test_a_shifted_qform_is_reported_and_the_sform_used(tmp_path):
    shifted = AFFINE.copy()
    shifted[2, 3] += 7
    assert read_image(nifti(tmp_path / "a.nii", qform=shifted)).GetOrigin() == (-10, 20, 30)
    assert "qform and an sform in conflict, by 7.00 mm" in scan_checks(tmp_path / "a.nii")[0].message


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sform": skewed(0.5)}, r"sheared: its axes are 9\.46 degrees"),
        ({"qform": np.diag([-1, 1, 1, 1]) @ AFFINE}, "qform and an sform in conflict"),
        ({"qform": nibabel.affines.from_matvec(TURN) @ AFFINE}, "qform and an sform in conflict"),
        ({"sform": None}, "no orientation"),
        ({"sform": np.diag([1, 0, 1, 1])}, "voxel size or position that is zero"),
        ({"sform": np.diag([1, 1, 3000, 1])}, "18,000 mm across, past the limit"),
        ({"voxels": np.zeros((4, 5, 6, 2), np.int16)}, r"4D image \(4x5x6x2\)"),
        ({"voxels": np.zeros((4, 5), np.int16)}, "single slice"),
        ({"voxels": VOXELS.astype(np.complex64)}, "complex numbers"),
        ({"voxels": np.where(VOXELS < 3, np.nan, 0)}, "3 NaN or infinite voxels"),
    ],
)
def test_bad_nifti_is_refused(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        read_image(nifti(tmp_path / "a.nii.gz", **options))


@pytest.mark.parametrize("suffix", [".mha", ".nrrd"])
def test_other_formats_get_the_same_checks(tmp_path, suffix):
    path, image = tmp_path / f"a{suffix}", marker_image()
    sitk.WriteImage(sitk.JoinSeries([image]), path)
    assert_same_image(read_image(path), image)
    with_nan, sheared = marker_image(), marker_image()
    with_nan[0, 0, 0] = float("inf")
    sheared.SetDirection([1, 0, 0, 0, 1, 0.2, 0, 0, 1])
    for bad, message in (
        (with_nan, "NaN or infinite"),
        (sheared, "sheared"),
        (sitk.JoinSeries([image, image]), "4D"),
        (sitk.Compose(image, image), "several values"),
    ):
        sitk.WriteImage(bad, path)
        with pytest.raises(InputError, match=message):
            read_image(path)


NRRD = "NRRD0004\ntype: uint8\ndimension: 3\nsizes: 2 2 2\nencoding: raw\n{}\n"
META = "NDims = 3\nDimSize = 2 2 2\nElementType = MET_UCHAR\n{}ElementDataFile = LOCAL\n"
AXES, MATRIX = "space directions: (1,0,0) (0,1,0) (0,0,1)\n", "TransformMatrix = 1 0 0 0 1 0 0 0 1\n"


@pytest.mark.parametrize(
    ("name", "header", "expected"),
    [
        ("a.nrrd", NRRD.format(""), "no orientation"),
        ("a.nrrd", NRRD.format(f"space: scanner-xyz\n{AXES}"), "no orientation"),
        ("a.nrrd", NRRD.format(f"space dimension: 3\n{AXES}"), "no orientation"),
        ("a.nrrd", NRRD.format(f'space: LPS\n{AXES}space units: "in" "in" "in"\n'), "units of length"),
        ("a.nrrd", NRRD.format(f'space: RAS\n{AXES}space units: "cm" "cm" "cm"\n'), (-10, -10, 10)),
        ("a.mha", META.format(""), "no orientation"),
        ("a.mha", META.format(f"{MATRIX}AnatomicalOrientation = ???\n"), "no orientation"),
        ("a.mha", META.format(f"{MATRIX}AnatomicalOrientation = LPI\n"), "no orientation"),
        ("a.mha", META.format(f"{MATRIX}DistanceUnits = cm\n"), (10, 10, 10)),
    ],
)
def test_a_space_that_is_not_lps_in_mm_is_read_rightly_or_refused(tmp_path, name, header, expected):
    (tmp_path / name).write_bytes(header.encode() + bytes(8))
    if isinstance(expected, tuple):
        assert read_image(tmp_path / name).TransformIndexToPhysicalPoint((1, 1, 1)) == expected
    else:
        with pytest.raises(InputError, match=expected):
            read_image(tmp_path / name)


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("compressed", [False, True])
def test_truncated_and_random_files_are_refused(tmp_path, suffix, compressed):
    path = tmp_path / f"a{suffix}"
    sitk.WriteImage(marker_image(), path, useCompression=compressed)
    whole = path.read_bytes()
    for content in (whole[:-40], whole[: len(whole) // 2], whole[:100], b"", random.Random(0).randbytes(3000)):
        path.write_bytes(content)
        with pytest.raises(InputError, match="damaged"):
            read_image(path)


@pytest.mark.parametrize("suffix", [".nii.gz", ".mha", ".nrrd"])
def test_damage_within_compressed_voxels_is_noticed(tmp_path, suffix):
    path = tmp_path / f"a{suffix}"
    sitk.WriteImage(marker_image(), path, useCompression=True)
    whole = path.read_bytes()
    path.write_bytes(whole[:-300] + bytes(20) + whole[-280:])
    with pytest.raises(InputError, match="damaged"):
        read_image(path)


@pytest.mark.parametrize("suffix", FORMATS)
def test_too_many_voxels_are_refused(tmp_path, monkeypatch, suffix):
    write_image(marker_image(), tmp_path / f"a{suffix}")
    monkeypatch.setattr(limits, "MAX_VOXELS", 700)
    with pytest.raises(InputError, match="12x10x6 voxels, past the limit of 700"):
        read_image(tmp_path / f"a{suffix}")


@pytest.mark.parametrize("suffix", [".mhd", ".nhdr"])
def test_detached_voxels_are_read_and_hashed(tmp_path, suffix):
    scan = pickle.loads(pickle.dumps(Scan(tmp_path / f"a{suffix}")))
    sitk.WriteImage(marker_image(seed=1), scan.path)
    before = scan.content_hash()
    sitk.WriteImage(marker_image(seed=2), scan.path)
    assert scan.content_hash() != before
    assert_same_image(read_image(scan), marker_image(seed=2))
    (tmp_path / "a.raw").unlink()
    with pytest.raises(InputError, match=r"a\.raw, which does not exist"):
        read_image(scan)
    with pytest.raises(InputError, match="could not be read"):
        scan.content_hash()


def test_what_is_no_image_is_refused(tmp_path):
    (tmp_path / "a.png").write_bytes(b"\x89PNG")
    with pytest.raises(InputError, match="not an image in a known format"):
        read_image(tmp_path / "a.png")
    with pytest.raises(InputError, match="does not exist"):
        read_image(tmp_path / "b.nii")


def test_inspecting_nifti_imports_neither_scipys_science_nor_torch(tmp_path):
    write_image(marker_image(), tmp_path / "A" / "cbct.nii.gz")
    (tmp_path / "notes.txt").write_text("no DICOM")
    script = (
        "import sys; from cbct2ct.cli.app import app; app(['inspect', sys.argv[1]], standalone_mode=False);"
        "assert not {'scipy.sparse', 'scipy.ndimage', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True, capture_output=True)


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("suffix", [".mha", ".nrrd"])
def test_big_endian_voxels_keep_their_values(tmp_path, suffix, compressed):
    values = (np.arange(24).reshape(2, 3, 4) * 90 - 1000).astype(">i2")
    if suffix == ".mha":
        content = zlib.compress(values.tobytes()) if compressed else values.tobytes()
        header = "ObjectType = Image\nNDims = 3\nDimSize = 4 3 2\nElementType = MET_SHORT\nElementByteOrderMSB = True\n"
        header += "AnatomicalOrientation = RAI\n"
        header += f"CompressedData = {compressed}\nCompressedDataSize = {len(content)}\nElementDataFile = LOCAL\n"
    else:
        content = gzip.compress(values.tobytes()) if compressed else values.tobytes()
        header = "NRRD0004\ntype: short\ndimension: 3\nsizes: 4 3 2\nspace: LPS\nendian: BIG\n"
        header += f"space directions: (1,0,0) (0,1,0) (0,0,1)\nencoding: {'gzip' if compressed else 'raw'}\n\n"
    (tmp_path / f"a{suffix}").write_bytes(header.encode() + content)
    assert np.array_equal(sitk.GetArrayFromImage(read_image(tmp_path / f"a{suffix}")), values)
