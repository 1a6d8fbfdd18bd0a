"""Bounds the memory that an ensemble's steps fill, which the server's budget does not see.

A 10 KB image may become 5 MB in the first step, and then queue for the second. By then it is too
late to wait. So requests wait before their first step, and fewer run at once if steps give more.
"""

from collections.abc import Collection

import anyio

_BYTES = 512 << 20  # For the largest step's outputs, over all of the requests that run.
_AT_FIRST = 64  # Requests, until there has been an answer.
_FEWEST = 2  # So that two steps can still overlap.
_FADING = 0.95  # With each answer, so that one vast tensor is soon forgotten.


class Admission:
    def __init__(self) -> None:
        self._limiter = anyio.CapacityLimiter(_AT_FIRST)
        self._largest = 1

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

    def has_room(self, count: int) -> bool:
        return self._limiter.available_tokens >= count

    def enter_all(self, runs: Collection[object]) -> None:
        """There must be room for them."""
        for run in runs:
            self._limiter.acquire_on_behalf_of_nowait(run)

    def leave(self, run: object) -> None:
        self._limiter.release_on_behalf_of(run)

    def note_step(self, size: int) -> None:
        """The limit can only fall here, since a later step may give more."""
        if size > self._largest:
            self._largest = size
            self._limiter.total_tokens = min(self._limiter.total_tokens, self._room())

    def note_answer(self, largest: int, count: int = 1) -> None:
        """``largest`` is the most that any step of so many requests gave."""
        self._largest = max(int(self._largest * _FADING**count), largest, 1)
        self._limiter.total_tokens = self._room()

    def _room(self) -> int:
        return max(_BYTES // self._largest, _FEWEST)
