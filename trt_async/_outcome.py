"""How a piece of work on one thread ended, for whoever waits on another."""

import contextlib
from collections.abc import Callable

from trt_async.errors import Error


class Outcome:
    """Like a future with no result. It has no lock that an interrupt could leave held.

    ``done`` is set before the callbacks are taken, and read after one is added. So each runs, and
    only once, because ``list.pop`` is atomic.
    """

    def __init__(self) -> None:
        self.done = False
        self.error: Error | None = None
        self._callbacks: list[Callable[[], object]] = []

    def set(self, error: Error | None = None) -> None:
        self.error, self.done = error, True
        self._call()

    def add_callback(self, callback: Callable[[], object]) -> None:
        """It runs on the thread that sets the outcome or, if that has happened, on this one."""
        self._callbacks.append(callback)
        if self.done:
            self._call()

    def remove_callback(self, callback: Callable[[], object]) -> None:
        with contextlib.suppress(ValueError):
            self._callbacks.remove(callback)

    def _call(self) -> None:
        while True:
            try:
                callback = self._callbacks.pop(0)
            except IndexError:
                return
            callback()
