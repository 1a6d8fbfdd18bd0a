"""The distributions of one engine's latency: in all, by part and by priority."""

from collections import defaultdict

import numpy as np

from trt_async.analysis.measures import OTHERS, Histogram, entry
from trt_async.analysis.times import Table
from trt_async.events.latency import CAUSES

MAX_PRIORITIES = 16


class Latencies:
    """Microseconds, of answered requests only."""

    def __init__(self) -> None:
        self.split = True  # The log gives the parts of every request.
        self.total = Histogram()  # From ``infer`` until the caller resumed, as far as is known.
        self.causes = {cause: Histogram() for cause in CAUSES}
        # Every format of the log has these three.
        self.queued = Histogram()
        self.running = Histogram()
        self.queued_and_running = Histogram()
        self._priorities: dict[str, Histogram] = {}

    def __bool__(self) -> bool:
        return bool(self.total)

    def add(self, table: Table) -> None:
        self.split &= table.split
        self.total.extend(table.totals)
        for times, row in zip(self.causes.values(), table.times, strict=False):
            times.extend(row)
        self.queued.extend(table.queued)
        self.running.extend(table.running)
        self.queued_and_running.extend(table.queued + table.running)

        columns: defaultdict[int, list[int]] = defaultdict(list)
        first = 0
        for event in table.events:
            for column, priority in enumerate(event.priorities[: len(event.requests)], first):
                columns[priority].append(column)
            first += len(event.requests)
        for priority, chosen in columns.items():
            times = entry(self._priorities, str(priority)[:20], Histogram, MAX_PRIORITIES)
            times.extend(table.totals[np.array(chosen)])

    def parts(self) -> dict[str, Histogram]:
        """The causes that took any time or, if the log does not have them, what it does have."""
        if self.split:
            parts = {cause: times for cause, times in self.causes.items() if times.largest}
        else:
            parts = {"queued": self.queued, "on a lane": self.running}
        return parts | {"total": self.total} if self else {}

    def priorities(self) -> dict[str, Histogram]:
        """Total latency, with the most urgent first."""
        names = sorted(self._priorities, key=lambda name: np.inf if name == OTHERS else int(name))
        return {name: self._priorities[name] for name in names}
