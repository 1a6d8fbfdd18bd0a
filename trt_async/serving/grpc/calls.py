"""The calls that are open: what each holds of the budget, and how long its client may take.

gRPC gathers a message out of our sight, and tells neither its size nor its progress until it is
whole. So a request that is slow to arrive is counted at the largest size that it could have. A
stream may be idle by right, so there only the bytes that its connection has received are counted.
"""

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Literal

import grpc

from trt_async.errors import InvalidInput, Overloaded
from trt_async.serving.budget import Budget
from trt_async.serving.grpc.connections import hang_up
from trt_async.serving.grpc.inflow import EVERYTHING, HEADERS
from trt_async.serving.grpc.peers import Peer, Peers

# Seconds between checks of the open calls. Counting these rounds saves a timer for each.
ROUND = 0.25
SLOW = 4  # Rounds, after which a transfer may have to make way for others.

# The shares of the budget past which there is no room for slow transfers.
_ROOM_TO_READ, _ROOM_TO_WRITE = 0.5, 0.75

_Status = tuple[grpc.StatusCode, str]


class Call:
    """One gRPC call. It returns its share of the budget once its last message has been sent."""

    def __init__(self, context: Any, peer: Peer, budget: Budget) -> None:
        self.context = context
        self.peer = peer
        self.held = 0
        self.state: Literal["reading", "working", "writing"] = "working"
        self.rounds = 0  # Since the state changed.
        self.listening = False  # A stream waits for its next message, whatever else it is doing.
        self.read_all = False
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
        self.peer.explain(len(message))
        self.take(len(message))
        return message

    async def read_next(self) -> bytes | None:
        """Read a stream's next message, or None at its end."""
        self.listening = True
        message: bytes = await self.context.read()
        self.listening, self.read_all = False, message is grpc.aio.EOF
        self.peer.explain(0 if self.read_all else len(message))
        return None if self.read_all else message

    async def write(self, message: bytes) -> None:
        self.enter("writing")
        await self.context.write(message)
        self.peer.explain(0)  # The client has sent window updates for it.
        self.enter("working")

    async def interrupt(self, code: grpc.StatusCode, reason: str) -> None:
        """End the call from another task. The read that it waits in then raises."""
        # ``abort`` always raises, and the call may also have just ended.
        with suppress(grpc.aio.BaseError):
            await self.context.abort(code, reason)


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
        peer.explain(HEADERS)
        if len(calls) >= self._limits[kind]:
            peer.explain(EVERYTHING)
            raise Overloaded(f"the server has {len(calls)} {kind} open. Try again later.")
        call = Call(context, peer, self.budget)

        def end(_: object) -> None:
            calls.remove(call)
            call.give_back(call.held)
            peer.explain(0 if call.read_all else EVERYTHING)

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
                    if call.state == "reading" and (status := self._refuse_to_read(call)):
                        call.enter("writing")
                        interruptions.create_task(call.interrupt(*status))
                    elif call.state == "writing" and self._refuse_to_write(call):
                        call.enter("working")
                        stalled.add(call.peer.address)
                for call, status in self._stalled_streams(port):
                    call.listening = False
                    call.enter("writing")
                    interruptions.create_task(call.interrupt(*status))
                if stalled:
                    hang_up(port, stalled)

    def _refuse_to_read(self, call: Call) -> _Status | None:
        size = self._max_message if call.rounds == SLOW else 0
        if not (status := self._refuse_upload(call.rounds, size)):
            call.charge(size)
        return status

    def _stalled_streams(self, port: int) -> Iterator[tuple[Call, _Status]]:
        """Which of a connection's streams has stalled cannot be told, so they fare alike."""
        listening: dict[Peer, list[Call]] = {}
        unread = set()  # These connections have another reason for bytes that we have not read.
        for call in (*self._open["calls"], *self._open["streams"]):
            if call.listening:
                listening.setdefault(call.peer, []).append(call)
            if call.state == "writing" or not (call.listening or call.read_all):
                unread.add(call.peer)
        self._peers.sample(port, listening)
        for peer, streams in listening.items():
            size = min(peer.inflow.unfinished, len(streams) * self._max_message)
            if size and peer.inflow.quiet >= SLOW and peer not in unread:
                if status := self._refuse_upload(peer.inflow.quiet, size - peer.held):
                    yield from ((call, status) for call in streams)
                else:
                    peer.hold(size)

    def _refuse_upload(self, rounds: int, more: int) -> _Status | None:
        if (rounds - 1) * ROUND >= self._read_timeout:
            reason = f"the request did not arrive within {self._read_timeout:g} s"
            return grpc.StatusCode.DEADLINE_EXCEEDED, reason
        if more and self.budget.used + more > _ROOM_TO_READ * self.budget.limit:
            reason = "the server has no room for one more slow upload. Try again later."
            return grpc.StatusCode.UNAVAILABLE, reason
        return None

    def _refuse_to_write(self, call: Call) -> bool:
        crowded = self.budget.used > _ROOM_TO_WRITE * self.budget.limit
        return (call.rounds - 1) * ROUND >= self._write_timeout or (crowded and call.rounds >= SLOW)
