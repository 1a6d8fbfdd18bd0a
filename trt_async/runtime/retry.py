"""A second try for a load or a warm-up that could not get memory."""

from collections.abc import Awaitable, Callable
from functools import partial
from time import perf_counter
from typing import TypeVar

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
    """Try again once the spare lanes have closed. ``check`` raises if there is no more point."""
    tried, claim = perf_counter(), Outcome()
    try:
        return await attempt()
    except OutOfMemory as error:
        check()
        release = partial(dispatcher.step, dispatcher.scheduler.release, claim)
        try:
            # Until its release no engine adds a lane, since a build may take minutes to allocate.
            dispatcher.step(dispatcher.scheduler.claim, claim, error, tried)
            await waiters.wait(claim)
            check()
            result = await attempt()
        except GeneratorExit:  # The collector may do this, on a thread that holds the lock.
            janitor().submit(release)
            raise
        except BaseException:
            release()
            raise
        release()
        return result
