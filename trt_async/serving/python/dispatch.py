"""Decides which instance executes which of a queue's requests.

An idle instance gets a batch at once, so batching has no timer. For a quick model the way there
and back takes longer than the execution. So idle instances share only what is worth sharing, and
full batches are also sent ahead. Those are taken back if the instance turns out to be slow, and so
never wait for long behind one that is stuck.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from time import perf_counter

from trt_async.serving.python.instance import Instance
from trt_async.serving.python.jobs import Job, Queue

_AHEAD = 0.005  # Seconds of work that an instance may have been sent beyond its current batch.
_MOST_AHEAD = 16  # Batches.
_FADING = 0.9
_LEAST_SHARE = 0.001  # Seconds of work. A further batch costs the loop a good part of that.


@dataclass(slots=True)
class _Pace:
    depth: int = 1  # The batches that it may have.
    since: float = 0.0  # When it could begin on the first of them.


class Dispatcher:
    """A batch has up to ``max_rows`` or, if that is 0, one request. ``arrange`` may add to it."""

    def __init__(
        self, queue: Queue, max_rows: int, arrange: Callable[[list[Job]], list[Job]]
    ) -> None:
        self.queue = queue
        #: By rows, the number of executions and their seconds.
        self.executions: defaultdict[int, tuple[int, float]] = defaultdict(lambda: (0, 0.0))
        self.max_rows = max_rows
        self._arrange = arrange
        self._loop = asyncio.get_running_loop()
        self._paces: dict[Instance, _Pace] = {}
        self._row_seconds = _LEAST_SHARE  # As they have been lately.
        self._is_due = False
        self._watch: asyncio.TimerHandle | None = None

    def add(self, instance: Instance) -> None:
        self._paces[instance] = pace = _Pace()
        instance.on_executed = partial(self._executed, pace)
        self.dispatch_soon()

    def remove(self, instance: Instance) -> None:
        del self._paces[instance]
        self.dispatch_soon()

    def dispatch_soon(self) -> None:
        """The requests that arrive in one turn of the loop can then share a batch."""
        if self.queue.jobs and not self._is_due:
            self._is_due = True
            self._loop.call_soon(self._dispatch)

    def _dispatch(self) -> None:
        self._is_due, queue = False, self.queue
        alive = [each for each in self._paces if each.ending is None]
        idle = [each for each in alive if not each.batches]
        while idle and queue.jobs:
            worthwhile = int(queue.rows * self._row_seconds / _LEAST_SHARE) or 1
            share = -(-queue.rows // min(len(idle), worthwhile))
            self._paces[idle[0]].since = perf_counter()
            idle[0].execute(self._arrange(queue.take(min(share, self.max_rows))))
            if idle[0].batches:
                del idle[0]
        while queue.jobs and queue.rows >= self.max_rows:
            roomy = [each for each in alive if len(each.batches) < self._paces[each].depth]
            instance = min(roomy, key=lambda each: len(each.batches), default=None)
            if not (instance and instance.execute(self._arrange(queue.take(self.max_rows)))):
                break
            self._watch = self._watch or self._loop.call_later(_AHEAD, self._check_ahead)

    def _executed(self, pace: _Pace, rows: int, seconds: float) -> None:
        if rows:  # A warm-up has none that count.
            number, total = self.executions[rows]
            self.executions[rows] = (number + 1, total + seconds)
            # It falls only slowly, because some of a model's requests may be far quicker than most.
            self._row_seconds = max(seconds / rows, _FADING * self._row_seconds)
        pace.depth = 1 + int(_AHEAD / max(seconds, _AHEAD / _MOST_AHEAD))
        pace.since = perf_counter()
        self.dispatch_soon()

    def _check_ahead(self) -> None:
        self._watch = None
        for instance, pace in self._paces.items():
            if len(instance.batches) < 2:
                continue
            if perf_counter() - pace.since > 2 * _AHEAD:
                pace.depth = 1
                instance.take_back()
                self.dispatch_soon()
            else:
                self._watch = self._watch or self._loop.call_later(_AHEAD, self._check_ahead)
