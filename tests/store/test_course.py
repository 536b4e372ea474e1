"""One output folder through a course of treatment: nothing finished is redone, and nothing of a user's is lost."""

import csv
import json
import shutil

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk

import cbct2ct
from course_export import LATIN_1, Course
from forked import Forked
from small_jobs import marked_scan, voxels


def scan(seed):
    return marked_scan((5.0, 5.0, 4.0), slices=6, seed=seed)[0]


def add_fraction(course, number, ct="ct"):
    name = f"fx{number}"
    course.scan(name, f"202404{number:02d}", place="images", image=scan(number))
    course.structures(f"{name} rs", name, drawn=[("AcqIsocenter", "ACQ_ISOCENTER", [np.zeros((1, 3))])])
    course.reg(f"{name} reg", name, ct, number / 10)


def contents(out):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in out.glob("[!.]*/**/*") if path.is_file()}


def test_a_further_fraction_and_a_replan_leave_the_others_untouched(identity, tmp_path):
    course, out = Course(tmp_path / "in"), tmp_path / "out"
    course.scan("ct", "20240301", kind="ct", image=scan(0))
    course.structures("ct rs", "ct")
    course.plan("ct rp", "ct rs", "ct", approved="20240305")
    course.dose("ct rd", "ct rp", "ct")

    def done():
        outcomes = cbct2ct.convert(course.folder, bundle=identity, out=out, overrides={"find_ct": True})
        assert all({"ct", "registration", "structure_set"} <= one.record.used.keys() for one in outcomes)
        return [course.names[one.record.used["cbct"][0].uid] for one in outcomes if one.status != "skipped"]

    for number in range(1, 5):
        add_fraction(course, number)
    assert len(done()) == 4
    before = contents(out)
    add_fraction(course, 5)
    assert done() == ["fx5"] and before.items() < contents(out).items()
    before = contents(out)
    course.planning("replan", "20240421", approved="20240422")
    assert done() == [] and contents(out) == before and not (out / ".replaced").exists()


def test_planning_data_that_comes_again_with_each_day_redoes_nothing(identity, tmp_path):
    course, statuses = Course(tmp_path / "in"), []
    for day in (1, 2, 3):
        again = {"place": f"day{day}", "InstanceCreationDate": f"2024040{day}"}
        course.scan("ct", "20240301", kind="ct", image=scan(0), **again)
        course.structures("ct rs", "ct", **again)
        add_fraction(course, day)
        outcomes = cbct2ct.convert(course.folder, bundle=identity, out=tmp_path / "out", overrides={"find_ct": True})
        statuses.append("".join(one.status[0] for one in outcomes))
    assert statuses == ["d", "sd", "ssd"]


@pytest.fixture
def course(tmp_path):
    course = Course(tmp_path / "in")
    for number in (1, 2, 3):
        course.scan(f"fx{number}", f"2024040{number}", image=scan(number))
    return course


def test_two_jobs_at_once_leave_every_case_whole_and_done_once(course, identity, tmp_path):
    command = "cbct2ct", "convert", course.folder, "--bundle", identity, "--out", tmp_path / "out", "--json"
    jobs = [Forked(*command) for _ in range(2)]
    rows = [row for job in jobs for row in json.loads(job.communicate()[0])]
    assert sorted(row["status"] for row in rows) == ["done"] * 3 + ["skipped"] * 3
    for row in rows:
        folder = tmp_path / "out" / row["case"]
        assert len(list(folder.glob("dicom/*"))) == len(voxels(folder / "sct.nii.gz")) == 6
    assert not (tmp_path / "out" / ".replaced").exists()


def test_an_output_inside_the_input_is_never_taken_for_input(course, identity):
    runs = [cbct2ct.convert(course.folder, bundle=identity, out=course.folder / "synthetic") for _ in range(2)]
    assert [[one.status for one in run] for run in runs] == [["done"] * 3, ["skipped"] * 3]


def test_overwrite_keeps_an_edit_that_changed_no_size(course, identity, tmp_path):
    first, second, _ = cbct2ct.convert(course.folder, bundle=identity, out=tmp_path / "out")
    dataset = pydicom.dcmread(path := min(first.folder.glob("dicom/*")))
    dataset.PixelData = bytes(len(dataset.PixelData))
    dataset.save_as(path)
    record = second.folder / "result.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"reviewed": True}))
    edits = {path.read_bytes(), record.read_bytes()}
    cbct2ct.convert(course.folder, bundle=identity, out=tmp_path / "out", overwrite=True)
    kept = list((tmp_path / "out" / ".replaced").iterdir())
    assert len(kept) == 2 and edits <= {one.read_bytes() for folder in kept for one in folder.rglob("*.*")}


@pytest.mark.parametrize(("delimiter", "encoding"), [(",", "utf-8"), (";", "cp1252")])
def test_the_summary_keeps_earlier_cases_and_a_users_column(course, identity, tmp_path, delimiter, encoding):
    def rows():
        return list(csv.reader(path.read_text(encoding).splitlines(), delimiter=delimiter))

    cbct2ct.convert(course.folder / "fx1", bundle=identity, out=tmp_path / "out")
    header, row = csv.reader((path := tmp_path / "out" / "summary.csv").read_text("utf-8-sig").splitlines())
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([["geprüft", *header], ["früh", *row]])
    cbct2ct.convert(course.folder / "fx2", bundle=identity, out=tmp_path / "out")
    assert rows()[:2] == [["geprüft", *header], ["früh", *row]] and len(rows()) == 3


@pytest.mark.parametrize("suffix", [".nii.gz", ".mha", ".nrrd"])
def test_odd_names_and_paths_as_text_work_in_every_job(cli, identity, tmp_path, suffix):
    sitk.WriteImage(scan(0), tmp_path / f"scan{suffix}")
    source, out = tmp_path / LATIN_1, tmp_path / f"{LATIN_1} out"
    for name in ("summary.csv", LATIN_1):
        (source / name).mkdir(parents=True)
        path = str(shutil.copy(tmp_path / f"scan{suffix}", source / name / f"cbct{suffix}"))
    outcomes = cbct2ct.convert(str(source), bundle=str(identity), out=str(out))
    assert [one.status for one in outcomes] == ["done"] * 2 and (out / "summary.csv").is_file()
    assert cbct2ct.evaluate(str(outcomes[0].folder / "sct.nii.gz"), path).summary()["mae_hu"].mean < 1
    assert sitk.GetArrayFromImage(cbct2ct.mask(path, out=str(out / f"mask{suffix}")).mask).any()
    assert len(cbct2ct.inspect(str(source)).cases) == 2
    assert "Traceback" not in cli("inspect", source, "--manifest", tmp_path / "cases.csv").err
