"""One request on a connection of the server: reads its body, and frames and writes its answer.

A large read is paid for from the budget first.
"""

import asyncio
from types import TracebackType
from typing import Protocol

from starlette.exceptions import HTTPException

from trt_async.errors import InvalidInput
from trt_async.serving.http.exchanges import (
    CLIENT_LEFT,
    SLICE,
    SMALL,
    WRITING,
    Exchange,
    Headers,
    Parts,
    slices,
)
from trt_async.serving.http.parser import Parser, Request
from trt_async.serving.http.routes import Service

# The bytes that are read at a time: of a body with no room taken for it, and at most.
UNPAID_READ, LONGEST_READ = 16 << 10, 1 << 20
_TRUST = 128  # Room is taken for this many bytes of a body, for each that the client has sent.

# Each TLS connection's buffers keep their largest size, and the budget does not count them.
TLS_BUFFER = 32 << 10

CLOSE = ((b"connection", b"close"),)
_KEEP_ALIVE = ((b"connection", b"keep-alive"),)
_CHUNKED = ((b"transfer-encoding", b"chunked"),)


class Wire(Protocol):
    """What an exchange needs of its ``Connection``, which describes these."""

    service: Service
    parser: Parser
    task: asyncio.Task[None]
    is_tls: bool
    is_last: bool
    is_full: bool
    has_ended: bool

    def read(self, size: int) -> asyncio.Future[None]: ...

    def wait(self) -> asyncio.Future[None]: ...

    def has_hung_up(self) -> bool: ...

    def head(self, status: int, headers: Headers, size: int | None) -> bytes: ...


class WireExchange(Exchange):
    """Cancelling it cancels the connection's task, which carries on once it has left the block."""

    def __init__(self, connection: Wire, transport: asyncio.Transport, request: Request) -> None:
        super().__init__(request.method, request.path, request.fields, connection.service.budget)
        self.was_dropped = False
        self.was_sent = False  # It is a repeat, whose answer the transport has already.
        self._connection = connection
        self._transport = transport
        self._request = request
        self._received = 0

    @property
    def has_begun(self) -> bool:
        """Whether any of the answer has been sent."""
        return self.is_streaming or self.phase is WRITING

    def __enter__(self) -> None:
        pass

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        if self.dropped is None:
            return False
        return not self._connection.task.uncancel() and kind is asyncio.CancelledError

    def cancel(self) -> None:
        self.was_dropped, self._request.keep_alive = True, False
        self._connection.task.cancel()

    async def receive(self) -> tuple[bytes, bool]:
        request, connection = self._request, self._connection
        chunks = request.chunks
        assert chunks is not None
        while not (chunks or request.complete):
            if connection.parser.error:
                raise not_http(connection.parser)
            if connection.has_ended or self._transport.is_closing():
                raise HTTPException(CLIENT_LEFT, "the client has left")
            if request.expects_continue:
                request.expects_continue = False
                self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            await connection.read(self._next_read())
        chunk = chunks.pop(0) if chunks else b""
        self._received += len(chunk)
        return chunk, bool(chunks) or not request.complete

    async def send(self, status: int, headers: Headers, parts: Parts, size: int) -> None:
        if status == CLIENT_LEFT or self._transport.is_closing():
            return
        if self.was_sent:
            await self._write((), 0)
            return
        head = self._head(status, headers, size)
        if self._request.method == "HEAD":
            await self._write([head], 0)
        else:
            await self._write((head, *parts), size)

    async def begin(self, status: int, headers: Headers) -> None:
        if status == CLIENT_LEFT:
            self.abort()
            return
        if self._request.is_modern:
            headers += _CHUNKED
        else:  # HTTP/1.0 has no chunks, so the answer ends with the connection.
            self._request.keep_alive = False
        await self._write([self._head(status, headers, None)], 0)

    async def send_more(self, parts: Parts, size: int) -> None:
        await self._write(self.framed(parts, size), size)

    def framed(self, parts: Parts, size: int) -> Parts:
        return (b"%x\r\n" % size, *parts, b"\r\n") if self._request.is_modern else parts

    def _head(self, status: int, headers: Headers, size: int | None) -> bytes:
        request, connection = self._request, self._connection
        # A client that was never told to continue may send its body or not, and we cannot tell.
        doubtful = not request.complete and (request.expects_continue or connection.parser.error)
        if connection.is_last or doubtful or not request.keep_alive:
            request.keep_alive = False
            headers = headers if CLOSE[0] in headers else headers + CLOSE
        else:
            headers += self.persistence()
        return connection.head(status, headers, size)

    def persistence(self) -> Headers:
        return _KEEP_ALIVE if b"connection" in self.headers else ()  # HTTP/1.0 has to be told.

    async def _write(self, parts: Parts, size: int) -> None:
        connection, transport = self._connection, self._transport
        if transport.is_closing():
            return
        if size <= SMALL:
            transport.write(b"".join(parts))
        else:
            for pieces in slices(parts, TLS_BUFFER if connection.is_tls else SLICE):
                while connection.is_full:
                    await connection.wait()
                if transport.is_closing():
                    return
                transport.writelines(pieces)
                self.moved += sum(map(len, pieces))
        while connection.is_full:
            await connection.wait()

    def watch(self) -> None:
        """The connection always does."""

    def abort(self) -> None:
        self._transport.abort()

    async def client_waits(self) -> bool:
        """A half-close counts as leaving here, since the reset may still be on its way."""
        return await super().client_waits() and not self._connection.has_hung_up()

    def _next_read(self) -> int:
        """Take room for as much of the body as can be read at once, if there is room to spare."""
        wanted = min(self._request.missing, _TRUST * self._received, LONGEST_READ)
        if wanted > UNPAID_READ and (more := self._received + wanted - self.held) > 0:
            self.try_to_take(more)
        paid = self.held - self._received
        return max(paid, min(self._request.missing or UNPAID_READ, UNPAID_READ))


def not_http(parser: Parser) -> InvalidInput:
    return InvalidInput(f"not a valid HTTP request: {parser.error}")
