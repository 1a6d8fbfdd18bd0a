"""The calls that are open: what each holds of the budget, and how long its client may take.

gRPC gathers a message out of our sight, and tells neither its size nor its progress until it is
whole. So a request that is slow to arrive is counted at the largest size that it could have. A
stream may be idle by right, so there only the bytes that its connection has received are counted.
"""

import asyncio
from contextlib import suppress
from typing import Any, Literal

import anyio
import grpc

from trt_async.errors import Error, InvalidInput, Overloaded, copy_of
from trt_async.serving.budget import Budget
from trt_async.serving.grpc.connections import hang_up
from trt_async.serving.grpc.peers import Peer, Peers
from trt_async.serving.grpc.statuses import TooSlow, status_of

# Seconds between checks of the open calls. Counting these rounds saves a timer for each.
ROUND = 0.25
SLOW = 4  # Rounds, after which a transfer may have to make way for others.

# The shares of the budget past which there is no room for slow transfers.
_ROOM_TO_READ, _ROOM_TO_WRITE = 0.5, 0.75
# What a stream has sent is only an estimate, so its deadline holds only past this share.
_ROOM_TO_STALL = 0.25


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
        self._refusal: Error | None = None
        self._budget = budget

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
        # ``abort`` always raises, and the call may also have just ended.
        with suppress(grpc.aio.BaseError):
            await self.context.abort(*status_of(error))


class Calls:
    def __init__(
        self,
        budget: Budget,
        *,
        max_message: int,
        max_calls: int,
        max_streams: int,
        read_timeout: float,
        write_timeout: float,
    ) -> None:
        self.budget = budget
        self.draining = asyncio.Event()
        self._max_message = max_message
        self._limits = {"calls": max_calls, "streams": max_streams}
        self._open: dict[str, set[Call]] = {"calls": set(), "streams": set()}
        self._peers = Peers(budget)
        self._read_timeout = read_timeout
        self._write_timeout = write_timeout

    def admit(self, context: Any, kind: Literal["calls", "streams"]) -> Call:
        calls, peer = self._open[kind], self._peers.at(context.peer())
        peer.inflow.on_call()
        if len(calls) >= self._limits[kind]:
            peer.on_discard()
            raise Overloaded(f"the server has {len(calls)} {kind} open. Try again later.")
        call = Call(context, peer, self.budget)

        def end(_: object) -> None:
            calls.remove(call)
            call.give_back(call.held)
            if not call.read_all:
                peer.on_discard()

        context.add_done_callback(end)
        calls.add(call)
        return call

    async def patrol(self, port: int) -> None:
        async with asyncio.TaskGroup() as interruptions:
            while True:
                await asyncio.sleep(ROUND)
                stalled = set()
                for call in (*self._open["calls"], *self._open["streams"]):
                    call.rounds += 1
                    if call.state == "reading" and (error := self._refuse_to_read(call)):
                        call.enter("writing")
                        interruptions.create_task(call.interrupt(error))
                    elif call.state == "writing" and self._refuse_to_write(call):
                        call.enter("writing")  # If it cannot be reached now, it is tried again.
                        stalled.add(call.peer.address)
                self._check_streams(port)
                if stalled:
                    with suppress(OSError):  # The process has no descriptor to spare.
                        hang_up(port, stalled)

    def _refuse_to_read(self, call: Call) -> Error | None:
        size = self._max_message if call.rounds == SLOW else 0
        if not (error := self._overdue(call.rounds) or self._no_room_for(size)):
            call.charge(size)
        return error

    def _check_streams(self, port: int) -> None:
        """Which of a connection's streams has stalled cannot be told, so they fare alike."""
        listening: dict[Peer, list[Call]] = {}
        excused = set()  # These connections have another reason for bytes that we have not read.
        for call in (*self._open["calls"], *self._open["streams"]):
            if call.listening:
                listening.setdefault(call.peer, []).append(call)
            if call.state == "writing" or not (call.listening or call.read_all):
                excused.add(call.peer)
        self._peers.sample(port, listening)
        short = self.budget.used > _ROOM_TO_STALL * self.budget.limit
        for peer, streams in listening.items():
            if peer.inflow.stalled < SLOW or peer in excused:
                continue
            size = min(peer.inflow.unfinished, len(streams) * self._max_message)
            overdue = self._overdue(peer.inflow.stalled) if short else None
            if error := overdue or self._no_room_for(size - peer.held):
                for stream in streams:
                    stream.refuse(copy_of(error))
            else:
                peer.hold(size)

    def _overdue(self, rounds: int) -> Error | None:
        if (rounds - 1) * ROUND < self._read_timeout:
            return None
        return TooSlow(f"the request did not arrive within {self._read_timeout:g} s")

    def _no_room_for(self, size: int) -> Error | None:
        if size <= 0 or self.budget.used + size <= _ROOM_TO_READ * self.budget.limit:
            return None
        return Overloaded("the server has no room for one more slow upload. Try again later.")

    def _refuse_to_write(self, call: Call) -> bool:
        crowded = self.budget.used > _ROOM_TO_WRITE * self.budget.limit
        return (call.rounds - 1) * ROUND >= self._write_timeout or (crowded and call.rounds >= SLOW)
