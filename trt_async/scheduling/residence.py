"""Whether an engine's weights are on the GPU, and the work that waits for them."""

from collections.abc import Callable
from math import inf
from typing import Any, NamedTuple

from trt_async.scheduling.instances import Instances
from trt_async.scheduling.queue import Queue
from trt_async.scheduling.states import WEIGHTS, Move, WeightsState


class PendingTask(NamedTuple):
    """A warm-up, a measurement or an opening, which cannot begin without the weights."""

    begin: Callable[[float], None]  # It takes the time.
    waiter: Any


class Residence:
    """``size`` is the bytes that paging out would free. With none, the engine always stays."""

    def __init__(self, engine: int, size: int, queue: Queue, instances: Instances) -> None:
        self.engine = engine
        self.size = size
        self.queue = queue
        self.instances = instances
        self.state = WeightsState.RESIDENT
        self.is_resident = True  # Only then may a batch or a task start.
        self.is_saved = False  # The host has a copy, and TensorRT has not been called since.
        self.pending: list[PendingTask] = []
        self.left = -inf  # When it last ceased to be resident.
        self.admitted = -inf  # When it was last given room. What came before then is owed a turn.
        #: The numbers of its last two batches, among those of all the engines. The older says how
        #: much it is worth keeping, as in LRU-2. So one request does not make a model popular.
        self.turns = (0, 0)

    @property
    def has_work(self) -> bool:
        return bool(self.queue.size or self.pending)

    def move(self, move: Move, now: float) -> None:
        if self.is_resident:
            self.left = now
        self.state = WEIGHTS[self.state, move]
        self.is_resident = self.state is WeightsState.RESIDENT

    def begin_pending(self, now: float) -> None:
        pending, self.pending = self.pending, []
        for task in pending:
            task.begin(now)

    def may_leave_for(self, priority: float | None) -> bool:
        """Whether it may give way to a request of this priority or, with None, to other work."""
        for first in self.queue.order.firsts():
            if priority is not None and first.priority != priority:
                return priority < first.priority
            if first.arrived <= self.admitted:
                return False
        return True
