"""Bounds the memory that an ensemble's steps fill, which the server's budget does not see.

A 10 KB image may become 5 MB in the first step, and then queue for the second. By then it is too
late to wait. So requests wait before their first step, and fewer run at once if steps give more.
"""

import math
from collections.abc import Iterable
from typing import Any

import anyio

_BYTES = 512 << 20  # For the largest step's outputs, over all of the requests that run.
_AT_FIRST = 64  # Requests, until a step has ended.
_FEWEST = 2  # So that two steps can still overlap.
_FADING = 0.95  # At the end of each request, so that one vast tensor is soon forgotten.


class Admission:
    def __init__(self) -> None:
        self._limiter = anyio.CapacityLimiter(_AT_FIRST)
        self._largest = 0

    @property
    def waiting(self) -> int:
        return self._limiter.statistics().tasks_waiting

    async def enter(self, run: object) -> None:
        try:
            self._limiter.acquire_on_behalf_of_nowait(run)  # This saves a turn of the loop.
            return
        except anyio.WouldBlock:
            pass
        await self._limiter.acquire_on_behalf_of(run)

    def leave(self, run: object) -> None:
        if self._largest:
            self._expect(math.ceil(self._largest * _FADING))
        self._limiter.release_on_behalf_of(run)

    def note(self, outputs: Iterable[Any]) -> None:
        """A step has given these."""
        if (size := max(sum([tensor.nbytes for tensor in outputs]), 1)) > self._largest:
            self._expect(size)

    def _expect(self, size: int) -> None:
        self._largest = size
        self._limiter.total_tokens = max(_BYTES // size, _FEWEST)
