"""The outputs of a sequence that feeds itself, step by step.

Each request stands for as many steps as its batch will take (``execution/feedback.py``). The next
request is submitted when the reader begins on the outputs of the last. So the GPU works while they
are read, and a reader that is slow has at most two requests' outputs waiting.
"""

from collections import deque
from collections.abc import Mapping
from typing import Any, Protocol, Self

from numpy.typing import NDArray

from trt_async.errors import Error, InvalidInput
from trt_async.execution.job import drop_tracebacks
from trt_async.runtime.feedback import Outputs, Rules
from trt_async.runtime.steps import Stepping
from trt_async.tensors.call import Call, Feedback, Slot


class Fed(Protocol):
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
        sequence: Fed,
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
        self._inputs = inputs  # Those of the latest request's first step.
        self._unread = steps  # Or 0, once it has ended in any way.
        self._ready: deque[Outputs] = deque()
        self._added = 0  # The positions that each of those steps added.
        self._first_length = 0  # The sequence's, after the first of them.
        self._stopped = False  # The last of them stops the sequence.
        self._refusal: Error | None = None  # Why the step after them was not submitted.
        self._waiting = False
        self._has_stepped = False  # A step may have taken effect.

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Outputs:
        if self._waiting:
            raise InvalidInput("another task is waiting for this sequence's next step")
        if not self._unread:
            raise StopAsyncIteration
        self._waiting = True
        try:
            if not self._ready:
                await self._fetch()
            self._sequence._open_slot()
            return self._take()
        except BaseException as error:
            failed = isinstance(error, Error)
            self.leave(f"failed in generate: {error}" if failed else "ended when generate was left")
            raise
        finally:
            self._waiting = False

    def leave(self, how: str = "ended when generate was left") -> None:
        """It takes no lock, so a finalizer can call it."""
        self._unread, self._inputs, self._refusal = 0, {}, None
        if self._has_turn:
            if self._has_stepped or self._sequence._ahead:
                self._sequence._end(how)
            self._has_turn = False
            self._sequence._give_turn()
        self._ready.clear()

    async def aclose(self) -> None:
        """Leave it now, as dropping it would."""
        self.leave()

    def __del__(self) -> None:
        self.leave()

    def _take(self) -> Outputs:
        outputs, sequence = self._ready.popleft(), self._sequence
        sequence.steps += 1
        sequence.length, self._first_length = self._first_length, self._first_length + self._added
        self._unread -= 1
        if self._stopped and not self._ready:
            self.leave(f"ended when generate stopped at step {sequence.steps}")
        elif not self._unread:
            self._has_stepped = False  # Its reader has seen every step, so the sequence can go on.
            self.leave()
        return self._rules.for_reader(outputs)

    async def _fetch(self) -> None:
        sequence, front = self._sequence, self._stepping.front
        if not self._has_turn:
            number = front.number()
            sequence._take_turn(number)
            self._has_turn = True
            self._submit(number, sequence.steps, sequence.length, 1)
        if (call := sequence._ahead) is None:
            sequence._open_slot()
            assert self._refusal is not None
            raise self._refusal
        try:
            await front.wait(call)
            sequence._open_slot()  # To close the sequence cancels the call.
        except Error:
            self._has_stepped |= call.slot is not None and call.slot.written == call.step
            raise
        except BaseException as error:
            # The collector's cancellation is deferred, so the step may start yet.
            self._has_stepped |= bool(call.started) or isinstance(error, GeneratorExit)
            raise
        finally:
            sequence._ahead = None
        self._has_stepped = True
        first, later = call.take_outputs(), call.later or {}
        count = self._go_on(call, first, later)
        await front.checkpoint()  # The GPU is idle until the others of its batch submit theirs.
        if self._unread:
            self._ready += [first, *(_of_step(later, n) for n in range(1, count))]

    def _go_on(self, call: Call, first: Outputs, later: Mapping[str, NDArray[Any]]) -> int:
        """Submit what follows a request, if anything does. Return how many steps to give out."""
        rules = self._rules
        if call.step == 1 and call.slot:
            call.slot.initial = {}
        added = self._stepping.added_by(call)
        self._added, self._first_length = added, call.position + added
        count = rules.steps_to_stop(first, later, call.taken)
        self._stopped = count is not None
        if count is None and (left := self._unread - call.taken):
            last = _of_step(later, call.taken - 1) if call.taken > 1 else first
            self._inputs = rules.following(self._inputs, last, call.taken, added)
            steps, length = call.step - 1 + call.taken, call.position + call.taken * added
            self._submit(self._stepping.front.number(), steps, length, left)
        return count or call.taken

    def _submit(self, number: int, steps: int, length: int, most: int) -> None:
        """Submit the step that comes after so many, and offer to take ``most`` in all."""
        sequence, stepping, rules = self._sequence, self._stepping, self._rules
        try:
            stepping.front.check_ready()
            slot = sequence._open_slot()
            call, _ = stepping.step(slot, steps + 1, length, number, self._inputs, *self._options)
            if not self._has_stepped:
                self._inputs = stepping.kept(self._inputs, rules.positions)
        except Error as error:
            stepping.front.turned_away(number, error)
            drop_tracebacks(error)  # They lead back to this, which must end when it is dropped.
            self._refusal = error
            return
        first = None if rules.positions is None else self._inputs[rules.positions]
        stride = 0 if first is None else rules.stride(first, stepping.added_by(call))
        call.feedback = Feedback(rules.feedback, rules.positions, first, stride)
        call.steps = stepping.steps_in_range(call, most)
        sequence._ahead = call
        stepping.front.submit(call)
        if sequence._ahead is None:  # Another thread closed the sequence, too early to cancel this.
            stepping.front.abandon(call)


def _of_step(later: Mapping[str, NDArray[Any]], step: int) -> Outputs:
    """A request's steps count from 0, and ``later`` lacks that one."""
    return {name: values[step - 1, ...] for name, values in later.items()}
