"""Chooses what to free, among all the engines of a harness, when an allocation fails.

Memory is freed by the lanes' tasks, so whoever needs it waits until those are over, and then tries
again. A request may evict spare lanes, then graphs, then large buffers. A load or a warm-up may
evict only spare lanes and buffers that no request has used, because running requests need the rest.
"""

from typing import Any

from trt_async.errors import Error, OutOfMemory, copy_of
from trt_async.scheduling.actions import Action, Notify, Run
from trt_async.scheduling.lanes import LanePool


class Shortage:
    """The remedies that are left for one request. They are finite, so its retries end."""

    def __init__(self, own: LanePool, pools: list[LanePool]) -> None:
        others = [pool for pool in pools if pool is not own]
        self.patience = 8  # Retries in the hope that spare lanes or other memory have been freed.
        self.graphs = iter([own, *others])
        self.buffers = iter([*others, own])


class MemoryPolicy:
    def __init__(self, actions: list[Action]) -> None:
        self.pools: list[LanePool] = []  # There is one for each open engine.
        #: The loads and warm-ups that are trying again. Meanwhile no engine adds a lane.
        self.claims: dict[Any, OutOfMemory] = {}
        self.freed_at = -float("inf")
        self._actions = actions
        self._waiting: list[Any] = []  # The claims that have not been told to go ahead.

    @property
    def settled(self) -> bool:
        return all(pool.settled for pool in self.pools)

    def make_room(self, own: LanePool, batch: Run, error: OutOfMemory, now: float) -> bool:
        """Free memory for a batch on its engine's last lane. Return False if nothing is left."""
        request = batch.parts[0][0]
        shortage = request.shortage = request.shortage or Shortage(own, self.pools)
        if self._worth_retrying(error, batch.started, now) and shortage.patience:
            shortage.patience -= 1
            return True
        if any(pool.evict_graphs(error, now) for pool in shortage.graphs):
            return True
        # The requests of a batch can be run one by one instead.
        return not batch.parts[1:] and any(pool.evict_buffers(now) for pool in shortage.buffers)

    def claim(self, waiter: Any, error: OutOfMemory, tried: float, now: float) -> None:
        """Free memory for a load or a warm-up, whose waiter is then told to try again.

        If another try would not help, the waiter gets the error back instead.
        """
        for pool in () if error.vetoed else self.pools:
            pool.evict_provisional(now)
        if error.vetoed or not self._worth_retrying(error, tried, now):
            self._actions.append(Notify(waiter, error))
        else:
            self.claims[waiter] = error
            self._waiting.append(waiter)

    def release(self, waiter: Any) -> None:
        self.claims.pop(waiter, None)
        if waiter in self._waiting:
            self._waiting.remove(waiter)

    def review(self, now: float) -> None:
        """Call this whenever a pool may have settled."""
        if self._waiting:
            for pool in self.pools:  # A lane that was opening is spare too.
                pool.close_spare_lanes(self.claims[self._waiting[0]], now)
            if self.settled:
                self.notify(None)

    def notify(self, error: Error | None) -> None:
        self._actions += [Notify(waiter, error and copy_of(error)) for waiter in self._waiting]
        self._waiting.clear()

    def _worth_retrying(self, error: OutOfMemory, tried: float, now: float) -> bool:
        for pool in self.pools:
            pool.close_spare_lanes(error, now)
        return not self.settled or self.freed_at > tried
