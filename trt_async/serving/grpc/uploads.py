"""Decides when a message is read, and counts the messages that are on their way.

Until we ask for a message, flow control lets its client send one window of it. Once we have asked,
gRPC takes in all of it, up to the limit, and tells us neither its size nor its progress. So:

1. A read waits for its *turn*, which comes with room for the largest message that it may bring.
   Turns may fill half of the budget. A process that has none may always have one with no room, so
   that neither another process nor an overloaded model can keep it from reading.
2. A turn ends when the message arrives, or else after two rounds. The reads that go on longer may
   be slow, stalled or idle. Together they count for as much as the heap has grown.
3. While that takes the budget past three quarters, there are no more turns, and the slowest reads
   are ended.

A stream is nearly always being read, so after its first message it takes room only for another of
the same size. If that fits in a window, it needs no turn. Should it send more, step 2 finds out.
"""

import asyncio
import math
from collections import deque
from typing import Any, NamedTuple

from trt_async.errors import Overloaded
from trt_async.serving import heap
from trt_async.serving.grpc.call import Call
from trt_async.serving.grpc.room import Account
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
_BLAMELESS = 1 / 64  # Reads that hold less than this share are not why the budget is crowded.


class _Waiter(NamedTuple):
    call: Call
    size: int
    turn: asyncio.Future[None]


class Uploads:
    def __init__(self, account: Account, max_message: int, read_timeout: float) -> None:
        self.max_message = max_message
        #: HTTP/2's window for each call. The least is the protocol's own default.
        self.window = min(max(account.budget.limit // 2048, 64 << 10), 4 << 20)
        self.round = 0
        self._account = account
        self._read_timeout = read_timeout
        self._waiters: deque[_Waiter] = deque()
        self._newest_next = False
        self._turns: dict[Call, int] = {}  # The room of each.
        self._reads: dict[Call, int] = {}  # The round in which each began, so the oldest is first.
        self._abandoned: deque[tuple[int, int]] = deque()  # The round and the size of each.
        self._growth = heap.Growth()
        self._hidden = 0  # What is charged for the reads that have no turn.
        self._crowded = False

    async def read(self, call: Call) -> Any:
        """The call's next message, or gRPC's ``EOF``."""
        size = self.max_message if call.last_size is None else call.last_size
        try:
            if size > self.window and (self._waiters or not self._begin_turn(call, size)):
                await self._wait_for_turn(call, size)
            self._reads[call] = self.round
            return await call.context.read()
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
        for call in [call for call in self._turns if self._age(call) >= _TURN]:
            self._end_turn(call)
        for call in [call for call in self._reads if self._is_overdue(call)]:
            del self._reads[call]
            call.interrupt(TooSlow(f"the request did not arrive within {self._read_timeout:g} s"))
        suspects = [call for call in self._reads if call not in self._turns]
        if not self._growth.measurable:  # Then assume the worst, but a stream may be idle by right.
            suspects = [call for call in suspects if not call.is_stream]
        hidden = self._measure(len(suspects) * self.max_message)
        budget = self._account.budget
        rest = budget.used - self._hidden
        # We cannot refuse these bytes, so they are kept from crowding out the requests that we can.
        self._charge_hidden(min(hidden, max(int(_ROOM_FOR_HIDDEN * budget.limit) - rest, 0)))
        self._crowded = (
            bool(suspects)
            and hidden > _BLAMELESS * budget.limit
            and rest + hidden > CROWDED * budget.limit
        )
        for call in self._to_end(suspects, hidden, rest) if self._crowded else ():
            del self._reads[call]
            call.interrupt(Overloaded("the server has no room for slow uploads. Try again later."))
        self._give_turns()

    def close(self) -> None:
        self._charge_hidden(0)

    def _age(self, call: Call) -> int:
        return self.round - self._reads.get(call, self.round)

    def _is_overdue(self, call: Call) -> bool:
        return not call.is_stream and (self._age(call) - 1) * ROUND >= self._read_timeout

    def _begin_turn(self, call: Call, size: int) -> bool:
        room = 0 if self._account.is_past(_ROOM_FOR_TURNS, size) else size
        if self._crowded or (self._turns and not room):
            return False
        self._turns[call] = room
        self._account.charge(room)
        return True

    def _end_turn(self, call: Call) -> None:
        if room := self._turns.pop(call, 0):
            self._account.charge(-room)

    async def _wait_for_turn(self, call: Call, size: int) -> None:
        if self._account.is_past(1, self.window):
            raise Overloaded("the server has no room for one more upload. Try again later.")
        self._waiters.append(waiter := _Waiter(call, size, asyncio.Future()))
        self._account.charge(self.window)
        try:
            await waiter.turn
        finally:
            self._account.charge(-self.window)

    def _give_turns(self) -> None:
        """They go alternately to the oldest and the newest waiter, so that a crowd of stalled
        clients holds up a later one only briefly, and nobody waits for ever."""
        while self._waiters:
            end = -1 if self._newest_next else 0
            call, size, turn = self._waiters[end]
            if not turn.cancelled():
                if not self._begin_turn(call, size):
                    return
                turn.set_result(None)
            del self._waiters[end]
            self._newest_next = not self._newest_next

    def _measure(self, most: int) -> int:
        """The bytes that gRPC holds out of our sight, if the reads can hold no more than this."""
        if not self._growth.measurable:
            return most
        while self._abandoned and (self.round - self._abandoned[0][0]) * ROUND > 2 * KEEPALIVE:
            self._abandoned.popleft()
        held = self._account.on_heap - self._hidden
        if most := most + sum(size for _, size in self._abandoned):
            return min(self._growth.beyond(held), most)
        if self.round % SLOW == 0:
            self._growth.forgive(held)
        return 0

    def _charge_hidden(self, size: int) -> None:
        self._account.charge(size - self._hidden)
        self._hidden = size

    def _to_end(self, suspects: list[Call], hidden: int, rest: int) -> list[Call]:
        """Enough reads to make room for turns again, if each holds as much as the others."""
        limit = self._account.budget.limit
        share = min((rest + hidden - _ROOM_FOR_TURNS * limit) / hidden, 1)
        if rest + hidden > limit:  # There is no time to see which of them will finish.
            return suspects[: math.ceil(share * len(suspects))]
        # A request is certainly unfinished, and a stream that has been used is probably idle.
        likeliest = (
            [call for call in suspects if not call.is_stream]
            or [call for call in suspects if call.last_size is None]
            or suspects
        )
        oldest = likeliest[: math.ceil(share * len(likeliest))]
        return [call for call in oldest if self._age(call) >= SLOW]
