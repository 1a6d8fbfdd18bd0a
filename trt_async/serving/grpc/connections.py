"""Closes the connections of clients that will not read their answers.

``grpc.aio`` has no way to cancel a call from the server's side, and a status would wait its turn
behind the answer. Keepalive is no help either, since such a client still answers pings.
"""

import os
import socket
import stat
from collections.abc import Collection
from contextlib import suppress
from urllib.parse import unquote

_DESCRIPTORS = "/dev/fd"  # This lists our descriptors. Windows lacks it, and relies on keepalive.


def hang_up(port: int, peers: Collection[str]) -> None:
    """Shut down the connections of ``peers``, as gRPC spells them. gRPC then closes the sockets."""
    wanted = {unquote(peer).partition(":")[2].replace("[", "").replace("]", "") for peer in peers}
    for descriptor in map(int, os.listdir(_DESCRIPTORS) if os.path.isdir(_DESCRIPTORS) else ()):
        with suppress(OSError):  # It has been closed since, or is not connected.
            if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                with socket.socket(fileno=os.dup(descriptor)) as connection:
                    if _peer(connection, port) in wanted:
                        connection.shutdown(socket.SHUT_RDWR)


def _peer(connection: socket.socket, port: int) -> str | None:
    """Who is at the other end, if this is a connection to that port of ours."""
    if connection.family in (socket.AF_INET, socket.AF_INET6):
        host, peer_port = connection.getpeername()[:2]
        if connection.getsockname()[1] == port:
            return f"{host.removeprefix('::ffff:')}:{peer_port}"
    return None
