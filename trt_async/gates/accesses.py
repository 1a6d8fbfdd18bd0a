"""Which work has read and written each allocation or block, and whether any of it races."""

from collections.abc import Iterable, Iterator

from trt_async.events import Submitted
from trt_async.gates.order import Order

#: For each allocation, the latest such work on each stream. That stands for all the earlier work
#: on its stream, because a stream runs in order.
_Latest = dict[int, dict[int, Submitted]]

_FOREIGN = ("producer", "consumer")


class Accesses:
    def __init__(self, order: Order) -> None:
        self._order = order
        self._uses: _Latest = {}
        self._writes: _Latest = {}
        #: The allocations that are written, and used on more than one stream. Only they can race.
        self._contended: set[int] = set()
        #: The blocks that hold many requests, of which each work has its own. They cannot race.
        self.divided: set[int] = set()

    def add(self, work: Submitted) -> list[tuple[int, Submitted]]:
        """Note the work. Return each allocation on which it races, with the earlier work."""
        stream, uses, writes = work.stream, self._uses, self._writes
        for allocation in work.uses:
            try:
                users = uses[allocation]
            except KeyError:
                users = uses[allocation] = {}
            if stream not in users and users and allocation in writes:
                self._contended.add(allocation)
            users[stream] = work
        for allocation in work.writes:
            if allocation not in writes:
                if allocation in self.divided:
                    continue
                writes[allocation] = {}
                if len(uses.get(allocation, ())) > 1:
                    self._contended.add(allocation)
            writes[allocation][stream] = work
        return [] if self._contended.isdisjoint(work.uses) else list(self._races(work))

    def users(self, allocation: int) -> Iterable[Submitted]:
        return self._uses.get(allocation, {}).values()

    def forget(self, allocation: int) -> None:
        self._uses.pop(allocation, None)
        self._writes.pop(allocation, None)
        self._contended.discard(allocation)
        self.divided.discard(allocation)

    def _races(self, work: Submitted) -> Iterator[tuple[int, Submitted]]:
        for allocation in work.uses:
            if allocation in self._contended:
                conflicting = self._uses if allocation in work.writes else self._writes
                for earlier in conflicting[allocation].values():
                    # How other libraries order their work among themselves is not in the log.
                    unknowable = work.kind in _FOREIGN and earlier.kind in _FOREIGN
                    ordered = self._order.precedes(earlier.stream, earlier.seq, work.stream)
                    if not (ordered or unknowable):
                        yield allocation, earlier
                        break
