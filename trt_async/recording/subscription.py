"""Live events for the application."""

from collections import deque
from collections.abc import Callable
from typing import Self

import anyio
import anyio.lowlevel

from trt_async.errors import InvalidInput
from trt_async.events import Event, Gap
from trt_async.runtime.loop import Loop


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
        self._arrival = anyio.Event()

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
        await anyio.lowlevel.checkpoint()
        while True:
            ended = self._ended  # Read first: whatever came before the end is then in sight.
            if self._events:
                return self._events.popleft()
            if missed := self._missed - self._told:
                self._told += missed
                return Gap(missed, "this reader fell behind")
            if ended:
                raise StopAsyncIteration
            if self._arrival.is_set():
                self._arrival = anyio.Event()
            await self._arrival.wait()

    # These two may run on any thread.

    def _offer(self, events: list[Event]) -> None:
        # Nothing is taken until a gap has been read, so the gap is where the loss was.
        room = self._capacity - len(self._events) if self._missed == self._told else 0
        self._events.extend(events[:room])
        self._missed += len(events[room:])
        self._loop.soon(self._wake)

    def _end(self) -> None:
        self._ended = True
        self._loop.soon(self._wake)

    def _wake(self) -> None:
        self._arrival.set()
