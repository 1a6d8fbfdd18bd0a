"""Carries events from any thread to the event loop, in order, and never makes a sender wait."""

import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from math import inf
from queue import SimpleQueue
from time import perf_counter

from trt_async.events import Event, Gap
from trt_async.recording.loop import Loop
from trt_async.recording.monitor import Monitor

CAPACITY = 1 << 17
GATHER = 0.05  # Seconds for which a burst builds up, so that the loop is woken once for it.
PATIENCE = 4  # Such intervals, after which a loop that has not come is taken to be blocked or gone.

_SLICE = 96  # Events that are delivered in one turn of the loop: a third of a millisecond's worth.


class Bridge:
    """``deliver`` gets the events, some at a time, and ``commit`` is called after each burst.

    They run on the loop, and never on two threads at once. A timer thread paces the bursts, and
    delivers them itself if the loop does not turn up, so that the record does not depend on the
    application's good health.
    """

    def __init__(
        self, loop: Loop, deliver: Callable[[list[Event]], None], commit: Callable[[], None]
    ) -> None:
        self._loop = loop
        self._deliver = deliver
        self._commit = commit
        # An event's place in this queue is its place in the run. None marks a loss.
        self._queue: deque[Event | None] = deque()
        self._lost = 0
        self._overflowing = False
        self._asleep = True
        self._listening = False  # The timer waits to be woken, and for nothing else.
        self._has_work: Callable[[], bool] = _no_work
        self._asked = False  # The loop has been called on, and has not come.
        self._wakeups: SimpleQueue[None] = SimpleQueue()
        self._served = threading.Event()
        self._closed = threading.Event()
        self.delivering = threading.RLock()
        self._busy = False
        # An interrupt between the queue and the record would lose events, with no gap to say so.
        self.drain = loop.defer_ctrl_c(self._drain)
        self.monitor = Monitor(self.emit, self._queue.copy)
        self._timer = threading.Thread(target=self._run, name="trt-async bridge", daemon=True)
        self._timer.start()

    def emit(self, event: Event) -> None:
        # No lock: deque.append and SimpleQueue.put are atomic and re-entrant, so this is safe
        # from any thread, and from a destructor that interrupts it. The flags may race, which
        # costs a spare marker or a spare wake-up. The count is only a lower bound.
        if len(self._queue) < CAPACITY:
            self._queue.append(event)
            self._overflowing = False
        else:
            self._lost += 1
            if not self._overflowing:
                self._overflowing = True
                self._queue.append(None)
        # The event is queued before this flag is read, and the timer sets the flag before it
        # looks at the queue. So either it sees the event, or it is woken.
        if self._asleep:
            self._wake()

    def watch_while(self, has_work: Callable[[], bool]) -> None:
        """Keep the timer, and so the monitor, going through work that makes no events.

        As with an event, the work must exist before this is called. The timer calls ``has_work``.
        """
        self._has_work = has_work
        if self._asleep:
            self._wake()

    def _wake(self) -> None:
        try:
            self._asleep = False
            if self._listening:  # A freeze may begin before the timer gets the GIL.
                self.monitor.timer_due(GATHER)
        finally:  # If a signal's handler raises here, nobody else would ever wake it.
            self._wakeups.put(None)

    def _drain(self) -> None:
        """Deliver, on this thread, what has been emitted so far."""
        for _ in range(len(self._queue) // _SLICE):
            self._deliver_slice(last=False)
        self._deliver_slice(last=True)

    def close(self) -> None:
        self._closed.set()
        self._served.set()
        self._wakeups.put(None)
        self._timer.join()
        self._has_work = _no_work
        self.monitor.close()
        self.drain()

    def _run(self) -> None:
        while True:
            self.monitor.timer_ran(inf if self._wakeups.empty() else GATHER)
            self._listening = True
            self._wakeups.get()
            self._listening = False
            if self._wait(self._closed):
                return
            self.monitor.sample_memory()
            self._asleep = True
            if self._has_work():
                self._wake()
            self._served.clear()
            if not self._asked:
                self._asked = True
                self._loop.soon(partial(self._come, perf_counter()))
            if self._closed.is_set():
                return
            if not any(self._wait(self._served) for _ in range(PATIENCE)):
                self.drain()

    def _wait(self, event: threading.Event) -> bool:
        """Wait for one interval at most, so that the monitor knows when the timer is due."""
        self.monitor.timer_ran(GATHER)
        happened = event.wait(GATHER)
        self.monitor.timer_ran(GATHER)
        return happened

    def _come(self, asked: float) -> None:
        self._asked = False
        self.monitor.loop_came(asked)
        self._serve(len(self._queue))

    def _serve(self, left: int) -> None:
        """Deliver a burst, and let other tasks run between its slices."""
        self._deliver_slice(last=left <= _SLICE)
        if left > _SLICE:
            self._loop.soon(lambda: self._serve(left - _SLICE))
        else:
            self._served.set()

    def _deliver_slice(self, *, last: bool) -> None:
        # The monitor tells a freeze by the events in the queue, so it looks before they go. And the
        # timer cannot keep time while it runs the application's logger.
        if threading.current_thread() is self._timer:
            self.monitor.timer_ran(inf)
        else:
            self.monitor.check()
        with self.delivering:
            if self._busy:  # The application's logger asked for a report.
                return
            self._busy = True
            try:
                pop = self._queue.popleft
                events = [pop() or self._gap() for _ in range(min(len(self._queue), _SLICE))]
                if events:
                    self._deliver(events)
                if last:
                    self._commit()
            finally:
                self._busy = False

    def _gap(self) -> Gap:
        lost, self._lost = self._lost, 0
        return Gap(max(lost, 1), "they came faster than they could be recorded")


def _no_work() -> bool:
    return False
