"""Which buckets get a CUDA graph."""

from collections import Counter
from collections.abc import Callable, Hashable

from trt_async.errors import Error, OutOfMemory, Uncapturable
from trt_async.scheduling.work import Bucket

SIGHTINGS = 3  # A bucket recurs once it has run this often.
ATTEMPTS = 3  # Another thread can spoil a capture, so one failure does not condemn a bucket.
VARIANTS = 8  # Of one shape, which differ in where the tensors are and which outputs are wanted.

_REMEMBERED = 4096


class Backoff:
    """When memory that was refused may be asked for again.

    Each refusal doubles the wait. Contexts are slow to make and to destroy, so under lasting
    pressure they must not be made and given up again at a steady rate.
    """

    FIRST = 5.0
    FORGIVEN = 3600.0  # A refusal this long after the last wait is a new shortage.

    def __init__(self) -> None:
        self._wait = self.FIRST
        self.until = -float("inf")

    def refused(self, now: float) -> None:
        if now > self.until + self.FORGIVEN:
            self._wait = self.FIRST
        if now >= self.until:  # Several in one wait are one shortage.
            self.until = now + self._wait
            self._wait *= 2


class GraphPolicy:
    """Admits up to ``capacity`` shapes, for good: to trade them would churn contexts."""

    def __init__(self, capacity: int, decline: Callable[[str], None]) -> None:
        self._capacity = capacity
        self._decline = decline
        self._admitted: dict[Hashable, set[Bucket]] = {}
        self._sightings: Counter[Bucket] = Counter()
        self._failures: Counter[Bucket] = Counter()
        self._backoff = Backoff()

    def wants(self, bucket: Bucket, now: float, *, expected: bool = False) -> bool:
        """Called for a bucket that has no graph. ``expected`` means that it will recur."""
        if not self._capacity or self._failures[bucket] >= ATTEMPTS:
            return False
        variants = self._admitted.get(bucket.shape, set())
        if bucket not in variants:
            if len(self._sightings) >= _REMEMBERED:
                self._sightings.clear()
            self._sightings[bucket] += 1
            if self._sightings[bucket] < SIGHTINGS and not expected:
                return False
            if len(variants) >= VARIANTS:
                self._decline(f"one shape has graphs for {VARIANTS} placements of its tensors")
                return False
            if not variants and len(self._admitted) >= self._capacity:
                self._decline(f"the cache is full, with {self._capacity} shapes")
                return False
            self._admitted[bucket.shape] = variants | {bucket}
        return expected or now >= self._backoff.until

    def failed(self, bucket: Bucket, error: Error, now: float) -> None:
        if isinstance(error, OutOfMemory):
            self.evicted(error, now)
            return
        if isinstance(error, Uncapturable):
            self._capacity = 0
        self._failures[bucket] += 1
        self._decline(str(error))

    def evicted(self, error: Error, now: float) -> None:
        self._backoff.refused(now)
        self._decline(str(error))
