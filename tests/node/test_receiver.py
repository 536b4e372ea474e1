"""What the provider accepts, keeps and refuses."""

import copy
import errno
import ipaddress
import os
import re
import shutil
import socket
import struct
import time
from contextlib import ExitStack, contextmanager

import imagecodecs
import numpy as np
import pydicom
import pytest
from pydicom import uid
from pydicom.encaps import encapsulate
from pynetdicom import AE, _config, build_context
from pynetdicom.dsutils import encode, encode_file_meta

import rt_files as rt
from cbct2ct.checks import limits
from cbct2ct.errors import InputError
from cbct2ct.io.contents import read_contents
from cbct2ct.io.dicom.objects import VARIAN_PLAN_CLASS
from cbct2ct.io.dicom.pixels import READABLE_SYNTAXES
from cbct2ct.io.images import Scan, read_image
from cbct2ct.io.node_settings import Caller, NodeSettings
from cbct2ct.node import inbox as inbox_module
from cbct2ct.node import receiver
from cbct2ct.node.arrivals import marks_in
from cbct2ct.node.objects import header_of
from cbct2ct.node.receiver import Receiver
from dicom_files import assert_same_image, ct_slices, dicom_object, enhanced, marker_image, save, uid_of
from running_node import LOOPBACK, contents, dcmtk, encoded, send_shuffled, until
from structure_files import ellipse, structure_set

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # Of the invalid values that are sent.


def listening(parts, **settings):
    return Receiver(NodeSettings(port=0, **settings), parts.inbox, parts.notices).listening()


@pytest.fixture
def port(parts):
    with listening(parts) as port:
        yield port


@contextmanager
def association(port, contexts=None, *, title="LINAC", called="CBCT2CT", tls=None):
    contexts = contexts or [build_context(uid.CTImageStorage, uid.ExplicitVRLittleEndian)]
    made = AE(title).associate(
        LOOPBACK, port, contexts, called, tls_args=tls and (tls.context(listens=False), LOOPBACK)
    )
    try:
        yield made
    finally:
        made.release()


def store(port, *datasets, **options):
    kinds = {(one.SOPClassUID, one.file_meta.TransferSyntaxUID) for one in datasets}
    with association(port, [build_context(*kind) for kind in kinds], **options) as made:
        return [made.send_c_store(one).get("Status") for one in datasets]


@pytest.fixture
def store_bytes(port, tmp_path, monkeypatch):
    """Send `content` as it is, in a request that names the dataset."""
    monkeypatch.setattr(_config, "STORE_SEND_CHUNKED_DATASET", True)

    def send(dataset, content):
        meta = pydicom.dcmread(save([dataset], tmp_path / "raw")[0]).file_meta
        (tmp_path / "raw" / "sent").write_bytes(bytes(128) + b"DICM" + encode_file_meta(meta) + content)
        with association(port, [build_context(dataset.SOPClassUID, meta.TransferSyntaxUID)]) as made:
            return made.send_c_store(tmp_path / "raw" / "sent").get("Status")

    return send


def in_syntax(dataset, syntax):
    one, stored = copy.deepcopy(dataset), dataset.pixel_array
    packed = {
        uid.JPEGLosslessSV1: lambda: imagecodecs.jpeg8_encode(stored.view(np.uint16), lossless=True, bitspersample=16),
        uid.JPEGLSLossless: lambda: imagecodecs.jpegls_encode(stored.view(np.uint16)),
        uid.JPEG2000Lossless: lambda: imagecodecs.jpeg2k_encode(stored, codecformat="j2k", reversible=True),
    }
    if syntax == uid.RLELossless:
        one.compress(syntax, generate_instance_uid=False)
    elif syntax in packed:
        one.PixelData = encapsulate([packed[syntax]()])
        one["PixelData"].VR, one["PixelData"].is_undefined_length = "OB", True
    elif syntax == uid.ExplicitVRBigEndian:
        one.PixelData = stored.astype(">i2").tobytes()
    one.file_meta.TransferSyntaxUID = syntax
    return one


def findings(parts):
    return [mark.check.message for patient in parts.inbox.folder.iterdir() for mark in marks_in(patient)]


SYNTAXES = [*uid.UncompressedTransferSyntaxes, uid.RLELossless, uid.JPEGLosslessSV1, uid.JPEGLSLossless]
SYNTAXES += [uid.JPEG2000Lossless]


@pytest.mark.parametrize("syntax", SYNTAXES, ids=lambda syntax: syntax.keyword)
def test_each_transfer_syntax_gives_the_same_image_and_is_the_same_object(parts, port, syntax):
    assert store(port, *[in_syntax(one, syntax) for one in ct_slices()]) == [0] * 6
    (series,) = read_contents(parts.inbox.folder).series
    assert_same_image(read_image(Scan.of_series(series)), marker_image())
    before = {path: path.stat().st_mtime_ns for path in parts.kept()}
    arrived = parts.inbox.traffic_of(*parts.inbox.patients()).arrived
    again = ct_slices(InstanceCreationTime="120000")
    assert store(port, *again, *[in_syntax(one, syntax) for one in again]) == [0] * 12
    assert {path: path.stat().st_mtime_ns for path in parts.kept()} == before and not findings(parts)
    assert parts.inbox.traffic_of(*parts.inbox.patients()).arrived == arrived


def test_it_takes_what_the_readers_take_and_prefers_no_loss(parts, port):
    lossy_first = build_context(uid.EnhancedCTImageStorage, [uid.JPEGExtended12Bit, uid.ExplicitVRLittleEndian])
    never = [build_context(uid.CTImageStorage, uid.MPEG2MPML), build_context("1.2.840.10008.5.1.4.1.2.2.1")]
    with association(
        port, [lossy_first, *(build_context(uid.CTImageStorage, one) for one in READABLE_SYNTAXES), *never]
    ) as made:
        assert [one.transfer_syntax[0] for one in made.accepted_contexts] == [
            uid.ExplicitVRLittleEndian,
            *READABLE_SYNTAXES,
        ]
    halcyon = rt.plan([rt.beam(0)])
    halcyon.SOPClassUID = VARIAN_PLAN_CLASS
    assert store(port, halcyon, enhanced(ct_slices()), dicom_object(uid.MRImageStorage, "MR")) == [0, 0, 0]
    assert sorted(one.kind for one in read_contents(parts.inbox.folder).series) == ["CBCT", "MR", "plan"]


def test_an_object_is_on_the_disk_before_it_is_acknowledged(parts, port, monkeypatch):
    store(port, ct_slices()[0])
    synced, fsync = [], os.fsync
    monkeypatch.setattr(
        os, "fsync", lambda file: (fsync(file), synced.append((os.fstat(file).st_ino, len(parts.kept()))))
    )
    before = parts.kept()
    store(port, ct_slices()[1])
    (new,) = {*parts.kept()} - {*before}
    assert synced == [(new.stat().st_ino, 1), (new.parent.stat().st_ino, 2)]


def test_dcmtk_echoes_and_four_senders_store_at_once(parts, port, tool, tmp_path):
    assert tool(dcmtk("echoscu"), "-aec", "CBCT2CT", LOOPBACK, port).returncode == 0
    scans = [ct_slices(name=name, patient=patient) for patient in ("A1", "B2", "C3") for name in ("one", "two")]
    files = save([one for scan in scans for one in scan], tmp_path / "in")
    assert len(send_shuffled(port, files * 2, 4)) == 72
    assert contents(parts.kept()) == contents(files) and len(parts.kept()) == 36 and not findings(parts)
    assert [len(read_contents(folder).series) for folder in parts.inbox.folder.iterdir()] == [2, 2, 2]


def test_other_content_under_one_uid_is_kept_and_found(parts, port):
    plan = rt.plan([rt.beam(0)])
    store(port, original := copy.deepcopy(plan))
    (first,) = parts.kept()
    before, plan.ApprovalStatus = first.read_bytes(), "APPROVED"
    assert store(port, plan, plan) == [0, 0] and len(parts.kept()) == 2 and not findings(parts)
    plan.FractionGroupSequence[0].ReferencedBeamSequence[0].BeamMeterset = 123
    assert store(port, plan, plan) == [0, 0] and len(parts.kept()) == 3 and first.read_bytes() == before
    assert [one[:35] for one in findings(parts)] == ["1 object(s) came with other content"]
    assert store(port, original) == [0] and max(parts.kept(), key=os.path.getmtime) == first and len(parts.kept()) == 3
    for path in (path for path in parts.kept() if "-other-" not in path.name):
        path.unlink()
    assert store(port, plan) == [0] and len(parts.kept()) == 1 and not findings(parts)


def test_a_slice_that_differs_only_in_its_blank_end_is_other_content(parts, port):
    dataset = ct_slices(marker_image(size=(90, 90, 6)))[0]
    whole = dataset.PixelData
    for dataset.PixelData in (whole[:-5000] + bytes(5000), whole):
        store(port, dataset)
    assert len(parts.kept()) == 2 and findings(parts)


def test_an_anonymisers_one_uid_for_all_slices_loses_none(parts, port):
    slices = ct_slices(SOPInstanceUID="259cc3de5564af72eaa11ed4c2be64aa")
    assert store(port, *slices, *slices) == [0] * 12 and len(parts.kept()) == 6 and "5 object(s)" in findings(parts)[0]
    assert_same_image(read_image(Scan.of_series(*read_contents(parts.inbox.folder).series)), marker_image())


def test_one_series_is_never_two_patients(parts, port):
    store(port, *ct_slices())
    (first,) = parts.inbox.folder.iterdir()
    assert store(port, *ct_slices(PatientID="ID-0815")) == [0] * 6 and len(parts.kept()) == 6
    assert sorted(one[:26] for one in findings(parts)) == ["6 image(s) are not used, s", "Images of one series came "]
    shutil.rmtree(first)  # As the finding says.
    store(port, *ct_slices(PatientID="ID-0815"))
    assert {pydicom.dcmread(path).PatientID for path in parts.kept()} == {"ID-0815"} and len(parts.kept()) == 6
    assert not findings(parts)


def test_our_own_series_is_no_scan_even_without_its_labels(parts, port):
    parts.inbox.mark_own(header_of(encoded(ct_slices(kind="ct")[0])))
    assert store(port, *ct_slices(kind="ct")) == [0] * 6 and len([*parts.inbox.folder.rglob("*.dcm")]) == 6
    store(port, *ct_slices(kind="ct", name="new UIDs", ImageComments="Synthetic CT. Made by research software, not"))
    assert [one.kind for one in read_contents(parts.inbox.folder).series] == ["synthetic CT"]
    known, described = (rt.dose(rt.dose_image(lambda *_: 1, size=(4, 4, 3)), name=name) for name in "ab")
    described.SeriesDescription = "ESTIMATE, all fractions as on this day"
    parts.inbox.mark_own(header_of(encoded(known)))
    assert store(port, known, described) == [0, 0]
    assert [one.is_ours for one in read_contents(parts.inbox.folder).series] == [True, True]


@pytest.mark.parametrize("keyword", ["SOPInstanceUID", "SeriesInstanceUID", "StudyInstanceUID", "PatientID"])
def test_no_value_becomes_a_path(parts, port, tmp_path, keyword):
    status = 0 if keyword == "PatientID" else 0x0117
    assert store(port, ct_slices(**{keyword: "../../../x"})[0], ct_slices(name="next")[0]) == [status, 0]
    assert [*tmp_path.iterdir()] == [parts.out] and len(parts.kept()) == 2 - bool(status)
    made = [path.name for path in parts.inbox.folder.rglob("*")]
    assert all(re.fullmatch(r"(p-|s-|\.refused-)?[0-9a-f]{16,24}(\.dcm)?", name) for name in made)


def test_a_folders_name_does_not_give_away_the_id(parts, tmp_path):
    header = header_of(encoded(ct_slices()[0]))
    names = [inbox_module.Inbox(out).patient_of(header) for out in (parts.out, parts.out, tmp_path / "other")]
    assert names[0] == names[1] != names[2]


@pytest.mark.parametrize("share", [0.02, 0.3, 0.6, 0.97])
@pytest.mark.parametrize("kind", ["slice", "compressed", "structures", "plan", "dose"])
def test_a_truncated_object_is_refused(parts, store_bytes, kind, share):
    dataset = {
        "slice": lambda: ct_slices()[0],
        "compressed": lambda: in_syntax(ct_slices()[0], uid.JPEGLSLossless),
        "structures": lambda: structure_set([("PTV", "PTV", [ellipse(z, 5) for z in range(5)])]),
        "plan": lambda: rt.plan([rt.beam(0)]),
        "dose": lambda: rt.dose(rt.dose_image(lambda *_: 1, size=(8, 8, 4))),
    }[kind]()
    content = encode(dataset, dataset.file_meta.TransferSyntaxUID.is_implicit_VR, True)
    assert store_bytes(dataset, content[: int(share * len(content))]) == 0xC000 and not parts.kept()
    assert store_bytes(dataset, content) == 0 and len(parts.kept()) == 1 and not findings(parts)


def test_junk_and_another_object_than_announced_are_refused(parts, store_bytes):
    first, second = ct_slices()[:2]
    assert store_bytes(first, np.random.default_rng(0).bytes(5000)) == 0xC000
    assert store_bytes(first, encode(second, False, True)) == 0xA900
    assert store_bytes(in_syntax(first, uid.DeflatedExplicitVRLittleEndian), b"\xff" * 100) == 0xC000
    assert not parts.kept() and "An object from LINAC at 127.0.0.1 was refused" in parts.said()


@pytest.mark.parametrize("how", ["at the reserve", "while writing"])
def test_a_full_disk_gives_out_of_resources_and_the_scan_is_known_to_be_short(parts, port, monkeypatch, how):
    def fail(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    slices, usage = ct_slices(), shutil.disk_usage(parts.out)
    store(port, *slices[:5])
    with monkeypatch.context() as full:
        if how == "while writing":
            full.setattr(os, "fsync", fail)
        else:
            full.setattr(shutil, "disk_usage", lambda _: usage._replace(total=10**12, free=10**9))
        assert store(port, slices[5], slices[0]) == [0xA700, 0]
    assert len(parts.kept()) == 5 and not [*parts.out.rglob(".partial-*")] and "1 object(s) were" in findings(parts)[0]
    assert store(port, slices[5]) == [0] and len(parts.kept()) == 6 and not findings(parts)


def test_only_the_listed_callers_get_in(parts, tool):
    here, elsewhere = (ipaddress.ip_network(one) for one in (LOOPBACK, "192.0.2.0/24"))
    with listening(parts, callers=(Caller("LINAC", here, linac=True), Caller("FAR", elsewhere))) as port:
        for title, called, reason in (
            ("OTHER", "CBCT2CT", "Calling"),
            ("FAR", "CBCT2CT", "Calling"),
            ("LINAC", "X", "Called"),
        ):
            echo = tool(dcmtk("echoscu"), "-aet", title, "-aec", called, LOOPBACK, port)
            assert echo.returncode and f"{reason} AE Title Not Recognized" in echo.stderr + echo.stdout
        assert store(port, *ct_slices(kind="unknown")) == [0] * 6
    assert "OTHER at 127.0.0.1 was turned away" in parts.said() and parts.kept()[0].parent.name.startswith("cbct-")


def test_the_limits_hold_and_the_node_goes_on(parts, monkeypatch):
    monkeypatch.setattr(limits, "MAX_RECEIVED_BYTES", 20_000)
    monkeypatch.setattr(limits, "MAX_ASSOCIATIONS", 2)
    large = ct_slices(marker_image(size=(120, 120, 6)))[0]
    with listening(parts) as port:
        with association(port) as first, association(port) as second, association(port) as third:
            assert (first.is_established, second.is_established, third.is_rejected) == (True, True, True)
        until(lambda: "Local limit exceeded" in parts.said(), 5)
        time.sleep(0.2)
        assert store(port, large) == [None] and "cut off at the limit" in parts.said()
        large.PixelData = bytes(len(large.PixelData))
        assert store(port, in_syntax(large, uid.DeflatedExplicitVRLittleEndian)) == [0xA700]
        assert store(port, *ct_slices(marker_image(size=(80, 80, 6)))) == [0] * 6


def test_silent_or_many_connections_hold_up_neither_others_nor_the_end(parts, monkeypatch):
    monkeypatch.setattr(receiver, "_MOST_CONNECTIONS", 3)
    with ExitStack() as sockets:

        def connect(port):
            return sockets.enter_context(socket.create_connection((LOOPBACK, port), timeout=10))

        with listening(parts) as port:
            (stalled := connect(port)).sendall(struct.pack(">BBL", 1, 0, 1000))
            assert store(port, ct_slices()[0]) == [0]
            for _ in range(2):
                time.sleep(0.2)
                connect(port)
            time.sleep(0.2)
            assert connect(port).recv(1) == b""
        assert stalled.recv(1) == b""


def test_probes_of_the_port_take_no_association(parts, port):
    for _ in range(2 * limits.MAX_ASSOCIATIONS):
        socket.create_connection((LOOPBACK, port)).close()
    time.sleep(0.5)
    assert store(port, ct_slices()[0]) == [0]


def test_tls_lets_in_only_those_with_a_trusted_certificate(parts, certificates, tool, tmp_path):
    with listening(parts, tls=certificates["node"]) as port, socket.create_connection((LOOPBACK, port)):
        for tls in (None, certificates["stranger"]):
            with association(port, tls=tls) as made:
                assert not made.is_established
        assert store(port, ct_slices()[0], tls=certificates["friend"]) == [0]
        friend, (path,) = certificates["friend"], save(ct_slices()[1:2], tmp_path / "in")
        options = "+tls", friend.key, friend.certificate, "+cf", certificates["node"].certificate
        assert tool(dcmtk("storescu"), *options, LOOPBACK, port, path).returncode == 0
    assert "failed the TLS handshake: CERTIFICATE_VERIFY_FAILED" in parts.said()
    assert {one for one, _ in contents(parts.kept())} == {uid_of("ID-4711", "cbct", number) for number in (0, 1)}


def test_a_port_in_use_is_named(parts, port):
    with pytest.raises(InputError, match=f"cannot listen on 127.0.0.1, port {port}"), ExitStack() as stack:
        stack.enter_context(Receiver(NodeSettings(port=port), parts.inbox, parts.notices).listening())
