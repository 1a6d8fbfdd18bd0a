"""The slowest 1% of any number of requests, found in one pass and in bounded memory.

Which requests those are is known only at the end. So each bucket of a latency histogram holds the
sums of its requests' times, and only a few requests are kept whole: the slowest of all, and the
slowest with each main cause.
"""

import math
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import NamedTuple, Self

import numpy as np

from trt_async.analysis.measures import Numbers, bucketed
from trt_async.analysis.times import WIDTH, Request, Table

FEW = 5


class Slowest(NamedTuple):
    requests: int
    threshold_us: float  # The latency of the fastest of them.
    times: Sequence[float]  # Summed over them all.


class Tail:
    def __init__(self) -> None:
        self.requests = 0
        self._buckets: Numbers = np.zeros(0)  # In rising order.
        self._sums: Numbers = np.zeros((0, WIDTH + 1))  # For each bucket, times and then a count.
        self._slowest: list[Request] = []
        self._leaders: dict[int, Request] = {}  # By their largest part.

    @classmethod
    def of(cls, tails: Iterable["Tail"]) -> Self:
        whole = cls()
        for tail in tails:
            whole._count(tail._buckets, list(tail._sums.T))
            whole._rank(tail.kept())
        return whole

    def add(self, table: Table) -> None:
        totals, largest = table.totals, table.times.max(axis=0)
        self._count(bucketed(totals), [*table.times, np.ones_like(totals)])
        slow = np.flatnonzero(totals >= np.sort(totals)[-FEW:][0])
        columns = set(slow[np.argsort(-totals[slow], kind="stable")[:FEW]].tolist())
        for part, times in enumerate(table.times):
            candidates = totals * (times == largest)
            column = int(candidates.argmax())
            if candidates[column] > (self._leaders[part].us if part in self._leaders else 0):
                columns.add(column)
        self._rank([table.request(column) for column in sorted(columns)])

    def kept(self) -> list[Request]:
        """The requests that are kept whole, slowest first."""
        return _slowest_first(dict.fromkeys([*self._slowest, *self._leaders.values()]))

    def slowest(self) -> Slowest:
        """The bucket in which the 1% ends gives its average for each request that it adds."""
        count = math.ceil(self.requests / 100)
        if count <= FEW:
            requests = self._slowest[:count]
            times = [sum(request.times[part] for request in requests) for part in range(WIDTH)]
            return Slowest(count, requests[-1].us if requests else 0, times)
        sums = self._sums[::-1]
        edge = int(np.searchsorted(np.cumsum(sums[:, WIDTH]), count))
        above, average = sums[:edge].sum(axis=0), sums[edge] / sums[edge, WIDTH]
        total = above + average * (count - above[WIDTH])
        return Slowest(count, float(average[:WIDTH].sum()), total[:WIDTH].tolist())

    def _count(self, buckets: Numbers, rows: Sequence[Numbers]) -> None:
        """``rows`` has the times and then the counts, with a column for each of ``buckets``."""
        self.requests += int(rows[WIDTH].sum())
        known, self._buckets = self._buckets, np.union1d(self._buckets, buckets)
        places, size = np.searchsorted(self._buckets, buckets), len(self._buckets)
        sums = np.stack([np.bincount(places, row, size) for row in rows], axis=1, dtype=float)
        sums[np.searchsorted(self._buckets, known)] += self._sums
        self._sums = sums

    def _rank(self, requests: Sequence[Request]) -> None:
        self._slowest = _slowest_first([*self._slowest, *requests])[:FEW]
        for request in requests:
            part = int(np.argmax(request.times))
            if part not in self._leaders or request.us > self._leaders[part].us:
                self._leaders[part] = request


def _slowest_first(requests: Iterable[Request]) -> list[Request]:
    return sorted(requests, key=attrgetter("us"), reverse=True)
