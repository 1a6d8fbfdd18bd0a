"""The three kinds of caller: tasks of asyncio, tasks of trio, and threads.

The runtime is written once, as coroutines that wait only through a ``Waiters``. For threads, every
wait blocks and none suspends, so such a coroutine runs to its end in one step.

The runtime has no task in the caller's task groups, only callbacks on the loop. So nothing wraps
the caller's exceptions, and there is nothing for cancellation to tear.
"""

import asyncio
import contextlib
import contextvars
import os
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

import anyio
import anyio.lowlevel

from trt_async import _worker
from trt_async._outcome import Outcome
from trt_async.errors import Closed, InvalidInput
from trt_async.recording.loop import F
from trt_async.runtime import interrupts, reentry
from trt_async.tensors.call import Signal, Wakeup

_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_count_fork)


_TICK = 5e-3  # Seconds between looks at whether the loop ever sleeps.
_QUICK_TICK = 1e-3  # The same, while it does not and a worker has something to do.
_PAUSE = 1e-4  # Long enough for a thread that is waiting for the GIL to wake and take it.


class Waiters(ABC):
    def __init__(self) -> None:
        self._forks = _forks
        self.has_work: Callable[[], bool] = bool  # Whether any request has yet to end.
        self._waits = 0  # For outcomes.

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

    def wake(self, wakeups: Sequence[Signal]) -> None:
        """From any thread."""
        if self.is_current():
            _set_all(wakeups)
        else:
            self.soon(partial(_set_all, wakeups))

    async def wait(self, outcome: Outcome) -> None:
        """Raise the outcome's error, if it has one. To cancel this leaves the work running."""
        wakeup = self.new_wakeup()
        outcome.add_callback(callback := partial(self.wake, [wakeup]))
        self._waits += 1
        try:
            await wakeup.wait(None)
        finally:
            self._waits -= 1
            outcome.remove_callback(callback)
        if outcome.error is not None:
            raise outcome.error

    def defer_ctrl_c(self, function: F) -> F:
        """Have Ctrl-C wait for an ``await``. Only trio has to be told where."""
        return function

    def after_others(self, callback: Callable[[], object]) -> None:
        """Call back once the callers that have been woken are running again."""
        self.soon(callback)

    def expect_work(self) -> None:  # noqa: B027 (only a loop needs it)
        """Workers may need the GIL from now on. A new wakeup implies this."""

    def keep_calling(self, poll: Callable[[], bool]) -> bool:
        """Call back on each turn of the loop, until the answer is False. Return whether it will."""
        return False

    def spawn(self, run: Callable[[], Coroutine[Any, Any, None]], ended: Outcome) -> None:
        """Start a task that is in no task group, and has this one's context. It must not raise."""
        raise NotImplementedError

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


class LoopWaiters(Waiters):
    """Also sees that a loop which never sleeps lets other threads have the GIL.

    Between its turns such a loop lets go of the GIL, but too briefly for anybody to take it. Each
    time, a thread that is waiting starts its five milliseconds again, and so never demands it.
    """

    def __init__(self) -> None:
        super().__init__()
        self._polling = False
        self._ticking = False
        self._last_tick = (0.0, 0.0)  # The time, and the CPU time of the loop's thread.

    def keep_calling(self, poll: Callable[[], bool]) -> bool:
        if not self.is_current():
            return False
        if not self._polling:
            self._polling = self._repeat(partial(self._poll, poll), 0)
        return self._polling

    def _poll(self, poll: Callable[[], bool]) -> float | None:
        again = False
        try:
            again = poll()
        finally:
            self._polling = again
        return 0 if again else None

    def expect_work(self) -> None:
        if not self._ticking:
            self._last_tick = time.perf_counter(), time.thread_time()
            self._ticking = self._repeat(self._tick, _TICK)

    def _tick(self) -> float | None:
        then, used = self._last_tick
        if is_busy := time.thread_time() - used > 0.8 * (time.perf_counter() - then):
            time.sleep(_PAUSE)
        self._last_tick = time.perf_counter(), time.thread_time()
        self._ticking = self._waits > 0 or self.has_work()
        if not self._ticking:
            return None
        return _QUICK_TICK if is_busy and _worker.unfinished else _TICK

    @abstractmethod
    def _repeat(self, callback: Callable[[], float | None], seconds: float) -> bool:
        """Call back after this long, and again after each delay that it returns.

        False means that the loop is past doing that.
        """


class Afterwards:
    """Among wakeups, it calls back once the tasks of those before it have had their turn."""

    def __init__(self, waiters: Waiters, callback: Callable[[], object]) -> None:
        self.set = partial(waiters.after_others, callback)


def _set_all(wakeups: Sequence[Signal]) -> None:
    for wakeup in wakeups:
        wakeup.set()


def of_running_loop() -> Waiters:
    token = anyio.lowlevel.current_token().native_token
    if isinstance(token, asyncio.AbstractEventLoop):
        return AsyncioWaiters(token)
    return TrioWaiters(token)


class AsyncioWaiters(LoopWaiters):
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__()
        self._loop = loop
        self._tasks: set[asyncio.Task[None]] = set()  # The loop refers to its tasks only weakly.

    def spawn(self, run: Callable[[], Coroutine[Any, Any, None]], ended: Outcome) -> None:
        self._tasks.add(task := self._loop.create_task(run(), name="trt-async"))
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: ended.set())  # Even if it is cancelled before it begins.

    def is_current(self) -> bool:
        return asyncio._get_running_loop() is self._loop and self._forks == _forks

    def soon(self, callback: Callable[[], object]) -> None:
        if self.is_current():
            self._loop.call_soon(callback)
        else:
            with contextlib.suppress(RuntimeError):  # If the loop has gone, nobody is waiting.
                self._loop.call_soon_threadsafe(callback)

    def new_wakeup(self) -> Wakeup:
        self.expect_work()
        return _AsyncioWakeup(self._loop.create_future())

    def _repeat(self, callback: Callable[[], float | None], seconds: float) -> bool:
        def call() -> None:
            if (delay := callback()) is not None:
                schedule(delay)

        def schedule(delay: float) -> None:
            if delay:
                self._loop.call_later(delay, call, context=context)
            else:
                self._loop.call_soon(call, context=context)

        context = contextvars.Context()  # It is no caller's work, and must not keep their values.
        schedule(seconds)
        return True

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


class TrioWaiters(LoopWaiters):
    def __init__(self, token: Any) -> None:
        import trio

        super().__init__()
        self._trio = trio
        self._token = token

    def spawn(self, run: Callable[[], Coroutine[Any, Any, None]], ended: Outcome) -> None:
        async def task() -> None:
            try:
                await run()
            finally:
                ended.set()

        context = contextvars.copy_context()
        self._trio.lowlevel.spawn_system_task(task, name="trt-async", context=context)

    def is_current(self) -> bool:
        try:
            return self._trio.lowlevel.current_trio_token() is self._token and self._forks == _forks
        except RuntimeError:
            return False

    def soon(self, callback: Callable[[], object]) -> None:
        with contextlib.suppress(self._trio.RunFinishedError):  # Then nobody is waiting.
            self._token.run_sync_soon(callback)

    def new_wakeup(self) -> Wakeup:
        self.expect_work()
        return _TrioWakeup(self._trio)

    def _repeat(self, callback: Callable[[], float | None], seconds: float) -> bool:
        async def repeat(delay: float | None) -> None:
            while delay is not None:
                await self._trio.sleep(delay)
                delay = None
                with contextlib.suppress(Exception):  # It has closed the engines, and said why.
                    delay = callback()

        try:
            self._trio.lowlevel.spawn_system_task(repeat, seconds, name="trt-async")
        except RuntimeError:  # The main task has ended.
            return False
        return True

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
        self.woken: set[_ThreadWakeup] = set()  # Those whose threads have yet to run again.
        self._after_others: deque[Callable[[], object]] = deque()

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

    def after_others(self, callback: Callable[[], object]) -> None:
        """Threads come back one by one, and would otherwise each start a batch of their own."""
        self._after_others.append(callback)
        self.resumed(None)

    def resumed(self, wakeup: "_ThreadWakeup | None") -> None:
        self.woken.discard(wakeup)
        while self._after_others and not self.woken:
            try:
                callback = self._after_others.popleft()
            except IndexError:  # Another thread has taken the last one.
                return
            self.soon(callback)

    def new_wakeup(self) -> Wakeup:
        return _ThreadWakeup(self)

    async def checkpoint(self) -> None:
        interrupts.checkpoint()

    def shielded(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()


class _ThreadWakeup:
    """``threading.Event`` would do, but an interrupt can leave its lock held."""

    __slots__ = ("_is_waiting", "_signals", "_waiters")

    def __init__(self, waiters: ThreadWaiters) -> None:
        self._signals: SimpleQueue[None] = SimpleQueue()
        self._waiters = waiters
        self._is_waiting = False

    async def wait(self, seconds: float | None) -> None:
        try:
            reentry.thread.busy, self._is_waiting = False, True
            with contextlib.suppress(Empty):
                interrupts.interruptibly(partial(self._signals.get, timeout=seconds))
        finally:
            reentry.thread.busy, self._is_waiting = True, False
            self._waiters.resumed(self)

    def set(self) -> None:
        # It is added before the flag is read, and ``wait`` clears the flag before it takes it out.
        # So it is never left there.
        self._waiters.woken.add(self)
        self._signals.put(None)
        if not self._is_waiting:
            self._waiters.resumed(self)
