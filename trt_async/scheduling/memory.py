"""Chooses what to free, among all the engines of a harness, when an allocation fails.

Memory is freed by tasks, so whoever needs it waits until those are over, and then tries again. A
request may evict spare instances, then weights (``paging.py``), then graphs, then large buffers. A
load or a warm-up may evict only the first two, and buffers that no request has used or whose
engines are paged out, because running requests need the rest.

A request that evicts buffers has the *turn*: other engines start no batch until it has been tried
again, or they would take that memory back first.
"""

from typing import Any, NamedTuple

from trt_async.errors import Error, OutOfMemory, copy_of
from trt_async.scheduling.actions import Action, LaneEntry, Notify
from trt_async.scheduling.instances import Instances
from trt_async.scheduling.work import Request


class Shortage:
    """The remedies that are left for one request. They are finite, so its retries end."""

    def __init__(self, own: Instances, engines: list[Instances]) -> None:
        others = [engine for engine in engines if engine is not own]
        self.retries = 8  # In the hope that spare instances or other memory have been freed.
        self.graphs = iter([own, *others])
        self.buffers = iter([*others, own])


class Turn(NamedTuple):
    engine: int
    request: Request


class MemoryPolicy:
    def __init__(self, actions: list[Action]) -> None:
        self.engines: list[Instances] = []  # The instances of each open engine.
        #: The loads and warm-ups that are trying again. Meanwhile no engine adds an instance.
        self.claims: dict[Any, OutOfMemory] = {}
        self.loads: set[int] = set()  # The engines that have begun to take memory, as they load.
        self.loads_begun = 0
        self.freed_at = -float("inf")
        self.turn: Turn | None = None
        self._actions = actions
        self._waiting: list[Any] = []  # The claims that have not been told to go ahead.

    @property
    def settled(self) -> bool:
        return all(engine.settled for engine in self.engines)

    def retry(self, shortage: Shortage, error: OutOfMemory, tried: float, now: float) -> bool:
        """Close the spare instances. Return whether to try again, once everything has settled."""
        if worth_it := self._worth_retrying(error, tried, now) and shortage.retries > 0:
            shortage.retries -= 1
        return worth_it

    def evict_graphs(self, shortage: Shortage, error: OutOfMemory, now: float) -> bool:
        """Free one engine's. Return False if none are left. So with ``evict_buffers``."""
        return any(engine.evict_graphs(error, now) for engine in shortage.graphs)

    def evict_buffers(self, shortage: Shortage, now: float) -> bool:
        return any(engine.evict_buffers(now) for engine in shortage.buffers)

    def is_anothers_turn(self, engine: int) -> bool:
        return self.turn is not None and self.turn.engine != engine

    def claim(self, waiter: Any, error: OutOfMemory, tried: float, now: float) -> None:
        """Free memory for a load or a warm-up, whose waiter is then told to try again.

        If another try would not help, the waiter gets the error back instead.
        """
        for engine in () if error.vetoed else self.engines:
            engine.evict_provisional(now)
        crowded = bool(self.loads or self.claims)  # What those take may soon be paged out.
        if error.vetoed or not (self._worth_retrying(error, tried, now) or crowded):
            self._actions.append(Notify(waiter, error))
        else:
            self.claims[waiter] = error
            self._waiting.append(waiter)

    def release(self, waiter: Any) -> None:
        self.claims.pop(waiter, None)
        if waiter in self._waiting:
            self._waiting.remove(waiter)

    def review(self, now: float) -> None:
        """Call this whenever an engine may have settled, or a load or a claim has ended.

        A claim goes ahead alone, since loads that each fit could otherwise keep each other out.
        """
        if self._waiting:
            # An instance that was opening is spare too.
            self.close_spares(self.claims[self._waiting[0]], now)
            if self.settled and not self.loads and len(self._waiting) == len(self.claims):
                self._actions.append(Notify(self._waiting.pop(0)))

    def fail(self, fault: Error) -> None:
        self._actions += [Notify(waiter, copy_of(fault)) for waiter in self._waiting]
        self._waiting.clear()

    def _worth_retrying(self, error: OutOfMemory, tried: float, now: float) -> bool:
        self.close_spares(error, now)
        return not self.settled or self.freed_at > tried

    def close_spares(self, error: OutOfMemory, now: float) -> bool:
        """Return whether there were any."""
        had_spares = any(engine.open[1:] and not engine.stopped for engine in self.engines)
        # The engines that have the least choice go first, and the others join them if they can.
        staying = set[LaneEntry]()
        for engine in sorted(self.engines, key=lambda engine: len(engine.open)):
            if not engine.stopped:
                staying.add(engine.close_spares(staying, error, now))
        return had_spares
