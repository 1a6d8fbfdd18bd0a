"""One HTTP request and its answer: what it is doing, and how much of the budget it holds."""

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from types import TracebackType
from typing import Any, Final

from anyio.lowlevel import checkpoint
from starlette.exceptions import HTTPException

from trt_async.serving import clock
from trt_async.serving.budget import Budget

Fields = Sequence[tuple[bytes, bytes]]  # A request's headers in order, with names in lower case.
Headers = tuple[tuple[bytes, bytes], ...]
Parts = Sequence[bytes | memoryview]
Reply = tuple[int, Headers, Parts]  # The status, the headers and the body.

CLIENT_LEFT = 499  # As in nginx. Only the metrics see it.

_EVENTS: Headers = ((b"content-type", b"text/event-stream; charset=utf-8"),)
#: JSON allows these in a string, but some clients take them for the ends of lines.
_LINE_ENDS = [(chr(code).encode(), b"\\u%04x" % code) for code in (0x85, 0x2028, 0x2029)]

SMALL = 1 << 16  # Bytes. A request or an answer of more than this is large.
SLICE = 1 << 18
WAIT = 0.5  # The most seconds that a request waits for room, while slow clients are dropped.
_POLL = 0.02  # Room may come from another process, which cannot wake us.
_TURNS = 3  # For the loop to poll the socket, tell the connection, and wake whoever listens to it.


class Phase(enum.Enum):
    BUSY = enum.auto()
    READING = enum.auto()
    WAITING = enum.auto()  # The request waits for room in the budget.
    INFERRING = enum.auto()  # The body has been read, so the client has nothing to do but leave.
    WRITING = enum.auto()


BUSY: Final = Phase.BUSY
READING: Final = Phase.READING
WAITING: Final = Phase.WAITING
INFERRING: Final = Phase.INFERRING
WRITING: Final = Phase.WRITING


class Exchange(ABC):
    """The abstract methods are all that the protocol needs of an HTTP server.

    ``with exchange:`` is a cancel scope, which ``drop`` cancels. It can then be entered again.
    """

    #: It is told of the ``Precedent`` that the request sets, if it sets one.
    on_precedent: Callable[[Any], None] | None = None

    def __init__(self, method: str, path: str, fields: Fields, budget: Budget) -> None:
        self.method = method
        self.path = path
        self.fields = fields
        self.headers = dict(fields)
        self.budget = budget
        # Set only for a model that is served, so that a client cannot choose a metric's label.
        self.model = ""
        self.uncounted = False  # It is a request for inference, and the models do not have it yet.
        self.held = 0  # Bytes of the budget.
        self.phase = BUSY
        self.since: float | None = None  # When the watchdog first saw this phase.
        self.moved = 0  # Bytes read or written since the watchdog's last round.
        self.lag = 0.0  # Seconds by which the transfer is behind its pace.
        self.dropped: HTTPException | None = None
        self.has_events = False  # The answer is a stream of events, and so any error is one too.
        self.is_streaming = False  # The head of such an answer has been sent.

    @abstractmethod
    def __enter__(self) -> None: ...

    @abstractmethod
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool: ...

    @abstractmethod
    def cancel(self) -> None:
        """Cancel what runs inside ``with exchange:``."""

    @abstractmethod
    async def receive(self) -> tuple[bytes, bool]:
        """The next piece of the body, and whether more follows. It may take room for the rest."""

    @abstractmethod
    async def send(self, status: int, headers: Headers, parts: Parts, size: int) -> None:
        """Return once the body, which has ``size`` bytes, is no longer needed."""

    @abstractmethod
    async def begin(self, status: int, headers: Headers) -> None:
        """Begin an answer whose size is not known."""

    @abstractmethod
    async def send_more(self, parts: Parts, size: int) -> None:
        """Return once these are no longer needed. With a ``size`` of 0, end the answer."""

    @abstractmethod
    def watch(self) -> None:
        """From now on, drop the exchange if its client leaves. The body has been read."""

    @abstractmethod
    def abort(self) -> None:
        """Give up an answer that has been begun."""

    async def send_event(self, status: int, parts: Parts) -> None:
        """Send JSON, if there is any, as a server-sent event. The first gives its ``status``.

        No part may end within a character. Each event has the whole of the write timeout.
        """
        self.enter(WRITING)
        if not self.is_streaming:
            self.is_streaming = True
            await self.begin(status, _EVENTS)
        if parts:
            event = [b"data: ", *map(_in_one_line, parts), b"\n\n"]
            await self.send_more(event, sum(map(len, event)))

    async def client_waits(self) -> bool:
        """Whether the client is still there, as far as can be known. Call ``watch`` first."""
        for _ in range(_TURNS):
            await checkpoint()
        return self.dropped is None

    def enter(self, phase: Phase) -> None:
        self.phase, self.since = phase, None

    async def take(self, size: int) -> None:
        """Hold ``size`` more bytes. Wait briefly for room, and then raise ``Overloaded``."""
        waited = 0.0
        while not self.try_to_take(size):
            if self.held + size > self.budget.limit or waited >= WAIT:
                raise self.budget.refusal(self.held + size)
            waited += _POLL
            phase, self.phase, is_large = self.phase, WAITING, self.held > SMALL
            self.budget.waiting[self.model] += is_large
            try:
                await clock.sleep(_POLL)
            finally:
                self.budget.waiting[self.model] -= is_large
            self.phase = phase

    def try_to_take(self, size: int) -> bool:
        """Hold ``size`` more bytes if there is room now.

        A request does not become large while a large one waits. Otherwise newcomers would get all
        that is freed, and the budget would stay full of requests that are each half done.
        """
        if self.held <= SMALL < self.held + size and self.budget.waiting[self.model]:
            return False
        if not self.budget.try_to_take(size, self.model, self.held):
            return False
        self.held += size
        return True

    def hold(self, size: int) -> None:
        """Hold just ``size`` bytes from now on. They exist already, so they cannot be refused."""
        self.budget.charge(size - self.held, self.model)
        self.held = size

    def hold_more(self, size: int) -> None:
        self.hold(self.held + size)

    def drop(self, status: int, reason: str) -> None:
        """End the request with this refusal, and then its connection."""
        if self.dropped is None:
            self.dropped = HTTPException(status, reason, {"connection": "close"})
            self.cancel()


def _in_one_line(part: bytes | memoryview) -> bytes:
    if not (text := bytes(part)).isascii():
        for character, escaped in _LINE_ENDS:
            text = text.replace(character, escaped)
    return text


def slices(parts: Parts, size: int = SLICE) -> Iterator[list[memoryview]]:
    """A large body in equal portions, so that a slow reader's progress shows. Nothing is copied."""
    pieces: list[memoryview] = []
    room = size
    for part in parts:
        rest = memoryview(part)
        while len(rest) >= room:
            yield [*pieces, rest[:room]]
            rest, pieces, room = rest[room:], [], size
        pieces.append(rest)
        room -= len(rest)
    if room < size:
        yield pieces
