"""Sequences: streams of steps, whose state stays on the GPU.

A sequence has at most one step under way. A step is an ordinary call that also names its slot, its
number and its position, so the scheduler batches, orders and expires it like any other. The
sequence moves on only when its caller gets the outputs.
"""

import threading
from collections.abc import Collection, Mapping
from typing import Any, Self

from trt_async._arguments import check_count
from trt_async.errors import Closed, Error, InvalidInput, copy_of
from trt_async.runtime.feedback import Rules
from trt_async.runtime.generation import Generation
from trt_async.runtime.steps import Stepping
from trt_async.tensors.call import Call, Slot


class Sequence:
    """Made by ``Engine.sequence``. Use it in ``async with``, or call ``close``."""

    def __init__(self, stepping: Stepping, slot: Slot, length: int) -> None:
        self.id = slot.sequence  # As the log has it.
        self.steps = 0  # Those that have taken effect.
        self.length = length  # The positions so far, or 0 if its state has none.
        self.max_length = stepping.longest  # Or 0, if there is no limit.
        self._stepping = stepping
        self._slot: Slot | None = slot
        self._refusal: Closed | None = None  # What any further step gets.
        self._turn = threading.Lock()  # Nobody waits for it.
        self._ahead: Call | None = None  # The step that ``generate`` has submitted.

    def __repr__(self) -> str:
        return f"<Sequence {self.id}, {self.steps} steps{', closed' if self.closed else ''}>"

    @property
    def closed(self) -> bool:
        """True once it has been closed, or a step has ended it."""
        return self._slot is None

    async def infer(
        self,
        inputs: Mapping[str, Any],
        *,
        outputs: Collection[str] | None = None,
        device_outputs: bool | Collection[str] = False,
        priority: int = 0,
        timeout: float | None = None,  # noqa: ASYNC109 (it bounds the wait to start, not the call)
    ) -> dict[str, Any]:
        """Take one step. It is ``Engine.infer`` for one row, without the state and the mask.

        A step that raises has left the state as it was, or else has ended the sequence, and then
        later steps raise ``Closed``. To cancel a step that has started ends the sequence.
        """
        stepping = self._stepping
        number = stepping.front.number()
        self._take_turn(number)
        try:
            try:
                stepping.front.check_ready()
                slot = self._open_slot()
                call = stepping.admit(number, inputs, outputs, device_outputs, priority, timeout)
                length = stepping.place(call, slot, self.steps + 1, self.length)
            except Error as error:
                stepping.front.turned_away(number, error)
                raise
            try:
                await stepping.front.run(call)
                self.steps, self.length = call.step, length
            except Error as error:
                if slot.written == call.step:
                    self._end(f"failed at step {call.step}, which had written its state: {error}")
                raise
            except BaseException as error:
                # The collector's cancellation is deferred, so the step may start yet.
                if call.started or isinstance(error, GeneratorExit):
                    self._end(f"ended when step {call.step} was cancelled while it ran")
                raise
            if call.step == 1:
                slot.initial = {}
            return call.take_outputs()
        finally:
            self._give_turn()

    def generate(
        self,
        inputs: Mapping[str, Any],
        *,
        feedback: Mapping[str, str],
        steps: int,
        positions: str | None = None,
        stop: Mapping[str, Any] | None = None,
        outputs: Collection[str] | None = None,
        priority: int = 0,
        timeout: float | None = None,
    ) -> Generation:
        """Take up to so many steps, of which the first has these inputs. Use it in ``async for``.

        For later steps, ``feedback`` names the output that each input is taken from, and the input
        ``positions`` counts up. The others stay the same. It gives the outputs of every step, up to
        the first at which an output holds one of its values in ``stop``. If it stops, or is left
        before its last step, the sequence ends.
        """
        check_count("steps", steps, 1)
        rules = Rules(self._stepping.signature, feedback, positions, stop, outputs)
        return Generation(self, self._stepping, rules, inputs, int(steps), priority, timeout)

    def close(self) -> None:
        """Give up its slot. This never waits, and a step of ``infer`` under way still ends."""
        self._end("is closed")

    async def aclose(self) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()

    def _take_turn(self, number: int) -> None:
        if not self._turn.acquire(blocking=False):
            error = InvalidInput("this sequence has a step under way. Wait for that one first.")
            self._stepping.front.turned_away(number, error)
            raise error

    def _give_turn(self) -> None:
        self._turn.release()

    def _open_slot(self) -> Slot:
        if (slot := self._slot) is None:
            raise copy_of(self._refusal or Closed())
        return slot

    def _end(self, how: str) -> None:
        """It takes no lock, so a finalizer can call it."""
        self._refusal = self._refusal or Closed(f"this sequence {how}")
        self._slot = None
        ahead, self._ahead = self._ahead, None
        if ahead is not None:
            self._stepping.front.abandon(ahead)
        self._stepping.open.discard(self.id)
