"""Finds the state that grows only to a length, its window, and then keeps its last positions.

A sequence's first steps cannot tell it from state that goes on growing. A step from the longest
past in the range can.
"""

import numpy as np
from msgspec.structs import replace as changed

from trt_async.checks.comparison import distance, tolerance
from trt_async.checks.first_step import FirstStep, FirstSteps, span
from trt_async.checks.samples import is_float
from trt_async.errors import InvalidModel, OutOfMemory
from trt_async.events import Shape
from trt_async.sequences.state import Carried, State
from trt_async.tensors.padding import resized


def find_windows(steps: FirstSteps, state: State, first: FirstStep) -> State:
    """A window that lies past the end of its range only limits the state's ``longest``."""
    growing = _growing(state)
    past = max(span(first.ranges[tensor.input], axis)[1] for tensor, axis in growing)
    least = max(first.inputs[tensor.input].shape[axis] for tensor, axis in growing)
    if state.mask:
        mask = state.mask.input
        past = min(past, span(first.ranges[mask], -1)[1] - first.inputs[mask].shape[-1] + least)
    late = None
    while past > least and late is None:  # The end of a range may be past a table of positions.
        try:
            late = _run(steps, state, first, first.step, past)
        except OutOfMemory:
            steps.short_of_memory = True
        past //= 2
    if late is None:
        return state
    found = {}
    for tensor, axis in growing:
        before, after = _lengths(tensor, axis, late)
        start, end = _lengths(tensor, axis, first)
        if after - before >= end - start:
            continue
        if after < end:
            raise _irregular(tensor, before, after, f"at least {end}")
        if after > span(first.ranges[tensor.input], axis)[1]:
            state = changed(state, longest=min(after, state.longest or after))
        else:
            found[tensor] = changed(tensor, window=after)
    return changed(state, tensors=tuple(found.get(tensor, tensor) for tensor in state.tensors))


def shortest_step(steps: FirstSteps, state: State, first: FirstStep) -> FirstStep:
    """The step that is least likely to fill a window, and so to hide how much it adds."""
    specs, ranges = steps.signature.inputs, first.ranges
    smallest = {
        name: shape
        if specs[name].is_shape_tensor or name in steps.constants
        else tuple(min(max(low, 1), size) for low, size in zip(ranges[name][0], shape, strict=True))
        for name, shape in first.step.items()
    }
    runs = (_run(steps, state, first, step, 0) for step in (smallest, first.step))
    return next(filter(None, runs), first)


def check_windows(steps: FirstSteps, state: State, runs: list[FirstStep]) -> None:
    """Show that steps of these shapes give the lengths that a sequence will expect of them."""
    windows = {tensor.window for tensor in state.tensors if tensor.window}
    pasts = {past for window in windows for past in (window // 2, window - 1, window)}
    for index, like in enumerate(runs):
        added = state.added_by(like.step)
        for past in sorted(past for past in {state.shortest, *pasts} if past >= state.shortest):
            if (state.mask or not state.window) and past + added > state.longest:
                if index or not state.window:
                    continue
                raise InvalidModel(
                    f"the mask's range ends at {state.longest}, so it cannot cover a full window "
                    f"of {state.window} and a step. Give it a longer one."
                )
            if (run := _run(steps, state, like, like.step, past)) is None:
                if index:  # The model need not take every shape at every length.
                    continue
                raise steps.probe.cannot_check("state", f"after {past} positions {steps.failure}")
            for tensor, axis in _growing(state):
                before, after = _lengths(tensor, axis, run)
                if after != (expected := tensor.kept_of(before + added)):
                    raise _irregular(tensor, before, after, str(expected))
                if state.mask and tensor.window:
                    _check_kept(steps, tensor, axis, run, max(after - added, 0))


def _check_kept(steps: FirstSteps, tensor: Carried, axis: int, run: FirstStep, count: int) -> None:
    """Padding comes first, so a window that kept its first positions would keep that instead."""
    past = run.inputs[tensor.input]
    last = np.take(past, range(-count, 0), axis)
    kept = np.take(run.outputs[tensor.output], range(count), axis)
    if distance(kept, last) > tolerance(last, 0, steps.probe.epsilon):
        raise InvalidModel(
            f"output {tensor.output!r} does not begin with the last positions of input "
            f"{tensor.input!r}, so its window cannot be padded. Load it without mask, and give "
            "that with each step."
        )


def _growing(state: State) -> list[tuple[Carried, int]]:
    return [(each, each.length_axis) for each in state.tensors if each.length_axis is not None]


def _lengths(tensor: Carried, axis: int, run: FirstStep) -> tuple[int, int]:
    return run.inputs[tensor.input].shape[axis], run.outputs[tensor.output].shape[axis]


def _run(
    steps: FirstSteps, state: State, like: FirstStep, step: dict[str, Shape], past: int
) -> FirstStep | None:
    """A step from a past of this length, or of the nearest that each tensor's range has."""
    lengths = {}
    for tensor, axis in _growing(state):
        least, most = span(like.ranges[tensor.input], axis)
        lengths[tensor] = min(max(tensor.kept_of(past), least), most)
    values = {}
    for tensor, axis in _growing(state) if state.mask else ():
        if tensor.window:  # Its positions differ, so that it shows which ones are kept.
            shape = resized((1,) * len(tensor.shape), axis, lengths[tensor])
            most = 64 if is_float(like.inputs[tensor.input]) else 1
            values[tensor.input] = np.random.default_rng(0).integers(0, most + 1, shape) / most
    return steps.run(like.ranges, step, values, lengths)


def _irregular(tensor: Carried, before: int, after: int, expected: str) -> InvalidModel:
    return InvalidModel(
        f"state {tensor.input!r} went from {before} positions to {after}, where {expected} were "
        "expected. State keeps its shape, grows, or grows to one length and then slides."
    )
