"""Says why a request waited, from the times in which its engine could not get on with the queue.

A wait is the queue's, except where it overlaps a delay. A delay of one lane among several counts
for that lane's share.
"""

from collections import deque
from collections.abc import Iterable
from typing import Literal, NamedTuple

from msgspec.structs import astuple

from trt_async.events import Parts

#: A delay whose cause is the queue only keeps a freeze from being blamed for the same time.
Cause = Literal["compile", "memory", "loop", "queue"]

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
    blamed = {"compile": 0.0, "memory": 0.0, "loop": 0.0}
    for cause, began, ended, share in delays:
        if ended > start and began < end and cause != "queue":
            blamed[cause] += (min(ended, end) - max(began, start)) * share * 1e6
    if own is None:
        own = Parts()
    else:  # Its own executions are among the delays, too.
        blamed = {c: max(us - getattr(own, c) * lane_share, 0) for c, us in blamed.items()}
    left = int((end - start) * 1e6) - sum(astuple(own))
    left -= (compiling := min(int(blamed["compile"]), left))
    left -= (memory := min(int(blamed["memory"]), left))
    left -= (loop := min(int(blamed["loop"]), left))
    return Parts(
        own.queue + left,
        own.compile + compiling,
        own.memory + memory,
        own.copy,
        own.gpu,
        own.loop + loop,
    )


def fitted(parts: Parts, most: int) -> Parts:
    """Executions that ran side by side can add up to more than the time that passed."""
    total = sum(astuple(parts))
    return parts if total <= most else Parts(*(part * most // total for part in astuple(parts)))


def thawed(parts: Parts, frozen: int, usual: int) -> Parts:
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
