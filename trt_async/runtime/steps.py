"""What the sequences of one engine share: the limit on their number, and their admission."""

import threading
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trt_async.errors import InvalidInput, Overloaded
from trt_async.execution.contexts import Loaded
from trt_async.execution.device import Device
from trt_async.runtime.admission import Admission
from trt_async.runtime.front import Front
from trt_async.sequences.initial import Initial
from trt_async.sequences.layouts import StepForms, too_long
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
        self._slot_size = loaded.slot_layout.size
        self.state = state = loaded.slot_layout.state
        self.forms = forms = StepForms(loaded.model.signature, max_batch, state)
        self.admit = Admission(device, forms).admit
        self.signature = forms.signature
        self.inputs = forms.signature.inputs
        self._window = state.window
        self.longest = 0 if state.window else state.longest
        self._grows = state.grows
        self._exact = state.grows and not state.mask
        self._initial = Initial(state, loaded.model.signature, device.importer)
        constants = state.constants
        self._exact_constants = constants.shortest < constants.longest and not constants.padded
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
            room += allocator.reclaimable_bytes()
            if (fitting := max(int(room * _SHARE_OF_LIMIT) // self._slot_size, 1)) < self._most:
                self._most, self._limited_by = fitting, "memory_limit"

    def new_slot(self, initial: Mapping[str, Any] | None) -> tuple[Slot, int]:
        """A slot that counts as open, and the length that it begins with."""
        values, length, constants = self._initial.checked({} if initial is None else initial)
        with self._opening:
            if len(self.open) >= self._most:
                raise Overloaded(
                    f"{self._most} sequences are open, with {self._slot_size:,} bytes each, which "
                    f"is all that {self._limited_by} allows. Try again later."
                )
            self.open.add(number := next(self._numbers))
        return Slot(number, values, constants), length

    def place(self, call: Call, slot: Slot, step: int, length: int) -> int:
        """Make a call the next step of a sequence. Return that sequence's length afterwards."""
        length = self._fit(call, length, slot.constants)
        call.slot, call.step = slot, step
        if slot.initial and Borrowed in map(type, slot.initial.values()):
            call.producers = self._device.producers(
                call.id, [*call.tensors, *slot.initial.values()]
            )
        return length

    def example(self, *arguments: Any) -> Call:
        """A step that belongs to no sequence. If the state slides, most have a full window."""
        call, length = self.admit(0, *arguments), self._exact and self._window
        self._fit(call, length or self._initial.length, self.state.constants.longest)
        return call

    def _fit(self, call: Call, length: int, constants: int) -> int:
        """Give a step its position and its group. Return its sequence's length afterwards."""
        group: Any = call.group
        position, added = length, group.buckets[0].added
        if self._position is not None:
            given = call.tensors[self._position]
            if type(given) is not np.ndarray:
                given = _on_host(self.state.position, given)
            position = given.item(0)
        if self.longest and not 0 <= position <= self.longest - added:
            raise too_long(self.state, position, added)
        call.position, past = position, self._window if length > self._window > 0 else length
        if self._exact or self._exact_constants:
            call.form = form = self.forms.at_lengths(call.form, past, constants)
            by_settings = self.forms.settings and self.forms.group_by_settings(form, call.tensors)
            call.group = group = by_settings or form.group
        if self._grows:
            if past > group.longest:
                raise InvalidInput(
                    f"the model takes a step of this shape only after at most {group.longest} "
                    f"positions, and this sequence has {length}"
                )
            call.length = past
        return position + added  # type: ignore[no-any-return]

    # For steps that are generated

    def added_by(self, call: Call) -> int:
        return call.group.buckets[0].added  # type: ignore[attr-defined, no-any-return]

    def kept(self, inputs: Mapping[str, Any], positions: str | None) -> dict[str, Any]:
        """A first step's inputs, for the later ones. Their caller may change those on the host."""
        kept = {name: inputs[name] for name in self.inputs}
        if positions is not None:
            given = self._device.importer.convert(self.inputs[positions], kept[positions])
            kept[positions] = first = _on_host(positions, given)
            if not first.size:
                raise InvalidInput(f"input {positions!r} is empty, so it has no last position")
            state = self.state
            if (
                first.shape[-1:] in ((), (1,))
                and 0 < state.window == state.added
                and not state.mask
            ):
                raise InvalidInput(
                    f"each step fills the model's window, so nothing shows how far {positions!r} "
                    "should move on. Take the steps with infer."
                )
        return {name: x.copy() if type(x) is np.ndarray else x for name, x in kept.items()}

    def steps_in_range(self, call: Call, most: int) -> int:
        """Of so many steps like this one, those that are known to end within the state's range."""
        assert call.feedback is not None
        added, written_at = self.added_by(call), self.state.position
        if written_at and (written_at, added) != (call.feedback.positions, call.feedback.stride):
            return 1  # The host has to see where each one writes.
        return (
            min(most, (self.longest - call.position) // added) if self.longest and added else most
        )


def _on_host(name: str | None, given: Any) -> NDArray[Any]:
    if type(given) is Borrowed and given.host:
        given = np.asarray(given).view(given.dtype)
    if type(given) is not np.ndarray:
        raise InvalidInput(f"input {name!r} is a position: keep it on the host")
    return given
