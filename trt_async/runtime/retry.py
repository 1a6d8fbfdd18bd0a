"""Further tries for a load or a warm-up that could not get memory."""

from collections.abc import Awaitable, Callable
from functools import partial
from time import perf_counter
from typing import Any, TypeVar

from trt_async._outcome import Outcome
from trt_async._worker import janitor
from trt_async.errors import OutOfMemory
from trt_async.runtime.dispatcher import Dispatcher
from trt_async.runtime.waiters import Waiters

T = TypeVar("T")


async def with_spare_lanes(
    dispatcher: Dispatcher,
    waiters: Waiters,
    attempt: Callable[[], Awaitable[T]],
    check: Callable[[], None],
) -> T:
    """Try again once the spare lanes have closed, and no other load is under way.

    ``check`` raises if there is no more point.
    """
    scheduler, memory, tried = dispatcher.scheduler, dispatcher.scheduler.memory, perf_counter()
    try:
        return await attempt()
    except OutOfMemory as first:
        error = first
    while True:
        check()
        claim, begun, give_up = Outcome(), None, dispatcher.step
        try:
            # Until its release no engine adds a lane, since a build may take minutes to allocate.
            dispatcher.step(scheduler.claim, claim, error, tried)
            await waiters.wait(claim)
            check()
            # A load may have begun since the claim went ahead, and is then not among the earlier.
            tried, begun = perf_counter(), memory.loads_begun - len(memory.loads)
            return await attempt()
        except OutOfMemory as again:
            if begun is None or memory.loads_begun <= begun + 1:  # It had the GPU alone.
                raise
            error = again
        except GeneratorExit:  # The collector may do this, on a thread that holds the lock.
            give_up = partial(_step_soon, dispatcher)
            raise
        finally:
            give_up(scheduler.release, claim)


def _step_soon(dispatcher: Dispatcher, *arguments: Any) -> None:
    janitor().submit(partial(dispatcher.step, *arguments))
