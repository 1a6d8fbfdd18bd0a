"""Serves an ASGI app on a listener, with uvicorn's connections, and drains it."""

import asyncio
import socket
from collections.abc import Awaitable
from email.utils import formatdate
from functools import partial

import anyio
import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.server import ServerState

from trt_async.errors import Closed
from trt_async.serving.frontends.acceptor import Acceptor, accept_backlog
from trt_async.serving.frontends.connections import Connection
from trt_async.serving.frontends.counters import Counters
from trt_async.serving.frontends.listeners import BACKLOG
from trt_async.serving.frontends.settings import Settings
from trt_async.serving.http.refusals import refusal

_GLANCE = 0.05  # Seconds between checks of a drain's progress.
_LAST_WORDS = 1.0  # Seconds in which to send the refusals, once a drain has been cut short.


class HttpServer:
    """It owns the listener. ``shared`` is the counters and this front end's index in them, if
    connections are to be spread over several."""

    def __init__(
        self,
        app: ASGIApp,
        listener: socket.socket,
        settings: Settings,
        shared: tuple[Counters, int] | None = None,
    ) -> None:
        self._config = uvicorn.Config(
            partial(_answer, app),
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_level="error",
            access_log=False,
            proxy_headers=False,
        )
        self._listener = listener
        self._settings = settings
        self._shared = shared
        self._state = ServerState()
        self._connections: set[Connection] = set()
        self._opening: set[asyncio.Task[None]] = set()
        self._acceptor: Acceptor | asyncio.Server

    async def start(self) -> None:
        self._listener.setblocking(False)
        if self._shared:
            self._acceptor = Acceptor(self._listener, self._adopt, *self._shared)
        else:  # The loop closes the socket that it is given, and ours has to outlast that.
            self._acceptor = await asyncio.get_running_loop().create_server(
                self._new_connection, sock=self._listener.dup(), backlog=BACKLOG
            )

    async def sweep(self) -> None:
        """Update the Date header and enforce the connections' deadlines, until cancelled."""
        timeouts = self._settings.read_timeout, self._settings.write_timeout
        while True:
            self._state.default_headers = [(b"date", formatdate(usegmt=True).encode())]
            for connection in self._open():
                connection.check_deadlines(*timeouts)
            await anyio.sleep(min(1, min(timeouts) / 4))

    async def drain(self) -> None:
        """Answer all that has arrived. If this is cancelled, what is left gets 503."""
        self._acceptor.close()
        accept_backlog(self._listener, self._adopt)
        self._listener.close()
        try:
            await self._until_closed()
        finally:
            for task in self._state.tasks:
                task.cancel()
            with anyio.move_on_after(_LAST_WORDS, shield=True):
                await self._until_closed()
            for connection in self._open():
                connection.transport.abort()

    async def _until_closed(self) -> None:
        while self._connections or self._state.tasks:
            for connection in self._connections:
                connection.finish()
            await anyio.sleep(_GLANCE)  # First, so that a request that has arrived is read.
            for connection in self._open():
                connection.close_if_idle()

    def _open(self) -> list[Connection]:
        return [connection for connection in self._connections if connection.transport]

    def _new_connection(self) -> Connection:
        connection = Connection(
            self._forget, config=self._config, server_state=self._state, app_state={}
        )
        self._connections.add(connection)
        self._publish_count()
        return connection

    def _forget(self, connection: Connection) -> None:
        self._connections.discard(connection)
        self._publish_count()
        if isinstance(self._acceptor, Acceptor):
            self._acceptor.wake()

    def _publish_count(self) -> None:
        if self._shared:
            counters, index = self._shared
            counters.connections[index] = len(self._connections)

    def _adopt(self, accepted: socket.socket) -> None:
        task = asyncio.create_task(self._connect(self._new_connection(), accepted))
        self._opening.add(task)
        task.add_done_callback(self._opening.discard)

    async def _connect(self, connection: Connection, accepted: socket.socket) -> None:
        try:
            accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await connection.loop.connect_accepted_socket(lambda: connection, accepted)
        except OSError:  # The client has left already.
            accepted.close()
            self._forget(connection)


async def _answer(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    """Only the end of a drain cancels a request. uvicorn would give it a traceback and a 500."""
    begun = False

    def sending(message: Message) -> Awaitable[None]:
        nonlocal begun
        begun = True
        return send(message)

    try:
        await app(scope, receive, sending)
    except asyncio.CancelledError:
        if not begun:
            await refusal(Closed("the server is shutting down"))(scope, receive, send)
