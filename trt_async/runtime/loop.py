"""Getting from a worker thread back to the event loop, whichever library runs it.

Nothing in the runtime is a background task. Work is a job on a thread and a callback on the loop,
so there is no task group to wrap the caller's exceptions, and nothing for cancellation to tear.
"""

import contextlib
import traceback
from collections.abc import Callable
from functools import partial

import anyio
import anyio.lowlevel

from trt_async._worker import Worker
from trt_async.errors import Error, InferenceError, InvalidInput
from trt_async.owners.journal import describe
from trt_async.runtime.native import F, defer_ctrl_c, loop_test

#: Runs on the loop when a job is over, with what the job raised, if it did.
Then = Callable[[Error | None], object]


def as_error(exception: BaseException) -> Error:
    """An error for the caller. Its traceback says where it arose, but keeps no tensor alive."""
    chain = [exception]
    for link in chain:
        traceback.clear_frames(link.__traceback__)
        chain += [e for e in (link.__cause__, link.__context__) if e and e not in chain]
    if isinstance(exception, Error):
        return exception
    error = InferenceError(f"unexpected {describe(exception)}")
    error.__cause__ = exception
    return error


def twin(error: Error) -> Error:
    """A copy to raise in one more task, for an exception gathers the traceback of each raise."""
    copy = type(error)(*error.args)
    copy.__cause__ = error.__cause__
    return copy


class Loop:
    def __init__(self) -> None:
        self._token = anyio.lowlevel.current_token()
        self.is_current = loop_test(self._token)

    def check_current(self) -> None:
        if not self.is_current():
            raise InvalidInput(
                "this harness belongs to another event loop. From a thread, reach that loop with "
                "anyio.from_thread or asyncio.run_coroutine_threadsafe."
            )

    def defer_ctrl_c(self, function: F) -> F:
        """Have Ctrl-C wait for an ``await``, as it always does under ``asyncio.run``."""
        return defer_ctrl_c(self._token, function)

    def soon(self, callback: Callable[[], object]) -> None:
        """From any thread, the loop's own included. If the loop has gone, nobody is waiting."""
        with contextlib.suppress(anyio.RunFinishedError):
            self._token.try_run_sync_soon(callback)

    def offload(self, worker: Worker, job: Callable[[], object], then: Then) -> None:
        def run() -> None:
            try:
                job()
            except BaseException as exception:
                self.soon(partial(then, as_error(exception)))
            else:
                self.soon(lambda: then(None))

        worker.submit(run)


class Outcome:
    """A ``Then`` that tasks can wait for. A wait that is cancelled leaves the job running."""

    def __init__(self) -> None:
        self._over = anyio.Event()
        self._error: Error | None = None

    def __call__(self, error: Error | None = None) -> None:
        self._error = error
        self._over.set()

    async def wait(self) -> None:
        await self._over.wait()
        if self._error is not None:
            raise self._error
