"""The protocol as a bare ASGI app, in front of any ``Models``."""

import contextlib
from collections.abc import AsyncIterator
from types import TracebackType

import anyio
from anyio.abc import TaskGroup
from starlette.exceptions import HTTPException
from starlette.routing import Router
from starlette.types import Receive, Scope, Send

from trt_async.errors import Closed, InvalidInput
from trt_async.serving.budget import Budget
from trt_async.serving.http.exchanges import CLIENT_LEFT, SMALL, Exchange, Headers, Parts, slices
from trt_async.serving.http.refusals import refusal_response
from trt_async.serving.http.routes import READ_TIMEOUT, WRITE_TIMEOUT, Service
from trt_async.serving.interface import Models


class ProtocolApp:
    """The arguments are those of ``Service``."""

    def __init__(
        self,
        models: Models,
        budget: Budget,
        *,
        max_body: int | None = None,
        read_timeout: float = READ_TIMEOUT,
        write_timeout: float = WRITE_TIMEOUT,
    ) -> None:
        self._service = Service(
            models,
            budget,
            max_body=max_body,
            read_timeout=read_timeout,
            write_timeout=write_timeout,
        )
        self._tasks: TaskGroup | None = None
        self._not_http = Router(lifespan=self.lifespan)

    @contextlib.asynccontextmanager
    async def lifespan(self, parent: object = None) -> AsyncIterator[None]:
        """Requests are served inside this. A server that speaks ASGI's lifespan enters it."""
        if self._tasks is not None:
            raise InvalidInput("the app has been started already")
        async with self._service.running() as self._tasks:
            try:
                yield
            finally:
                self._tasks = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._not_http(scope, receive, send)
        elif self._tasks is None:
            await refusal_response(Closed("the server is not running"))(scope, receive, send)
        else:
            exchange = AsgiExchange(scope, receive, send, self._service.budget, self._tasks)
            await self._service.answer(exchange)


class AsgiExchange(Exchange):
    """ASGI tells of a disconnect only to a task that waits in ``receive``. That task costs more
    than all else here, so it is started, in ``tasks``, only for a request that is watched."""

    def __init__(
        self, scope: Scope, receive: Receive, send: Send, budget: Budget, tasks: TaskGroup
    ) -> None:
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        super().__init__(scope["method"], path, scope["headers"], budget)
        self._receive = receive
        self._send = send
        self._tasks = tasks
        # anyio.CancelScope() asks which loop is running, which is a quarter of a scope's cost.
        self._new_scope = type(tasks.cancel_scope)
        self._listener: anyio.CancelScope | None = None

    def __enter__(self) -> None:
        """To cancel the task would be cheaper, but would break the scopes of middleware."""
        self._scope = self._new_scope().__enter__()

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        self._stop_listening()
        return self._scope.__exit__(kind, error, traceback)

    def cancel(self) -> None:
        self._scope.cancel()

    async def receive(self) -> tuple[bytes, bool]:
        message = await self._receive()
        if message["type"] == "http.disconnect":
            raise HTTPException(CLIENT_LEFT, "the client has left")
        return message.get("body", b""), message.get("more_body", False)

    async def send(self, status: int, headers: Headers, parts: Parts, size: int) -> None:
        self._stop_listening()
        send, fields = self._send, [*headers, (b"content-length", b"%d" % size)]
        await send({"type": "http.response.start", "status": status, "headers": fields})
        if size <= SMALL:
            await send({"type": "http.response.body", "body": b"".join(parts)})
            return
        # A server waits for a slow reader before a message, not after, so the last one is empty.
        await self.send_more(parts, size)
        await self.send_more((), 0)

    async def begin(self, status: int, headers: Headers) -> None:
        await self._send({"type": "http.response.start", "status": status, "headers": [*headers]})

    async def send_more(self, parts: Parts, size: int) -> None:
        for chunk in map(b"".join, slices(parts)):
            await self._send({"type": "http.response.body", "body": chunk, "more_body": True})
            self.moved += len(chunk)
        if not size:
            self._stop_listening()
            await self._send({"type": "http.response.body", "body": b""})

    def watch(self) -> None:
        if self._listener is None:
            self._listener = self._new_scope()
            self._tasks.start_soon(self._listen, self._listener)

    def abort(self) -> None:
        """ASGI has no way to. A server closes the connection when the answer is left short."""

    def _stop_listening(self) -> None:
        """The end of the answer also counts as a disconnect."""
        if self._listener is not None:
            self._listener.cancel()

    async def _listen(self, own: anyio.CancelScope) -> None:
        # One middleware's broken receive must not end the task group, and with it the app.
        with own, contextlib.suppress(Exception):
            if (await self._receive())["type"] == "http.disconnect" and not own.cancel_called:
                self.drop(CLIENT_LEFT, "the client has left")
