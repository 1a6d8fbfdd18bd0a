"""Stands in for the dispatcher and the GPU: it takes the actions, and owes the reports.

Nothing happens until a test says so, and time is a number. Every event is audited, so an example
that uses this also checks the rules in ``audit.py``.
"""

from itertools import count
from math import inf

from tests.scheduling.audit import Audit
from trt_async.errors import Closed, DeviceFault, OutOfMemory
from trt_async.scheduling import actions
from trt_async.scheduling.actions import TaskKind
from trt_async.scheduling.scheduler import Scheduler
from trt_async.scheduling.work import Bucket, Group, Limits, Request


def make_group(*sizes, large=False, seconds=None, capacity=None):
    """``seconds`` has the measured time of each size."""
    buckets = tuple(Bucket(rows, object(), large=large) for rows in sizes)
    for bucket, measured in zip(buckets, seconds or [0.0] * len(sizes), strict=True):
        bucket.seconds = measured
    return Group(buckets, capacity or sizes[-1])


class Simulation:
    def __init__(self):
        self.scheduler = Scheduler()
        self.now = 0.0
        self.engines = []  # An audit for each.
        self.history = []  # Every action.
        self.waiters = set()  # Those that have not been notified.
        self.notified = {}
        self.claims = []
        self.faulted = False
        self._numbers = count(1)

    def add_engine(self, lanes=1, graphs=0, max_batch=8, max_queue=1000, max_queue_bytes=1 << 30):
        limits = Limits(lanes, graphs, max_batch, max_queue, max_queue_bytes)
        self.engines.append(Audit(self.scheduler.add_engine(len(self.engines), limits), limits))
        return self.engines[-1]

    def open_engine(self, lanes=1, **limits):
        """An engine with all its lanes open."""
        audit = self.add_engine(lanes, **limits)
        for _ in range(lanes - 1):
            self.grow(audit)
            self.end_task(*audit.tasks.values())
        return audit

    def batches(self):
        return [batch for audit in self.engines for batch in audit.running.values()]

    def tasks(self):
        return [task for audit in self.engines for task in audit.tasks.values()]

    def seen(self, kind):
        return [action for action in self.history if isinstance(action, kind)]

    # What callers do

    def submit(self, audit, group, rows=1, *, priority=0, timeout=inf, nbytes=1):
        number, now = next(self._numbers), self.now
        request = Request(number, group, rows, nbytes, priority, now, now + timeout)
        refused = audit.draining or audit.stopped
        audit.submitted(request)
        self._perform(self.scheduler.submit(audit.engine, request, now))
        assert not refused or audit.entries[request].ending == "closed"
        return request

    def cancel(self, audit, request):
        ending = audit.entries[request].ending
        self._perform(self.scheduler.cancel(audit.engine, request, self.now))
        assert audit.entries[request].ending == (ending or "cancelled")

    def expire(self, audit, request):
        self._perform(self.scheduler.expire(audit.engine, request, self.now))
        entry = audit.entries[request]
        assert entry.ending or entry.started or self.now < request.deadline

    def grow(self, audit):
        waiter = self._new_waiter()
        self._perform(self.scheduler.grow(audit.engine, waiter, self.now))
        return waiter

    def warm(self, audit, lane, group, bucket):
        waiter, example = self._new_waiter(), Request(0, group, 1, 1, 0, self.now, inf)
        self._perform(self.scheduler.warm(audit.engine, lane, bucket, example, waiter, self.now))
        return waiter

    def get_ready(self, audit, group):
        """As a load does."""
        self.warm(audit, audit.lanes[0], group, largest := group.buckets[-1])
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
        self._perform(self.scheduler.release(waiter, self.now))

    def freed(self):
        self._perform(self.scheduler.freed(self.now))

    def fail(self, error):
        self._note(error)
        self._perform(self.scheduler.failed(error, self.now))

    def close(self, audit, *, drain):
        audit.draining |= drain
        audit.stopped |= not drain
        self._perform(self.scheduler.close(audit.engine, Closed("closed"), drain, self.now))
        assert audit.tearing_down or not audit.stopped

    # The reports that are owed

    def revisit(self, audit):
        audit.revisits -= 1
        self._perform(self.scheduler.revisit(audit.engine, self.now))

    def finish(self, batch, error=None, seconds=0.0):
        self._note(error)
        answer = self.scheduler.finished(batch, error, 0.0 if error else seconds, self.now)
        assert [a.batch for a in answer if isinstance(a, actions.Resolve)] == [batch]
        self.engines[batch.engine].finished(batch, error, answer)
        self._perform(answer)

    def end_task(self, task, error=None, seconds=0.0):
        self._note(error)
        if task.kind is TaskKind.EVICT:
            task.lane.largest_buffer = 0
        self.engines[task.engine].task_ended(task, error)
        self._perform(self.scheduler.lane_changed(task, error, 0.0 if error else seconds, self.now))

    def torn_down(self):
        """The engines that are being torn down, and whose lanes have stopped."""
        closing = [audit for audit in self.engines if audit.tearing_down and not audit.closed]
        return [audit for audit in closing if not (audit.running or audit.tasks)]

    def report_closed(self, audit):
        assert not audit.unended
        audit.closed = True
        self._perform(self.scheduler.closed(audit.engine, self.now))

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
            elif done := self.torn_down():
                self.report_closed(done[0])
            else:
                break
        else:
            raise AssertionError("the work never ends")
        assert not self.waiters
        assert not any(audit.drafts for audit in self.engines)
        assert not any(audit.unended for audit in self.engines)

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
        if isinstance(error, DeviceFault):
            self.faulted = True
            for audit in self.engines:
                audit.stopped = True

    def _perform(self, answer):
        self.history += answer
        for action in answer:
            match action:
                case actions.Run():
                    self.engines[action.engine].run(action, self.now)
                case actions.Stage():
                    self.engines[action.batch.engine].stage(action.batch, self.now)
                case actions.Task():
                    self.engines[action.engine].task(action)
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
        freeing = any(self._may_free_memory(audit) for audit in self.engines if not audit.closed)
        for audit in self.engines:
            audit.check(freeing=freeing)

    def _may_free_memory(self, audit):
        tasks = [*audit.tasks.values(), *(task for lane in audit.lanes for task in lane.tasks)]
        kinds = {task.kind for task in tasks}
        return audit.tearing_down or bool(
            kinds & {TaskKind.OPEN, TaskKind.COMPILE, TaskKind.EVICT, TaskKind.CLOSE}
        )
