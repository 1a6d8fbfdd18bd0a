"""Keeps a batch of sequences generating, a burst of steps at a time.

Two bursts are queued. When the older is over, its outputs go to their readers and another is
queued, so the GPU never waits for the host. The job ends when the scheduler wants its lane, or a
call has had its steps, is no longer wanted, or is a whole window ahead of its reader. Each of the
others then gets a call that follows it, and so goes on without its reader's help.

Nobody here looks for a stop. The reader does, and drops the steps past it.
"""

from collections import deque
from collections.abc import Callable

from trt_async.execution.buffers import Growing
from trt_async.execution.capture import Replay
from trt_async.execution.feedback import Plan, Ring, feedback_of, plan_for
from trt_async.execution.job import Job
from trt_async.execution.pool import Lease
from trt_async.execution.state import StateBatch
from trt_async.execution.table import Table
from trt_async.tensors.call import Call, Signal

_QUEUED = 2  # The ring has room for so many.


class LaterSteps:
    """What an instance keeps for its bursts."""

    def __init__(self, memory: Growing[Lease]) -> None:
        self._memory = memory
        self._plan: Plan | None = None  # The present job's.

    def prepare(self, job: Job, table: Table, *, may_pin: bool) -> bool:
        """Cut the job to one step, if the table cannot feed it. False if memory must be pinned."""
        self._plan = plan = plan_for(job, table)
        if plan is None:
            job.steps = 1
        elif plan.size <= self._memory.size or may_pin:
            self._memory.reserve(plan.size)
        else:
            return False
        return True

    def begin(self, job: Job, replay: Replay, state: StateBatch) -> "Bursts":
        assert self._plan is not None
        return Bursts(job, self._plan, replay, state, self._memory.reserve(self._plan.size))

    def close(self) -> None:
        self._memory.close()


class Bursts:
    """For a job whose step 0 has been launched. Until the last burst is queued, ``job.steps`` and
    each ``call.taken`` are only the most that there may be."""

    def __init__(
        self, job: Job, plan: Plan, replay: Replay, state: StateBatch, memory: Lease
    ) -> None:
        self._job, self._plan, self._replay, self._state = job, plan, replay, state
        self._memory = memory
        self._calls = [call for call, _, _ in job.parts]
        self._ring = Ring(job, plan, replay.transfers.table, state.slots, memory)
        self._writes = (*replay.writes, *job.writes, *job.slots, memory.id)
        self._uses = (*replay.uses, *job.uses, *self._writes)
        self._queued: deque[tuple[range, object]] = deque()  # Each with the mark after it.
        self._launched = 1  # Steps.
        self._given = 0

    @property
    def is_over(self) -> bool:
        return self._given == self._job.steps

    def queue(self, may_go_on: Callable[[], bool]) -> None:
        job, memory = self._job, self._memory.address
        while len(self._queued) < _QUEUED and self._launched < job.steps:
            steps = self._next_burst(is_last=not may_go_on())
            copies = self._ring.write(steps, [call.taken for call in self._calls])
            raw = job.stream.submit("replay", self._uses, self._writes)
            for copy in copies:
                raw.move([copy], memory, 1, memory + 8)
                raw.launch(self._replay.graph)
            self._queued.append((steps, raw.mark(for_host=True)))
            self._launched = steps.stop

    def _next_burst(self, *, is_last: bool) -> range:
        """A cache is copied out by its sequence's last step. So a call always takes one more than
        has been launched, and which is its last is settled before that is."""
        job, start, room = self._job, self._launched, self._given + self._plan.window
        # Even a job whose lane is wanted takes one burst, since it costs as much to begin.
        stop = start + (1 if is_last and start > 1 else self._plan.burst)
        for call in self._calls:
            unread = feedback_of(call).unread
            most = room - len(unread) if unread.is_wanted and not call.ended else 0
            if most <= stop:
                call.taken = min(call.taken, max(most, start + 1))
        taken = [call.taken for call in self._calls]
        if is_last or min(taken) < stop or max(taken) == stop:
            job.steps = stop = min(stop, max(taken))
            for call in self._calls:
                call.taken = min(call.taken, stop)
        return range(start, stop)

    def wait(self) -> None:
        """Sleep until the older burst is over."""
        self._job.stream.raw.wait(self._queued[0][1])

    def collect(self) -> list[Signal]:
        """Give out the burst that is over, and return the wakeups of its readers."""
        job, (steps, _) = self._job, self._queued.popleft()
        job.stream.raw.check()
        self._state.record(job, range(self._given, steps.stop))
        if not self._given:
            self._replay.transfers.collect(job)
        wakeups = []
        for row, call in enumerate(self._calls):
            given = [] if self._given else [call.take_outputs()]
            given += self._ring.read(row, range(steps.start, min(steps.stop, call.taken)))
            if steps.start < call.taken <= steps.stop:
                call.outputs = given.pop()  # Its reader may take these only once the job is over.
            feedback_of(call).unread.extend(given)
            if steps.stop == job.steps:
                self._follow(row, call)
            elif (wakeup := call.wakeup) is not None:
                wakeups.append(wakeup)
        self._given = steps.stop
        return wakeups

    def _follow(self, row: int, call: Call) -> None:
        """Make the call for the rest of its steps. It needs no check that this one has not had."""
        unread, plan, slots = feedback_of(call).unread, self._plan, self._state.slots
        position = call.position + call.taken * self._job.layout.added  # type: ignore[attr-defined]
        past = slots.past_at(position)
        if not (
            call.taken < call.steps
            and unread.is_wanted
            and len(unread) + 1 + max(plan.burst, 2) <= plan.window
            and call.pageable  # Any other inputs are borrowed for one call.
            and past <= call.group.longest  # type: ignore[attr-defined]
        ):
            return
        tensors, feedback = self._ring.inputs_after(row, call.outputs)
        unread.append(call.take_outputs())
        call.following = Call(
            *(0, call.group, call.rows, call.nbytes, call.priority, call.arrived, call.deadline),
            length=past,
            steps=call.steps - call.taken,
            tensors=tensors,
            form=call.form,
            pageable=True,
            context=call.context,
            slot=call.slot,
            step=call.step + call.taken,
            position=position,
            feedback=feedback,
        )
