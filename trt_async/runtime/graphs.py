"""Which shapes get a CUDA graph."""

import time
from collections import Counter
from collections.abc import Callable

from trt_async.errors import Error, OutOfMemory
from trt_async.execution.lane import Uncapturable
from trt_async.tensors.layout import Layout

SIGHTINGS = 3  # A shape recurs once it has run this often.
ATTEMPTS = 3  # Another thread can spoil a capture, so one failure does not condemn a shape.

_REMEMBERED_SHAPES = 4096


class Backoff:
    """When memory that was refused may be asked for again.

    Each refusal doubles the wait. Contexts are slow to make and to destroy, so under lasting
    pressure they must not be made and given up again at a steady rate.
    """

    FIRST = 5.0
    FORGIVEN = 3600.0  # A refusal this long after the last wait is a new shortage.

    def __init__(self) -> None:
        self._wait = self.FIRST
        self._until = 0.0

    @property
    def over(self) -> bool:
        return time.monotonic() >= self._until

    def refused(self) -> None:
        now = time.monotonic()
        if now > self._until + self.FORGIVEN:
            self._wait = self.FIRST
        if now >= self._until:  # Several in one wait are one shortage.
            self._until = now + self._wait
            self._wait *= 2


class GraphPolicy:
    """Admits up to ``capacity`` shapes, for good: to trade them would churn contexts."""

    def __init__(self, capacity: int, decline: Callable[[str], None]) -> None:
        self._capacity = capacity
        self._decline = decline
        self._admitted: set[object] = set()
        self._sightings: Counter[object] = Counter()
        self._failures: Counter[object] = Counter()
        self._backoff = Backoff()
        self._impossible = capacity == 0

    def wants(self, layout: Layout, *, expected: bool = False) -> bool:
        """Called for a layout that ran with no graph. ``expected`` means that it will recur."""
        key = layout.key
        if self._impossible or self._failures[key] >= ATTEMPTS:
            return False
        if key not in self._admitted:
            if len(self._sightings) >= _REMEMBERED_SHAPES:
                self._sightings.clear()
            self._sightings[key] += 1
            if self._sightings[key] < SIGHTINGS and not expected:
                return False
            if len(self._admitted) >= self._capacity:
                self._decline(f"the cache is full, with {self._capacity} shapes")
                return False
            self._admitted.add(key)
        return self._backoff.over

    def failed(self, key: object, error: Error) -> None:
        if isinstance(error, Uncapturable):
            self._impossible = True
        elif isinstance(error, OutOfMemory):
            self._backoff.refused()
        else:
            self._failures[key] += 1
        self._decline(str(error))
