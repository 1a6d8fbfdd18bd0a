"""The outputs of a sequence that feeds itself, step by step.

Each request stands for as many steps as its batch will take. They are read as they come, and the
request that follows is usually made and submitted for it (``execution/bursts.py``). Otherwise it is
submitted from here, when the reader gets to the last step that there is.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Protocol, Self

from trt_async.errors import Error, InvalidInput
from trt_async.execution.job import drop_tracebacks
from trt_async.runtime.feedback import Outputs, Rules
from trt_async.runtime.steps import Stepping
from trt_async.scheduling.steps import MOST_STEPS
from trt_async.tensors.call import Call, Feedback, Slot, Unread


class SteppedSequence(Protocol):
    """What a generation needs of its sequence."""

    steps: int
    length: int
    #: The request that has been submitted for it, which lasts no longer than the sequence does.
    _ahead: Call | None

    def _take_turn(self, number: int) -> None: ...

    def _give_turn(self) -> None: ...

    def _open_slot(self) -> Slot: ...

    def _end(self, how: str) -> None: ...


class Generation:
    """Made by ``Sequence.generate``. Use it in ``async for``."""

    def __init__(
        self,
        sequence: SteppedSequence,
        stepping: Stepping,
        rules: Rules,
        inputs: Mapping[str, Any],
        steps: int,
        priority: int,
        timeout: float | None,
    ) -> None:
        self._has_turn = False
        self._sequence = sequence
        self._stepping = stepping
        self._rules = rules
        self._options = (rules.outputs, False, priority, timeout)
        self._inputs = inputs  # Those of the latest step that was submitted from here.
        self._submitted = 0  # That step's number.
        self._added = 0  # The positions that it adds, as does each that follows from it.
        self._left = steps  # Those yet to be given, or 0 once it has ended in any way.
        self._unread = Unread()
        self._refusal: Error | None = None  # Why the next step was not submitted.
        self._waiting = False
        self._has_stepped = False  # A step may have taken effect.

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Outputs:
        if self._waiting:
            raise InvalidInput("another task is waiting for this sequence's next step")
        if not self._left:
            raise StopAsyncIteration
        self._waiting, sequence = True, self._sequence
        try:
            if not self._unread:
                await self._wait()
            elif not sequence.steps % MOST_STEPS:  # A reader that is behind would keep the loop.
                await self._stepping.front.checkpoint()
            if (call := sequence._ahead) is None or call.ended:
                call = self._current()
            length = call.position + (sequence.steps + 2 - call.step) * self._added
            outputs = self._unread.popleft() if self._unread else self._last_of(call)
            if stops := self._rules.stops(outputs):
                await self._wind_down()
            elif sequence._ahead is None and self._left > 1:
                self._go_on(outputs, length)
                await self._stepping.front.checkpoint()  # The GPU waits for its batch's others.
            sequence._open_slot()
            return self._give(outputs, length, stops)
        except BaseException as error:
            failed = isinstance(error, Error)
            self.leave(f"failed in generate: {error}" if failed else "ended when generate was left")
            raise
        finally:
            self._waiting = False

    def leave(self, how: str = "ended when generate was left") -> None:
        """It takes no lock, so a finalizer can call it."""
        self._left, self._inputs, self._refusal = 0, {}, None
        self._unread.is_wanted = False
        if self._has_turn:
            if self._has_stepped or self._sequence._ahead:
                self._sequence._end(how)
            self._has_turn = False
            self._sequence._give_turn()
        self._unread.clear()

    async def aclose(self) -> None:
        """Leave it now, as dropping it would."""
        self.leave()

    def __del__(self) -> None:
        self.leave()

    def _give(self, outputs: Outputs, length: int, stops: bool) -> Outputs:
        sequence = self._sequence
        sequence.steps, sequence.length = sequence.steps + 1, length
        self._left -= 1
        if stops:
            self.leave(f"ended when generate stopped at step {sequence.steps}")
        elif not self._left:
            self._has_stepped = False  # Its reader has seen every step, so the sequence can go on.
            self.leave()
        return self._rules.for_reader(outputs)

    def _current(self) -> Call:
        """The latest request. Only this keeps those before it."""
        sequence = self._sequence
        call = sequence._ahead
        sequence._open_slot()  # To close the sequence cancels the call.
        if call is None:
            assert self._refusal is not None
            raise self._refusal
        while call.ended and call.following is not None and call.error is None:
            self._stepping.front.trace(call)
            call = sequence._ahead = call.following
        return call

    async def _wait(self) -> None:
        """Until a step is unread, or the latest request has ended and its outputs are next."""
        sequence, front = self._sequence, self._stepping.front
        if not self._has_turn:
            number = front.number()
            sequence._take_turn(number)
            self._has_turn = True
            self._submit(number, sequence.steps, sequence.length, 1)
        while not self._unread and not await self._wait_for(self._current()):
            pass
        self._has_stepped = True

    async def _wait_for(self, call: Call) -> bool:
        try:
            return await self._stepping.front.wait(call)
        except Error:
            self._has_stepped |= call.slot is not None and call.slot.written == call.step
            self._sequence._ahead = None
            raise
        except BaseException as error:
            # The collector's cancellation is deferred, so the step may start yet.
            self._has_stepped |= bool(call.started) or isinstance(error, GeneratorExit)
            self._sequence._ahead = None
            raise

    def _last_of(self, call: Call) -> Outputs:
        self._sequence._ahead = None
        if call.step == 1 and call.slot:
            call.slot.initial = {}
        return call.take_outputs()

    async def _wind_down(self) -> None:
        """After a stop, let the steps that ran ahead end. They were not cancelled, and whatever
        becomes of them is no concern of the reader's. Those in the queue may have long to wait, so
        they are left to end by themselves."""
        self._unread.is_wanted = False
        with suppress(Error):
            while self._sequence._ahead is not None:
                self._unread.clear()
                if not (call := self._current()).started or await self._wait_for(call):
                    self._last_of(call)

    def _go_on(self, last: Outputs, length: int) -> None:
        steps = self._sequence.steps + 1
        taken = steps + 1 - self._submitted
        self._inputs = self._rules.following(self._inputs, last, taken, self._added)
        self._submit(self._stepping.front.number(), steps, length, self._left - 1)

    def _submit(self, number: int, steps: int, length: int, most: int) -> None:
        """Submit the step that comes after so many, and offer to take ``most`` in all."""
        sequence, stepping, rules = self._sequence, self._stepping, self._rules
        try:
            stepping.front.check_ready()
            slot = sequence._open_slot()
            call = stepping.admit(number, self._inputs, *self._options)
            stepping.place(call, slot, steps + 1, length)
            if not self._has_stepped:
                self._inputs = stepping.kept(self._inputs, rules.positions)
        except Error as error:
            stepping.front.turned_away(number, error)
            drop_tracebacks(error)  # They lead back to this, which must end when it is dropped.
            self._refusal = error
            return
        self._submitted, self._added = call.step, stepping.added_by(call)
        first = None if rules.positions is None else self._inputs[rules.positions]
        stride = 0 if first is None else rules.stride(first, self._added)
        call.feedback = Feedback(rules.feedback, rules.positions, first, stride, self._unread)
        call.steps = stepping.steps_in_range(call, most)
        sequence._ahead = call
        stepping.front.submit(call)
        if sequence._ahead is None:  # Another thread closed the sequence, too early to cancel this.
            stepping.front.abandon(call)
