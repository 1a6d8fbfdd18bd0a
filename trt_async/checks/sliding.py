"""Finds the state that grows only to a length, its window, and then keeps its last positions.

A sequence's first steps cannot tell it from state that goes on growing. A step from the longest
past in the range can.
"""

from msgspec.structs import replace as changed

from trt_async.checks.first_step import FirstStep, FirstSteps, span
from trt_async.errors import InvalidModel
from trt_async.events import Shape
from trt_async.sequences.state import Carried, State


def find_windows(steps: FirstSteps, state: State, first: FirstStep) -> State:
    growing = _growing(state)
    past = max(span(first.ranges[tensor.input], axis)[1] for tensor, axis in growing)
    least = max(first.inputs[tensor.input].shape[axis] for tensor, axis in growing)
    if state.mask:
        mask = state.mask.input
        past = min(past, span(first.ranges[mask], -1)[1] - first.inputs[mask].shape[-1] + least)
    # A range can be longer than its model's table of positions, and then the model refuses its end.
    while past > least and not (late := _run(steps, state, first, first.step, past)):
        past //= 2
    if past <= least or late is None:
        return state
    found = {}
    for tensor, axis in growing:
        before, after = _lengths(tensor, axis, late)
        start, end = _lengths(tensor, axis, first)
        if after - before >= end - start:
            continue
        if after < end:
            raise _irregular(tensor, before, after, f"at least {end}")
        if after > (most := span(first.ranges[tensor.input], axis)[1]):
            raise InvalidModel(
                f"state {tensor.input!r} slides once it has {after} positions, but its range ends "
                f"at {most}. Let the range reach {after}."
            )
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
    return steps.run(like.ranges, step, lengths=lengths)


def _irregular(tensor: Carried, before: int, after: int, expected: str) -> InvalidModel:
    return InvalidModel(
        f"state {tensor.input!r} went from {before} positions to {after}, where {expected} were "
        "expected. State keeps its shape, grows, or grows to one length and then slides."
    )
