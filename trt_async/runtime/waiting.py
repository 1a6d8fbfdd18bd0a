"""The requests that wait for a lane, and which of them go next."""

from collections import OrderedDict
from collections.abc import Callable

from trt_async.runtime.requests import Form, Request

#: A batch that is not full leaves only while fewer than this many of its group are running.
#: So a lone request never waits, and under load the batches fill up with no timer.
PARTIAL_BATCHES = 2


class _Line:
    def __init__(self, capacity: int) -> None:
        self.requests: OrderedDict[Request, None] = OrderedDict()
        self.rows = 0
        self.capacity = capacity


class Waiting:
    """One line for each group of requests that can be joined, and one for those that cannot."""

    def __init__(self, most_rows: Callable[[Form], int]) -> None:
        self.size = 0
        self._running: dict[object, int] = {}  # Jobs, by group.
        self._most_rows = most_rows
        self._lines: dict[object, _Line] = {}

    def add(self, request: Request, *, first: bool = False) -> None:
        group = _group(request)
        line = self._lines.get(group)
        if line is None:
            line = self._lines[group] = _Line(0 if group is None else self._most_rows(request.form))
        line.requests[request] = None
        if first:
            line.requests.move_to_end(request, last=False)
        line.rows += request.form.rows
        self.size += 1

    def remove(self, request: Request) -> None:
        group = _group(request)
        line = self._lines[group]
        del line.requests[request]
        line.rows -= request.form.rows
        self.size -= 1
        if not line.requests:
            del self._lines[group]

    def started(self, group: object) -> None:
        if group is not None:
            self._running[group] = self._running.get(group, 0) + 1

    def finished(self, group: object) -> None:
        if group is not None and (others := self._running.pop(group) - 1):
            self._running[group] = others

    def everybody(self) -> list[Request]:
        return [request for line in self._lines.values() for request in line.requests]

    def next_batch(self) -> list[Request]:
        """The oldest request that may leave, and those that can go with it. Nothing is removed."""
        ready = [
            line
            for group, line in self._lines.items()
            if line.rows >= line.capacity or self._running.get(group, 0) < PARTIAL_BATCHES
        ]
        batch: list[Request] = []
        if ready:
            line = min(ready, key=lambda line: next(iter(line.requests)).id)
            room = line.capacity
            for request in line.requests:
                room -= max(request.form.rows, 1)
                if batch and room < 0:
                    break
                batch.append(request)
        return batch


def _group(request: Request) -> object:
    return None if request.alone else request.form.group
