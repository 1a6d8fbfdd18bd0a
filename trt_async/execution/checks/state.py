"""Finds out, by running a model, what kind each piece of its state is, and how long it can get.

A plan has neither axis names nor operators to go by. So one step shows which state grows, and two
steps at different positions show where a cache is written.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from msgspec.structs import replace as changed
from numpy.typing import NDArray

from trt_async.backends.signature import Profile, Range, Signature
from trt_async.errors import InferenceError, InvalidInput, InvalidModel
from trt_async.events import Shape
from trt_async.execution.checks.probing import Probe
from trt_async.execution.checks.samples import Arrays, is_float
from trt_async.tensors.inputs import extents_of
from trt_async.tensors.layout import find_profile
from trt_async.tensors.padding import resized
from trt_async.tensors.settings import row_inputs
from trt_async.tensors.state import Carried, State, step_signature

_UNWRITTEN = 0.375  # What a cache holds in a trial, so that a write of zeros shows too.


def find_state(
    probe: Probe, pairs: Mapping[str, str], mask: str | None, max_batch: int | None
) -> tuple[State, Signature]:
    """The state, and the signature of a step in one profile, whose best shapes are for trials."""
    trial = _Trial(probe, pairs, mask, max_batch)
    outputs = trial.first_run()
    tensors = tuple(trial.classify(tensor, outputs) for tensor in trial.tensors)
    state = State(tensors, trial.mask)
    if state.grows:
        state = trial.measure_growth(state, outputs)
    elif mask or any(tensor.kind == "in place" for tensor in tensors):
        state = trial.find_position(state)
    return state, trial.step


class _Trial:
    def __init__(
        self, probe: Probe, pairs: Mapping[str, str], mask: str | None, max_batch: int | None
    ) -> None:
        self._probe = probe
        self._specs = probe.signature.inputs
        step = step_signature(probe.signature, pairs, mask)
        self._ranges = ranges = _roomiest_profile(probe, pairs)
        joined = row_inputs(step.inputs, step.profiles) if max_batch else frozenset()
        self._batch = next((_span(ranges[n], 0) for n in step.inputs if n in joined), None)
        self._rows = max(self._batch[0], 1) if self._batch else 1
        self._max_batch = max_batch or 1
        shapes = {name: self._step_shape(name, joined) for name in step.inputs}
        own = {name: (ranges[name][0], shapes[name], ranges[name][2]) for name in step.inputs}
        self.step = replace(step, profiles=(own,))
        self.tensors = [self._carried(name, output) for name, output in pairs.items()]
        self.mask = None
        if mask is not None:
            last = len(self._specs[mask].shape) - 1
            self.mask = changed(self._carried(mask, ""), kind="mask", length_axis=last)
            if math.prod((*self.mask.shape_for(1, 1), *ranges[mask][2][1:-1])) != 1:
                raise InvalidModel(f"mask {mask!r} must be [batch, positions]")
        self._inputs: Arrays = {}  # All of them, once the model has taken some.

    def _step_shape(self, name: str, joined: frozenset[str]) -> Shape:
        """The example's, or else a short one whose length can be told from its batch."""
        (low, best, high), example = self._ranges[name], self._probe.example
        if example is not None:
            shape = extents_of(self._probe.signature, {name: example[name]})[name]
        elif self._specs[name].is_shape_tensor:
            shape = best
        else:
            sizes = enumerate(zip(low, high, strict=True))
            shape = tuple(min(max(least, 2 if i else 1), most) for i, (least, most) in sizes)
        return resized(shape, 0, self._rows) if name in joined else shape

    def _carried(self, name: str, output: str) -> Carried:
        low, _, high = bounds = self._ranges[name]
        shape = tuple(min(max(least, 1), most) for least, most in zip(low, high, strict=True))
        axis = None
        if self._batch and self._batch[1] > 1:
            axes = range(len(shape))
            like = [a for a in axes if _span(bounds, a) == self._batch]
            wide = [a for a in axes if low[a] <= self._rows < high[a]]
            axis = next(iter(like + wide), None)
            if axis is None or high[axis] < self._max_batch:
                raise InvalidModel(
                    f"input {name!r} ranges from {low} to {high}, so it has no axis for a batch of "
                    f"{self._max_batch}. Give it one, or load without max_batch."
                )
        return Carried(name, output, "fixed", shape, axis)

    def first_run(self) -> Arrays:
        probe, reason = self._probe, "no length of the mask is in its range"
        best = {name: bounds[1] for name, bounds in self.step.profiles[0].items()}
        values = {n: best.pop(n) for n, spec in self.step.inputs.items() if spec.is_shape_tensor}
        fixed = {
            name: np.array(value, self._specs[name].dtype).reshape(self._specs[name].shape)
            for name, value in values.items()
        }
        for tensor in self.tensors:
            shape = tensor.shape_for(self._rows, 0)
            fixed[tensor.input] = np.zeros(shape, self._specs[tensor.input].dtype)
        for step in probe.samples.typical(best):
            for mask in self._masks(best):
                self._inputs = step | fixed | mask
                try:
                    return probe.run(self._inputs)
                except (InferenceError, InvalidInput) as error:
                    reason = f"it fails ({error})"
        raise probe.cannot_check("state", reason)

    def _masks(self, step: Mapping[str, Shape]) -> Iterator[Arrays]:
        """Which axes are the past's and the step's is not known yet, so each sum is tried."""
        if (mask := self.mask) is None:
            yield {}
            return
        pasts = {t.shape[axis] for t in self.tensors for axis in self._dynamic_axes(t.input)}
        steps = sorted({1, *(size for shape in step.values() for size in shape)}, reverse=True)
        least, most = _span(self._ranges[mask.input], -1)
        sums = [past + added for past in sorted(pasts) for added in steps]
        for size in [most] if least == most else dict.fromkeys(sums):
            if least <= size <= most:
                dtype = self._specs[mask.input].dtype
                yield {mask.input: np.ones(mask.shape_for(self._rows, size), dtype)}

    def _dynamic_axes(self, name: str) -> list[int]:
        low, _, high = self._ranges[name]
        return [axis for axis in range(len(low)) if low[axis] < high[axis]]

    def classify(self, tensor: Carried, outputs: Arrays) -> Carried:
        before, after = self._inputs[tensor.input].shape, outputs[tensor.output].shape
        if before == after:
            in_place = self._probe.signature.aliases.get(tensor.output) == tensor.input
            return changed(tensor, kind="in place") if in_place else tensor
        axis, *more = (i for i in range(len(before)) if before[i] != after[i])
        if more or after[axis] < before[axis] or axis == tensor.batch_axis:
            raise InvalidModel(
                f"state {tensor.input!r} went in as {before}, and {tensor.output!r} came out as "
                f"{after}. State keeps its shape, or grows on one axis that is not the batch."
            )
        if axis not in self._dynamic_axes(tensor.input):
            raise InvalidModel(
                f"state {tensor.input!r} grows on axis {axis}, but that has only the size "
                f"{before[axis]}. Give it a range."
            )
        return changed(tensor, kind="growing", length_axis=axis)

    def measure_growth(self, state: State, outputs: Arrays) -> State:
        growing = [(t, t.length_axis) for t in state.tensors if t.length_axis is not None]
        lengths = {
            (self._inputs[t.input].shape[axis], outputs[t.output].shape[axis])
            for t, axis in growing
        }
        if len(lengths) > 1:
            raise InvalidModel(f"growing state must keep one length, but it went {sorted(lengths)}")
        ((past, total),) = lengths
        if state.mask and self._inputs[state.mask.input].shape[-1] != total:
            raise InvalidModel(
                f"mask {state.mask.input!r} must cover the past and the step together, and so "
                "needs a range that does"
            )
        added = self._axis_of_size(total - past)
        least = added if isinstance(added, int) else max(self._ranges[added[0]][0][added[1]], 1)
        spans = [_span(self._ranges[t.input], axis) for t, axis in growing]
        longest = min(most for _, most in spans) + least
        if state.mask:
            longest = min(longest, _span(self._ranges[state.mask.input], -1)[1])
        return changed(state, longest=longest, shortest=max(low for low, _ in spans), added=added)

    def _axis_of_size(self, added: int) -> tuple[str, int] | int:
        """The axis of a step that says how many positions it adds, unless that is constant."""
        axes = [
            (name, axis)
            for name, spec in self.step.inputs.items()
            for axis in ([] if spec.is_shape_tensor else self._dynamic_axes(name))
            if self._inputs[name].shape[axis] == added and (axis or not self._batch)
        ]
        return min(axes, key=lambda found: found[1] == 0) if axes else added

    def find_position(self, state: State) -> State:
        """For a cache of a fixed length. Past its end, a write in place would reach other rows."""
        size = state.mask and self._inputs[state.mask.input].shape[-1]
        caches = [t for t in state.tensors if (size in t.shape if size else t.kind == "in place")]
        for cache in caches[:1]:
            for position, first, second in self._pairs_of_steps(cache):
                for axis, (one, other) in enumerate(zip(first, second, strict=True)):
                    step = 1 if position else len(one)
                    if one and one == [*range(len(one))] and other == [i + step for i in one]:
                        added, longest = self._axis_of_size(len(one)), cache.shape[axis]
                        if size in (None, longest):
                            return changed(state, longest=longest, added=added, position=position)
        if state.mask:
            raise InvalidModel(
                f"mask {state.mask.input!r} cannot be supplied: no state grows, and none of its "
                "length is written at a position. Load without mask, and give it with each step."
            )
        return state

    def _pairs_of_steps(
        self, cache: Carried
    ) -> Iterator[tuple[str | None, list[list[int]], list[list[int]]]]:
        """Where two steps write: with an input at 0 and at 1, or one straight after the other."""
        inputs = dict(self._inputs)
        if is_float(inputs[cache.input]):
            inputs[cache.input] = np.full_like(inputs[cache.input], _UNWRITTEN)
        for name, spec in self.step.inputs.items():
            if spec.dtype.kind in "iu" and not spec.is_shape_tensor and inputs[name].size:
                trials = (inputs | {name: positions_from(inputs[name], at)} for at in (0, 1))
                if len(runs := [_written(cache, *run) for run in self._probe.runs(trials)]) == 2:
                    yield name, runs[0], runs[1]
        for _, outputs in self._probe.runs([inputs]):
            following = inputs | {tensor.input: outputs[tensor.output] for tensor in self.tensors}
            for run in self._probe.runs([following]):
                yield None, _written(cache, inputs, outputs), _written(cache, *run)


def positions_from(like: NDArray[Any], first: Any) -> NDArray[Any]:
    """A position for each row or, if the input has room, for each of a row's new positions."""
    offsets = np.arange(like.shape[-1]) if like.ndim > 1 else 0
    return np.broadcast_to(first + offsets, like.shape).astype(like.dtype)


def _written(cache: Carried, inputs: Arrays, outputs: Arrays) -> list[list[int]]:
    """For each axis, the indices at which a step has changed the cache."""
    differs = inputs[cache.input] != outputs[cache.output]
    axes = set(range(differs.ndim))
    return [np.flatnonzero(differs.any(tuple(axes - {a}))).tolist() for a in sorted(axes)]


def _span(bounds: Range, axis: int) -> tuple[int, int]:
    return bounds[0][axis], bounds[2][axis]


def _roomiest_profile(probe: Probe, pairs: Mapping[str, str]) -> Profile:
    """Of those that take the example, the one with the most room for state."""
    signature = probe.signature
    extents = extents_of(signature, probe.example or {})
    return max(
        signature.profiles,
        key=lambda ranges: (
            find_profile(replace(signature, profiles=(ranges,)), extents) is not None,
            sum(math.prod(ranges[name][2]) for name in pairs),
        ),
    )
