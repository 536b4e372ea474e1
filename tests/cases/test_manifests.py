import csv
import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from cbct2ct.cases.find import find_cases
from cbct2ct.errors import InputError
from cbct2ct.io.manifest import read_manifest, write_csv
from cbct2ct.io.site import read_site

EXAMPLES = Path(__file__).parents[2] / "data_manifests"
GOALS = EXAMPLES / "goals.csv"


@pytest.fixture
def cases(tmp_path):
    (tmp_path / "my scans").mkdir()
    for name in "abcxy":
        (tmp_path / f"{name}.nii").touch()
        (tmp_path / "my scans" / f"{name}.nii").touch()

    def find(text, need_ct=False):
        (tmp_path / "m.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return find_cases(tmp_path / "m.csv", need_ct=need_ct)

    return find


@pytest.mark.parametrize(
    "text",
    [
        "case,cbct,ct,split\n007,my scans/a.nii,x.nii,val\n",
        "\ufeffCase;CBCT;CT;Split\r\n007;my scans\\a.nii;.\\x.nii;Validation\r\n;;;\r\n",
        "sep=;\ncase;cbct;ct;split\n007;my scans/a.nii;x.nii;val\nTotal;;;1",
        "Cohort of CBCT, 2024,,\n,,\nCase ID, CBCT path, Planning CT, split\n\n 007 , my scans/a.nii , x.nii , VAL",
        'split\tnote\tct\tcbct\tcase\t\rval\t"two\nlines"\tx.nii\t"""my scans/a.nii"""\t007\t\r',
        "# cbct\n,case,cbct,ct,split,mask\n# a, comment\n,007,my scans/a.nii,x.nii,val,N/A\n,case,cbct,ct,split,mask",
    ],
)
def test_as_spreadsheets_save_it(cases, tmp_path, text):
    (case,) = cases(text)
    assert (case.name, case.split, case.mask, case.refusal) == ("007", "val", None, None)
    assert (case.cbct.path, case.ct.path) == (tmp_path / "my scans/a.nii", tmp_path / "x.nii")


def test_optional_columns(cases, tmp_path):
    a, b = cases(f"cbct,scanner,mask,aligned,simulated\n{tmp_path}/a.nii,Linac 1,x.nii,Yes,TRUE\nb.nii")
    assert (a.name, a.scanner, a.mask.path.name, a.aligned, a.simulated) == ("a", "Linac 1", "x.nii", True, True)
    assert (b.patient, b.scanner, b.mask, b.aligned, b.simulated) == ("b", "unknown", None, False, False)


def test_a_bad_row_fails_alone(cases):
    good, missing, windows, empty = cases("case,cbct\n../../up,a.nii\nb,gone.nii\nc,D:\\scans\\c.nii\nd,")
    assert (good.name, good.refusal) == ("_.._up", None)
    assert "line 3" in missing.refusal and "gone.nii does not exist" in missing.refusal
    assert ("does not exist" if os.name == "nt" else "Windows drive") in windows.refusal
    assert "gives no CBCT" in empty.refusal


def test_rows_that_share_a_ct_are_one_patient_in_one_split(cases):
    found = cases("case,cbct,ct,split\na,a.nii,x.nii,\nb,b.nii,my scans/../x.nii,test\nc,c.nii,y.nii,")
    assert [(case.patient, case.split) for case in found] == [("a", "test"), ("a", "test"), ("c", None)]


def test_given_patients_are_kept_and_a_shared_ct_is_reported(cases):
    found = cases("cbct,ct,patient\na.nii,x.nii,P1\nb.nii,y.nii,p1\nc.nii,x.nii,P2")
    assert [case.patient for case in found] == ["P1", "P1", "P2"]
    assert all("share a scan" in case.reasons[0] for case in found)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("cbct,patient,split\na.nii,P,train\nb.nii,P,test", "one patient in two splits"),
        ("cbct,ct,split\na.nii,x.nii,train\nb.nii,x.nii,val", "one patient in two splits"),
        ("case,cbct\nA,a.nii\na,b.nii", "Two cases would both be named"),
        ("cbct,split\na.nii,holdout", "line 2: the split is 'holdout'"),
        ("cbct,aligned\na.nii,maybe", "Use yes or no"),
        ("cbct,patinet\na.nii,P", "Rename it to patient"),
        ("cbct,ct,CT\na.nii,x.nii,y.nii", "two ct columns"),
        ("case,cbct\nDoe, J,a.nii", "more cells than the header"),
        ('case,cbct\n"a,a.nii\nb,b.nii', "unclosed quote"),
        ("case,image\na,a.nii", "no cbct column"),
        ("case,cbct\n,\n", "lists no cases"),
        ("case,cbct\né,a.nii".encode("cp1252"), 'not UTF-8 text. Save it from the spreadsheet as "CSV UTF-8"'),
    ],
)
def test_faults_of_the_whole_manifest(cases, text, message):
    with pytest.raises(InputError, match=message):
        cases(text)


def test_a_workbook_is_refused_and_a_folder_s_manifest_is_used(tmp_path):
    (tmp_path / "a.xlsx").touch()
    with pytest.raises(InputError, match="is a workbook"):
        find_cases(tmp_path / "a.xlsx", need_ct=False)
    write_csv(tmp_path / "manifest.csv", [{"case": "a", "cbct": "a.nii", "simulated": "yes"}])
    assert find_cases(tmp_path, need_ct=False)[0].simulated


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.text("=+-@',;\" aé1#", min_size=1).map(str.strip).filter(bool))
@example(name="# 1")
def test_any_case_name_survives_writing_and_reading(tmp_path_factory, name):
    path = tmp_path_factory.getbasetemp() / "round trip.csv"
    write_csv(path, [{"case": name, "cbct": "a.nii"}])
    assert read_manifest(path)[0].text("case") == name


def test_tables_hold_no_formulas_and_keep_numbers(tmp_path):
    write_csv(
        tmp_path / "t.csv", [{"a": "=1+1", "b": np.float32(-2.5)}, {"a": " @x", "=c": "-1+1"}, {"b": None, "a": -1}]
    )
    rows = list(csv.reader((tmp_path / "t.csv").read_text().splitlines()))
    assert rows == [["a", "b", "'=c"], ["'=1+1", "-2.5", ""], ["' @x", "", "'-1+1"], ["-1", "", ""]]


@pytest.mark.parametrize("path", sorted({*EXAMPLES.glob("*.csv")} - {GOALS}), ids=lambda path: path.name)
def test_the_examples_lack_only_their_scans(path):
    assert all("does not exist" in case.refusal for case in find_cases(path, need_ct=False))


def test_the_example_site_file_is_valid():
    assert read_site(EXAMPLES / "site.yaml").kvp == 120 and len(read_site(None, GOALS).goals) == 4
