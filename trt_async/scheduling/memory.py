"""Chooses what to free, among all the engines of a harness, when an allocation fails.

Memory is freed by tasks, so whoever needs it waits until those are over, and then tries again. A
request may evict spare instances, then graphs, then large buffers. A load or a warm-up may evict
only spare instances and buffers that no request has used, because running requests need the rest.
"""

from typing import Any

from trt_async.errors import Error, OutOfMemory, copy_of
from trt_async.scheduling.actions import Action, LaneEntry, Notify, Run
from trt_async.scheduling.instances import Instances


class Shortage:
    """The remedies that are left for one request. They are finite, so its retries end."""

    def __init__(self, own: Instances, engines: list[Instances]) -> None:
        others = [engine for engine in engines if engine is not own]
        self.retries = 8  # In the hope that spare instances or other memory have been freed.
        self.graphs = iter([own, *others])
        self.buffers = iter([*others, own])


class MemoryPolicy:
    def __init__(self, actions: list[Action]) -> None:
        self.engines: list[Instances] = []  # The instances of each open engine.
        #: The loads and warm-ups that are trying again. Meanwhile no engine adds an instance.
        self.claims: dict[Any, OutOfMemory] = {}
        self.freed_at = -float("inf")
        self._actions = actions
        self._waiting: list[Any] = []  # The claims that have not been told to go ahead.

    @property
    def settled(self) -> bool:
        return all(engine.settled for engine in self.engines)

    def make_room(self, own: Instances, batch: Run, error: OutOfMemory, now: float) -> bool:
        """Free memory for a batch on its engine's last instance. Return False if none is left."""
        request = batch.parts[0][0]
        shortage = request.shortage = request.shortage or Shortage(own, self.engines)
        if self._worth_retrying(error, batch.started, now) and shortage.retries:
            shortage.retries -= 1
            return True
        if any(engine.evict_graphs(error, now) for engine in shortage.graphs):
            return True
        # The requests of a batch can be run one by one instead.
        return not batch.parts[1:] and any(engine.evict_buffers(now) for engine in shortage.buffers)

    def claim(self, waiter: Any, error: OutOfMemory, tried: float, now: float) -> None:
        """Free memory for a load or a warm-up, whose waiter is then told to try again.

        If another try would not help, the waiter gets the error back instead.
        """
        for engine in () if error.vetoed else self.engines:
            engine.evict_provisional(now)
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
        """Call this whenever an engine may have settled."""
        if self._waiting:
            # An instance that was opening is spare too.
            self._close_spares(self.claims[self._waiting[0]], now)
            if self.settled:
                self.notify(None)

    def notify(self, error: Error | None) -> None:
        self._actions += [Notify(waiter, error and copy_of(error)) for waiter in self._waiting]
        self._waiting.clear()

    def _worth_retrying(self, error: OutOfMemory, tried: float, now: float) -> bool:
        self._close_spares(error, now)
        return not self.settled or self.freed_at > tried

    def _close_spares(self, error: OutOfMemory, now: float) -> None:
        # The engines that have the least choice go first, and the others join them if they can.
        staying = set[LaneEntry]()
        for engine in sorted(self.engines, key=lambda engine: len(engine.open)):
            if not engine.stopped:
                staying.add(engine.close_spares(staying, error, now))
