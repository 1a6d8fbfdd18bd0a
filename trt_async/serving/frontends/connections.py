"""One HTTP/1.1 connection of the server.

The loop's callbacks only feed the parser and wake the connection's one task, which answers the
requests in order. So a request costs no task, cancel scope or timer of its own. One that repeats an
earlier request does not even wake the task (``repeats.py``).

The connection reads only as much as that task's exchange has asked for, and the rest waits in the
kernel and then in the client. A little is always read beyond a whole request, because that is how a
disconnect shows.
"""

import asyncio
import contextlib
import select
import socket
from collections.abc import Callable
from email.utils import formatdate
from functools import lru_cache, partial
from http import HTTPStatus
from time import time

from trt_async.errors import Error
from trt_async.serving import clock
from trt_async.serving.frontends.exchange import (
    CLOSE,
    LONGEST_READ,
    TLS_BUFFER,
    UNPAID_READ,
    WireExchange,
    not_http,
)
from trt_async.serving.frontends.repeats import Repeat, Repeats
from trt_async.serving.http.exchanges import CLIENT_LEFT, WRITING, Headers, Parts
from trt_async.serving.http.inference import Precedent
from trt_async.serving.http.parser import Parser, Request
from trt_async.serving.http.refusals import refusal
from trt_async.serving.http.routes import Service

_HEAD_READ = 4 << 10  # The bytes of a head that are read at a time.

# All connections share it, because each read is parsed before the next is made.
_BUFFER = memoryview(bytearray(LONGEST_READ))

_VERSION = b"HTTP/1.1 "  # Every response begins with this.
_COMMENT = b":\n"  # A reader of events ignores it.

_FIRST_CHECK, _RAREST_CHECK = 0.002, 0.5  # Seconds between checks for a reset.
_GRACE = 1.0  # In a drain, the seconds that a client has to begin its first request, or to close.


class Connection(asyncio.BufferedProtocol):
    """Between requests its deadlines are checked by a sweep, and during one by the watchdog."""

    def __init__(
        self,
        service: Service,
        on_lost: Callable[["Connection"], None],
        repeats: Repeats | None = None,
    ) -> None:
        self.service = service
        self.is_tls = False
        self.is_last = False  # The present request is the last or, if there is none, the next.
        self.has_ended = False  # The client will send no more.
        self.is_full = False  # The transport has bytes that the socket has not taken.
        self.parser = Parser()
        self.task: asyncio.Task[None]
        self._on_lost = on_lost
        self._loop = asyncio.get_running_loop()
        self._transport: asyncio.Transport | None = None  # None until any TLS handshake is over.
        self._exchange: WireExchange | None = None
        self._repeats = repeats
        self._repeat: Repeat | None = None  # One that goes on while the task sleeps.
        self._handed: tuple[Request, Repeat] | None = None  # One that the task is to take over.
        self._learn: Callable[[Headers, Precedent], None] | None = None  # For the next request.
        self._is_asleep = True  # The task waits for a request, and nothing has happened since.
        self._waiter: asyncio.Future[None] | None = None
        self._credit = _HEAD_READ  # Reading is paused while this is not positive.
        self._version = _VERSION  # What is still to be sent of the next response's first word.
        self._is_new = True
        self._is_abandoned = False
        self._idle_since: float | None = clock.now()  # After a request, the sweep sets it again.

    # The loop calls these.

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._transport = transport
        transport.set_write_buffer_limits(1, 0)  # With 0, TLS would pause even when it is empty.
        if transport.get_extra_info("ssl_object"):
            self.is_tls = True
            transport.set_read_buffer_limits(TLS_BUFFER)  # type: ignore[attr-defined]
        if self._is_abandoned:
            transport.abort()
        self.task = self._loop.create_task(self._serve(transport))

    def get_buffer(self, size_hint: int) -> memoryview:
        return _BUFFER[: self._credit if self._credit > _HEAD_READ else _HEAD_READ]

    def buffer_updated(self, size: int) -> None:
        parser, repeats = self.parser, self._repeats
        if repeats and self._is_asleep and not (self._repeat or self.is_last or self.is_full):
            self._repeat = repeats.begin(data := _BUFFER[:size].tobytes(), self)
            if self._repeat:
                return
            parser.feed(data)
            if len(parser.requests) == 1 and parser.is_between_requests:
                self._learn = repeats.learner(data)
            self.wake()
        else:
            self.wake()  # First, since any repeat came before these bytes.
            parser.feed(_BUFFER[:size])
        self._credit -= size
        if self._credit <= 0:
            if len(parser.requests) == 1 and parser.is_between_requests and not parser.error:
                self._credit = _HEAD_READ
            elif self._transport:
                self._transport.pause_reading()

    def eof_received(self) -> bool:
        """A client that has closed only its own half still wants its answers.

        It looks just like one that has left, until it is sent something, to which only that one
        replies with a reset. So it is sent the first word of its next response now or, between
        two events, a comment.
        """
        assert self._transport is not None
        self.has_ended = True
        self.wake()
        if self.is_tls:  # The loop cannot half-close TLS.
            return False
        requests, exchange = self.parser.requests, self._exchange
        if requests and requests[0].complete and requests[0].chunks is not None:
            if exchange is None or not exchange.has_begun:
                self._transport.write(self._version)
                self._version = b""
            elif exchange.phase is not WRITING:
                self._transport.writelines(exchange.framed([_COMMENT], len(_COMMENT)))
            self._check_for_reset(self._transport, _FIRST_CHECK)
        return True

    def pause_writing(self) -> None:
        self.is_full = True

    def resume_writing(self) -> None:
        self.is_full = False
        self.wake()

    def connection_lost(self, error: Exception | None) -> None:
        self.has_ended, self.is_full = True, False
        self.wake()
        self.parser.close()
        if self._exchange is None or self._exchange.model:  # Only inference. A load goes on.
            self._drop(CLIENT_LEFT, "the client has left")
        if self._transport is None or self.task.done():
            self._end()
        else:
            self.task.add_done_callback(lambda _: self._end())

    def _end(self) -> None:
        self._transport = None  # TLS refers back to us, so its buffers would await a collection.
        self._on_lost(self)

    # The server calls these.

    def check_deadlines(self, read_timeout: float, write_timeout: float) -> None:
        if not (self._exchange or self._repeat or self._handed):
            closing = self._transport is not None and self._transport.is_closing()
            if self._idle_for() >= (write_timeout if closing else read_timeout):
                self.abort()

    def close_if_idle(self) -> None:
        transport, parser = self._transport, self.parser
        if transport is None or transport.is_closing():
            # TLS waits for the client's part of a handshake or a close, which may never come.
            if self._idle_for() > _GRACE and not (transport and transport.get_write_buffer_size()):
                self.abort()
        elif self._repeat or parser.requests or not parser.is_between_requests:
            return
        elif not self._is_new or self._idle_for() > _GRACE:
            transport.close()

    def give_up(self) -> None:
        self.wake()
        self._drop(503, "the server is shutting down")

    def abort(self) -> None:
        if self._transport is not None:
            self._transport.abort()
        else:  # The loop does not tell a protocol that its handshake has failed.
            self._is_abandoned = True
            self._on_lost(self)

    # A repeat calls these.

    def answer_at_once(self, headers: Headers, parts: Parts, size: int) -> bool:
        transport = self._transport
        if not self._is_asleep or self.is_last or transport is None or transport.is_closing():
            return False
        transport.write(b"".join([self.head(200, headers, size), *parts]))
        return True

    def end_repeat(self) -> None:
        self._repeat, self._idle_since, self._is_new = None, None, False

    def wake(self) -> None:
        self._is_asleep = False
        if repeat := self._repeat:
            self.parser.feed(repeat.data)
            self._repeat, self._handed = None, (request := self.parser.requests[0], repeat)
            if repeat.sent is not None:
                request.chunks = None
        if (waiter := self._waiter) is not None:
            self._waiter = None
            if not waiter.cancelled():
                waiter.set_result(None)

    # The task calls these.

    def read(self, size: int) -> asyncio.Future[None]:
        """Allow ``size`` bytes to be read, and wait until something happens."""
        paused, self._credit = self._credit <= 0, size
        if paused and self._transport and not self._transport.is_closing():
            self._transport.resume_reading()
        return self.wait()

    def wait(self) -> asyncio.Future[None]:
        waiter = self._waiter = self._loop.create_future()
        return waiter

    def has_hung_up(self) -> bool:
        """While reading is paused, as it is behind a pipelined request, the loop would not say."""
        if self.has_ended or self._transport is None or self._transport.is_closing():
            return True
        if self._credit > 0 or not hasattr(select, "POLLRDHUP"):
            return False
        poller = select.poll()
        poller.register(self._transport.get_extra_info("socket").fileno(), select.POLLRDHUP)
        return bool(poller.poll(0))

    def head(self, status: int, headers: Headers, size: int | None) -> bytes:
        version, self._version = self._version, _VERSION
        rest = _head(status, headers, int(time()))
        if size is None:
            return b"%b%b\r\n" % (version, rest)
        return b"%b%bcontent-length: %d\r\n\r\n" % (version, rest, size)

    async def _serve(self, transport: asyncio.Transport) -> None:
        parser, opening = self.parser, _HEAD_READ
        try:
            while self._repeat or self._handed or not transport.is_closing():
                if self._handed or parser.requests:
                    request, repeat = self._handed or (parser.requests[0], None)
                    if not await self._answer(transport, request, repeat):
                        return
                    # The next is likely to be as long, and a small one is worth having whole.
                    opening = _HEAD_READ + (request.length if request.length <= UNPAID_READ else 0)
                    del request, repeat
                elif parser.error:
                    self._refuse(transport, not_http(parser))
                    return
                elif self.has_ended:
                    return
                else:
                    self._is_asleep = parser.is_between_requests
                    await self.read(opening)
        finally:
            if not transport.is_closing():
                transport.close()

    async def _answer(
        self, transport: asyncio.Transport, request: Request, repeat: Repeat | None
    ) -> bool:
        """Return whether another request may follow."""
        self._exchange = exchange = WireExchange(self, transport, request)
        learn, self._learn, self._handed = self._learn, None, None
        if learn and request.keep_alive:
            exchange.on_precedent = partial(learn, exchange.persistence())
        exchange.was_sent = repeat is not None and repeat.sent is not None
        try:
            await self.service.answer(exchange, repeat)
        except Exception as error:
            self._loop.call_exception_handler({"message": "A request failed", "exception": error})
            if not exchange.has_begun:
                self._refuse(transport, Error("the server has failed, and has logged why"))
            return False
        finally:
            self._exchange, self._idle_since, self._is_new = None, None, False
        if exchange.was_dropped:  # To close TLS in good order would wait for this client again.
            transport.abort()
        elif not request.complete:
            await self._discard(transport, request)
        if not request.complete or transport.is_closing():
            return False
        self.parser.requests.popleft()
        if not request.keep_alive and (self.parser.requests or not self.parser.is_between_requests):
            await self._linger(transport)
        return request.keep_alive

    async def _linger(self, transport: asyncio.Transport) -> None:
        """Read past requests that will get no answer. A reset would cut the last one short."""
        if transport.can_write_eof():  # To close TLS waits for the client anyway.
            self.parser.stop()
            with contextlib.suppress(OSError):  # The client has left.
                transport.write_eof()
            while not self.has_ended:
                await self.read(LONGEST_READ)

    async def _discard(self, transport: asyncio.Transport, request: Request) -> None:
        """Read past a refused body. To close now would reset a client that is still sending it."""
        request.chunks = None
        if not (request.keep_alive or transport.is_closing()) and transport.can_write_eof():
            with contextlib.suppress(OSError):  # The client has left.
                transport.write_eof()
        while not (request.complete or self.parser.error or self.has_ended):
            await self.read(min(request.missing, LONGEST_READ) or UNPAID_READ)

    def _refuse(self, transport: asyncio.Transport, error: Error) -> None:
        status, headers, (body,) = refusal(error)
        if not transport.is_closing():
            transport.write(self.head(status, headers + CLOSE, len(body)) + body)

    def _drop(self, status: int, reason: str) -> None:
        if self._exchange is not None:
            self._exchange.drop(status, reason)
        elif self._handed is not None:  # It has no exchange until the task runs.
            request, repeat = self._handed
            request.keep_alive, repeat.dropped = False, (status, reason)

    def _idle_for(self) -> float:
        if self._idle_since is None:
            self._idle_since = clock.now()
        return clock.now() - self._idle_since

    def _check_for_reset(self, transport: asyncio.Transport, delay: float) -> None:
        """The loop no longer polls a socket that has ended, so it would not notice."""
        if transport.is_closing():
            return
        if transport.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            transport.abort()
        else:
            later = min(2 * delay, _RAREST_CHECK)
            self._loop.call_later(delay, self._check_for_reset, transport, later)


@lru_cache(maxsize=256)
def _head(status: int, headers: Headers, second: int) -> bytes:
    """A response's head, from its status up to its length."""
    start = f"{status} {HTTPStatus(status).phrase}\r\ndate: {formatdate(second, usegmt=True)}\r\n"
    return start.encode() + b"".join([b"%b: %b\r\n" % header for header in headers])
