"""Says why a request waited, from the times in which its engine could not get on with the queue.

A wait is the queue's, except where it overlaps a delay. A delay of one lane among several counts
for that lane's share.
"""

from collections import deque
from collections.abc import Iterable
from typing import Literal, NamedTuple

from msgspec.structs import astuple

from trt_async.events import Parts
from trt_async.events.latency import added

#: A delay whose cause is the queue only keeps a freeze from being blamed for the same time.
Cause = Literal["compile", "memory", "loop", "paging", "queue"]

_Blame = tuple[float, float, float, float]  # Microseconds of compile, memory, loop and paging.

_REMEMBERED = 32


class Delay(NamedTuple):
    cause: Cause
    start: float
    end: float
    share: float


class Delays:
    def __init__(self) -> None:
        self.latest = 0.0  # No delay ended after this.
        self._ended: deque[Delay] = deque(maxlen=_REMEMBERED)

    def add(self, delay: Delay) -> None:
        self._ended.append(delay)
        self.latest = max(self.latest, delay.end)

    def since(self, start: float) -> list[Delay]:
        return [delay for delay in self._ended if delay.end > start]


def freeze_beside(start: float, end: float, delays: Iterable[Delay], lane_share: float) -> Delay:
    """A freeze, less what the delays that it overlaps have counted."""
    counted = 0.0
    for _, began, ended, share in delays:
        if (overlap := min(ended, end) - max(began, start)) > 0:
            counted += min(overlap * max(share, lane_share), (ended - began) * share)
    return Delay("loop", start, end, max(1 - counted / (end - start), 0))


def split_wait(
    start: float, end: float, delays: Iterable[Delay], own: Parts | None, lane_share: float = 1
) -> Parts:
    """``own`` is what the request's own executions took of this time."""
    total, blamed = int((end - start) * 1e6), _blame(start, end, delays)
    if own is None:
        return _shared_out(total, *blamed)
    # Its own executions are among the delays, too.
    others = [
        max(us - own_us * lane_share, 0)
        for us, own_us in zip(blamed, (own.compile, own.memory, own.loop, 0), strict=True)
    ]
    return added([own, _shared_out(total - sum(astuple(own)), *others)])


def split_waits(arrivals: list[float], end: float, delays: list[Delay]) -> tuple[Parts, ...]:
    """``split_wait`` for each request of a batch, if none of them has run before.

    A busy loop makes delays, so this must not add much to its work. The requests differ only in
    the short time in which they arrived, and the rest is worked out once for all of them.
    """
    last = max(arrivals)
    shared, early = _blame(last, end, delays), [delay for delay in delays if delay.start < last]
    compiling, memory, loop, paging = map(int, shared)
    if not early and (blamed := compiling + memory + loop + paging) <= (end - last) * 1e6:
        queued = [int((end - arrived) * 1e6) - blamed for arrived in arrivals]
        return tuple([Parts(us, compiling, memory, 0, 0, loop, paging) for us in queued])
    return tuple(
        [_shared_out(int((end - a) * 1e6), *_blame(a, last, early, shared)) for a in arrivals]
    )


def _blame(
    start: float, end: float, delays: Iterable[Delay], already: _Blame = (0, 0, 0, 0)
) -> _Blame:
    compiling, memory, loop, paging = already
    for cause, began, ended, share in delays:
        overlap = (ended if ended < end else end) - (began if began > start else start)
        if overlap <= 0:
            continue
        if cause == "loop":
            loop += overlap * share * 1e6
        elif cause == "compile":
            compiling += overlap * share * 1e6
        elif cause == "memory":
            memory += overlap * share * 1e6
        elif cause == "paging":
            paging += overlap * share * 1e6
    return compiling, memory, loop, paging


def _shared_out(total: int, compiling: float, memory: float, loop: float, paging: float) -> Parts:
    """Delays can overlap, so each cause gets at most what those before it have left."""
    total -= (compiling := int(compiling) if compiling < total else total)
    total -= (paging := int(paging) if paging < total else total)
    total -= (memory := int(memory) if memory < total else total)
    total -= (loop := int(loop) if loop < total else total)
    return Parts(total, compiling, memory, 0, 0, loop, paging)


def with_freeze(parts: Parts, frozen: int, usual: int) -> Parts:
    """Give the loop the time in which no thread ran, which other parts have taken for their own.

    The GPU keeps its ``usual`` time, and compiling keeps all, for TensorRT may have held the GIL.
    """
    kept = min(parts.gpu, usual)
    owed = frozen - parts.loop - parts.compile - kept
    if owed <= 0:
        return parts
    spare = {"queue": parts.queue, "memory": parts.memory, "copy": parts.copy}
    spare["gpu"], loop = parts.gpu - kept, parts.loop
    for name in sorted(spare, key=spare.__getitem__, reverse=True):
        taken = min(spare[name], owed)
        spare[name], owed, loop = spare[name] - taken, owed - taken, loop + taken
    spare["gpu"] += kept
    return Parts(compile=parts.compile, loop=loop, **spare)
