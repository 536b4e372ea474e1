"""A destination's queue."""

import threading
import time
from contextlib import contextmanager
from dataclasses import replace

import pytest
from pydicom import uid

import rt_files as rt
from cbct2ct.errors import Cbct2ctError
from cbct2ct.io.node_settings import Destination, NodeSettings
from cbct2ct.node import outbox as outbox_module
from cbct2ct.node.outbox import Outbox, stray_queues
from cbct2ct.store.node import NodeCase
from dicom_files import dicom_object, uid_of, write_series
from running_node import LOOPBACK, free_port, planning_system, until

ALL = ["CT"] * 6 + ["RTSTRUCT", "REG", "RTDOSE"]


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(outbox_module, "_LEAST_PAUSE_S", 0.05)
    monkeypatch.setattr(outbox_module, "_MOST_PAUSE_S", 0.4)


def result(out, case="day"):
    write_series(out / case / "dicom", name=case)
    classes = {
        "rtstruct": uid.RTStructureSetStorage,
        "reg": uid.SpatialRegistrationStorage,
        "rtdose": uid.RTDoseStorage,
    }
    for name, sop_class in classes.items():
        rt.saved(dicom_object(sop_class, name.upper(), name=f"{case} {name}"), out / case / f"{name}.dcm")
    return NodeCase(case=case, date=None, state="done", result_id="1", finished_at=time.time())


def outbox_to(out, port, tls=None, **more):
    destination = Destination("TPS", "TPS", LOOPBACK, port, tls=bool(tls))
    return Outbox(replace(destination, **more), NodeSettings(tls=tls), out, lambda header: None)


@contextmanager
def sending(outbox):
    (thread := threading.Thread(target=outbox.run)).start()
    try:
        yield outbox
    finally:
        outbox.stop()
        outbox.cut()
        thread.join(5)
        assert not thread.is_alive()


def kinds(stored):
    return [one.Modality for one in stored]


def test_it_backs_off_while_the_destination_is_down_and_then_sends_once(tmp_path, monkeypatch):
    port, case, tries, associate = free_port(), result(tmp_path), [], Outbox._associate
    monkeypatch.setattr(Outbox, "_associate", lambda self: (tries.append(self._wake), associate(self))[1])
    with sending(outbox_to(tmp_path, port)) as outbox:
        pauses, wait = [], outbox._wake.wait
        monkeypatch.setattr(outbox._wake, "wait", lambda seconds: (pauses.append(seconds), wait(seconds)))
        outbox.offer(case)
        until(lambda: len(tries) > 5, 20)
        assert [*filter(None, pauses)][:5] == [0.05, 0.1, 0.2, 0.4, 0.4] and "no answer" in outbox.unsent("day")
    assert stray_queues(tmp_path, [outbox]) == 0 and stray_queues(tmp_path, []) == 1
    with planning_system(port) as stored:
        for _restart in range(2):
            with sending(outbox_to(tmp_path, port)) as outbox:
                outbox.offer(case)
                until(lambda: outbox.has("day"), 10)
        assert kinds(stored) == ALL and not [*outbox.folder.rglob("*.dcm")] and not outbox.has_outdated("day")


def test_a_refusal_holds_up_no_other_case_and_only_the_rest_is_sent_later(tmp_path):
    port, full = free_port(), True
    first, second = result(tmp_path, "first"), result(tmp_path, "second")
    series = uid_of("ID-4711", "first", "series")

    def answer(dataset):
        return 0xA700 if full and dataset.SeriesInstanceUID == series and len(stored) >= 3 else 0xB000

    with planning_system(port, answer) as stored, sending(outbox_to(tmp_path, port)) as outbox:
        outbox.offer(first)
        until(lambda: outbox.unsent("first"), 10)
        outbox.offer(second)
        until(lambda: outbox.has("second"), 10)
        assert "refused the CT Image with the status A700" in outbox.unsent("first") and len(stored) == 12
        full = False
        until(lambda: outbox.has("first"), 10)
    assert len(stored) == len({one.SOPInstanceUID for one in stored}) == 18


def test_a_class_that_it_does_not_take_is_named_until_it_is_left_out(tmp_path):
    with planning_system(port := free_port(), refuses=[uid.SpatialRegistrationStorage]) as stored:
        with sending(outbox_to(tmp_path, port)) as outbox:
            outbox.offer(result(tmp_path))
            until(lambda: "takes no Spatial Registration" in outbox.unsent("day"), 10)
        with sending(outbox_to(tmp_path, port, leave_out=("reg", "dose"))) as outbox:
            outbox.offer(result(tmp_path, "next"))
            until(lambda: outbox.has("day") and outbox.has("next"), 10)
    assert kinds(stored) == [one for one in ALL if one != "REG"] + ALL[:7]


def test_a_result_that_no_longer_holds_is_withdrawn_or_said_to_be_outdated(tmp_path):
    outbox, case = outbox_to(tmp_path, port := free_port()), result(tmp_path)
    outbox.offer(case)
    outbox.offer(replace(case, result_id=""))
    assert outbox.unsent("day") is None and not [*outbox.folder.rglob("*.dcm")] and not outbox.has_outdated("day")
    with planning_system(port) as stored, sending(outbox):
        outbox.offer(case)
        until(lambda: outbox.has("day"), 10)
        outbox.offer(replace(case, result_id=""))
    assert kinds(stored) == ALL and outbox_to(tmp_path, port).has_outdated("day") and not outbox.has("day")


def test_a_new_destination_gets_no_old_result_and_no_half_one(tmp_path):
    outbox, case = outbox_to(tmp_path, free_port()), result(tmp_path)
    outbox.offer(replace(case, finished_at=time.time() - 4 * 86_400))
    with pytest.raises(Cbct2ctError, match="has gone from its folder"):
        outbox.offer(replace(case, case="deleted"))
    assert not [*outbox.folder.rglob("*.dcm")]


@pytest.mark.parametrize(("who", "cause"), [("friend", None), ("stranger", "TLS failed")])
def test_with_tls_it_sends_only_to_a_trusted_destination(tmp_path, certificates, who, cause):
    with (
        planning_system(port := free_port(), tls=certificates[who].context(listens=True)) as stored,
        sending(outbox_to(tmp_path, port, certificates["node"])) as outbox,
    ):
        outbox.offer(result(tmp_path))
        until(lambda: cause in outbox.unsent("day") if cause else outbox.has("day"), 10)
    assert kinds(stored) == ([] if cause else ALL)


def test_a_destination_that_turns_us_away_or_hangs(tmp_path):
    with planning_system(port := free_port(), callers=["OTHER"]), sending(outbox_to(tmp_path, port)) as outbox:
        outbox.offer(result(tmp_path))
        until(lambda: "Calling AE title not recognised" in outbox.unsent("day"), 10)
    reached, release = threading.Event(), threading.Event()
    with planning_system(port, lambda _: (reached.set(), release.wait(20), 0xA700)[2]):
        with sending(outbox_to(tmp_path, port)) as outbox:
            assert reached.wait(10)
        release.set()
    assert len([*outbox.folder.rglob("*.dcm")]) == 9
