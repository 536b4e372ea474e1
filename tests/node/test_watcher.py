"""The watched folder."""

import shutil
import threading
import time

import numpy as np
import pytest
import SimpleITK as sitk
from pydicom import uid

from cbct2ct.checks import limits
from cbct2ct.io.node_settings import NodeSettings
from cbct2ct.node.arrivals import marks_in
from cbct2ct.node.watcher import Watcher
from dicom_files import ct_slices, dicom_object, marker_image, save, zip_folder
from running_node import contents, files_in, until


@pytest.fixture
def share(parts, tmp_path, clock):
    (folder := tmp_path / "share").mkdir()

    def restart():
        parts.watcher = Watcher(folder, NodeSettings(), parts.out, parts.inbox, parts.notices)

    def poll(after_s=1):
        for seconds in (0, after_s):
            clock.skip(seconds)
            parts.watcher.poll(threading.Event())

    parts.restart, parts.poll = restart, poll
    restart()
    return folder


def test_it_takes_each_file_once_and_changes_none(parts, share, tmp_path, monkeypatch):
    files = save(ct_slices(), share / "Doe Jane" / "day") + save(ct_slices(kind="ct"), tmp_path / "ct", bare=True)
    zip_folder(tmp_path / "ct", share / "ct.zip")
    (share / "Thumbs.db").write_bytes(np.random.default_rng(0).bytes(900))
    save([dicom_object(uid.MediaStorageDirectoryStorage, "")], share)
    before = {path: path.read_bytes() for path in files_in(share)}
    parts.watcher.poll(threading.Event())
    assert not parts.kept() and parts.watcher.unfinished == 13
    parts.poll()
    assert sorted(path.read_bytes() for path in parts.kept()) == sorted(path.read_bytes() for path in files)
    assert {path: path.read_bytes() for path in files_in(share)} == before
    assert not (parts.watcher.unfinished or parts.said())
    monkeypatch.setattr(parts.inbox, "keep", lambda *_, **__: pytest.fail("It was read again"))
    parts.restart()
    parts.poll()


@pytest.mark.parametrize("way", ["empty", "in the header", "in the pixels", "sized first", "sized and begun"])
def test_a_half_written_file_is_waited_for_and_holds_its_patient(parts, share, clock, way):
    files = save(ct_slices(marker_image(size=(90, 90, 6))), share)
    whole = files[-1].read_bytes()
    written = whole[: {"empty": 0, "in the header": 400, "sized first": 0}.get(way, 3000)]
    files[-1].write_bytes(written.ljust(len(whole) * way.startswith("sized"), b"\0"))
    parts.poll()
    parts.poll(20)
    assert len(parts.kept()) == 5 and parts.watcher.unfinished == 1 and not parts.said()
    assert time.time() - parts.inbox.traffic_of(*parts.inbox.patients()).heard < 1
    files[-1].write_bytes(whole)
    parts.poll()
    assert contents(parts.kept()) == contents(files) and not [*marks_in(parts.kept()[0].parents[1])]


def test_a_growing_log_holds_up_nobody_and_a_huge_file_is_not_read(parts, share, clock, monkeypatch):
    monkeypatch.setattr(limits, "MAX_RECEIVED_BYTES", 5000)
    save(ct_slices() + ct_slices(marker_image(size=(90, 90, 6)), name="large")[:1], share)
    for line in range(3):
        (share / "export.log").write_text("exported\n" * (line + 1))
        clock.skip(10)
        parts.watcher.poll(threading.Event())
    assert len(parts.kept()) == 6 and "past the limit" in parts.said() and not parts.watcher.unfinished
    assert time.time() - parts.inbox.traffic_of(*parts.inbox.patients()).heard >= 10


def test_a_blank_slice_is_taken_after_the_quiet_time_and_gives_way_if_it_was_unwritten(parts, share):
    image = marker_image(size=(90, 90, 6))
    files = save(ct_slices(sitk.Cast(image * 0 - 1024, image.GetPixelID())), share)
    parts.poll()
    assert not parts.kept()
    parts.poll(31)
    assert len(parts.kept()) == 6
    save(ct_slices(image), share)
    parts.poll()
    assert contents(parts.kept()) == contents(files) and len(parts.kept()) == 6


def test_what_stays_broken_is_refused_in_the_end(parts, share, tmp_path):
    files = save(ct_slices(), share)
    files[0].write_bytes(files[0].read_bytes()[:-50])
    (share / "Doe.zip").write_bytes(b"PK")
    parts.poll()
    parts.poll(301)
    assert "was refused. It is truncated" in parts.said() and "1 zip(s)" in parts.said() and "Doe" not in parts.said()
    assert [mark.is_lack for mark in marks_in(parts.kept()[0].parents[1])] == [True] and not parts.watcher.unfinished


def test_a_full_disk_and_a_lost_share_lose_nothing(parts, share, monkeypatch):
    files, usage = save(ct_slices(kind="unknown"), share / "cbct"), shutil.disk_usage(share)
    with monkeypatch.context() as full:
        full.setattr(shutil, "disk_usage", lambda _: usage._replace(free=0))
        parts.poll()
    assert "The disk is full" in parts.said() and not parts.kept()
    away, stopped = share.rename(share.with_name("away")), threading.Event()
    threading.Thread(target=parts.watcher.run, args=(stopped,), daemon=True).start()
    until(lambda: "The watched folder cannot be read" in parts.said(), 5)
    stopped.set()
    away.rename(share)
    parts.poll(10)
    assert contents(parts.kept()) == contents(files) and parts.kept()[0].parent.name.startswith("cbct-")
