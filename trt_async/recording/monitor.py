"""Watches the process for what slows requests or ends a server: stalls, and host memory.

It has no thread of its own. While there are events or requests, the bridge's timer wakes at
intervals and calls on the loop, so the lateness of the one and of the other can be had for nothing.
"""

import contextlib
import mmap
import os
import threading
import time
from collections.abc import Callable, Sequence
from math import inf
from time import perf_counter

from trt_async.events import Event, HostSampled, LoopStalled

STALL = 0.01  # Seconds. Shorter delays are the ordinary life of a busy loop.

_HOST_STEP = 1 << 20
_REMEMBERED = 16


class Monitor:
    def __init__(
        self, emit: Callable[[Event], None], undelivered: Callable[[], Sequence[Event | None]]
    ) -> None:
        #: If the timer has not woken by this time, anybody who notices should call ``check``.
        self.overdue = inf
        #: The latest times in which the timer could not get the GIL and no thread made an event.
        self.freezes: tuple[tuple[float, float], ...] = ()
        self._emit = emit
        self._undelivered = undelivered
        self._lock = threading.RLock()  # Nothing under it waits.
        self._resident = 0
        self._statm: int | None = None
        with contextlib.suppress(OSError):  # Only Linux has it.
            self._statm = os.open("/proc/self/statm", os.O_RDONLY)

    def timer_due(self, seconds: float) -> None:
        """It will run within that time, unless it cannot get the GIL. This takes no lock."""
        self.overdue = perf_counter() + seconds + STALL

    def timer_ran(self, next_due: float) -> None:
        with self._lock:
            self.check()
            self.timer_due(next_due)

    def sample_memory(self) -> None:
        if self._statm is None:
            return
        with contextlib.suppress(OSError, IndexError, ValueError):  # The timer must go on.
            resident = int(os.pread(self._statm, 128, 0).split()[1]) * mmap.PAGESIZE
            if abs(resident - self._resident) >= _HOST_STEP:
                self._resident = resident
                self._emit(HostSampled(resident))

    def check(self) -> None:
        """A timer that is late has only lost the race for the GIL, unless all were silent."""
        with self._lock:
            overdue, now, today = self.overdue, perf_counter(), time.time()
            if now > overdue:
                seconds, end = self._longest_silence(today - (now - overdue) - STALL, today)
                if seconds >= STALL:
                    self._emit(LoopStalled(int(seconds * 1e6), True, timestamp=end))
                    end += now - today
                    self.freezes = (*self.freezes[-_REMEMBERED:], (end - seconds, end))
                self.overdue = inf  # Until now, others who noticed had to wait for the result.

    def loop_came(self, asked: float) -> None:
        if (lag := perf_counter() - asked) >= STALL:
            self._emit(LoopStalled(int(lag * 1e6)))

    def close(self) -> None:
        statm, self._statm, self.overdue = self._statm, None, inf
        if statm is not None:
            os.close(statm)

    def _longest_silence(self, start: float, end: float) -> tuple[float, float]:
        """Its length and its end, by the clock of the events."""
        longest = (0.0, end)
        for event in filter(None, reversed(self._undelivered())):
            if event.timestamp <= start:
                break
            longest = max(longest, (end - event.timestamp, end))
            end = min(end, event.timestamp)
        return max(longest, (end - start, end))
