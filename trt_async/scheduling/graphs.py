"""Which buckets get a CUDA graph.

The buckets with graphs are a least-frequently-used cache with an admission test, as in TinyLFU. A
graph costs a context, which is slow to make and to destroy. So a newcomer has to be used often, and
twice as often as the bucket that it replaces, and buckets in equal use never trade places.
"""

from collections.abc import Callable

from trt_async.errors import Error, OutOfMemory, Uncapturable
from trt_async.scheduling.work import Bucket

SIGHTINGS = 3  # A bucket may get a graph once it has run this many times.
#: A bucket needs this many recent uses to evict another. All counts of uses are halved
#: whenever there have been this many misses for each place in the cache.
CHALLENGE = 32
ATTEMPTS = 3  # A capture is tried this many times, since its sample inputs may be at fault.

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
        if now >= self.until:  # Several refusals during one wait count as one.
            self.until = now + self._wait
            self._wait *= 2


class GraphPolicy:
    def __init__(
        self,
        capacity: int,
        decline: Callable[[str], None],
        evict: Callable[[Bucket], None],
    ) -> None:
        self._capacity = capacity
        self._decline = decline
        self._evict = evict
        self._admitted: dict[Bucket, None] = {}  # In order, so that ties are broken alike.
        self._candidates: set[Bucket] = set()
        self._misses = 0  # Misses by candidates, since the uses were last halved.
        self._failures: dict[Bucket, int] = {}
        self._proven = False  # The model has been captured at least once.
        self._backoff = Backoff()

    def has_admitted(self, bucket: Bucket) -> bool:
        return bucket in self._admitted

    def is_on_its_way(self, bucket: Bucket) -> bool:
        """Whether a bucket has a graph or may still get one, and so has not been refused."""
        undecided = bucket.uses < SIGHTINGS
        return (undecided or self.has_admitted(bucket)) and bucket not in self._failures

    def missed(self, bucket: Bucket) -> None:
        """A batch has run without the graph of the bucket that fits it."""
        if self._capacity and not self.has_admitted(bucket):
            self._candidates.add(bucket)
            self._misses += 1
            if (window := CHALLENGE * self._capacity) <= self._misses or (
                len(self._candidates) >= _REMEMBERED
            ):
                for each in self._candidates.union(self._admitted):
                    each.uses = min(each.uses, window) // 2
                self._candidates = {each for each in self._candidates if each.uses}
                self._misses = 0

    def wants(
        self, bucket: Bucket, now: float, *, expected: bool = False, may_evict: bool = False
    ) -> bool:
        """Whether to make a graph for this bucket, on an instance that has none for it.

        An ``expected`` bucket, such as a warm-up's, need not have been used yet.
        """
        if not self._capacity or self._failures.get(bucket, 0) >= ATTEMPTS:
            return False
        if not expected and now < self._backoff.until:
            return False
        if bucket not in self._admitted:
            if bucket.uses < SIGHTINGS and not expected:
                return False
            full = len(self._admitted) >= self._capacity
            if full and not (may_evict and self._make_way(bucket)):
                self._decline(f"the cache is full, with {self._capacity} shapes")
                return False
            self._admitted[bucket] = None
            self._candidates.discard(bucket)
        return True

    def _make_way(self, bucket: Bucket) -> bool:
        if bucket.uses < CHALLENGE:
            return False
        coldest = min(self._admitted, key=lambda each: each.uses)
        if bucket.uses <= 2 * coldest.uses:
            return False
        del self._admitted[coldest]
        self._evict(coldest)
        return True

    def captured(self) -> None:
        self._proven = True

    def failed(self, bucket: Bucket, error: Error, now: float) -> None:
        if isinstance(error, OutOfMemory):
            self.lacked_memory(error, now)
            return
        if len(self._failures) >= _REMEMBERED:
            self._failures.clear()
        self._failures[bucket] = self._failures.get(bucket, 0) + 1
        if isinstance(error, Uncapturable):
            self._failures[bucket] = ATTEMPTS
            # No capture has ever worked, so the model is at fault, not this shape.
            if not self._proven:
                self._capacity = 0
        self._decline(str(error))

    def lacked_memory(self, error: Error, now: float) -> None:
        self._backoff.refused(now)
        self._decline(str(error))
