"""Serves HTTP on a listener, and drains it."""

import asyncio
import socket
import ssl
import sys
from typing import Any

import anyio

from trt_async.errors import InvalidInput
from trt_async.serving import clock
from trt_async.serving.frontends.acceptor import Acceptor, accept_backlog
from trt_async.serving.frontends.connections import Connection
from trt_async.serving.frontends.counters import Counters
from trt_async.serving.frontends.listeners import BACKLOG
from trt_async.serving.frontends.repeats import Repeats
from trt_async.serving.frontends.settings import Settings
from trt_async.serving.http.routes import Service

_GLANCE = 0.05  # Seconds between checks of a drain's progress.
_LAST_WORDS = 1.0  # Seconds in which to send the refusals, once a drain has been cut short.
_HANDSHAKE = 10.0  # The most seconds for a TLS handshake. A lower read timeout applies to it too.

# The budget does not count a connection's headers and TLS buffers, so it bounds their number.
_BUDGET_FOR_EACH, _BUDGET_FOR_EACH_WITH_TLS = 64 << 10, 256 << 10
_ALWAYS_ALLOWED = 1024


class HttpServer:
    """It owns the listener. ``shared`` is the counters and this front end's index in them, if
    connections are to be spread over several."""

    def __init__(
        self,
        service: Service,
        listener: socket.socket,
        settings: Settings,
        shared: tuple[Counters, int] | None = None,
        repeats: Repeats | None = None,
    ) -> None:
        self._service = service
        self._repeats = repeats
        self._listener = listener
        self._settings = settings
        self._tls = _tls_options(settings)
        self._counters, self._index = shared or (Counters(), 0)
        self._connections: set[Connection] = set()
        self._opening: set[asyncio.Task[None]] = set()
        self._acceptor: Acceptor | asyncio.Server

    async def start(self) -> None:
        self._listener.setblocking(False)
        if sys.platform != "win32":
            each = _BUDGET_FOR_EACH_WITH_TLS if self._tls else _BUDGET_FOR_EACH
            most = max(self._settings.budget // each, _ALWAYS_ALLOWED)
            shared = (self._counters, self._index)
            self._acceptor = Acceptor(self._listener, self._adopt, *shared, most)
        else:  # Its loop cannot watch a socket, and closes the one that it is given.
            self._acceptor = await asyncio.get_running_loop().create_server(
                self._new_connection, sock=self._listener.dup(), backlog=BACKLOG, **self._tls
            )

    async def run(self) -> None:
        """Enforce the deadlines of connections and of their requests, until cancelled."""
        timeouts = self._settings.read_timeout, self._settings.write_timeout
        async with self._service.running():
            while True:
                await clock.sleep(min(1, min(timeouts) / 4))
                for connection in list(self._connections):
                    connection.check_deadlines(*timeouts)

    async def drain(self) -> None:
        """Answer all that has arrived. If this is cancelled, what is left gets 503."""
        self._acceptor.close()
        accept_backlog(self._listener, self._adopt)
        self._listener.close()
        try:
            await self._until_closed()
        finally:
            for connection in self._connections:
                connection.give_up()
            with anyio.move_on_after(_LAST_WORDS, shield=True):
                await self._until_closed()
            for connection in list(self._connections):
                connection.abort()
            for task in self._opening:
                task.cancel()

    async def _until_closed(self) -> None:
        while self._connections:
            for connection in self._connections:
                connection.is_last = True
            await anyio.sleep(_GLANCE)  # First, so that a request that has arrived is read.
            for connection in list(self._connections):
                connection.close_if_idle()

    def _new_connection(self) -> Connection:
        connection = Connection(self._service, self._forget, self._repeats)
        self._connections.add(connection)
        self._publish_count()
        return connection

    def _forget(self, connection: Connection) -> None:
        self._connections.discard(connection)
        self._publish_count()
        if isinstance(self._acceptor, Acceptor):
            self._acceptor.wake()

    def _publish_count(self) -> None:
        self._counters.connections[self._index] = len(self._connections)

    def _adopt(self, accepted: socket.socket) -> None:
        task = asyncio.create_task(self._connect(self._new_connection(), accepted))
        self._opening.add(task)
        task.add_done_callback(self._opening.discard)

    async def _connect(self, connection: Connection, accepted: socket.socket) -> None:
        try:
            accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            loop = asyncio.get_running_loop()
            await loop.connect_accepted_socket(lambda: connection, accepted, **self._tls)
        except OSError:  # The client has left already, or its handshake has failed.
            accepted.close()
            self._forget(connection)


def _tls_options(settings: Settings) -> dict[str, Any]:
    """The arguments that make the loop speak TLS, if there is a certificate."""
    certificate, key = settings.access.certificate, settings.access.private_key
    if certificate is None:
        return {}
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_alpn_protocols(["http/1.1"])
    try:
        context.load_cert_chain(certificate, key, password="")  # Or OpenSSL would prompt for one.
    except OSError as error:
        raise InvalidInput(
            f"cannot serve TLS with the certificate {certificate} and the key {key}: {error}"
        ) from error
    return {
        "ssl": context,
        "ssl_handshake_timeout": min(_HANDSHAKE, settings.read_timeout),
        "ssl_shutdown_timeout": settings.write_timeout,
    }
