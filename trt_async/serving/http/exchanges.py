"""One HTTP request and its answer: what it is doing, and how much of the budget it holds."""

import enum
from typing import Final

import anyio
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from trt_async.errors import Overloaded
from trt_async.serving import clock
from trt_async.serving.budget import Budget
from trt_async.serving.interface import TooLarge

ABORT = "trt_async.abort"  # An ASGI extension: a callable that drops the connection at once.

SMALL = 1 << 16  # A request of up to this many bytes may use the last of the budget.
WAIT = 0.5  # The most seconds that a request waits for room, while slow clients are dropped.
_POLL = 0.02  # Room may come from another process, which cannot wake us.


class Phase(enum.Enum):
    BUSY = enum.auto()  # The server is working, and would not notice a disconnect.
    READING = enum.auto()
    WAITING = enum.auto()  # The request waits for room in the budget.
    INFERRING = enum.auto()  # The body has been read, so ``receive`` can only tell of a disconnect.
    WRITING = enum.auto()


BUSY: Final = Phase.BUSY
READING: Final = Phase.READING
WAITING: Final = Phase.WAITING
INFERRING: Final = Phase.INFERRING
WRITING: Final = Phase.WRITING


class Exchange:
    """Defaults are class attributes, because most requests end before they would change them."""

    phase = BUSY
    # This is set only for a model that is served, so that a client cannot choose a metric's label.
    model = ""
    uncounted = False  # It is a request for inference, and the models have not been given it.
    held = 0  # Bytes of the budget.
    declared = 0  # The length of the body, if the client gave it.
    moved = 0  # Bytes read or written since the watchdog's last round.
    lag = 0.0  # Seconds by which the transfer is behind its pace.
    since: float | None = None  # When the watchdog first saw this phase.
    listener: anyio.CancelScope | None = None
    dropped: HTTPException | None = None
    _waited = 0.0

    def __init__(self, scope: Scope, receive: Receive, send: Send, budget: Budget) -> None:
        self.scope = scope
        self.receive = receive
        self.send = send
        self.budget = budget
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.cancellation = anyio.CancelScope()

    def enter(self, phase: Phase) -> None:
        self.phase = phase
        if self.since is not None:
            self.since, self.lag, self.moved = None, 0.0, 0
            if self.listener is not None:
                self.listener.cancel()
                self.listener = None

    async def take(self, size: int) -> None:
        """Hold ``size`` more bytes. Wait briefly for room, and then raise ``Overloaded``."""
        while not self.try_to_take(size):
            if self._waited >= WAIT:
                raise Overloaded(
                    f"the server's budget of {self.budget.limit:,} bytes for requests and answers "
                    "is in use. Try again later."
                )
            self._waited += _POLL
            phase, self.phase = self.phase, WAITING
            await clock.sleep(_POLL)
            self.phase = phase

    def hold(self, size: int) -> None:
        """Hold just ``size`` bytes from now on. They exist already, so they cannot be refused."""
        self.budget.charge(size - self.held)
        self.held = size

    def drop(self, status: int, reason: str) -> None:
        self.dropped = HTTPException(status, reason, {"connection": "close"})
        self.cancellation.cancel()

    def start_over(self) -> None:
        """Give up the request and its bytes, to answer with a refusal."""
        self.hold(0)
        self.enter(BUSY)
        self.dropped, self.cancellation = None, anyio.CancelScope()

    async def abort(self) -> None:
        """Without the extension, a server closes the connection when the answer is left short."""
        if abort := (self.scope.get("extensions") or {}).get(ABORT):
            abort()
            # This lets the ASGI server see the abort, so that it logs no error.
            await anyio.lowlevel.checkpoint()

    def try_to_take(self, size: int) -> bool:
        budget, total = self.budget, self.held + size
        if total > budget.limit:
            raise TooLarge(f"it needs {total:,} bytes, and the server's budget is {budget.limit:,}")
        if (whole := max(total, self.declared)) > SMALL:
            # A large request leaves room for smaller ones, which it would otherwise starve. That
            # does not apply if it is alone.
            used, spare = budget.used, min(4 * whole, budget.limit // 8)
            if used > self.held and used + size + spare > budget.limit:
                return False
        try:
            budget.take(size)
        except Overloaded:
            return False
        self.held = total
        return True
