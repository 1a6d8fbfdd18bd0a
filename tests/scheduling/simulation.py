"""Stands in for the dispatcher and the GPU: it takes the actions, and owes the reports.

Nothing happens until a test says so, and time is a number. Every event is audited, so an example
that uses this also checks the rules in ``audit.py``, and the rules between engines that are here.
"""

from collections import Counter
from itertools import count, islice
from math import inf

from tests.scheduling.audit import Audit, priority_of
from trt_async.errors import Closed, DeviceFault, OutOfMemory
from trt_async.scheduling import actions
from trt_async.scheduling.actions import TaskKind
from trt_async.scheduling.scheduler import Scheduler
from trt_async.scheduling.states import JobState, LaneState
from trt_async.scheduling.work import Bucket, Group, Limits, Request


def make_group(*sizes, seconds=None, capacity=None):
    """``seconds`` has the measured time of each size."""
    buckets = tuple(Bucket(rows, object()) for rows in sizes)
    for bucket, measured in zip(buckets, seconds or [0.0] * len(sizes), strict=True):
        bucket.seconds = measured
    return Group(buckets, capacity or sizes[-1])


class Simulation:
    def __init__(self):
        self.scheduler = Scheduler()
        self.now = 0.0
        self.engines = []  # An audit for each.
        self.busy = {}  # The batch or task on each lane.
        self.reached = set()  # The states and situations that it has been in.
        self.history = []  # Every action.
        self.waiters = set()  # Those that have not been notified.
        self.notified = {}
        self.claims = []
        self.loads = set()  # The numbers of those that are under way.
        self.refused = False  # Whether anything has ever lacked memory.
        self.faulted = False
        self._asked = {}  # The waiter of each load's latest request for room.
        self._numbers = count(1)

    def add_engine(
        self, lanes=1, graphs=0, max_batch=8, max_queue=1000, max_queue_bytes=1 << 30, **more
    ):
        limits = Limits(lanes, graphs, max_batch, max_queue, max_queue_bytes, **more)
        engine = self.scheduler.add_engine(len(self.engines), limits)
        self.engines.append(audit := Audit(engine, limits, self.busy))
        audit.stopped = self.faulted
        return audit

    def open_engine(self, lanes=1, **limits):
        """An engine with an instance on every lane that it may use."""
        audit = self.add_engine(lanes, **limits)
        for _ in range(lanes - 1):
            self.grow(audit)
            self.end_task(*audit.tasks.values())
        return audit

    def batches(self):
        return [batch for audit in self.engines for batch in audit.running.values()]

    def auditing(self):
        return [batch for batch in self.batches() if batch.state is JobState.AUDITING]

    def tasks(self):
        return [task for audit in self.engines for task in audit.tasks.values()]

    def pages(self):
        return [audit.page for audit in self.engines if audit.page]

    def mapping(self):
        """The moves that have yet to get their memory, or to give it up."""
        return [page for page in self.pages() if self.engines[page.engine].paged_out != page.out]

    def seen(self, kind):
        return [action for action in self.history if isinstance(action, kind)]

    # What callers do

    def submit(self, audit, group, rows=1, *, priority=0, timeout=inf, nbytes=1, count=1):
        number, now, sizes = next(self._numbers), self.now, (count * rows, count * nbytes)
        request = Request(number, group, *sizes, priority, now, now + timeout, count=count)
        refused = audit.draining or audit.stopped
        audit.submitted(request)
        self._perform(self.scheduler.submit(audit.engine, request, now))
        assert not refused or audit.entries[request].ending == "closed"
        return request

    def submit_all(self, audit, group, count, rows=1, *, priority=0, timeout=inf, nbytes=1):
        """As ``map`` does."""
        now, numbers = self.now, islice(self._numbers, count)
        requests = [Request(n, group, rows, nbytes, priority, now, now + timeout) for n in numbers]
        for request in requests:
            audit.submitted(request, exempt=True)
        self._perform(self.scheduler.submit_all(audit.engine, requests, now))
        return requests

    def cancel(self, audit, request):
        if request.count > 1:
            self.withdraw(audit, request, 0, request.count)
            return
        ending = audit.entries[request].ending
        self._perform(self.scheduler.cancel(audit.engine, [request], self.now))
        assert audit.entries[request].ending == (ending or "cancelled")

    def withdraw(self, audit, bundle, start, stop):
        entry, cancelled = audit.entries[bundle], audit.engine.counts.ended["cancelled"]
        cancelled += 0 if entry.started or entry.ending else stop - start
        self._perform(self.scheduler.withdraw(audit.engine, bundle, start, stop, self.now))
        assert audit.engine.counts.ended["cancelled"] == cancelled

    def expire(self, audit, request):
        self._perform(self.scheduler.expire(audit.engine, request, self.now))
        entry = audit.entries[request]
        assert entry.ending or entry.started or self.now < request.deadline

    def grow(self, audit):
        waiter = self._new_waiter()
        self._perform(self.scheduler.grow(audit.engine, waiter, self.now))
        return waiter

    def warm(self, audit, instance, group, bucket):
        waiter, example = self._new_waiter(), Request(0, group, 1, 1, 0, self.now, inf)
        answer = self.scheduler.warm(audit.engine, instance, bucket, example, waiter, self.now)
        self._perform(answer)
        return waiter

    def measure(self, audit, group):
        waiter, example = self._new_waiter(), Request(0, group, 1, 1, 0, self.now, inf)
        bucket = group.buckets[0]
        self._perform(self.scheduler.measure(audit.engine, bucket, example, {}, waiter, self.now))

    def get_ready(self, audit, group):
        """As a load does."""
        self.warm(audit, audit.instances[0], group, largest := group.buckets[-1])
        self.settle()
        example = Request(0, group, 1, 1, 0, self.now, inf)
        self._perform(self.scheduler.readied(audit.engine, largest, example, self.now))

    def claim(self, error=None, ago=0.0):
        self.claims.append(waiter := self._new_waiter())
        error = error or OutOfMemory("no memory for a load")
        self._perform(self.scheduler.claim(waiter, error, self.now - ago, self.now))
        return waiter

    def release(self, waiter):
        self.claims.remove(waiter)
        self.waiters.discard(waiter)
        self._perform(self.scheduler.release(waiter, self.now), frees_lanes=True)

    def begin_load(self):
        self.loads.add(load := -next(self._numbers))
        self._perform(self.scheduler.load_began(load, self.now))
        return load

    def page_for_load(self, load, shortfall):
        waiter, error = self._new_waiter(), OutOfMemory.lacking(shortfall, "no memory for weights")
        self._note(error)
        self._asked[load] = waiter
        self._perform(self.scheduler.page_for_load(load, waiter, error, self.now))
        return waiter

    def end_load(self, load):
        self._perform(self.scheduler.release(load, self.now), frees_lanes=True)
        self.loads.remove(load)
        self._perform(self.scheduler.load_ended(load, self.now), frees_lanes=True)

    def freed(self):
        self._perform(self.scheduler.freed(self.now))

    def fail(self, error):
        self._note(error)
        self._perform(self.scheduler.failed(error, self.now))

    def close(self, audit, *, drain):
        audit.closing = True
        audit.draining |= drain
        audit.stopped |= not drain
        self._perform(self.scheduler.close(audit.engine, Closed("closed"), drain, self.now))
        assert audit.tearing_down or audit.running or not audit.stopped

    # The reports that are owed

    def revisit(self, audit):
        assert audit.revisits
        audit.revisits -= 1
        self._perform(self.scheduler.revisit(audit.engine, self.now))

    def end_audit(self, batch, *, fails=False):
        books = self.engines[batch.engine]
        books.audited(batch, fails)
        unpadded = (lambda request, rows: request.group.bucket_for(rows)) if fails else None
        answer = self.scheduler.audited(batch, unpadded, self.now)
        if books.apart:
            self.reached.add("a mismatch")
        else:
            assert answer.pop(0) is batch
        self._perform(answer)

    def hand_over(self, batch):
        self.scheduler.hand_over(batch)
        self.reached.add(repr(batch.state))

    def await_copies(self, batch):
        self.scheduler.await_copies(batch)
        self.reached.add(repr(batch.state))

    def launch(self, batch):
        if batch.state is JobState.COPYING:
            self.scheduler.copied(batch)
        self.scheduler.launched(batch)
        self.reached.add(repr(batch.state))

    def claim_job(self, batch):
        """Two threads look at once, and neither need be right that it has been launched."""
        launched = batch.state is JobState.LAUNCHED
        assert [self.scheduler.claim_job(batch) for _ in range(2)] == [launched, False]
        self.reached.add(repr(batch.state))

    def finish(self, batch, error=None, seconds=0.0):
        """Make whichever moves its job still needs, and report its end."""
        if batch.state is JobState.AUDITING and error is None:
            self.end_audit(batch)
        if batch.state in (JobState.STARTING, JobState.COPYING):
            self.launch(batch)
        self.scheduler.claim_job(batch)
        self._note(error)
        self.engines[batch.engine].finished(batch, error)  # Before any bundle of it is split.
        answer = self.scheduler.finished(batch, error, 0.0 if error else seconds, self.now)
        assert [a.batch for a in answer if isinstance(a, actions.Resolve)] == [batch]
        self.reached.add(repr(batch.state))
        self._perform(answer, frees_lanes=True)

    def end_task(self, task, error=None, seconds=0.0):
        self._note(error)
        if task.kind is TaskKind.EVICT:
            task.instance.largest_buffer = 0
        self.engines[task.engine].task_ended(task, error)
        answer = self.scheduler.task_ended(task, error, 0.0 if error else seconds, self.now)
        self._perform(answer, frees_lanes=True)

    def map_page(self, page):
        self.engines[page.engine].paged_out = False
        self._perform(self.scheduler.mapped(page, self.now), frees_lanes=True)

    def end_page(self, page, error=None):
        if not (page.out or error) and page in self.mapping():
            self.map_page(page)
        self._note(error)
        self.engines[page.engine].paged(page, error)
        self._perform(self.scheduler.paged(page, error, self.now), frees_lanes=True)

    def torn_down(self):
        """The engines that are being torn down, and whose tasks are over."""
        return [a for a in self.engines if a.tearing_down and not (a.closed or a.tasks or a.page)]

    def report_closed(self, audit):
        assert not audit.unended
        audit.closed = True
        self._perform(self.scheduler.closed(audit.engine, self.now), frees_lanes=True)

    def interrupt(self, audit):
        """After an interrupt, an engine is torn down with no report of its running batches."""
        self.close(audit, drain=False)
        while audit.tasks:
            self.end_task(next(iter(audit.tasks.values())))
        if audit.page:
            self.end_page(audit.page)
        while audit.running:
            del self.busy[audit.running.popitem()[0].lane]
            self.reached.add("closed with a batch running")
        audit.tearing_down = True
        audit.unended.clear()  # The dispatcher ends these.
        self.report_closed(audit)

    def settle(self, error=None):
        """Make every report that is owed, until none is. With ``error``, every batch fails."""
        for _ in range(10_000):
            if due := [audit for audit in self.engines if audit.revisits]:
                self.revisit(due[0])
            elif tasks := self.tasks():
                self.end_task(tasks[0])
            elif batches := self.batches():
                self.now += 1e-3
                self.finish(batches[0], error)
            elif pages := self.pages():
                self.end_page(pages[0], None if pages[0].out else error)
            elif done := self.torn_down():
                self.report_closed(done[0])
            elif loads := [load for load in self.loads if not self.load_waits(load)]:
                self.end_load(loads[0])
            elif self.waiters and (going := [c for c in self.claims if c not in self.waiters]):
                self.release(going[0])
            else:
                break
        else:
            raise AssertionError("the work never ends")
        assert not self.waiters
        assert not self.busy
        assert not any(audit.engine.recovery.paused for audit in self.engines if not audit.stopped)
        assert not any(audit.drafts for audit in self.engines)
        assert not any(audit.unended for audit in self.engines)

    def load_waits(self, load):
        return self._asked.get(load) in self.waiters

    def wind_up(self, error=None):
        for audit in self.engines:
            self.close(audit, drain=True)
        self.settle(error)
        assert all(audit.closed for audit in self.engines)
        assert not self.scheduler.engines
        assert len(self.seen(actions.Fault)) == self.faulted

    def _new_waiter(self):
        self.waiters.add(waiter := next(self._numbers))
        return waiter

    def _note(self, error):
        self.refused |= isinstance(error, OutOfMemory)
        if isinstance(error, DeviceFault):
            self.faulted = True
            for audit in self.engines:
                audit.stopped = True

    def _perform(self, answer, *, frees_lanes=False):
        self.history += answer
        for action in answer:
            match action:
                case actions.Run():
                    self._run(action, frees_lanes)
                case actions.Audit():
                    self._run(action.batch, frees_lanes)
                case actions.RunUnpadded():
                    self.engines[action.batch.engine].run_alone(action.batch, next(self._numbers))
                case actions.Task():
                    self.engines[action.engine].task(action)
                    self.reached.add(repr(action.kind))
                case actions.Page():
                    self._page(action)
                case actions.Split():
                    self.engines[action.engine].split(action.bundle, action.part)
                    self.reached.add(
                        f"a split of what had {'' if action.part.retries else 'not '}run"
                    )
                case actions.Discard():
                    self.engines[action.engine].drafts.remove(action.draft)
                case actions.Resolve():
                    self.engines[action.batch.engine].resolve(action)
                case actions.Drop():
                    self.engines[action.engine].drop(action, self.now)
                case actions.Revisit():
                    self.engines[action.engine].revisits += 1
                case actions.TearDown():
                    self.engines[action.engine].tear_down()
                case actions.Notify():
                    assert action.waiter in self.waiters, "a waiter is notified once"
                    self.waiters.remove(action.waiter)
                    self.notified[action.waiter] = action.error
        freeing = self._may_free_memory()
        for audit in self.engines:
            audit.check(freeing=freeing)
            audit.awaited_paging = audit.held_back and (
                self.scheduler.paging.is_busy or bool(self.scheduler.memory.turn)
            )
            self.reached |= {repr(audit.engine.state), repr(audit.engine.residence.state)}
            if self.scheduler.memory.is_anothers_turn(audit.engine.id):
                self.reached.add("a turn for memory")
            if audit.engine.recovery.paused:
                self.reached.add("a pause for memory")
        self.reached |= {repr(claim.need) for claim in self.scheduler.paging.claims.values()}
        for lane in self.scheduler.lanes.entries.values():
            self._check_lane(lane)

    def _page(self, page):
        assert self.refused, "nothing moves while there is room"
        assert not self.mapping(), "one engine's memory is mapped or given up at a time"
        if self.pages():
            self.reached.add("a move beside a copy")
        audit = self.engines[page.engine]
        others = [e for other in self.engines if other is not audit for e in other.waiting()]
        audit.move(page, min((entry.request.priority for entry in others), default=inf))

    def _run(self, batch, lane_was_freed):
        audit, lane = self.engines[batch.engine], batch.instance.lane
        assert not self.scheduler.memory.is_anothers_turn(batch.engine), "it takes another's room"
        for other in self.engines:
            # Paging decides after the lanes have been offered, and may then let an engine go on.
            if (
                other is audit
                or other.awaited_paging
                or not (rank := other.rank_for(lane, self.now))
            ):
                continue
            if lane_was_freed:
                assert priority_of(batch) <= rank[0], "a lane goes to the most urgent engine"
                assert (priority_of(batch), audit.last_turn) <= rank, "equals take turns"
                self.reached.add("a turn" if priority_of(batch) == rank[0] else "an overtaking")
            else:
                assert other.revisits, "it left a lane idle"
        audit.run(batch, self.now)
        audit.last_turn = next(self._numbers)
        self.reached.add(repr(batch.state))
        if len({each.key[0] for each in self.busy}) > 1:
            self.reached.add("two size classes at work")

    def _check_lane(self, lane):
        work, living = self.busy.get(lane), [audit for audit in self.engines if not audit.closed]
        states = {actions.Run: LaneState.RUNNING, actions.Task: LaneState.MAINTAINING}
        assert lane.state is states.get(type(work), LaneState.IDLE)
        assert lane.user is (work and work.instance)
        assert work or not lane.tasks, "a task waits for an idle lane"
        serving = [each for audit in living for each in audit.serving() if each.lane is lane]
        assert Counter(lane.instances) == Counter(serving)
        assert not (work and self.engines[work.engine].closed), "a closed engine holds a lane"
        for task in lane.tasks:
            assert not self.engines[task.engine].stopped, "a stopped engine has left a task"
            if task.engine != work.engine:
                self.reached.add(f"{task.kind} behind another engine")

    def _may_free_memory(self):
        queued = [task for lane in self.scheduler.lanes.entries.values() for task in lane.tasks]
        kinds = {task.kind for task in [*self.tasks(), *queued]}
        is_claimed = self.scheduler.paging.is_busy or self.scheduler.memory.turn
        goes_on = kinds or self.batches() or self.loads or any(a.revisits for a in self.engines)
        if self.pages() or (is_claimed and goes_on):
            return True
        return any(audit.stopped and not audit.closed for audit in self.engines) or bool(
            kinds & {TaskKind.OPEN, TaskKind.COMPILE, TaskKind.EVICT, TaskKind.CLOSE}
        )
