"""A stand-in for ``trt_async.serving.clock``."""

import heapq
import itertools

import anyio

from tests.support import until


class Clock:
    """It stands still until a test moves it, so no deadline passes because the machine is busy."""

    def __init__(self):
        self._now = 1000.0
        self._alarms = []  # A heap of (time, number, event).
        self._numbers = itertools.count()

    def now(self):
        return self._now

    async def sleep(self, seconds):
        alarm = anyio.Event()
        heapq.heappush(self._alarms, (self._now + seconds, next(self._numbers), alarm))
        await alarm.wait()

    async def advance(self, seconds):
        """Wake each sleeper at its time, and let it run before the next."""
        end = self._now + seconds
        await _let_tasks_run()
        while self._alarms and self._alarms[0][0] <= end:
            self._ring()
            await _let_tasks_run()
        self._now = end

    async def advance_until(self, condition):
        """Wake one sleeper after another, and give threads and sockets a moment in between."""

        def met():
            if condition():
                return True
            if self._alarms:
                self._ring()
            return False

        await until(met)

    def _ring(self):
        self._now, _, alarm = heapq.heappop(self._alarms)
        alarm.set()


async def _let_tasks_run():
    # On asyncio, ``anyio.wait_all_tasks_blocked`` would really sleep for a tenth of a second.
    for _ in range(10):
        await anyio.lowlevel.checkpoint()
