"""Further tries for a load or a warm-up that could not get memory."""

import threading
from collections.abc import Awaitable, Callable
from functools import partial
from time import perf_counter
from typing import Any, TypeVar

from trt_async._outcome import Outcome
from trt_async._worker import janitor
from trt_async.errors import Closed, NoContext, OutOfMemory
from trt_async.owners.scope import current_scope
from trt_async.runtime.dispatcher import Dispatcher
from trt_async.runtime.waiters import Waiters

T = TypeVar("T")

_PATIENCE = 0.05  # Seconds between looks at whether a load has been cancelled.


async def with_spare_lanes(
    dispatcher: Dispatcher,
    waiters: Waiters,
    attempt: Callable[[], Awaitable[T]],
    check: Callable[[], None],
) -> T:
    """Try again once the spare lanes have closed, and no other load is under way.

    ``check`` raises if there is no more point.
    """
    scheduler, tried = dispatcher.scheduler, perf_counter()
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
            tried, begun = perf_counter(), scheduler.memory.loads_begun
            return await attempt()
        except OutOfMemory as again:
            if begun is None or scheduler.memory.loads_begun <= begun + 1:  # It had the GPU alone.
                raise
            error = again
        except GeneratorExit:  # The collector may do this, on a thread that holds the lock.
            give_up = partial(_step_soon, dispatcher)
            raise
        finally:
            give_up(scheduler.release, claim)


def _step_soon(dispatcher: Dispatcher, *arguments: Any) -> None:
    janitor().submit(partial(dispatcher.step, *arguments))


def with_room(dispatcher: Dispatcher, cancel: threading.Event, attempt: Callable[[], T]) -> T:
    """On a replica's worker, repeat a step of its load for as long as paging can give it memory.

    The room is kept from other engines until the step is over, so that should not be a build.
    """
    scheduler, load = dispatcher.scheduler, None
    try:
        while True:
            try:
                return attempt()
            except (OutOfMemory, NoContext) as error:  # A context takes memory from the driver.
                load, answer, answered = load or object(), Outcome(), threading.Event()
                answer.add_callback(answered.set)
                refusal = error if isinstance(error, OutOfMemory) else OutOfMemory(*error.args)
                dispatcher.step(scheduler.page_for_load, load, answer, refusal)
                while not answered.wait(_PATIENCE):
                    if cancel.is_set():
                        raise Closed("the load was cancelled") from None
                if answer.error is refusal:
                    raise
            if answer.error is not None:
                raise answer.error
            current_scope().forget_refusal()
    finally:
        if load:
            dispatcher.step(scheduler.release, load)
