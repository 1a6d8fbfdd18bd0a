"""Reaches the sockets of gRPC's connections, for what ``grpc.aio`` does not offer.

It has no way to cancel a call from the server's side, and a status would wait its turn behind an
unread answer. Keepalive is no help either, since such a client still answers pings. Nor does it
tell how much of a message has arrived.
"""

import os
import socket
import struct
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from urllib.parse import unquote

_DESCRIPTORS = "/dev/fd"  # This lists our descriptors. Windows lacks it, and relies on keepalive.
_BYTES_RECEIVED = struct.Struct("128xQ")  # The field tcpi_bytes_received of Linux's tcp_info.


def descriptors_of(port: int, peers: Collection[str]) -> dict[str, int]:
    """The descriptor of each of ``peers`` that is still connected. They are in gRPC's spelling."""
    wanted = {_address(peer): peer for peer in peers}
    found = {}
    for descriptor in map(int, os.listdir(_DESCRIPTORS) if os.path.isdir(_DESCRIPTORS) else ()):
        with suppress(OSError), _borrowed(descriptor) as connection:
            if (address := _far_end(connection, port)) in wanted:
                found[wanted[address]] = descriptor
    return found


def hang_up(port: int, peers: Collection[str]) -> None:
    """Shut down the connections of ``peers``. gRPC then closes the sockets."""
    for peer, descriptor in descriptors_of(port, peers).items():
        # gRPC's threads may close its descriptor at any time, and the number may be used again.
        with (
            suppress(OSError),
            _duplicate(descriptor) as own,
            _connection_to(port, peer, own) as stalled,
        ):
            stalled.shutdown(socket.SHUT_RDWR)


def bytes_received(port: int, peer: str, descriptor: int) -> int:
    """The connection's total, or 0 if the kernel does not tell. It raises once that has closed."""
    size = _BYTES_RECEIVED.size
    with _connection_to(port, peer, descriptor) as connection:
        info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, size)
    return int(_BYTES_RECEIVED.unpack(info.ljust(size, b"\0"))[0])


@contextmanager
def _connection_to(port: int, peer: str, descriptor: int) -> Iterator[socket.socket]:
    with _borrowed(descriptor) as connection:
        if _far_end(connection, port) != _address(peer):
            raise ConnectionError("the connection has closed")
        yield connection


@contextmanager
def _borrowed(descriptor: int) -> Iterator[socket.socket]:
    # Without this flag, Python would apply any default timeout, and so change the owner's socket.
    kind = socket.SOCK_STREAM | getattr(socket, "SOCK_NONBLOCK", 0)
    connection = socket.socket(type=kind, fileno=descriptor)
    try:
        yield connection
    finally:
        connection.detach()


@contextmanager
def _duplicate(descriptor: int) -> Iterator[int]:
    own = os.dup(descriptor)
    try:
        yield own
    finally:
        os.close(own)


def _address(peer: str) -> str:
    return unquote(peer).partition(":")[2].replace("[", "").replace("]", "")


def _far_end(connection: socket.socket, port: int) -> str:
    """The client's address, or an empty string if this is no connection to that port of ours."""
    if connection.family in (socket.AF_INET, socket.AF_INET6):
        host, peer_port = connection.getpeername()[:2]
        if connection.getsockname()[1] == port:
            return f"{host.removeprefix('::ffff:')}:{peer_port}"
    return ""
