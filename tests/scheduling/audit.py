"""The rules that an engine's scheduling must keep, checked against books of our own.

The books are kept from the events and the actions. The scheduler's own state is read only for what
no action announces: measured times, graphs, a pause, and an instance that is to close or an engine
that is to be paged out. The rules that hold between engines are in ``simulation.py``.
"""

from collections import Counter
from dataclasses import dataclass, field, replace

from trt_async.errors import CallbackError, Expired, OutOfMemory, Overloaded
from trt_async.scheduling import starts
from trt_async.scheduling.actions import TaskKind
from trt_async.scheduling.work import Request


@dataclass(eq=False)
class Entry:
    """What has become of one request."""

    request: Request
    count: int  # The requests that it stands for.
    nbytes: int
    waiting: set  # The rows that are in no batch, and have not succeeded.
    succeeded: Counter = field(default_factory=Counter)
    exempt: bool = False
    started: bool = False  # It has been in a batch.
    put_back: bool = False  # It has had a lane once, so it may go ahead of its equals.
    ending: str | None = None
    error: Exception | None = None

    @property
    def rank(self):
        return self.request.priority, self.request.id


def rows_of(batch):
    return sum(rows for _, _, rows in batch.parts)


def count_of(entries):
    return sum(entry.count for entry in entries)


def priority_of(batch):
    return batch.parts[0][0].priority


def place_of(task):
    """A compilation leaves its lane free."""
    return "compiler" if task.kind is TaskKind.COMPILE else task.instance


class Audit:
    def __init__(self, engine, limits, busy):
        self.engine, self.limits = engine, limits
        self.busy = busy  # The batch or task on each lane. All the engines' audits share this.
        self.entries = {}
        self.unended = {}
        self.instances = engine.instances.open.copy()
        self.running, self.tasks = {}, {}  # Each is keyed by instance.
        self.last_turn = 0
        self.drafts = set()  # Those that have been sampled, and not discarded.
        self.revisits = 0
        self.wanted = False  # It has had work since it last began to leave.
        self.short = False  # A batch has lacked memory since it was last paged in.
        self.page = None  # The move of its weights that is under way.
        self.paged_out = self.saved = self.awaited_paging = False
        self.owed = set()  # The requests that were waiting when it was last paged in.
        self.apart = False  # One of its batches has failed the audit of its answers.
        self.stranded = False  # A page-in has just failed, so what waits may fail.
        self.closing = self.draining = self.stopped = self.tearing_down = self.closed = False
        self._newcomer, self._most, self._just_expired = None, 0, []

    def waiting(self):
        return [entry for entry in self.unended.values() if entry.waiting]

    def bounded(self):
        """The waiting requests that count towards the queue's limits."""
        return [entry for entry in self.waiting() if not entry.exempt]

    def serving(self):
        return [each for each in self.instances if each in self.engine.instances.open]

    def idle(self):
        return [each for each in self.serving() if each.lane not in self.busy]

    @property
    def held_back(self):
        return self.engine.recovery.paused or not self.engine.residence.is_resident

    def rank_for(self, lane, now):
        """Its claim to an idle lane, of which the least should win, or None if it has no claim."""
        waiting = [e for e in self.waiting() if e.started or now <= e.request.deadline]
        if not waiting or self.held_back or all(e.lane is not lane for e in self.serving()):
            return None
        head = min(waiting, key=lambda entry: entry.rank)
        return None if self._should_fill(head, waiting) else (head.request.priority, self.last_turn)

    # Events

    def submitted(self, request, *, exempt=False):
        entry = Entry(
            request,
            request.count,
            0 if exempt else request.nbytes,
            set(range(request.rows)),
            exempt=exempt,
        )
        self.entries[request] = self.unended[request] = entry
        self._newcomer = None if exempt else entry
        # The queue may also hold a batch for each instance that has none.
        spare = sum(each not in self.running for each in self.instances)
        self._most = self.limits.max_queue + spare * self.limits.max_batch

    def finished(self, batch, error):
        assert self.running.pop(batch.instance) is batch is self.busy.pop(batch.instance.lane)
        if error is None:
            for request, first, rows in batch.parts:
                self.entries[request].succeeded.update(range(first, first + rows))
        else:
            self.short |= isinstance(error, OutOfMemory)
            self._put_back(batch)

    def audited(self, batch, fails):
        self.apart |= fails
        if self.apart:  # It keeps its lane, and ``run_alone`` says which request is left in it.
            self._put_back(batch)

    def _put_back(self, batch):
        for request, first, rows in batch.parts:
            self.entries[request].waiting.update(range(first, first + rows))
            self.entries[request].put_back = True

    def task_ended(self, task, error):
        assert self.tasks.pop(place_of(task)) is task
        if task.kind is not TaskKind.COMPILE:
            assert self.busy.pop(task.instance.lane) is task
        if task.kind is TaskKind.SAMPLE and error is None:
            task.draft = object()
            self.drafts.add(task.draft)
            assert len(self.drafts) == 1, "one graph is made at a time"
        if task.kind is TaskKind.OPEN and error is None:
            self.instances.append(task.instance)

    def paged(self, page, error):
        assert self.page is page
        self.page, self.stranded = None, bool(error) and not page.out
        self.paged_out = page.out != bool(error)
        if error is None:
            self.short = False
            self.saved |= page.save
            self.owed = {entry for entry in self.waiting() if not entry.started}

    # Actions

    def move(self, page, urgent):
        """``urgent`` is the priority of the most urgent request of any other engine."""
        assert not self.stopped
        assert self.limits.weights
        assert self.paged_out != page.out
        assert self.page is None, "it is moved again before its copy has ended"
        self.page = page
        self.wanted = self._has_work() or (self.wanted and not page.out)
        if page.out:
            assert self.running == self.tasks == {}, "it is paged out under its own work"
            assert self.saved or page.save, "what TensorRT may have written is lost"
            for entry in self.owed & set(self.waiting()):
                assert entry.started or urgent < entry.request.priority or self.short, "it thrashes"
        else:
            assert self.wanted, "nothing has asked for it"

    def _has_work(self):
        return bool(self.waiting() or self.engine.residence.pending)

    def _uses_weights(self):
        assert (self.paged_out, self.page) == (False, None), "its weights are not there"

    def run_alone(self, batch, turn):
        ((request, first, count),) = batch.parts
        assert self.apart
        assert request.count == 1
        if batch.instance not in self.running:
            assert not self.stopped
            self.last_turn = turn
        self._uses_weights()
        self.saved &= batch.bucket in batch.instance.graphs
        assert self.busy.setdefault(batch.instance.lane, batch) is batch, "a lane has one user"
        self.running[batch.instance] = batch
        entry, rows = self.entries[request], set(range(first, first + count))
        assert rows <= entry.waiting
        entry.waiting -= rows
        for each in self.unended.values():  # Some have been cut from the batch, and queued again.
            if each.request.state == "started":
                each.started = each.put_back = True

    def run(self, batch, now):
        assert not self.apart, "it joins or pads after a mismatch"
        assert not self.stopped
        assert batch.instance in self.serving()
        self._uses_weights()
        self.saved &= batch.bucket in batch.instance.graphs
        assert self.busy.setdefault(batch.instance.lane, batch) is batch, "a lane has one user"
        if rows_of(batch) < batch.parts[0][0].group.capacity:
            waiting = self.waiting() + self._just_expired
            assert not self._should_fill(self.entries[batch.parts[0][0]], waiting), "no room"
        self._take(batch, now)
        self.running[batch.instance] = batch
        assert len(self.running) <= self.limits.lanes, "too many batches are in flight"

    def _take(self, batch, now):
        group = batch.parts[0][0].group
        fitting = next(b for b in group.buckets if b.rows >= rows_of(batch))
        assert (batch.fitting or batch.bucket) is fitting
        graphs = batch.instance.graphs
        if ready := [b for b in group.buckets if b.rows >= fitting.rows and b in graphs]:
            assert batch.bucket is ready[0], "it runs on the smallest graph that holds it"
        else:
            assert batch.bucket is fitting or batch.bucket in self.engine.instances.ready
        assert rows_of(batch) <= group.capacity
        taken = [self.entries[request] for request, _, _ in batch.parts]
        left = [entry for entry in self.waiting() if entry not in taken]
        self._check_order(taken[0], left + taken[1:])
        for entry, (request, first, count) in zip(taken, batch.parts, strict=True):
            self._check_order(entry, [other for other in left if other.request.group is group])
            rows = set(range(first, first + count))
            assert request.group is group
            assert request.count == entry.count
            assert entry.ending is None
            assert rows
            assert rows <= entry.waiting, "a row is in one batch at a time, until it succeeds"
            assert count == request.rows or request.rows > group.capacity, "a needless split"
            assert entry.started or now <= request.deadline, "it started after its deadline"
            entry.waiting -= rows
            entry.started = True
        self._just_expired.clear()

    def _check_order(self, entry, others):
        for other in others:
            assert entry.request.priority <= other.request.priority, "the more urgent goes first"
            assert entry.put_back or entry.rank <= other.rank, "equals go in order of arrival"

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
                bucket.rows / taken * full.seconds / full.rows if measured else starts.UNMEASURED
            )
            demand += min(share, 1)
        return not (
            demand < starts.DEMAND
            or any(count >= group.capacity for group, count in rows.items())
            or self.draining
            or head.started
            or all(head.request.priority < priority_of(batch) for batch in self.running.values())
        )

    def split(self, bundle, part):
        whole = self.unended[bundle]
        assert 0 < part.count < whole.count
        assert whole.waiting, "a bundle is not split while it runs"
        assert part.rows * whole.count == part.count * len(whole.waiting), "between requests"
        own = replace(whole, request=part, count=part.count, waiting=set(range(part.rows)))
        own.succeeded, own.nbytes = Counter(), part.nbytes
        whole.nbytes -= part.nbytes
        self.entries[part] = self.unended[part] = own
        whole.count -= part.count
        whole.waiting = set(range(len(whole.waiting) - part.rows))
        if self._newcomer is whole:
            self._newcomer = None

    def task(self, task):
        assert not self.stopped
        if task.kind not in (TaskKind.RETIRE, TaskKind.EVICT, TaskKind.CLOSE):
            self._uses_weights()
            self.saved = False
        if task.kind is TaskKind.OPEN:
            assert all(other.kind is not TaskKind.OPEN for other in self.tasks.values())
            assert len(self.instances) < self.limits.lanes, "too many instances"
            assert all(each.lane is not task.instance.lane for each in self.instances)
            assert task.instance.lane.key[0] == self.limits.size_class
        else:
            assert task.instance in self.instances
        if task.kind is not TaskKind.COMPILE:
            assert self.busy.setdefault(task.instance.lane, task) is task, "a lane has one user"
        if task.kind in (TaskKind.OPEN, TaskKind.CLOSE):
            assert "compiler" not in self.tasks, "it would hold a lane while it waits for a thread"
        if task.kind in (TaskKind.COMPILE, TaskKind.CAPTURE):
            assert task.draft in self.drafts
            assert task.bucket not in task.instance.graphs
        if task.kind is TaskKind.CLOSE:
            self.instances.remove(task.instance)
            assert self.instances, "the last instance stays"
        assert self.tasks.setdefault(place_of(task), task) is task

    def resolve(self, resolve):
        for request, _, _ in resolve.batch.parts if isinstance(resolve.error, OutOfMemory) else ():
            entry = self.entries[request]
            if request.started == request.next_row == 0 and not entry.succeeded:
                entry.started, entry.nbytes = False, 0  # It waits for memory, and can expire.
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
            assert not entry.started, "it was said never to have run"
            assert isinstance(drop.error, Expired)
            assert drop.request.deadline <= now
            self._just_expired.append(entry)
        elif drop.reason == "overloaded":
            assert isinstance(drop.error, Overloaded)
            self._check_refusal(entry)
        elif drop.reason == "closed":
            assert self.draining or self.stopped
        elif drop.reason == "failed" and not self.stranded:
            assert self.stopped or entry is self._newcomer or entry.exempt
            assert self.stopped or isinstance(drop.error, CallbackError)
        self._end(drop.request, drop.reason, drop.error)

    def _check_refusal(self, refused):
        newcomer = self._newcomer
        assert not refused.exempt, "an exempt request is never refused"
        assert newcomer, "an exempt request displaces no other"
        others = [entry for entry in self.bounded() if entry is not newcomer]
        if refused is newcomer:
            others = [entry for entry in others if entry.started or entry.rank < newcomer.rank]
        else:
            assert refused.request.priority > newcomer.request.priority
            # One that was refused memory waits again, and may be ahead of its equals.
            ahead = [e for e in others if e.put_back and e.rank[0] == refused.rank[0]]
            rest = [e for e in others if not e.started and (e is refused or e not in ahead)]
            assert refused.rank == max(entry.rank for entry in rest)
        # An instance that is to close is not counted as spare, so then the bound may be lower.
        exact = self.instances == self.serving()
        most = self._most if exact else self.limits.max_queue
        assert count_of([*others, newcomer]) > most or not self._bytes_fit([*others, newcomer]), (
            "there was room"
        )

    def _bytes_fit(self, waiting):
        sizes = [entry.nbytes for entry in waiting if entry.nbytes and not entry.started]
        return len(sizes) <= 1 or sum(sizes) <= self.limits.max_queue_bytes

    def _end(self, request, ending, error):
        assert request in self.unended, "a request ends once"
        entry = self.unended.pop(request)
        assert request.count == entry.count
        entry.ending, entry.error = ending, error
        return entry

    def tear_down(self):
        assert not self.tearing_down
        assert not self.running, "a teardown waits for the engine's batches"
        assert self.stopped or (self.draining and not self.unended), "a drain finishes its work"
        self.stopped = self.tearing_down = True

    # After each event

    def check(self, *, freeing):
        waiting, bounded, newcomer = self.waiting(), self.bounded(), self._newcomer
        self._newcomer, self.stranded = None, False
        self.wanted |= self._has_work()
        self._just_expired.clear()
        assert self._bytes_fit(bounded), "too many bytes wait"
        assert newcomer not in bounded or count_of(bounded) <= self._most, "too many requests wait"
        assert self.engine.queue.size == count_of(waiting)
        assert self.engine.queue.exempt == len(waiting) - len(bounded)
        assert self.revisits <= 1
        if self.closed:
            return
        assert Counter(self.engine.instances.idle) == Counter(self.idle())
        for each in self.serving():
            tasks = [t for t in [*each.lane.tasks, *self.tasks.values()] if t.instance is each]
            retiring = sum(task.kind is TaskKind.RETIRE for task in tasks)
            assert len(each.graphs) - retiring <= self.limits.graphs, "too many graphs"
        if self.stopped:
            assert not waiting
        if self.closing and not (self.unended or self.running):
            assert self.tearing_down, "its work is over, and nothing says so"
        in_batches = {request for batch in self.running.values() for request, _, _ in batch.parts}
        for request, entry in self.unended.items():
            assert entry.waiting or request in in_batches, "a request has been forgotten"
        if waiting and self.idle() and not self.revisits:
            head = min(waiting, key=lambda entry: entry.rank)
            paused = self.held_back and freeing
            assert paused or self._should_fill(head, waiting), "it waits, and a lane could run it"
