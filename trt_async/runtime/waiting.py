"""The requests that wait for a lane, and which of them go next."""

from collections import OrderedDict
from collections.abc import Callable

from trt_async.runtime.requests import Form, Request

#: A batch that is not full leaves only while fewer than this many of its group are running.
#: So a lone request never waits, and under load the batches fill up with no timer.
PARTIAL_BATCHES = 2


class Line:
    def __init__(self, group: object, capacity: int) -> None:
        self.group = group
        self.requests: OrderedDict[Request, None] = OrderedDict()
        self.rows = 0
        self.capacity = capacity


class Waiting:
    """One line for each group of requests that can be joined, and one for those that cannot."""

    def __init__(self, most_rows: Callable[[Form], int]) -> None:
        self.size = 0
        self._running: dict[object, int] = {}  # Jobs, by group.
        self._most_rows = most_rows
        self._lines: dict[object, Line] = {}

    def add(self, request: Request, *, first: bool = False) -> Line:
        group = _group(request)
        line = self._lines.get(group)
        if line is None:
            capacity = 0 if group is None else self._most_rows(request.form)
            line = self._lines[group] = Line(group, capacity)
        line.requests[request] = None
        if first:
            line.requests.move_to_end(request, last=False)
        line.rows += request.form.rows
        self.size += 1
        return line

    def remove(self, request: Request) -> None:
        line = self._lines[_group(request)]
        del line.requests[request]
        self._left(line, 1, request.form.rows)

    def started(self, group: object) -> None:
        if group is not None:
            self._running[group] = self._running.get(group, 0) + 1

    def finished(self, group: object) -> None:
        if group is not None and (others := self._running.pop(group) - 1):
            self._running[group] = others

    def everybody(self) -> list[Request]:
        return [request for line in self._lines.values() for request in line.requests]

    def only_full(self, line: Line) -> bool:
        """Whether it has a full batch, which would overtake nobody by leaving now."""
        return line.rows >= line.capacity and len(self._lines) == 1

    def may_leave(self, line: Line) -> bool:
        full = line.rows >= line.capacity
        return bool(line.requests) and (full or self._running.get(line.group, 0) < PARTIAL_BATCHES)

    def next_line(self) -> Line | None:
        """The one with the oldest request, of those that may leave."""
        ready = filter(self.may_leave, self._lines.values())
        return min(ready, key=lambda line: next(iter(line.requests)).id, default=None)

    def take(self, line: Line) -> tuple[list[Request], int]:
        """Remove its first request and those that can go with it. Return them, and their rows."""
        batch: list[Request] = []
        rows = 0
        for request in line.requests:
            if batch and (line.group is None or rows + request.form.rows > line.capacity):
                break
            batch.append(request)
            rows += request.form.rows
        for request in batch:
            del line.requests[request]
        self._left(line, len(batch), rows)
        return batch, rows

    def _left(self, line: Line, requests: int, rows: int) -> None:
        line.rows -= rows
        self.size -= requests
        if not line.requests:
            del self._lines[line.group]


def _group(request: Request) -> object:
    return None if request.alone else request.form.group
