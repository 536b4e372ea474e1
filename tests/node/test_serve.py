"""The whole node as a process, with dcmtk and Orthanc, on a generated course."""

import os
import re
import shutil
import signal
import sys

import pydicom
import pytest

import cbct2ct
import rt_files as rt
from cbct2ct.node import worker
from cbct2ct.node.worker import Worker, WorkerEndedError
from cbct2ct.store import bundles
from running_node import (
    LOOPBACK,
    NodeProcess,
    Orthanc,
    assert_same_results,
    contents,
    dcmtk,
    files_in,
    is_alive,
    listens,
    send_shuffled,
    survive_kills,
    until,
)
from small_jobs import mirrored
from treated_course import Anatomy, TreatedPatient, record

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="They look for the worker in /proc")


@pytest.fixture
def coarse(tmp_path):
    """The shipped network on 2.5 mm pixels. On its usual 1 mm, it would take half of each conversion's time."""
    root = bundles.copy_bundle("ct_guided", tmp_path / "coarse")
    config = bundles.config_file(root, "inference")
    config.write_text(config.read_text().replace("\npixel_mm: 1.0\n", "\npixel_mm: 2.5\n"))
    return root


def test_a_course_over_the_network_with_a_round_trip_through_orthanc(coarse, tmp_path, tool, browser):
    """One test, since each day takes seconds to convert, and each step needs the days before it."""
    tool(shutil.which("Orthanc") or "/usr/sbin/Orthanc", "--version")
    patient, orthanc = TreatedPatient(export := tmp_path / "export"), Orthanc(tmp_path / "orthanc")
    (share := tmp_path / "share").mkdir()
    to = [{"ae_title": "ORTHANC", "address": LOOPBACK, "port": orthanc.port}]
    with NodeProcess(
        tmp_path, "--verbose", "--watch", share, "--bundle", coarse, quiet_seconds=2, destinations=to
    ) as node:
        # Orthanc sends the patient, and is down when the result is ready.
        patient.treat(1, Anatomy(patient))
        assert tool(dcmtk("echoscu"), LOOPBACK, node.start().port).returncode == 0
        with orthanc.running(node.port):
            ids = [orthanc.ask("instances", path.read_bytes())["ID"] for path in files_in(export)]
            assert (
                orthanc.ask("modalities/node/store", {"Resources": ids, "Synchronous": True})["FailedInstancesCount"]
                == 0
            )
        until(lambda: "Not yet sent to ORTHANC. There is no answer" in node.worklist())
        first = {path: path.read_bytes() for path in node.results()}
        with orthanc.running(node.port):
            until(lambda: "was sent to ORTHANC" in node.worklist())
            assert orthanc.uids() == {one for one, _ in contents([*files_in(export), *first])}
            # All that it has comes again, our own results too. Then dcmtk sends a day, and a mirrored one is exported.
            orthanc.ask("modalities/node/store", {"Resources": orthanc.ask("patients"), "Synchronous": True})
            patient.treat(2, Anatomy(patient, 3))
            rt.saved(record(1), export / "record")
            assert len(send_shuffled(node.port, files_in(export), 3)) == len(files_in(export))
            patient.treat(3, Anatomy(patient), spoil=mirrored)
            shutil.copytree(export / "fx3", share / "fx3")
            until(
                lambda: (
                    len(node.cases("done")) == 3
                    and not node.queued()
                    and "fail" in node.worklist().partition("<body>")[2]
                )
            )
            assert [one["image_verdict"] == "fail" for one in node.cases()] == [False, False, True]
            assert not any(one["doubts"] for one in node.cases())
            assert orthanc.stores() == (len(ids) + len(node.results()), 0) and len([*node.out.glob("*/dicom")]) == 2
        (process,) = node.workers()
        assert node.stop() == 0 and not is_alive(process) and not listens(node.port)
    assert all(path.read_bytes() == content for path, content in first.items())
    log = node.log.read_text()
    assert log.count("Loading the network") == 1 and not re.search("Doe|Jane|4711|Traceback", log)
    assert "The node was stopped" in node.worklist() and not [*node.out.rglob(".partial-*")]
    assert {pydicom.dcmread(path).Modality for path in first} == {"CT", "RTSTRUCT", "REG", "RTDOSE"}

    cbct2ct.course(export, out=tmp_path / "course", bundle=coarse)
    assert assert_same_results(node.out, tmp_path / "course") == 4
    page = browser(next(node.out.glob("course-*/course.html")))
    for link in ("2024-03-13", "3 of 25 fractions"):
        page.goto((node.out / "index.html").as_uri())
        assert page.locator("td b").first.inner_text() == "Doe, Jane · ID ID-4711"
        page.get_by_role("link", name=link).first.click()
        page.wait_for_selector("#viewer[aria-busy=false]")


def test_kills_while_it_receives_converts_and_sends_lose_nothing(coarse, tmp_path, tool):
    tool(dcmtk("storescu"), "--version")
    patient = TreatedPatient(tmp_path / "export", pixel_mm=4.0)
    patient.treat(1, Anatomy(patient))
    kills, _, repeats = survive_kills(tmp_path, files_in(patient.folder), 1, 0, "--bundle", coarse, kills=(3, 3, 3))
    assert kills == 10 and repeats <= 3  # At most the one object whose answer a kill has cut off.


def test_a_worker_that_is_killed_or_hangs_is_started_again(tmp_path, monkeypatch):
    options = {"every_weekday": False, "bundle": "ct_guided", "mask": None, "deform_targets": False, "overrides": {}}
    own = Worker({"out": tmp_path, "site": None, "goals": None, "series": (), "overwrite": False} | options, print)
    try:
        own.start()
        with pytest.raises(cbct2ct.Cbct2ctError, match="Unexpected AttributeError"):
            own.ask("no request", print)
        os.kill(hung := own._process.pid, signal.SIGSTOP)
        with monkeypatch.context() as soon, pytest.raises(WorkerEndedError):
            soon.setattr(worker, "MOST_SILENCE_S", 0.2)
            own.ask("no request", print)
        own.start()
        assert not is_alive(hung) and is_alive(own._process.pid)
    finally:
        own.stop()
    with pytest.raises(WorkerEndedError, match="was stopped"):
        own.start()


def test_what_cannot_work_is_said_at_the_start(tmp_path, cli):
    (tmp_path / "used").mkdir()
    (tmp_path / "used" / "index.html").write_text("Someone's own")
    (tmp_path / "site.yaml").write_text("node: {address: 0.0.0.0}")
    out = "--out", tmp_path / "out", "--port", 0
    for options, message in [
        ((*out, "--site", tmp_path / "site.yaml"), "must list the node's callers"),
        ((*out, "--watch", tmp_path / "absent"), "is not there"),
        ((*out, "--watch", tmp_path), "lie inside each other"),
        ((*out, "--bundle", "absent"), "is not a bundle"),
        ((*out, "--rtplan", "plan.dcm"), "for one patient's export"),
        ((*out[:3], 70_000), "no port 70000"),
        (("--out", tmp_path / "site.yaml"), "is a file"),
        (("--out", tmp_path / "used"), "was not written by a node"),
        ((*out, "--cases::ct", "a"), "changes those"),
    ]:
        result = cli("serve", *options)
        assert result.status == 2 and message in result.err, result.err
    with cbct2ct.serve(out=tmp_path / "out", port=0):
        assert "Another node is running" in cli("serve", *out).err
    assert (tmp_path / "used" / "index.html").read_text() == "Someone's own"
