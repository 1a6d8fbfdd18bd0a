"""The three kinds of caller: tasks of asyncio, tasks of trio, and threads.

The runtime is written once, as coroutines that wait only through a ``Waiters``. For threads, every
wait blocks and none suspends, so such a coroutine runs to its end in one step.

Nothing in the runtime is a background task. So there is no task group to wrap the caller's
exceptions, and nothing for cancellation to tear.
"""

import asyncio
import contextlib
import os
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, Protocol

import anyio
import anyio.lowlevel

from trt_async._outcome import Outcome
from trt_async.errors import Closed, InvalidInput
from trt_async.recording.loop import F
from trt_async.runtime import interrupts, reentry

_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_count_fork)


class Wakeup(Protocol):
    """For one wait. An ``anyio.Event`` costs four times as much: a third of a batched request."""

    def wait(self, seconds: float | None) -> Awaitable[None]:
        """Return once it has been set, or the time is up."""

    def set(self) -> None:
        """It does nothing if the wait is over, or was cancelled."""


class Waiters(ABC):
    def __init__(self) -> None:
        self._forks = _forks

    @property
    def forked(self) -> bool:
        """Whether this is a child of the process that they belong to."""
        return self._forks != _forks

    def check_process(self) -> None:
        if self.forked:
            raise Closed(
                "this harness belongs to the parent process, and CUDA does not survive a fork. "
                "Open a harness in each worker, after it has started."
            )

    def check_current(self) -> None:
        if not self.is_current():
            self.check_process()
            raise InvalidInput(
                "this harness belongs to another event loop. From a thread, reach that loop with "
                "anyio.from_thread or asyncio.run_coroutine_threadsafe, or use open_blocking."
            )

    def wake(self, wakeups: Sequence["Wakeup | Afterwards"]) -> None:
        """From any thread."""
        if self.is_current():
            _set_all(wakeups)
        else:
            self.soon(partial(_set_all, wakeups))

    async def wait(self, outcome: Outcome) -> None:
        """Raise the outcome's error, if it has one. To cancel this leaves the work running."""
        wakeup = self.new_wakeup()
        outcome.add_callback(callback := partial(self.wake, [wakeup]))
        try:
            await wakeup.wait(None)
        finally:
            outcome.remove_callback(callback)
        if outcome.error is not None:
            raise outcome.error

    def defer_ctrl_c(self, function: F) -> F:
        """Have Ctrl-C wait for an ``await``. Only trio has to be told where."""
        return function

    def shielded(self) -> contextlib.AbstractContextManager[object]:
        return anyio.CancelScope(shield=True)

    @abstractmethod
    def is_current(self) -> bool:
        """Whether this thread may use the harness."""

    @abstractmethod
    def soon(self, callback: Callable[[], object]) -> None:
        """From any thread: call back after the tasks that are ready to run, if there are any."""

    @abstractmethod
    def new_wakeup(self) -> Wakeup: ...

    @abstractmethod
    def checkpoint(self) -> Awaitable[None]:
        """Let other tasks run, and let this one be cancelled or interrupted."""


class Afterwards:
    """Among wakeups, it calls back once the tasks of those before it have had their turn."""

    def __init__(self, waiters: Waiters, callback: Callable[[], object]) -> None:
        self.set = partial(waiters.soon, callback)


def _set_all(wakeups: Sequence["Wakeup | Afterwards"]) -> None:
    for wakeup in wakeups:
        wakeup.set()


def of_running_loop() -> Waiters:
    token = anyio.lowlevel.current_token().native_token
    if isinstance(token, asyncio.AbstractEventLoop):
        return AsyncioWaiters(token)
    return TrioWaiters(token)


class AsyncioWaiters(Waiters):
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__()
        self._loop = loop

    def is_current(self) -> bool:
        return asyncio._get_running_loop() is self._loop and self._forks == _forks

    def soon(self, callback: Callable[[], object]) -> None:
        if self.is_current():
            self._loop.call_soon(callback)
        else:
            with contextlib.suppress(RuntimeError):  # If the loop has gone, nobody is waiting.
                self._loop.call_soon_threadsafe(callback)

    def new_wakeup(self) -> Wakeup:
        return _AsyncioWakeup(self._loop.create_future())

    def checkpoint(self) -> Awaitable[None]:
        return asyncio.sleep(0)


class _AsyncioWakeup:
    __slots__ = ("_future",)

    def __init__(self, future: asyncio.Future[None]) -> None:
        self._future = future

    def wait(self, seconds: float | None) -> Awaitable[None]:
        return self._future if seconds is None else self._wait_at_most(seconds)

    async def _wait_at_most(self, seconds: float) -> None:
        timer = self._future.get_loop().call_later(seconds, self.set)
        try:
            await self._future
        finally:
            timer.cancel()

    def set(self) -> None:
        if not self._future.done():
            self._future.set_result(None)


class TrioWaiters(Waiters):
    def __init__(self, token: Any) -> None:
        import trio

        super().__init__()
        self._trio = trio
        self._token = token

    def is_current(self) -> bool:
        try:
            return self._trio.lowlevel.current_trio_token() is self._token and self._forks == _forks
        except RuntimeError:
            return False

    def soon(self, callback: Callable[[], object]) -> None:
        with contextlib.suppress(self._trio.RunFinishedError):  # Then nobody is waiting.
            self._token.run_sync_soon(callback)

    def new_wakeup(self) -> Wakeup:
        return _TrioWakeup(self._trio)

    def checkpoint(self) -> Awaitable[None]:
        return self._trio.lowlevel.checkpoint()

    def defer_ctrl_c(self, function: F) -> F:
        return self._trio.lowlevel.enable_ki_protection(function)


class _TrioWakeup:
    __slots__ = ("_is_set", "_task", "_trio")

    def __init__(self, trio: Any) -> None:
        self._trio = trio
        self._task = None
        self._is_set = False

    def wait(self, seconds: float | None) -> Awaitable[None]:
        if seconds is not None:
            return self._wait_at_most(seconds)
        lowlevel = self._trio.lowlevel
        if self._is_set:
            return lowlevel.checkpoint()  # type: ignore[no-any-return]
        self._task = lowlevel.current_task()
        return lowlevel.wait_task_rescheduled(self._abort)  # type: ignore[no-any-return]

    async def _wait_at_most(self, seconds: float) -> None:
        with self._trio.move_on_after(seconds):
            await self.wait(None)

    def set(self) -> None:
        # The task is forgotten first, because to reschedule it twice would corrupt trio.
        task, self._task, self._is_set = self._task, None, True
        if task is not None:
            self._trio.lowlevel.reschedule(task)

    def _abort(self, raise_cancel: object) -> Any:
        self._task = None
        return self._trio.lowlevel.Abort.SUCCEEDED


class ThreadWaiters(Waiters):
    def __init__(self) -> None:
        super().__init__()
        self._thread = threading.local()

    def is_current(self) -> bool:
        return self._forks == _forks

    def soon(self, callback: Callable[[], object]) -> None:
        """At once. A callback that a callback asks for runs after it, and not inside it."""
        due: deque[Callable[[], object]] | None = getattr(self._thread, "due", None)
        if due is not None:
            due.append(callback)
            return
        due = self._thread.due = deque([callback])
        try:
            while due:
                due.popleft()()
        finally:
            self._thread.due = None

    def new_wakeup(self) -> Wakeup:
        return _ThreadWakeup()

    async def checkpoint(self) -> None:
        interrupts.checkpoint()

    def shielded(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()


class _ThreadWakeup:
    """``threading.Event`` would do, but an interrupt can leave its lock held."""

    __slots__ = ("_bell",)

    def __init__(self) -> None:
        self._bell: SimpleQueue[None] = SimpleQueue()

    async def wait(self, seconds: float | None) -> None:
        try:
            reentry.thread.busy = False
            with contextlib.suppress(Empty):
                interrupts.interruptibly(partial(self._bell.get, timeout=seconds))
        finally:
            reentry.thread.busy = True

    def set(self) -> None:
        self._bell.put(None)
