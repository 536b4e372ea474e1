"""The storage and verification provider."""

import ipaddress
import logging
import socket
import ssl
import sys
import threading
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from socketserver import BaseServer
from typing import Any

from pydicom import uid
from pydicom.dataset import Dataset
from pynetdicom import AllStoragePresentationContexts, build_context, evt
from pynetdicom.dsutils import encode_file_meta
from pynetdicom.presentation import PresentationContext
from pynetdicom.service_class import StorageServiceClass
from pynetdicom.sop_class import Verification, register_uid  # type: ignore[attr-defined]
from pynetdicom.transport import ThreadedAssociationServer

from cbct2ct.cases.layout import CBCT
from cbct2ct.checks import limits
from cbct2ct.errors import InputError
from cbct2ct.io.dicom.header import LOSSY_SYNTAXES
from cbct2ct.io.dicom.objects import VARIAN_PLAN_CLASS
from cbct2ct.io.dicom.pixels import READABLE_SYNTAXES
from cbct2ct.io.node_settings import Caller, NodeSettings
from cbct2ct.node.inbox import Inbox
from cbct2ct.node.links import PROMPTLY, Links, application_entity
from cbct2ct.node.notices import Notices
from cbct2ct.node.objects import MISMATCH, OUT_OF_RESOURCES, TOO_LARGE, RefusedError, header_of

# What our readers do not take is kept all the same, as a refusal can end a linac's whole export.
STORAGE_CLASSES = frozenset((VARIAN_PLAN_CLASS, *(one.abstract_syntax for one in AllStoragePresentationContexts)))
_CALLER_NOT_RECOGNISED, _LIMIT_EXCEEDED = (1, 1, 3), (2, 3, 2)  # PS3.8 9.3.4.
_MOST_REQUEST_BYTES, _MOST_CONNECTIONS = 1 << 20, 10 * limits.MAX_ASSOCIATIONS

logger = logging.getLogger(__name__)


class _Metered(socket.socket):
    """Ends a connection that sends too much without our answer. pynetdicom would keep it all in memory."""

    allowance = _MOST_REQUEST_BYTES
    notices: Notices

    def recv(self, *arguments: Any) -> bytes:  # type: ignore[override]
        content = super().recv(*arguments)
        self.allowance -= len(content)
        if self.allowance < 0:
            limit = f"{limits.MAX_RECEIVED_BYTES / 1e9:g} GB an object"
            self.notices.add(f"{self.getpeername()[0]} was cut off at the limit of {limit}, or does not speak DICOM.")
            raise ConnectionAbortedError
        return content

    def send(self, *arguments: Any) -> int:  # type: ignore[override]
        self.allowance = limits.MAX_RECEIVED_BYTES
        return super().send(*arguments)


class _MeteredTLS(_Metered, ssl.SSLSocket):  # type: ignore[misc]
    pass


class _Server(ThreadedAssociationServer):
    daemon_threads, request_queue_size = True, _MOST_CONNECTIONS
    tls: ssl.SSLContext | None
    links: Links
    notices: Notices

    def verify_request(self, *_: Any) -> bool:
        return self.links.count() < _MOST_CONNECTIONS

    def finish_request(self, request: Any, client_address: Any) -> None:
        """In the connection's own thread, so that a caller who stalls the TLS handshake holds up no other."""
        connection: Any = _Metered(fileno=request.detach())
        try:
            if self.tls:
                connection = self.tls.wrap_socket(connection, server_side=True, do_handshake_on_connect=False)
            self.links.add(connection)
            if self.tls:
                connection.do_handshake()
        except OSError as error:
            connection.close()
            self.notices.add(f"{client_address[0]} failed the TLS handshake: {getattr(error, 'reason', 'no answer')}.")
        else:
            connection.notices = self.notices
            super().finish_request(connection, client_address)


class Receiver:
    """Answers C-ECHO, and hands each C-STORE to the inbox."""

    def __init__(self, settings: NodeSettings, inbox: Inbox, notices: Notices) -> None:
        self.settings, self.inbox, self.notices = settings, inbox, notices

    @contextmanager
    def listening(self) -> Iterator[int]:
        """Listen until the block ends, and give the port."""
        register_uid(VARIAN_PLAN_CLASS, "VarianPlanStorage", StorageServiceClass)
        settings, entity = self.settings, application_entity(self.settings.ae_title)
        # pynetdicom's own count would include each probe of the port, for half a minute.
        entity.maximum_associations, entity.require_called_aet = sys.maxsize, bool(settings.callers)
        entity.add_supported_context(Verification)
        if tls := settings.tls and settings.tls.context(listens=True):
            tls.sslsocket_class = _MeteredTLS
        handlers: Any = [(evt.EVT_REQUESTED, self._negotiate), (evt.EVT_REJECTED, self._turned_away)]
        handlers += [(evt.EVT_C_STORE, self._store), PROMPTLY]
        try:
            server: Any = entity.make_server(
                (settings.address, settings.port), evt_handlers=handlers, server_class=_Server
            )
        except OSError as error:
            raise InputError(
                f"The node cannot listen on {settings.address}, port {settings.port}: {error.strerror}. "
                "Choose another with --port, or check the address."
            ) from error
        server.tls, server.links, server.notices = tls, Links(), self.notices
        threading.Thread(target=server.serve_forever, args=(0.1,), name="cbct2ct listener", daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            BaseServer.shutdown(server)  # pynetdicom's own is only for a server that it has started.
            server.server_close()
            server.links.cut()
            for association in entity.active_associations:
                if association.is_established:  # It may be storing an object.
                    association.join(limits.MAX_SILENCE_S)

    def _callers(self, requestor: Any) -> list[Caller]:
        address = ipaddress.ip_address(requestor.address)
        plain = str(getattr(address, "ipv4_mapped", None) or address)
        return [one for one in self.settings.callers if one.is_(requestor.primitive.calling_ae_title, plain)]

    def _negotiate(self, event: evt.Event) -> None:
        association = event.assoc
        try:
            is_allowed = not self.settings.callers or bool(self._callers(association.requestor))
        except Exception:  # pynetdicom would go on to accept the caller.
            is_allowed = False
        others = [
            one for one in association.ae.active_associations if one.requestor.primitive and one is not association
        ]
        is_busy = (
            sum(not (one.is_rejected or one.is_released or one.is_aborted) for one in others) >= limits.MAX_ASSOCIATIONS
        )
        if is_allowed and not is_busy:
            association.acceptor.supported_contexts = _contexts_for(association.requestor.requested_contexts)
            return
        association.acse.send_reject(*_LIMIT_EXCEEDED if is_allowed else _CALLER_NOT_RECOGNISED)
        self._turned_away(event)
        association.kill()

    def _turned_away(self, event: evt.Event) -> None:
        reason = event.assoc.acceptor.primitive.reason_str  # type: ignore[union-attr]
        self.notices.add(f"{_name_of(event.assoc.requestor)} was turned away: {reason}. See docs/node.md.")

    def _store(self, event: evt.Event) -> Dataset:
        request, answer = event.request, Dataset()
        answer.Status = 0
        try:
            if not (header := header_of(content := _file_of(event))):
                raise RefusedError("It is damaged.")
            stated = request.AffectedSOPClassUID, request.AffectedSOPInstanceUID  # type: ignore[union-attr]
            if header.cut_short:
                header = header._replace(uid=str(stated[1]))
            elif header.uid and (header.labels.SOPClassUID, header.uid) != stated:
                raise RefusedError("Its class or UID is not that of the request.", MISMATCH)
            is_linac = any(one.linac for one in self._callers(event.assoc.requestor))
            self.inbox.keep(content, header, role=CBCT if is_linac else None)
        except RefusedError as refusal:
            self.notices.add(f"An object from {_name_of(event.assoc.requestor)} was refused. {refusal}")
            answer.Status, answer.ErrorComment = refusal.status, str(refusal)[:64]
        return answer


def _name_of(requestor: Any) -> str:
    return f"{requestor.primitive.calling_ae_title} at {requestor.address}"


def _contexts_for(requested: list[PresentationContext]) -> list[PresentationContext]:
    """The caller's own order of transfer syntaxes, since it may be unable to convert; but never a lossy one first."""
    syntaxes: dict[Any, list[Any]] = defaultdict(list)
    for one in requested:
        if one.abstract_syntax in STORAGE_CLASSES or one.abstract_syntax == Verification:
            syntaxes[one.abstract_syntax] += [each for each in one.transfer_syntax if each in READABLE_SYNTAXES]
    may_lose = {*LOSSY_SYNTAXES, uid.JPEG2000, uid.JPEG2000MC, uid.HTJ2K}
    return [
        build_context(name, sorted(dict.fromkeys([*own, uid.ImplicitVRLittleEndian]), key=may_lose.__contains__))
        for name, own in syntaxes.items()
    ]


def _file_of(event: evt.Event) -> bytes:
    """The object as a file. One that is deflated is inflated here, where its size can be bounded."""
    if event.context.transfer_syntax != uid.DeflatedExplicitVRLittleEndian:
        return event.encoded_dataset()
    inflater, meta = zlib.decompressobj(-zlib.MAX_WBITS), event.file_meta
    try:
        content = inflater.decompress(event.encoded_dataset(include_meta=False), limits.MAX_RECEIVED_BYTES)
    except zlib.error as error:
        raise RefusedError("It is damaged.") from error
    if len(content) >= limits.MAX_RECEIVED_BYTES:
        raise RefusedError(TOO_LARGE, OUT_OF_RESOURCES)
    meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    return b"".join((bytes(128), b"DICM", encode_file_meta(meta), content))
