"""The few things for which the runtime speaks to asyncio and trio themselves, and not to anyio."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Protocol, TypeVar

from anyio.lowlevel import EventLoopToken, current_token

F = TypeVar("F", bound=Callable[..., Any])


def defer_ctrl_c(token: EventLoopToken, function: F) -> F:
    if isinstance(token.native_token, asyncio.AbstractEventLoop):
        return function
    from trio.lowlevel import enable_ki_protection

    return enable_ki_protection(function)


def loop_test(token: EventLoopToken) -> Callable[[], bool]:
    """A function that says whether this is the loop that is running, quick enough for a request."""
    native = token.native_token
    running: Callable[[], object] = asyncio.get_running_loop
    if not isinstance(native, asyncio.AbstractEventLoop):
        from trio.lowlevel import current_trio_token

        running = current_trio_token

    def is_current() -> bool:
        try:
            return running() is native
        except RuntimeError:
            return False

    return is_current


class Wakeup(Protocol):
    """For one wait, by the task that made it, which must do nothing else in between.

    An ``anyio.Event`` costs four times as much: a third of the loop's time for a batched request.
    """

    def wait(self) -> Awaitable[None]: ...

    def set(self) -> None:
        """It does nothing if the wait is over, or was cancelled."""


def wakeup_factory() -> Callable[[], Wakeup]:
    """For the running loop."""
    loop = current_token().native_token
    if isinstance(loop, asyncio.AbstractEventLoop):
        return partial(_AsyncioWakeup, loop.create_future)
    return _trio_wakeup()


class _AsyncioWakeup:
    __slots__ = ("_future",)

    def __init__(self, create_future: Callable[[], asyncio.Future[None]]) -> None:
        self._future = create_future()

    def wait(self) -> Awaitable[None]:
        return self._future

    def set(self) -> None:
        if not self._future.done():
            self._future.set_result(None)


def _trio_wakeup() -> Callable[[], Wakeup]:
    from trio.lowlevel import Abort, Task, current_task, reschedule, wait_task_rescheduled

    class TrioWakeup:
        __slots__ = ("_task",)

        def __init__(self) -> None:
            self._task: Task | None = current_task()

        def wait(self) -> Awaitable[None]:
            return wait_task_rescheduled(self._abort)  # noqa: ASYNC105 (the caller awaits it)

        def set(self) -> None:
            # Forgotten first: to reschedule a task twice would corrupt trio.
            task, self._task = self._task, None
            if task is not None:
                reschedule(task)

        def _abort(self, raise_cancel: object) -> Abort:
            self._task = None
            return Abort.SUCCEEDED

    return TrioWakeup
