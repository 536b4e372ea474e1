import numpy as np
import pytest

import rt_files as rt
from cbct2ct.cases.external import external_beside, external_in, is_structure_set
from cbct2ct.errors import InputError
from cbct2ct.io.dicom.structures import read_structure_set
from cbct2ct.io.files import File
from cbct2ct.io.images import Scan
from dicom_files import ct_slices, save, uid_of, write_series, zip_folder
from structure_files import ellipse, structure_set

RING = [ellipse(0, 20), ellipse(0, 10)]
BODY = [("Outer wall", "EXTERNAL", RING)]


def read(path):
    return read_structure_set(File(str(path), 0))


def write(folder, structures=BODY, **options):
    return save([structure_set(structures, **options)], folder, prefix=options.get("name", "rs"))[0]


@pytest.fixture
def scan(tmp_path):
    return Scan(write_series(tmp_path / "export" / "cbct"))


@pytest.mark.parametrize("bare", [False, True])
def test_structures_are_read_and_points_and_empty_ones_skipped(tmp_path, bare):
    listed = [("Iso", "ISOCENTER", [[(1, 2, 3)]]), ("Rectum", "ORGAN", [*RING, RING[0]]), ("Unused", "PTV", [])]
    found = read(save([structure_set(listed)], tmp_path, bare=bare)[0])
    (rectum,) = found.structures
    assert (rectum.name, rectum.number, rectum.interpreted_type) == ("Rectum", 6, "ORGAN")
    assert (rectum.colour_rgb, rectum.frame_uid) == ((0, 128, 6), uid_of("ID-4711", "cbct", "frame"))
    np.testing.assert_allclose(rectum.contours_mm, RING, atol=1e-6)
    assert found.skipped == ("Iso", "Unused")
    assert "ID-4711" not in repr(found)


def test_observations_may_be_absent(tmp_path):
    dataset = structure_set(BODY)
    del dataset.RTROIObservationsSequence
    assert read(save([dataset], tmp_path)[0]).structures[0].interpreted_type == ""


@pytest.mark.parametrize("delimited", [False, True])
@pytest.mark.parametrize("kept", [0.1, 0.5, 0.9])
def test_a_truncated_file_is_refused(tmp_path, kept, delimited):
    dataset = structure_set(BODY)
    dataset["ROIContourSequence"].is_undefined_length = delimited
    path = save([dataset], tmp_path)[0]
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(InputError, match="truncated or damaged"):
        read(path)


@pytest.mark.parametrize("text", [b"     nan", b"12.3\\567", b"12,34567", b"    1e12", b"    3500"])
def test_a_structure_with_damaged_coordinates_is_left_out_and_named(tmp_path, text):
    path = write(tmp_path, [("Odd", "", [[(12.34567, 0, 0), (0, 1, 0), (1, 1, 0)]]), *BODY])
    path.write_bytes(path.read_bytes().replace(b"12.34567", text))
    found = read(path)
    assert [one.name for one in (*found.structures, *found.unusable)] == ["Outer wall", "Odd"]
    assert found.checks[0].verdict == "warn" and "number 5 is left out" in found.checks[0].message


def test_a_contours_offset_and_thickness_are_honoured(tmp_path):
    dataset = structure_set(BODY)
    for contour in dataset.ROIContourSequence[0].ContourSequence:
        contour.ContourOffsetVector, contour.ContourSlabThickness = [0, 0, 1.5], 7
    (body,) = read(save([dataset], tmp_path)[0]).structures
    assert body.slab_mm == 7 and np.allclose(body.contours_mm, np.add(RING, (0, 0, 1.5)))


def test_another_object_is_told_from_a_structure_set(tmp_path):
    path = save(ct_slices(), tmp_path)[0]
    assert [is_structure_set(one) for one in (write(tmp_path), path, tmp_path)] == [True, False, False]
    with pytest.raises(InputError, match="is not a DICOM structure set"):
        read(path)


@pytest.mark.parametrize(
    ("listed", "expected"),
    [
        ([("Body", "ORGAN"), ("Whole", "EXTERNAL")], "Whole"),
        ([("Skin", ""), ("Body-PTV", ""), ("_BODY", "")], "_BODY"),
        ([("Vertebral body", ""), ("skin", "")], "skin"),
    ],
)
def test_the_external_is_found_by_type_and_then_by_name(scan, listed, expected):
    write(scan.path, [(*one, RING) for one in listed])
    found = external_beside(scan)
    assert (found.structure.name, found.doubt) == (expected, None)


@pytest.mark.parametrize(
    ("listed", "options", "message"),
    [
        ([("Bladder", "ORGAN", RING), ("External", "EXTERNAL", [])], {}, "no contours of type EXTERNAL"),
        ([("Body", "", RING), ("External", "", RING)], {}, "2 structures could be the External: number 5"),
        (BODY, {"frame": "ct"}, "frame of reference"),
        (BODY, {"patient": "other"}, "different patient IDs|No structure set"),
    ],
)
def test_an_external_that_is_absent_unclear_or_anothers_is_refused(scan, listed, options, message):
    path = write(scan.path, listed, **options)
    for find in (lambda: external_beside(scan), lambda: external_in(File.at(path), scan)):
        with pytest.raises(InputError, match=message) as refusal:
            find()
        assert "ID-4711" not in str(refusal.value)


def test_the_set_is_found_in_a_folder_beside_the_scan_or_in_its_zip(scan, tmp_path):
    path = write(scan.path.parent / "structures")
    write(scan.path.parent / "copy")
    assert external_beside(scan).file.path.endswith(path.name)
    zip_folder(scan.path.parent, tmp_path / "export.zip")
    assert external_beside(Scan(tmp_path / "export.zip")).file.member.endswith(path.name)


def test_the_set_drawn_on_the_scan_wins_and_two_of_them_are_refused(scan):
    write(scan.path, drawn_on="ct", name="planning")
    assert "drawn on another scan" in external_beside(scan).doubt.message
    own = write(scan.path, name="own")
    assert external_beside(scan).file.path == str(own)
    write(scan.path, name="second")
    with pytest.raises(InputError, match=r"2 structures could be the External.*manifest's mask column"):
        external_beside(scan)


def test_a_scan_that_is_not_dicom_has_no_frame(tmp_path):
    (tmp_path / "scan.nii").touch()
    scan = Scan(tmp_path / "scan.nii")
    assert "could not be checked" in external_in(File.at(write(tmp_path)), scan).doubt.message
    with pytest.raises(InputError, match="needs a DICOM scan"):
        external_beside(scan)


def test_open_contours_among_closed_ones_are_a_finding_and_a_slab_of_nothing_is_ignored(tmp_path):
    dataset = structure_set([("PTV", "PTV", [ellipse(z, 10) for z in range(0, 15, 3)])])
    contours = dataset.ROIContourSequence[0].ContourSequence
    contours[0].ContourSlabThickness, contours[4].ContourGeometricType = "1e-6", "OPEN_PLANAR"
    found = read_structure_set(File.at(rt.saved(dataset, tmp_path / "rs")))
    assert found.structures[0].slab_mm is None and "1 open contour" in found.checks[0].message
