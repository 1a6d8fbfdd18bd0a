"""Checks what a sequence is opened with: its constants, and any state that is not to be zeros."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trt_async.errors import InvalidInput, InvalidType
from trt_async.models.signature import Signature
from trt_async.sequences.state import Carried, State
from trt_async.tensors.dlpack import Borrowed
from trt_async.tensors.inputs import Importer

Values = dict[str, NDArray[Any] | Borrowed]


class Initial:
    def __init__(self, state: State, signature: Signature, importer: Importer) -> None:
        #: The least that a sequence begins with. With a mask, the shortest past is only padding.
        self.length = state.shortest if state.grows and not state.mask else 0
        self._state = state
        self._specs = signature.inputs
        self._importer = importer
        self._tensors = {each.input: each for each in (*state.tensors, *state.constants.tensors)}

    def checked(self, initial: Mapping[str, Any]) -> tuple[Values, int, int]:
        """What to copy into the slot, and the lengths of the state and of the constants."""
        state, tensors = self._state, self._tensors
        if not isinstance(initial, Mapping):
            raise InvalidType(f"initial is a dict of state inputs, got {type(initial).__name__}")
        if unknown := [name for name in initial if name not in tensors]:
            kinds = "the state and the constants are" if state.constants.tensors else "the state is"
            raise InvalidInput(f"initial names {unknown[:16]}, but {kinds} {list(tensors)}")
        if missing := [t.input for t in state.constants.tensors if t.input not in initial]:
            raise InvalidInput(f"initial must give every constant, but it lacks {missing[:16]}")
        has_state = any(tensor.input in initial for tensor in state.tensors)
        if has_state and state.longest and not (state.grows or state.position):
            raise InvalidInput(
                "this model keeps its own position in its cache, so with initial there would be "
                "no telling when that is full"
            )
        unstated = [
            t.input for t in state.tensors if t.kind == "growing" and t.input not in initial
        ]
        if self.length and unstated:
            raise InvalidInput(
                f"the state {unstated[:16]} cannot start empty, for its range begins at "
                f"{self.length}, and with no mask the model would take zeros for real positions. "
                "Begin the range at 0, name the model's mask, or give that state in initial, "
                "which in a repository is initial_state."
            )
        values = {name: self._value(tensors[name], given) for name, given in initial.items()}
        lengths = self._state_length(values), self._constants_length(values)
        # A slot is cleared on the GPU, which is far cheaper than to send it zeros.
        return {name: x for name, x in values.items() if not _is_zeros(x)}, *lengths

    def _value(self, tensor: Carried, given: Any) -> NDArray[Any] | Borrowed:
        """A copy of what is on the host. What is on the GPU is read at the first step."""
        spec = self._specs[tensor.input]
        value = self._importer.convert(spec, given)
        expected = tensor.shape_for(1, -1)
        if len(value.shape) != len(expected) or any(
            wanted not in (size, -1) for wanted, size in zip(expected, value.shape, strict=True)
        ):
            raise InvalidInput(
                f"initial {spec.name!r} has the shape {value.shape}, expected {expected}"
            )
        return value if isinstance(value, Borrowed) else np.array(value, spec.dtype, order="C")

    def _state_length(self, values: Values) -> int:
        state = self._state
        growing = [(t, t.length_axis) for t in state.tensors if t.length_axis is not None]
        lengths = {
            t.input: values[t.input].shape[axis] if t.input in values else self.length
            for t, axis in growing
        }
        length, most = max(lengths.values(), default=0), state.window or state.longest
        agree = all(lengths[tensor.input] == tensor.kept_of(length) for tensor, _ in growing)
        if not (agree and self.length <= length <= most):
            raise InvalidInput(
                f"growing state must have one length, from {self.length} to {most}, got {lengths}"
            )
        return length

    def _constants_length(self, values: Values) -> int:
        constants = self._state.constants
        lengths = {
            tensor.input: values[tensor.input].shape[tensor.length_axis]
            for tensor in constants.tensors
            if tensor.length_axis is not None
        }
        length = max(lengths.values(), default=0)
        if len(set(lengths.values())) > 1 or not constants.shortest <= length <= constants.longest:
            raise InvalidInput(
                f"the constants must have one length, from {constants.shortest} to "
                f"{constants.longest}, got {lengths}"
            )
        return length


def _is_zeros(value: NDArray[Any] | Borrowed) -> bool:
    return isinstance(value, np.ndarray) and not value.reshape(-1).view(np.uint8).any()
