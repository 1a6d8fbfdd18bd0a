"""Whether an engine's next batch should start now, or wait to fill, and which request begins it.

There is no timer. The answer follows from each bucket's measured time, so it adapts to the model
and to the GPU. Nothing here changes the queue.
"""

from collections.abc import Collection, Iterable
from math import inf

from trt_async.scheduling.actions import Run
from trt_async.scheduling.instances import Instances
from trt_async.scheduling.queue import Queue
from trt_async.scheduling.states import QUEUED, SERVING, EngineState
from trt_async.scheduling.steps import TURN, Pacing, may_join
from trt_async.scheduling.work import Request

#: A batch that is not full starts only while the running batches need less than this many GPUs.
#: Past that, another small batch would only slow the others, and waiting lets it fill.
DEMAND = 1.0
UNMEASURED = 0.5  # The share that a bucket is taken to need until it has been timed.
SHORT = 0.5e-3  # Seconds. The host cannot launch batches of less than this faster than they end.
HOST_BOUND = 4  # A batch that takes the host this many times as long leaves the GPU idle anyway.


class StartPolicy:
    def __init__(
        self, queue: Queue, running: Collection[Run], instances: Instances, pacing: Pacing
    ) -> None:
        self._queue = queue
        self._running = running
        self._instances = instances
        self._pacing = pacing

    def next_to_start(self, state: EngineState) -> Request | None:
        """The request that should begin a batch now, if any. The queue must not be empty."""
        order = self._queue.order
        head = order.first()
        if state is not SERVING or self._worth_starting(head):
            return head
        if head.group.has_state and len(self._queue.groups) > 1:
            # A prompt need not wait behind the steps that are about to join a batch.
            joined = {batch.parts[0][0].group for batch in self._running if batch.steps > 1}
            other = next((each for each in order if each.group not in joined), head)
            if other is not head and self._worth_starting(other):
                return other
        return None

    def _worth_starting(self, head: Request) -> bool:
        """Whether a request should go now, or wait for its batch to fill."""
        if self._queue.full_groups:
            return True
        if not (self._running or self._pacing.returning):
            return True
        if head.state is not QUEUED or (self._running and overtakes(head, self._running)):
            return True
        group = head.group
        if group.has_state:
            # A batch with no graph may be compiling, and is not worth waiting for.
            own = [b for b in self._running if b.parts[0][0].group is group and may_join(b)]
            running = sum([len(b.parts) for b in own if b.bucket in b.instance.graphs])
            if running or self._pacing.returning:
                waiting = self._queue.groups[group].rows
                return self._pacing.is_due(group, waiting, running, head.steps)
        # One that generates would not leave room by itself.
        return sum([_share_of_gpu(batch) for batch in self._running if batch.steps == 1]) < DEMAND

    def wants_lane_of(self, batch: Run, now: float) -> bool:
        """Whether a batch that generates should end, for the sake of what waits here."""
        lane, queue, own = batch.instance.lane, self._queue, batch.parts[0][0]
        if not (queue.size and any(each.lane is lane for each in self._instances.open)):
            return False
        if own.group in queue.groups and may_join(batch):
            return True
        if self._instances.idle:
            return False
        head = queue.order.first()
        is_brief = head.steps == 1 and head.priority == own.priority
        return is_brief or head.priority < own.priority or now > batch.started + TURN

    def is_early(self, step: Request) -> bool:
        """Whether it only adds to like steps that wait for more."""
        queue = self._queue
        return (
            1 < queue.size < self._pacing.enough
            and len(queue.groups) == 1 == len(queue.order.levels)
            and step.deadline == inf
            and not queue.full_groups
        )


def overtakes(request: Request, running: Iterable[Run]) -> bool:
    """Whether it is more urgent than all that is running."""
    return all(request.priority < batch.parts[0][0].priority for batch in running)


def is_heavy(batch: Run) -> bool:
    """Whether at least half of its time goes with its rows, as a smaller bucket's time shows.

    For that part it needs the GPU to itself. The rest is latency, during which others can run.
    To take turns costs two calls of CUDA, so one that is bound by the host is never heavy.
    """
    bucket, group = batch.bucket, batch.parts[0][0].group
    if bucket.seconds < max(SHORT, bucket.host_seconds / HOST_BOUND) or group.has_state:
        return False
    for smaller in group.largest_first():
        if smaller.seconds and smaller.rows < bucket.rows:
            for_each_row = (bucket.seconds - smaller.seconds) / (bucket.rows - smaller.rows)
            return 2 * for_each_row * bucket.rows >= bucket.seconds
    return False


def _share_of_gpu(batch: Run) -> float:
    """The share of the GPU that a batch keeps busy: its rows a second, over a full batch's."""
    bucket = batch.bucket
    full = batch.parts[0][0].group.full(bucket)
    if not (bucket.seconds and full.seconds):
        return UNMEASURED
    rate = bucket.rows / (bucket.seconds + bucket.host_seconds)
    return min(rate * full.seconds / full.rows, 1.0)
