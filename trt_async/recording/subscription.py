"""Live events for the application."""

import threading
from collections import deque
from collections.abc import Callable
from typing import Self

from trt_async._outcome import Outcome
from trt_async.errors import InvalidInput
from trt_async.events import Event, Gap
from trt_async.recording.loop import Loop


class Subscription:
    """An async context manager and iterator, which ends when the harness closes.

    A reader that falls ``capacity`` events behind misses the next ones, and gets a ``Gap`` in
    their place. That gap is its own: it has no ``seq``, and is not in the log.
    """

    def __init__(
        self,
        loop: Loop,
        capacity: int,
        subscribe: Callable[["Subscription"], None],
        unsubscribe: Callable[["Subscription"], None],
    ) -> None:
        self._loop = loop
        self._capacity = capacity
        self._subscribe = subscribe
        self._unsubscribe = unsubscribe
        self._events: deque[Event] = deque()
        self._missed = 0  # Only ``_offer`` adds to this. Each gap says how much of it is news.
        self._told = 0
        self._entered = False
        self._ended = False
        self._arrival = Outcome()
        self._reading = threading.Lock()  # Several threads may share a blocking subscription.

    async def __aenter__(self) -> Self:
        self._subscribe(self)
        self._entered = True
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._unsubscribe(self)
        self._end()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        if not self._entered:
            raise InvalidInput("subscribe first: async with harness.events() as events")
        await self._loop.checkpoint()
        while True:
            with self._reading:
                if self._arrival.done:
                    self._arrival = Outcome()
                # These are read first, so that whatever came before either is then in sight.
                arrival, ended = self._arrival, self._ended
                if self._events:
                    return self._events.popleft()
                if missed := self._missed - self._told:
                    self._told += missed
                    return Gap(missed, "this reader fell behind")
            if ended:
                raise StopAsyncIteration
            await self._loop.wait(arrival)

    # These two may run on any thread.

    def _offer(self, events: list[Event]) -> None:
        # Nothing is taken until a gap has been read, so the gap is where the loss was.
        room = self._capacity - len(self._events) if self._missed == self._told else 0
        self._events.extend(events[:room])
        self._missed += len(events[room:])
        self._arrival.set()

    def _end(self) -> None:
        self._ended = True
        self._arrival.set()
