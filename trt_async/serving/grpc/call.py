"""One gRPC call: its reads and writes, and what it holds of the budget."""

from contextlib import suppress
from typing import Any, Literal

import anyio
import grpc

from trt_async.errors import Error, InvalidInput
from trt_async.serving.budget import Budget
from trt_async.serving.grpc.peers import Peer
from trt_async.serving.grpc.statuses import status_of


class Call:
    """One gRPC call. It returns its share of the budget once its last message has been sent."""

    def __init__(self, context: Any, peer: Peer, budget: Budget) -> None:
        self.context = context
        self.peer = peer
        self.held = 0
        self.state: Literal["reading", "working", "writing"] = "working"
        self.rounds = 0  # Since the state changed.
        #: It is set while a stream waits for its next message, whatever else that is doing.
        self.listening: anyio.CancelScope | None = None
        self.read_all = False
        self.received_before = peer.inflow.received  # By its connection, at the last sample.
        self._refusal: Error | None = None
        self._budget = budget

    def cause_of(self, error: BaseException) -> BaseException:
        """A read that we interrupt raises an error of gRPC's, and not the one that we gave."""
        return self._refusal or error

    def take(self, size: int) -> None:
        self._budget.take(size)
        self.held += size

    def reserve(self, answer: int, request: int) -> int:
        """Reserve room for an answer while its request can still be refused.

        The answer replaces the request, whose bytes are held already. Return the extra bytes taken.
        """
        extra = max(min(answer, self._budget.limit) - request, 0)
        if extra:
            self.take(extra)
        return extra

    def charge(self, size: int) -> None:
        self._budget.charge(size)
        self.held += size

    def give_back(self, size: int) -> None:
        self._budget.give_back(size)
        self.held -= size

    def enter(self, state: Literal["reading", "working", "writing"]) -> None:
        self.state, self.rounds = state, 0

    async def read_request(self) -> bytes:
        """Read the only message of a call that is not a stream."""
        self.enter("reading")
        message: bytes = await self.context.read()
        self.enter("working")
        self.give_back(self.held)
        if message is grpc.aio.EOF:
            raise InvalidInput("the call ended without a request")
        self.read_all = True
        self.peer.on_message(len(message))
        self.take(len(message))
        return message

    async def read_next(self) -> bytes | None:
        """Read a stream's next message, or None at its end. It raises if that is refused."""
        with anyio.CancelScope() as self.listening:
            message: bytes = await self.context.read()
        self.listening = None
        if self._refusal:
            raise self._refusal
        self.read_all = message is grpc.aio.EOF
        if self.read_all:  # This is also what a cancelled or oversized message gives.
            self.peer.on_discard()
            return None
        self.peer.on_message(len(message))
        return message

    async def write(self, message: bytes) -> None:
        if self._refusal:  # It is about to cancel us, and a cancelled write can lose the status.
            raise self._refusal
        self.enter("writing")
        await self.context.write(message)
        self.enter("working")

    def refuse(self, error: Error) -> None:
        """Have ``read_next`` raise. To abort a stream instead would race with its writes."""
        assert self.listening is not None
        self._refusal = error
        self.listening.cancel()

    async def interrupt(self, error: Error) -> None:
        """End the call from another task. The read that it waits in then raises."""
        self._refusal = error
        # ``abort`` always raises, and the call may also have just ended.
        with suppress(grpc.aio.BaseError):
            await self.context.abort(*status_of(error))
