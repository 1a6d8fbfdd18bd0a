"""Implicit state that the server carries between steps, as ordinary inputs and outputs.

An engine keeps state on the GPU only if nobody reads it, and if its shape is fixed or grows. This
is slower, and has neither condition.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trt_async.errors import InferenceError
from trt_async.serving.interface import Inference
from trt_async.serving.models.adapter import Arrays
from trt_async.serving.models.servable import Servable
from trt_async.serving.models.spec import ImplicitState


class HostSequence:
    """An ``OpenSequence`` on a servable that knows nothing of this state."""

    def __init__(self, engine: Servable, states: Sequence[ImplicitState], batched: bool) -> None:
        self._own = engine.sequence({})
        self._engine = self._own or engine
        self._states = states
        self._batched = batched
        self._arrays: Arrays = {}

    async def infer(
        self,
        inputs: Mapping[str, Any],
        request: Inference,
        *,
        outputs: Collection[str] | None = None,
        **terms: Any,
    ) -> dict[str, Any]:
        """A step that raises leaves the state as it was."""
        state = self._arrays or first_state(self._states, inputs, self._batched)
        wanted = None if outputs is None else {*outputs, *[each.output for each in self._states]}
        found = await self._engine.infer({**inputs, **state}, request, outputs=wanted, **terms)
        if lacking := [each.output for each in self._states if each.output not in found]:
            raise InferenceError(f"it gave no {lacking[0]!r}, which is the next step's state")
        self._arrays = {each.input: found[each.output] for each in self._states}
        return found if outputs is None else {n: found[n] for n in outputs if n in found}

    def close(self) -> None:
        self._arrays = {}
        if self._own:
            self._own.close()


def first_state(states: Sequence[ImplicitState], step: Mapping[str, Any], batched: bool) -> Arrays:
    """As in Triton, an open axis starts with the size 1, unless it must equal one of the step's."""

    def row(state: ImplicitState) -> NDArray[Any]:
        if state.initial is not None:
            return state.initial
        shape = list(state.first_dims)
        for axis, (name, its_axis) in state.follows.items():
            # A step of the wrong rank is left for the engine to refuse.
            shape[axis] = next(iter(step[name].shape[its_axis:]), 1)
        return np.zeros(shape, state.dtype)

    return {state.input: row(state)[None] if batched else row(state) for state in states}
