"""One engine's scheduling: from a request's arrival, through its batches, to its end.

These hold between any two calls:

- A request ends exactly once, in a ``Resolve`` or a ``Drop``.
- The first request in the queue is the next to start.
- If a request waits while a lane is idle, then either its batch is not full and the GPU has no room
  for another, or it is a step that waits for others that run (``pacing.py``), or memory is being
  freed, or a ``Revisit`` is on its way.
- A batch whose bucket has no graph is padded to a larger one that is ready, if there is one.
- A lane runs one batch at a time, and has at most one more staged behind it. A staged batch can run
  only on that lane, because its inputs are in the lane's memory.
"""

from trt_async.errors import CallbackError, Error, Expired, OutOfMemory, Overloaded, copy_of
from trt_async.scheduling import batching
from trt_async.scheduling.actions import (
    Action,
    Drop,
    Lane,
    Resolve,
    Revisit,
    Run,
    Stage,
    TearDown,
)
from trt_async.scheduling.counts import Counts, Reason, Traffic
from trt_async.scheduling.lanes import LanePool
from trt_async.scheduling.memory import MemoryPolicy
from trt_async.scheduling.pacing import Pacing
from trt_async.scheduling.queue import Queue
from trt_async.scheduling.states import (
    ACCEPT,
    ANSWER,
    ENGINE,
    LANE,
    QUEUED,
    RELEASE,
    REQUEST,
    RUN,
    SERVING,
    STAGED,
    STARTED,
    EngineState,
    Move,
    RequestState,
)
from trt_async.scheduling.work import Bucket, Limits, Part, Request

_MOVES: dict[Reason, Move] = {
    "cancelled": Move.CANCEL,
    "expired": Move.EXPIRE,
    "failed": Move.FAIL,
    "overloaded": Move.REFUSE,
    "closed": Move.REFUSE,
}

_ANSWERED = REQUEST[STARTED, ANSWER]


class EngineScheduler:
    def __init__(
        self,
        engine: int,
        limits: Limits,
        memory: MemoryPolicy,
        traffic: Traffic,
        actions: list[Action],
    ) -> None:
        self.id = engine
        self.state = SERVING
        self.refusal: Error | None = None  # What any further request gets.
        self.queue = Queue()
        self.lanes = LanePool(engine, limits.lanes, limits.graphs, actions)
        self.running: dict[Lane, Run] = {}
        self.staged: dict[Lane, Run] = {}
        self.paused = False  # It waits for memory to be freed.
        self.counts = Counts()
        self._most, self._most_bytes = limits.max_queue, limits.max_queue_bytes
        self._max_batch = limits.max_batch
        self._memory = memory
        self._traffic = traffic
        self._actions = actions
        self._may_stage: list[Lane] = []  # Lanes that run a large batch, and have none staged.
        self._pacing = Pacing()
        self._revisit_due = False
        # The id of the first request that an express batch left out.
        self._passed_over: int | None = None

    # Arriving

    def submit(self, request: Request, now: float) -> None:
        queue, lanes = self.queue, self.lanes
        if gathering := self._pacing.returning and request.group.has_state:
            self._pacing.arrived(now)
        if self.refusal is not None or lanes.unclaimed is not None:
            self._turn_away(request, now)
        elif (
            not queue.size
            and lanes.idle
            and (rows := request.rows) <= request.group.capacity
            and (not (self.running or gathering) or rows == request.group.capacity)
        ):
            request.state = REQUEST[request.state, RUN]
            request.started, request.next_row, request.running = now, rows, 1
            bucket = request.group.bucket_for(rows, request.length)
            lane = lanes.lease(request.group, bucket)
            self._start(Run(self.id, lane, bucket, [(request, 0, rows)]), now)
        elif (
            queue.size < self._most and queue.nbytes + request.nbytes <= self._most_bytes
        ) or self._make_way(request, now):
            request.state = REQUEST[request.state, ACCEPT]
            queue.accept(request)
            if lanes.idle or not lanes.complete:
                self._arrived(request, now)
            if queue.full_groups and self._may_stage:
                self._stage_ahead(now)

    def vacant_lane(self, bucket: Bucket) -> Lane | None:
        """The lane on which ``submit`` would at once replay a lone request, if the engine is idle.

        Such a request leaves the scheduler as it found it. So one that is over before the next
        event need not be submitted at all. Its caller only has to report it with ``ran_alone``.
        """
        lanes = self.lanes
        if self.running or self.queue.size or self.refusal or lanes.unclaimed or not lanes.idle:
            return None
        return lanes.idle[-1] if bucket in lanes.idle[-1].graphs else None

    def ran_alone(self, request: Request, bucket: Bucket, seconds: float, now: float) -> None:
        counts = self.counts
        counts.answered += 1
        counts.executions += 1
        counts.run_seconds += (elapsed := now - request.arrived)
        tally = counts.batches[request.rows]
        tally.count += 1
        tally.seconds += elapsed
        bucket.uses += 1
        if not 0.875 * seconds < bucket.seconds <= seconds:
            bucket.measured(seconds, alone=not self._traffic.running)

    def _turn_away(self, request: Request, now: float) -> None:
        if self.refusal is not None:
            self._drop(request, "closed", copy_of(self.refusal), now)
        else:
            error, self.lanes.unclaimed = self.lanes.unclaimed, None
            self._drop(request, "failed", error, now)

    def _make_way(self, request: Request, now: float) -> bool:
        """Keep the queue within its bounds, at the cost of its least urgent requests."""
        queue = self.queue
        # A lane with no batch is about to take some requests, so those do not count as waiting.
        places = sum(lane not in self.running for lane in self.lanes.open) * self._max_batch
        displaced = queue.displaced_by(request, self._most + places, self._most_bytes)
        full = f"{queue.size} requests are waiting, with {queue.nbytes:,} bytes. Try again later."
        for refused in [request] if displaced is None else displaced:
            self._drop(refused, "overloaded", Overloaded(full), now)
        return displaced is not None

    def _arrived(self, request: Request, now: float) -> None:
        """A batch that is not full waits for the other callers that are ready to submit."""
        queue = self.queue
        if request.deadline <= now:  # With a timeout of 0, it starts now or expires.
            request.deadline, self._pacing.returning = now, 0
            self.dispatch(now)
        elif queue.full_groups and len(queue.groups) == 1:
            self.dispatch(now, only_full=True)
        elif request.group.has_state:
            self.dispatch(now)
        if not self._revisit_due and queue.size and self._could_start(now):
            self._revisit_soon()

    def _revisit_soon(self) -> None:
        if not self._revisit_due:
            self._revisit_due = True
            self._actions.append(Revisit(self.id))

    def _could_start(self, now: float) -> bool:
        return (bool(self.lanes.idle) or self.may_grow(now)) and self._worth_starting()

    def revisit(self, now: float) -> None:
        self._revisit_due, self._pacing.returning = False, 0
        self.dispatch(now)

    def cancel(self, request: Request, now: float) -> None:
        """If the request is in a batch, the batch runs on and keeps its lane to the end."""
        if request.state in (QUEUED, STAGED, STARTED):
            self._drop(request, "cancelled", None, now)
            self.dispatch(now)

    def expire(self, request: Request, now: float) -> None:
        if request.state in (QUEUED, STAGED) and request.deadline <= now:
            self._expire(request, now)
            self.dispatch(now)

    # Starting

    def dispatch(self, now: float, *, only_full: bool = False) -> None:
        """Start all that should start, and see whether a drain is over."""
        queue, lanes = self.queue, self.lanes
        while queue.size and not self.paused and (queue.full_groups or not only_full):
            head = queue.order.first()
            if head.is_late(now):
                self._expire(head, now)
            elif not self._worth_starting():
                break
            elif lanes.idle:
                parts, bucket, express = self._take(now)
                lane = lanes.lease(head.group, bucket)
                self._start(Run(self.id, lane, bucket, parts, express), now)
            else:
                # A lone caller should not get a second lane because its first is capturing.
                if (self.running or queue.size > 1) and self.may_grow(now):
                    lanes.grow()
                break
        while queue.full_groups and self._may_stage and self._stage_ahead(now):
            pass
        if self.state is EngineState.DRAINING and not (queue.size or self.running):
            self.tear_down(now)

    def may_grow(self, now: float) -> bool:
        return self.lanes.may_grow(now) and not self._memory.claims

    def _worth_starting(self) -> bool:
        """Whether the first request should go now, or wait for its batch to fill."""
        if self.queue.full_groups or self.state is not SERVING:
            return True
        if not (self.running or self._pacing.returning):
            return True
        head = self.queue.order.first()
        if head.state is not QUEUED or (self.running and self._overtakes(head)):
            return True
        group = head.group
        if group.has_state:
            # A batch with no graph may be compiling, and is not worth waiting for.
            own = [b for b in self.running.values() if b.parts[0][0].group is group]
            running = sum([len(b.parts) for b in own if b.bucket in b.lane.graphs])
            if running or self._pacing.returning:
                return self._pacing.is_due(group, self.queue.groups[group].rows, running)
        return batching.has_room((b.parts[0][0].group, b.bucket) for b in self.running.values())

    def _overtakes(self, request: Request) -> bool:
        """Whether it is more urgent than all that is running."""
        return all(request.priority < batch.parts[0][0].priority for batch in self.running.values())

    def _take(self, now: float, *, ahead: bool = False) -> tuple[list[Part], Bucket, bool]:
        """Take the next batch from the queue, whose first request must not have expired."""
        queue = self.queue
        head = queue.order.first()
        # An express batch leaves out less urgent requests, so with many priorities no batch would
        # be full. Therefore only one express batch runs at a time, and a request that was left out
        # may not leave out others.
        express = not (ahead or any(batch.express for batch in self.running.values()))
        waiting, move = queue.groups[head.group], Move.STAGE if ahead else RUN
        room = batching.rows_to_take(head.group, waiting.rows)
        plain, rows = queue.take_plain(head, room, now)
        parts, state, shortened = [], REQUEST[QUEUED, move], False
        for request in plain:
            request.state, request.started, request.running = state, now, 1
            request.next_row = request.rows
            parts.append((request, 0, request.rows))
        if rows < room and waiting:
            may_shorten = express and head.id != self._passed_over
            choice = batching.choose(waiting, head, rows, room, now, express=may_shorten)
            for request in choice.expired:
                self._expire(request, now)
            for part in choice.parts:
                self._take_part(part, move, now)
            parts, rows, shortened = parts + choice.parts, choice.rows, choice.express
            if shortened and waiting:
                self._passed_over = waiting.first().id
        express = express and (shortened or (bool(self.running) and self._overtakes(head)))
        length = max([part[0].length for part in parts]) if head.group.has_state else 0
        return parts, head.group.bucket_for(rows, length), express

    def _take_part(self, part: Part, move: Move, now: float) -> None:
        request, first, rows = part
        if request.retries:
            request.retries = request.retries[1:]
        else:
            request.next_row = first + rows
        last = request.next_row == request.rows and not request.retries
        self.queue.take(request, rows, last=last)
        if request.state is not STARTED:
            request.started = now
        request.state = REQUEST[request.state, move]
        request.running += 1

    def _start(self, batch: Run, now: float) -> None:
        traffic = self._traffic
        traffic.begun += 1
        batch.started, batch.turn = now, 0 if traffic.running else traffic.begun
        traffic.running += 1
        if batch.bucket not in batch.lane.graphs:
            self.lanes.pad(batch)
        elif batch.bucket.rivals:
            batching.move_to_fastest(batch)
        if batch.bucket.rows > 1 and not batch.express:
            batch.heavy = batching.is_heavy(batch.parts[0][0].group, batch.bucket)
        self.running[batch.lane] = batch
        self._actions.append(batch)
        bucket, lane = batch.bucket, batch.lane
        if bucket.large and bucket in lane.graphs and lane not in self.staged:
            self._may_stage.append(lane)

    def _stage_ahead(self, now: float) -> bool:
        """If every lane is busy, give a full batch to the one that should be the first to end."""
        lane, queue = self._may_stage[0], self.queue
        if self.lanes.idle or lane.tasks or self.paused:
            return False
        head = queue.order.first()
        bucket = head.group.buckets[-1]
        if not (
            bucket.large
            and bucket in lane.graphs
            and queue.groups[head.group].rows >= head.group.capacity
            # A more urgent request gets the first lane that is free, whichever that is.
            and head.priority >= self.running[lane].parts[0][0].priority
            # A staged request runs even if it is cancelled, which a step must not.
            and not (head.alone or head.is_late(now) or head.group.has_state)
        ):
            return False
        parts, bucket, _ = self._take(now, ahead=True)
        batch = self.staged[lane] = Run(self.id, self._may_stage.pop(0), bucket, parts, ahead=True)
        if bucket not in lane.graphs:
            self.lanes.pad(batch)
        self._actions.append(Stage(batch))
        return True

    # Ending

    def finished(self, batch: Run, error: Error | None, seconds: float, now: float) -> None:
        lane, bucket, traffic, counts = batch.lane, batch.bucket, self._traffic, self.counts
        del self.running[lane]
        traffic.running -= 1
        counts.executions += 1
        if self._may_stage and lane in self._may_stage:
            self._may_stage.remove(lane)
        if error is None:
            answered, size, waited, ran = [], 0, 0.0, 0.0
            for request, _, rows in batch.parts:
                size += rows
                request.running -= 1
                if request.state is STARTED and not (request.running or request.queued):
                    request.state = _ANSWERED
                    answered.append(request)
                    waited += request.started - request.arrived
                    ran += now - request.started
            self._actions.append(Resolve(batch, answered, None, now))
            counts.answered += (count := len(answered))
            counts.queue_seconds += waited
            counts.run_seconds += ran
            tally = counts.batches[size]
            tally.count += 1
            tally.seconds += now - batch.started
            if request.group.has_state and (count > 1 or self.running or self.queue.size):
                self._pacing.answered(count)
                self._revisit_soon()
            if not 0.875 * seconds < bucket.seconds <= seconds:
                bucket.measured(seconds, alone=batch.turn == traffic.begun)
            if count > 1 and seconds and not batch.ahead:
                on_host = max(now - batch.started - seconds, 0)
                bucket.host_seconds += (on_host - bucket.host_seconds) / 8
        else:
            self._failed(batch, error, now)
        fitting = batch.fitting or bucket
        fitting.uses += 1
        if fitting not in lane.graphs:
            counts.enqueues += bucket not in lane.graphs
            if error is None and not self.lanes.stopped:
                self.lanes.ran_without_graph(lane, fitting, bucket, now)
        if self.staged and lane in self.staged:
            self._continue(lane, now)
        else:
            self.lanes.release(lane, now)
        if self.queue.size or self.state is not SERVING:
            self.dispatch(now)

    def _continue(self, lane: Lane, now: float) -> None:
        """Start the batch that a lane has staged, unless something else should come first."""
        staged, queue = self.staged[lane], self.queue
        for request, _, _ in staged.parts:
            if request.is_late(now):
                self._expire(request, now)
        # A request that has expired must never run, so the others are then staged again.
        spoilt = any(request.state is RequestState.EXPIRED for request, _, _ in staged.parts)
        if spoilt or lane.tasks or self.paused:
            self._requeue(self.staged.pop(lane).parts)
            self.lanes.release(lane, now)
            return
        lane.state = LANE[LANE[lane.state, RELEASE], RUN]
        while queue.size and (head := queue.order.first()).priority < staged.parts[0][0].priority:
            if head.is_late(now):
                self._expire(head, now)
            else:
                parts, bucket, express = self._take(now)
                self._start(Run(self.id, lane, bucket, parts, express), now)
                return
        for request, _, _ in staged.parts:
            if request.state is STAGED:
                request.state, request.started = REQUEST[STAGED, RUN], now
        self._start(self.staged.pop(lane), now)

    def _failed(self, batch: Run, error: Error, now: float) -> None:
        lanes, again, alone = self.lanes, False, False
        if not (lanes.stopped or batch.final):
            if isinstance(error, OutOfMemory) and not error.vetoed:
                again = self._make_room(batch, error, now)
            # Running each request alone shows which of them caused the failure.
            if not again and batch.parts[1:] and not isinstance(error, CallbackError):
                again = alone = True
        failed = []
        if again:
            self._requeue(batch.parts, alone=alone)
        else:
            for request, _, _ in batch.parts:
                request.running -= 1
                if request.state is STARTED:
                    self._end(request, "failed")
                    failed.append(request)
        self._actions.append(Resolve(batch, failed, error, now))

    def _make_room(self, batch: Run, error: OutOfMemory, now: float) -> bool:
        if self.lanes.open != [batch.lane]:
            self.lanes.close_lane(batch.lane, error, now)
            return True
        self.lanes.refused_memory(now)
        self.paused = self._memory.make_room(self.lanes, batch, error, now)
        return self.paused

    def _requeue(self, parts: list[Part], *, alone: bool = False) -> None:
        for request, first, rows in reversed(parts):
            request.running -= 1
            if request.state in (STAGED, STARTED):
                request.alone |= alone
                request.retries += ((first, rows),)
                self.queue.add(request, rows, first=True)

    def _expire(self, request: Request, now: float) -> None:
        allowed = request.deadline - request.arrived
        self._drop(request, "expired", Expired(f"it could not start within {allowed:.3g} s"), now)

    def _drop(self, request: Request, reason: Reason, error: Error | None, now: float) -> None:
        self._end(request, reason)
        self._actions.append(Drop(self.id, request, reason, error, now))

    def _end(self, request: Request, reason: Reason) -> None:
        if request.queued:
            self.queue.remove(request)
        request.state = REQUEST[request.state, _MOVES[reason]]
        self.counts.ended[reason] += 1

    # Closing

    def drain(self, refusal: Error, now: float) -> None:
        if self.state is SERVING:
            self.state, self.refusal = ENGINE[self.state, Move.DRAIN], refusal
            self.dispatch(now)
        elif self.state is EngineState.FAILED:
            self.tear_down(now)

    def abort(self, refusal: Error, now: float) -> None:
        if self.state not in (EngineState.CLOSING, EngineState.CLOSED):
            self.refusal = self.refusal or refusal
            self.tear_down(now)

    def fail(self, fault: Error, now: float) -> None:
        self.refusal = fault
        if self.state is SERVING:
            self.state = ENGINE[self.state, Move.FAIL]
            self._stop(now)
        elif self.state is EngineState.DRAINING:
            self.tear_down(now)

    def tear_down(self, now: float) -> None:
        self.state = ENGINE[self.state, Move.CLOSE]
        # This action goes first, so that it happens even if an interrupt has corrupted the rest.
        self._actions.append(TearDown(self.id))
        self._stop(now)

    def _stop(self, now: float) -> None:
        """Fail whatever has rows that are not running. The running batches are left to end."""
        assert self.refusal is not None
        self.lanes.stop(self.refusal, now)
        while self.staged:
            self._requeue(self.staged.popitem()[1].parts)
        for request in list(self.queue.order):
            self._drop(request, "failed", copy_of(self.refusal), now)
