"""The calls that are open: how many there may be, and how long their clients may take.

gRPC gathers a message out of our sight, and tells neither its size nor its progress until it is
whole. So an unfinished message counts for the bytes that its connection has received. That
estimate can miss some, so a request that stays slow is counted at the most that can have
arrived. A stream may be idle by right, so it has only the estimate.
"""

import asyncio
from contextlib import suppress
from typing import Any, Literal

from trt_async.errors import Error, Overloaded, copy_of
from trt_async.serving import clock
from trt_async.serving.budget import Budget
from trt_async.serving.grpc.call import Call
from trt_async.serving.grpc.connections import hang_up
from trt_async.serving.grpc.peers import Peer, Peers
from trt_async.serving.interface import TooSlow

# Seconds between checks of the open calls. Counting these rounds saves a timer for each.
ROUND = 0.1
SLOW = 10  # Rounds, after which a transfer may have to make way for others.

# The shares of the budget past which there is no room for an upload, for one that is slow, and for
# a slow answer. The rest is kept for the requests that arrive at once.
_ROOM_TO_READ, _ROOM_TO_READ_SLOWLY, _ROOM_TO_WRITE = 0.75, 0.5, 0.75
# What a stream has sent is only an estimate, so its deadline holds only past this share.
_ROOM_TO_STALL = 0.25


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
        self.port = 0  # It is set before the first call.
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
        if kind == "streams" and peer.inflow.outdated:
            self._peers.sample(self.port, [peer])
        call = Call(context, peer, self.budget)

        def end(_: object) -> None:
            calls.remove(call)
            call.give_back(call.held)
            if not call.read_all:
                peer.on_discard()

        context.add_done_callback(end)
        calls.add(call)
        return call

    async def enforce_limits(self) -> None:
        async with asyncio.TaskGroup() as interruptions:
            while True:
                await clock.sleep(ROUND)
                calls = [*self._open["calls"], *self._open["streams"]]
                for call in calls:
                    call.rounds += 1
                self._check_answers(calls)
                for call, error in self._check_uploads(calls).items():
                    if call.listening:
                        call.refuse(error)
                    else:
                        call.enter("writing")
                        interruptions.create_task(call.interrupt(error))

    def _check_answers(self, calls: list[Call]) -> None:
        crowded, stalled = self.budget.used > _ROOM_TO_WRITE * self.budget.limit, set()
        for call in calls:
            overdue = (call.rounds - 1) * ROUND >= self._write_timeout
            if call.state == "writing" and (overdue or (crowded and call.rounds >= SLOW)):
                call.enter("writing")  # If it cannot be reached now, it is tried again.
                stalled.add(call.peer.address)
        if stalled:
            with suppress(OSError):  # The process has no descriptor to spare.
                hang_up(self.port, stalled)

    def _check_uploads(self, calls: list[Call]) -> dict[Call, Error]:
        """Count the unfinished messages, and return the calls that are overdue or find no room."""
        reading = [call for call in calls if call.state == "reading"]
        slow = [call for call in reading if call.rounds >= SLOW]
        suspects = _suspects(calls)
        sampled = {call.peer for call in calls if call.listening}.union(
            suspects, (call.peer for call in slow)
        )
        self._peers.sample(self.port, sampled)
        for peer in sampled.difference(suspects):
            peer.inflow.stalled = 0  # A wait that has another reason is not held against it.
        refused = self._count_at_most(slow) | self._count_estimates(suspects)
        return refused | {call: error for call in reading if (error := self._overdue(call.rounds))}

    def _count_at_most(self, slow: list[Call]) -> dict[Call, Error]:
        """A connection's slow requests hold no more than it has received since the first began."""
        refused = {}
        left: dict[Peer, float] = {}
        for call in sorted(slow, key=lambda call: call.rounds, reverse=True):
            call.peer.hold(0)
            most = left.setdefault(call.peer, call.peer.received_since(call.received_before))
            size = int(min(most, self._max_message))
            if error := self._no_room_for(max(size - call.held, 0), _ROOM_TO_READ_SLOWLY):
                refused[call] = error
            else:
                call.charge(size - call.held)
                left[call.peer] -= size
        return refused

    def _count_estimates(self, suspects: dict[Peer, list[Call]]) -> dict[Call, Error]:
        short = self.budget.used > _ROOM_TO_STALL * self.budget.limit
        for peer in suspects:
            peer.hold(0)
        refused = {}
        # The room goes first to the uploads that make progress, and of those to the oldest.
        for peer in sorted(suspects, key=lambda p: (not p.inflow.moving, -p.inflow.stalled)):
            rounds, streams = peer.inflow.stalled, suspects[peer][0].listening is not None
            if streams and not rounds:  # It has finished a message since the last round.
                continue
            size = min(peer.inflow.unfinished, len(suspects[peer]) * self._max_message)
            slow = rounds >= SLOW
            overdue = self._overdue(rounds) if streams and slow and short else None
            room = _ROOM_TO_READ_SLOWLY if slow else _ROOM_TO_READ
            if error := overdue or self._no_room_for(size, room):
                refused.update({call: copy_of(error) for call in suspects[peer]})
            else:
                peer.hold(size)
        return refused

    def _overdue(self, rounds: int) -> Error | None:
        if (rounds - 1) * ROUND < self._read_timeout:
            return None
        return TooSlow(f"the request did not arrive within {self._read_timeout:g} s")

    def _no_room_for(self, size: int, share: float) -> Error | None:
        if not size or self.budget.used + size <= share * self.budget.limit:
            return None
        return Overloaded("the server has no room for one more slow upload. Try again later.")


def _suspects(calls: list[Call]) -> dict[Peer, list[Call]]:
    """For each connection, the calls that its unfinished messages are charged to.

    Which of them has stalled cannot be told, so they fare alike. A request that has been awaited
    for a whole round is suspected before any stream.
    """
    requests: dict[Peer, list[Call]] = {}
    streams: dict[Peer, list[Call]] = {}
    excused = set()  # These connections have another reason for bytes that we have not read.
    for call in calls:
        if call.listening:
            streams.setdefault(call.peer, []).append(call)
        if call.state == "reading" and 1 < call.rounds < SLOW:
            requests.setdefault(call.peer, []).append(call)
        elif call.state == "writing" or not (call.listening or call.read_all):
            excused.add(call.peer)
    return {peer: own for peer, own in (streams | requests).items() if peer not in excused}
