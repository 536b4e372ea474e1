import pickle
import re

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from cbct2ct.cases.find import find_cases, find_cts
from cbct2ct.errors import InputError
from cbct2ct.io.contents import read_contents
from cbct2ct.io.images import read_image, write_image
from dicom_files import (
    assert_same_image,
    ct_slices,
    marker_image,
    registration,
    save,
    uid_of,
    write_export,
    write_series,
    zip_folder,
)


def series_uid(name, patient="ID-4711"):
    return uid_of(patient, name, "series")


def rigid(degrees, shift_mm):
    matrix = np.eye(4)
    matrix[:3, :3], matrix[:3, 3] = Rotation.from_euler("z", degrees, degrees=True).as_matrix(), shift_mm
    return matrix


def said(case):
    return " ".join(case.reasons + case.notes)


def pair(folder, **ct_options):
    write_series(folder)
    return write_series(folder, marker_image(seed=1), kind="ct", **ct_options)


@pytest.mark.parametrize("zipped", [False, True])
def test_a_mixed_export_gives_each_cbct_its_own_patient_s_ct(tmp_path, zipped):
    for patient in ("ID-4711", "ID-0815"):
        source = write_export(tmp_path / "export", patient)
    cases = find_cases(zip_folder(source, tmp_path / "a.zip") if zipped else source, need_ct=True)
    assert [case.refusal for case in cases] == [None] * 4
    assert all(case.cbct.series.person == case.ct.series.person for case in cases)
    assert len({case.patient for case in cases}) == 2
    assert {case.scanner for case in cases} == {"Varian Medical Systems OBI Cone-beam CT"}
    assert "ID-" not in repr(cases) and "Doe" not in repr(cases)
    first = pickle.loads(pickle.dumps(cases[0]))
    assert_same_image(read_image(first.cbct), marker_image(seed=2))
    assert_same_image(read_image(first.ct), marker_image(seed=1))


def test_names_last_when_scans_are_added(tmp_path):
    (before,) = find_cases(write_series(tmp_path / "ID-4711" / "CBCT"), need_ct=False)
    assert [case.name for case in find_cases(tmp_path, need_ct=False)] == [before.name]
    write_series(tmp_path / "ID-4711" / "CBCT", name="earlier", date="20240302")
    assert before.name in [case.name for case in find_cases(write_export(tmp_path), need_ct=False)]


@pytest.mark.parametrize(
    ("maker", "model", "description", "kind"),
    [
        ("Varian Medical Systems", "Patient Verification", "for planning", "CBCT"),
        ("Varian Medical Systems", "Halcyon - PVA", "", "CBCT"),
        ("Varian Medical Systems", "", "", "CBCT"),
        ("ELEKTA", "", "", "CBCT"),
        ("SIEMENS", "", "MV_CBCT", "CBCT"),
        ("", "", "cbct1", "CBCT"),
        ("Varian Medical Systems", "ARIA RadOnc", "", "planning CT"),
        ("GE MEDICAL SYSTEMS", "Discovery RT", "", "planning CT"),
        ("Canon", "Aquilion", "Planning CT, CBCT trial", "planning CT"),
        ("", "", "Sim CT", "planning CT"),
        ("Philips", "Brilliance", "CBCT trial", "CT or CBCT"),
        ("Acme", "Mobile imager", "similar", "CT or CBCT"),
    ],
)
def test_kinds(tmp_path, maker, model, description, kind):
    write_series(tmp_path, Manufacturer=maker, ManufacturerModelName=model, SeriesDescription=description)
    assert read_contents(tmp_path).series[0].kind == kind


def test_a_planning_ct_is_not_converted_unless_named_as_a_cbct(tmp_path):
    write_series(tmp_path, kind="ct")
    with pytest.raises(InputError, match=r"(?s)holds no CBCT.*planning CT.*--series cbct=ID"):
        find_cases(tmp_path, need_ct=False)
    assert len(find_cases(tmp_path, need_ct=False, series=[f"cbct={series_uid('ct')}"])) == 1


def test_unlabelled_series_stop_with_a_table_until_they_are_named(tmp_path):
    write_series(tmp_path / "a", kind="unknown", name="a")
    assert len(find_cases(tmp_path, need_ct=False)) == 1
    write_series(tmp_path / "b", kind="unknown", name="b")
    with pytest.raises(InputError, match=r"(?s)do not say which.*CT or CBCT.*--series cbct=ID"):
        find_cases(tmp_path, need_ct=False)
    for options in (
        {"series": [f"cbct={series_uid('b')}", f"ct={series_uid('a')}"]},
        {"series": [f"ct={series_uid('a')}"]},
        {"ct": tmp_path / "a"},
    ):
        (case,) = find_cases(tmp_path, need_ct=True, **options)
        assert (case.cbct.path.name, case.ct.path.name) == ("b", "a")
    (case,) = find_cases(tmp_path, need_ct=True, series=[series_uid("b")])
    assert "which of these series is a planning CT" in case.refusal


def test_two_planning_cts_stop_only_a_job_that_needs_one(tmp_path):
    write_series(pair(tmp_path), kind="ct", name="replan")
    assert re.search(
        "(?s)2 series could be the planning CT.*--series ct=ID", find_cases(tmp_path, need_ct=True)[0].refusal
    )
    assert find_cases(tmp_path, need_ct=False)[0].ct is None
    assert "no planning CT is used" in said(find_cases(tmp_path, need_ct=False)[0])
    assert find_cases(tmp_path, need_ct=True, series=[series_uid("replan")])[0].ct.series.uid == series_uid("replan")
    save([registration({"cbct": np.eye(4)}, registered="ct")], tmp_path)
    assert find_cases(tmp_path, need_ct=True)[0].ct.series.uid == series_uid("ct")


def test_series_picks_a_cbct_and_a_wrong_value_is_refused(tmp_path):
    second = find_cases(write_export(tmp_path), need_ct=True)[1]
    identifier = second.cbct.series.id
    assert find_cases(tmp_path, need_ct=True, series=[identifier.upper()]) == [second]
    for values, message in (
        (["s0000"], f"(?s)matches no CT or CBCT series.*{identifier}"),
        (["mr=1"], "not understood"),
        ([f"ct={identifier}", f"cbct={identifier}"], "both the CBCT and the CT"),
    ):
        with pytest.raises(InputError, match=message):
            find_cases(tmp_path, need_ct=True, series=values)


def test_two_patients_are_never_a_pair(tmp_path):
    cbct, ct = write_series(tmp_path / "A" / "cbct"), write_series(tmp_path / "A" / "ct", kind="ct", patient="other")
    assert "different patient IDs" in find_cases(cbct, need_ct=False, ct=ct)[0].refusal
    assert "different patient IDs" in find_cases(tmp_path, need_ct=True)[0].refusal
    with pytest.raises(InputError, match=r"(?s)has a planning CT.*same patient ID"):
        find_cases(pair(tmp_path / "flat", patient="other"), need_ct=True)
    linked = pair(tmp_path / "linked", patient="other", FrameOfReferenceUID=uid_of("ID-4711", "cbct", "frame"))
    assert "different patient IDs" in find_cases(linked, need_ct=True)[0].refusal


def test_one_anonymous_id_does_not_hide_two_people(tmp_path):
    write_series(tmp_path / "born", PatientBirthDate="19500101")
    write_series(tmp_path / "born", kind="ct", PatientBirthDate="19610101")
    assert "different birth dates" in find_cases(tmp_path / "born", need_ct=True)[0].refusal
    (case,) = find_cases(pair(tmp_path / "named", PatientName="Roe^Mary"), need_ct=True)
    assert "different patient names" in case.reasons[0]
    for kind in ("cbct", "ct"):
        write_series(tmp_path / "blank", kind=kind, patient="", PatientName="", StudyInstanceUID=uid_of(kind))
    assert find_cases(tmp_path / "blank", need_ct=False)[0].ct is None


def test_case_folders_with_dicom(tmp_path):
    for name, cbct, ct in (("A", "unknown", "unknown"), ("B", "ct", "cbct")):
        write_series(tmp_path / name / "CBCT", kind=cbct, name="1", patient=f"ID-{name}")
        write_series(tmp_path / name / "CT", kind=ct, name="2", patient=f"ID-{name}")
    write_image(marker_image(), tmp_path / "C" / "cbct.nii.gz")
    write_series(tmp_path / "C" / "ct", kind="ct")
    cases = {case.name: case for case in find_cases(tmp_path, need_ct=True)}
    assert [cases.pop(name).ct.path.parent.name for name in "AC"] == ["A", "C"]
    (by_headers,) = cases.values()  # They outrank the folders' names.
    assert (by_headers.cbct.path, by_headers.ct.path) == (tmp_path / "B" / "CT", tmp_path / "B" / "CBCT")
    assert not any(case.refusal for case in find_cases(tmp_path, need_ct=True))


def test_a_ct_copied_into_two_case_folders_makes_them_one_patient(tmp_path):
    for name in "AB":
        write_image(marker_image(), tmp_path / name / "cbct.nii")
        write_series(tmp_path / name / "ct", kind="ct")
    a, b = find_cases(tmp_path, need_ct=True)
    assert a.ct == b.ct and a.patient == b.patient
    assert "Identical copies are used once" in said(a)


def test_a_pair_given_outright_is_taken_unless_it_is_swapped(tmp_path):
    cbct, ct = write_series(tmp_path / "a"), write_series(tmp_path / "b", kind="ct")
    assert "swapped" in find_cases(ct, need_ct=True, ct=cbct)[0].refusal
    (case,) = find_cases(write_series(tmp_path / "c", kind="ct", name="2"), need_ct=True, ct=ct)
    assert case.refusal is None and "its header suggests a planning CT" in case.reasons[0]


def test_a_bad_series_fails_its_own_case_only(tmp_path):
    slices = ct_slices(name="gappy", date="20240313")
    save(slices[:2] + slices[3:], write_export(tmp_path))
    assert ["missing a slice" in (case.refusal or "") for case in find_cases(tmp_path, need_ct=True)] == [0, 0, 1]
    next(tmp_path.glob(f"{series_uid('ct')[-8:]}-0002.dcm")).unlink()
    assert "missing a slice" in find_cases(tmp_path, need_ct=True)[0].refusal
    first = find_cases(tmp_path, need_ct=False)[0]
    assert first.refusal is first.ct is None
    assert "no planning CT is used" in said(first)


def test_a_shared_frame_is_the_identity_and_no_link_is_none(tmp_path):
    np.testing.assert_array_equal(find_cases(pair(tmp_path / "a", frame="cbct"), need_ct=True)[0].cbct_to_ct, np.eye(4))
    save([registration({"cbct": rigid(5, 1), "mr": np.eye(4)}, registered="mr")], pair(tmp_path / "b"))
    assert find_cases(tmp_path / "b", need_ct=True)[0].cbct_to_ct is None


A, B = rigid(30, [10, -200, 5]), rigid(-70, [3, 4, 1000])


@pytest.mark.parametrize(
    ("matrices", "registered", "expected"),
    [
        ({"ct": np.eye(4), "cbct": A}, "ct", A),
        ({"cbct": A, "ct": np.eye(4)}, "ct", A),
        ({"ct": A}, "cbct", np.linalg.inv(A)),
        ({"cbct": A, "ct": B}, "mr", np.linalg.inv(B) @ A),
        ({"cbct": [A, B]}, "ct", B @ A),
    ],
)
def test_a_registration_maps_cbct_points_to_ct_points(tmp_path, matrices, registered, expected):
    older = registration({"cbct": B}, registered="ct", name="older", ContentDate="20240311")
    save([registration(matrices, registered=registered, ContentDate="20240312"), older], pair(tmp_path))
    np.testing.assert_allclose(find_cases(tmp_path, need_ct=True)[0].cbct_to_ct, expected, atol=1e-5)


def test_a_mirroring_or_cut_registration_is_not_used(tmp_path):
    save([registration({"cbct": np.diag([-1, 1, 1, 1])}, registered="ct")], pair(tmp_path), prefix="mirror")
    (path,) = save([registration({"cbct": A}, registered="ct", name="cut")], tmp_path)
    path.write_bytes(path.read_bytes()[:-30])
    (case,) = find_cases(tmp_path, need_ct=True)
    assert case.cbct_to_ct is None and "is not rigid" in said(case) and "truncated or damaged" in said(case)


def test_a_manifest_s_registration_must_link_both_frames(tmp_path):
    write_series(tmp_path / "x")
    write_series(tmp_path / "y", kind="ct")
    save([registration({"cbct": A}, registered="ct"), registration({"mr": A}, registered="ct")], tmp_path)
    (tmp_path / "m.csv").write_text("case,cbct,ct,reg\na,x,y,0000.dcm\nb,x,y,0001.dcm\nc,x,y,x\nd,x,x,")
    good, wrong, absent, same = find_cases(tmp_path / "m.csv", need_ct=True)
    np.testing.assert_allclose(good.cbct_to_ct, A, atol=1e-6)
    assert "does not link the frames of reference of both scans" in wrong.refusal
    assert "no usable DICOM registration" in absent.refusal
    assert "the same series" in same.refusal


def test_a_manifest_picks_from_a_mixed_folder_and_groups_by_dicom_patient(tmp_path):
    write_export(tmp_path / "e")
    manifest = tmp_path / "m.csv"
    manifest.write_text("case,cbct,ct\na,e,e")
    assert re.search(
        "(?s)which series .* is the CBCT.*cbct_series column", find_cases(manifest, need_ct=True)[0].refusal
    )
    manifest.write_text(f"case,cbct,cbct_series\na,e,{series_uid('day 1')}\nb,e,{series_uid('day 2')}\nc,e,1.2")
    a, b, c = find_cases(manifest, need_ct=False)
    assert a.patient == b.patient and a.cbct != b.cbct
    assert "holds no series 1.2" in c.refusal


def test_find_cts_takes_planning_cts_only(tmp_path):
    (case,) = find_cts(write_export(tmp_path / "a"))
    assert case.ct.series.uid == series_uid("ct")
    with pytest.raises(InputError, match="holds no planning CT; it holds 1 CBCT series"):
        find_cts(write_series(tmp_path / "b"))


def test_a_cbct_is_simulated_if_its_files_say_so_which_redoes_no_result(tmp_path):
    write_series(tmp_path / "real")
    write_series(tmp_path / "generated", SyntheticData="YES")
    write_series(tmp_path / "unmarked", SyntheticData="NO")
    real, generated, unmarked = (
        find_cases(tmp_path / name, need_ct=False)[0] for name in ("real", "generated", "unmarked")
    )
    assert (real.simulated, generated.simulated, unmarked.simulated) == (False, True, False)
    assert generated.choices() == real.choices()  # A stored result's fingerprint has these.
    write_series(tmp_path / "ours", SyntheticData="YES", SoftwareVersions="cbct2ct 0.3.0")
    assert [one.simulated for one in read_contents(tmp_path / "ours").series] == [False]  # It shows a real patient.
