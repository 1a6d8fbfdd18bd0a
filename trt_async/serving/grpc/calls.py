"""The calls that are open: how many there may be, and how long their clients may take."""

import asyncio
from collections import Counter
from typing import Any, Literal

import grpc

from trt_async.errors import Error, InvalidInput, Overloaded
from trt_async.serving import clock
from trt_async.serving.access import Access
from trt_async.serving.budget import Budget
from trt_async.serving.grpc.call import Call
from trt_async.serving.grpc.uploads import CROWDED, ROUND, SLOW, Uploads

#: Probes and watches are health checks. They need no key, and take no place from the other kinds.
Kind = Literal["calls", "streams", "probes", "watches"]


class Calls:
    def __init__(
        self,
        budget: Budget,
        uploads: Uploads,
        access: Access,
        *,
        max_calls: int,
        max_streams: int,
        write_timeout: float,
    ) -> None:
        self.budget = budget
        self.uploads = uploads
        self.draining = asyncio.Event()
        self._access = access
        self._places = Budget(max_calls)  # Models share the calls by the same rule as the bytes.
        self._max_streams = max_streams
        self._streams: Counter[Kind] = Counter()
        self._write_timeout = write_timeout
        self._writes: dict[Call, tuple[int, int]] = {}  # The first round and the size of each.

    def admit(self, context: Any, kind: Kind) -> Call:
        call = Call(context, self.budget, is_stream=kind in ("streams", "watches"))
        if self._access.api_key is not None and kind in ("calls", "streams"):
            self._access.check(call.header("authorization").encode(errors="replace"))
        if kind == "calls":
            self.count(call, "")  # Its model is not known until it has been read.
        elif call.is_stream:
            if self._streams[kind] >= self._max_streams:
                raise Overloaded(
                    f"the server has {self._max_streams} {kind} open. Try again later."
                )
            self._streams[kind] += 1

        def end(task: object) -> None:
            self._writes.pop(call, None)
            self._uncount(call)
            if call.is_stream:
                self._streams[kind] -= 1
            call.close()

        call.task.add_done_callback(end)
        return call

    def count(self, call: Call, model: str) -> None:
        """Move a call into a model's share of the calls, or raise if that is used up."""
        self._uncount(call)
        try:
            self._places.take(1, model)
        except Error:
            raise Overloaded(
                f"the server has {self._places.used} calls open. Try again later."
            ) from None
        call.counted_as = model

    def _uncount(self, call: Call) -> None:
        if call.counted_as is not None:
            self._places.give_back(1, call.counted_as)
            call.counted_as = None

    async def read(self, call: Call) -> Any:
        """The call's next message, or gRPC's ``EOF``."""
        message = await self.uploads.read(call)
        return message if message is grpc.aio.EOF else await self.uploads.sizes.unpack(message)

    async def read_request(self, call: Call) -> bytes:
        """Read the only message of a call that is not a stream."""
        message: bytes = await self.read(call)
        if message is grpc.aio.EOF:  # This is also what a cancelled or oversized message gives.
            raise InvalidInput("the call ended without a request")
        return message

    def begin_write(self, call: Call, message: bytes) -> None:
        """Start the deadline for a message. It holds until the call ends, or ``write`` returns."""
        self._writes[call] = self.uploads.round, len(message)

    async def write(self, call: Call, message: bytes) -> None:
        self.begin_write(call, message)
        await call.context.write(message)
        self._writes.pop(call, None)

    async def enforce_limits(self) -> None:
        try:
            while True:
                await clock.sleep(ROUND)
                self.uploads.check()
                self._check_writes()
        finally:
            self.uploads.close()

    def _check_writes(self) -> None:
        crowded = self.budget.is_past(CROWDED)
        for call, (began, size) in list(self._writes.items()):
            rounds = self.uploads.round - began
            if (rounds - 1) * ROUND >= self._write_timeout or (crowded and rounds >= SLOW):
                del self._writes[call]
                self.uploads.abandon(2 * size)
                call.reset()
