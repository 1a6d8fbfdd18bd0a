"""Keeps heavy batches from all sharing the GPU at once.

Batches that share the GPU tend to end together, and it is then idle while the host prepares all of
their successors. Three heavy ones fill it, where two leave gaps. So each is launched at once, but
its stream waits for the last but two. They then end in order, and some are always queued.

This order is only for speed. No memory depends on it, so it is not on record.
"""

from collections import deque
from typing import Any

from trt_async.backends.base import Stream

AT_A_TIME = 3
_MUCH_LONGER = 2  # A batch does not wait for one that takes over this many times as long.


class Overlap:
    """Safe from any thread. A mark is made before anything waits for it, so no waits can cycle."""

    def __init__(self) -> None:
        self._ends: deque[tuple[Any, float]] = deque(maxlen=AT_A_TIME)  # With each one's seconds.

    def wait_for_turn(self, stream: Stream, seconds: float) -> None:
        if len(self._ends) == AT_A_TIME:
            end, its_seconds = self._ends[0]
            if its_seconds <= _MUCH_LONGER * seconds:
                stream.follow(end)

    def launched(self, stream: Stream, seconds: float) -> None:
        self._ends.append((stream.mark(), seconds))
