"""An engine's waiting requests: the most urgent first, and equals in order of arrival.

Every request is in one queue for the engine, which says what starts next, and in one for its group,
which says what can share its batch. To add or remove a request takes logarithmic time.
"""

from collections import Counter, OrderedDict
from collections.abc import Iterator

from sortedcontainers import SortedList

from trt_async.scheduling.states import QUEUED
from trt_async.scheduling.work import Group, Request


class PriorityQueue:
    """Unlike a heap, this can remove any member, and can be read from either end."""

    def __init__(self) -> None:
        self.rows = 0
        self.levels: dict[int, OrderedDict[Request, None]] = {}
        # Most engines only ever see one priority, and so never need this.
        self._sorted: SortedList[int] | None = None

    def __bool__(self) -> bool:
        return bool(self.levels)

    def __iter__(self) -> Iterator[Request]:
        for priority in self._sorted or self.levels:
            yield from self.levels[priority]

    def __reversed__(self) -> Iterator[Request]:
        for priority in reversed(self._sorted or self.levels):
            yield from reversed(self.levels[priority])

    def first(self) -> Request:
        priority = self._sorted[0] if self._sorted else next(iter(self.levels))
        return next(iter(self.levels[priority]))

    def firsts(self) -> Iterator[Request]:
        """The first request of each priority, starting with the most urgent."""
        for priority in self._sorted or self.levels:
            yield next(iter(self.levels[priority]))

    def add(self, request: Request, *, first: bool) -> None:
        level = self.levels.get(request.priority)
        if level is None:
            level = self.levels[request.priority] = OrderedDict()
            if self._sorted is not None:
                self._sorted.add(request.priority)
            elif len(self.levels) > 1:
                self._sorted = SortedList(self.levels)
        level[request] = None
        if first:
            level.move_to_end(request, last=False)

    def remove(self, request: Request) -> None:
        del self.levels[request.priority][request]
        self.tidy(request.priority)

    def tidy(self, priority: int) -> None:
        if not self.levels[priority]:
            del self.levels[priority]
            if self._sorted is not None:
                self._sorted.remove(priority)


class Queue:
    def __init__(self) -> None:
        self.size = 0  # In requests, however they are bundled.
        # This counts only requests that have not started, since the others cannot be refused.
        self.nbytes = 0
        self.exempt = 0  # The requests that are outside the limits.
        self.full_groups = 0  # The number of groups that have the rows for a whole batch.
        self.order = PriorityQueue()
        self.groups: dict[Group, PriorityQueue] = {}

    def accept(self, request: Request) -> None:
        """Add a new request. This is a faster ``add`` when similar requests are already waiting."""
        try:
            waiting = self.groups[request.group]
            waiting.levels[request.priority][request] = None
        except KeyError:
            self.add(request, request.rows)
            return
        self.order.levels[request.priority][request] = None
        request.queued = True
        self.size += request.count
        self.exempt += request.exempt
        self.nbytes += request.nbytes
        waiting.rows = (before := waiting.rows) + request.rows
        if before < request.group.capacity <= waiting.rows:
            self.full_groups += 1

    def take_plain(self, head: Request, room: int, now: float) -> tuple[list[Request], int]:
        """Remove the simple requests from ``head`` on, and return them and their number of rows.

        This is the fast path. It stops at the first request that has started before, is late, is
        less urgent than ``head``, or does not fit whole within ``room`` rows.
        """
        waiting, priority = self.groups[head.group], head.priority
        own, everyone = waiting.levels[priority], self.order.levels[priority]
        taken, rows, size, nbytes, exempt = [], 0, 0, 0, 0
        for request in own:
            if request.state is not QUEUED or rows + request.rows > room or request.deadline < now:
                break
            if request.alone:
                break
            taken.append(request)
            rows += request.rows
        for request in taken:
            del own[request], everyone[request]
            request.queued = False
            size += request.count
            nbytes += request.nbytes
            exempt += request.exempt
        self.size -= size
        self.exempt -= exempt
        self.nbytes -= nbytes
        waiting.tidy(priority)
        self.order.tidy(priority)
        self._fewer_rows(head.group, rows)
        return taken, rows

    def add(self, request: Request, rows: int, *, first: bool = False) -> None:
        """Queue some rows of a request, which may have others here already."""
        waiting = self.groups.get(request.group)
        if waiting is None:
            waiting = self.groups[request.group] = PriorityQueue()
        if not request.queued:
            request.queued = True
            self.size += request.count
            self.exempt += request.exempt
            self.order.add(request, first=first)
            waiting.add(request, first=first)
            if request.state is QUEUED:
                self.nbytes += request.nbytes
        self.full_groups += waiting.rows < request.group.capacity <= waiting.rows + rows
        waiting.rows += rows

    def take(self, request: Request, rows: int, *, last: bool) -> None:
        """Remove some rows of a request. Call this before the request changes its state."""
        if request.state is QUEUED:
            self.nbytes -= request.nbytes
        if last:
            request.queued = False
            self.size -= request.count
            self.exempt -= request.exempt
            self.order.remove(request)
            self.groups[request.group].remove(request)
        self._fewer_rows(request.group, rows)

    def split(self, request: Request, start: int, stop: int) -> Request:
        """Remove some of the requests that a bundle stands for. It must not have started."""
        part = request.split(start, stop)
        self.size -= part.count
        self.nbytes -= part.nbytes
        self._fewer_rows(request.group, part.rows)
        return part

    def _fewer_rows(self, group: Group, rows: int) -> None:
        waiting = self.groups[group]
        waiting.rows -= rows
        self.full_groups -= waiting.rows < group.capacity <= waiting.rows + rows
        if not waiting.rows:
            del self.groups[group]

    def remove(self, request: Request) -> None:
        self.take(request, request.rows_left, last=True)

    def displaced_by(self, request: Request, most: int, most_bytes: int) -> Counter[Request] | None:
        """The less urgent requests that must go for this one to fit, or None if that cannot help.

        It counts how many must go of each bundle. One request may pass the limit on bytes, as long
        as it is the only one that waits.
        """
        size, nbytes = self.size - self.exempt + request.count, self.nbytes
        displaced: Counter[Request] = Counter()

        def fits() -> bool:
            return size <= most and (not nbytes or nbytes + request.nbytes <= most_bytes)

        for other in reversed(self.order):
            if fits() or other.priority <= request.priority:
                break
            if other.state is QUEUED and not other.exempt:
                while displaced[other] < other.count and not fits():
                    displaced[other] += 1
                    size, nbytes = size - 1, nbytes - other.nbytes // other.count
        return displaced if fits() else None
