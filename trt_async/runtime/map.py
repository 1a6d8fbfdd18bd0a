"""Any number of requests to one engine, with their outputs in order.

It reads a window of requests ahead, and submits many at a time. The scheduler then batches those of
equal shapes, wherever they are in the window. Only the oldest has a waiter.
"""

import contextlib
import math
from collections import deque
from collections.abc import AsyncIterable, Callable, Iterable, Iterator, Mapping
from functools import partial
from time import perf_counter
from typing import Any, Self

import anyio

from trt_async._outcome import Outcome
from trt_async.errors import Closed, Error, InvalidInput, InvalidType
from trt_async.runtime.dispatcher import Dispatcher
from trt_async.runtime.front import Front
from trt_async.runtime.served import Served
from trt_async.runtime.waiters import Waiters
from trt_async.scheduling.work import Group
from trt_async.tensors.call import Call

Requests = Iterable[Mapping[str, Any]] | AsyncIterable[Mapping[str, Any]]

WINDOW = 2048  # The most requests that have been read, and whose outputs have not been taken.
WINDOW_BYTES = 128 << 20  # Of their inputs and outputs together. Two requests are always allowed.

#: Seconds for which it reads before it lets others run. What it reads in that time is submitted
#: together, so a much shorter turn would make small batches.
_TURN = 2e-3
_FIRST_WINDOW = 2  # Batches that it reads ahead of requests whose outputs could be of any size.


class Results:
    """Made by ``Engine.map``. Use it in ``async with``, and then in ``async for``."""

    def __init__(
        self,
        front: Front,
        dispatcher: Dispatcher,
        waiters: Waiters,
        served: Served,
        admit: Callable[[int, Mapping[str, Any]], Call],
        requests: Requests,
    ) -> None:
        if isinstance(requests, Mapping) or not isinstance(requests, Iterable | AsyncIterable):
            raise InvalidType(f"map takes an iterable of inputs, got {type(requests).__name__}")
        self._front = front
        self._dispatcher = dispatcher
        self._waiters = waiters
        self._served = served
        self._admit = admit
        self._requests = requests
        self._unread: Iterator[Mapping[str, Any]] | None = None  # Unless they come asynchronously.
        self._reading: anyio.CancelScope | None = None  # Around the task that reads them if so.
        self._reader_ended = Outcome()
        self._is_slow = False  # The last request took a whole turn to read.
        #: Each request's call or, if it was not admitted or could not be read, its error.
        self._window: deque[Call | BaseException] = deque()
        self._sizes: deque[int] = deque()  # The bytes that are expected of each call in the window.
        self._size = 0  # Their sum.
        #: For each group, the most bytes of inputs and of outputs that one request has had.
        self._measured: dict[Group, tuple[int, int]] = {}
        self._unmeasured: set[Call] = set()  # Those in the window that are larger than any such.
        self._most_unmeasured = _FIRST_WINDOW * served.schedule.max_batch
        self._is_open = self._has_opened = self._all_read = self._taking = False
        self._next_turn = 0.0
        self._changed: anyio.Event | None = None  # The reader or the consumer waits for the other.

    async def __aenter__(self) -> Self:
        if self._has_opened:
            raise InvalidInput("a map can be entered only once")
        self._front.check_ready()
        self._is_open = self._has_opened = True
        if isinstance(self._requests, AsyncIterable):
            # A task group could not be left if the block is in a generator that is being closed.
            self._reading = anyio.CancelScope()
            read = partial(self._run_reader, self._reading, self._requests)
            self._waiters.spawn(read, self._reader_ended)
        else:
            self._unread = iter(self._requests)
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        abandoned = isinstance(error, GeneratorExit)
        self._cancel(soon=abandoned)
        if self._reading and not self._waiters.forked:
            if abandoned:  # The collector may be doing this, on any thread.
                self._waiters.soon(self._reading.cancel)
                return
            self._reading.cancel()
            with self._waiters.shielded():
                await self._waiters.wait(self._reader_ended)

    def _cancel(self, *, soon: bool) -> None:
        calls = [call for call in self._window if isinstance(call, Call)]
        self._is_open = False
        self._window.clear()
        self._unmeasured.clear()
        self._notify()
        if not self._waiters.forked:
            self._dispatcher.cancel_all(self._served, calls, soon=soon)
            for call in () if soon else calls:
                self._front.trace(call)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> dict[str, Any]:
        """A request's error is raised in its place, and the later ones can still be had."""
        if (outputs := self.take_nowait()) is not None:
            return outputs
        if self._taking:
            raise InvalidInput("another task is waiting for this map's next result")
        self._taking = True
        try:
            await self._until_one_has_ended()
        finally:
            self._taking = False
        if not self._window:
            raise StopAsyncIteration
        return self._take(measure=True)  # The size of an output may depend on the data.

    def take_nowait(self) -> dict[str, Any] | None:
        """The next outputs, unless they are not ready or it is time for other work."""
        window = self._window
        may_take = window and perf_counter() < self._next_turn and not self._taking
        return self._take() if may_take and type(c := window[0]) is Call and c.ended else None

    def _take(self, *, measure: bool = False) -> dict[str, Any]:
        call = self._window.popleft()
        if self._changed:
            self._notify()
        if not isinstance(call, Call):
            raise call
        self._size -= self._sizes.popleft()
        if call in self._unmeasured:
            self._unmeasured.remove(call)
            measure = True
        self._front.trace(call)
        if call.error is not None:
            call.raise_error()
        if measure:
            self._measure(call)
        return call.take_outputs()

    def _measure(self, call: Call) -> None:
        form, size = call.form, sum(map(_size, call.outputs.values()))
        if len(self._measured) > WINDOW:
            self._measured.clear()
        inputs, outputs = self._measured.get(form.group, (0, 0))
        self._measured[form.group] = max(inputs, form.nbytes), max(outputs, size)

    async def _until_one_has_ended(self) -> None:
        """Or until there are no more. Meanwhile keep the window full, and the GPU busy."""
        if not self._has_opened:
            raise InvalidInput("use map in a `with` block, which cancels the rest if it is left")
        self._waiters.check_current()
        window = self._window
        while self._is_open:
            self._dispatcher.poll()
            # Were each result to wait for a slow source, a backlog would never shrink.
            more = (self._is_slow and self._one_has_ended()) or self._read()
            await self._waiters.checkpoint()
            if self._one_has_ended() or not self._is_open:
                break
            if window and not more:
                oldest = window[0]
                assert isinstance(oldest, Call)
                await self._dispatcher.wait(self._served, oldest)
                break
            if not window and self._all_read:
                break
            if not window and self._reading:
                await self._wait_for_change()
        self._next_turn = perf_counter() + _TURN / 2

    def _one_has_ended(self) -> bool:
        return bool(self._window) and (type(oldest := self._window[0]) is not Call or oldest.ended)

    def _has_room(self) -> bool:
        count = len(self._window)
        return count < 2 or (
            count < WINDOW
            and self._size < WINDOW_BYTES
            and len(self._unmeasured) < self._most_unmeasured
        )

    def _read(self) -> bool:
        """Submit requests for one turn, and say whether there is room and need for another."""
        if self._unread is None:
            return False
        calls, until, self._is_slow = list[Call](), perf_counter() + _TURN, False
        try:
            while self._has_room():
                try:
                    inputs = next(self._unread)
                except Exception as error:
                    self._unread, self._all_read = None, True
                    if not isinstance(error, StopIteration):
                        self._window.append(error)
                    return False
                self._add(inputs, calls)
                if perf_counter() > until:
                    self._is_slow = len(calls) == 1
                    return True
            return False
        finally:
            self._dispatcher.submit_all(self._served, calls)

    async def _run_reader(
        self, scope: anyio.CancelScope, requests: AsyncIterable[Mapping[str, Any]]
    ) -> None:
        last: BaseException | None = Closed("the reading of this map's requests was cancelled")
        try:
            with scope:
                await self._read_asynchronously(requests)
            last = None
        except (Exception, KeyboardInterrupt, SystemExit) as error:
            last = error
        finally:
            if last is not None and self._is_open:
                self._window.append(last)
            self._all_read = True
            self._notify()

    async def _read_asynchronously(self, requests: AsyncIterable[Mapping[str, Any]]) -> None:
        until = 0.0
        async for inputs in requests:
            self._add(inputs, calls := list[Call]())
            self._dispatcher.submit_all(self._served, calls)
            self._notify()
            while not self._has_room():
                await self._wait_for_change()
            if perf_counter() > until:
                await self._waiters.checkpoint()
                until = perf_counter() + _TURN
            if not self._is_open:
                return

    def _add(self, inputs: Mapping[str, Any], calls: list[Call]) -> None:
        if not self._is_open:
            return
        number = self._front.number()
        try:
            if self._served.schedule.refusal is not None:  # To admit it could touch the GPU.
                self._front.check_ready()
            call = self._admit(number, inputs)
        except Exception as error:  # A mapping of the caller's may raise anything.
            if isinstance(error, Error):
                self._front.turned_away(number, error)
            self._window.append(error)
            return
        call.exempt, call.nbytes, size = True, 0, call.form.nbytes
        largest, outputs = self._measured.get(call.form.group, (-1, 0))
        if size > largest:
            self._unmeasured.add(call)
        self._size += size + outputs
        self._sizes.append(size + outputs)
        self._window.append(call)
        calls.append(call)

    async def _wait_for_change(self) -> None:
        self._changed = self._changed or anyio.Event()
        await self._changed.wait()

    def _notify(self) -> None:
        changed, self._changed = self._changed, None
        if changed:
            with contextlib.suppress(RuntimeError):  # The loop may be gone.
                changed.set()


def _size(array: Any) -> int:
    return int(math.prod(array.shape) * array.dtype.itemsize)
