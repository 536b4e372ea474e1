"""A node as a process, and the outside programs that talk to it. All is on the loopback address."""

import io
import json
import os
import random
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import pydicom
from pydicom import uid
from pynetdicom import AE, AllStoragePresentationContexts, evt

LOOPBACK = "127.0.0.1"


def free_port():
    with socket.create_server((LOOPBACK, 0)) as probe:
        return probe.getsockname()[1]


def until(holds, seconds=120, pause=0.02):
    deadline = time.monotonic() + seconds
    while not (found := holds()):
        assert time.monotonic() < deadline, "It did not happen in time"
        time.sleep(pause)
    return found


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0


def dcmtk(name):
    """pynetdicom installs programs of the same names."""
    return str(Path(shutil.which("dcmdump") or "dcmdump").with_name(name))


def storescu(port, files, *options):
    command = [dcmtk("storescu"), "-v", "-R", "-aec", "CBCT2CT", *options, LOOPBACK, str(port), *map(str, files)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")


def acknowledged(sender):
    """The files for which `storescu` got the status Success."""
    parts = sender.communicate(timeout=600)[0].split("Sending file: ")[1:]
    return [Path(part.partition("\n")[0]) for part in parts if "Store Response (Success)" in part]


def send_shuffled(port, files, associations, seed=0):
    files = random.Random(seed).sample(files, len(files))
    senders = [storescu(port, files[number::associations]) for number in range(associations)]
    return [path for sender in senders for path in acknowledged(sender)]


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def encoded(dataset):
    pydicom.dcmwrite(content := io.BytesIO(), dataset, enforce_file_format=True)
    return content.getvalue()


def contents(files):
    """Each object's UID and pixels, as bytes."""
    return {(one.SOPInstanceUID, hash(one.get("PixelData"))) for one in map(pydicom.dcmread, files)}


class NodeProcess:
    def __init__(self, folder, *options, **settings):
        self.out, self.log, self.port = folder / "node", folder / "node.log", free_port()
        self.options, self.process = options, None
        folder.mkdir(parents=True, exist_ok=True)
        if settings:
            (folder / "site.yaml").write_text(json.dumps({"node": settings}))
            self.options += ("--site", folder / "site.yaml")

    def start(self):
        command = [sys.executable, "-m", "cbct2ct", "serve", "--out", self.out, "--port", self.port, *self.options]
        with self.log.open("a") as log:
            self.process = subprocess.Popen([*map(str, command)], stdout=log, stderr=log)
        until(lambda: self.process.poll() is not None or listens(self.port))
        assert self.process.poll() is None, self.log.read_text()
        return self

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        return self.process.wait(30)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process:
            self.stop(signal.SIGKILL)

    def workers(self):
        tasks = Path(f"/proc/{self.process.pid}/task").glob("*/children")
        return [int(pid) for task in tasks for pid in task.read_text().split()]

    def cases(self, state=None):
        records = [json.loads(path.read_text()) for path in self.out.glob(".node/patients/*/patient.json")]
        return [case for record in records for case in record["cases"] if state in (None, case["state"])]

    def received(self):
        return sorted(self.out.glob("received/p-*/*/*.dcm"))

    def results(self):
        return sorted([*self.out.glob("cbct-*/dicom/*.dcm"), *self.out.glob("cbct-*/*.dcm")])

    def queued(self):
        return sorted(self.out.glob(".node/outbox/*/*/*.dcm"))

    def worklist(self):
        return (self.out / "index.html").read_text("utf-8")


def is_alive(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


@contextmanager
def planning_system(port, answer=lambda dataset: 0, *, refuses=(), tls=None, callers=()):
    """A storage provider. It yields the list of what it has acknowledged."""
    stored, entity = [], AE("TPS")
    entity.require_calling_aet = list(callers)
    for one in AllStoragePresentationContexts:
        if (".481." in one.abstract_syntax or one.abstract_syntax in WRITTEN) and one.abstract_syntax not in refuses:
            entity.add_supported_context(one.abstract_syntax)

    def store(event):
        status = answer(event.dataset)
        stored.extend([event.dataset] * (status in (0, 0xB000)))
        return status

    server = entity.start_server(
        (LOOPBACK, port), block=False, ssl_context=tls, evt_handlers=[(evt.EVT_C_STORE, store)]
    )
    try:
        yield stored
    finally:
        server.shutdown()


WRITTEN = uid.CTImageStorage, uid.SpatialRegistrationStorage


class Orthanc:
    def __init__(self, folder):
        self.folder, self.port, self.http_port = folder, free_port(), free_port()
        folder.mkdir(parents=True)

    @contextmanager
    def running(self, node_port):
        settings = {"StorageDirectory": "db", "DicomAet": "ORTHANC", "DicomPort": self.port, "HttpPort": self.http_port}
        settings |= {"RemoteAccessAllowed": False, "AuthenticationEnabled": False, "DicomAlwaysAllowStore": False}
        settings |= {"DicomModalities": {"node": ["CBCT2CT", LOOPBACK, node_port]}, "DicomCheckModalityHost": True}
        (self.folder / "orthanc.json").write_text(json.dumps(settings))
        with (self.folder / "log").open("a") as log:
            command = [shutil.which("Orthanc", path=os.environ["PATH"] + ":/usr/sbin"), "--verbose", "orthanc.json"]
            process = subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log)
        try:
            until(lambda: listens(self.http_port))
            yield self
        finally:
            process.terminate()
            process.wait(30)

    def ask(self, path, content=None):
        content = content if isinstance(content, bytes | None) else json.dumps(content).encode()
        request = urllib.request.Request(f"http://{LOOPBACK}:{self.http_port}/{path}", content)
        request.add_header("Content-Type", "application/dicom")
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=300) as answer:
            return json.load(answer)

    def uids(self):
        return {one["MainDicomTags"]["SOPInstanceUID"] for one in self.ask("instances?expand")}

    def stores(self):
        """How many objects it was given, and how many of them it had already."""
        log = (self.folder / "log").read_text(errors="replace")
        return log.count("New instance stored") + log.count("Already stored"), log.count("Already stored")


def is_converting_anew(node, since):
    records = node.out.glob(".node/patients/*/patient.json")
    return any(path.stat().st_mtime > since for path in records) and node.cases("converting")


def survive_kills(folder, files, days, seed, *options, kills=(7, 6, 6)):
    """SIGKILL a node while it receives, converts and sends. Give how many objects went out, and how many again."""
    chance, port, slow = random.Random(seed), free_port(), threading.Event()
    to = [{"ae_title": "TPS", "address": LOOPBACK, "port": port}]
    left, safe = chance.sample(files, len(files)), []

    def kill():
        workers = node.workers()
        node.stop(signal.SIGKILL)
        until(lambda: not any(map(is_alive, workers)), 10)

    with NodeProcess(folder, *options, quiet_seconds=1, destinations=to) as node:
        for number in range(kills[0]):
            wanted = len(node.received()) + chance.randint(1, len(left) // (kills[0] - number + 1))
            sender = storescu(node.start().port, left)
            until(lambda: len(node.received()) >= wanted, pause=0.001)  # noqa: B023
            time.sleep(chance.uniform(0, 0.01))
            kill()
            safe += acknowledged(sender)
            left = [path for path in left if path not in safe]
            assert left and contents(safe) <= contents(node.received())
        assert acknowledged(storescu(node.start().port, left)) == left
        for number in range(kills[1]):
            until(partial(is_converting_anew, node, time.time()))
            is_writing = number >= kills[1] - 2  # Few random moments would hit that.
            if is_writing:
                until(lambda: any(node.out.glob(".partial-cbct-*/*.gz")) or not node.cases("converting"), pause=0.005)
            time.sleep(chance.uniform(0, 0.1 if is_writing else 2))
            kill()
            node.start()
        until(lambda: len(node.cases("done")) == days, 900)
        kill()
        with planning_system(port, lambda _: slow.wait(0.02) and 0) as stored:
            for number in range(kills[2]):
                wanted = len(stored) + chance.randint(1, max(1, len(node.queued()) // (kills[2] - number + 1) - 2))
                node.start()
                until(lambda: len(stored) >= wanted, pause=0.001)  # noqa: B023
                time.sleep(chance.uniform(0, 0.03))
                kill()
                assert node.queued()
            node.start()
            until(lambda: not node.queued() and "was sent to TPS" in node.worklist())
            assert node.stop() == 0
        assert contents(node.received()) == contents(files) and len(node.received()) == len(files)
        sent = [one.SOPInstanceUID for one in stored]
        assert {*sent} == {one for one, _ in contents(node.results())} and not [*node.out.rglob(".partial-*")]
        (course,) = node.out.glob("course-*/course.json")
        assert [one["plan_verdict"] != "none" for one in json.loads(course.read_text())["fractions"]] == [True] * days
        assert "Traceback" not in node.log.read_text()
    return node.log.read_text().count(" listens on ") - 1, len(sent), len(sent) - len({*sent})


def assert_same_results(ours, theirs):
    """Every figure, verdict and voxel. The files' own hashes and the UIDs that are made anew differ."""
    import SimpleITK as sitk

    folders = [sorted(path.name for path in out.glob("c*-*")) for out in (ours, theirs)]
    assert folders[0] == folders[1] != []
    by_file = ["sha256", "file_states", "fingerprint", "files", "seal", "settings_id", "deliveries", "record_uids"]
    for path in [*theirs.glob("c*-*/*.json"), *theirs.glob(".refused/*/*.json")]:
        texts = [one.read_text() for one in (path, ours / path.relative_to(theirs))]
        records = [json.loads(re.sub(r'[^ "]*/[^ "]*: Series', "Series", one)) for one in texts]  # Without its folder.
        expected, found = ({key: one for key, one in record.items() if key not in by_file} for record in records)
        assert found == expected, [(key, found.get(key), one) for key, one in expected.items() if found.get(key) != one]
    for path in theirs.glob("c*-*/*.nii*"):
        assert len({sitk.Hash(sitk.ReadImage(one)) for one in (path, ours / path.relative_to(theirs))}) == 1, path
    for path in theirs.glob("c*-*/rtdose*.dcm"):
        assert pydicom.dcmread(path).PixelData == pydicom.dcmread(ours / path.relative_to(theirs)).PixelData
    return len(folders[0])
