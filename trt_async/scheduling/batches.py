"""Which rows make up an engine's next batch, and which bucket holds them.

Both follow from each bucket's measured time, so they adapt to the model and to the GPU.
"""

from collections.abc import Collection
from typing import NamedTuple

from trt_async.scheduling.actions import Run
from trt_async.scheduling.endings import Endings
from trt_async.scheduling.queue import PriorityQueue, Queue
from trt_async.scheduling.starts import overtakes
from trt_async.scheduling.states import QUEUED, REQUEST, RUN, STARTED
from trt_async.scheduling.work import Bucket, Group, Part, Request


class Batcher:
    def __init__(self, queue: Queue, running: Collection[Run], endings: Endings) -> None:
        self._queue = queue
        self._running = running
        self._endings = endings
        # The id of the first request that an express batch left out.
        self._passed_over: int | None = None

    def take(self, head: Request, now: float, *, alone: bool) -> tuple[list[Part], Bucket, bool]:
        """Take a batch from the queue. It begins with ``head``, which must not have expired.

        With ``alone``, it has no other request.
        """
        queue, running = self._queue, self._running
        # An express batch leaves out less urgent requests, so with many priorities no batch would
        # be full. Therefore only one express batch runs at a time, and a request that was left out
        # may not leave out others.
        express = not any(batch.express for batch in running)
        waiting = queue.groups[head.group]
        room = _rows_to_take(head.group, waiting.rows)
        if head.steps > 1:  # Any that were left out would end its batch, in order to join it.
            room = min(waiting.rows, head.group.capacity)
        if alone:  # The others stay in the queue, where they can still expire.
            head.alone, room = head.count == 1, min(room, head.rows // head.count)
        plain, rows = queue.take_plain(head, room, now)
        if rows < room and waiting and (first := waiting.first()).count > 1:
            fitting = (room - rows) * first.count // first.rows
            is_plain = first.state is QUEUED and first.priority == head.priority
            if fitting and is_plain and not first.is_late(now):
                plain.append(self._endings.part_of(first, 0, fitting))
                rows += plain[-1].rows
        parts, state, shortened = [], REQUEST[QUEUED, RUN], False
        for request in plain:
            request.state, request.started, request.running = state, now, 1
            request.next_row = request.rows
            parts.append((request, 0, request.rows))
        if rows < room and waiting:
            may_shorten = express and head.id != self._passed_over
            choice = _choose(waiting, head, rows, room, now, express=may_shorten)
            for request in choice.expired:
                self._endings.expire(request, now)
            for part in choice.parts:
                self._take_part(part, now)
            parts, rows, shortened = parts + choice.parts, choice.rows, choice.express
            if shortened and waiting:
                self._passed_over = waiting.first().id
        express = express and (shortened or (bool(running) and overtakes(head, running)))
        length = max([part[0].length for part in parts]) if head.group.has_state else 0
        return parts, head.group.bucket_for(rows, length), express

    def _take_part(self, part: Part, now: float) -> None:
        request, first, rows = part
        if request.retries:
            request.retries = request.retries[1:]
        else:
            request.next_row = first + rows
        last = request.next_row == request.rows and not request.retries
        self._queue.take(request, rows, last=last)
        if request.state is not STARTED:
            request.started = now
        request.state = REQUEST[request.state, RUN]
        request.running += 1


def move_to_fastest(batch: Run) -> None:
    """Move a batch to a larger bucket, if its instance has that graph and it is clearly faster."""
    best, graphs = batch.bucket, batch.instance.graphs
    for other in best.alternatives:
        if 0 < other.seconds < 0.9 * best.seconds and other in graphs:
            best = other
    if best is not batch.bucket:
        batch.fitting, batch.bucket = batch.bucket, best
        best.uses += 1


def _rows_to_take(group: Group, waiting: int) -> int:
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


def _choose(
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
