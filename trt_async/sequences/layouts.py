"""The groups and layouts of a sequence's steps.

Steps share a group if the caller's own inputs have the same shapes. Where state grows and there is
a mask, the group has layouts for several lengths of past, and a batch takes the shortest that holds
its longest sequence. With no mask, each length has a group of its own. So has each length of
constants, unless they have a mask too.
"""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from math import inf

from trt_async.errors import InvalidInput
from trt_async.events import Shape
from trt_async.models.signature import Signature
from trt_async.scheduling.work import Group, StepGroup
from trt_async.sequences.state import State, step_signature
from trt_async.tensors.forms import Form, Forms
from trt_async.tensors.layout import Layout, Packing, Placement, find_profile, out_of_range
from trt_async.tensors.padding import with_rows

_SHORTEST_BUCKET = 64  # Positions. Each bucket costs graphs, and fewer positions save no time.


def length_buckets(state: State) -> list[int]:
    """The lengths to which a past plus a step is padded. Without a mask there is only one."""
    if not (state.grows and state.mask):
        return [state.longest]
    powers = (2**k for k in range(int(state.longest - 1).bit_length()))
    return [*(n for n in powers if _SHORTEST_BUCKET <= n < 0.8 * state.longest), state.longest]


class StepLayout(Layout):
    """Its ``inputs`` are the caller's, and its ``state`` is what the harness supplies."""

    past: int
    added: int
    holds_any_past: bool  # The state's shapes will be the same for every later step.

    def steps_from(self, length: int) -> float:
        return inf if self.holds_any_past else (self.past - length) // max(self.added, 1) + 1

    @cached_property
    def state(self) -> Packing:  # type: ignore[override]
        specs = self._signature.inputs
        return Packing((specs[n], shape) for n, shape in self.shapes.items() if n in self._supplied)


class StepForms(Forms):
    def __init__(self, signature: Signature, max_batch: int | None, state: State) -> None:
        pairs = {tensor.input: tensor.output for tensor in state.tensors}
        self._supplied = frozenset(tensor.input for tensor in state.supplied)
        super().__init__(step_signature(signature, pairs, *self._supplied), max_batch, None)
        self._whole = signature
        self._state = state

    def of(self, given: dict[str, Shape], placement: Placement, *, whole: bool = False) -> Form:
        form = super().of(given, placement)
        first_axes = [given[name][0] for name in self._joined] if self._max_batch else []
        if first_axes and first_axes[0] != 1:
            raise InvalidInput(
                f"a step has one row, got {first_axes[0]}. Open a sequence for each of them."
            )
        return form

    def at_lengths(self, form: Form, past: int, constants: int) -> Form:
        """The form for exactly these lengths, as far as no mask lets them be padded."""
        layout = form.group.buckets[0]
        assert isinstance(layout, StepLayout)
        step = {name: layout.extents[name] for name in self.signature.inputs}
        if self._state.constants.padded:
            constants = self._state.constants.longest
        return replace(form, group=self._steps(step, layout.batched, past, constants))

    def _group(self, extents: dict[str, Shape], *, batched: bool) -> Group:
        return self._steps(extents, batched, self._state.shortest, self._state.constants.longest)

    def _pasts(self, step: dict[str, Shape], exactly: int) -> list[int]:
        state = self._state
        if not (state.grows and state.mask):
            return [exactly if state.grows else 0]
        added = state.added_by(step)
        ends = {
            ranges[tensor.input][2][tensor.length_axis]
            for ranges in self._whole.profiles
            for tensor in state.tensors
            if tensor.length_axis is not None and bool(tensor.window) == bool(state.window)
        }
        pasts = {*(size - added for size in length_buckets(state)), *ends}
        pasts = {min(past, state.window or past) for past in pasts}
        return sorted(past for past in pasts if 0 <= past <= state.longest - added)

    def _steps(self, step: dict[str, Shape], batched: bool, past: int, constants: int) -> Group:
        joined = self._joined if batched else frozenset()
        own_past = None if self._state.mask or not self._state.grows else past
        key = (own_past, constants, *(shape[name in joined :] for name, shape in step.items()))
        with self._lock:
            if (group := self._groups.get(key)) is None:
                sizes, pasts = self._sizes(step) if batched else [0], self._pasts(step, past)
                found = {p: tuple(self._layouts(step, joined, sizes, p, constants)) for p in pasts}
                if not (by_length := {past: each for past, each in found.items() if each}):
                    raise self._out_of_range(step, pasts, constants)
                capacity = min(self._max_batch or 1, *(b[-1].rows for b in by_length.values()))
                group = self._groups[key] = StepGroup(by_length, capacity)
                for layout in (layout for layouts in by_length.values() for layout in layouts):
                    layout.group = group
        return group

    def _layouts(
        self,
        step: dict[str, Shape],
        joined: frozenset[str],
        sizes: list[int],
        past: int,
        constants: int,
    ) -> Iterable[StepLayout]:
        state, added = self._state, self._state.added_by(step)
        for rows in sizes:
            found = with_rows(step, joined, rows) | state.shapes(rows, past, added, constants)
            extents = {name: found[name] for name in self._whole.inputs}
            if find_profile(self._whole, extents) is not None:
                layout = StepLayout(self._whole, extents, rows, joined, self._supplied)
                layout.past, layout.added = past, added
                layout.holds_any_past = not state.grows or 0 < state.window <= past
                yield layout

    def _out_of_range(
        self, step: dict[str, Shape], pasts: list[int], constants: int
    ) -> InvalidInput:
        state, added = self._state, self._state.added_by(step)
        if not pasts:
            return too_long(state, 0, added)
        return out_of_range(self._whole, step | state.shapes(1, pasts[-1], added, constants))


def too_long(state: State, position: int, added: int) -> InvalidInput:
    return InvalidInput(
        f"this step is for the positions {position} to {position + added - 1}, but a sequence has "
        f"only {state.longest}, from 0. Start another, or load the model with a longer range."
    )
