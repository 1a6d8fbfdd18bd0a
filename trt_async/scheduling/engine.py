"""One engine's scheduling: from a request's arrival, through its batches, to its end.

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
from math import inf

from trt_async.errors import (
    Error,
    Expired,
    Overloaded,
    copy_of,
)
from trt_async.scheduling import batches
from trt_async.scheduling.actions import (
    Action,
    Audit,
    Drop,
    Notify,
    Resolve,
    Revisit,
    Run,
    RunUnpadded,
    Split,
    TearDown,
)
from trt_async.scheduling.audits import Audits, Unpadded
from trt_async.scheduling.counts import Counts, Reason, Traffic
from trt_async.scheduling.instances import Instances
from trt_async.scheduling.lanes import LaneTable
from trt_async.scheduling.memory import MemoryPolicy
from trt_async.scheduling.paging import Need, Paging
from trt_async.scheduling.queue import Queue
from trt_async.scheduling.recovery import Recovery
from trt_async.scheduling.residence import Residence
from trt_async.scheduling.states import (
    ACCEPT,
    ANSWER,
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
from trt_async.scheduling.steps import TURN, Pacing, may_join, steps_to_take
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
        # The id of the first request that an express batch left out.
        self._passed_over: int | None = None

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
            queue.size - queue.patient + request.count <= self._most
            and queue.nbytes + request.nbytes <= self._most_bytes
        ) or self._make_way(request, now):
            request.state = REQUEST[request.state, ACCEPT]
            queue.accept(request)
            if not self.residence.is_resident:
                self._paging.want(self.residence, now)
            elif (instances.idle or not instances.complete) and not self._is_early(request):
                self._arrived(request, now)

    def submit_all(self, requests: Iterable[Request], now: float) -> None:
        """Queue requests together, so that the first batch can take from them all.

        They are patient: their caller bounds their number and size, so the queue's limits do not.
        """
        for request in requests:
            if self._pacing.returning and request.group.has_state:
                self._pacing.arrived(now)
            self._accept_patient(request, now)
        self.dispatch(now)

    def _accept_patient(self, request: Request, now: float) -> None:
        request.patient, request.nbytes = True, 0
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
            self._accept_patient(request, now)
        return bool(following)

    def has_room(self, count: int, nbytes: int) -> bool:
        """Whether so many more requests would be accepted together, with none displaced."""
        queue = self.queue
        return (
            self.refusal is None
            and self._unpadded is None
            and queue.size - queue.patient + count <= self._most
            and queue.nbytes + nbytes <= self._most_bytes
        )

    def _turn_away(self, request: Request, now: float) -> None:
        if self.refusal is not None:
            self._drop(request, "closed", copy_of(self.refusal), now)
        else:
            error, self.instances.unclaimed = self.instances.unclaimed, None
            self._drop(request, "failed", error, now)

    def _make_way(self, request: Request, now: float) -> bool:
        """Keep the queue within its bounds, at the cost of its least urgent requests."""
        queue = self.queue
        # An instance with no batch takes some requests on its next turn, so those do not count.
        places = max(len(self.instances.open) - len(self.running), 0) * self.max_batch
        displaced = queue.displaced_by(request, self._most + places, self._most_bytes)
        full = f"{queue.size} requests are waiting, with {queue.nbytes:,} bytes. Try again later."
        for bundle, count in ({request: request.count} if displaced is None else displaced).items():
            refused = self._part_of(bundle, bundle.count - count, bundle.count)
            self._drop(refused, "overloaded", Overloaded(full), now)
        return displaced is not None

    def _is_early(self, step: Request) -> bool:
        """Whether it only adds to like steps that wait for more."""
        queue = self.queue
        return (
            1 < queue.size < self._pacing.enough
            and len(queue.groups) == 1 == len(queue.order.levels)
            and step.deadline == inf
            and not queue.full_groups
        )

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
        return has_lane and self._next_to_start() is not None

    def revisit(self, now: float) -> None:
        self._revisit_due, self._pacing.returning = False, 0
        self.dispatch(now)

    def cancel(self, requests: Iterable[Request], now: float) -> None:
        """If a request is in a batch, the batch runs on and keeps its lane to the end."""
        for request in requests:
            if request.state in (QUEUED, STARTED):
                self._drop(request, "cancelled", None, now)
        self.dispatch(now)

    def withdraw(self, bundle: Request, start: int, stop: int, now: float) -> None:
        if bundle.state is QUEUED:
            self.cancel([self._part_of(bundle, start, stop)], now)

    def _part_of(self, bundle: Request, start: int, stop: int) -> Request:
        if stop - start == bundle.count:
            return bundle
        part = self.queue.split(bundle, start, stop)
        self._actions.append(Split(self.id, bundle, part))
        return part

    def expire(self, request: Request, now: float) -> None:
        if request.state is QUEUED and request.deadline <= now:
            self._expire(request, now)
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
            head = self._next_to_start()
            if (first := head or queue.order.first()).is_late(now):
                self._expire(first, now)
            elif head is None:
                break
            elif instances.idle:
                parts, bucket, express = self._take(head, now)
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
        if self.state is EngineState.DRAINING and not (queue.size or self.running):
            self.tear_down(now)
        return False

    def may_grow(self, now: float) -> bool:
        return self.instances.may_grow(now) and not self._memory.claims

    def _next_to_start(self) -> Request | None:
        order = self.queue.order
        if self._worth_starting(head := order.first()):
            return head
        if head.group.has_state and len(self.queue.groups) > 1:
            # A prompt need not wait behind the steps that are about to join a batch.
            joined = {batch.parts[0][0].group for batch in self.running if batch.steps > 1}
            other = next((each for each in order if each.group not in joined), head)
            if other is not head and self._worth_starting(other):
                return other
        return None

    def _worth_starting(self, head: Request) -> bool:
        """Whether a request should go now, or wait for its batch to fill."""
        if self.queue.full_groups or self.state is not SERVING:
            return True
        if not (self.running or self._pacing.returning):
            return True
        if head.state is not QUEUED or (self.running and self._overtakes(head)):
            return True
        group = head.group
        if group.has_state:
            # A batch with no graph may be compiling, and is not worth waiting for.
            own = [b for b in self.running if b.parts[0][0].group is group and may_join(b)]
            running = sum([len(b.parts) for b in own if b.bucket in b.instance.graphs])
            if running or self._pacing.returning:
                waiting = self.queue.groups[group].rows
                return self._pacing.is_due(group, waiting, running, head.steps)
        # One that generates would not leave room by itself.
        brief = (batch for batch in self.running if batch.steps == 1)
        return batches.has_room((b.parts[0][0].group, b.bucket) for b in brief)

    def wants_lane_of(self, batch: Run, now: float) -> bool:
        """Whether a batch that generates should end, for the sake of what waits here."""
        lane, queue, own = batch.instance.lane, self.queue, batch.parts[0][0]
        if not (queue.size and any(each.lane is lane for each in self.instances.open)):
            return False
        if own.group in queue.groups and may_join(batch):
            return True
        if self.instances.idle:
            return False
        head = queue.order.first()
        is_brief = head.steps == 1 and head.priority == own.priority
        return is_brief or head.priority < own.priority or now > batch.started + TURN

    def _overtakes(self, request: Request) -> bool:
        """Whether it is more urgent than all that is running."""
        return all(request.priority < batch.parts[0][0].priority for batch in self.running)

    def _take(self, head: Request, now: float) -> tuple[list[Part], Bucket, bool]:
        """Take a batch from the queue. It begins with ``head``, which must not have expired."""
        queue = self.queue
        # An express batch leaves out less urgent requests, so with many priorities no batch would
        # be full. Therefore only one express batch runs at a time, and a request that was left out
        # may not leave out others.
        express = not any(batch.express for batch in self.running)
        waiting = queue.groups[head.group]
        room = batches.rows_to_take(head.group, waiting.rows)
        if head.steps > 1:  # Any that were left out would end its batch, in order to join it.
            room = min(waiting.rows, head.group.capacity)
        if self._unpadded:  # It takes one request, so that the others can still expire.
            head.alone, room = head.count == 1, min(room, head.rows // head.count)
        plain, rows = queue.take_plain(head, room, now)
        if rows < room and waiting and (first := waiting.first()).count > 1:
            fitting = (room - rows) * first.count // first.rows
            is_plain = first.state is QUEUED and first.priority == head.priority
            if fitting and is_plain and not first.is_late(now):
                plain.append(self._part_of(first, 0, fitting))
                rows += plain[-1].rows
        parts, state, shortened = [], REQUEST[QUEUED, RUN], False
        for request in plain:
            request.state, request.started, request.running = state, now, 1
            request.next_row = request.rows
            parts.append((request, 0, request.rows))
        if rows < room and waiting:
            may_shorten = express and head.id != self._passed_over
            choice = batches.choose(waiting, head, rows, room, now, express=may_shorten)
            for request in choice.expired:
                self._expire(request, now)
            for part in choice.parts:
                self._take_part(part, now)
            parts, rows, shortened = parts + choice.parts, choice.rows, choice.express
            if shortened and waiting:
                self._passed_over = waiting.first().id
        express = express and (shortened or (bool(self.running) and self._overtakes(head)))
        length = max([part[0].length for part in parts]) if head.group.has_state else 0
        return parts, head.group.bucket_for(rows, length), express

    def _take_part(self, part: Part, now: float) -> None:
        request, first, rows = part
        if request.retries:
            request.retries = request.retries[1:]
        else:
            request.next_row = first + rows
        last = request.next_row == request.rows and not request.retries
        self.queue.take(request, rows, last=last)
        if request.state is not STARTED:
            request.started = now
        request.state = REQUEST[request.state, RUN]
        request.running += 1

    def _start(self, batch: Run, now: float) -> None:
        traffic, priority = self._traffic, batch.parts[0][0].priority
        residence, traffic.begun = self.residence, traffic.begun + 1
        residence.turns = residence.turns[1], traffic.begun
        batch.started, batch.turn = now, 0 if traffic.running else traffic.begun
        if len(traffic.running) > len(self.running):
            others = (each for run, each in traffic.running.items() if run not in self.running)
            batch.urgent = priority < max(others)
        batch.urgent |= batch.express
        traffic.running[batch], self.running[batch] = priority, None
        if self._unpadded:
            self._run_alone(batch, self._unpadded)
            return
        if batch.bucket not in batch.instance.graphs:
            self.instances.pad(batch)
            residence.is_saved &= batch.bucket in batch.instance.graphs
        elif batch.bucket.alternatives:
            batches.move_to_fastest(batch)
        if batch.parts[0][0].steps > 1 and batch.bucket in batch.instance.graphs:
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
            answered, count, size, waited, ran = [], 0, 0, 0.0, 0.0
            for request, _, rows in batch.parts:
                size += rows
                request.running -= 1
                if request.state is STARTED and not (request.running or request.queued):
                    request.state = _ANSWERED
                    answered.append(request)
                    count += (each := request.count)
                    waited += each * (request.started - request.arrived)
                    ran += each * (now - request.started)
            self._actions.append(Resolve(batch, answered, None, now))
            counts.answered += count
            counts.queue_seconds += waited
            counts.run_seconds += ran
            tally = counts.batches[size]
            tally.count += 1
            tally.seconds += now - batch.started
            goes_on = batch.steps > 1 and self._follow(answered, now)
            has_company = count > 1 or self.running or self.queue.size
            if request.group.has_state and has_company and not goes_on:
                self._pacing.answered(count)
                self._revisit_soon()
            if not 0.875 * seconds < bucket.seconds <= seconds:
                bucket.measured(seconds, alone=batch.turn == traffic.begun)
            if count > 1 and seconds:
                on_host = max(now - batch.started - seconds * batch.steps, 0)
                bucket.host_seconds += (on_host - bucket.host_seconds) / 8
        else:
            self._failed(batch, error, now)
        fitting = batch.fitting or bucket
        fitting.uses += 1
        if fitting not in instance.graphs:
            counts.enqueues += bucket not in instance.graphs
            if error is None and self.residence.is_resident and not self.instances.stopped:
                self.instances.ran_without_graph(instance, fitting, bucket, now)
        self._lanes.release(instance.lane)
        if self.state is EngineState.CLOSING and not self.running:
            self._actions.append(TearDown(self.id))

    def _failed(self, batch: Run, error: Error, now: float) -> None:
        failed = []
        if self._audits:
            self._audits.interrupted(batch)
        if not self.recovery.requeue(batch, error, now):
            for request, _, _ in batch.parts:
                request.running -= 1
                if request.state is STARTED:
                    self._end(request, "failed")
                    failed.append(request)
        self._actions.append(Resolve(batch, failed, error, now))
        for request, _, _ in batch.parts:
            if request.is_late(now):
                self._expire(request, now)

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
        self.counts.ended[reason] += request.count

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
            self._drop(request, "failed", copy_of(error), now)
