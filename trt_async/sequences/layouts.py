"""The groups and layouts of a sequence's steps.

Steps share a group if the caller's own inputs have the same shapes. Where state grows and there is
a mask, the group has layouts for several lengths of past, and a batch takes the shortest that holds
its longest sequence. With no mask, each length has a group of its own.
"""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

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

    @cached_property
    def state(self) -> Packing:  # type: ignore[override]
        specs = self._signature.inputs
        return Packing((specs[n], shape) for n, shape in self.shapes.items() if n in self._supplied)


class StepForms(Forms):
    def __init__(self, signature: Signature, max_batch: int | None, state: State) -> None:
        pairs = {tensor.input: tensor.output for tensor in state.tensors}
        mask = state.mask.input if state.mask else None
        super().__init__(step_signature(signature, pairs, mask), max_batch, None)
        self._whole = signature
        self._state = state
        self._supplied = frozenset(tensor.input for tensor in state.supplied)

    def of(self, given: dict[str, Shape], placement: Placement, *, whole: bool = False) -> Form:
        form = super().of(given, placement)
        first_axes = [given[name][0] for name in self._joined] if self._max_batch else []
        if first_axes and first_axes[0] != 1:
            raise InvalidInput(
                f"a step has one row, got {first_axes[0]}. Open a sequence for each of them."
            )
        return form

    def at_length(self, form: Form, past: int) -> Form:
        """The form for exactly this length of past, for state that grows and has no mask."""
        layout = form.group.buckets[0]
        assert isinstance(layout, StepLayout)
        step = {name: layout.extents[name] for name in self.signature.inputs}
        return replace(form, group=self._steps(step, layout.batched, [past]))

    def _group(self, extents: dict[str, Shape], *, batched: bool) -> Group:
        state, pasts = self._state, {self._state.shortest}
        if state.grows and state.mask:
            added = state.added_by(extents)
            tensor = next(each for each in state.tensors if each.kind == "growing")
            ends = {r[tensor.input][2][tensor.length_axis or 0] for r in self._whole.profiles}
            pasts = {*(size - added for size in length_buckets(state)), *ends}
            pasts = {past for past in pasts if 0 <= past <= state.longest - added}
        return self._steps(extents, batched, sorted(pasts))

    def _steps(self, step: dict[str, Shape], batched: bool, pasts: list[int]) -> Group:
        joined = self._joined if batched else frozenset()
        key = (*pasts, *(shape[name in joined :] for name, shape in step.items()))
        with self._lock:
            if (group := self._groups.get(key)) is None:
                sizes = self._sizes(step) if batched else [0]
                found = {p: tuple(self._layouts(step, joined, sizes, p)) for p in pasts}
                if not (by_length := {past: each for past, each in found.items() if each}):
                    raise self._out_of_range(step, pasts)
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
    ) -> Iterable[StepLayout]:
        added = self._state.added_by(step)
        for rows in sizes:
            found = with_rows(step, joined, rows) | self._state.shapes(rows, past, added)
            extents = {name: found[name] for name in self._whole.inputs}
            if find_profile(self._whole, extents) is not None:
                layout = StepLayout(self._whole, extents, rows, joined, self._supplied)
                layout.past, layout.added = past, added
                yield layout

    def _out_of_range(self, step: dict[str, Shape], pasts: list[int]) -> InvalidInput:
        state, added = self._state, self._state.added_by(step)
        if not pasts:
            return too_long(state, 0, added)
        return out_of_range(self._whole, step | state.shapes(1, pasts[-1], added))


def too_long(state: State, position: int, added: int) -> InvalidInput:
    return InvalidInput(
        f"this step is for the positions {position} to {position + added - 1}, but a sequence has "
        f"only {state.longest}, from 0. Start another, or load the model with a longer range."
    )
