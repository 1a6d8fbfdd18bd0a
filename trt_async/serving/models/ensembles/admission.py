"""Bounds the memory that an ensemble's steps fill, which the server's budget does not see.

A 10 KB image may become 5 MB in the first step, and then queue for the second. By then it is too
late to wait. So requests wait before their first step, and fewer run at once if steps give more.
"""

from collections.abc import Mapping
from itertools import count
from typing import Any

import anyio
from sortedcontainers import SortedDict

from trt_async.errors import Expired

_BYTES = 512 << 20  # For the largest step's outputs, over all of the requests that run.
_AT_FIRST = 64  # Requests, until there has been an answer.
_FEWEST = 2  # So that two steps can still overlap.
_FADING = 0.95  # With each answer, so that one vast tensor is soon forgotten.


class Room:
    """A semaphore that lets the most urgent waiter in first. Nobody waits while any is free."""

    def __init__(self, size: int) -> None:
        self.free = size  # It is negative if the room has shrunk.
        self._waiters: SortedDict[tuple[int, int], anyio.Event] = SortedDict()
        self._arrivals = count()

    @property
    def waiting(self) -> int:
        return len(self._waiters)

    async def enter(self, priority: int, timeout_us: int) -> None:
        if self.free > 0:
            self.free -= 1
            return
        place, seconds = (priority, next(self._arrivals)), timeout_us / 1e6
        self._waiters[place] = turn = anyio.Event()
        try:
            with anyio.move_on_after(seconds or None):
                await turn.wait()
        except BaseException:
            if turn.is_set():
                self.leave()
            raise
        finally:
            self._waiters.pop(place, None)
        if not turn.is_set():
            raise Expired(f"the request found no room in the ensemble within {seconds:g} s")

    def leave(self, requests: int = 1) -> None:
        self.free += requests
        while self._waiters and self.free > 0:
            self.free -= 1
            self._waiters.popitem(0)[1].set()


class Admission(Room):
    def __init__(self) -> None:
        super().__init__(_AT_FIRST)
        self._size = _AT_FIRST
        self._largest = 1

    def note_step(self, outputs: Mapping[str, Any]) -> int:
        """Return their bytes. The limit can only fall here, since a later step may give more."""
        if (size := sum([tensor.nbytes for tensor in outputs.values()])) > self._largest:
            self._largest = size
            self._resize(min(self._size, self._fitting()))
        return size

    def note_answer(self, largest: int, count: int = 1) -> None:
        """``largest`` is the most that any step of so many requests gave."""
        self._largest = max(int(self._largest * _FADING**count), largest, 1)
        self._resize(self._fitting())

    def _fitting(self) -> int:
        return max(_BYTES // self._largest, _FEWEST)

    def _resize(self, size: int) -> None:
        more, self._size = size - self._size, size
        self.leave(more)
