"""The calls that are open: what each holds of the budget, and how long its client may take.

gRPC gathers a message out of our sight, and tells neither its size nor its progress until it is
whole. So a request that is slow to arrive is counted at the largest size that it could have.
"""

import asyncio
from contextlib import suppress
from typing import Any, Literal

import grpc

from trt_async.errors import InvalidInput, Overloaded
from trt_async.serving.budget import Budget
from trt_async.serving.grpc.connections import hang_up

# Seconds between checks of the open calls. Counting these rounds saves a timer for each.
ROUND = 0.25
SLOW = 4  # Rounds, after which a transfer may have to make way for others.

# The shares of the budget past which there is no room for slow transfers.
_ROOM_TO_READ, _ROOM_TO_WRITE = 0.5, 0.75


class Call:
    """One gRPC call. It returns its share of the budget once its last message has been sent."""

    def __init__(self, context: Any, budget: Budget) -> None:
        self.context = context
        self.held = 0
        self.state: Literal["reading", "working", "writing"] = "working"
        self.rounds = 0  # Since the state changed.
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
        self.take(len(message))
        return message

    async def write(self, message: bytes) -> None:
        self.enter("writing")
        await self.context.write(message)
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
        self._read_timeout = read_timeout
        self._write_timeout = write_timeout

    def admit(self, context: Any, kind: Literal["calls", "streams"]) -> Call:
        calls = self._open[kind]
        if len(calls) >= self._limits[kind]:
            raise Overloaded(f"the server has {len(calls)} {kind} open. Try again later.")
        call = Call(context, self.budget)

        def end(_: object) -> None:
            calls.remove(call)
            call.give_back(call.held)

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
                        stalled.add(call.context.peer())
                if stalled:
                    hang_up(port, stalled)

    def _refuse_to_read(self, call: Call) -> tuple[grpc.StatusCode, str] | None:
        if (call.rounds - 1) * ROUND >= self._read_timeout:
            reason = f"the request did not arrive within {self._read_timeout:g} s"
            return grpc.StatusCode.DEADLINE_EXCEEDED, reason
        if call.rounds == SLOW:
            if self.budget.used + self._max_message > _ROOM_TO_READ * self.budget.limit:
                reason = "the server has no room for one more slow upload. Try again later."
                return grpc.StatusCode.UNAVAILABLE, reason
            call.charge(self._max_message)
        return None

    def _refuse_to_write(self, call: Call) -> bool:
        crowded = self.budget.used > _ROOM_TO_WRITE * self.budget.limit
        return (call.rounds - 1) * ROUND >= self._write_timeout or (crowded and call.rounds >= SLOW)
