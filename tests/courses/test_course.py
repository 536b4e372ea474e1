"""A short generated course, from its DICOM export to its pages, against the doses of its known deformations."""

import csv
import json
import re
import shutil
from types import SimpleNamespace

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk

import cbct2ct
import rt_files as rt
from cbct2ct.cases import case as case_module
from cbct2ct.core.grids import matrix_of, voxels_mm
from cbct2ct.courses.accumulation import _is_cut_off
from cbct2ct.courses.gathering import Gathered, _earlier_part
from cbct2ct.io.contents import read_contents
from cbct2ct.io.dicom.plan import RTPlan
from cbct2ct.io.images import Scan, write_image
from cbct2ct.store.courses import CourseResult, DailyScan
from course_export import Course
from dicom_files import assert_same_image, write_series
from small_jobs import mirrored
from treated_course import BALLS, FRACTIONS, Anatomy, TreatedPatient, record, weekday

KEYS, SHIFT_MM = ("dmean_gy", "d95_gy", "d2_gy"), (0, 1.5, 7.9)


def day_of(out, number):
    (folder,) = out.glob(f"cbct-{weekday(number):%Y%m%d}-*")
    return folder, json.loads((folder / "result.json").read_text())


def read_by_gdcm(path):
    image = sitk.ReadImage(path, sitk.sitkFloat32)
    return image * float(image.GetMetaData("3004|000e"))  # ITK leaves the scaling to its caller.


def stored(out):
    (path,) = out.glob("course-*/course.json")
    return path.parent, json.loads(path.read_text())


@pytest.fixture
def story(tmp_path, cli):
    patient, out = TreatedPatient(tmp_path / "export", pixel_mm=2.0), tmp_path / "out"
    (site := tmp_path / "site.yaml").write_text(
        "goals: [Prostate D98 > 95%]\naliases: {Prostate: CTV}\norgan_limit_percent: 20"
    )

    def run(*options, status=0):
        result = cli("course", patient.folder, "--out", out, "--site", site, *options)
        assert result.status == status and not re.search("Doe|ID-4711", result.err + result.out), result.err
        return result

    return SimpleNamespace(patient=patient, out=out, site=site, run=run)


def test_a_course_from_day_to_day(story, cli, browser, tool, dicom_errors, monkeypatch):
    """One test, since each day takes seconds to convert, and each step needs the days before it."""
    scanned = an_unchanged_day_gives_its_share_of_the_plan(story)
    a_prostate_follows_its_seeds(story, cli)
    the_dicom_is_valid_and_reads_back(story, scanned, tool, dicom_errors)
    a_replan_and_days_without_a_sound_image_add_up(story, dicom_errors)
    the_pages_show_the_files(story, browser)
    nothing_is_read_or_written_twice(story, monkeypatch)
    what_cannot_be_added_is_said(story)
    a_sum_that_fails_keeps_the_last_one_apart(story, monkeypatch)
    days_that_leave_the_export_still_count(story)


def an_unchanged_day_gives_its_share_of_the_plan(story):
    scanned = story.patient.treat(1, Anatomy(story.patient))
    (found,) = json.loads(story.run("--json").out)
    assert found == stored(story.out)[1] | {"folder": str(stored(story.out)[0])}
    assert (found["action"], found["fractions_planned"], found["verdict"]) == ("continue", FRACTIONS, "pass")
    for one in found["structures"]:
        for key in KEYS:
            assert one["delivered"][key] * FRACTIONS == pytest.approx(one["planned"][key], rel=0.005), one["name"]
            assert one["projected"][key] == pytest.approx(one["planned"][key], rel=0.005)
    return scanned


def a_prostate_follows_its_seeds(story, cli):
    patient, moved = story.patient, Anatomy(story.patient, shift_mm=SHIFT_MM)
    patient.treat(2, moved, couch_mm=moved.shift_mm)
    patient.treat(3, moved)
    result = cli("dose", patient.folder, "--out", story.out, "--site", story.site)
    assert result.status == 0 and "image pass, plan warn" in result.err and "from the treated position" in result.out
    rows = list(csv.DictReader((story.out / "summary.csv").read_text("utf-8").splitlines()))
    assert [(row["image_verdict"], row["plan_verdict"]) for row in rows] == [("pass", "pass")] * 2 + [("pass", "warn")]
    for number, off_mm, status in (2, (0, 0, 0), "met"), (3, SHIFT_MM, "missed"):
        dose = day_of(story.out, number)[1]["dose"]
        for shift, one in zip(dose["targets"], dose["structures"], strict=False):
            assert (shift["moves_with"], shift["markers"]) == ("CTV", 3)
            assert [*shift["from_bones_mm"], *shift["from_treated_mm"]] == pytest.approx([*SHIFT_MM, *off_mm], abs=0.5)
            known_gy = FRACTIONS * patient.known(one["name"], slice(number - 1, number))["d95_gy"]
            assert one["today"]["d95_gy"] == pytest.approx(known_gy, rel=0.015 if one["name"] == "CTV" else 0.04)
            assert status == "missed" or abs(one["change_percent"]["d95_gy"]) < 1.5
        assert dose["goals"][0]["status"] == status
        assert ("left its PTV" in " ".join(day_of(story.out, number)[1]["reasons"])) == (status == "missed")


def the_dicom_is_valid_and_reads_back(story, scanned, tool, dicom_errors):
    folder = day_of(story.out, 1)[0]
    assert (
        dicom_errors(folder / "rtdose.dcm", "RTDose") == dicom_errors(folder / "reg.dcm", "SpatialRegistration") == []
    )
    by_gdcm, estimate = read_by_gdcm(folder / "rtdose.dcm"), sitk.ReadImage(folder / "dose_estimate.nii.gz")
    assert by_gdcm.GetDirection() == tuple(np.eye(3).ravel())
    assert_same_image(by_gdcm, estimate, hu=0.001, mm=0.001)
    dump = tool("dcmdump", "+L", "+P", "FrameOfReferenceTransformationMatrix", folder / "reg.dcm").stdout
    identity, matrix = (np.array(text.split("\\"), float).reshape(4, 4) for text in re.findall(r"\[(.*?)\]", dump))
    assert np.array_equal(identity, np.eye(4)) and matrix == pytest.approx(matrix_of(scanned.cbct_to_ct), abs=0.4)
    assert matrix[:3, :3] == pytest.approx(matrix_of(scanned.cbct_to_ct)[:3, :3], abs=0.005)
    dose, reg, image = map(pydicom.dcmread, (folder / "rtdose.dcm", folder / "reg.dcm", min(folder.glob("dicom/*"))))
    assert dose.FrameOfReferenceUID == image.FrameOfReferenceUID == reg.RegistrationSequence[1].FrameOfReferenceUID
    assert all("ESTIMATE" in text for text in (dose.DoseComment, dose.SeriesDescription, reg.ContentDescription))
    # A day on which the plan no longer fits has a sound image all the same.
    assert "WARNINGS" not in pydicom.dcmread(min(day_of(story.out, 3)[0].glob("dicom/*"))).SeriesDescription
    for name in ("rtdose.dcm", "reg.dcm", "rtstruct.dcm"):  # They come back with the next export, and change nothing.
        shutil.copy(folder / name, story.patient.folder / name)


def a_replan_and_days_without_a_sound_image_add_up(story, dicom_errors):
    patient, thinner = story.patient, Anatomy(story.patient, loss_mm=9)
    patient.plan(" 2", thinner, FRACTIONS - 3, date="20240313", offset_mm=(20, -35, 310))
    patient.treat(4, thinner)
    patient.treat(5, thinner, spoil=mirrored)
    patient.given.append(patient.given[-1])
    for number in range(1, 7):
        own = (
            record(number, "rp 2", fraction=number - 3, units=[patient.scale * 80] * 4)
            if number > 3
            else record(number)
        )
        rt.saved(own, patient.folder / "records" / str(number))
    rt.saved(rt.plan([rt.beam()], name="boost", frame="elsewhere"), patient.folder / "boost")
    result = story.run()
    assert "1 other plan(s) for treatment" in result.err
    folder, found = stored(story.out)
    assert "6 of 25 fractions: Review" in result.out and result.err.count(": skipped") == 3
    assert [one["image_verdict"] for one in found["fractions"]] == [*["pass"] * 4, "fail", "none"]
    assert [one["date"] for one in found["fractions"]] == [str(weekday(number)) for number in range(1, 7)]
    assert found["verdict"] == "warn" and "The CBCT of 1 fraction(s) failed" in found["reasons"][0]
    by_name = dict(cbct2ct.dvh(folder / "rtdose_delivered.dcm", patient.folder / "rt" / "rs"))
    for one in found["structures"]:
        known, last = patient.known(one["name"]), patient.known(one["name"], slice(-1, None))
        for key in KEYS if BALLS[one["name"]][0] != "ORGAN" else KEYS[::2]:
            assert one["delivered"][key] == pytest.approx(known[key], rel=0.03), (one["name"], key)
            assert by_name[one["name"]].figure(key) == pytest.approx(one["delivered"][key], rel=0.005)
        assert one["projected"]["dmean_gy"] == pytest.approx(known["dmean_gy"] + 19 * last["dmean_gy"], rel=0.03)
    assert found["structures"][0]["delivered"]["dmean_gy"] == pytest.approx(patient.known("CTV")["dmean_gy"], rel=0.01)
    assert found["goals"][0]["today"] == pytest.approx(found["goals"][0]["planned"], abs=1.5)
    assert dicom_errors(folder / "rtdose_delivered.dcm", "RTDose") == []


def the_pages_show_the_files(story, browser):
    folder, found = stored(story.out)
    page = browser(folder / "course.html")
    assert found["advice"] in page.inner_text("body") and page.locator("#days tbody tr").count() == 6
    assert (
        page.locator(".trends figure").count() == 6 and page.locator(".trends figure >> nth=0 >> circle").count() == 4
    )
    place = [float(mm) for mm in page.inner_text("#place").split(",")]
    delivered_gy = read_by_gdcm(folder / "rtdose_delivered.dcm").EvaluateAtPhysicalPoint(place)
    assert float(page.inner_text("#value-1").split()[0]) == pytest.approx(delivered_gy, abs=0.02)

    page.click("#days tbody tr >> nth=2 >> a")
    page.wait_for_selector("#viewer[aria-busy=false]")
    for words in "Doe, Jane", "2024-03-13", "Prostate", "Is the image sound?", "CTV misses its goal D98 > 95%":
        assert page.get_by_text(words).first.bounding_box()["y"] < 300
    day, place = day_of(story.out, 3)[0], [float(mm) for mm in page.inner_text("#place").split(",")]
    sct, estimate = (sitk.ReadImage(day / f"{name}.nii.gz") for name in ("sct", "dose_estimate"))
    assert page.inner_text("#value-0") == f"{sct[sct.TransformPhysicalPointToIndex(place)]} HU"
    assert float(page.inner_text("#value-3").split()[0]) == pytest.approx(
        estimate.EvaluateAtPhysicalPoint(place), abs=0.05
    )


def nothing_is_read_or_written_twice(story, monkeypatch):
    before = {path: path.stat().st_mtime_ns for path in story.out.glob("*/*")}
    with monkeypatch.context() as patch:
        patch.setattr(case_module, "_content_hash", None)
        patch.setattr("cbct2ct.courses.gathering.read_record", None)
        story.run()
    assert before == {path: path.stat().st_mtime_ns for path in story.out.glob("*/*")}


def what_cannot_be_added_is_said(story):
    """On a copy of the output. The replan's days are refused, so nothing is converted."""
    rt_folder, out = story.patient.folder / "rt", story.out.with_name("copy")
    shutil.copytree(story.out, out)
    (rt_folder / "rd 2").rename(aside := out.with_name("rd 2"))
    (found,) = cbct2ct.course(story.patient.folder, out=out, site=story.site)
    aside.rename(rt_folder / "rd 2")
    assert (found.record.action, len(found.record.fractions)) == ("review", 3)
    assert "2 CBCT(s) are of a plan whose dose cannot be estimated, and are left out. No dose" in " ".join(
        found.reasons
    )


def a_sum_that_fails_keeps_the_last_one_apart(story, monkeypatch):
    def fails(words, out):
        (found,) = cbct2ct.course(story.patient.folder, out=out, site=story.site, every_weekday=True)
        assert found.verdict == "fail" and words in found.record.advice and not found.record.structures
        assert [path.parts[-3] for path in out.rglob("rtdose_delivered.dcm")] == [".replaced"]
        return found

    def copy(name):
        return shutil.copytree(story.out, story.out.with_name(name))

    (broken := story.patient.folder / "broken").write_bytes(
        (story.patient.folder / "records/1").read_bytes()[:-200].replace(b"498.", b"499.", 3)
    )
    with monkeypatch.context() as patch:
        patch.setattr(RTPlan, "fractions", None)
        assert "treatment record" in fails("no Number of Fractions Planned", copy("no count")).reasons[1]
    broken.unlink()

    day = sitk.ReadImage(path := day_of(out := copy("other grid"), 2)[0] / "dose_on_ct.nii")
    day.SetOrigin((0, 0, 0))
    write_image(day, path)
    fails("estimated from another planned dose", out)

    next((out := copy("other CT")).glob("course-*/.new-ct*")).unlink()
    with monkeypatch.context() as patch:
        patch.setattr("cbct2ct.courses.accumulation._beside_beams", lambda ct, _: mirrored(ct))
        fails("A later plan's CT does not fit", out)


def days_that_leave_the_export_still_count(story):
    export, (folder, before) = story.patient.folder, stored(story.out)
    shutil.copytree(folder, signed := story.out / "course-as signed")
    for name in ("fx1", "fx2", "records"):
        shutil.rmtree(export / name)
    assert "2 CBCT(s) are no longer in the export" in story.run().err
    shutil.rmtree(signed)  # A user's copy was left where it lay.
    assert stored(story.out)[1]["structures"] == before["structures"]
    page = (folder / "course.html").read_bytes()
    for name in ("fx3", "ct"):
        shutil.rmtree(export / name)
    assert "used a plan that is not in the export" in story.run(status=1).out
    assert stored(story.out)[0] == folder and (folder / "course.html").read_bytes() == page


def test_patients_without_a_plan_each_get_a_page_that_says_so_and_a_setting_leaves_their_names_off(cli, tmp_path):
    for patient, dates in {"ID-4711": ["20240311"], "ID-0815": ["20240311", "20241111"]}.items():
        course = Course(tmp_path / "in" / patient, patient)
        course.scan("ct", "20240301", kind="ct")
        for date in dates:
            course.scan(date, date)
    for setting, is_named in ("yes", True), ("no", False):
        (tmp_path / "site.yaml").write_text(f"show_names: {setting}")
        result = cli("course", tmp_path / "in", "--out", tmp_path / "out", "--site", tmp_path / "site.yaml")
        pages = [path.read_text("utf-8") for path in tmp_path.glob("out/course-*/course.html")]
        assert result.status == 1 and result.out.count("No CBCT has a plan") == len(pages) == 3
        assert all("It has no plan" in page and ("Doe, Jane" in page) == is_named for page in pages)
    assert not any("Doe" in path.read_text("utf-8") for path in tmp_path.glob("out/**/*.json"))


def test_a_later_plans_grid_that_cuts_its_beams_is_seen():
    beam, places_mm = (
        rt.dose_image(lambda x, y, z: 50.0 * (np.abs(y) < 10)),
        voxels_mm(rt.dose_image(lambda *_: 0, size=(70, 29, 17))),
    )
    in_body = np.ones(places_mm.shape[:-1], bool)
    assert _is_cut_off(beam, places_mm, in_body) and not _is_cut_off(beam, places_mm, np.abs(places_mm[..., 0]) < 40)


def test_a_cases_name_alone_never_joins_two_courses(tmp_path):
    def scan(source_id):
        return DailyScan(case="fx1", source_id=source_id, date=None)

    earlier = CourseResult(course="course-a", advice="", action="review", checks=[], scans=[scan("a")])
    earlier.write(folder := tmp_path / "course-a")
    assert [_earlier_part(Gathered(scans=[scan(own)]), folder) for own in "ab"] == [earlier, None]


@pytest.mark.parametrize(("patient", "is_joined"), [("ID-4711", True), ("ID-0815", False)])
def test_a_plans_uid_never_joins_two_patients(tmp_path, patient, is_joined):
    rt.saved(rt.dose(rt.dose_image(lambda *_: 1)), tmp_path / "course-a" / "rtdose_delivered.dcm")
    scans = [DailyScan(case="fx1", source_id="a", date=None, plan_uid="1.2")]
    earlier = CourseResult(course="course-a", advice="", action="review", checks=[], scans=scans)
    (series,) = read_contents(write_series(tmp_path / "scan", patient=patient)).series
    course = Gathered(cases=[case_module.Case("fx2", Scan.of_series(series))], plans={"1.2": None})
    earlier.write(folder := tmp_path / "course-a")
    if not is_joined:  # Nor does a damaged record stop anyone else.
        (folder / "course.json").write_text("{")
    assert (_earlier_part(course, folder) == earlier) == is_joined
