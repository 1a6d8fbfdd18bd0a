"""A timer that is never early by ``perf_counter``, which is what an engine's deadlines go by."""

import asyncio
from collections.abc import Callable
from time import perf_counter


class Timer:
    """The loop's clock is coarser, and an engine would ignore an expiry that came too soon."""

    __slots__ = ("_handle",)

    def __init__(self, seconds: float, callback: Callable[[], object]) -> None:
        self._handle: asyncio.TimerHandle | None = None
        self._call_at(perf_counter() + seconds, callback)

    def cancel(self) -> None:
        if self._handle:
            self._handle.cancel()

    def _call_at(self, deadline: float, callback: Callable[[], object]) -> None:
        if (left := deadline - perf_counter()) > 0:
            loop = asyncio.get_running_loop()
            self._handle = loop.call_later(left, self._call_at, deadline, callback)
        else:
            callback()
