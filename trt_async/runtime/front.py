"""What every kind of request does on its way to an engine's scheduler, or instead."""

from collections.abc import Awaitable
from sys import modules
from typing import Literal

from trt_async.errors import Closed, Error, InvalidInput, InvalidType, copy_of
from trt_async.events import Dropped
from trt_async.owners import Journal
from trt_async.recording.context_vars import bound_context
from trt_async.runtime import spans
from trt_async.runtime.dispatcher import Dispatcher
from trt_async.runtime.served import Served
from trt_async.runtime.waiters import Waiters
from trt_async.tensors.call import Call


class Front:
    def __init__(
        self, journal: Journal, dispatcher: Dispatcher, waiters: Waiters, served: Served, run: str
    ) -> None:
        self.numbers = journal.counter("request")
        self.number = self.numbers.__next__
        self.checkpoint = waiters.checkpoint
        self._served = served
        self._spans = spans.Spans(run, served.replica.name)
        self._journal = journal
        self._dispatcher = dispatcher
        self._waiters = waiters
        self._schedule = served.schedule

    def run(self, call: Call) -> Awaitable[None]:
        """It returns when the call has its outputs, or raises."""
        if self._dispatcher.ranges or spans.API in modules:
            return self._run_traced(call)
        return self._dispatcher.run(self._served, call)

    async def _run_traced(self, call: Call) -> None:
        ranges = self._dispatcher.ranges
        end_range = ranges and ranges.begin(f"infer {self._served.replica.name}", call.id)
        try:
            await self._dispatcher.run(self._served, call)
        except GeneratorExit:  # It is being collected, and its caller's context is gone.
            raise
        except BaseException as error:
            self._spans.record(call, error)
            raise
        else:
            self._spans.record(call, None)
        finally:
            if end_range:
                end_range()

    def submit(self, call: Call) -> None:
        """For a call that nobody waits for yet. It is outside the queue's limits."""
        self._dispatcher.submit_all(self._served, [call])

    async def wait(self, call: Call) -> bool:
        """Return True when a submitted call has its outputs, or raise. Return False if a generated
        step is unread, or another call follows. To cancel this cancels it."""
        self._waiters.check_current()
        try:
            await self._dispatcher.wait(self._served, call)
        except BaseException as error:
            call.wakeup = None
            # The collector may be closing this coroutine, on a thread that holds the lock.
            self._dispatcher.cancel_all(self._served, [call], soon=isinstance(error, GeneratorExit))
            raise
        if (call.feedback and call.feedback.unread) or (call.following and not call.error):
            return False
        self.trace(call)
        if call.error is not None:
            call.raise_error()
        return True

    def abandon(self, call: Call) -> None:
        """Cancel a submitted call. A finalizer may do this."""
        if not self._waiters.forked:
            self._dispatcher.cancel_all(self._served, [call], soon=True)

    def trace(self, call: Call) -> None:
        """Record the span of a call that ``run`` did not wait for."""
        if spans.API in modules:
            self._spans.record(call, call.error)

    def check_ready(self) -> None:
        if self._schedule.refusal is not None or not self._waiters.is_current():
            self._waiters.check_process()
            if self._schedule.refusal is not None:
                raise copy_of(self._schedule.refusal)
            self._waiters.check_current()

    def turned_away(self, number: int, error: Error) -> None:
        """Put on record the end of a request that never reached the scheduler."""
        self._waiters.check_process()
        reason: Literal["invalid", "closed", "failed"] = "failed"
        if isinstance(error, InvalidInput | InvalidType):
            reason = "invalid"
        elif self._schedule.refusal is not None or isinstance(error, Closed):
            reason = "closed"
        else:  # The GPU would not say how far a producer had got.
            self._dispatcher.step(self._dispatcher.scheduler.failed, error)
        self._journal.emit(Dropped(self._schedule.id, number, reason, bound_context() or {}))
