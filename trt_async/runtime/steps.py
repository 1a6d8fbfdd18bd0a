"""What the sequences of one engine share: the limit on their number, and their admission."""

import threading
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trt_async.errors import InvalidInput, InvalidType, Overloaded
from trt_async.execution.contexts import Loaded
from trt_async.execution.device import Device
from trt_async.runtime.admission import Admission
from trt_async.runtime.front import Front
from trt_async.sequences.layouts import StepForms, too_long
from trt_async.sequences.state import Carried
from trt_async.tensors.call import Call, Slot
from trt_async.tensors.dlpack import Borrowed

_SHARE_OF_LIMIT = 0.75  # Of what a memory limit leaves after the load. Steps need the rest.


class Stepping:
    def __init__(
        self, device: Device, front: Front, loaded: Loaded, max_batch: int | None, most: int
    ) -> None:
        assert loaded.slot_layout is not None
        self.front = front
        self.open: set[int] = set()  # A sequence takes itself out, from any thread.
        self._device = device
        self._specs = loaded.model.signature.inputs
        self._slot_size = loaded.slot_layout.size
        self.state = state = loaded.slot_layout.state
        self.forms = forms = StepForms(loaded.model.signature, max_batch, state)
        self._admit = Admission(device, forms).admit
        self.signature = forms.signature
        self.inputs = forms.signature.inputs
        self.longest = state.longest
        self._grows = state.grows
        self._exact = state.grows and not state.mask
        self._first_length = state.shortest if self._exact else 0
        tensors = [name for name, spec in self.inputs.items() if not spec.is_shape_tensor]
        self._position = tensors.index(state.position) if state.position else None
        self._most, self._limited_by = most, "max_sequences"
        self._numbers = device.journal.counter("sequence")
        self._opening = threading.RLock()

    def fit_memory_limit(self) -> None:
        """Call this once the engine is ready, and so has the buffers for its largest batch."""
        allocator = self._device.allocator
        if allocator.limit is not None:
            room = allocator.limit - allocator.live_bytes - allocator.charged_bytes
            if (fitting := max(int(room * _SHARE_OF_LIMIT) // self._slot_size, 1)) < self._most:
                self._most, self._limited_by = fitting, "memory_limit"

    def new_slot(self, initial: Mapping[str, Any] | None) -> tuple[Slot, int]:
        """A slot that counts as open, and the length that it begins with."""
        arrays, length = self._checked({} if initial is None else initial)
        with self._opening:
            if len(self.open) >= self._most:
                raise Overloaded(
                    f"{self._most} sequences are open, with {self._slot_size:,} bytes each, which "
                    f"is all that {self._limited_by} allows. Try again later."
                )
            self.open.add(number := next(self._numbers))
        # A slot is cleared on the GPU, which is far cheaper than to send it zeros.
        arrays = {name: x for name, x in arrays.items() if x.reshape(-1).view(np.uint8).any()}
        return Slot(number, arrays), length

    def admit(self, length: int, *arguments: Any) -> tuple[Call, int]:
        """A step's call, and the length of its sequence afterwards."""
        call, state = self._admit(*arguments), self.state
        if not state.longest:
            return call, 0
        group: Any = call.group
        position, added = length, group.buckets[0].added
        if self._position is not None:
            given = call.tensors[self._position]
            if type(given) is Borrowed and given.host:
                given = np.asarray(given).view(given.dtype)
            if type(given) is not np.ndarray:
                raise InvalidInput(f"input {state.position!r} is a position: keep it on the host")
            position = given.item(0)
        if not 0 <= position <= state.longest - added:
            raise too_long(state, position, added)
        call.position = position
        if self._exact:
            call.form = form = self.forms.at_length(call.form, length)
            by_settings = self.forms.settings and self.forms.group_by_settings(form, call.tensors)
            call.group = by_settings or form.group
        elif self._grows:
            if length > group.longest:
                raise InvalidInput(
                    f"the model takes a step of this shape only after at most {group.longest} "
                    f"positions, and this sequence has {length}"
                )
            call.length = length
        return call, position + added

    def example(self, *arguments: Any) -> Call:
        """A step that belongs to no sequence."""
        return self.admit(self._first_length, 0, *arguments)[0]

    def _checked(self, initial: Mapping[str, Any]) -> tuple[dict[str, NDArray[Any]], int]:
        state = self.state
        tensors = {tensor.input: tensor for tensor in state.tensors}
        if not isinstance(initial, Mapping):
            raise InvalidType(f"initial is a dict of state inputs, got {type(initial).__name__}")
        if strangers := [name for name in initial if name not in tensors]:
            raise InvalidInput(f"initial names {strangers[:16]}, but the state is {list(tensors)}")
        if initial and state.longest and not (self._grows or state.position):
            raise InvalidInput(
                "this model keeps its own position in its cache, so with initial there would be "
                "no telling when that is full"
            )
        arrays = {name: self._copy(tensors[name], given) for name, given in initial.items()}
        lengths = {
            name: arrays[name].shape[tensor.length_axis] if name in arrays else self._first_length
            for name, tensor in tensors.items()
            if tensor.length_axis is not None
        }
        length = max(lengths.values(), default=0)
        if len(set(lengths.values())) > 1 or not self._first_length <= length <= state.longest:
            raise InvalidInput(
                f"growing state must have one length, from {self._first_length} to "
                f"{state.longest}, got {lengths}"
            )
        return arrays, length

    def _copy(self, tensor: Carried, given: Any) -> NDArray[Any]:
        spec = self._specs[tensor.input]
        array = self._device.importer.convert(spec, given)
        if not isinstance(array, np.ndarray):
            raise InvalidType(f"initial {spec.name!r} must be on the host")
        expected = tensor.shape_for(1, -1)
        if array.ndim != len(expected) or any(
            wanted not in (size, -1) for wanted, size in zip(expected, array.shape, strict=True)
        ):
            raise InvalidInput(
                f"initial {spec.name!r} has the shape {array.shape}, expected {expected}"
            )
        return np.array(array, spec.dtype, order="C")
