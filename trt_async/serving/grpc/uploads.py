"""Decides when a message is read, and counts the messages that are on their way.

Until we ask for a message, flow control lets its client send one window of it. Once we have asked,
gRPC takes in all of it, up to the limit, and tells us neither its size nor its progress. So:

1. A read waits for its *turn*, which comes with room for the largest message that is likely.
   Turns may fill half of the budget. A process that has none may always have one with no room, so
   that nothing can keep it from reading.
2. A turn ends when the message arrives, or else after two rounds. The reads that go on longer may
   be slow, stalled or idle. Together they count for as much as the heap has grown beyond what the
   budget already counts.
3. While that takes the budget past three quarters, no turn has room, and the slowest reads are
   ended.

A stream is nearly always being read, so after its first message it takes room only for another of
the same size. If that fits in a window, it needs no turn. Should it send more, step 2 finds out.

The engine's process grows for reasons of its own, such as a load. So there, growth beyond what the
slow calls can have brought is never held against later ones. Streams count for nothing, but are
ended once the heap has grown past the budget while they were being read, or by three quarters of
it, since more arrives before the next round. Growth during loads is excused, but only up to a fixed
amount in all, since it may be theirs.
"""

import asyncio
import math
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import grpc

from trt_async.errors import Overloaded
from trt_async.serving import heap
from trt_async.serving.budget import Budget
from trt_async.serving.grpc.call import Call
from trt_async.serving.grpc.sizes import Sizes
from trt_async.serving.interface import TooSlow

# Seconds between checks of the open calls. Counting these rounds saves a timer for each, and does
# not blame a client for the time in which our own loop was held up.
ROUND = 0.025
SLOW = 40  # Rounds, after which a transfer may have to make way for others.
CROWDED = 3 / 4  # The share of the budget past which it does.

KEEPALIVE = 30  # Seconds between pings, and for the answer to one.

_TURN = 2  # Rounds. The first is only a part of one.
_ROOM_FOR_TURNS = 1 / 2
_ROOM_FOR_HIDDEN = 7 / 8
_OVERSIZED = 1 / 4  # The share by which reads may exceed the limit on their messages.
_LEAST_OVERSIZED = 64 << 20  # Bytes. A heap can grow by less for many other reasons.
_COPIED_BETWEEN_TRIMS = 1 / 16
_FOR_LOADS = 4 << 30  # The bytes of growth that are excused.
_BLAMELESS = 1 / 64  # Reads that hold less than this share are not why the budget is crowded.


class _Waiter(NamedTuple):
    call: Call
    size: int
    round: int
    turn: asyncio.Future[None]


class Uploads:
    def __init__(
        self,
        budget: Budget,
        sizes: Sizes,
        shared_bytes: Callable[[], int] | None,
        read_timeout: float,
        is_loading: Callable[[], bool] = bool,
    ) -> None:
        self.sizes = sizes
        #: HTTP/2's window for each call. The least is the protocol's own default.
        self.window = min(max(budget.limit // 2048, 64 << 10), 4 << 20)
        self.round = 0
        self._budget = budget
        self._shared_bytes = shared_bytes
        self._read_timeout = read_timeout
        self._is_loading = is_loading
        self._waiters: deque[_Waiter] = deque()
        self._newest_next = False
        self._turns: dict[Call, int] = {}  # The room of each.
        self._reads: dict[Call, int] = {}  # The round in which each began, so the oldest is first.
        self._abandoned: deque[tuple[int, int]] = deque()  # The round and the size of each.
        self._growth = heap.Growth()
        self._heap_is_evidence = self._growth.measurable and shared_bytes is not None
        self._growth_under_streams: heap.Growth | None = None  # Only in the engine's process.
        self._excused = 0  # Of that.
        self._was_loading = False  # In the last round.
        self._hidden = 0  # What is charged for the reads that have no turn.
        self._crowded = False
        self._copied = 0  # The bytes that have arrived in this round, since any trim.

    async def read(self, call: Call) -> Any:
        """The call's next message as it was sent, or gRPC's ``EOF``."""
        size = self.sizes.likely if call.last_size is None else call.last_size
        try:
            if size > self.window and (self._waiters or not self._begin_turn(call, size)):
                await self._wait_for_turn(call, size)
            self._reads[call] = self.round
            message = await call.context.read()
            if message is not grpc.aio.EOF:
                self._note_copy(len(message))
            return message
        finally:
            self._reads.pop(call, None)
            self._end_turn(call)
            if self._waiters:
                self._give_turns()

    def abandon(self, size: int) -> None:
        """An answer that was reset in mid-write stays in memory until its connection closes."""
        self._abandoned.append((self.round, size))

    def check(self) -> None:
        """Call this every ``ROUND`` seconds."""
        self.round += 1
        self._copied = 0
        if self.round % SLOW == 0:
            self.sizes.update()
        for call in [call for call in self._turns if self._age(call) >= _TURN]:
            self._end_turn(call)
        self._end_overdue()
        suspects = [
            call
            for call in self._reads
            if call not in self._turns and (self._heap_is_evidence or not call.is_stream)
        ]
        hidden, oversized = self._measure(suspects)
        limit, rest = self._budget.limit, self._budget.used - self._hidden
        # We cannot refuse these bytes, so they are kept from crowding out the requests that we can.
        self._charge_hidden(min(hidden, max(int(_ROOM_FOR_HIDDEN * limit) - rest, 0)))
        self._crowded = (
            bool(suspects) and hidden > _BLAMELESS * limit and rest + hidden > CROWDED * limit
        )
        if oversized:
            self._end(_likeliest(suspects))
        elif self._crowded:
            self._end(self._to_end(suspects, hidden, rest))
        if not self._heap_is_evidence:
            self._check_streams()
        self._give_turns()

    def close(self) -> None:
        self._charge_hidden(0)

    def _note_copy(self, size: int) -> None:
        """A whole message is copied out of gRPC's buffers, which are too small for the next copy
        to reuse. Many messages may finish in one pass of the loop, and no timer runs meanwhile."""
        self._copied += size
        if self._copied > _COPIED_BETWEEN_TRIMS * self._budget.limit:
            self._copied = 0
            heap.trim_if_short(self._budget, self._budget.used)

    def _age(self, call: Call) -> int:
        return self.round - self._reads.get(call, self.round)

    def _end_overdue(self) -> None:
        def is_overdue(call: Call, began: int) -> bool:
            return not call.is_stream and (self.round - began - 1) * ROUND >= self._read_timeout

        within = f"within {self._read_timeout:g} s"
        for call in [call for call, began in self._reads.items() if is_overdue(call, began)]:
            del self._reads[call]
            call.interrupt(TooSlow(f"the request did not arrive {within}"))
        for call, _, began, turn in self._waiters:
            if is_overdue(call, began) and not turn.done():
                turn.set_exception(
                    Overloaded(
                        f"the server found no room for the request {within}. Try again later."
                    )
                )

    def _end(self, calls: list[Call]) -> None:
        for call in calls:
            del self._reads[call]
            call.interrupt(Overloaded("the server has no room for slow uploads. Try again later."))

    def _begin_turn(self, call: Call, size: int) -> bool:
        room = 0 if self._crowded or self._budget.is_past(_ROOM_FOR_TURNS, size) else size
        if self._turns and not room:
            return False
        self._turns[call] = room
        self._budget.reserve(room)
        return True

    def _end_turn(self, call: Call) -> None:
        if room := self._turns.pop(call, 0):
            self._budget.reserve(-room)

    async def _wait_for_turn(self, call: Call, size: int) -> None:
        if self._budget.is_past(1, self.window):
            raise Overloaded("the server has no room for one more upload. Try again later.")
        self._waiters.append(waiter := _Waiter(call, size, self.round, asyncio.Future()))
        self._budget.charge(self.window)
        try:
            await waiter.turn
        finally:
            self._budget.charge(-self.window)

    def _give_turns(self) -> None:
        """They go alternately to the oldest and the newest waiter, so that a crowd of stalled
        clients holds up a later one only briefly, and nobody waits for ever."""
        while self._waiters:
            end = -1 if self._newest_next else 0
            call, size, _, turn = self._waiters[end]
            if not turn.done():
                if not self._begin_turn(call, size):
                    return
                turn.set_result(None)
            del self._waiters[end]
            self._newest_next = not self._newest_next

    def _measure(self, suspects: list[Call]) -> tuple[int, bool]:
        """The bytes that gRPC holds out of our sight, and whether valid messages cannot explain it.

        gRPC copies a message twice once it is whole, so one that is far too large must not arrive.
        """
        valid = len(suspects) * self.sizes.limit
        if not self._growth.measurable:
            return valid, False
        while self._abandoned and (self.round - self._abandoned[0][0]) * ROUND > 2 * KEEPALIVE:
            self._abandoned.popleft()
        abandoned = sum(size for _, size in self._abandoned)
        if not (suspects or abandoned or self.round % SLOW == 0):
            return 0, False  # To ask malloc takes time.
        shared = self._shared_bytes() if self._shared_bytes else 0
        held = max(self._budget.used_here - self._hidden - shared, 0)
        most = valid + abandoned
        if not (most and self._heap_is_evidence):
            self._growth.forgive(held + most)
        growth = self._growth.beyond(held)
        excess = min(growth - abandoned, len(suspects) * self.sizes.ceiling) - valid
        return min(growth, most), excess > max(_OVERSIZED * self._budget.limit, _LEAST_OVERSIZED)

    def _check_streams(self) -> None:
        """Nothing says which of them has stalled, so they go in the order of their likelihood."""
        streams = [call for call in self._reads if call.is_stream]
        was_loading, self._was_loading = self._was_loading, self._is_loading()
        if not streams:
            self._growth_under_streams = None
            return
        growth = self._growth_under_streams = self._growth_under_streams or heap.Growth()
        size, limit = growth.beyond(self._budget.used), self._budget.limit
        self._excused = min(size, _FOR_LOADS if was_loading or self._was_loading else self._excused)
        size -= self._excused
        if size > len(streams) * self.sizes.ceiling:  # They cannot have brought so much.
            self._growth_under_streams = None
        elif size > _BLAMELESS * limit and (
            size > CROWDED * limit or self._budget.is_past(1, size)
        ):
            self._end(_likeliest(streams))

    def _charge_hidden(self, size: int) -> None:
        self._budget.charge(size - self._hidden)
        self._hidden = size

    def _to_end(self, suspects: list[Call], hidden: int, rest: int) -> list[Call]:
        """Enough reads to make room for turns again, if each holds as much as the others."""
        limit = self._budget.limit
        share = min((rest + hidden - _ROOM_FOR_TURNS * limit) / hidden, 1)
        if rest + hidden > limit:  # There is no time to see which of them will finish.
            unburdened = [call for call in suspects if not call.has_pending] or suspects
            return unburdened[: math.ceil(share * len(suspects))]
        likeliest = _likeliest(suspects)
        oldest = likeliest[: math.ceil(share * len(likeliest))]
        return [call for call in oldest if self._age(call) >= SLOW]


def _likeliest(suspects: list[Call]) -> list[Call]:
    """A request is certainly unfinished, and a stream that has been used is probably idle. One
    that has requests pending would lose their answers too."""
    return (
        [call for call in suspects if not call.is_stream]
        or [call for call in suspects if call.last_size is None]
        or [call for call in suspects if not call.has_pending]
        or suspects
    )
