"""What every kind of request does on its way to an engine's scheduler, or instead."""

from functools import partial
from typing import Literal

from trt_async.errors import Closed, Error, InvalidInput, InvalidType, copy_of
from trt_async.events import Dropped
from trt_async.owners import Journal
from trt_async.recording.context_vars import bound_context
from trt_async.runtime.dispatcher import Dispatcher
from trt_async.runtime.served import Served
from trt_async.runtime.waiters import Waiters


class Front:
    def __init__(
        self, journal: Journal, dispatcher: Dispatcher, waiters: Waiters, served: Served
    ) -> None:
        self.number = journal.counter("request").__next__
        self.run = partial(dispatcher.run, served)
        self._journal = journal
        self._dispatcher = dispatcher
        self._waiters = waiters
        self._schedule = served.schedule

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
