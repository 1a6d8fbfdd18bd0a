"""Which rows make up the next batch, and whether it is worth starting before it is full.

Both follow from each bucket's measured time, so they adapt to the model and to the GPU.
"""

from collections.abc import Iterable
from typing import NamedTuple

from trt_async.scheduling.actions import Run
from trt_async.scheduling.queue import PriorityQueue
from trt_async.scheduling.work import Bucket, Group, Part, Request

#: A batch that is not full starts only while the running batches need less than this many GPUs.
#: Past that, another small batch would only slow the others, and waiting lets it fill.
DEMAND = 1.0
UNMEASURED = 0.5  # The share that a bucket is taken to need until it has been timed.


def share_of_gpu(group: Group, bucket: Bucket) -> float:
    """The share of the GPU that a batch keeps busy: its rows a second, over a full batch's."""
    full = group.full(bucket)
    if not (bucket.seconds and full.seconds):
        return UNMEASURED
    rate = bucket.rows / (bucket.seconds + bucket.host_seconds)
    return min(rate * full.seconds / full.rows, 1.0)


def move_to_fastest(batch: Run) -> None:
    """Move a batch to a larger bucket, if its instance has that graph and it is clearly faster."""
    best, graphs = batch.bucket, batch.instance.graphs
    for other in best.alternatives:
        if 0 < other.seconds < 0.9 * best.seconds and other in graphs:
            best = other
    if best is not batch.bucket:
        batch.fitting, batch.bucket = batch.bucket, best
        best.uses += 1


def has_room(in_flight: Iterable[tuple[Group, Bucket]]) -> bool:
    return sum(share_of_gpu(*batch) for batch in in_flight) < DEMAND


def rows_to_take(group: Group, waiting: int) -> int:
    """Take all the waiting rows, unless a smaller bucket with no padding has more throughput."""
    if waiting >= group.capacity:
        return group.capacity
    padded = group.bucket_for(waiting)
    index = group.buckets.index(padded)
    smaller = group.buckets[index - 1]
    if index and smaller.seconds and smaller.rows * padded.seconds > waiting * smaller.seconds:
        return smaller.rows
    return waiting


class Choice(NamedTuple):
    parts: list[Part]
    rows: int  # This includes the rows that were already taken.
    express: bool  # It left out less urgent rows, so as to end sooner.
    expired: list[Request]  # These would have been in the batch, but their deadlines have passed.


def choose(
    waiting: PriorityQueue, head: Request, taken: int, room: int, now: float, *, express: bool
) -> Choice:
    """Choose the rest of a batch that begins with ``head`` and has ``taken`` rows so far.

    The queue is not changed. An ``express`` batch takes less urgent rows only where it would
    otherwise have padding.
    """
    group, shortened = head.group, False
    parts: list[Part] = []
    expired: list[Request] = []
    for request in waiting:
        if request.is_late(now):
            expired.append(request)
            continue
        if express and request.priority != head.priority and not shortened:
            shortened, room = True, min(room, group.bucket_for(taken).rows)
        if request.retries:
            first, rows = request.retries[0]
        else:
            first, rows = request.next_row, request.rows - request.next_row
            if request.rows > group.capacity:  # Only a request that must be split ever is.
                rows = min(rows, room - taken)
        if taken and (not rows or taken + rows > room or request.alone):
            break
        parts.append((request, first, rows))
        taken += rows
        if request.alone or taken >= room or request.retries[1:]:
            break
    return Choice(parts, taken, shortened and taken < group.capacity, expired)
