"""What becomes of a batch that has failed: whether it runs again, and what it waits for first."""

from math import inf

from trt_async.errors import CallbackError, Error, OutOfMemory, Uncapturable
from trt_async.scheduling.actions import Action, Run, Split
from trt_async.scheduling.memory import MemoryPolicy, Shortage, Turn
from trt_async.scheduling.paging import Need, Paging
from trt_async.scheduling.residence import Residence
from trt_async.scheduling.states import ACCEPT, QUEUED, REQUEST, STARTED
from trt_async.scheduling.work import Part, Request


class Recovery:
    """For one engine."""

    def __init__(
        self, residence: Residence, memory: MemoryPolicy, paging: Paging, actions: list[Action]
    ) -> None:
        self.paused = False  # The engine waits for memory to be freed.
        self._residence = residence
        self._instances = residence.instances
        self._memory = memory
        self._paging = paging
        self._actions = actions

    def requeue(self, batch: Run, error: Error, now: float) -> bool:
        """Put its requests back in the queue. Return False if they are to fail instead."""
        instances, again, alone = self._instances, False, False
        if not (instances.stopped or batch.final):
            if isinstance(error, OutOfMemory) and not error.vetoed:
                again = self._make_room(batch, error, now)
            elif isinstance(error, Uncapturable) and batch.bucket in batch.instance.graphs:
                instances.give_up_graph(batch.bucket, error, now)
                again = True
            # Running each request alone shows which of them caused the failure.
            several = batch.parts[1:] or batch.parts[0][0].count > 1
            if not again and several and not isinstance(error, CallbackError):
                again = alone = True
                batch.parts[:] = [one for part in batch.parts for one in self._unbundle(part)]
        if not again:
            self._paging.release(Need.BATCH, self._residence)
            return False
        self._put_back(batch.parts, alone=alone)
        if isinstance(error, OutOfMemory):
            self._let_expire(batch.parts, now)
        return True

    def keep_first(self, batch: Run) -> None:
        """Leave one request in a batch that has not run, and queue the others to run alone."""
        first, *others = [one for part in batch.parts for one in self._unbundle(part)]
        batch.parts[:] = [first]
        self._put_back(others, alone=True)

    def _put_back(self, parts: list[Part], *, alone: bool) -> None:
        for request, first, rows in reversed(parts):
            request.running -= 1
            if request.state is STARTED:
                request.alone |= alone
                request.retries += ((first, rows),)
                self._residence.queue.add(request, rows, first=True)

    def review(self) -> None:
        """No more memory is being freed, unless by paging, or else another engine has the turn."""
        is_short = self.paused and self._paging.is_short(Need.BATCH, self._residence)
        self.paused = is_short or self._memory.is_anothers_turn(self._residence.engine)

    def has_had_turn(self, request: Request) -> bool:
        """Whether the others may go on. They wait only while it runs, or is the next to."""
        residence = self._residence
        if request.state not in (QUEUED, STARTED):
            return True
        if request.running:
            return False
        return not (
            residence.is_resident
            and residence.queue.order.first() is request
            and not self._paging.is_short(Need.BATCH, residence)
        )

    def _unbundle(self, part: Part) -> list[Part]:
        last, first, rows = part
        rows //= last.count
        others = [last.split(0, 1) for _ in range(last.count - 1)]
        self._actions += [Split(self._residence.engine, last, other) for other in others]
        return [(request, first, rows) for request in (*others, last)]

    def _make_room(self, batch: Run, error: OutOfMemory, now: float) -> bool:
        instances, memory, request = self._instances, self._memory, batch.parts[0][0]
        if instances.open != [batch.instance]:
            instances.close(batch.instance, error, now)
            return True
        instances.refused_memory(now)
        if memory.is_anothers_turn(engine := self._residence.engine):
            return True  # It is paused, and its own remedies are kept for its own turn.
        shortage = request.shortage = request.shortage or Shortage(instances, memory.engines)
        is_alone = not batch.parts[1:]  # Otherwise its requests can still be run one by one.
        self.paused = (
            memory.retry(shortage, error, batch.started, now)
            or self._paging.claim(Need.BATCH, self._residence, error, request.arrived)
            or memory.evict_graphs(shortage, error, now)
        )
        if is_alone and not self.paused and memory.evict_buffers(shortage, now):
            self.paused, memory.turn = True, Turn(engine, request)
        if is_alone and not self.paused:
            self.paused = self._paging.await_load(self._residence, request.arrived)
            request.shortage = None  # The load's end may bring new remedies.
        return self.paused

    def _let_expire(self, parts: list[Part], now: float) -> None:
        """A request that was refused memory has not run, and may now have long to wait.

        One that is late already is still tried again, unless that has to wait for paging.
        """
        least = -inf if self._paging.is_short(Need.BATCH, self._residence) else now
        for request, _, rows in parts:
            if request.state is STARTED and rows == request.rows and least < request.deadline < inf:
                request.state, request.retries = REQUEST[request.state, ACCEPT], ()
                request.started = request.next_row = request.nbytes = 0
