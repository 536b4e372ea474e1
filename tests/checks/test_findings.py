"""Whatever is noticed of a case is a check, and reaches its verdict, `result.json` and its report."""

import html
import json
import logging
import re
import shutil
from pathlib import Path

import nibabel
import pytest
import SimpleITK as sitk

import cbct2ct
import dicom_files
from cbct2ct.checks import dose, images, inputs, registration
from cbct2ct.core.findings import Checked, CheckedList, Finding, Limit
from cbct2ct.core.radiotherapy import Person
from small_jobs import marked_scan, with_ball

PACKAGE = Path(cbct2ct.__file__).parent


def metal(folder):
    """Found by a transform's measurement."""
    sitk.WriteImage(with_ball(marked_scan()[0], (0, 150, 320), 12, to_hu=6000), folder / "cbct.nii")


def shifted_values(folder):
    """Mended by a transform."""
    sitk.WriteImage(marked_scan()[0] + 1024, folder / "cbct.nii")


def repeated_slice(folder):
    """Seen while the export is listed."""
    dicom_files.write_series(folder, marked_scan()[0])
    shutil.copy(min(folder.iterdir()), folder / "copy")


def stray_file(folder):
    """Seen beside the scan."""
    (dicom_files.write_series(folder, marked_scan()[0]) / "notes.dcm").write_text("not DICOM")


def missing_slice(folder):
    """Stops the case before it starts."""
    sorted(dicom_files.write_series(folder, marked_scan()[0]).iterdir())[3].unlink()


def other_patient(folder):
    """Seen when the scans are paired."""
    dicom_files.write_series(folder / "cbct", marked_scan()[0])
    return {"ct": dicom_files.write_series(folder.with_name("ct"), marked_scan()[0], kind="ct", patient="ID-0815")}


def two_geometries(folder):
    """Seen by a file's reader."""
    sitk.WriteImage(marked_scan()[0], folder.with_name("plain.nii"))
    image = nibabel.load(folder.with_name("plain.nii"))
    image.set_qform(nibabel.affines.from_matvec(image.affine[:3, :3], image.affine[:3, 3] + 3), update_affine=False)
    nibabel.save(image, folder / "cbct.nii")


def no_position(folder):
    """Seen by the DICOM writer."""
    dicom_files.write_series(folder, marked_scan()[0], PatientPosition="")


@pytest.mark.parametrize(
    ("make", "name", "verdict", "words"),
    [
        (metal, "metal", "warn", "as dense as metal"),
        (shifted_values, "air_offset", "pass", "shifted by"),
        (repeated_slice, "slices", "pass", "copies of 1"),
        (stray_file, "unread_files", "warn", "notes.dcm is not readable"),
        (missing_slice, "input", "fail", "missing a slice"),
        (other_patient, "same_patient", "fail", "different patient IDs"),
        (two_geometries, "geometry", "warn", "qform and an sform"),
        (no_position, "dicom", "warn", "no patient position"),
    ],
)
def test_a_finding_reaches_the_verdict_the_record_and_the_report(
    make, name, verdict, words, identity, tmp_path, logged
):
    (tmp_path / "in").mkdir()
    options = make(tmp_path / "in") or {}
    (outcome,) = cbct2ct.convert(tmp_path / "in", bundle=identity, out=tmp_path / "out", **options)
    (path,) = (tmp_path / "out").rglob("result.json")
    record, page = json.loads(path.read_text()), html.unescape(path.with_name("report.html").read_text("utf-8"))
    (check,) = (one for one in record["checks"] if words in one["message"])
    assert (check["name"], check["verdict"]) == (name, verdict) and check["message"] in page
    assert check["message"] in record["notes" if verdict == "pass" else "reasons"] and words in outcome.message
    assert verdict in ("pass", record["verdict"]) and record["verdict"] == outcome.verdict
    assert words in (tmp_path / "out" / "summary.csv").read_text("utf-8")
    assert [line.message for line in logged.records if line.levelno >= logging.WARNING] == []


def test_a_finding_stays_with_its_own_case(identity, tmp_path):
    for patient in "AB":
        dicom_files.write_series(tmp_path / "in" / patient, marked_scan()[0], patient=patient, name=patient)
    (tmp_path / "in" / "B" / "notes.dcm").write_text("not DICOM")
    outcomes = cbct2ct.convert(tmp_path / "in", bundle=identity, out=tmp_path / "out")
    assert sorted("notes.dcm" in outcome.message for outcome in outcomes) == [False, True]


def test_a_refusal_is_kept_apart_until_the_case_is_mended(identity, tmp_path):
    scan = dicom_files.write_series(tmp_path / "in", marked_scan()[0])
    lost = sorted(scan.iterdir())[3]
    lost.rename(tmp_path / "lost")
    (outcome,) = cbct2ct.convert(scan, bundle=identity, out=tmp_path / "out")
    assert not outcome.folder.exists() and (tmp_path / "out" / ".refused" / outcome.case / "report.html").exists()
    (tmp_path / "lost").rename(lost)
    assert cbct2ct.convert(scan, bundle=identity, out=tmp_path / "out")[0].status == "done"
    assert not (tmp_path / "out" / ".refused").exists()


def test_a_prepared_pairs_findings_reach_its_record_and_the_review_page(manifest, tmp_path):
    for role in ("cbct", "ct"):
        image = sitk.ReadImage(manifest.with_name(f"Secret0_{role}.nii"))
        sitk.WriteImage(image + 1024 * (role == "cbct"), tmp_path / f"{role}.nii")
    (tmp_path / "pairs.csv").write_text("case,cbct,ct,aligned,simulated\na,cbct.nii,ct.nii,yes,yes\n")
    overrides = {"pixel_mm": 6.0, "crop_size": [24, 24]}
    cbct2ct.prepare(tmp_path / "pairs.csv", bundle="cervical_pelvis", out=tmp_path / "out", overrides=overrides)
    record = json.loads((tmp_path / "out" / "a" / "case.json").read_text())
    page = html.unescape((tmp_path / "out" / "review.html").read_text("utf-8"))
    assert {check["name"] for check in record["checks"]} == {"air_offset", "crop", "ct_values"}
    assert record["verdict"] == "warn"
    assert all(check["message"] in page for check in record["checks"] if check["name"] != "ct_values")  # That passes.


def test_rules_are_made_only_in_the_checks_folder():
    makers = [
        path for path in PACKAGE.rglob("*.py") if re.search(r"\b(Check|Finding|Limit)\(", path.read_text("utf-8"))
    ]
    assert {path.parent.name for path in makers if path.name != "findings.py"} == {"checks"}


def test_only_what_concerns_no_case_is_a_warning_in_the_log():
    """Files that belong to no case, a training run, an export, and the node itself."""
    loggers = [path.name for path in PACKAGE.rglob("*.py") if re.search(r"\.warn(ing)?\(", path.read_text("utf-8"))]
    assert sorted(loggers) == ["days.py", "export.py", "find.py", "keeper.py", "notices.py"]


def test_every_check_is_in_the_manual():
    source = "".join(path.read_text("utf-8") for path in (PACKAGE / "checks").glob("*.py"))
    manual = "".join(path.read_text("utf-8") for path in (Path(__file__).parents[2] / "docs").glob("*.md"))
    names = set(re.findall(r'(?:Check|Finding|Limit)\(\s*"(\w+)"', source))
    assert len(names) > 40 and sorted(name for name in names if f"`{name}`" not in manual) == []


@pytest.mark.parametrize(
    ("limits", "verdicts"),
    [
        ({"warn": 1, "fail": 3}, "pass pass warn warn fail fail"),
        ({"warn": 3, "fail": 1}, "fail warn warn pass pass fail"),
    ],
)
def test_a_limit_judges_both_ways_and_takes_nan_for_the_worst(limits, verdicts):
    checks = [*map(Limit("size", **limits).saying("It is {:g}.", "Look."), [0, 1, 2, 3, 4, float("nan")])]
    assert [check.verdict for check in checks] == verdicts.split() and checks[-1].value is None
    assert all(check.message.endswith("Look.") == (check.verdict != "pass") for check in checks)


LIMITS = {
    name: rule
    for module in (dose, images, inputs, registration)
    for name, rule in vars(module).items()
    if isinstance(rule, Limit)
}


@pytest.mark.parametrize("limit", LIMITS.values(), ids=LIMITS)
def test_every_limit_fails_past_a_finite_value_and_says_what_to_do(limit):
    step = -1e-7 if limit.fail < limit.warn else 1e-7
    good, bad = (limit(value, 1, 2) for value in (limit.warn - step, limit.fail + step))
    assert (good.verdict, bad.verdict) == ("pass", "fail") and len(bad.message) > len(good.message) + 10
    assert limit.fail + step > 0  # No measurement is negative.


def test_the_worst_check_is_the_verdict_and_the_first_reason():
    checks = [Finding("a", kind, "{}")(kind) for kind in ("pass", "note", "warn", "fail")]
    result: Checked = CheckedList([], checks)
    assert (result.verdict, result.reasons, result.notes) == ("fail", ["fail", "warn"], ["note"])
    assert CheckedList([], checks[:2]).verdict == CheckedList([], []).verdict == "pass"


@pytest.mark.parametrize(
    ("first", "second", "conflict"),
    [
        (("7", "Doe^Jo", "19600102"), ("7", "DOE JO", "1960-01-02"), None),
        (("7", "Doe^Jo", ""), ("7", "Roe^Jo", "19600102"), None),
        (("7", "Doe^Jo", ""), ("8", "Doe^Jo", ""), "patient IDs"),
        (("", "Doe^Jo", ""), ("8", "Roe^Jo", ""), "patient names"),
        (("7", "Doe^Jo", "19600102"), ("7", "Doe^Jo", "19700102"), "birth dates"),
        (("", "", ""), ("8", "Roe^Jo", "19600102"), None),
    ],
)
def test_the_one_rule_for_two_patients(first, second, conflict):
    first, second = Person.of(*first), Person.of(*second)
    assert first.conflict(second) == second.conflict(first) == conflict and "Doe" not in repr(first).title()


def test_a_damaged_file_in_a_patients_branch_is_theirs_and_its_folders_stay_out_of_the_result(identity, tmp_path):
    for patient in ("Doe, J. 4711", "Roe"):
        dicom_files.write_series(
            tmp_path / "in" / patient / "day 1" / "scan", marked_scan()[0], patient=patient, name=patient
        )
    (planning := tmp_path / "in" / "Doe, J. 4711" / "planning").mkdir()
    (planning / "RS.dcm").write_text("not DICOM")
    (planning / "frame.his").write_text("not DICOM")
    (site := tmp_path / "site.yaml").write_text("show_names: no")
    outcomes = cbct2ct.convert(tmp_path / "in", bundle=identity, out=tmp_path / "out", site=site)
    found = sorted([check.message[:14] for check in one.checks if check.name == "unread_files"] for one in outcomes)
    assert found == [[], [".../RS.dcm is ", ".../frame.his "]]
    texts = [path.read_text("utf-8") for kind in ("json", "html", "csv") for path in tmp_path.glob(f"out/**/*.{kind}")]
    assert len(texts) == 5 and not any("Doe, J" in text for text in texts)
