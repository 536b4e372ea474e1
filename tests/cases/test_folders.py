import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cbct2ct.cases.case import safe_name
from cbct2ct.cases.find import find_cases, find_cts
from cbct2ct.errors import InputError


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def pairs(root, **options):
    cases = find_cases(root, **{"need_ct": False} | options)
    return {case.name: case.ct and case.ct.path.relative_to(root).as_posix() for case in cases}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ("A/cbct.nii.gz A/ct.nii.gz A/truth.nii.gz A/plan/PTV.nii B/CBCT.MHA", {"A": "A/ct.nii.gz", "B": None}),
        ("P1/fx1/cbct.nii P2/fx1/cbct.nii", {"P1_fx1": None, "P2_fx1": None}),
        (
            "a.nii.gz b.v2.nrrd ct.nii.gz mask.nii.gz a_sct.nii out/a/sct.nii.gz .partial-c.nii",
            {"a": None, "b.v2": None},
        ),
        ("p1_cbct.nii p1_ct.nii p10_cbct.nii p10_pCT.nii", {"p1_cbct": "p1_ct.nii", "p10_cbct": "p10_pCT.nii"}),
        ("p1_cbct.nii p2_cbct.nii ct.nii", {"p1_cbct": None, "p2_cbct": None}),
        ("A/cbct1.nii A/cbct2.nii A/planning_ct.nii", dict.fromkeys(["A_cbct1", "A_cbct2"], "A/planning_ct.nii")),
        ("cbct/p1.nii cbct/p2.nii ct/p1.nii ct/p2.nii", {"p1": "ct/p1.nii", "p2": "ct/p2.nii"}),
        ("a_cbct.nii a_plan.nii b_cbct.nii b.nii pelvisCT.nii", {"a_cbct": "a_plan.nii", "b_cbct": None}),
        ("A/scan.nii B/scan.nii", {"A_scan": None, "B_scan": None}),
        ("A/cbct.nii A/ct_on_cbct.nii.gz A/cbct_mask.nii", {"A": None}),
    ],
)
def test_layouts(tmp_path, files, expected):
    assert pairs(touch(tmp_path, *files.split())) == expected


@pytest.mark.parametrize(("case", "suffix"), [("Task2/pelvis/2PA001", ".nii.gz"), ("Task2/HN/2HNA001", ".mha")])
def test_synthrad_at_every_level(tmp_path, case, suffix):
    touch(tmp_path, *(f"{case}/{name}{suffix}" for name in ("cbct", "ct", "mask")))
    folder = tmp_path / case
    touch(folder.parent, "overviews/2PA001_overview.png", "overviews/2_pelvis_train.xlsx")
    for level in (folder, *folder.parents[:3]):
        (found,) = find_cases(level, need_ct=True)
        assert (found.name, found.patient, found.scanner) == (folder.name, folder.name, "A")
        assert (found.ct.path.name, found.mask.path.name) == (f"ct{suffix}", f"mask{suffix}")


def test_a_lone_file_is_named_after_its_folder_from_anywhere(tmp_path, monkeypatch):
    monkeypatch.chdir(touch(tmp_path / "A", "cbct.nii.gz", "day2.nii.gz"))
    for source, name in (("cbct.nii.gz", "A"), ("../A/cbct.nii.gz", "A"), (".", "A"), ("day2.nii.gz", "day2")):
        assert [case.name for case in find_cases(type(tmp_path)(source), need_ct=False)] == [name]


def test_links_are_followed_but_not_round_in_circles(tmp_path):
    touch(tmp_path, "store/A/cbct.nii", "cohort/B/cbct.nii", "cohort/C/notes")
    (tmp_path / "cohort/first").symlink_to(tmp_path / "store/A")
    (tmp_path / "cohort/B/up").symlink_to(tmp_path)
    (tmp_path / "cohort/C/cbct.nii").symlink_to(tmp_path / "gone")
    assert list(pairs(tmp_path / "cohort")) == ["B", "C", "first"]


def test_a_case_folder_without_its_cbct_is_reported(tmp_path, logged):
    assert list(pairs(touch(tmp_path, "A/cbct.nii", "B/ct.nii"))) == ["A"]
    assert "ct.nii, are left out" in logged.text


def test_a_case_without_its_ct_fails_alone(tmp_path):
    a, b = find_cases(touch(tmp_path, "A/cbct.nii", "A/ct.nii", "B/cbct.nii"), need_ct=True)
    assert a.refusal is None and "no planning CT" in b.refusal


def test_a_given_ct_serves_one_patient_and_is_not_converted(tmp_path):
    touch(tmp_path, "one/fx1.nii", "one/fx2.nii", "one/reference.nii")
    cases = find_cases(tmp_path / "one", need_ct=True, ct=tmp_path / "one/reference.nii")
    assert [(case.name, case.patient) for case in cases] == [("fx1", "fx1"), ("fx2", "fx1")]
    touch(tmp_path / "two", "A/cbct.nii", "A/ct.nii", "B/cbct.nii", "B/ct.nii")
    with pytest.raises(InputError, match="several patients or CTs of its own"):
        find_cases(tmp_path / "two", need_ct=False, ct=tmp_path / "two/A/ct.nii")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ("a.nii A.mha", "Two cases would both be named"),
        ("A/ct.nii", "holds no CBCT, to judge by the names"),
        ("", "it holds nothing"),
        ("A/cbct.nii", "No CBCT in .* has a planning CT"),
    ],
)
def test_faults_of_the_whole_folder(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        find_cases(touch(tmp_path, *files.split()), need_ct=True)


def test_two_cts_stop_only_their_own_case(tmp_path):
    a, b = find_cases(touch(tmp_path, "A/cbct.nii", "A/ct.nii", "A/ct.mha", "B/cbct.nii", "B/ct.nii"), need_ct=True)
    assert "could be the CT" in a.refusal and not b.refusal


def test_find_cts(tmp_path):
    touch(tmp_path, "pt_1.nii.gz", "A/ct.mha", "A/cbct.mha", "A/mask.mha", "A/plan/PTV.nii")
    assert [case.name for case in find_cts(tmp_path)] == ["A", "pt_1"]
    assert [case.name for case in find_cts(tmp_path / "A/ct.mha")] == ["A"]


@settings(max_examples=200, derandomize=True)
@given(st.text(max_size=200) | st.text(". /\\:a") | st.sampled_from(["..", "nul", "COM1.txt", "é" * 99, "\udc80"]))
def test_any_text_gives_a_safe_name(text):
    name = safe_name(text)
    assert re.fullmatch(r'[^. ]([^<>:"/\\|?*\x00-\x1f]*[^. ])?', name) and not set(name) & set("/\\")
    assert len(name.encode()) <= 100 and name.split(".")[0].upper() not in ("NUL", "COM1")
    assert safe_name(name) == name
