"""Binds the ports before anything else, so that a port in use is reported at once."""

import contextlib
import socket
from collections.abc import Iterator

from trt_async.errors import Unavailable

BACKLOG = 4096


def claim(host: str, port: int) -> socket.socket:
    """A socket that is bound, but refuses connections until ``listen``."""
    # asyncio turns Nagle's algorithm off only on a socket that says it is TCP.
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with _claiming(host, port), contextlib.ExitStack() as undo:
        claimed = undo.enter_context(socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP))
        if exclusive := getattr(socket, "SO_EXCLUSIVEADDRUSE", None):  # On Windows.
            claimed.setsockopt(socket.SOL_SOCKET, exclusive, 1)
        try:
            # Without SO_REUSEADDR, this also keeps out a server that starts just after us.
            claimed.bind((host, port))
        except OSError:  # The connections of an earlier server may still be in TIME_WAIT.
            _allow_reuse(claimed)
            claimed.bind((host, port))
        undo.pop_all()
    return claimed


def listen(claimed: socket.socket) -> None:
    with _claiming(*claimed.getsockname()[:2]):  # Two servers may bind a port, until one listens.
        _allow_reuse(claimed)
        claimed.listen(BACKLOG)
    claimed.setblocking(False)


def release(claimed: socket.socket) -> None:
    """Free the port for gRPC, which binds its own sockets.

    gRPC would silently share the port with another gRPC server that has started since it was
    claimed, so this checks again that the port is free.
    """
    address = claimed.getsockname()[:2]
    claimed.close()
    claim(*address).close()


def _allow_reuse(claimed: socket.socket) -> None:
    # On Windows, SO_REUSEADDR would let a second server take a port that is in use.
    if not hasattr(socket, "SO_EXCLUSIVEADDRUSE"):
        claimed.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)


@contextlib.contextmanager
def _claiming(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Unavailable(f"cannot listen on {host} port {port}: {error.strerror}") from error
