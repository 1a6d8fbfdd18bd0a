"""uvicorn's HTTP connection, with bounds on the parts of a request that an app never sees."""

import asyncio
from collections.abc import Callable
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from trt_async.serving.http.exchanges import ABORT

_LONGEST_HEAD = 64 << 10
_LONGEST_PIPELINE = 1024
_FIRST_BYTE = 1.0  # In a drain, a new connection has this many seconds to begin its request.


class _Corked:
    """A transport for one answer. It delays the headers, so they share a packet with the body."""

    __slots__ = ("_head", "_transport")

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._head: bytes | None = None

    def write(self, data: bytes) -> None:
        if self._head is None:
            self._head = data
        else:
            self._transport.write(self._head + data)
            self._head = b""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)


class Connection(HttpToolsProtocol):
    """Its deadlines are checked by a sweep, because a timer would cost every request."""

    def __init__(self, on_lost: Callable[["Connection"], None], **options: Any) -> None:
        super().__init__(**options)
        self._on_lost = on_lost
        self._head_bytes: int | None = None  # None unless a head or trailers are being read.
        self._last = False
        self._opened = self.loop.time()
        self._stuck: tuple[str, int] | None = None  # What it waits for, and in which request.
        self._stuck_since = 0.0
        self._requests = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._extensions: Any = {ABORT: transport.abort}

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._on_lost(self)

    def data_received(self, data: bytes) -> None:
        if self._head_bytes is not None:
            self._head_bytes += len(data)
        super().data_received(data)
        if (self._head_bytes or 0) > _LONGEST_HEAD and not self.transport.is_closing():
            self.send_400_response(f"The request's headers are over {_LONGEST_HEAD} bytes.")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self.scope["extensions"] = self._extensions
        self._head_bytes = 0

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        self._requests += 1
        super().on_headers_complete()
        if self.scope["method"] == "POST" and not self.expect_100_continue:
            self.cycle.transport = _Corked(self.transport)  # type: ignore[assignment]
        if self._last:
            self.cycle.keep_alive = False
        if len(self.pipeline) > _LONGEST_PIPELINE:
            self.transport.abort()

    def on_chunk_header(self) -> None:
        self._head_bytes = 0  # If no data follows, trailers do, and uvicorn would keep them all.

    def on_body(self, body: bytes) -> None:
        self._head_bytes = None
        super().on_body(body)

    def on_chunk_complete(self) -> None:
        self._head_bytes = None

    def check_deadlines(self, read_timeout: float, write_timeout: float) -> None:
        if self.transport.get_write_buffer_size():
            stuck, timeout = ("writing", self._requests), write_timeout
        elif self.cycle is None or self.cycle.response_complete:
            stuck, timeout = ("reading", self._requests), read_timeout
        else:  # The app is handling the request.
            self._stuck = None
            return
        if stuck != self._stuck:
            self._stuck, self._stuck_since = stuck, self.loop.time()
        elif self.loop.time() >= self._stuck_since + timeout:
            self.transport.abort()

    def finish(self) -> None:
        """Let the present request be its last or, if there is none, the next."""
        self._last = True
        if self.cycle is not None:
            self.cycle.keep_alive = False

    def close_if_idle(self) -> None:
        if self._head_bytes is not None:
            return
        if self.cycle.response_complete if self.cycle else self._is_silent():
            self.transport.close()

    def _is_silent(self) -> bool:
        return self.loop.time() > self._opened + _FIRST_BYTE
