"""Implicit state that the server carries between steps, as ordinary inputs and outputs.

An engine keeps state on the GPU only if nobody reads it, and if its shape is fixed or grows. This
is slower, and has neither condition.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trt_async.serving.models.adapter import Arrays
from trt_async.serving.models.servable import Runner
from trt_async.serving.models.spec import ImplicitState


class HostSequence:
    """An ``OpenSequence`` on an engine that knows nothing of state."""

    def __init__(self, engine: Runner, states: Sequence[ImplicitState], batched: bool) -> None:
        self._engine = engine
        self._states = states
        self._batched = batched
        self._arrays: Arrays = {}

    async def infer(
        self, inputs: Mapping[str, Any], *, outputs: Collection[str] | None = None, **terms: Any
    ) -> dict[str, Any]:
        """A step that raises leaves the state as it was."""
        state = self._arrays or first_state(self._states, inputs, self._batched)
        wanted = None if outputs is None else {*outputs, *[each.output for each in self._states]}
        found = await self._engine.infer({**inputs, **state}, outputs=wanted, **terms)
        self._arrays = {each.input: found[each.output] for each in self._states}
        return found if outputs is None else {name: found[name] for name in outputs}

    def close(self) -> None:
        self._arrays = {}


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
