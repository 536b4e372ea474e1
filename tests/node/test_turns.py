"""When a case starts, and what the worklist says. The inputs are chosen for real; only the conversion is a stand-in."""

import html
import os
import random
import re
import shutil
import threading
import time
from dataclasses import replace
from types import SimpleNamespace

import pydicom
import pytest

import rt_files as rt
from cbct2ct.checks.inputs import LOSSY, REFUSED
from cbct2ct.conversion.writer import keep_refusal
from cbct2ct.errors import Cbct2ctError, InputError
from cbct2ct.io.atomic import write_text
from cbct2ct.io.node_settings import Destination, NodeSettings
from cbct2ct.node.inbox import Inbox
from cbct2ct.node.objects import RefusedError, header_of
from cbct2ct.node.outbox import Outbox
from cbct2ct.node.scheduler import Scheduler
from cbct2ct.node.turn import Turn
from cbct2ct.node.worker import WorkerEndedError
from cbct2ct.node.worklist import Worklist
from cbct2ct.store.courses import CourseResult
from cbct2ct.store.records import digest
from cbct2ct.store.results import ConversionResult, Outcome
from cbct2ct.workflows.course import Course as AddedUp
from cbct2ct.workflows.course import Courses
from course_export import Course, images
from dicom_files import write_series
from running_node import LOOPBACK, files_in

DAY_S = 86_400


class Clinic(Courses):
    """Plays the worker. `converted` has the dates of the cases whose inputs were new to it."""

    def __init__(self, parts, clock, **settings):
        options = {"every_weekday": False, "bundle": "ct_guided", "mask": None, "deform_targets": False}
        super().__init__(parts.out, overrides={}, site=None, goals=None, series=(), overwrite=False, **options)
        self.parts, self.clock, self.settings = parts, clock, NodeSettings(**settings)
        self.converted, self.results, self.checks, self.action = [], {}, {}, "continue"
        self.before_run = lambda cases: None
        self.restart()

    def restart(self):
        parts = self.parts
        parts.inbox = Inbox(parts.out)
        self.outbox = Outbox(Destination("TPS", "TPS", LOOPBACK, 1), self.settings, parts.out, parts.inbox.mark_own)
        self.scheduler = Scheduler(
            self.settings, parts.out, parts.inbox, [self.outbox], parts.notices, self, threading.Event()
        )

    def ask(self, request, on_progress):
        if self.ends_on(request):
            Turn(request, self).take(lambda record: (on_progress(record), self.end()))
        return Turn(request, self).take(on_progress)

    def ends_on(self, request):
        return False

    def end(self):
        raise WorkerEndedError("It ended.")

    def run(self, source, cases):
        self.before_run(cases)
        outcomes = [*map(self.outcome, cases)]
        record = CourseResult(course="course-a", advice="<b>Advice", action=self.action, checks=[])
        write_text(self.out / "course-a" / "course.html", "")
        return [AddedUp(self.out / "course-a", record, outcomes)]

    def outcome(self, case):
        """As a batch does, it keeps a result whose inputs and choices are the same, or are merely in doubt."""
        day, folder, earlier = case.cbct.series.date.day, self.out / case.name, self.results.get(case.name)
        if earlier and folder.exists() and case.open_roles and case.still_offers(earlier.used, earlier.sha256, {}):
            return Outcome(case.name, "skipped", folder, earlier)
        if case.refusal:
            record = ConversionResult(case=case.name, checks=[*case.checks])
            keep_refusal(outcome := Outcome(case.name, "failed", folder, record, error=InputError(case.refusal)))
            return outcome
        about = {"sha256": case.content_hashes(), "used": case.sources(), "density_table": {"kvp": 1}}
        about["fingerprint"] = digest([about["sha256"], case.choices()])
        if not (earlier and folder.exists() and earlier.fingerprint == about["fingerprint"]):
            checks = [*case.checks, *self.checks.get(day, ())]
            self.results[case.name] = ConversionResult(case=case.name, checks=checks, **about)
            self.converted.append(day)
            write_series(folder / "dicom", name=f"sct {case.name}")
            (folder / "report.html").touch()
        return Outcome(case.name, "done", folder, self.results[case.name])

    def row(self, number=0):
        return next(iter(self.scheduler.patients.values())).record.cases[number]

    def send(self, files):
        for path in files:
            self.parts.inbox.keep(content := path.read_bytes(), header_of(content))

    def after(self, seconds):
        """The days that are converted once so long has passed."""
        self.clock.skip(seconds)
        for _ in range(30):
            rows = [case for one in self.scheduler.patients.values() for case in one.record.cases]
            self.clock.skip(1.01 * any(case.state == "queued" for case in rows))
            if not self.scheduler.step():
                break
        else:
            pytest.fail("It never rests")
        converted, self.converted = self.converted, []
        return converted

    def page(self, show_names=True):
        Worklist(self.out, self.scheduler, self.parts.notices, about=str, show_names=show_names).write()
        return (self.out / "index.html").read_text("utf-8")

    def text(self, **options):
        return " ".join(html.unescape(re.sub("<[^>]*>", "", self.page(**options).partition("<body>")[2])).split())


@pytest.fixture
def clinic(parts, clock):
    return Clinic(parts, clock, keep_days=30)


def planning(folder, patient="ID-4711", ct="ct", date="20240301"):
    """With a structure set that lists the CT's images."""
    course = Course(folder, patient).planning(ct, date)
    by_kind = {pydicom.dcmread(path).Modality: path for path in files_in(folder / "rt")}
    structures = pydicom.dcmread(by_kind["RTSTRUCT"])
    (study,) = structures.ReferencedFrameOfReferenceSequence[0].RTReferencedStudySequence
    study.RTReferencedSeriesSequence[0].ContourImageSequence = images(ct, patient)
    rt.saved(structures, by_kind["RTSTRUCT"])
    return SimpleNamespace(course=course, files=files_in(folder), ct=files_in(folder / ct), **by_kind)


def day(planned, number, *, ct="ct", plan=None, **reg):
    """Its slices, and last its REG."""
    slices = planned.course.scan(f"fx{number}", f"202403{number}", plan=plan)
    return [*slices, planned.course.reg(f"reg{number}", f"fx{number}", ct, 1, place=f"fx{number}", **reg)]


@pytest.fixture
def planned(tmp_path):
    return planning(tmp_path / "export")


@pytest.mark.parametrize("seed", range(3))
def test_in_any_order_a_case_starts_with_its_last_object_and_not_before(clinic, planned, seed):
    files = planned.files + day(planned, 11)
    for path in random.Random(seed).sample(files, len(files)):
        assert clinic.after(2) == []
        clinic.send([path])
    assert clinic.after(0) == [] and "Objects are arriving" in clinic.text()
    assert clinic.after(2) == [11] and clinic.after(3600) == []


@pytest.mark.parametrize(
    ("absent", "words"),
    [
        (lambda planned, today: today[:2], "2 more image(s) of the CBCT"),
        (lambda planned, today: today[2:3], "1 more image(s) of the CBCT"),
        (lambda planned, today: planned.ct[-1:], "1 more image(s) of the planning CT"),
        (lambda planned, today: planned.ct[2:3], "1 more image(s) of the planning CT"),
        (lambda planned, today: planned.ct, "the planning CT"),
        (lambda planned, today: [planned.RTPLAN], "the plan"),
        (lambda planned, today: [planned.RTDOSE], "the plan's dose"),
        (lambda planned, today: [planned.RTSTRUCT], "the plan's structure set"),
    ],
)
def test_what_waits_says_for_what(clinic, planned, absent, words):
    today = day(planned, 11)
    late = absent(planned, today)
    clinic.send(path for path in planned.files + today if path not in late)
    assert clinic.after(2) == clinic.after(200) == [] and f"2024-03-11: Waits for {words}." in clinic.text()
    clinic.send(late)
    assert clinic.after(2) == [11] and "Waits" not in clinic.text()


@pytest.mark.parametrize(("count", "words"), [(7, "any further images of the CBCT."), (6, "a REG, and any")])
def test_without_references_it_waits_for_the_quiet_time_which_each_object_begins_anew(clinic, planned, count, words):
    today = day(planned, 11, by_images=False)[:count]
    clinic.send(planned.files + today[1:])
    assert clinic.after(25) == []
    clinic.send(today[:1])
    assert clinic.after(25) == [] and f"Waits for {words}" in clinic.text()
    clinic.restart()
    assert clinic.after(25) == [] and clinic.after(6) == [11]


def test_what_never_comes_is_given_up_on_and_what_comes_late_redoes_its_case_alone(clinic, planned):
    first, second = day(planned, 11), day(planned, 12)
    clinic.send(planned.files + first + second[2:])
    assert clinic.after(2) == [11] and clinic.after(290) == [] and clinic.after(15) == [12]
    assert "Still waits for 2 more image(s)" in clinic.text() and "has 4 of the 6 images" in clinic.text()
    clinic.send(second[1:2])
    assert clinic.after(60) == []
    clinic.send(second[:1])
    assert clinic.after(2) == [12] and "of the 6" not in clinic.text()
    third = day(planned, 13)
    clinic.send(third[:-1])
    assert clinic.after(31) == [13]
    clinic.send(third[-1:])
    assert clinic.after(2) == [13]


@pytest.mark.parametrize("by", ["its REG", "the CBCT"])
def test_after_a_replan_a_day_waits_for_its_own_plan(clinic, planned, tmp_path, by):
    replanned = planning(tmp_path / "replan", ct="ct2", date="20240312")
    clinic.send(planned.files + day(planned, 11))
    assert clinic.after(2) == [11]
    clinic.send(day(replanned, 13, ct="ct2") if by == "its REG" else day(replanned, 13, ct="ct2", plan="ct2 rp")[:-1])
    assert clinic.after(100) == [] and f"that {by} refers to" in clinic.text()
    clinic.send(replanned.files)
    assert clinic.after(31) == [13]


def test_an_export_that_lacks_the_regs_ct_warns(planned):
    day(planned, 11, ct="ct2")
    assert any("links it to another scan" in reason for reason in planned.course.case().reasons)


def test_a_backlog_goes_in_order_and_takes_turns_with_other_patients(clinic, planned, tmp_path):
    other = planning(tmp_path / "other", "ID-0815")
    clinic.send([*planned.files, *day(planned, 13), *day(planned, 11), *day(planned, 12)])
    clinic.clock.skip(2)
    clinic.scheduler.step()
    clinic.send(other.files + day(other, 20))
    assert "2024-03-13: Complete, and in the queue" in clinic.text() and clinic.after(2) == [11, 20, 12, 13]


def test_a_refused_slice_and_other_content_reach_the_verdict(clinic, planned):
    today = day(planned, 11, by_images=False)
    clinic.send(planned.files + today[1:])
    with pytest.raises(RefusedError):
        clinic.parts.inbox.keep(content := today[0].read_bytes()[:-9], header_of(content))
    assert clinic.after(100) == [] and "Waits for the objects that were refused" in clinic.text()
    plan = pydicom.dcmread(planned.RTPLAN)
    plan.RTPlanLabel = "Edited"
    clinic.send([rt.saved(plan, planned.RTPLAN)])
    assert clinic.after(301) == [11]
    row = clinic.row()
    assert row.image_verdict == "warn" and sorted(one[12:26] for one in row.reasons) == [
        "came with othe",
        "were broken or",
    ]


def test_a_failed_image_is_never_queued_and_its_earlier_result_is_withdrawn(clinic, planned):
    clinic.checks[12] = [REFUSED("It is mirrored.")]
    first = day(planned, 11)
    clinic.send(planned.files + first[:-1] + day(planned, 12))
    assert sorted(clinic.after(31)) == [11, 12]
    assert {path.parent.name[:13] for path in clinic.outbox.folder.rglob("*.dcm")} == {"cbct-20240311"}
    clinic.checks[11] = clinic.checks[12]
    clinic.send(first[-1:])
    assert clinic.after(2) == [11] and not [*clinic.outbox.folder.rglob("*.dcm")]


def test_deleting_a_wrong_patients_files_ends_their_queue(clinic, planned):
    clinic.send(planned.files + day(planned, 11))
    clinic.after(2)
    assert "Being sent to TPS" in clinic.text()
    shutil.rmtree(*clinic.parts.inbox.folder.iterdir())
    assert clinic.after(20) == [] and not [*clinic.outbox.folder.rglob("*.dcm")] and "Doe" not in clinic.text()


def begin_sending(clinic, name):
    """As if the destination had the case's result."""
    clinic.outbox._save(name, replace(clinic.outbox._parcels[name], begun=True))


@pytest.mark.parametrize("late", ["another patient's copy", "a REG to an absent CT"])
def test_a_late_doubt_turns_a_pass_into_a_warning_that_is_sent(clinic, planned, tmp_path, late):
    today = day(planned, 11, ct="ct2")
    clinic.send(planned.files + today[:-1])
    assert clinic.after(31) == [11] and clinic.row().image_verdict == "pass"
    begin_sending(clinic, clinic.row().case)
    copy = pydicom.dcmread(today[0])
    copy.PatientID = "ID-0815"
    clinic.send(today[-1:] if "REG" in late else [rt.saved(copy, tmp_path / "copy")])
    assert clinic.after(301) == [11] and clinic.row().image_verdict == "warn"
    assert "TPS has an earlier result of this CBCT" in clinic.text() and clinic.outbox.unsent(clinic.row().case) == ""
    if "copy" in late:
        shutil.rmtree(next(clinic.parts.inbox.folder.glob("*/.set-aside")).parent)
        assert clinic.after(31) == [11] and clinic.row().image_verdict == "pass"


def test_a_second_reg_leaves_the_result_and_is_told(clinic, planned):
    clinic.send(planned.files + day(planned, 11))
    assert clinic.after(2) == [11] and "Needs attention (0)" in clinic.text()
    clinic.send([planned.course.reg("offline", "fx11", "ct", 15)])
    assert clinic.after(31) == [] and "by later files: 2 different registrations" in clinic.text()
    assert "Needs attention (1)" in clinic.text()


def test_a_result_is_held_back_from_the_moment_that_its_plan_is_rejected(clinic, planned):
    clinic.send(planned.files + day(planned, 11))
    clinic.after(2)
    plan = pydicom.dcmread(planned.RTPLAN)
    plan.ApprovalStatus = "REJECTED"
    clinic.send([rt.saved(plan, planned.RTPLAN)])
    clinic.after(2)
    clinic.restart()
    clinic.outbox._associate = lambda: pytest.fail("It was sent")
    assert not clinic.outbox._send_all() and clinic.outbox.unsent(clinic.row().case) == ""
    assert clinic.after(301) == [] and clinic.row().state == "refused" and not [*clinic.outbox.folder.rglob("*.dcm")]


def test_a_reg_without_its_cbct_is_waited_on(clinic, planned):
    second = day(planned, 12)
    clinic.send(planned.files + day(planned, 11) + second[-1:])
    assert clinic.after(2) == [11] and "Waits for the scan of a REG" in clinic.text()
    clinic.send(second)
    assert clinic.after(2) == [12] and "Waits" not in clinic.text()


def test_a_day_counts_until_both_its_files_and_its_result_are_deleted(clinic, planned):
    clinic.send(planned.files + day(planned, 11))
    clinic.after(2)
    before = {*clinic.parts.inbox.folder.glob("*/*")}
    clinic.send(day(planned, 12))
    clinic.after(2)
    begin_sending(clinic, name := clinic.row(1).case)
    shutil.rmtree(clinic.out / name)
    assert clinic.after(20) == [12] and "Delete it there" not in clinic.text()
    for folder in {*clinic.parts.inbox.folder.glob("*/*")} - before:
        shutil.rmtree(folder)
    assert clinic.after(20) == [] and "2 CBCT(s)" in clinic.text()
    shutil.rmtree(clinic.out / name)
    assert clinic.after(20) == [] and "1 CBCT(s)" in clinic.text()
    assert "2024-03-12: TPS has an earlier result" in clinic.text() and clinic.outbox.unsent(name) is None


def test_a_case_that_ends_the_worker_twice_is_set_back_and_the_others_go_on(clinic, planned):
    tries = []

    def ends_on(request):
        is_in = not request.fatal
        tries.extend([1] * is_in)
        return is_in

    clinic.ends_on = ends_on
    clinic.send(planned.files + day(planned, 11) + day(planned, 12))
    assert clinic.after(2) == [12] and len(tries) == 2 and "ended abruptly twice" in clinic.text()
    assert clinic.after(11) == [] and len(tries) == 3 and clinic.after(11) == [] and len(tries) == 3
    clinic.ends_on = lambda request: False
    assert clinic.after(11) == [11] and "twice" not in clinic.text()


def test_a_turn_that_fails_is_tried_again_and_holds_up_nobody(clinic, planned, tmp_path):
    def fail(cases):
        if cases[0].cbct.series.person.id == "ID-4711":
            raise Cbct2ctError("No space left.")

    clinic.before_run, other = fail, planning(tmp_path / "other", "ID-0815")
    clinic.send(planned.files + day(planned, 11) + other.files + day(other, 20))
    assert clinic.after(2) == [20] and "No space left. This will be tried again." in clinic.text()
    clinic.before_run = lambda cases: None
    assert clinic.after(1) == []
    clinic.restart()
    assert clinic.after(1) == [11] and "No space" not in clinic.text()


def test_scans_that_cannot_be_told_apart_are_a_problem_but_planning_data_is_none(clinic, planned, tmp_path):
    clinic.send(planned.files)
    clinic.after(2)
    assert "Needs attention (0)" in clinic.text() and "Waits for a CBCT" in clinic.text()
    clinic.send(planned.course.scan("day", "20240311", kind="unknown"))
    clinic.after(2)
    assert "Needs attention (1)" in clinic.text() and "do not say which of these series is a CBCT" in clinic.text()
    for seconds in (11, 21, 41):
        clinic.after(seconds)
    shutil.rmtree(max(clinic.parts.inbox.folder.glob("*/*"), key=os.path.getmtime))
    assert clinic.after(16) == [] and "Needs attention (0)" in clinic.text()


def test_the_worklist_puts_the_worst_first_and_keeps_text_as_text(clinic, tmp_path):
    clinic.scheduler.outboxes, clinic.checks = [], {12: [LOSSY("<script>")], 13: [REFUSED("It is mirrored.")]}
    for number, patient in (13, "<i>FAILS"), (12, "WARNS"), (11, "PASSES"), (14, "WAITS"):
        own = planning(tmp_path / str(number), patient)
        clinic.send(own.files + day(own, number)[patient == "WAITS" :])
    clinic.after(2)
    page = clinic.page()
    assert re.findall(r"<h2>(\w+)|ID (\S+)</b>", page) == [
        *[("Needs", ""), ("", "&lt;i&gt;FAILS"), ("", "WARNS")],
        *[("Waiting", ""), ("", "WAITS"), ("In", ""), ("", "PASSES")],
    ]
    assert "<script>" not in page and re.search(r'href="cbct-20240311-s\w+/report.html"', page)
    assert 'href="course-a/course.html"' in page and not re.search("Doe|WARNS", clinic.page(show_names=False))
    clinic.action = "replan"
    clinic.after(301)
    assert clinic.text().index("WAITS") < clinic.text().index("WARNS") and "&lt;b&gt;Advice" in clinic.page()
    clinic.after(15 * DAY_S)
    assert "Needs attention (0)" in clinic.text() and "Nothing for two weeks (4)" in clinic.text()


@pytest.mark.parametrize("keep_days", [None, 30])
def test_received_files_go_only_after_the_sites_retention_time(parts, clock, planned, keep_days):
    clinic = Clinic(parts, clock, keep_days=keep_days)
    clinic.send(planned.files + day(planned, 11))
    clinic.after(2)
    clinic.after(20 * DAY_S)
    clinic.send(day(planned, 12))
    for folder in parts.inbox.folder.glob("*/*"):
        if folder.stat().st_mtime == max(one.stat().st_mtime for one in parts.inbox.folder.glob("*/*")):
            os.utime(folder, (time.time(),) * 2)
    assert clinic.after(2) == [12] and clinic.after(29 * DAY_S) == [] and len(parts.kept()) == 23
    assert clinic.after(2 * DAY_S) == [] and len(parts.kept()) == (0 if keep_days else 23)
    clinic.restart()
    assert clinic.after(60) == [] and "2024-03-12" in clinic.text() and len([*parts.out.glob("cbct-*")]) == 2
