"""What the scheduler knows of a request and its shapes: ids, sizes and measured times."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Self

from msgspec import Struct, structs

from trt_async.scheduling.states import NEW, QUEUED, RequestState


class Limits(Struct, frozen=True):
    """The most that one engine may have of each."""

    lanes: int
    graphs: int
    max_batch: int
    max_queue: int
    max_queue_bytes: int
    size_class: int = 0  # Not a limit: engines of one class share their lanes.
    weights: int = 0  # Nor is this: the bytes that paging it out would free.
    audit: bool = False  # Nor this: whether its batches are audited.


class Bucket:
    """One size in which a group's batches run. An instance may have a CUDA graph for it."""

    def __init__(self, rows: int, shape: Hashable) -> None:
        self.rows = rows
        self.shape = shape  # Those of its inputs.
        self.seconds = 0.0  # A batch's time on an otherwise idle GPU, or 0 until it is measured.
        # The mean time that a batch of several requests also takes on the host.
        self.host_seconds = 0.0
        self.uses = 0  # Recent batches that it was the right size for.
        # Larger buckets that are used instead if they are faster.
        self.alternatives: tuple[Bucket, ...] = ()
        self.audits = 0  # Those that its batches have passed.
        self.until_audit = 0.0  # The batches to go, of which the last is due an audit.

    def steps_from(self, length: int) -> float:
        """How many steps in a row it can hold, of a sequence whose past has this length."""
        return 1

    def measured(self, seconds: float, *, alone: bool) -> None:
        """Other work can only slow a batch down, so only one that ran alone raises the figure."""
        known = self.seconds
        if 0 < known < seconds:
            if alone:
                self.seconds += (seconds - known if seconds < 2 * known else known) / 8
        elif seconds:
            self.seconds = seconds


class Group:
    """Requests that can share a batch. Without batching, a request counts as a whole batch."""

    has_state = False

    def __init__(self, buckets: tuple[Bucket, ...], capacity: int) -> None:
        self.buckets = buckets  # Smallest first. The last holds the capacity.
        self.capacity = capacity

    def bucket_for(self, rows: int, length: int = 0) -> Bucket:
        for bucket in self.buckets:
            if bucket.rows >= rows:
                break
        return bucket

    def larger(self, bucket: Bucket) -> Sequence[Bucket]:
        """The other buckets that can hold any batch that this bucket can, smallest first."""
        return self.buckets[self.buckets.index(bucket) + 1 :]

    def full(self, bucket: Bucket) -> Bucket:
        """The bucket that is like this one, but has the most rows."""
        return self.buckets[-1]

    def largest_first(self) -> Sequence[Bucket]:
        return self.buckets[::-1]


class StepGroup(Group):
    """A group of sequences' steps, with a set of buckets for each of several lengths of past.

    A step reads far more weights than inputs, so extra rows cost little, and the kernels for a
    larger batch can even be faster.
    """

    has_state = True

    def __init__(self, by_length: Mapping[int, tuple[Bucket, ...]], capacity: int) -> None:
        self.longest = max(by_length)
        super().__init__(by_length[self.longest], capacity)
        self._by_length = sorted(by_length.items())
        self._lengths = {b: length for length, buckets in self._by_length for b in buckets}
        for buckets in by_length.values():
            for index, bucket in enumerate(buckets):
                bucket.alternatives = buckets[index + 1 :]

    def bucket_for(self, rows: int, length: int = -1) -> Bucket:
        """If no length is given, the bucket is one of those for the longest past."""
        buckets = next((b for most, b in self._by_length if 0 <= length <= most), self.buckets)
        return next((bucket for bucket in buckets if bucket.rows >= rows), buckets[-1])

    def larger(self, bucket: Bucket) -> Sequence[Bucket]:
        return [
            other
            for other in self.largest_first()[::-1]
            if other.rows >= bucket.rows and self._lengths[other] >= self._lengths[bucket]
            if other is not bucket
        ]

    def full(self, bucket: Bucket) -> Bucket:
        return bucket.alternatives[-1] if bucket.alternatives else bucket

    def largest_first(self) -> Sequence[Bucket]:
        return sorted(self._lengths, key=lambda b: -b.rows * (self._lengths[b] + 1))


class Request(Struct, eq=False, gc=False):
    """The caller sets the first ten fields. The others belong to the scheduler."""

    id: int
    group: Group
    rows: int
    nbytes: int
    priority: int
    arrived: float
    deadline: float  # It expires if it has not started by then.
    length: int = 0  # For a step, the past that its bucket has to hold.
    #: It may stand for several like requests, which then have equal shares of its rows and bytes.
    count: int = 1
    steps: int = 1  # For a step, the most that one batch may take of its sequence, with this one.

    exempt: bool = False  # It came by ``submit_all``, and so is outside the queue's limits.
    state: RequestState = NEW
    started: float = 0.0
    alone: bool = False  # It must not share a batch.
    queued: bool = False  # Some of its rows are in the queue.
    next_row: int = 0  # The first row that has never been in a batch.
    retries: tuple[tuple[int, int], ...] = ()  # Parts to run again: first row, and rows.
    running: int = 0  # The number of batches that it is in.
    shortage: Any = None  # What is left to try, once it has been refused memory.
    #: The caller may set this before it reports a batch's end. If this request is answered, that
    #: one is submitted for the rest of its steps, with as long to start as this one had.
    following: Any = None

    def split(self, start: int, stop: int) -> Self:
        """Take out some of the requests that it stands for, but not all. It must not be running."""
        count = stop - start
        rows, nbytes = count * self.rows // self.count, count * self.nbytes // self.count
        self.count, self.rows = self.count - count, self.rows - rows
        self.nbytes -= nbytes
        part = structs.replace(self, count=count, rows=rows, nbytes=nbytes, queued=False)
        if self.next_row:
            self.next_row, part.next_row = self.rows, rows
        return part

    def is_late(self, now: float) -> bool:
        return self.deadline < now and self.state is QUEUED

    @property
    def is_padded(self) -> bool:
        """Whether its group is longer than it is."""
        return False

    @property
    def rows_left(self) -> int:
        return self.rows - self.next_row + sum(rows for _, rows in self.retries)


#: A request, the first of its rows that a batch has, and how many.
Part = tuple[Request, int, int]
