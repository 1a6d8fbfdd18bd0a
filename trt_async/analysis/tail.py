"""The slowest 1% of any number of requests, found in one pass and in bounded memory.

Which requests those are is known only at the end. So each bucket of a latency histogram holds the
sums of its requests' times, and only the few slowest requests of each main cause are kept whole.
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
        self._leaders: list[list[Request]] = [[] for _ in range(WIDTH)]  # By their largest part.

    @classmethod
    def of(cls, tails: Iterable["Tail"]) -> Self:
        whole = cls()
        for tail in tails:
            whole._count(tail._buckets, tail._sums)
            for part, leaders in enumerate(tail._leaders):
                whole._rank(part, leaders)
        return whole

    def add(self, table: Table) -> None:
        totals, largest = table.totals, table.times.argmax(axis=1)
        self._count(bucketed(totals), np.column_stack([table.times, np.ones_like(totals)]))
        for part, leaders in enumerate(self._leaders):
            bar = leaders[-1].us if len(leaders) == FEW else -1
            rows = np.flatnonzero((largest == part) & (totals > bar))
            rows = rows[np.argsort(-totals[rows], kind="stable")[:FEW]]
            self._rank(part, map(table.request, rows.tolist()))

    def kept(self) -> list[Request]:
        """The requests that are kept whole, slowest first."""
        return _slowest_first(request for leaders in self._leaders for request in leaders)

    def slowest(self) -> Slowest:
        """The bucket in which the 1% ends gives its average for each request that it adds."""
        count = math.ceil(self.requests / 100)
        if count <= FEW:
            requests = self.kept()[:count]
            times = [sum(request.times[part] for request in requests) for part in range(WIDTH)]
            return Slowest(count, requests[-1].us if requests else 0, times)
        sums = self._sums[::-1]
        edge = int(np.searchsorted(np.cumsum(sums[:, WIDTH]), count))
        above, average = sums[:edge].sum(axis=0), sums[edge] / sums[edge, WIDTH]
        total = above + average * (count - above[WIDTH])
        return Slowest(count, float(average[:WIDTH].sum()), total[:WIDTH].tolist())

    def _count(self, buckets: Numbers, sums: Numbers) -> None:
        self.requests += int(sums[:, WIDTH].sum())
        self._buckets, places = np.unique(np.append(self._buckets, buckets), return_inverse=True)
        columns = np.concatenate([self._sums, sums]).T
        self._sums = np.stack([np.bincount(places, column) for column in columns], 1, dtype=float)

    def _rank(self, part: int, requests: Iterable[Request]) -> None:
        self._leaders[part] = _slowest_first([*self._leaders[part], *requests])[:FEW]


def _slowest_first(requests: Iterable[Request]) -> list[Request]:
    return sorted(requests, key=attrgetter("us"), reverse=True)
