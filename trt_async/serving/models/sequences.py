"""One version's sequences, by their correlation ids.

Steps with the same id take turns in the order of their arrival, and each finds out only in its turn
whether its sequence is open. So a client may send a start, an end and another start without waiting
for an answer.
"""

from collections.abc import Awaitable, Callable
from typing import Any

import anyio
import numpy as np

from trt_async.errors import Closed, Error, InvalidInput, InvalidModel, Overloaded
from trt_async.events import Shape
from trt_async.serving import clock
from trt_async.serving.interface import Inference, Tensor
from trt_async.serving.models.adapter import Arrays, split
from trt_async.serving.models.host_state import HostSequence
from trt_async.serving.models.replicas import Replica, least_busy
from trt_async.serving.models.servable import OpenSequence, Servable
from trt_async.serving.models.spec import Control, SequenceBatching
from trt_async.serving.strings import BYTES, Strings

#: Runs a step's inputs on a replica, and in one of its sequences if the model has state.
Step = Callable[[Replica, OpenSequence | None, Arrays], Awaitable[Arrays]]


class _Turns:
    """The steps that have one id, and the sequence that they have open, if any."""

    def __init__(self) -> None:
        self.lock = anyio.Lock(fast_acquire=True)
        # The numbers of the last step to arrive, and of the last to have its turn.
        self.arrived = self.taken = 0
        self.pending = 0
        self.idle_since = 0.0
        self.asked_version = 0  # The version that the sequence's first step asked for.
        self.replica: Replica | None = None
        self.state: OpenSequence | None = None

    def end(self) -> None:
        if self.replica:
            self.replica.sequences -= 1
        if self.state:
            self.state.close()
        self.replica = self.state = None


class Sequences:
    def __init__(
        self,
        batching: SequenceBatching,
        replicas: list[Replica],
        batched: bool,
        reshape: Callable[[Arrays], None],
    ) -> None:
        engine = replicas[0].engine
        self._replicas = replicas
        self._reshape = reshape
        self._most = engine.max_sequences
        self._idle_timeout = batching.idle_timeout_us / 1e6
        self._controls = batching.controls
        self._constants = engine.constants
        self._tensors = engine.signature.inputs
        self._initial = _initial_state(batching, engine, batched)
        self._host_states = batching.host_states
        self._batched = batched
        self._by_id: dict[int | str, _Turns] = {}

    def __bool__(self) -> bool:
        return bool(self._by_id)

    def holds(self, request: Inference) -> bool:
        turns = self._by_id.get(request.sequence_id)
        return turns is not None and turns.asked_version == request.version

    def disown(self, request: Inference) -> None:
        """Drop a sequence that was restarted on another version. Its waiting steps still run."""
        turns = self._by_id[request.sequence_id]
        turns.asked_version = -1
        if not turns.pending:
            self._forget(request.sequence_id)

    def controls(self, sequence_id: int | str, *, start: bool, end: bool) -> Arrays:
        flags, arrays = {"start": start, "end": end, "ready": True}, {}
        for control in self._controls:
            tensor = self._tensors[control.name]
            shape = (1,) * len(tensor.shape)
            if control.kind == "corrid":
                arrays[control.name] = _id_tensor(sequence_id, control, shape, tensor.dtype)
            else:
                value = control.false_true[flags[control.kind]]
                arrays[control.name] = np.full(shape, value, tensor.dtype)
        return arrays

    async def take_step(self, request: Inference, inputs: Arrays, step: Step) -> Arrays:
        key, start = request.sequence_id, request.sequence_start
        if not key:
            raise InvalidInput(
                "it takes sequences, so a request must specify a non-zero or non-empty "
                "correlation ID (sequence_id)"
            )
        if self._controls:
            inputs = inputs | self.controls(key, start=start, end=request.sequence_end)
        turns = self._by_id.get(key) or self._by_id.setdefault(key, _Turns())
        if self._is_idle(turns, clock.now()):
            turns.end()
        if start:
            turns.asked_version = request.version
        turns.arrived = number = turns.arrived + 1
        turns.pending += 1
        try:
            async with turns.lock:
                if start or number != turns.taken + 1:  # A gap is a step that was cancelled.
                    turns.end()
                turns.taken = number
                return await self._in_turn(turns, request, inputs, step)
        finally:
            turns.pending -= 1
            turns.idle_since = clock.now()
            if not turns.pending and (turns.replica is None or turns.taken != turns.arrived):
                self._forget(key)

    async def _in_turn(
        self, turns: _Turns, request: Inference, inputs: Arrays, step: Step
    ) -> Arrays:
        constants: Arrays = {}
        if self._constants:
            constants, inputs = split(inputs, self._constants)
        if request.sequence_start:
            self._open(turns, constants)
        elif constants:
            raise InvalidInput(
                f"input {next(iter(constants))!r} is a constant, so only the request that starts a "
                "sequence brings it"
            )
        if turns.replica is None:
            raise InvalidInput(
                f"sequence {request.sequence_id!r} is not open, so this request must specify the "
                "START flag (sequence_start). A sequence is over after its END, after a step that "
                f"is cancelled, and after {self._idle_timeout:g} s without a request."
            )
        goes_on = False
        try:
            outputs = await step(turns.replica, turns.state, inputs)
        except Error as error:  # The step has had no effect, so it can be sent again.
            goes_on = not (request.sequence_start or isinstance(error, Closed))
            raise
        else:
            self._reshape(outputs)  # Should this fail, the step has taken effect all the same.
            if not request.sequence_end:
                goes_on = request.client_waits is None or await request.client_waits()
        finally:
            if not goes_on:
                turns.end()
        return outputs

    def _open(self, turns: _Turns, constants: Arrays) -> None:
        replica = least_busy(self._replicas)
        if replica.sequences >= self._most:
            raise Overloaded(
                f"{self._most} sequences are open, which is all that max_sequences allows. "
                "Try again later."
            )
        turns.state = self.new_state(replica, constants)
        turns.replica = replica
        replica.sequences += 1

    def new_state(self, replica: Replica, constants: Arrays) -> OpenSequence | None:
        if self._host_states:
            return HostSequence(replica.engine, self._host_states, self._batched)
        return replica.engine.sequence(self._initial | constants)

    def end_idle(self, *, at_once: bool = False) -> None:
        now = float("inf") if at_once else clock.now()
        for key in [key for key, turns in self._by_id.items() if self._is_idle(turns, now)]:
            self._forget(key)

    def _is_idle(self, turns: _Turns, now: float) -> bool:
        return not turns.pending and now - turns.idle_since > self._idle_timeout

    def _forget(self, key: int | str) -> None:
        self._by_id.pop(key).end()


def _initial_state(batching: SequenceBatching, engine: Servable, batched: bool) -> Arrays:
    """Triton gives an open axis the size 1 at first, so models for it drop that element.

    A model with a ``mask`` is not one of those, for Triton supplies no mask. Its past starts empty.
    """
    if engine.state is None:
        return {}
    found, initial = engine.state, {}
    growing = {tensor.input: tensor for tensor in found.tensors if tensor.kind == "growing"}
    for state in batching.states:
        if state.initial is not None:
            initial[state.input] = state.initial[None] if batched else state.initial
        elif state.input in growing and not found.mask:
            if found.shortest > 1:
                raise InvalidModel(
                    f"state {state.input!r} starts with one position, as in Triton, but its range "
                    f"begins at {found.shortest}. Begin the range at 1, or give an initial_state."
                )
            initial[state.input] = np.zeros(growing[state.input].shape_for(1, 1), state.dtype)
    return initial


def _id_tensor(
    sequence_id: int | str, control: Control, shape: Shape, dtype: np.dtype[Any]
) -> Tensor:
    if dtype == BYTES:
        return Strings.of([str(sequence_id).encode()], shape)
    most = np.iinfo(dtype).max
    if isinstance(sequence_id, str) or not 0 < sequence_id <= most:
        raise InvalidInput(
            f"the sequence_id goes into input {control.name!r}, so it is a number from 1 to "
            f"{most}, got {sequence_id!r}"
        )
    return np.full(shape, sequence_id, dtype)
