"""One engine's scheduling: from a request's arrival, through its batches, to its end.

``starts.py`` says whether a batch should start, ``batches.py`` takes its rows from the queue, and
``endings.py`` ends requests. This file puts those in order, and keeps the engine's state.

These hold between any two calls:

- A request ends exactly once, in a ``Resolve`` or a ``Drop``.
- The first request in the queue is the next to start, unless it is a step that waits to join a
  batch that generates.
- If a request waits while one of its engine's lanes is idle, then either its batch is not full and
  the GPU has no room for another, or it is a step that waits for others that run (``steps.py``), or
  memory is being freed, or its weights are not resident, or a ``Revisit`` is on its way.
- A batch whose bucket has no graph is padded to a larger one that is ready, if there is one.
- A bundle of requests is wholly in the queue or wholly in one batch. It is split to keep it so.
- Once an audit has failed, no batch starts that has several requests, or any padding.
"""

from collections.abc import Iterable

from trt_async.errors import Error, Overloaded, copy_of
from trt_async.scheduling.actions import Action, Audit, Notify, Revisit, Run, RunUnpadded, TearDown
from trt_async.scheduling.audits import Audits, Unpadded
from trt_async.scheduling.batches import Batcher, move_to_fastest
from trt_async.scheduling.counts import Counts, Traffic
from trt_async.scheduling.endings import Endings
from trt_async.scheduling.instances import Instances
from trt_async.scheduling.lanes import LaneTable
from trt_async.scheduling.memory import MemoryPolicy
from trt_async.scheduling.paging import Need, Paging
from trt_async.scheduling.queue import Queue
from trt_async.scheduling.recovery import Recovery
from trt_async.scheduling.residence import Residence
from trt_async.scheduling.starts import StartPolicy, is_heavy, overtakes
from trt_async.scheduling.states import (
    ACCEPT,
    CLOSING,
    DRAINING,
    ENGINE,
    JOB,
    QUEUED,
    REQUEST,
    RUN,
    SERVING,
    STARTED,
    EngineState,
    Move,
)
from trt_async.scheduling.steps import Pacing, steps_to_take
from trt_async.scheduling.work import Limits, Request


class EngineScheduler:
    def __init__(
        self,
        engine: int,
        limits: Limits,
        lanes: LaneTable,
        memory: MemoryPolicy,
        paging: Paging,
        traffic: Traffic,
        actions: list[Action],
    ) -> None:
        self.id = engine
        self.state = SERVING
        self.refusal: Error | None = None  # What any further request gets.
        self.queue = Queue()
        self.instances = Instances(engine, limits, lanes, actions)
        self.running: dict[Run, None] = {}
        self.residence = Residence(engine, limits.weights, self.queue, self.instances)
        self.recovery = Recovery(self.residence, memory, paging, actions)
        self.counts = Counts()
        self._audits = Audits() if limits.audit else None
        self._unpadded: Unpadded | None = None  # It has this once an audit has failed.
        self._most, self._most_bytes = limits.max_queue, limits.max_queue_bytes
        self.max_batch = limits.max_batch
        self._memory = memory
        self._paging = paging
        self._traffic = traffic
        self._actions = actions
        self._lanes = lanes
        self._pacing = Pacing()
        self._revisit_due = False
        self._endings = Endings(engine, self.queue, self.counts, actions)
        self._batcher = Batcher(self.queue, self.running, self._endings)
        self._starts = StartPolicy(self.queue, self.running, self.instances, self._pacing)
        self.wants_lane_of = self._starts.wants_lane_of

    # Arriving

    def submit(self, request: Request, now: float) -> None:
        queue, instances = self.queue, self.instances
        if gathering := self._pacing.returning and request.group.has_state:
            self._pacing.arrived(now)
        if self.refusal is not None or instances.unclaimed is not None:
            self._turn_away(request, now)
        elif (
            not queue.size
            and instances.idle
            and self.residence.is_resident
            and not self.recovery.paused
            and (rows := request.rows) <= request.group.capacity
            and (not (self.running or gathering) or rows == request.group.capacity)
        ):
            request.state = REQUEST[request.state, RUN]
            request.started, request.next_row, request.running = now, rows, 1
            bucket = request.group.bucket_for(rows, request.length)
            instance = instances.lease(request.group, bucket)
            self._start(Run(self.id, instance, bucket, [(request, 0, rows)]), now)
        elif (
            queue.size - queue.exempt + request.count <= self._most
            and queue.nbytes + request.nbytes <= self._most_bytes
        ) or self._make_way(request, now):
            request.state = REQUEST[request.state, ACCEPT]
            queue.accept(request)
            if not self.residence.is_resident:
                self._paging.want(self.residence, now)
            elif (instances.idle or not instances.complete) and not self._starts.is_early(request):
                self._arrived(request, now)

    def submit_all(self, requests: Iterable[Request], now: float) -> None:
        """Queue requests together, so that the first batch can take from them all.

        They are exempt from the queue's limits, since their caller bounds their number and size.
        """
        for request in requests:
            if self._pacing.returning and request.group.has_state:
                self._pacing.arrived(now)
            self._accept_exempt(request, now)
        self.dispatch(now)

    def _accept_exempt(self, request: Request, now: float) -> None:
        request.exempt, request.nbytes = True, 0
        if self.refusal is not None or self.instances.unclaimed is not None:
            self._turn_away(request, now)
        else:
            request.state = REQUEST[request.state, ACCEPT]
            request.deadline = max(request.deadline, now)
            self.queue.accept(request)
            if not self.residence.is_resident:
                self._paging.want(self.residence, now)

    def _follow(self, answered: list[Request], now: float) -> bool:
        """Queue the rest of their steps, and say whether any has more."""
        following = [each.following for each in answered if each.following is not None]
        for request in following:
            request.arrived, request.deadline = now, now + (request.deadline - request.arrived)
            self._accept_exempt(request, now)
        return bool(following)

    def has_room(self, count: int, nbytes: int) -> bool:
        """Whether so many more requests would be accepted together, with none displaced."""
        queue = self.queue
        return (
            self.refusal is None
            and self._unpadded is None
            and queue.size - queue.exempt + count <= self._most
            and queue.nbytes + nbytes <= self._most_bytes
        )

    def _turn_away(self, request: Request, now: float) -> None:
        if self.refusal is not None:
            self._endings.drop(request, "closed", copy_of(self.refusal), now)
        else:
            error, self.instances.unclaimed = self.instances.unclaimed, None
            self._endings.drop(request, "failed", error, now)

    def _make_way(self, request: Request, now: float) -> bool:
        """Keep the queue within its bounds, at the cost of its least urgent requests."""
        queue = self.queue
        # An instance with no batch takes some requests on its next turn, so those do not count.
        places = max(len(self.instances.open) - len(self.running), 0) * self.max_batch
        displaced = queue.displaced_by(request, self._most + places, self._most_bytes)
        full = f"{queue.size} requests are waiting, with {queue.nbytes:,} bytes. Try again later."
        for bundle, count in ({request: request.count} if displaced is None else displaced).items():
            refused = self._endings.part_of(bundle, bundle.count - count, bundle.count)
            self._endings.drop(refused, "overloaded", Overloaded(full), now)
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
        has_lane = bool(self.instances.idle) or self.may_grow(now)
        return has_lane and self._starts.next_to_start(self.state) is not None

    def revisit(self, now: float) -> None:
        self._revisit_due, self._pacing.returning = False, 0
        self.dispatch(now)

    def cancel(self, requests: Iterable[Request], now: float) -> None:
        """If a request is in a batch, the batch runs on and keeps its lane to the end."""
        for request in requests:
            if request.state in (QUEUED, STARTED):
                self._endings.drop(request, "cancelled", None, now)
        self.dispatch(now)

    def withdraw(self, bundle: Request, start: int, stop: int, now: float) -> None:
        if bundle.state is QUEUED:
            self.cancel([self._endings.part_of(bundle, start, stop)], now)

    def expire(self, request: Request, now: float) -> None:
        if request.state is QUEUED and request.deadline <= now:
            self._endings.expire(request, now)
            self.dispatch(now)

    # Starting

    def rank(self) -> tuple[int, int]:
        """Of the engines that want a lane, the one with the least gets it."""
        return self.queue.order.first().priority if self.queue.size else 0, self.residence.turns[1]

    def dispatch(self, now: float, *, only_full: bool = False, once: bool = False) -> bool:
        """Start all that should start, and see whether a drain is over.

        With ``once``, return True as soon as its rank may have changed, with the rest not done.
        """
        queue, instances = self.queue, self.instances
        may_start = self.residence.is_resident and not self.recovery.paused
        self._pacing.enough = 0
        while queue.size and may_start and (queue.full_groups or not only_full):
            head = self._starts.next_to_start(self.state)
            if (first := head or queue.order.first()).is_late(now):
                self._endings.expire(first, now)
            elif head is None:
                break
            elif instances.idle:
                parts, bucket, express = self._batcher.take(head, now, alone=bool(self._unpadded))
                instance = instances.lease(head.group, bucket)
                self._start(Run(self.id, instance, bucket, parts, express), now)
            else:
                # A lone caller should not get a second instance because its first is capturing.
                contended = self.running or queue.size > 1 or instances.kept_waiting
                if contended and self.may_grow(now):
                    instances.grow()
                break
            if once:
                return True
        if self.state is DRAINING and not (queue.size or self.running):
            self.tear_down(now)
        return False

    def may_grow(self, now: float) -> bool:
        return self.instances.may_grow(now) and not self._memory.claims

    def _start(self, batch: Run, now: float) -> None:
        traffic, first = self._traffic, batch.parts[0][0]
        priority = first.priority
        residence, traffic.begun = self.residence, traffic.begun + 1
        residence.turns = residence.turns[1], traffic.begun
        batch.started, batch.turn = now, 0 if traffic.running else traffic.begun
        is_behind = bool(traffic.running)
        if is_behind and priority < max(traffic.running.values()):
            others = (each for run, each in traffic.running.items() if run not in self.running)
            passes_others = priority < max(others, default=priority)
            is_behind, batch.urgent = False, passes_others or overtakes(first, self.running)
        batch.urgent |= batch.express
        traffic.running[batch], self.running[batch] = priority, None
        if self._unpadded:
            self._run_alone(batch, self._unpadded)
            return
        if batch.bucket not in batch.instance.graphs:
            self.instances.pad(batch)
            residence.is_saved &= batch.bucket in batch.instance.graphs
        elif batch.bucket.alternatives:
            move_to_fastest(batch)
        if is_behind and not batch.urgent:
            batch.heavy = is_heavy(batch)
        if first.steps > 1 and batch.bucket in batch.instance.graphs:
            batch.steps = steps_to_take(batch)
        if self._audits:
            bucket = batch.fitting or batch.bucket
            bucket.until_audit -= 1
            if bucket.until_audit <= 0 and (runs := self._audits.runs_for(batch)):
                batch.state = JOB[batch.state, Move.AUDIT]
                self._actions.append(Audit(batch, runs))
                return
        self._actions.append(batch)

    def audited(self, batch: Run, unpadded: Unpadded | None, now: float) -> None:
        """With ``unpadded``, the audit has failed."""
        assert self._audits is not None
        self._audits.ended(batch, now - batch.started, self.counts.executions)
        self._unpadded = self._unpadded or unpadded
        batch.state, batch.started = JOB[batch.state, RUN], now
        if self._unpadded:
            self._run_alone(batch, self._unpadded)
            if self.instances.stopped:  # The others that it had can no longer start.
                self.fail_waiting(self.instances.stopped, now)
        else:
            self._actions.append(batch)

    def _run_alone(self, batch: Run, unpadded: Unpadded) -> None:
        self.recovery.keep_first(batch)
        request, _, rows = batch.parts[0]
        batch.bucket, batch.fitting = unpadded(request, rows), None
        self.residence.is_saved &= batch.bucket in batch.instance.graphs
        self._actions.append(RunUnpadded(batch))

    # Ending

    def finished(self, batch: Run, error: Error | None, seconds: float, now: float) -> None:
        """The caller then lets the engines that wait for the batch's lane have it."""
        instance, bucket, traffic, counts = batch.instance, batch.bucket, self._traffic, self.counts
        del self.running[batch], traffic.running[batch]
        counts.executions += 1
        if error is None:
            if self._paging.claims:
                self._paging.release(Need.BATCH, self.residence)
            answered, count = self._endings.answer(batch, now)
            goes_on = batch.steps > 1 and self._follow(answered, now)
            has_others = count > 1 or self.running or self.queue.size
            if has_others and batch.parts[0][0].group.has_state and not goes_on:
                self._pacing.answered(count)
                self._revisit_soon()
            if not 0.875 * seconds < bucket.seconds <= seconds:
                bucket.measured(seconds, alone=batch.turn == traffic.begun)
            if count > 1 and seconds:
                on_host = max(now - batch.started - batch.waited - seconds * batch.steps, 0)
                bucket.host_seconds += (on_host - bucket.host_seconds) / 8
        else:
            if self._audits:
                self._audits.interrupted(batch)
            self._endings.fail(batch, error, now, requeued=self.recovery.requeue(batch, error, now))
        fitting = batch.fitting or bucket
        fitting.uses += 1
        if fitting not in instance.graphs:
            counts.enqueues += bucket not in instance.graphs
            if error is None and self.residence.is_resident and not self.instances.stopped:
                self.instances.ran_without_graph(instance, fitting, bucket, now)
        self._lanes.release(instance.lane)
        if self.state is CLOSING and not self.running:
            self._actions.append(TearDown(self.id))

    # Closing

    def drain(self, refusal: Error, now: float) -> None:
        if self.state is SERVING:
            self.state, self.refusal = ENGINE[self.state, Move.DRAIN], refusal
            self.dispatch(now)
        elif self.state is EngineState.FAILED:
            self.tear_down(now)

    def abort(self, refusal: Error, now: float) -> None:
        if self.state not in (CLOSING, EngineState.CLOSED):
            self.refusal = self.refusal or refusal
            self.tear_down(now)

    def fail(self, fault: Error, now: float) -> None:
        self.refusal = fault
        if self.state is SERVING:
            self.state = ENGINE[self.state, Move.FAIL]
            self._stop(now)
        elif self.state is DRAINING:
            self.tear_down(now)

    def tear_down(self, now: float) -> None:
        self.state = ENGINE[self.state, Move.CLOSE]
        self._stop(now)
        if not self.running:
            self._actions.append(TearDown(self.id))

    def _stop(self, now: float) -> None:
        """Fail whatever has rows that are not running. The running batches are left to end."""
        assert self.refusal is not None
        self.instances.stop(self.refusal, now)
        self.residence.begin_pending(now)  # Each now only tells its waiter.
        self.fail_waiting(self.refusal, now)

    def fail_waiting(self, error: Error, now: float) -> None:
        while self.residence.pending:
            self._actions.append(Notify(self.residence.pending.pop().waiter, copy_of(error)))
        for request in list(self.queue.order):
            self._endings.drop(request, "failed", copy_of(error), now)
