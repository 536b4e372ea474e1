"""What the node's associations share, in both directions."""

import socket
import threading
import weakref
from contextlib import suppress

from pydicom.uid import UID
from pynetdicom import AE, evt

from cbct2ct import __version__
from cbct2ct.checks import limits

IMPLEMENTATION_UID = UID("2.25.334750114931341297894888688162788948590")
_PDU_BYTES, _CONNECT_S = 1 << 20, 10


def application_entity(ae_title: str) -> AE:
    """The node as a DICOM application."""
    entity = AE(ae_title)
    entity.implementation_class_uid = IMPLEMENTATION_UID
    entity.implementation_version_name = f"CBCT2CT_{__version__}"
    entity.maximum_pdu_size, entity.connection_timeout = _PDU_BYTES, _CONNECT_S
    entity.network_timeout = entity.dimse_timeout = limits.MAX_SILENCE_S
    return entity


def _acknowledge_at_once(event: evt.Event) -> None:
    """Most peers hold a message's end back until its start is acknowledged, which Linux would put off for 40 ms."""
    with suppress(OSError, AttributeError):  # It is closed, or this is not Linux.
        event.assoc.dul.socket.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, True)  # type: ignore[union-attr]


PROMPTLY = evt.EVT_DATA_SENT, _acknowledge_at_once


class Links:
    """The open connections. pynetdicom waits on a silent one for ever, even at the end of the process."""

    def __init__(self) -> None:
        self._open, self._lock, self._is_cut = weakref.WeakSet[socket.socket](), threading.Lock(), False

    def add(self, connection: socket.socket) -> None:
        """Give a connection a time limit, and have it send each answer at once."""
        connection.settimeout(limits.MAX_SILENCE_S)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        with self._lock:
            self._open.add(connection)
        if self._is_cut:
            self.cut()

    def count(self) -> int:
        """How many are open."""
        with self._lock:
            return sum(one.fileno() >= 0 for one in self._open)

    def cut(self) -> None:
        """End them all, and any that is yet to open."""
        with self._lock:
            self._is_cut = True
            for connection in self._open:
                with suppress(OSError):
                    socket.socket.shutdown(connection, socket.SHUT_RDWR)  # That of TLS would go on in plain text.
