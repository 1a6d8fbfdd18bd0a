"""The rules that an engine's scheduling must keep, checked against books of our own.

The books are kept from the events and the actions. The scheduler's own state is read only for what
no action announces: measured times, a pause, a lane that is to close, and a staged batch put back.
"""

from collections import Counter
from dataclasses import dataclass, field

from trt_async.errors import Expired, Overloaded
from trt_async.scheduling import batching
from trt_async.scheduling.actions import TaskKind
from trt_async.scheduling.work import Request


@dataclass(eq=False)
class Entry:
    """What has become of one request."""

    request: Request
    waiting: set  # The rows that are in no batch, and have not succeeded.
    succeeded: Counter = field(default_factory=Counter)
    started: bool = False  # It has been in a batch, perhaps one that was only staged.
    ran: bool = False
    put_back: bool = False  # It has had a lane once, so it may go ahead of its equals.
    ending: str | None = None
    error: Exception | None = None

    @property
    def rank(self):
        return self.request.priority, self.request.id


def rows_of(batch):
    return sum(rows for _, _, rows in batch.parts)


def priority_of(batch):
    return batch.parts[0][0].priority


def place_of(task):
    """A compilation leaves its lane free."""
    return "compiler" if task.kind is TaskKind.COMPILE else task.lane


class Audit:
    def __init__(self, engine, limits):
        self.engine, self.limits = engine, limits
        self.entries = {}
        self.unended = {}
        self.lanes = engine.lanes.open.copy()
        self.running, self.staged, self.tasks = {}, {}, {}  # Each is keyed by lane.
        self.drafts = set()  # Those that have been sampled, and not discarded.
        self.revisits = 0
        self.draining = self.stopped = self.tearing_down = self.closed = False
        self._newcomer, self._most, self._just_expired = None, 0, []

    def waiting(self):
        return [entry for entry in self.unended.values() if entry.waiting]

    def idle_lanes(self):
        return [lane for lane in self.lanes if lane not in self.running and lane not in self.tasks]

    # Events

    def submitted(self, request):
        self._newcomer = Entry(request, set(range(request.rows)))
        self.entries[request] = self.unended[request] = self._newcomer
        # The queue may also hold what the lanes with no batch are about to take.
        spare = sum(lane not in self.running for lane in self.lanes)
        self._most = self.limits.max_queue + spare * self.limits.max_batch

    def finished(self, batch, error, actions):
        assert self.running.pop(batch.lane) is batch
        if error is None:
            for request, first, rows in batch.parts:
                self.entries[request].succeeded.update(range(first, first + rows))
        else:
            self._put_back(batch)
        staged = self.staged.get(batch.lane)
        if staged and staged not in actions and staged is not self.engine.staged.get(batch.lane):
            self._put_back(self.staged.pop(batch.lane))

    def _put_back(self, batch):
        for request, first, rows in batch.parts:
            self.entries[request].waiting.update(range(first, first + rows))
            self.entries[request].put_back = True

    def task_ended(self, task, error):
        assert self.tasks.pop(place_of(task)) is task
        if task.kind is TaskKind.SAMPLE and error is None:
            task.draft = object()
            self.drafts.add(task.draft)
            assert len(self.drafts) == 1, "one graph is made at a time"
        if task.kind is TaskKind.OPEN and error is None:
            self.lanes.append(task.lane)

    # Actions

    def run(self, batch, now):
        assert not self.stopped
        assert batch.lane in self.idle_lanes(), "a lane does one thing at a time"
        if self.staged.get(batch.lane) is batch:
            del self.staged[batch.lane]
            assert all(entry.request.priority >= priority_of(batch) for entry in self.waiting())
        else:
            if batch.lane in self.staged:
                assert priority_of(batch) < priority_of(self.staged[batch.lane])
            elif rows_of(batch) < batch.parts[0][0].group.capacity:
                waiting = self.waiting() + self._just_expired
                assert not self._should_fill(self.entries[batch.parts[0][0]], waiting), "no room"
            self._take(batch, now)
        for request, _, _ in batch.parts:
            entry = self.entries[request]
            assert entry.ending != "expired", "it was said never to have run"
            assert entry.ran or entry.ending or now <= request.deadline, "it ran past its deadline"
            entry.ran = True
        self.running[batch.lane] = batch

    def stage(self, batch, now):
        assert batch.lane in self.running
        assert batch.lane not in self.staged
        assert batch.bucket.large
        assert not self.idle_lanes()
        self._take(batch, now)
        self.staged[batch.lane] = batch

    def _take(self, batch, now):
        group = batch.parts[0][0].group
        fitting = next(b for b in group.buckets if b.rows >= rows_of(batch))
        assert (batch.fitting or batch.bucket) is fitting
        if ready := [b for b in group.buckets if b.rows >= fitting.rows and b in batch.lane.graphs]:
            assert batch.bucket is ready[0], "it runs on the smallest graph that holds it"
        else:
            assert batch.bucket is fitting or batch.bucket in self.engine.lanes.ready
        assert rows_of(batch) <= group.capacity
        taken = [self.entries[request] for request, _, _ in batch.parts]
        left = [entry for entry in self.waiting() if entry not in taken]
        self._check_order(taken[0], left + taken[1:])
        for entry, (request, first, count) in zip(taken, batch.parts, strict=True):
            self._check_order(entry, [other for other in left if other.request.group is group])
            rows = set(range(first, first + count))
            assert request.group is group
            assert entry.ending is None
            assert rows
            assert rows <= entry.waiting, "a row is in one batch at a time, until it succeeds"
            assert count == request.rows or request.rows > group.capacity, "a needless split"
            assert entry.ran or now <= request.deadline, "it started after its deadline"
            entry.waiting -= rows
            entry.started = True
        self._just_expired.clear()

    def _check_order(self, entry, others):
        for other in others:
            assert entry.request.priority <= other.request.priority, "the more urgent goes first"
            assert entry.put_back or entry.rank < other.rank, "equals go in order of arrival"

    def _should_fill(self, head, waiting):
        """Whether the first request must wait for its batch to fill, though a lane is idle."""
        rows = Counter()
        for entry in waiting:
            rows[entry.request.group] += len(entry.waiting)
        demand = 0.0
        for batch in self.running.values():
            bucket, full = batch.bucket, batch.parts[0][0].group.buckets[-1]
            measured = bucket.seconds and full.seconds
            taken = bucket.seconds + bucket.host_seconds
            share = (
                bucket.rows / taken * full.seconds / full.rows if measured else batching.UNMEASURED
            )
            demand += min(share, 1)
        return not (
            demand < batching.DEMAND
            or any(count >= group.capacity for group, count in rows.items())
            or self.draining
            or head.started
            or all(head.request.priority < priority_of(batch) for batch in self.running.values())
        )

    def task(self, task):
        assert not self.stopped
        if task.kind is TaskKind.OPEN:
            assert all(other.kind is not TaskKind.OPEN for other in self.tasks.values())
            staying = [lane for lane in self.lanes if lane in self.engine.lanes.open]
            assert len(staying) < self.limits.lanes, "too many lanes"
        elif task.kind is not TaskKind.COMPILE:
            assert task.lane in self.idle_lanes(), "a lane does one thing at a time"
            assert task.lane not in self.staged
        if task.kind in (TaskKind.COMPILE, TaskKind.CAPTURE):
            assert task.draft in self.drafts
            assert task.bucket not in task.lane.graphs
        if task.kind is TaskKind.CLOSE:
            self.lanes.remove(task.lane)
            assert self.lanes, "the last lane stays"
        assert self.tasks.setdefault(place_of(task), task) is task

    def resolve(self, resolve):
        for request in resolve.requests:
            assert any(request is part[0] for part in resolve.batch.parts)
            entry = self._end(request, "failed" if resolve.error else "answered", resolve.error)
            if resolve.error is None:
                assert entry.succeeded == Counter(range(request.rows)), "each row runs once"

    def drop(self, drop, now):
        entry = self.entries[drop.request]
        assert (drop.error is None) == (drop.reason == "cancelled")
        if drop.reason in ("overloaded", "closed"):
            assert not entry.started, "it was said never to have run"
        if drop.reason == "expired":
            assert not entry.ran, "it was said never to have run"
            assert isinstance(drop.error, Expired)
            assert drop.request.deadline <= now
            self._just_expired.append(entry)
        elif drop.reason == "overloaded":
            assert isinstance(drop.error, Overloaded)
            self._check_refusal(entry)
        elif drop.reason == "closed":
            assert self.draining or self.stopped
        elif drop.reason == "failed":
            assert self.stopped or entry is self._newcomer
        self._end(drop.request, drop.reason, drop.error)

    def _check_refusal(self, refused):
        newcomer = self._newcomer
        others = [entry for entry in self.waiting() if entry is not newcomer]
        if refused is newcomer:
            others = [entry for entry in others if entry.started or entry.rank < newcomer.rank]
        else:
            assert refused.request.priority > newcomer.request.priority
            assert refused.rank == max(entry.rank for entry in others if not entry.started)
        # A lane that is to close is not counted as spare, so then the bound may be lower.
        exact = len(self.lanes) == len(self.engine.lanes.open)
        most = self._most if exact else self.limits.max_queue
        assert len(others) >= most or not self._bytes_fit([*others, newcomer]), "there was room"

    def _bytes_fit(self, waiting):
        sizes = [entry.request.nbytes for entry in waiting if not entry.started]
        return len(sizes) <= 1 or sum(sizes) <= self.limits.max_queue_bytes

    def _end(self, request, ending, error):
        assert request in self.unended, "a request ends once"
        entry = self.unended.pop(request)
        entry.ending, entry.error = ending, error
        return entry

    def tear_down(self):
        assert not self.tearing_down
        assert self.stopped or (self.draining and not self.unended), "a drain finishes its work"
        self.stopped = self.tearing_down = True

    # After each event

    def check(self, *, freeing):
        waiting, newcomer = self.waiting(), self._newcomer
        self._newcomer = None
        self._just_expired.clear()
        assert self._bytes_fit(waiting), "too many bytes wait"
        assert newcomer not in waiting or len(waiting) <= self._most, "too many requests wait"
        assert self.engine.queue.size == len(waiting)
        assert self.revisits <= 1
        for lane in self.lanes:
            retiring = sum(t.kind is TaskKind.RETIRE for t in [*lane.tasks, *self.tasks.values()])
            assert len(lane.graphs) - retiring <= self.limits.graphs, "too many graphs"
        if self.stopped:
            assert not waiting
            self.staged.clear()
        elif self.draining:
            assert self.unended or self.running, "the drain is over, and nothing says so"
        batches = [*self.running.values(), *self.staged.values()]
        in_batches = {request for batch in batches for request, _, _ in batch.parts}
        for request, entry in self.unended.items():
            assert entry.waiting or request in in_batches, "a request has been forgotten"
        assert self.staged.keys() <= self.running.keys()
        if waiting and self.idle_lanes() and not self.revisits:
            head = min(waiting, key=lambda entry: entry.rank)
            paused = self.engine.paused and freeing
            assert paused or self._should_fill(head, waiting), "it waits, and a lane could run it"
